"""Training jobs of ordinary size, on a GPU. Each injected fault is in row 3 of batch 20."""

import sys
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("jobs") / "full_size.py"
HEALTHY_CASES = ["gpt2", "1b+lora", "resnet", "resnet+fp16", "ddp", "fsdp", "compile", "graphs"]

pytestmark = pytest.mark.needs_gpu


@pytest.mark.parametrize("case", HEALTHY_CASES)
def test_a_healthy_job_ends_with_the_same_weights(workspace, case):
    command = sys.executable, JOB, f"{case}+deterministic"
    outcome, baseline = workspace.run_monitored(*command), workspace.run_command(*command)
    assert (outcome.status, baseline.stdout.endswith("finite True\n")) == (0, True), outcome.stderr[-3000:]
    assert (outcome.stdout, any(outcome.verdict.values())) == (baseline.stdout, False), outcome.verdict


@pytest.mark.parametrize(
    ("case", "kind", "line", "sample"),
    [
        ("token", "index-range", "model(input_ids=tokens", 83),
        ("eval", "index-range", "model(input_ids=tokens", 83),
        ("compile+token", "index-range", "model(input_ids=tokens", 83),
        ("ddp+token", "index-range", "model(input_ids=tokens", 83),
        ("7b+lora+token", "index-range", "model(input_ids=tokens", 83),
        ("empty", "nonfinite-forward", "/ mask.sum(1)", 83),
        ("ddp+empty", "nonfinite-forward", "/ mask.sum(1)", 83),
        ("graphs+empty", "nonfinite-forward", "/ mask.sum(1)", 83),
        ("1b+lora+empty", "nonfinite-forward", "/ mask.sum(1)", 83),
        ("sqrt", "nonfinite-backward", ".sqrt()", 83),
        ("resnet+pixel", "nonfinite-data", "model(images)", 1283),
        ("resnet+label", "index-range", "F.cross_entropy(model(images)", 1283),
        ("generate", "bad-distribution", "model.generate(", None),
        ("triton", "cuda-illegal-access", None, None),
        ("fsdp+empty", "nonfinite-forward", None, None),
        ("oom", "gpu-oom", "model(input_ids=tokens", None),
        ("captured", "nonfinite-forward", None, None),
    ],
)
def test_each_fault_gets_its_verdict(workspace, case, kind, line, sample):
    outcome = workspace.run_monitored(sys.executable, JOB, case)
    print(outcome.stderr.partition("gpumon:")[2])
    assert (outcome.cause["kind"], outcome.cause["sample"]) == (kind, sample)
    assert outcome.cause["line"] is None if line is None else line in outcome.blamed_line
