"""The monitor process that `gpumon.watch()` starts."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TypedDict

import psutil

from gpumon.attach.attachment import Attachment
from gpumon.cli.attach import follow_attachment
from gpumon.cli.display import Display
from gpumon.errors import BadInput
from gpumon.session.monitor import MonitorOptions


class WatchArguments(TypedDict):
    """The arguments of `gpumon.watch()`, which the job passes as JSON on the command line."""

    root: str
    light: bool
    max_weights: int
    hang_after: float | None


def run_monitor(pid: int, options: WatchArguments) -> None:
    display = Display(headless=True)
    try:
        monitor_options = MonitorOptions(
            Path(options["root"]).absolute(),
            light=options["light"],
            max_weights=options["max_weights"],
            hang_after=options["hang_after"],
            replay=False,
        )
        attachment = Attachment(
            psutil.Process(pid),
            monitor_options,
            display.print_report,
            print_message=lambda _: None,
            is_in_process_start=True,
        )
    except BadInput as error:
        print(json.dumps({"error": str(error)}))
        return
    monitor = attachment.monitor
    response = {"settings": monitor.build_hook_environment(), "folder": str(monitor.run.path), "monitor": os.getpid()}
    print(json.dumps(response), flush=True)
    os.dup2(2, 1)
    follow_attachment(attachment, display)


if __name__ == "__main__" and os.fork() == 0:  # Fork, so that the monitor is not a child of the job.
    run_monitor(int(sys.argv[1]), json.loads(sys.argv[2]))
