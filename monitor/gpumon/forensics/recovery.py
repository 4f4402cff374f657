"""Finalises a run whose monitor was killed, from its journal and its mmap logs."""

from __future__ import annotations

import contextlib
import socket

import msgspec
import psutil

from gpumon.errors import VALUE_ERRORS, BadInput
from gpumon.forensics.examiner import Examiner, Report, close_run
from gpumon.forensics.process_end import read_process_end
from gpumon.redaction.masker import Masker
from gpumon.state.events import Event, ProcessExitEvent
from gpumon.state.process import Process
from gpumon.state.run import RunState
from gpumon.state.verdict import Verdict
from gpumon.storage.bundle import signing
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.journal import JournalFollower, JournalWriter
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.overflow import OverflowFile
from gpumon.storage.run_directory import RunDirectory
from gpumon.storage.workspace import Workspace
from gpumon.util.files import remove_temporary_files
from gpumon_hooks.settings import DEFAULT_MAX_WEIGHTS

# The process start time that the kernel reports can differ from the wall clock by this much.
_START_TOLERANCE_SECONDS = 2.0


def recover_run(run: RunDirectory) -> None:
    """Does nothing while the job may still be running, or if the run directory is read-only or corrupted."""
    with contextlib.suppress(OSError, *VALUE_ERRORS), run.acquire_lock():
        metadata = run.read_metadata()
        if "ended" in metadata:
            return
        host, pid, start_time = msgspec.convert(
            (metadata["host"], metadata["pid"], metadata["started"]), tuple[str, int, float]
        )
        is_local = host == socket.gethostname()
        if not (is_local and _is_running(pid, start_time)):
            _finalize_run(run, Workspace.find_existing(run), is_local)


def _finalize_run(run: RunDirectory, workspace: Workspace, is_local: bool) -> None:
    if (overflow := OverflowFile(run.journal_path)).is_used() and overflow.read_events() is None:
        _abandon_run(run, run.journal_path.stat().st_mtime)  # The remaining events could give a false verdict.
        return
    state, mmap_logs = JournalFollower(run.journal_path).read_state(), MmapLogs(workspace.mmap_log_directory)
    journal = JournalWriter(run.journal_path, state)

    def record_event(event: Event) -> None:
        state.apply_event(event)
        journal.append(event)

    for event in sorted(mmap_logs.drain_spilled_events(), key=lambda event: event["time"]):
        record_event(event)
    unfinished = [process for process in state.processes.values() if process.end is None]
    if is_local and any(
        process.series
        and _is_running(process.pid, process.start["time"])
        and not process.get_latest_event(ProcessExitEvent)
        for process in unfinished
    ):
        return
    end_time = max(event["time"] for event in state.to_events())
    for process in unfinished:
        end_event = read_process_end(mmap_logs, process, status=None)
        process_end_time = end_event["crash"]["time"] if end_event["crash"] else _get_exit_time(process, end_time)
        record_event(end_event | {"time": process_end_time, "stacks_age": None})
        end_time = max(end_time, process_end_time)
    if state.end is None:
        record_event({"type": "job_end", "time": end_time, "status": None, "recovered": True})
    remove_temporary_files(run.path)
    masker = Masker().load_fingerprints(run.get_fingerprint_paths())
    is_trusted = signing.is_directory_signed(run.path, run.read_metadata().get("seal"))
    if state.verdict and not state.processes and (cause := Verdict.from_json(state.verdict["verdict"]).cause):
        # The overflow file had space only for the verdict, which the remaining events cannot reproduce.
        run.update_metadata(ended=end_time, status=state.job_status, healthy=False, cause=cause.summary)
        return
    report = _load_saved_report(run, state) or Examiner(
        run, mmap_logs, DEFAULT_MAX_WEIGHTS, masker, is_trusted
    ).examine_run(state)
    record_event(report.to_event(final=True))
    # If a process is missing from the journal, its mmap logs may contain a failure that the verdict does not cover.
    if report.bundle or all(
        path.name.partition(".")[0] in state.processes for path in mmap_logs.directory.glob("*.catalogue")
    ):
        close_run(run, workspace, state, report, masker)
    else:
        _abandon_run(run, end_time)


def _abandon_run(run: RunDirectory, end_time: float) -> None:
    run.update_metadata(
        ended=end_time, status=None, healthy=False, cause="its journal is damaged; the files in flight/ are kept"
    )


def _load_saved_report(run: RunDirectory, state: RunState) -> Report | None:
    """Prefers the saved bundle, since the monitor had evidence that is now lost, such as a GPU's shared memory.

    A verdict of a hang that is not final is rejected, because the hang may have ended.
    """
    with contextlib.suppress(BadInput):
        verdict = Bundle(run.bundle_path).read_verdict()
        if (state.verdict and state.verdict["final"]) or all(
            finding.kind != "hang" for finding in verdict.get_findings()
        ):
            return Report(verdict, run.bundle_path)
    return None


def _get_exit_time(process: Process, default: float) -> float:
    return event["time"] if (event := process.get_latest_event(ProcessExitEvent)) else default


def _is_running(pid: int, start_time: float) -> bool:
    """Whether `pid` belongs to a live process that already existed at `start_time`."""
    try:
        process = psutil.Process(pid)
        return (
            process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= start_time + _START_TOLERANCE_SECONDS
        )
    except psutil.Error:
        return False
