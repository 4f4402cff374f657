"""Training loops that were written after the tuning, to show whether its gains hold elsewhere. See workloads.py."""

import copy
import itertools
import os
import random

import torch
from torch import nn
from torch.nn import functional

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")


def build_mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def train_gan(instrument, on_step):
    """Two optimizers, and a gradient penalty."""
    networks = nn.ModuleList([build_mlp(32, 256, 256, 128), build_mlp(128, 256, 256, 1)])
    instrument(networks)
    (generator, critic), data = networks, torch.randn(4096, 128, device=DEVICE)
    generator_optimizer, critic_optimizer = (torch.optim.RMSprop(part.parameters(), 1e-5) for part in networks)
    while True:
        real = data[torch.randint(4096, (128,), device=DEVICE)].requires_grad_()
        fake, scores = generator(torch.randn(128, 32, device=DEVICE)), critic(real)
        (gradients,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        loss = functional.softplus(critic(fake.detach())) + functional.softplus(-scores)
        critic_optimizer.zero_grad()
        (loss.mean() + 5 * gradients.square().sum(1).mean()).backward()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()
        on_step()


def train_recurrent(instrument, on_step):
    """Unrolled manually, to a different length in every step."""
    parts = nn.ModuleList([nn.Embedding(200, 64), nn.GRUCell(64, 128), nn.Linear(128, 200)]).to(DEVICE)
    instrument(parts)
    (embed, cell, head), lengths = parts, random.Random(0)
    optimizer = torch.optim.SGD(parts.parameters(), 0.01, momentum=0.9)
    while True:
        tokens = torch.randint(200, (32, lengths.randint(10, 40)), device=DEVICE)
        state, loss = None, 0
        for position in range(tokens.shape[1] - 1):
            state = cell(embed(tokens[:, position]), state)
            loss = loss + functional.cross_entropy(head(state), tokens[:, position + 1])
        optimizer.zero_grad()
        (loss / tokens.shape[1]).backward()
        optimizer.step()
        on_step()


def train_diffusion(instrument, on_step):
    """With autocast, two micro-batches, a schedule, and a moving average of the weights."""
    model, data = build_mlp(257, 512, 512, 512, 256), torch.randn(4096, 256, device=DEVICE)
    average = copy.deepcopy(model).requires_grad_(False)
    instrument(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    while True:
        for clean in data[torch.randint(4096, (2, 256), device=DEVICE)]:
            noise, level = torch.randn_like(clean), torch.rand(256, 1, device=DEVICE)
            with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
                prediction = model(torch.cat([clean * (1 - level).sqrt() + noise * level.sqrt(), level], 1))
                loss = functional.mse_loss(prediction, noise) / 2
            loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for average_weight, weight in zip(average.parameters(), model.parameters(), strict=True):
                average_weight.lerp_(weight, 0.001)
        on_step()


def train_lightning_autoencoder(instrument, on_step):
    import lightning

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = build_mlp(784, 256, 32), build_mlp(16, 256, 784)

        def training_step(self, batch, _batch_index):
            mean, raw_scale = self.encode(batch).chunk(2, -1)
            posterior = torch.distributions.Normal(mean, functional.softplus(raw_scale) + 1e-3)
            divergence = (mean.square() + posterior.scale.square() - 2 * posterior.scale.log()).mean()
            loss = functional.mse_loss(self.decode(posterior.rsample()), batch) + divergence
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_args):
            on_step()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-4)

    model = Autoencoder()
    instrument(model)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator=torch.device(DEVICE).type, devices=1, max_epochs=-1, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.rand(16_384, 784), 128, shuffle=True))


# Each value is the training loop and its steps per turn.
FRESH_WORKLOADS = {
    "gan": (train_gan, 40),
    "recurrent": (train_recurrent, 20),
    "diffusion": (train_diffusion, 15),
    "lightning": (train_lightning_autoencoder, 40),
}
