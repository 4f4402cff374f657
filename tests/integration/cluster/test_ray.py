"""Real Ray Tune, on loopback."""

import json
import sys
import tempfile

import pytest

from support.harness import wait_until
from support.paths import JOBS

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")


@pytest.fixture(autouse=True)
def isolate_ray(workspace):
    # Without this file Ray queries the cloud metadata endpoints, even with usage reporting disabled.
    workspace.write_file("{}", "ray_bootstrap_config.yaml")
    # Unix socket paths have a length limit, so RAY_TMPDIR must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as socket_directory:
        workspace.env |= {
            "HOME": str(workspace.path),
            "RAY_TMPDIR": socket_directory,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Restricts Ray to loopback on every platform.
        }
        yield


def test_the_abort_of_a_trials_forked_session_is_the_cause_and_tunes_error_follows(workspace):
    outcome = workspace.run_monitored(sys.executable, JOBS / "ray_trial.py", "aborts", flags=["--no-replay"])
    assert (outcome.cause["kind"], "os.abort()" in outcome.blamed_line) == ("abort", True), outcome.stderr
    consequence_types = [finding["summary"].partition(":")[0] for finding in outcome.verdict["consequences"]]
    assert (consequence_types, outcome.verdict["warnings"]) == (["IndexError", "TuneError"], [])


def test_the_setup_hook_monitors_the_workers_of_a_cluster_that_gpumon_did_not_start(workspace):
    result = workspace.run_command(sys.executable, JOBS / "ray_trial.py", "raises", "hooked")
    assert ("TuneError" in result.stderr, "gpumon:" in result.stderr) == (True, False)
    (run,) = wait_until(
        lambda: [entry for entry in json.loads(workspace.run_gpumon("list", "--json").stdout) if entry["ended"]]
    )
    cause = json.loads(workspace.run_gpumon("show", "--json").stdout)["cause"]
    assert (cause["source"].startswith("raise LookupError"), len(run["nodes"])) == (True, 1)
