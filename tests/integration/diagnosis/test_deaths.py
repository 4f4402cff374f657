"""Abnormal termination of the job and of the monitor."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.harness import GPUMON, LOOP, TORCH, wait_until
from support.paths import JOBS

DUMPS_CORE_IN_CWD = not Path("/proc/sys/kernel/core_pattern").read_text().startswith(("|", "/"))
SEGFAULT_JOB = """
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
def crash(row=17, password="sesame"):
    ctypes.string_at(0)
crash()
"""


def start_busy_job(workspace):
    monitor = workspace.start_gpumon(
        "run", "--", sys.executable, shutil.copy(JOBS / "busy.py", workspace.path / "train.py")
    )
    assert monitor.stdout.readline() == "training\n"
    return monitor, workspace.wait_for_event("job_start")["pid"]


@pytest.mark.skipif(not DUMPS_CORE_IN_CWD, reason="the kernel does not write core files to the working directory")
def test_a_core_file_gives_native_frames_and_locals_automatically_and_with_add_core(workspace):
    outcome = workspace.run_script(SEGFAULT_JOB)
    core = next(workspace.path.glob("core*"))
    assert workspace.run_gpumon("add-core", core).returncode == 0
    threads_with_locals = [
        stack_dump["threads"][0]
        for stack_dump in outcome.read_member("stacks.json")
        if "locals" in stack_dump["threads"][0]
    ]
    assert [thread["locals"][1] for thread in threads_with_locals] == [{"row": "17", "password": "***"}] * 2
    assert any("string_at" in frame[2] or "strlen" in frame[2] for frame in threads_with_locals[0]["native"])
    assert workspace.run_gpumon("replay").returncode == 4  # add-core keeps the bundle signed, so --trust is not needed.
    assert "cannot read" in workspace.run_gpumon("add-core", "train.py").stderr
    workspace.run_script("raise ValueError")
    assert "which is not in" in workspace.run_gpumon("add-core", core).stderr


def test_sigkill_leaves_the_last_stacks_the_step_and_the_batch(workspace):
    monitor, job_pid = start_busy_job(workspace)
    workspace.wait_for_event("stacks")
    os.kill(job_pid, signal.SIGKILL)
    outcome = workspace.read_outcome(monitor.wait())
    assert (outcome.status, outcome.cause["step"] >= 5, outcome.verdict["replay"]["outcome"]) == (-9, True, "clean")
    assert outcome.read_member("stacks.json")[0]["threads"][0]["frames"][1][2] == "train"


@pytest.mark.parametrize(
    ("source", "kind", "evidence"),
    [
        (
            "import resource\nresource.setrlimit(7, (40, 40))\nfiles = [open(__file__) for _ in range(99)]",
            "fd-limit",
            "limit is 40",
        ),
        ("open('/dev/full', 'w', buffering=1).write('row\\n')", "disk-full", ""),
    ],
)
def test_resource_exhaustion_is_reported_with_evidence(workspace, source, kind, evidence):
    cause = workspace.run_script(source).cause
    assert (cause["kind"], evidence in " ".join(cause["evidence"])) == (kind, True)


def test_processes_without_hooks_are_in_the_timeline(workspace):
    outcome = workspace.run_script("import subprocess\nsubprocess.run(['sh', '-c', 'sleep 4; exit 5'])")
    sleep_start = next(event for event in outcome.get_events("process_start") if event["command"][0] == "sleep")
    assert (sleep_start["hooked"], outcome.bundles) == (False, [])
    assert sleep_start["process"] in {event["process"] for event in outcome.get_events("process_end")}
    assert {"descriptors", "threads", "state"} <= outcome.get_events("machine")[2]["processes"][0].keys()


def test_a_job_outlives_its_monitor_and_its_later_failure_is_recovered(workspace):
    monitor, job_pid = start_busy_job(workspace)
    monitor.kill()
    monitor.wait()
    assert json.loads(workspace.run_gpumon("list", "--json").stdout)[0]["state"] == "unwatched"
    (workspace.path / "fail").write_text("nan")
    assert monitor.stdout.read().startswith("nan at")
    wait_until(lambda: not psutil.pid_exists(job_pid) or psutil.Process(job_pid).status() == "zombie")
    status, verdict = workspace.replay_bundle(workspace.path / ".gpumon")
    assert (status, verdict["cause"]["kind"], verdict["cause"]["sample"] % 1000) == (0, "nonfinite-data", 137)


def test_a_job_killed_together_with_its_monitor_gets_its_bundle_later(workspace):
    monitor, job_pid = start_busy_job(workspace)
    workspace.wait_for_event("steps")
    os.killpg(monitor.pid, signal.SIGKILL)
    monitor.communicate()
    wait_until(lambda: json.loads(workspace.run_gpumon("list", "--json").stdout)[0]["state"] == "failed")
    cause = json.loads(workspace.run_gpumon("show", "--json").stdout)["cause"]
    assert (cause["kind"], cause["pid"], cause["step"] >= 5) == ("killed", job_pid, True)
    assert workspace.replay_bundle(workspace.read_outcome().bundles[0])[1]["replay"]["outcome"] == "clean"


def test_recovery_keeps_the_mmap_logs_of_a_process_that_is_missing_from_the_journal(workspace):
    monitor, _ = start_busy_job(workspace)
    os.killpg(monitor.pid, signal.SIGKILL)
    monitor.communicate()
    journal = next(workspace.path.glob(".gpumon/*/events.jsonl"))
    journal.write_text(journal.read_text().replace('{"type":"process_start"', "cut short"))
    wait_until(lambda: "damaged" in workspace.run_gpumon("list").stdout)
    assert list(journal.parent.glob("flight/*.segment*"))


COUNTING_JOB = """
import os, time
print("start", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
for number in range(300):
    print(number, flush=True)
open("done", "w").close()
"""
EXPECTED_LINES = [str(number) for number in range(300)]


@pytest.mark.parametrize("kills_monitor", [False, True])
def test_a_killed_relay_is_replaced_and_no_output_is_lost(workspace, kills_monitor):
    monitor = workspace.start_gpumon("run", "--", sys.executable, workspace.write_file(COUNTING_JOB))
    monitor.stdout.readline()
    relay = next(child for child in psutil.Process(monitor.pid).children() if "relay.py" in str(child.cmdline()))
    if kills_monitor:
        monitor.kill()
    for _ in range(2):
        (standby,) = wait_until(relay.children)
        relay.kill()
        relay = standby
    (workspace.path / "go").touch()
    assert (monitor.stdout.read().split(), monitor.wait()) == (EXPECTED_LINES, -signal.SIGKILL if kills_monitor else 0)


def test_the_job_outlives_the_dashboards_terminal(workspace):
    workspace.write_file(COUNTING_JOB)
    master, terminal = pty.openpty()
    set_controlling_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
    )
    workspace.env["TERM"] = "xterm"
    command = [sys.executable, "-c", set_controlling_terminal, *GPUMON, "run", "--", sys.executable, "train.py"]
    monitor = workspace.start_process(*command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    terminal_output = b""
    while b"Overview" not in terminal_output:
        terminal_output += os.read(master, 1 << 16)
    os.close(master)
    os.killpg(monitor.pid, signal.SIGHUP)  # A shell sends SIGHUP when its terminal closes.
    with pytest.raises(subprocess.TimeoutExpired):
        monitor.wait(1)
    (workspace.path / "go").touch()
    assert monitor.wait(30) == 0
    assert next(workspace.path.glob(".gpumon/*/output.log")).read_text().split() == ["start", *EXPECTED_LINES]


def test_a_worker_that_outlives_the_run_uninstalls_its_hooks(workspace):
    source = (
        TORCH
        + "import os, time\nif os.fork():\n    os._exit(3)\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
    )
    source += "model = nn.Linear(2, 1)\nloss = lambda step: model(torch.ones(2)).sum()" + LOOP + "print(os._exit)"
    monitor = workspace.start_gpumon("run", "--", sys.executable, workspace.write_file(source))
    assert monitor.wait() == 3
    (workspace.path / "go").touch()
    assert monitor.stdout.read() == "<built-in function _exit>\n"
