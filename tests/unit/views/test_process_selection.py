"""Selecting a process in the worker view and in the job picker."""

import asyncio
import os

from gpumon.probes.training_processes import TrainingProcess
from gpumon.state.run import RunState
from gpumon.views.dashboard.picker import JobPicker
from gpumon.views.sources.source import Source
from support.screens import run_dashboard


def test_a_remote_process_is_not_confused_with_a_local_process_with_the_same_pid():
    job = {"type": "job_start", "time": 0, "command": ["python"], "pid": os.getpid(), "host": "a", "light": False}
    process = job | {"type": "process_start", "process": "p", "parent_pid": 1, "rank": 8, "node": "b"}
    source = Source(RunState([job | {"node": "a"}, job | {"node": "b"}, process]))
    source.is_local = True

    async def script(screen):
        await screen.press("5", "enter")
        assert "It is not running on this machine" in screen.text

    run_dashboard([source], script)


def test_the_picker_returns_the_chosen_job():
    picker = JobPicker([TrainingProcess(11, ["python", "a.py"]), TrainingProcess(12, ["python", "b.py"])])

    async def select_second_job():
        async with picker.run_test() as pilot:
            await pilot.press("down", "enter")

    asyncio.run(select_second_job())
    assert picker.return_value == 12
