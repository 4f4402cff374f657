"""Repeated steps reuse the cached calls of the previous step. Every difference must still be recorded on the tape."""

import sys

import pytest

from support.harness import TORCH, assert_reproduced

# No change alters the number of calls, which would invalidate all later cached calls regardless of their guards.
# The loss stays finite, so that replay compares it, and the other gradients, with the job's bit for bit.
REPEATING_JOB = """
import numpy as np
from gpumon_hooks.training.tape.segment import Segment
encoded, add_call, step = [], Segment.add_call, None
Segment.add_call = lambda *args: encoded.append(step) or add_call(*args)

first, second, trap = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters(), trap])
whole, table = torch.arange(4) + (1 << 30), torch.randn(3, 4)
for step in range(21):
    odd = step == 20
    x = torch.randn(6 if odd else 5, 4)
    a, b = first(x), second(x)
    terms = [
        a * (0.25 if odd else 0.5),
        a * np.float32(3 if odd else 2),
        a * (whole * (1.0 if odd else 1) - whole.new_full((4,), 1 << 30)),
        torch.copysign(a, -0.0 if odd else 0.0),
        (b if odd else a).sin(),
        (torch.tanh if odd else torch.cos)(a),
        (second if odd else first)(a),
        a @ (second if odd else first).weight,
        a.clamp(None if odd else b, b + 0.1),
        torch.add(a, b, alpha=3 if odd else 2),
        a.clamp(**({"min": 0.1, "max": 0.2} if odd else {"min": 0.1})),
        torch.cat([a, b, a] if odd else [a, b]),
        a[:, 1 : 4 if odd else 3],
        a.to(torch.bfloat16 if odd else torch.float64).float(),
        a * table[2 if odd else 1],
    ]
    with torch.set_grad_enabled(not odd):
        terms.append(a.square())
    with torch.autocast("cpu", enabled=odd):
        terms.append(a @ b.T)
    terms.append(a + (b if odd else table)[0])
    terms.append(torch.distributions.Normal(b if odd else a, 1.0).log_prob(a / 2))
    loss = sum(term.double().sin().sum() for term in terms)
    optimizer.zero_grad()
    (loss + (trap * 0 + (not odd)).sqrt().sum()).backward()
    optimizer.step()
print(encoded.count(0), encoded.count(19))
"""


def test_every_kind_of_change_after_many_equal_steps_is_replayed_bit_for_bit(workspace):
    outcome = workspace.run_training(REPEATING_JOB)
    assert_reproduced(outcome, "nonfinite-backward", "(trap * 0")
    first_step_encode_count, repeated_step_encode_count = map(int, outcome.stdout.split())
    assert repeated_step_encode_count < first_step_encode_count / 10


def test_identical_calls_on_different_lines_are_distinguished(workspace):
    workspace.write_file("def ratio(x, count): return x / count", "site-packages/library.py")
    outcome = workspace.run_training(
        """
        import sys
        sys.path.append("site-packages")
        from library import ratio
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(13):
            y, count = model(torch.ones(4)), torch.full((4,), float(step < 12))
            if step < 12:
                loss = ratio(y, count)
            else:
                loss = ratio(y, count)  # rarely
            loss.sum().backward()
            optimizer.step()
        """
    )
    assert_reproduced(outcome, "nonfinite-forward", "# rarely")


def test_a_table_that_has_grown_is_not_copied_in_full(workspace):
    outcome = workspace.run_training(
        """
        model, small, large = nn.Linear(4, 4), torch.ones(8, 4), torch.zeros(100_000, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(13):
            optimizer.zero_grad()
            rows = (large if step == 12 else small)[2:6]
            (model(rows) / rows).sum().backward()
            optimizer.step()
        """
    )
    assert_reproduced(outcome, "nonfinite-forward", "/ rows")
    assert len(outcome.read_member("tensors/input.safetensors")) < 10_000


def test_an_optimizer_setting_that_changes_late_is_replayed(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(13):
            optimizer.param_groups[0]["eps"] = 0.0 if step == 12 else 1e-8
            optimizer.zero_grad()
            model(torch.tensor([0.0, 1, 1, 1])).sum().backward()
            optimizer.step()
        """
    )
    assert_reproduced(outcome, "nonfinite-update", "optimizer.step()")


@pytest.mark.parametrize(
    "change",
    [
        "model.double()",
        "for weight in model.parameters(): weight.data = weight.data.double()",
        "model.weight.data = torch.cat([model.weight.data] * 2)",
    ],
)
def test_large_weights_that_are_replaced_late_are_saved_with_their_new_values(workspace, change):
    outcome = workspace.run_training(
        f"""
        model = nn.Linear(400, 400, bias=False)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(13):
            if step == 12:
                y = None  # Its graph knows the weight's old shape.
                {change}
            optimizer.zero_grad()
            y = model(torch.randn(2, 400, dtype=model.weight.dtype))
            (y.abs() * (step != 12)).sqrt().sum().backward()
            optimizer.step()
        """
    )
    assert_reproduced(outcome, "nonfinite-backward", ".sqrt()")


def test_a_call_that_repeats_warns_and_raises_from_the_jobs_own_line(workspace):
    source = (
        TORCH
        + """
import warnings
warnings.simplefilter("always")
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
for step in range(13):
    y = model(torch.ones(1, 4))
    spread = y.std(0)
    loss = nn.functional.mse_loss(y, torch.ones(4)) + nn.functional.nll_loss(y, torch.tensor([step // 3]))
    loss.backward()
    optimizer.step()
"""
    )
    outcome, baseline = workspace.run_script(source), workspace.run_command(sys.executable, workspace.path / "train.py")
    assert baseline.stderr.count("train.py:") == 26 and outcome.stderr.startswith(baseline.stderr)
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("index-range", 12)
