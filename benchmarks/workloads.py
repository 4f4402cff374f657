"""Endless training loops to time. Each passes its model to `instrument`, and calls `on_step` after every step."""

import os
import sys

import torch
from fresh_workloads import FRESH_WORKLOADS
from torch import nn
from torch.distributions import Categorical

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
# A GPU needs larger work to reach steps of the same length.
ON_GPU = DEVICE != "cpu"


def train(model, losses, instrument, on_step):
    instrument(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for loss in losses:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        on_step()


def call_repeatedly(function):
    return iter(function, None)


def build_ppo_inputs():
    def build_tower(output_count):
        return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, output_count))

    model = nn.ModuleDict({"actor": build_tower(4), "critic": build_tower(1)}).to(DEVICE)
    observations, actions = torch.randn(64, 8, device=DEVICE), torch.randint(4, (64,), device=DEVICE)
    return model, observations, actions, tuple(torch.randn(3, 64, device=DEVICE))


def compute_ppo_loss(likelihood, entropy, values, old_likelihood, returns, advantages):
    ratio = (likelihood - old_likelihood).exp()
    normalized_advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    policy = -torch.min(ratio * normalized_advantages, ratio.clamp(0.8, 1.2) * normalized_advantages).mean()
    return policy + 0.5 * (values.squeeze(-1) - returns).square().mean() - 0.01 * entropy.mean()


def train_ppo(instrument, on_step):
    model, observations, actions, targets = build_ppo_inputs()

    def generate_losses():
        while True:
            policy = Categorical(logits=model["actor"](observations))
            yield compute_ppo_loss(policy.log_prob(actions), policy.entropy(), model["critic"](observations), *targets)

    train(model, generate_losses(), instrument, on_step)


def _train_agent(agent, instrument, on_step):
    instrument(agent.policy)
    agent.learn(10**9, callback=lambda *_: on_step() or True)


def train_sb3_ppo(instrument, on_step):
    """A step is one of the environment's, with its share of the updates."""
    from stable_baselines3 import PPO

    _train_agent(PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device=DEVICE), instrument, on_step)


def train_sb3_sac(instrument, on_step):
    from stable_baselines3 import SAC

    _train_agent(SAC("MlpPolicy", "Pendulum-v1", learning_starts=10, seed=0, device=DEVICE), instrument, on_step)


def run_sb3_rollout(instrument, on_step):
    """Acting only, after some training."""
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0, device=DEVICE).learn(64)
    instrument(agent.policy)
    environment = agent.get_env()
    observation = environment.reset()
    while True:
        observation, *_ = environment.step(agent.predict(observation)[0])
        on_step()


class Images(torch.utils.data.Dataset):
    def __init__(self, side):
        self.images = torch.randn(64, 3, side, side)

    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        return self.images[index % 64], index % 10


def train_cnn(instrument, on_step):
    """With a DataLoader worker, and 9.6 MB of images in a batch on the CPU."""
    batch, width = (128, 128) if ON_GPU else (16, 32)
    blocks = [layer for _ in range(2) for layer in (nn.Conv2d(width, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU())]
    stem, head = nn.Conv2d(3, width, 4, 4), (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    model = nn.Sequential(stem, *blocks, *head).to(DEVICE)
    loader = torch.utils.data.DataLoader(Images(224), batch, num_workers=8 if ON_GPU else 1)
    losses = (nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)) for images, labels in loader)
    train(model, losses, instrument, on_step)


def _train_language_model(wrap, instrument, on_step):
    batch, length, width, depth = (32, 512, 768, 8) if ON_GPU else (8, 64, 128, 4)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(1000, width), nn.TransformerEncoder(layer, depth), nn.Linear(width, 1000))
    model, tokens = wrap(model.to(DEVICE)), torch.randint(1000, (batch, length), device=DEVICE)
    losses = (nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()) for _ in call_repeatedly(int))
    train(model, losses, instrument, on_step)


def train_transformer(instrument, on_step):
    _train_language_model(lambda model: model, instrument, on_step)


def train_compiled(instrument, on_step):
    _train_language_model(
        lambda model: torch.compile(model, backend="inductor" if ON_GPU else "aot_eager"), instrument, on_step
    )


def train_ddp(instrument, on_step):
    torch.distributed.init_process_group("gloo")
    _train_language_model(nn.parallel.DistributedDataParallel, instrument, on_step)


def train_hf_trainer(instrument, on_step):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class StepCallback(TrainerCallback):
        def on_step_end(self, *_args, **_kwargs):
            on_step()

    model = GPT2LMHeadModel(GPT2Config(vocab_size=1000, n_positions=64, n_embd=128, n_layer=4, n_head=4))
    instrument(model)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (4096, 64))]
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(
        "trainer", max_steps=10**6, per_device_train_batch_size=4, use_cpu=not ON_GPU, **quiet
    )
    Trainer(model, arguments, train_dataset=texts, callbacks=[StepCallback()]).train()


def _train_linear_stack(depth, width, row_count, instrument, on_step):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(DEVICE)
    inputs = torch.randn(row_count, width, device=DEVICE)
    train(model, (model(inputs).square().mean() for _ in call_repeatedly(int)), instrument, on_step)


def _train_with_workers(worker_count, instrument, on_step):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 256)).to(DEVICE)
    loader = torch.utils.data.DataLoader(Images(32), 64, num_workers=worker_count)
    train(model, (model(images.to(DEVICE)).square().mean() for images, _ in loader), instrument, on_step)


# Each value is the training loop and its steps per turn.
WORKLOADS = {
    "ppo": (train_ppo, 100),
    "sb3-ppo": (train_sb3_ppo, 256),
    "sb3-sac": (train_sb3_sac, 25),
    "sb3-rollout": (run_sb3_rollout, 1000),
    "cnn": (train_cnn, 8),
    "transformer": (train_transformer, 6),
    "compiled": (train_compiled, 6),
    "hf-trainer": (train_hf_trainer, 6),
    "ddp": (train_ddp, 6),
    **FRESH_WORKLOADS,
}
# Each pair of workloads has a base size and ten times that size.
GROWTH = {
    "100-modules": (lambda *hooks: _train_linear_stack(100, 64, 64, *hooks), 20),
    "1000-modules": (lambda *hooks: _train_linear_stack(1000, 64, 64, *hooks), 3),
    "2M-parameters": (lambda *hooks: _train_linear_stack(8, 512, 64, *hooks), 10),
    "20M-parameters": (lambda *hooks: _train_linear_stack(8, 1620, 64, *hooks), 2),
    "3MB-batch": (lambda *hooks: _train_linear_stack(2, 64, 12_000, *hooks), 20),
    "30MB-batch": (lambda *hooks: _train_linear_stack(2, 64, 120_000, *hooks), 2),
    "1-worker": (lambda *hooks: _train_with_workers(1, *hooks), 30),
    "10-workers": (lambda *hooks: _train_with_workers(10, *hooks), 30),
}

if __name__ == "__main__":
    WORKLOADS[sys.argv[1]][0](lambda _model: None, lambda: None)
