"""The finite check: which optimizer updates are failures, and which are healthy."""

import pytest
import safetensors.torch

from support.harness import LOOP, assert_reproduced


def test_the_finite_check_runs_with_a_compiled_optimizer(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        update = torch.compile(lambda: optimizer.step(), backend="eager")
        for step in range(6):
            optimizer.zero_grad()
            (model(torch.rand(4)).sum() / (step != 4)).backward()
            update()
        """
    )
    assert outcome.cause["step"] == 4
    assert_reproduced(outcome, "nonfinite-forward", "/ (step != 4)")


def test_the_finite_check_runs_after_the_closure(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(6):
            def closure():
                optimizer.zero_grad()
                (model(torch.rand(4)) * 0 + (2 if step == 3 else 0)).acos().sum().backward()
            optimizer.step(closure)
        """
    )
    assert outcome.cause["step"] == 3
    assert_reproduced(outcome, "nonfinite-forward", ".acos()")


def test_a_nonfinite_update_from_finite_gradients_is_blamed(workspace):
    outcome = workspace.run_training(
        "model = nn.Embedding(9, 2).half()\ndef loss(step): return model(torch.tensor([1])).sum()" + LOOP
    )
    assert_reproduced(outcome, "nonfinite-update", "optimizer.step()")
    assert "eps=1e-08 is 0 in float16" in outcome.cause["evidence"][0]


def test_light_names_the_step_and_keeps_the_batch_but_cannot_replay(workspace):
    source = "model = nn.Linear(4, 4)\ndef loss(step): return model(torch.ones(4)).sum() / (step != 3)"
    outcome = workspace.run_training(source + LOOP, "--light")
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("nonfinite-forward", 3)
    assert safetensors.torch.load(outcome.read_member("tensors/input.safetensors"))
    assert workspace.replay_bundle(outcome.bundles[0])[0] == 4


def test_a_weight_that_starts_as_nan_and_is_never_used_is_healthy(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(8, 2)
        model.spare = nn.Parameter(torch.full((3,), float("nan")))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
        """
    )
    assert (outcome.status, outcome.cause, outcome.bundles) == (0, None, [])


def test_scaler_overflow_skipped_batches_and_deliberate_infinities_are_healthy(workspace):
    outcome = workspace.run_training(
        """
        model, transitions = nn.Linear(4, 4), nn.Parameter(torch.tensor([0.0, float("-inf")]))
        for fused in (False, True):
            optimizer = torch.optim.Adam([*model.parameters(), transitions], fused=fused)
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
            for step in range(40):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(torch.randn(4, 4)).square().mean() + transitions.logsumexp(0)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        optimizer = torch.optim.SGD(model.parameters(), 1e-35)
        for step in range(4):
            optimizer.zero_grad()
            loss = model(torch.ones(4)).sum() * (float("nan") if step == 1 else 1e30)
            loss.backward()
            if loss.isfinite():
                optimizer.step()
        """
    )
    assert (outcome.status, outcome.bundles, outcome.verdict["warnings"]) == (0, [], [])


def test_a_scaler_that_skips_every_step_is_a_failure(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(4, 4)
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
        for step in range(60):
            optimizer.zero_grad()
            loss = (model(torch.ones(4)).abs() * (1 if step < 5 else -1)).log().sum()
            scaler.scale(loss.sqrt() if step >= 5 else loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """
    )
    assert_reproduced(outcome, "nonfinite-forward", ".log()")
    assert "GradScaler has skipped" in outcome.verdict["consequences"][0]["summary"]


@pytest.mark.parametrize("update", ["closure(); optimizer.step()", "optimizer.step(closure)"])
def test_on_nan_stop_ends_the_job_with_finite_weights(workspace, update):
    outcome = workspace.run_training(
        f"""
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        def closure():
            optimizer.zero_grad()
            (model(torch.ones(4)).sum() / (step != 3)).backward()
        try:
            for step in range(9):
                {update}
        finally:
            print(step, model.weight.isfinite().all().item())
        """,
        "--on-nan",
        "stop",
    )
    assert (outcome.status, outcome.stdout, len(outcome.verdict["consequences"])) == (1, "3 True\n", 1)
    assert_reproduced(outcome, "nonfinite-forward", "/ (step != 3)")


MANUAL_UPDATE_JOB = """
model = nn.Linear(4, 1)
for step in range(12):
    weight = torch.full((8, 1), float(step != 6))
    (model(torch.randn(8, 4)) / weight).mean().backward()
    if step % 4 == 3:
        for parameter in model.parameters():
            if CONDITION:
                parameter.data -= 0.01 * parameter.grad
        model.zero_grad()
"""


def test_a_manual_update_fails_only_if_it_makes_the_weights_nonfinite(workspace):
    skipped = workspace.run_training(MANUAL_UPDATE_JOB.replace("CONDITION", "parameter.grad.isfinite().all()"))
    assert (skipped.bundles, skipped.stderr) == ([], "")
    outcome = workspace.run_training(MANUAL_UPDATE_JOB.replace("CONDITION", "True"))
    assert (outcome.cause["kind"], outcome.cause["step"], "/ weight" in outcome.blamed_line) == (
        "nonfinite-forward",
        6,
        True,
    )


@pytest.mark.parametrize(
    ("clipped_parameters", "after_clipping"),
    [
        ("model.parameters()", "model.bias.grad /= step != 12"),
        ("[model.weight]", "pass"),
    ],
)
def test_a_finite_clipping_norm_does_not_cover_modified_or_unclipped_gradients(
    workspace, clipped_parameters, after_clipping
):
    outcome = workspace.run_training(
        f"""
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(13):
            optimizer.zero_grad()
            root = (model.bias * 0 + (step != 12 or {after_clipping != "pass"})).sqrt()
            (model(torch.ones(4)) + root).sum().backward()
            nn.utils.clip_grad_norm_({clipped_parameters}, 1.0)
            {after_clipping}
            optimizer.step()
        """,
        "--no-replay",
    )
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("nonfinite-backward", 12)


def test_the_weights_are_checked_after_their_storage_is_replaced(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Sequential(nn.Linear(4, 3000), nn.Linear(3000, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        for step in range(13):
            for weight in model.parameters() if step == 6 else ():
                weight.data = weight.data.clone()
            optimizer.param_groups[0]["lr"] = 3e38 if step == 12 else 1e-6
            optimizer.zero_grad()
            (100 * model(torch.ones(4))).sum().backward()
            optimizer.step()
        """,
        "--no-replay",
    )
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("nonfinite-update", 12)
