"""Captures the screenshots from real runs on the CPU: readings.py on two ranks with simulated GPUs, and the demo.

It needs a C compiler for the simulated driver, and Chromium for the screenshot of the HTML page.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import picture

from gpumon.state.run import RunState
from gpumon.storage.run_discovery import wait_for_runs
from gpumon.views import palette
from gpumon.views.dashboard.app import Dashboard
from gpumon.views.dashboard.canvas import Canvas

OUTPUT_DIRECTORY = Path(__file__).absolute().parent
GPUMON = [sys.executable, "-m", "gpumon"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
SIMULATED = " (a real job on the CPU; the GPU figures are simulated)"


class ScreenCapturer:
    def __init__(self, pilot):
        app: Dashboard = pilot.app
        self._pilot, self.source = pilot, app.controller.source

    async def wait_until(self, condition):
        while not condition(self.source.state):
            await self._pilot.pause(0.2)

    async def capture(self, name, keys, size, title):
        app = self._pilot.app
        await self._pilot.resize_terminal(*size)
        await self._pilot.press(*keys)
        strips = [app.query_one(Canvas).render_line(y) for y in range(size[1])]
        colours = palette.DARK if app.current_theme.dark else palette.LIGHT
        (OUTPUT_DIRECTORY / f"{name}.svg").write_text(picture.render_svg(strips, title, colours))


def get_ranks(state: RunState):
    return sorted(
        (process for process in state.processes.values() if process.series), key=lambda process: process.start["rank"]
    )


def has_ended(state: RunState):
    return state.verdict and state.verdict["final"]


async def capture_readings_job(capturer: ScreenCapturer):
    await capturer.wait_until(lambda state: len(get_ranks(state)) == 2)
    Path("pids").write_text(" ".join(str(rank.pid) for rank in get_ranks(capturer.source.state)))
    await capturer.wait_until(lambda state: get_ranks(state)[0].step_count > 740)
    capturer.source.catch_up = lambda: None  # Stop updates, so that the next screenshots show the same state.
    await capturer.capture("overview", "1", (120, 36), f"gpumon run{SIMULATED}")
    await capturer.capture("gpus", "2l", (144, 34), f"gpumon run{SIMULATED}")
    await capturer.capture("tensors", "3ljjjj", (120, 38), "gpumon run")
    await capturer.capture("distributions", "4", (120, 28), "gpumon run")
    await capturer.capture("workers", "5jj", (120, 31), "gpumon run")
    await capturer.capture("small", "1t", (80, 24), f"80 x 24{SIMULATED}")
    del capturer.source.catch_up
    await capturer.wait_until(has_ended)
    await capturer.capture("timeline", "tl", (120, 31), "gpumon run")
    await capturer.capture("batches", "ll", (120, 27), "gpumon run")


async def capture_demo(capturer: ScreenCapturer):
    await capturer.wait_until(has_ended)
    await capturer.capture("verdict", [], (170, 30), "gpumon demo")


def capture_command(arguments, runs_directory, script, environment):
    async def run_script():
        async with Dashboard(wait_for_runs(Path(runs_directory))[0]).run_test() as pilot:
            await script(ScreenCapturer(pilot))

    with subprocess.Popen([*GPUMON, *arguments], env=os.environ | environment, **QUIET):
        asyncio.run(run_script())


def main():
    driver = OUTPUT_DIRECTORY.parent / "tests" / "support" / "fake_nvml" / "nvml_healthy.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", driver], check=True)
    shutil.copy(OUTPUT_DIRECTORY / "readings.py", ".")
    simulation = {"LD_LIBRARY_PATH": os.getcwd(), "FAKE_CARDS": "2", "FAKE_PIDS_FILE": "pids"}
    os.environ |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHON_EXEC": "python"}
    os.environ["OMP_NUM_THREADS"] = "1"
    torchrun = ["torchrun", "--nproc-per-node=2", "--standalone", "readings.py"]
    capture_command(["run", "--dir", "runs", "--", *torchrun], "runs", capture_readings_job, simulation)
    capture_command(["demo"], ".gpumon", capture_demo, {})
    subprocess.run([*GPUMON, "show", "--html", "report.html"], check=True, **QUIET)
    offline = ["--disable-background-networking", "--disable-component-update", "--user-data-dir=profile"]
    browser = ["chromium", "--headless", *offline, *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    screenshot_flags = [
        "--hide-scrollbars",
        "--window-size=1160,1340",
        f"--screenshot={OUTPUT_DIRECTORY / 'report.png'}",
    ]
    subprocess.run([*browser, *screenshot_flags, Path("report.html").absolute().as_uri()], check=True, **QUIET)


with tempfile.TemporaryDirectory() as directory:
    os.chdir(directory)
    main()
