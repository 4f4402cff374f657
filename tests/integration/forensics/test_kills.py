"""No evidence is lost when the job, or the monitor, is killed."""

import json
import shutil
import signal
import sys
import zipfile

import pytest

from support.harness import TORCH, wait_until
from support.paths import ROOT

NAN_JOB = """
model = nn.Linear(2, 2)
(model(torch.ones(2)).sum() / 0).backward()
torch.optim.SGD(model.parameters()).step()
"""
# The real command, which sends itself SIGKILL at the first audit event that satisfies `kill_condition`.
SELF_KILLING_MONITOR = """
import glob, os, runpy, signal, sys
def watch(event, arguments):
    if {kill_condition}:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
runpy.run_module("gpumon", run_name="__main__")
"""
WRITING = "event == 'open' and '.segment' in str(arguments[0]) and glob.glob('.gpumon/*/.crash.zip.*')"
REPLAYING = "event == 'subprocess.Popen' and 'gpumon_replay' in arguments[1]"
CLOSING = "event == 'os.rename' and str(arguments[1]).endswith('run.json') and glob.glob('.gpumon/*/crash.zip')"


def kill_monitor_at(workspace, kill_condition, *flags):
    monitor_script, job = (
        workspace.write_file(SELF_KILLING_MONITOR.format(kill_condition=kill_condition), "doomed.py"),
        workspace.write_file(TORCH + NAN_JOB),
    )
    assert (
        workspace.run_command(sys.executable, monitor_script, "run", *flags, "--", sys.executable, job).returncode
        == -signal.SIGKILL
    )
    (run,) = workspace.path.glob(".gpumon/*/")
    assert list(run.glob(".*.part"))
    return run


def wait_for_recovered_bundle(workspace, root=".gpumon"):
    return workspace.path / wait_until(
        lambda: next(
            run["bundle"] if run["ended"] else None
            for run in json.loads(workspace.run_gpumon("list", "--json", "--dir", root).stdout)
        )
    )


def test_a_job_killed_at_random_times_leaves_readable_bundles_and_intact_tensors(workspace):
    result = workspace.run_command(sys.executable, ROOT / "benchmarks/kills.py", 8)
    assert (result.returncode, "8 readable bundles" in result.stdout) == (0, True), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("kill_condition", "flags"), [(REPLAYING, []), (CLOSING, ["--no-replay"])], ids=["replaying", "closing"]
)
def test_a_bundle_that_was_saved_before_the_monitor_was_killed_is_unchanged(workspace, kill_condition, flags):
    run = kill_monitor_at(workspace, kill_condition, *flags)
    saved = (run / "crash.zip").read_bytes()
    assert wait_for_recovered_bundle(workspace).read_bytes() == saved
    assert [*run.glob(".*.part"), *run.glob("flight"), *run.glob("fingerprints")] == []


def test_a_monitor_killed_mid_write_leaves_no_partial_bundle_and_only_its_user_trusts_the_recovery(workspace):
    run = kill_monitor_at(workspace, WRITING)
    assert not list(run.glob("*.zip"))
    shutil.copytree(run, workspace.path / "untrusted copy" / run.name)
    bundle = wait_for_recovered_bundle(workspace)
    assert not list(run.glob(".*.part")) and zipfile.ZipFile(bundle).testzip() is None
    assert workspace.replay_bundle(bundle)[1]["replay"]["outcome"] == "reproduced"
    assert "--trust" in workspace.run_gpumon("replay", wait_for_recovered_bundle(workspace, "untrusted copy")).stderr
