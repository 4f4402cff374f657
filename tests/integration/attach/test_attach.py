"""gpumon attach and gpumon.watch(), on jobs that were started without gpumon."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpumon.probes import ptrace, training_processes
from support.harness import TORCH, wait_until
from support.paths import JOBS

BUSY_JOB = JOBS / "busy.py"


def start_training(workspace, *launcher, **variables):
    workspace.env |= variables
    job = workspace.start_process(*launcher, sys.executable, shutil.copy(BUSY_JOB, workspace.path / "train.py"))
    assert job.stdout.readline() == "training\n"
    return job


def attach_monitor(workspace, pid, *flags):
    run_count = len(list(workspace.path.glob(".gpumon/*/run.json")))
    monitor = workspace.start_gpumon("attach", pid, *flags)
    wait_until(lambda: len(list(workspace.path.glob(".gpumon/*/run.json"))) > run_count)
    return monitor


def wait_for_outcome(workspace, monitor):
    outcome = workspace.read_outcome(stderr=monitor.communicate(timeout=60)[1])
    assert (monitor.returncode, outcome.get_events("internal_error")) == (0, []), outcome.stderr
    return outcome


@pytest.mark.parametrize("variables", [{"WORKERS": "2"}, {"IN_THREAD": "1"}], ids=["workers", "thread"])
def test_a_job_that_goes_nan_after_attach_is_replayed(workspace, variables):
    job = start_training(workspace, **variables)
    monitor = attach_monitor(workspace, job.pid)
    workspace.wait_for_event("tape_start")
    (workspace.path / "fail").write_text("nan")
    step = int(job.communicate()[0].split()[-1])
    outcome = wait_for_outcome(workspace, monitor)
    assert (job.returncode, outcome.cause["step"], outcome.verdict["replay"]) == (0, step, None)
    status, verdict = workspace.replay_bundle(outcome.bundles[0])
    assert (status, verdict["cause"]["kind"], verdict["cause"]["sample"] % 1000) == (0, "nonfinite-data", 137)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_launchers_pid_covers_its_job_and_the_workers(workspace, method):
    job = start_training(workspace, "sh", "-c", '"$@"; exit $?', "sh", WORKERS="1", START_METHOD=method)
    monitor = attach_monitor(workspace, job.pid)
    workspace.wait_for_event("tape_start")
    workspace.wait_for_event("process_role", lambda event: "DataLoader" in event["role"])
    (workspace.path / "fail").write_text("segfault")
    outcome = wait_for_outcome(workspace, monitor)
    assert (outcome.cause["kind"], outcome.cause["sample"] % 1000) == ("segfault", 137)
    assert "string_at" in outcome.blamed_line


def test_attaching_twice_detaching_and_a_killed_monitor_leave_the_job_unchanged(workspace):
    job = start_training(workspace, WORKERS="1")
    for signal_number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        monitor = attach_monitor(workspace, job.pid)
        workspace.wait_for_event("tape_start")
        second_monitor = workspace.start_gpumon("attach", job.pid, "--dir", "elsewhere")
        assert "following" in second_monitor.stderr.readline()
        monitor.send_signal(signal_number)
        assert ("detached" in monitor.communicate()[1]) == (signal_number != signal.SIGKILL)
        second_monitor.wait()
        assert workspace.read_outcome().get_events("internal_error") == []
    (workspace.path / "stop").touch()
    stdout, stderr = job.communicate(timeout=45)
    (workspace.path / "stop").unlink()
    workspace.env["STEPS"] = stdout.split()[0]
    assert workspace.run_command(sys.executable, "train.py").stdout == "training\n" + stdout
    assert (stderr, job.returncode) == ("", 0)
    assert {run["state"] for run in json.loads(workspace.run_gpumon("list", "--json").stdout)} == {"no failure"}
    assert not list(workspace.path.rglob("*.zip"))


def find_interpreters():
    interpreters = [*Path.home().glob(".pyenv/versions/3.1[2-5]*/bin/python"), Path(sys.executable)]
    interpreters += filter(None, (shutil.which(f"python3.{minor}", path=os.defpath) for minor in range(12, 16)))
    interpreters += filter(None, os.environ.get("GPUMON_TEST_PYTHONS", "").split(":"))
    return sorted({str(Path(python).resolve()) for python in interpreters})


@pytest.mark.parametrize("python", find_interpreters())
@pytest.mark.parametrize(
    "call", ["work()", "(thread := Thread(target=work)).start(); thread.join()"], ids=["main thread", "joined thread"]
)
def test_attach_hooks_each_python_version_without_interrupting_sleep(workspace, python, call):
    script = workspace.write_file(
        f"""
        import os, time
        from threading import Thread
        def work():
            print(flush=True)
            while not os.path.exists("stop"):
                start = time.monotonic()
                time.sleep(0.1)
                assert time.monotonic() - start >= 0.1
        before = set(globals()) | {{"before", "thread"}}
        {call}
        raise ValueError(set(globals()) - before)
        """
    )
    job = workspace.start_process(python, script)
    job.stdout.readline()
    monitor = attach_monitor(workspace, job.pid)
    workspace.wait_for_event("process_start", lambda event: event.get("hooked", True))
    time.sleep(0.3)
    (workspace.path / "stop").touch()
    assert wait_for_outcome(workspace, monitor).cause["summary"] == "ValueError: set()"


def test_an_untraceable_job_gets_a_notice_and_is_monitored_externally(workspace):
    job = workspace.start_process(sys.executable, "-c", "print(flush=True); input(); exit(3)", stdin=subprocess.PIPE)
    job.stdout.readline()
    tracer_source = (
        f"import ctypes; ctypes.CDLL(None).ptrace(0x4206, {job.pid}, None, None); print(flush=True); input()"
    )
    tracer = workspace.start_process(sys.executable, "-c", tracer_source, stdin=subprocess.PIPE)
    tracer.stdout.readline()
    monitor = attach_monitor(workspace, job.pid)
    assert "seen from outside only" in workspace.wait_for_event("notice")["text"]
    assert workspace.wait_for_event("machine", lambda event: event["processes"])["processes"][0]["pid"] == job.pid
    tracer.communicate("\n")
    job.stdin.write("\n")
    job.stdin.flush()
    assert "status 3" in wait_for_outcome(workspace, monitor).cause["summary"]


@pytest.mark.parametrize(
    ("scope", "is_same_user", "expected_advice"),
    [(1, True, "sudo sysctl kernel.yama.ptrace_scope=0"), (3, True, "gpumon.watch()"), (0, False, "gpumon attach 7")],
)
def test_a_ptrace_denial_message_includes_the_fix(monkeypatch, scope, is_same_user, expected_advice):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    assert expected_advice in ptrace.describe_denial(7, scope, is_same_user)


def test_attach_candidates_include_training_processes_and_exclude_workers(workspace):
    job = start_training(workspace, WORKERS="1")
    candidate_pids = {candidate.pid for candidate in training_processes.find_training_processes()}
    assert candidate_pids & {job.pid, *(child.pid for child in psutil.Process(job.pid).children())} <= {job.pid}
    assert job.pid in candidate_pids or candidate_pids & {parent.pid for parent in psutil.Process(job.pid).parents()}


def test_a_process_without_python_is_refused(workspace):
    result = workspace.run_gpumon("attach", workspace.start_process("sleep", 60).pid)
    assert (result.returncode, "is not Python" in result.stderr) == (2, True)


WATCH_API_JOB = """
import os, gpumon
model = nn.Embedding(10, 2)
optimizer = torch.optim.Adam(model.parameters())
def step(row):
    optimizer.zero_grad()
    model(torch.tensor([row])).sum().backward()
    optimizer.step()
step(0)
try:
    with gpumon.watch():
        for row in range(1, 12):
            step(row)
except IndexError:
    print(gpumon.load().verdict.cause.step, os._exit, torch._C._len_torch_function_stack())
step(0)
"""


def test_watch_installs_and_uninstalls_the_hooks_in_process(workspace):
    result = workspace.run_command(sys.executable, workspace.write_file(TORCH + WATCH_API_JOB))
    assert (result.returncode, result.stdout) == (0, "10 <built-in function _exit> 0\n"), result.stderr
    status, verdict = workspace.replay_bundle(workspace.read_outcome().bundles[0])
    assert (status, verdict["cause"]["kind"]) == (0, "index-range")


def test_watch_under_run_does_nothing(workspace):
    outcome = workspace.run_script("import gpumon\nwith gpumon.watch():\n    pass\nraise ValueError")
    assert (len(list(workspace.path.glob(".gpumon/*/run.json"))), outcome.cause["summary"]) == (1, "ValueError")


def test_doctor_checks_the_machine_and_the_build_against_the_gpu(workspace):
    from gpumon.cli import doctor_checks

    result = workspace.run_gpumon("doctor", "--json")
    names = {check["name"] for check in json.loads(result.stdout)}
    assert names >= {"attach", "NVML", "shared memory", "open files", "torch"}
    device = {"name": "H100", "capability": "9.0"}
    build = {"torch": "2.11.0", "runtime": "11.8", "architectures": ["sm_70", "sm_80"], "devices": [device]}
    assert "no kernels for H100" in doctor_checks.check_torch_build(build, {"devices": [device]}).finding
    unusable = doctor_checks.check_torch_build(build | {"devices": []}, {"devices": [device], "cuda_driver": "11.4"})
    assert (unusable.state, "CUDA 11.4" in unusable.remedy) == (doctor_checks.FAIL, True)
