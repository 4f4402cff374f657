"""Drives the dashboard through Textual's pilot, and simulates GPUs for it to show."""

import asyncio
import shutil
import subprocess
import sys
import time
from pathlib import Path

from gpumon.storage.bundle.reader import Bundle
from gpumon.views.dashboard.app import Dashboard
from gpumon.views.sources.saved import BundleSource
from support.paths import BUNDLES, FAKE_NVML, JOBS

# A bundle of jobs/watched.py, recorded by record_bundle.py.
RECORDED_BUNDLE = BUNDLES / "watched.zip"
MARKUP = "[bold]<img src=x onerror=alert(1)>[/bold]"


class ScreenDriver:
    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    @property
    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines)

    def find_line(self, text):
        return next(line for line in self.lines if text in line)

    async def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, f"the condition was not met before the timeout:\n{self.text}"
            await self.pilot.pause(0.05)

    async def wait_for_text(self, *texts):
        await self.wait_until(lambda: all(text in self.text for text in texts))

    async def click(self, text):
        line = self.find_line(text)
        await self.pilot.click("Canvas", offset=(line.index(text), self.lines.index(line)))


def run_dashboard(target, script, size=(80, 24)):
    async def run_script():
        async with Dashboard(target).run_test(size=size) as pilot:
            await script(ScreenDriver(pilot))

    asyncio.run(run_script())


def open_bundles(*bundles):
    return [BundleSource(Bundle(path)) for path in bundles]


def simulate_gpus(workspace, gpu_count=2):
    """The simulated driver lists the processes in the file `pids`, and reports the Xid in the file `xid`."""
    driver = workspace.path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver, FAKE_NVML / "nvml_healthy.c"], check=True)
    files = {"FAKE_PIDS_FILE": str(workspace.path / "pids"), "FAKE_XID_FILE": str(workspace.path / "xid")}
    # The driver is preloaded, because in a container gpumon assigns a GPU only to processes that have loaded it.
    workspace.env |= {
        "LD_LIBRARY_PATH": str(workspace.path),
        "LD_PRELOAD": str(driver),
        "FAKE_CARDS": str(gpu_count),
        **files,
    }


def start_watched_job(workspace, *arguments):
    simulate_gpus(workspace)
    shutil.copy(JOBS / "watched.py", workspace.path)
    workspace.env["PATH"] = f"{Path(sys.executable).parent}:{workspace.env['PATH']}"
    return workspace.start_gpumon("run", "--headless", "--", "python", "watched.py", *arguments, stdin=subprocess.PIPE)
