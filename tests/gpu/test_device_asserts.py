"""A device assert gets its op, line, value and sample from one run, wherever the error surfaces."""

import shutil
import subprocess
import sys
import textwrap

import pytest
import safetensors.torch

from support.harness import TORCH

TAGGER = """
import os
import torch.nn.functional as F
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 4), nn.Linear(4, 3)
    def forward(self, tokens):
        return self.head(self.words(tokens).mean(1))
model = Tagger().cuda()
optimizer = torch.optim.Adam(model.parameters())
tokens = torch.randint(50, (400, 5))
tokens[325, 2] = 77
def train(rows):
    for batch in torch.utils.data.DataLoader(rows, 8):
        optimizer.zero_grad()
        model(batch.cuda()).sum().backward()
        optimizer.step()
"""
EVALUATE = """
with torch.no_grad():
    total = sum(model(batch.cuda()).sum() for batch in torch.utils.data.DataLoader(tokens, 8))
print(total.item())
"""


def assert_traced(outcome, sample=325):
    cause = outcome.cause
    assert outcome.verdict["replay"]["outcome"] == "reproduced", outcome.stderr[-1500:]
    assert (cause["kind"], cause["op"], cause["sample"]) == ("index-range", "aten.embedding", sample)
    assert "self.words(tokens)" in outcome.blamed_line and "77" in cause["summary"]
    assert any(line.startswith("the kernel asserted") for line in cause["evidence"])


def test_in_training(workspace):
    outcome = workspace.run_training(TAGGER + "train(tokens)")
    assert_traced(outcome)
    assert (outcome.status, outcome.cause["step"], outcome.read_member("output.txt").count(b"Assertion")) == (1, 40, 1)


@pytest.mark.parametrize("prelude", ["train(tokens[:16])", "del optimizer"], ids=["after training", "alone"])
def test_in_a_long_evaluation(workspace, prelude):
    assert_traced(workspace.run_training(f"{TAGGER}{prelude}\n{EVALUATE}"))


def test_a_bad_label_in_an_evaluation_of_floating_point_inputs(workspace):
    outcome = workspace.run_training(
        """
        import torch.nn.functional as F
        model, labels = nn.Linear(4, 3).cuda(), torch.zeros(400, dtype=torch.long)
        labels[325] = 77
        data = torch.utils.data.TensorDataset(torch.randn(400, 4), labels)
        with torch.inference_mode():
            for inputs, targets in torch.utils.data.DataLoader(data, 8):
                loss = F.cross_entropy(model(inputs.cuda()), targets.cuda())
        print(loss.item())
        """
    )
    assert (outcome.cause["kind"], outcome.cause["sample"]) == ("index-range", 325), outcome.stderr[-1500:]
    assert "cross_entropy" in outcome.blamed_line and "77" in outcome.cause["summary"]


def test_an_ordinary_error_in_a_long_evaluation_replays_with_its_real_inputs(workspace):
    outcome = workspace.run_training(
        """
        class Policy(nn.Linear):
            def forward(self, inputs):
                return torch.distributions.Normal(super().forward(inputs.log()), 1.0).mean
        model, data = Policy(4, 3).cuda(), torch.ones(400, 4)
        data[325, 1] = -1
        with torch.no_grad():
            for inputs in torch.utils.data.DataLoader(data, 8):
                model(inputs.cuda())
        """
    )
    assert (outcome.verdict["replay"]["outcome"], outcome.cause["op"]) == ("reproduced", "aten.log"), outcome.stderr


def test_in_generate(workspace):
    outcome = workspace.run_training(
        """
        from transformers import GPT2Config, GPT2LMHeadModel
        config = GPT2Config(vocab_size=16, n_positions=40, n_embd=8, n_layer=1, n_head=2, eos_token_id=None)
        model = GPT2LMHeadModel(config).cuda().eval()
        model.generate(torch.ones(2, 3, dtype=torch.long, device="cuda"), max_new_tokens=60, pad_token_id=0)
        """
    )
    assert (outcome.cause["kind"], outcome.cause["op"]) == ("index-range", "aten.embedding"), outcome.stderr[-1500:]
    assert "model.generate(" in outcome.blamed_line and "index 40" in outcome.cause["summary"]


def test_a_multinomial_that_does_not_replay_is_located_by_its_assert_text(workspace):
    source = """
        model = nn.Embedding(50, 5000).cuda()
        model.weight.data[7] = float("nan")
        with torch.no_grad():
            for token in [1] * 30 + [7]:
                choice = torch.multinomial(model(torch.tensor([token], device="cuda")).softmax(1), 1)
                choice.item()
        """
    outcome = workspace.run_training(source)
    assert (outcome.cause["kind"], outcome.verdict["replay"]["outcome"]) == ("bad-distribution", "unavailable")
    assert "torch.multinomial" in outcome.blamed_line and outcome.cause["evidence"][-1].startswith("likely: ")


@pytest.mark.parametrize("statement", ["table[rows]", "table[rows] = 1.0", "table.index_select(0, rows)"])
def test_an_index_into_a_table_on_the_device(workspace, statement):
    source = f"""
        table, model = torch.randn(1000, 8, device="cuda"), nn.Linear(8, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(12):
            rows = torch.arange(4, device="cuda") + (997 if step == 7 else step)
            {statement}
            model(table[:4]).sum().backward()
            optimizer.step()
        """
    outcome = workspace.run_training(source)
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("index-range", 7), outcome.stderr[-1500:]
    assert statement in outcome.blamed_line and "index 1000" in outcome.cause["summary"]


def test_an_update_that_produced_the_nan_outranks_the_assert(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(8, 4).to("cuda", torch.half)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(12):
            probabilities = model(torch.zeros(4, 8, device="cuda", dtype=torch.half)).float().softmax(1)
            probabilities.gather(1, torch.multinomial(probabilities, 1)).log().sum().backward()
            optimizer.step()
        """
    )
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("nonfinite-update", 0), outcome.stderr[-1500:]
    assert "probability tensor" in str(outcome.verdict["consequences"])


def test_without_replay_the_later_line_is_not_blamed(workspace):
    cause = workspace.run_training(TAGGER + "train(tokens)", "--no-replay").cause
    assert (cause["kind"], cause["line"], cause["sample"]) == ("index-range", None, None)


@pytest.mark.needs_emulator
def test_when_cuda_host_register_is_refused(workspace):
    workspace.env["CUDA_EMULATOR_NO_REGISTER"] = "1"
    outcome = workspace.run_training(TAGGER + "train(tokens.cuda())")
    assert_traced(outcome)
    assert outcome.status == 1


def test_with_64_mb_of_shared_memory(workspace):
    mount_command = (
        "unshare",
        "--user",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
        "sh",
    )
    if not shutil.which("unshare") or subprocess.run([*mount_command, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = f"{TAGGER}tokens = torch.full((10_000_000, 1), 3)\ntokens[-1] = 77\n"
    source += "model(tokens.cuda()[1:]).sum().item()"
    assert_traced(
        workspace.run_monitored(*mount_command, sys.executable, workspace.write_file(TORCH + source)), sample=None
    )


@pytest.mark.needs_emulator
def test_an_incomplete_device_to_host_copy_is_never_used(workspace):
    workspace.env["CUDA_EMULATOR_LAG_MS"] = "60000"
    source = """
        import os
        inputs = [torch.full((4,), float(index), device="cuda") for index in range(10)]
        model = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for step, batch in enumerate(inputs):
            outputs = model(batch)
            if step == 9:
                os.kill(os.getpid(), 9)
            outputs.sum().backward()
            optimizer.step()
        """
    outcome = workspace.run_training(textwrap.dedent(source))
    inputs = safetensors.torch.load(outcome.read_member("tensors/input.safetensors")).values()
    assert sorted(batch[0].item() for batch in inputs if batch.shape == (4,)) == [6, 7, 8]
    assert "had not left the GPU" in outcome.verdict["replay"]["reason"]
