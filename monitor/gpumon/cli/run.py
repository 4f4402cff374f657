"""gpumon run"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Unpack

import click

from gpumon.cli import common_options
from gpumon.cli.display import Display
from gpumon.errors import BadInput
from gpumon.launch.signals import raise_fatal_signal
from gpumon.launch.supervisor import Supervisor
from gpumon.session.monitor import MonitorOptions


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    epilog="Example: gpumon run -- python train.py --epochs 3",
)
@common_options.add_watch_options
@click.option(
    "--on-nan",
    type=click.Choice(["observe", "stop"]),
    default="observe",
    show_default=True,
    help="stop ends the job before a non-finite update is applied.",
)
@click.option("--no-replay", is_flag=True, help="Do not replay the failing step when the job ends.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def main(
    command: Sequence[str],
    headless: bool,
    no_replay: bool,
    on_nan: str,
    **watch_options: Unpack[common_options.WatchOptions],
) -> int:
    """Start COMMAND with hooks in every Python process under it."""
    options = MonitorOptions(**watch_options, replay=not no_replay, stop_on_nan=on_nan == "stop")
    if options.light and options.stop_on_nan:
        raise BadInput("--on-nan stop has to wait for the GPU before each update, which --light rules out")
    return propagate_status(supervise_command(command, options, headless).status)


def propagate_status(status: int) -> int:
    """Terminate with the signal that terminated the job, or else return the exit status to use."""
    if status >= 0:
        return status
    raise_fatal_signal(-status)
    return 128 - status


def supervise_command(command: Sequence[str], options: MonitorOptions, headless: bool) -> Supervisor:
    """Run `command` and print its verdict. If it leaves a background job, this returns in a forked child."""
    display = Display(headless)
    supervisor = Supervisor(command, options, has_dashboard=display.has_dashboard, on_report=display.print_report)
    if display.has_dashboard:
        display.run_dashboard(
            supervisor.monitor.run, supervisor.interrupt_job, lambda: bool(supervisor.background_jobs)
        )
        supervisor.release_terminal()
    display.wait_for_verdict(supervisor.finished, lambda: supervisor.monitor.report)
    if supervisor.background_jobs:
        pid = supervisor.background_jobs[0].pid
        display.print_notice(
            f"process {pid} continues in the background, and is recorded in {supervisor.monitor.run.path}"
        )
        if not supervisor.fork_background_monitor():
            os._exit(supervisor.status)
        supervisor.follow_background_jobs()
        display.wait_for_verdict(supervisor.finished, lambda: supervisor.monitor.report)
    return supervisor
