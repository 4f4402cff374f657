"""gpumon replay --device both, on a machine without a GPU."""

from gpumon.replay.runner import compare_outcomes
from gpumon.state.verdict import Replay


def test_two_devices_are_compared_only_if_both_replays_ran(workspace):
    reproduced, clean = Replay("reproduced"), Replay("clean")
    assert compare_outcomes(reproduced, reproduced).startswith("fails on both")
    assert compare_outcomes(reproduced, clean).startswith("fails only on the GPU")
    workspace.env["CUDA_VISIBLE_DEVICES"] = ""
    source = "model = nn.Linear(2, 2)\n(model(torch.ones(2)).sum() / 0).backward()\n"
    bundle = workspace.run_training(source + "torch.optim.Adam(model.parameters()).step()", "--no-replay").bundles[0]
    status, verdict = workspace.replay_bundle(bundle, "--device", "both")
    assert (status, verdict["replay"]["comparison"].startswith("no conclusion")) == (0, True)
    assert workspace.replay_bundle(bundle, "--device", "cuda")[0] == 4
