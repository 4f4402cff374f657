"""Metrics recorded before a failure: layer statistics, distributions, phase timings and early warnings."""

import math
import random

import pytest

from gpumon.diagnosis.trends import TrendDetector
from gpumon.state import series
from gpumon.state.run import RunState

PROCESS_START = {"type": "process_start", "time": 0, "process": "p", "pid": 1, "rank": None, "stdlib": "/lib"}


def get_training_process(outcome):
    return next(process for process in RunState(outcome.events).processes.values() if process.series)


def get_alert_kinds(outcome):
    return [event["finding"]["kind"] for event in outcome.get_events("alert") if not event["withdrawn"]]


@pytest.mark.parametrize("flags", [(), ("--light",)])
def test_layer_statistics_match_torch(workspace, flags):
    outcome = workspace.run_training(
        """
        model = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 1, bias=False)))
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(16, 4)
        with torch.no_grad():
            hidden, before = model[0](x).relu(), model[1][1].weight.clone()
        model(x).square().mean().backward()
        optimizer.step()
        last = model[1][1].weight
        ratio = (last - before).norm() / before.norm()
        for figure in (hidden == 0).sum(), hidden.max(), last.grad.norm(), before.min(), ratio:
            print(figure.item())
        """,
        *flags,
    )
    latest = get_training_process(outcome).models["Sequential"].get_latest_readings()
    hidden, gradient, weight = latest["1.0", "activation"], latest["1.1", "gradient"], latest["1.1", "weight"]
    actual = [hidden.zero_count, hidden.maximum, gradient.norm, weight.minimum, weight.update_ratio]
    assert actual == pytest.approx(list(map(float, outcome.stdout.split())), rel=1e-5)
    assert (hidden.kind, hidden.element_count, hidden.headroom) == (
        "ReLU",
        128,
        pytest.approx(3.4028235e38 / hidden.maximum),
    )


def test_the_failing_step_is_sampled_and_submodules_are_named_relative_to_the_root(workspace):
    outcome = workspace.run_training(
        """
        model = nn.ModuleDict({"actor": nn.Linear(4, 2), "critic": nn.Linear(4, 1)}).to("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            optimizer.zero_grad()
            x = torch.randn(3, 4)
            (model["actor"](x).sum() + (model["critic"](x) * (step != 5)).abs().sqrt().sum()).backward()
            optimizer.step()
        """,
        "--no-replay",
    )
    [process] = [
        process for process in RunState(outcome.read_member("events.json")).processes.values() if process.models
    ]
    last_sample = process.models["ModuleDict"].samples[-1]
    assert last_sample.step == 5
    assert {item.module: item.nonfinite_count for item in last_sample.readings if item.role == "gradient"} == {
        "actor": 0,
        "critic": 5,
    }


def test_a_large_output_is_reduced_in_chunks(workspace):
    outcome = workspace.run_training(
        """
        class Wide(nn.Linear):
            def forward(self, x):
                return (super().forward(x) * 0 + 2).expand(2, 3_000_000).masked_fill(mask, -torch.inf)
        model, mask = Wide(1, 1), torch.arange(3_000_000) < 7
        model(torch.ones(1))[:, -1].sum().backward()
        torch.optim.SGD(model.parameters()).step()
        """
    )
    output = get_training_process(outcome).models["Wide"].get_latest_readings()["", "activation"]
    assert (output.element_count, output.nonfinite_count, output.zero_count, output.maximum) == (6_000_000, 14, 0, 2)
    assert output.norm == pytest.approx(2 * math.sqrt(6e6), rel=1e-3)


def test_each_call_site_reports_entropy_without_modifying_the_distribution(workspace):
    outcome = workspace.run_training(
        """
        from torch.distributions import Categorical, MultivariateNormal, Normal
        logits = torch.randn(5, 3, requires_grad=True)
        made = [Categorical(logits=logits), Normal(0.0, torch.tensor([0.5, 2.0]))]
        made.append(MultivariateNormal(torch.zeros(2), torch.eye(2) * 3))
        assert "probs" not in vars(made[0])
        print(*(item.entropy().mean().item() for item in made))
        """
    )
    actual = [event["entropy"]["mean"] for event in outcome.get_events("distribution")]
    assert (outcome.status, actual) == (0, pytest.approx(list(map(float, outcome.stdout.split()))))


def test_a_step_reports_its_phases_its_loss_scale_and_the_norm_before_clipping(workspace):
    outcome = workspace.run_training(
        """
        import time
        class Slow(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitem__ = lambda self, index: time.sleep(0.05) or torch.ones(2)
        model = nn.Linear(2, 1)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu", init_scale=8.0)
        for batch in torch.utils.data.DataLoader(Slow()):
            optimizer.zero_grad()
            scaler.scale(model(batch).sum() * 100).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        """
    )
    [steps] = get_training_process(outcome).series.values()
    row = steps.rows[-1]
    phases = row[series.DATA_SECONDS : series.UPDATE_SECONDS + 1]
    assert phases[0] >= 0.05 and min(phases) > 0 and row[series.OVERHEAD_SECONDS] > 0
    assert (row[series.GRADIENT_NORM], row[series.LOSS_SCALE]) == (pytest.approx(100 * math.sqrt(3)), 8)


def test_a_diverging_job_raises_alerts_before_it_fails(workspace):
    outcome = workspace.run_training(
        """
        model, x = nn.Linear(4, 1), torch.randn(32, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(200):
            optimizer.param_groups[0]["lr"] = 0.001 if step < 80 else 5.0
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
        """,
        "--no-replay",
    )
    assert sorted(get_alert_kinds(outcome)) == ["exploding-gradients", "loss-spike"]
    assert all(80 < event["finding"]["step"] < outcome.cause["step"] for event in outcome.get_events("alert"))
    # A growing gradient norm triggers layer samples beyond the time budget.
    assert len([sample for sample in get_training_process(outcome).models["Linear"].samples if sample.step > 80]) > 3


def test_optimizers_with_different_gradient_scales_are_not_treated_as_a_growing_norm(workspace):
    outcome = workspace.run_training(
        """
        import time
        models = [nn.Linear(4, 4), nn.Linear(4, 4)]
        optimizers, start = [torch.optim.SGD(model.parameters(), 0) for model in models], time.monotonic()
        for step in range(300):
            for model, optimizer, scale in zip(models, optimizers, (1, 1000)):
                optimizer.zero_grad()
                (model(torch.ones(4)).sum() * scale).backward()
                optimizer.step()
        print(time.monotonic() - start)
        """
    )
    # Samples are at least 0.2 s apart, unless the norm grows.
    assert 0 < len({event["step"] for event in outcome.get_events("layers")}) <= float(outcome.stdout) / 0.2 + 1


def test_collapsing_distributions_and_float16_near_overflow_raise_alerts(workspace):
    outcome = workspace.run_training(
        """
        import time
        from torch.distributions import Categorical, Normal
        model = nn.Linear(1, 1, bias=False).half()
        nn.init.constant_(model.weight, 200.0)
        (model(torch.tensor([200.0]).half()).float() * 1e-6).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        for sharpness in (1.0, 1e5, 1e5, 1e5):
            Normal(0.0, torch.tensor(1 / sharpness)), Categorical(logits=torch.tensor([0.0, sharpness]))
            time.sleep(0.55)
        """
    )
    assert get_alert_kinds(outcome) == ["near-overflow", "collapsing-scale", "collapsing-entropy"]
    assert (outcome.bundles, outcome.stderr) == ([], "")


def compute_alert_kinds(losses, norms, scales=None):
    state, trends, kinds = RunState([PROCESS_START]), TrendDetector(), []
    for step, (loss, norm, scale) in enumerate(zip(losses, norms, scales or [None] * len(losses), strict=True)):
        row = (step, step, 1.0, loss, norm, 0.1, 0, 0, 0, 0, 0, scale)
        state.apply_event(
            event := {"type": "steps", "time": step, "process": "p", "optimizer": "Adam 1", "rows": [row]}
        )
        kinds += [(alert["finding"] or {}).get("kind") for alert in trends.detect_alerts(event, state.processes["p"])]
    return kinds


@pytest.mark.parametrize("seed", range(5))
def test_noisy_and_large_metrics_raise_no_warning(seed):
    rng, steps = random.Random(seed), range(3000)
    falling = [math.exp(-step / 300) * rng.lognormvariate(0, 0.3) for step in steps]
    around_zero = [rng.gauss(0, 1) for _ in steps]
    huge = [1e20 * rng.lognormvariate(0, 1) for _ in steps]
    one_outlier = [1e9 if step == 500 else 1.0 for step in steps]
    backing_off = [max(65536 / 2**step, 4.0) for step in range(20)] + [4.0] * 2980
    assert compute_alert_kinds(falling, huge, backing_off) == compute_alert_kinds(around_zero, one_outlier) == []


def test_a_warning_is_withdrawn_when_the_metric_recovers():
    assert compute_alert_kinds([1.0] * 70, [1.0] * 50 + [1e4] * 10 + [1.0] * 10) == ["exploding-gradients", None]
    assert compute_alert_kinds([1.0] * 3, [1.0] * 3, [1024.0, 0.5, 2.0]) == ["collapsing-loss-scale", None]
