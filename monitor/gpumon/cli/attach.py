"""gpumon attach"""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path
from typing import Unpack

import click
import psutil

from gpumon.attach.attachment import Attachment
from gpumon.cli import common_options, terminal
from gpumon.cli.display import Display
from gpumon.errors import BadInput
from gpumon.probes import exits, process_tree, ptrace, training_processes
from gpumon.probes.training_processes import TrainingProcess
from gpumon.session.monitor import MonitorOptions
from gpumon.session.run_lookup import recover_abandoned_runs
from gpumon.state.verdict import Verdict
from gpumon.storage import workspace
from gpumon.storage.journal import JournalFollower
from gpumon.storage.run_directory import RunDirectory
from gpumon.storage.run_discovery import list_live_runs, wait_for_runs
from gpumon.util.console import escape_controls, write_stderr
from gpumon.views.text import shorten_command

_POLL_INTERVAL_SECONDS = 0.2
_SHELLS = ("sh", "bash", "dash", "zsh")


@click.command("attach", epilog="Example: gpumon attach 4112")
@common_options.add_watch_options
@click.argument("pid", type=int, required=False)
def main(pid: int | None, headless: bool, **watch_options: Unpack[common_options.WatchOptions]) -> int:
    """Watch a running job, injecting the hooks if it has none. Leaving never ends it.

    PID may be a launcher's. Without one: the job under DIR, or a choice of your training processes.
    """
    options, display = MonitorOptions(**watch_options, replay=False), Display(headless)
    target = _select_target(options.root, display) if pid is None else pid
    if isinstance(target, int):
        job = get_running_process(target)
        ptrace.switch_to_process_user(job.pid)
        target = find_live_run(job)
        if target is None:
            _attach_to_process(job, options, display)
    if target is not None:
        _follow_run(target.job_directory if pid is not None and target.job_directory else target, display)
    return 0


def get_running_process(pid: int) -> psutil.Process:
    try:
        process = psutil.Process(pid)
    except (psutil.Error, ValueError, OverflowError) as error:
        raise BadInput(f"no process has pid {pid}") from error
    if not exits.is_running(pid):
        raise BadInput(f"process {pid} has ended")
    return process


def find_live_run(process: psutil.Process) -> RunDirectory | None:
    """Return the live run of `process`, which may be the job, its monitor, or a descendant of either."""
    try:
        lineage_pids = {process.pid, *(parent.pid for parent in process.parents())}
    except psutil.Error:
        return None
    for run in workspace.list_registered_runs():
        metadata = run.read_metadata()
        if "ended" not in metadata and (metadata.get("pid") in lineage_pids or metadata.get("monitor") in lineage_pids):
            return run
    return None


def follow_attachment(attachment: Attachment, display: Display) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN or signal_number == signal.SIGTERM:
            signal.signal(signal_number, lambda *_: attachment.detach())
    attachment.start()
    if display.has_dashboard:
        display.run_dashboard(attachment.monitor.run)
        attachment.detach()
    display.wait_for_verdict(attachment.finished, lambda: attachment.monitor.report)


def _attach_to_process(job: psutil.Process, options: MonitorOptions, display: Display) -> None:
    if job.pid in (os.getpid(), *(parent.pid for parent in psutil.Process().parents())):
        raise BadInput(f"process {job.pid} started this gpumon; give the pid of the training process")
    try:
        has_other_owner = ptrace.read_process_status(job.pid)["Uid"].split()[0] != str(os.getuid())
        if not (
            has_other_owner
            or job.name() in _SHELLS
            or any(process_tree.is_python(candidate.pid) for candidate in process_tree.list_process_tree(job.pid))
        ):
            raise BadInput(
                ptrace.find_trace_error(job.pid)
                or f"process {job.pid} ({job.name()}) is not Python, and has none under it"
            )
        attachment = Attachment(job, options, display.print_report, display.print_notice)
    except (psutil.Error, OSError) as error:
        raise BadInput(f"process {job.pid} has ended") from error
    if denial_reason := ptrace.find_trace_error(job.pid):
        attachment.report_attach_error(denial_reason)
    display.print_notice(
        f"attached to {job.pid}, recording in {attachment.monitor.run.path} (Ctrl-C detaches, and the job goes on)"
    )
    follow_attachment(attachment, display)
    if exits.is_running(job.pid):
        display.print_notice(f"detached from {job.pid}, which goes on")


def _follow_run(run: RunDirectory, display: Display) -> None:
    follower = JournalFollower(run.journal_path)
    if display.has_dashboard:
        display.run_dashboard(run)
    else:
        display.print_notice(f"following {run.path} until it ends")
        while run.is_live() and not ((verdict := follower.read_state().verdict) and verdict["final"]):
            time.sleep(_POLL_INTERVAL_SECONDS)
    recover_abandoned_runs([run])
    if (event := follower.read_state().verdict) is not None:
        write_stderr(
            terminal.render_verdict(Verdict.from_json(event["verdict"]), run.bundle_path if event["bundle"] else None)
        )


def _select_target(root: Path, display: Display) -> RunDirectory | int | None:
    """Return a run, a pid to attach to, or None if the user cancels.

    Runs under `root` take priority. Without a terminal, hooks are injected only into an explicitly given pid.
    """
    if root.exists() and not root.is_dir():
        raise BadInput(f"{root} is not a directory")
    runs = list_live_runs(root)
    if not runs and display.has_dashboard and (candidates := training_processes.find_training_processes()):
        return candidates[0].pid if len(candidates) == 1 else _prompt_for_job(candidates)
    if not runs:
        suggestions = "".join(
            f"  gpumon attach {candidate.pid}    # {escape_controls(shorten_command(candidate.command))[:80]}\n"
            for candidate in training_processes.find_training_processes()
        )
        write_stderr(f"gpumon: waiting for a job to start under {escape_controls(str(root))} (Ctrl-C to give up)\n")
        write_stderr(suggestions and f"gpumon: or attach to one that is running:\n{suggestions}")
        runs = wait_for_runs(root)
    if len(runs) == 1:
        return runs[0]
    runs_by_pid = {run.read_metadata()["pid"]: run for run in runs}
    if not display.has_dashboard:
        raise BadInput(f"{len(runs)} jobs are running under {root}; choose a pid: {', '.join(map(str, runs_by_pid))}")
    return runs_by_pid.get(
        _prompt_for_job([TrainingProcess(pid, run.read_metadata()["command"]) for pid, run in runs_by_pid.items()])
    )


def _prompt_for_job(jobs: list[TrainingProcess]) -> int | None:
    from gpumon.views.dashboard.picker import JobPicker

    return JobPicker(jobs).run()
