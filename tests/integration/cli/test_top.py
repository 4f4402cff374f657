"""gpumon top, with simulated GPUs and real processes on them."""

import json
import re
import signal
import subprocess
import sys

import pytest

from support.paths import FAKE_NVML, TESTS
from support.screens import simulate_gpus

SECRET = "hunter2hunter2"


@pytest.fixture
def gpu_processes(workspace):
    simulate_gpus(workspace)
    command = [sys.executable, "-c", "print(flush=True);input()", "--token", SECRET]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": workspace.env}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        first.stdout.readline(), second.stdout.readline()
        # 4194400 exceeds the highest Linux pid, so it stands for a process in another pid namespace.
        (workspace.path / "pids").write_text(f"{first.pid} {second.pid} 4194400")
        yield first, second
        first.kill(), second.kill()


def test_one_sample_lists_each_visible_process(workspace, gpu_processes):
    sample = json.loads(workspace.run_gpumon("top", "--json").stdout)
    device = sample["gpus"]["devices"][1]
    assert (device["throttled"], device["pcie_width"], device["nvlink"]["active"]) == (["thermal (driver)"], 8, 12)
    commands = {process["pid"]: process["command"] for process in sample["processes"]}
    assert commands[gpu_processes[0].pid].endswith(f"--token {'*' * len(SECRET)}")
    assert commands[4194400] is None
    text = workspace.run_gpumon("top").stdout
    assert re.search(r"1 +Simulated GPU .* 62.0/80 GiB .* ▲ thermal", text), text
    assert re.search(r"4194400 .* not seen", text), text


def test_a_machine_without_a_driver_reports_no_gpu(workspace):
    workspace.write_file("", "libnvidia-ml.so.1")
    workspace.env["LD_LIBRARY_PATH"] = str(workspace.path)
    result = workspace.run_gpumon("top", "--once")
    assert (result.returncode, "no GPU" in result.stdout, "host: CPU" in result.stdout) == (0, True, True)


def test_a_lost_gpu_and_an_unresponsive_gpu_do_not_block_the_others(workspace):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", workspace.path / "libnvidia-ml.so.1", FAKE_NVML / "nvml.c"], check=True
    )
    workspace.env |= {"LD_LIBRARY_PATH": str(workspace.path), "FAKE_XID_FILE": "xid"}
    text = workspace.run_gpumon("top").stdout
    assert re.search(r"Fake \[b\] .* 97% .*\n.* ✗ lost\n +2 .* – .* starting", text), text


def test_processes_are_sorted_and_signalled_only_after_confirmation(workspace, gpu_processes):
    first, second = gpu_processes
    # The pilot runs in a child process, because LD_LIBRARY_PATH selects the driver only at process start.
    script = f"""
        from pathlib import Path
        from gpumon.views.sources.machine import MachineSource
        from support.screens import run_dashboard

        async def script(screen):
            await screen.wait_for_text("2 GPUs, no fault seen", "-c print")
            await screen.click("GPU mem")
            assert "{second.pid}" in screen.lines[screen.lines.index(screen.find_line("GPU mem↓")) + 1]
            await screen.press("/", *"{first.pid}", "enter", "K")
            assert "Send SIGKILL to pid {first.pid}?" in screen.text and "{SECRET}" not in screen.text
            await screen.press("enter", "escape", "/", *"4194400", "enter", "T")
            assert "no signal" in screen.lines[-1]
            await screen.press("escape", "/", *"{second.pid}", "enter", "T", "y")
            assert "sent SIGTERM to pid {second.pid}" in screen.lines[-1]
            Path("xid").write_text("79")
            await screen.wait_for_text("▲ Xid 79 on GPU 0: the card fell off the bus")

        run_dashboard([MachineSource(Path(".gpumon"))], script, (150, 40))
    """
    workspace.env["PYTHONPATH"] = str(TESTS)
    result = workspace.run_command(sys.executable, workspace.write_file(script, "pilot.py"))
    assert result.returncode == 0, result.stderr
    assert (second.wait(), first.poll()) == (-signal.SIGTERM, None)
