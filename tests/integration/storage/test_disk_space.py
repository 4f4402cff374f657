"""gpumon leaves the job its disk space, and keeps the verdict when the disk is full, read-only or cleaned."""

import json
import shlex
import subprocess
import sys
import textwrap

import pytest

from support.harness import GPUMON, TORCH, assert_reproduced

CAN_MOUNT = subprocess.run("unshare -m mount -t tmpfs none /tmp", shell=True, capture_output=True).returncode == 0
needs_mounts = pytest.mark.skipif(not CAN_MOUNT, reason="needs a mount namespace")
COMMAND = shlex.join(GPUMON)
HELPERS = """
import ctypes, glob, os, psutil, shutil, time
monitor_pid = psutil.Process().parent().ppid()
def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
def fill_disk(free_bytes=0):
    with open("filler", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(".").free - free_bytes)
def is_pinned(suffix):
    links = glob.glob(f"/proc/{monitor_pid}/fd/*")
    return any(os.path.realpath(link).endswith(suffix) for link in links)
"""
TRAINING = """
import numpy
model = nn.Linear({width}, {width})
optimizer = torch.optim.SGD(model.parameters())
def train_step(divisor=1, row_count=2):
    optimizer.zero_grad()
    (model(torch.from_numpy(numpy.ones((row_count, {width}), "float32"))).sum() / divisor).backward()
    optimizer.step()
"""


def build_job(source, width=None):
    return HELPERS + (TORCH + TRAINING.format(width=width) if width else "") + textwrap.dedent(source)


def run_on_small_disk(workspace, size, job, after="", before=""):
    """Returns the run's status and standard error, and the verdict that `show` gives after the `after` commands."""
    script = f"""
        mkdir small; mount -t tmpfs -o size={size} none small; cd small
        {before}
        {COMMAND} run -- {sys.executable} {workspace.write_file(job)}; status=$?
        {after}
        {COMMAND} show --json; exit $status
    """
    result = workspace.run_command("unshare", "-m", "sh", "-c", script)
    return result.returncode, result.stderr, json.loads(result.stdout)


def get_warnings(verdict):
    return "\n".join(warning["summary"] for warning in verdict["warnings"])


@needs_mounts
def test_a_checkpoint_fits_where_a_snapshot_would_have_taken_its_space(workspace):
    source = """
        for _ in range(3):
            train_step()
        calls = []
        original, os.statvfs = os.statvfs, lambda path: calls.append(path) or original(path)
        for _ in range(4):
            train_step()
        calls.clear()  # The ring of segments is complete.
        for _ in range(50):
            train_step()
        assert calls == []
        torch.save(model.state_dict(), "checkpoint.pt")
        train_step(0)
    """
    status, stderr, verdict = run_on_small_disk(workspace, "24m", build_job(source, width=2048))
    assert (status, verdict["cause"]["kind"]) == (0, "nonfinite-forward"), stderr
    assert "gpumon dropped copies of the large weights" in get_warnings(verdict)
    assert verdict["replay"]["weights"] == "placeholder"


@needs_mounts
def test_evidence_is_dropped_as_the_job_fills_the_disk(workspace):
    source = """
        for _ in range(5):
            train_step(row_count=512)
        assert glob.glob(".gpumon/*/flight/*.snapshot*") and glob.glob(".gpumon/*/flight/*.segment*")
        fill_disk(free_bytes=1 << 20)
        wait_until(lambda: train_step(row_count=512) or shutil.disk_usage(".").free > 9 << 20)
        torch.save(model.state_dict(), "checkpoint.pt")
        train_step(0)
    """
    status, stderr, verdict = run_on_small_disk(workspace, "64m", build_job(source, width=1024))
    assert status == 0, stderr
    assert (verdict["cause"]["kind"], verdict["replay"]["outcome"]) == ("nonfinite-forward", "unavailable")
    assert "optimizer state; the recording of steps for replay" in get_warnings(verdict), stderr
    assert "a hook failed" not in stderr


@needs_mounts
def test_checkpoints_in_quick_succession_get_the_space_of_the_snapshots(workspace):
    source = """
        import signal
        train_step()
        assert glob.glob(".gpumon/*/flight/*.snapshot*")
        os.kill(monitor_pid, signal.SIGSTOP)  # The monitor is too late to shed anything.
        try:
            for epoch in range(15):
                torch.save(model.state_dict(), f"epoch{epoch}.pt")
        finally:
            os.kill(monitor_pid, signal.SIGCONT)
    """
    status, stderr, verdict = run_on_small_disk(workspace, "64m", build_job(source, width=1024))
    assert (status, "gpumon dropped copies of the large weights" in get_warnings(verdict)) == (0, True), stderr


@needs_mounts
def test_a_nan_is_found_without_space_for_any_mmap_log(workspace):
    job = build_job("fill_disk()\ntrain_step()\ntrain_step(0)\nos.remove('filler')", width=2)
    status, stderr, verdict = run_on_small_disk(workspace, "4m", job)
    assert (status, verdict["cause"]["kind"], verdict["cause"]["step"]) == (0, "nonfinite-forward", 1), stderr
    assert "a hook failed" not in stderr


@needs_mounts
def test_the_output_log_is_truncated_and_keeps_its_end(workspace):
    source = """
        os.write(2, (b"x" * 99 + b"\\n") * 30_000 + b"last line\\n")
        def read_logs():
            return b"".join(open(path, "rb").read() for path in glob.glob(".gpumon/*/output.log*"))
        wait_until(lambda: b"last line" in read_logs())
        fill_disk(free_bytes=1 << 20)
        wait_until(lambda: shutil.disk_usage(".").free > 3 << 20 and b"last line" in read_logs())
    """
    status, stderr, verdict = run_on_small_disk(workspace, "16m", build_job(source))
    assert status == 0, stderr[-1000:]
    assert get_warnings(verdict) == "the disk is short of space, so gpumon dropped the start of the output log"


@needs_mounts
@pytest.mark.parametrize("after", ["", "rm filler"], ids=["still full", "space freed"])
def test_recovery_after_a_full_disk_keeps_the_verdict(workspace, after):
    source = """
        import threading
        wait_until(lambda: len(glob.glob(".gpumon/*/run.json")) == 2)
        fill_disk()
        for _ in range(200):  # Their events fill the journal's last block.
            threading.Thread(target=int).start()
        raise ValueError("the true cause")
    """
    earlier_failure = f"{COMMAND} run -- false 2> /dev/null"
    status, stderr, verdict = run_on_small_disk(workspace, "4m", build_job(source), after, before=earlier_failure)
    assert (status, "the bundle could not be written" in stderr) == (1, True)
    assert verdict["cause"]["summary"] == "ValueError: the true cause"
    assert ("could not be written" in get_warnings(verdict)) == (not after)


@needs_mounts
def test_read_only_temporary_directories(workspace):
    runs = workspace.path / ("a" * 100)
    script = f"""
        mount --bind . .; cd "$PWD"
        for directory in /tmp /var/tmp /dev/shm; do
            mount --rbind $directory $directory; mount -o remount,bind,ro $directory
        done
        cd "$PWD"; exec {COMMAND} run --dir {runs} -- {sys.executable} -c 'import tempfile; assert 0, "from the job"'
    """
    result = workspace.run_command("unshare", "-m", "sh", "-c", script)
    assert (result.returncode, result.stderr.count("Traceback")) == (1, 1), result.stderr
    assert "gpumon: AssertionError: from the job" in result.stderr


@pytest.mark.parametrize(("failure", "kind"), [("raise ValueError", "exception"), ("ctypes.string_at(0)", "segfault")])
def test_a_failure_after_the_job_deletes_the_runs_directory(workspace, failure, kind):
    source = f"""
        print("before the deletion", flush=True)
        wait_until(lambda: is_pinned(".crash") and is_pinned("output.log"))
        shutil.rmtree(".gpumon")
        {failure}
    """
    outcome = workspace.run_script(build_job(source))
    assert (outcome.cause["kind"], outcome.blamed_line.strip()) == (kind, failure)
    assert b"before the deletion" in outcome.read_member("output.txt")
    assert json.loads(workspace.run_gpumon("show", "--json").stdout)["cause"] == outcome.cause
    assert [run["state"] for run in json.loads(workspace.run_gpumon("list", "--json").stdout)] == ["failed"]


def test_a_step_replays_after_the_job_deletes_the_runs_directory(workspace):
    source = """
        for _ in range(5):
            train_step()
        wait_until(lambda: all(map(is_pinned, [".catalogue", *(f".segment{slot}" for slot in range(4))])))
        shutil.rmtree(".gpumon")
        train_step(0)
    """
    assert_reproduced(workspace.run_script(build_job(source, width=2)), "nonfinite-forward", "/ divisor")


def test_a_healthy_run_does_not_restore_a_deleted_directory(workspace):
    job = build_job("wait_until(lambda: is_pinned('.crash'))\nshutil.rmtree('.gpumon')")
    result = workspace.run_gpumon("run", "--", sys.executable, workspace.write_file(job))
    assert (result.returncode, result.stderr, (workspace.path / ".gpumon").exists()) == (0, "", False)
