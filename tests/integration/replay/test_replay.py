"""The contents of a bundle, and which failures can be replayed from it."""

import shutil
import sys

import pytest
import safetensors.torch

from support.harness import LOOP, TORCH, assert_reproduced


def test_a_bundle_replays_elsewhere_with_its_sources_gone(workspace):
    workspace.write_file(
        """
        import random
        import numpy as np
        from torch import nn
        print("the module's top level ran")
        SCALE = 3

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(9, 6), nn.Linear(6, 9, bias=False)
                self.head.weight = self.embed.weight
                self.norm, self.drop, self.squash = nn.BatchNorm1d(6), nn.Dropout(0.3), lambda x: x.tanh() * SCALE
                self.norm.register_forward_hook(lambda module, inputs, output: output + 1)
                self.temperature = 1.0

            def __getstate__(self):
                raise TypeError("not to be pickled")

            def forward(self, tokens):
                hidden = self.drop(self.norm(self.embed(tokens))) * random.random() * np.random.rand()
                self.balance = hidden.square().mean()
                return self.head(self.squash(hidden)) / self.temperature
        """,
        "project/net.py",
    )
    script = workspace.write_file(
        TORCH
        + """
from net import Net
model, unrelated = Net(), nn.Parameter(torch.zeros(3))
optimizer = torch.optim.AdamW([*model.parameters(), unrelated])
for batch in range(24):
    model.temperature = 1 + batch // 3
    tokens = torch.randint(9, (8,))
    loss = nn.functional.cross_entropy(model(tokens), tokens) + model.balance
    loss = loss + (unrelated * 0 + (batch != 13)).sqrt().sum()
    loss.backward()
    if batch % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()
""",
        "project/train.py",
    )
    outcome = workspace.run_monitored(sys.executable, script, flags=["--no-replay"])
    assert (outcome.status, outcome.cause["kind"], outcome.cause["line"]) == (0, "nonfinite-backward", None)
    bundle = shutil.move(outcome.bundles[0], workspace.path / "moved.zip")
    shutil.rmtree(workspace.path / "project")

    status, verdict = workspace.replay_bundle(bundle)

    assert (status, verdict["replay"]["exact"], verdict["replay"]["weights"]) == (0, True, "exact")
    assert ".sqrt()" in verdict["cause"]["source"]
    assert (verdict["cause"]["op"], verdict["cause"]["step"]) == ("aten.sqrt", 4)


def test_the_bundle_holds_batches_distributions_generators_and_weights(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(7):
            x = torch.tensor([[float(step)] * 4] * 2, dtype=torch.bfloat16)
            choice = torch.distributions.Categorical(logits=model(x.float()))
            optimizer.zero_grad()
            (choice.entropy().sum() / (step != 6)).backward()
            optimizer.step()
        """,
        "--no-replay",
    )
    tensors_by_role = {
        role: list(safetensors.torch.load(outcome.read_member(f"tensors/{role}.safetensors")).values())
        for role in ("input", "distribution", "rng", "weights", "optimizer")
    }
    assert sorted(batch[0, 0].item() for batch in tensors_by_role["input"]) == [3, 4, 5, 6]
    assert {tuple(logits.shape) for logits in tensors_by_role["distribution"]} == {(2, 3)}
    assert all(weight.isfinite().all() for weight in tensors_by_role["weights"])
    assert tensors_by_role["rng"] and tensors_by_role["optimizer"]
    assert outcome.read_member("environment.json")["versions"]["torch"].startswith("2.")
    assert "initialised" in outcome.read_member("cuda.json")["torch"]
    assert outcome.read_member("stacks.json")[0]["threads"][0]["frames"]


def test_a_large_model_is_saved_in_full_at_its_first_failing_step(workspace):
    outcome = workspace.run_training(
        """
model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Flatten(), nn.Linear(64 * 36, 200)).to(memory_format=torch.channels_last)
def loss(step):
    y = model(torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last))
    return (y.abs() * (step != 5)).log().mean()
"""
        + LOOP
    )
    assert_reproduced(outcome, "nonfinite-forward", ".log()")
    assert "log of 0" in outcome.cause["evidence"][0]


def test_a_step_that_needs_missing_weights_is_unavailable_not_clean(workspace):
    source = """
model = nn.Linear(4, 4)
model.bias.data.fill_(-5.0)
def loss(step):
    return (model.bias + (10 if step < 4 else 0)).log().sum()
"""
    outcome = workspace.run_training(source + LOOP, "--max-weights", "0")
    status, verdict = workspace.replay_bundle(outcome.bundles[0])
    assert (status, verdict["replay"]["outcome"], verdict["replay"]["weights"]) == (4, "unavailable", "placeholder")


def test_an_input_rewritten_through_numpy_is_copied_at_each_use(workspace):
    outcome = workspace.run_training(
        """
        import numpy as np
        model, buffer = nn.Linear(4, 1), np.ones((2, 4), np.float32)
        optimizer, x = torch.optim.SGD(model.parameters()), torch.from_numpy(buffer)
        for value in (1.0, np.nan, 2.0):
            buffer[1, 2] = value
            model(x.to("cpu")).sum().backward()
        optimizer.step()
        """
    )
    assert_reproduced(outcome, "nonfinite-data", "model(x")
    assert "NaN at element [1, 2]" in outcome.cause["evidence"][0]


def test_only_the_rows_taken_from_a_large_table_are_kept(workspace):
    outcome = workspace.run_training(
        """
table = torch.randn(1_000_000, 4)
table[5003] = float("inf")
model = nn.Linear(4, 1)
def loss(step):
    return model(table[torch.arange(8) + 1000 * step]).square().mean()
"""
        + LOOP
    )
    assert outcome.cause["kind"] == "nonfinite-data"
    assert outcome.bundles[0].stat().st_size < 200_000


def test_a_generator_step_uses_tensors_from_before_the_discriminators_update(workspace):
    outcome = workspace.run_training(
        """
        G, D = nn.Linear(4, 4), nn.Linear(4, 1)
        for_g, for_d = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
        for step in range(6):
            gain = torch.full((8, 1), float(step != 3))
            fake = (G(torch.randn(8, 4)).square() * gain).sqrt()
            for_d.zero_grad()
            D(fake.detach()).square().mean().backward()
            for_d.step()
            for_g.zero_grad()
            D(fake).mean().backward()
            for_g.step()
        """
    )
    assert_reproduced(outcome, "nonfinite-backward", "fake =")


def test_one_backward_pass_may_feed_two_optimizers(workspace):
    outcome = workspace.run_training(
        """
        a, b = nn.Linear(4, 4), nn.Linear(4, 4)
        optimizers = [torch.optim.SGD(part.parameters()) for part in (a, b)]
        for step in range(6):
            x = torch.randn(2, 4)
            second = (b(x).square() * (step != 3)).sqrt().sum()
            (a(x).sum() + second).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        """
    )
    assert_reproduced(outcome, "nonfinite-backward", "second =")


def test_autocast_custom_functions_checkpoints_and_recurrent_state(workspace):
    outcome = workspace.run_training(
        """
from torch.utils.checkpoint import checkpoint
class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()
    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].sqrt() / 2
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.other, self.state = nn.Linear(4, 4), nn.Parameter(torch.ones(4)), None
    def forward(self, batch, *, scale):
        y = self.cell(batch["x"][0]) * scale + (0 if self.state is None else self.state)
        self.state = y.detach()
        return y
model = Net()
def loss(step):
    with torch.autocast("cpu", torch.bfloat16):
        y = model({"x": [torch.randn(3, 4)]}, scale=2)
        y = checkpoint(model.cell, y, use_reentrant=False)
    return y.float().square().sum() + Root.apply(model.other.square() * (step != 5)).sum()
"""
        + LOOP
    )
    assert_reproduced(outcome, "nonfinite-backward", "x.sqrt()")


@pytest.mark.parametrize(
    "compile_statement",
    ["model = torch.compile(model, backend='aot_eager')", "step = torch.compile(step, backend='eager')"],
)
def test_compiled_code_is_replayed_eagerly(workspace, compile_statement):
    outcome = workspace.run_training(
        f"""
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) / x.sum()
        model = Net(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        {compile_statement}
        for index in range(6):
            step(torch.rand(2, 4) * (index != 4))
        """
    )
    assert (outcome.cause["step"], outcome.verdict["replay"]["outcome"]) == (4, "reproduced"), outcome.stderr
    assert "/ x.sum()" in outcome.blamed_line


def test_a_fault_in_a_long_evaluation_is_replayed(workspace):
    outcome = workspace.run_training(
        "model = nn.Linear(4, 4)\ndef loss(step): return model(torch.ones(4)).sum()"
        + LOOP
        + "with torch.no_grad():\n    for index in range(50):\n        model(torch.ones(3 if index == 40 else 4))\n"
    )
    assert_reproduced(outcome, "exception", "index == 40", exact=None)


def test_an_unserializable_attribute_is_reported(workspace):
    outcome = workspace.run_training(
        """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) / next(self.divisors)
model = Net(4, 4)
model.divisors = (float(step != 3) for step in range(99))
def loss(step): return model(torch.ones(4)).sum()
"""
        + LOOP
    )
    assert outcome.verdict["replay"]["outcome"] == "unavailable"
    assert "generator" in outcome.verdict["replay"]["reason"]
    assert (outcome.cause["step"], outcome.cause["line"]) == (3, None)


def test_a_segfault_in_the_model_replays_and_a_kill_is_clean(workspace):
    source = """
import ctypes, os
class Net(nn.Linear):
    def forward(self, x):
        if x.max() > 4:
            {}
        return super().forward(x)
model = Net(4, 4)
def loss(step): return model(torch.tensor([float(step)] * 4)).sum()
"""
    crashed = workspace.run_training(source.format("ctypes.string_at(8)") + LOOP)
    assert (crashed.status, crashed.cause["step"]) == (-11, 5)
    assert_reproduced(crashed, "segfault", "string_at", exact=None)

    killed = workspace.run_training(source.format("'GPUMON_SOCKET' in os.environ and os.kill(os.getpid(), 9)") + LOOP)
    assert (killed.status, killed.cause["kind"], killed.cause["step"]) == (-9, "killed", 5)
    assert workspace.replay_bundle(killed.bundles[0])[0] == 1


def test_an_unrecorded_attribute_change_makes_a_replay_unavailable_not_clean(workspace):
    outcome = workspace.run_training(
        """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) / self.settings["scale"]
model = Net(4, 4)
model.settings = {}
def loss(step):
    model.settings["scale"] = 4 - step
    return model(torch.ones(4)).sum()
"""
        + LOOP
    )
    assert outcome.verdict["replay"]["outcome"] == "unavailable"
    assert "attributes of Net had changed" in outcome.verdict["replay"]["reason"]


def test_a_checkpoint_supplies_weights_that_the_bundle_lacks(workspace):
    source = """
model = nn.Sequential(nn.Linear(4, 4))
model[0].bias.data.fill_(-5.0)
torch.save({"epoch": 1, "model": model.state_dict()}, "last.pt")
def loss(step):
    return (model(torch.zeros(4)) + (10 if step < 4 else 0)).log().sum()
"""
    bundle = workspace.run_training(source + LOOP, "--max-weights", "0", "--no-replay").bundles[0]
    assert workspace.replay_bundle(bundle)[0] == 4
    status, verdict = workspace.replay_bundle(bundle, "--weights", "last.pt")
    assert (status, verdict["replay"]["weights"], verdict["cause"]["op"]) == (0, "stale", "aten.log")
    assert "could not read" in workspace.replay_bundle(bundle, "--weights", "train.py")[1]["replay"]["reason"]


def test_a_module_constructed_on_every_step_replays_with_that_steps_settings(workspace):
    outcome = workspace.run_training(
        """
model = nn.Linear(4, 4)
def loss(step):
    return nn.CrossEntropyLoss(ignore_index=step)(model(torch.ones(2, 4)), torch.tensor([3, 3]))
"""
        + LOOP
    )
    assert_reproduced(outcome, "nonfinite-forward", "CrossEntropyLoss")
    assert "ignore_index (3)" in outcome.cause["evidence"][0]
