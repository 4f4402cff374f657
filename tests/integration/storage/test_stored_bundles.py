"""A bundle of each released format opens whole and replays. The stored files are never made again.

gpumon 0.1.0 wrote both from one job. Only the host name and the interpreter's paths were edited afterwards.
"""

import json
import sys

import pytest

import gpumon
from support.paths import BUNDLES

FORMAT_1_PYTHON_3_11 = BUNDLES / "format-1.zip"
FORMAT_1_PYTHON_3_12 = FORMAT_1_PYTHON_3_11.with_name("format-1-python-3.12.zip")


@pytest.mark.parametrize("bundle", [FORMAT_1_PYTHON_3_11, FORMAT_1_PYTHON_3_12], ids=["3.11", "3.12"])
def test_every_part_of_a_format_1_bundle_is_readable(workspace, bundle):
    cause = json.loads(workspace.run_gpumon("show", bundle, "--json").stdout)["cause"]
    assert (cause["kind"], cause["step"], cause["sample"], cause["op"]) == ("nonfinite-forward", 5, 21, "aten.div")
    for option in ("--html", "--markdown"):
        report = workspace.run_gpumon("show", bundle, option, "-").stdout
        assert all(part in report for part in ("counts", "Normal", "head"))
    crash = gpumon.load(bundle)
    assert [batch.tensor.tolist() for batch in crash.batches if batch.field == "[1]"][-1] == [1.0, 0.0, 1.0, 1.0]
    assert crash.distributions[-1].parameters.keys() == {"loc", "scale"}
    assert crash.weights["Policy"].keys() == {"head.weight", "head.bias"}


def test_a_bundle_from_python_3_11_names_the_release_that_replays_it(workspace):
    status, verdict = workspace.replay_bundle(FORMAT_1_PYTHON_3_11, "--trust")
    assert (status, verdict["cause"]["line"]) == (4, 22)
    assert "Python 3.11: gpumon 0.1.0 is the release" in verdict["replay"]["reason"]


def test_a_bundle_from_python_3_12_replays_or_names_that_version(workspace):
    assert "--trust" in workspace.run_gpumon("replay", FORMAT_1_PYTHON_3_12).stderr
    status, verdict = workspace.replay_bundle(FORMAT_1_PYTHON_3_12, "--trust")
    if sys.version_info[:2] == (3, 12):
        assert (status, verdict["cause"]["line"], verdict["replay"]["weights"]) == (0, 22, "exact")
    else:
        assert status == 4
        assert "give a Python 3.12 that has torch to --python" in verdict["replay"]["reason"]
