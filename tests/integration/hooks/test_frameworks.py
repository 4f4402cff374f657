"""Real frameworks, whose training loops each call torch differently."""

import sys

import pytest


def test_lightning_with_a_forward_that_reads_the_trainers_step(workspace):
    pytest.importorskip("lightning")
    outcome = workspace.run_training(
        """
        import lightning as L
        class Task(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(3, 2)
            def forward(self, x):
                return self.layer(x) / (7 - self.global_step)
            def training_step(self, batch, index):
                return self(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(40, 3), 4))
        """
    )
    assert (outcome.cause["step"], outcome.verdict["replay"]["exact"]) == (7, True)
    assert "self.global_step" in outcome.blamed_line


def test_accelerate_and_transformers_in_bfloat16_with_checkpointing(workspace):
    pytest.importorskip("accelerate")
    outcome = workspace.run_training(
        """
        from accelerate import Accelerator
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(vocab_size=500, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
        accelerator, model = Accelerator(mixed_precision="bf16", cpu=True), LlamaForCausalLM(LlamaConfig(**sizes))
        model.gradient_checkpointing_enable()
        texts = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(500, (8, 9))]
        texts[5]["labels"][:] = -100
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(texts)
        )
        for batch in loader:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        """
    )
    assert (outcome.cause["sample"], outcome.verdict["replay"]["exact"]) == (5, True), outcome.stderr
    assert "every target is ignore_index" in outcome.cause["evidence"][0]


def test_stable_baselines_sac_with_its_three_optimizers(workspace):
    pytest.importorskip("stable_baselines3")
    outcome = workspace.run_training(
        """
        import gymnasium as gym
        from stable_baselines3 import SAC
        ticks = iter(range(1000))
        env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: float("inf") if next(ticks) == 30 else r)
        SAC("MlpPolicy", env, learning_starts=20, batch_size=32, seed=0, device="cpu").learn(60)
        """
    )
    assert (outcome.cause["kind"], outcome.verdict["replay"]["exact"]) == ("nonfinite-data", True)
    evidence = "\n".join(outcome.cause["evidence"])
    assert "TransformReward returned inf as the reward of its step 31" in evidence
    assert "replay_buffer.rewards[30, 0] is inf" in evidence


def test_a_checked_environment_behaves_and_pickles_as_before(workspace):
    pytest.importorskip("gymnasium")
    outcome = workspace.run_script(
        """
        import copy, inspect, os, subprocess, sys, traceback, cloudpickle, gymnasium as gym, numpy as np
        class Maze(gym.Env):
            def step(self, action: int):
                "Moves."
                return {"distance": np.array([np.inf, -np.inf])}, 1 / action, False, False, {}
        print(copy.deepcopy(Maze()).step(action=2), inspect.signature(Maze().step), Maze.step.__doc__)
        try:
            Maze().step(0)
        except ZeroDivisionError:
            print(traceback.format_exc(), flush=True)
        program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).step(1))"
        subprocess.run([sys.executable, "-E", "-c", program], input=cloudpickle.dumps(Maze()), check=True)
        """
    )
    assert (outcome.status, outcome.stderr, outcome.stdout) == (
        0,
        "",
        workspace.run_command(sys.executable, "train.py").stdout,
    )
    assert [event["field"] for event in outcome.get_events("bad_environment")] == ["observation['distance']"]
