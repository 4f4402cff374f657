"""The replay tools: edited source, the debugger, batch minimization, export, and the Python API."""

import json
import sys

import pytest

from support.harness import TORCH, Workspace

pytestmark = pytest.mark.xdist_group("workbench")

MODEL = """
import torch
from torch import nn

FLOOR = 0.0

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x, keep):
        hidden = self.layer(x)
        length = keep.sum(1, keepdim=True)
        return hidden / (length + FLOOR)
"""
SCRIPT = """
from net import Net
from torch.utils.data import DataLoader, TensorDataset

open("ran", "a").write("x")
features, masks = torch.randn(64, 3), torch.ones(64, 3)
masks[41] = 0
model = Net()
optimizer = torch.optim.Adam(model.parameters())

def objective(out, mask):
    per_step = (out * mask).square()
    per_row = per_step.view(len(mask), -1).sum(1) / mask.sum(1)
    return per_row.mean()

for x, mask in DataLoader(TensorDataset(features, masks), 16):
    optimizer.zero_grad()
    torch.distributions.Normal(x, 1.0)
    loss = objective(model(x, KEEP), mask)
    loss.backward()
    optimizer.step()
"""


def record_failure(tmp_path_factory, keep_expression):
    workspace = Workspace(tmp_path_factory.mktemp("workbench"))
    workspace.write_file(MODEL, "net.py")
    workspace.script = TORCH + SCRIPT.replace("KEEP", keep_expression)
    workspace.bundle = workspace.run_script(workspace.script, "--no-replay").bundles[0]
    return workspace


@pytest.fixture(scope="module")
def model_failure(tmp_path_factory):
    return record_failure(tmp_path_factory, "mask")


@pytest.fixture(scope="module")
def loss_failure(tmp_path_factory):
    return record_failure(tmp_path_factory, "mask + 1")


def replay_edited_source(workspace, source_directory, model=MODEL, script=None):
    (source_directory / "net.py").write_text(model)
    (source_directory / "train.py").write_text(script or workspace.script)
    status, verdict = workspace.replay_bundle(workspace.bundle, "--source", source_directory)
    assert (workspace.path / "ran").read_text() == "x" and not (source_directory / "ran").exists()
    return status, verdict


LOSS_FIX = ("/ mask.sum(1)", "/ mask.sum(1).clamp(min=1)")


@pytest.mark.parametrize(
    "model",
    [
        MODEL.replace("FLOOR = 0.0", "FLOOR = 1e-3"),
        MODEL.replace("(length + FLOOR)", "self.safe(length)").replace(
            "FLOOR = 0.0", "import math\ndef floor(): return math.e"
        )
        + "\n    def safe(self, length):\n        return length + floor()\n",
    ],
)
def test_edited_model_code_is_replayed(model_failure, tmp_path, model):
    status, verdict = replay_edited_source(model_failure, tmp_path, model, model_failure.script.replace(*LOSS_FIX))
    assert (status, verdict["source"]["fault_gone"]) == (1, True)


def test_an_edit_that_only_moves_the_fault_reports_the_new_location(model_failure, tmp_path):
    status, verdict = replay_edited_source(
        model_failure,
        tmp_path,
        MODEL.replace("(length + FLOOR)", "1\n").replace(
            "hidden = self.layer(x)", "\n        hidden = self.layer(x) * keep.log()"
        ),
    )
    assert (status, verdict["source"]["fault_gone"]) == (0, False)
    assert (verdict["cause"]["op"], verdict["cause"]["source"]) == ("aten.log", "hidden = self.layer(x) * keep.log()")


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (*LOSS_FIX, 1),
        ("    per_row = per", "    mask = mask + 1e-3\n    per_row = per", 1),
        ("/ mask.sum(1)", "/ (2 * mask.sum(1))", 0),
        ("/ mask.sum(1)", "/ (mask.sum(1) + features.std())", 4),
        ("masks[41] = 0", "masks[41] = 1", 4),
    ],
)
def test_edited_loss_code_is_replayed_or_reported_as_unavailable(loss_failure, tmp_path, old, new, status):
    actual_status, verdict = replay_edited_source(loss_failure, tmp_path, script=loss_failure.script.replace(old, new))
    assert (actual_status, verdict["source"]["fault_gone"]) == (status, {0: False, 1: True, 4: None}[status]), verdict
    assert [edit["obstacle"] is None for edit in verdict["source"]["edits"]] == [status != 4]


def test_invalid_source_and_export_directories_are_rejected(loss_failure, tmp_path):
    assert "holds none" in loss_failure.run_gpumon("replay", loss_failure.bundle, "--source", tmp_path).stderr
    (tmp_path / "net.py").write_text("def (")
    result = loss_failure.run_gpumon("replay", loss_failure.bundle, "--source", tmp_path)
    assert (result.returncode, "net.py:1 is not valid Python" in result.stderr) == (2, True)
    (tmp_path / "reproduce.py").write_text("mine")
    assert loss_failure.run_gpumon("replay", loss_failure.bundle, "--export", tmp_path).returncode == 2
    assert (tmp_path / "reproduce.py").read_text() == "mine"


def test_pdb_stops_at_the_op_with_its_operands(model_failure):
    pdb_commands = "p 'zero at', (args[1] == 0).nonzero()[0, 0].item()\nup\np 'live', length.shape\nq\n"
    result = model_failure.run_gpumon("replay", model_failure.bundle, "--pdb", input=pdb_commands)
    assert result.returncode == 0 and "Traceback" not in result.stderr
    for expected_text in (
        "op = aten.div.Tensor",
        "-> return hidden / (length",
        "('zero at', 9)",
        "torch.Size([16, 1])",
    ):
        assert expected_text in result.stdout


def test_the_batch_is_minimized_and_exported_as_a_standalone_script(loss_failure, tmp_path):
    status, verdict = loss_failure.replay_bundle(loss_failure.bundle, "--minimize", "--export", tmp_path / "report")
    assert (status, verdict["minimized"]["rows"], verdict["minimized"]["samples"]) == (0, [9], [41])
    script = tmp_path / "report/reproduce.py"
    assert "gpumon" not in script.read_text() and "/ mask.sum(1)" in script.read_text()
    assert (
        "AssertionError: non-finite value made in the forward pass"
        in loss_failure.run_command(sys.executable, script).stderr
    )


def test_minimize_keeps_both_rows_of_a_fault_that_needs_two(workspace):
    outcome = workspace.run_training(
        """
        model, x = nn.Linear(3, 3), torch.randn(12, 3)
        x[10] = x[3]
        optimizer, out = torch.optim.SGD(model.parameters()), model(x)
        ((out[:, None] - out).square().sum(-1) + torch.eye(len(x))).sqrt().sum().backward()
        optimizer.step()
        """,
        "--no-replay",
    )
    assert (
        "2 of 12 rows still fail: rows 3, 10" in workspace.run_gpumon("replay", outcome.bundles[0], "--minimize").stdout
    )


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("(nn.functional.dropout(model(x)).relu_() * 0).sqrt().sum().backward(); optimizer.step()", "backward pass"),
        ("nn.functional.cross_entropy(model(x), torch.tensor([0, 7]))", "IndexError"),
        ("torch.distributions.Normal(model(x), -model(x).abs())", "ValueError"),
        ("(model.half()(x.half() * 0)).sum().backward(); optimizer.step()", "update"),
    ],
)
def test_each_kind_of_fault_is_exported(workspace, step, error):
    source = f"model, x = nn.Linear(3, 3), torch.randn(2, 3)\noptimizer = torch.optim.Adam(model.parameters())\n{step}"
    _, verdict = workspace.replay_bundle(workspace.run_training(source, "--no-replay").bundles[0], "--export", "out")
    assert error in verdict["exported"]["error"]


def test_the_api_opens_batches_distributions_and_weights(model_failure):
    program = """
import json, sys, gpumon
crash = gpumon.load()
assert "torch" not in sys.modules and "non-finite" in repr(crash)
[mask, *_] = [item for item in crash.batches if item.step == crash.verdict.cause.step and item.field == "[1]"]
from net import Net
Net().load_state_dict(crash.weights["Net"])
normal = crash.distributions[-1]
print(json.dumps([mask.samples[mask.tensor.sum(1).argmin()], normal.name, list(normal.parameters["loc"].shape)]))
"""
    result = model_failure.run_command(sys.executable, "-c", program)
    assert json.loads(result.stdout or "0") == [41, "Normal", [16, 3]], result.stderr


def test_safetensors_supply_missing_weights(workspace):
    outcome = workspace.run_training(
        """
        from safetensors.torch import save_file
        model = nn.Linear(2, 2)
        nn.init.constant_(model.weight, -5.0)
        save_file(model.state_dict(), "model.safetensors")
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(2)).log().sum().backward()
        optimizer.step()
        """,
        "--max-weights=0",
    )
    assert outcome.verdict["replay"]["outcome"] == "unavailable"
    assert workspace.replay_bundle(outcome.bundles[0], "--weights", ".")[0] == 0
