"""Monitors one job, launched or attached, until it ends or gpumon detaches."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import resource
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from gpumon.cluster import aggregation, identity, peers, slurm
from gpumon.diagnosis import diagnose
from gpumon.exporters import notifier
from gpumon.exporters.event_log import EventLog
from gpumon.exporters.metrics import MetricsServer
from gpumon.forensics.examiner import Examiner, Report, close_run
from gpumon.probes import core_files, process_tree, stacks
from gpumon.redaction.masker import Masker
from gpumon.session.auto_replay import replay_failure
from gpumon.session.collector import Collector
from gpumon.session.hang_watchdog import HangWatchdog
from gpumon.session.machine_sampler import MachineSampler
from gpumon.session.output_files import OutputFiles
from gpumon.state.events import JobSignalEvent, JobStartEvent, merge_fields
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding, Verdict
from gpumon.storage import snapshot_requests
from gpumon.storage.bundle import signing
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.run_directory import RunDirectory
from gpumon.storage.workspace import Workspace
from gpumon.util.files import find_cloudpickle_file
from gpumon_hooks import settings

_EXIT_TIMEOUT_SECONDS = 1.0
# Most failures end the job within this delay, so waiting avoids writing the bundle twice.
_DEBOUNCE_SECONDS = 0.5
# A failure is announced after this delay, so a job that exits sooner has its verdict printed only once.
_ANNOUNCE_DELAY_SECONDS = 5.0
_POLL_SECONDS = 0.25
_POLLS_PER_SYNC = 4
_KILL_GRACE_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class MonitorOptions:
    root: Path
    light: bool = False
    max_weights: int = settings.DEFAULT_MAX_WEIGHTS
    replay: bool = True
    stop_on_nan: bool = False
    hang_after: float | None = None
    kill_on_hang: bool = False
    job: str | None = None
    metrics: tuple[str, int] | None = None
    events: Path | None = None
    on_failure: Sequence[str] | None = None


class Monitor:
    """Runs on background threads, so that the main thread is free for signal handlers and the dashboard."""

    def __init__(self, command: Sequence[str], options: MonitorOptions, on_report: Callable[[Report], None]) -> None:
        """`on_report` receives each report made while the job runs: a failure, a withdrawn hang, or a warning."""
        self._masker = Masker()  # Shared by all components, since it collects the command's secrets.
        self._command = self._masker.mask_command(command)
        # The exporters may raise BadInput, so they are created before the run directory.
        event_log = options.events and EventLog(options.events, self._masker)
        metrics_server = options.metrics and MetricsServer(options.metrics)
        job_key = identity.compute_job_key(options.job, command, os.environ)
        self.run = RunDirectory.create(
            options.root, command, (job_key, identity.get_node_name(os.environ)) if job_key else None
        )
        self._masker.store_fingerprints(self.run.fingerprints_path)
        self.workspace = Workspace.create(self.run)
        self.report: Report | None = None
        self._options, self._on_report, self._notifier = options, on_report, notifier.Notifier(options.on_failure)
        self._mmap_logs = MmapLogs(self.workspace.mmap_log_directory)
        self.collector = Collector(self.workspace.socket_path, self._mmap_logs, self.run.journal_path, self._masker)
        self.output_files = OutputFiles(self.run.output_path)
        self.collector.get_shared_logs = self.output_files.get_shared_paths
        self.collector.listeners += [event_log.append] if event_log else []
        if metrics_server:
            metrics_server.read_state = self.collector.read_state
        self._examiner = Examiner(self.run, self._mmap_logs, options.max_weights, self._masker)
        self._job_ended, self._cancelled = threading.Event(), threading.Event()
        self._cancel_lock = threading.Lock()
        self._pending_signals: list[JobSignalEvent] = []
        self._announced_unchecked: set[str] = set()

    def build_hook_environment(self) -> dict[str, str]:
        return settings.build_environment(
            socket=str(self.workspace.socket_path),
            flight=str(self.workspace.mmap_log_directory),
            light=self._options.light,
            stop=self._options.stop_on_nan,
            max_weights=self._options.max_weights,
            cloudpickle=find_cloudpickle_file(),
        )

    def is_inherited_by(self, pid: int) -> bool:
        """Whether `pid` was started with this run's hook settings in its environment."""
        return process_tree.has_variable(pid, "GPUMON_SOCKET", str(self.workspace.socket_path))

    def discard_run(self) -> None:
        """Remove the run's files, for a job that failed to start."""
        self.workspace.remove()
        shutil.rmtree(self.run.path, ignore_errors=True)

    def start(self, pid: int | None, is_attached: bool) -> None:
        """Start monitoring `pid`. If `pid` is None, the job is the set of processes that connect to the socket."""
        # The limit is raised after the job has started, so that the job inherits the original limit.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        options = self._options
        job_pid, host = pid or os.getpid(), socket.gethostname()
        variables = self._masker.mask_environment(
            process_tree.read_environment(pid) if is_attached and pid else os.environ
        )
        start_event: JobStartEvent = {
            "type": "job_start",
            "time": time.time(),
            "command": self._command,
            "pid": job_pid,
            "host": host,
            "light": options.light,
            "attached": is_attached,
            "hosted": pid is None,
            "variables": variables,
        }
        self.collector.emit(merge_fields(start_event, slurm.read_scheduler_fields(os.environ)))
        job_metadata = {"command": self._command, "pid": job_pid, "host": host}
        with contextlib.suppress(OSError):
            self.run.update_metadata(
                **job_metadata, started=time.time(), monitor=os.getpid(), seal=signing.sign_directory(self.run.path)
            )
        peers.initialize_job_directory(self.run, job_metadata | {"started": time.time()})
        self._start_threads(pid, is_attached)

    def fork_monitor(self, root_pid: int, is_only_root: bool) -> int:
        """Continue the run in a child process, with `root_pid` as the job's root. Returns as `os.fork` does."""
        self._stop_threads(timeout=0.0)
        self.replace_root(root_pid)
        ready_reader, ready_writer = os.pipe()
        # Fork under the collector's lock: only this thread exists in the child, so no other may be recording an event.
        if (pid := self.collector.read_state(lambda _: os.fork())) == 0:
            os.setsid()
            with contextlib.suppress(OSError):
                self.run.update_metadata(monitor=os.getpid())
            self._job_ended.clear()
            self._start_threads(root_pid if is_only_root else None, is_attached=False)
        os.close(ready_writer)
        os.read(ready_reader, 1)  # The parent's exit may send SIGHUP to its process group.
        os.close(ready_reader)
        return pid

    def replace_root(self, pid: int) -> None:
        """Make `pid` the job's root process, whose failure is a failure of the job."""
        start_event = self.collector.read_state(lambda state: state.start)
        if start_event is not None and start_event["pid"] != pid:
            self.collector.emit(start_event | {"pid": pid})
            with contextlib.suppress(OSError):
                self.run.update_metadata(pid=pid)

    def get_exit_statuses(self, pids: Sequence[int]) -> dict[int, int | None]:
        """Return the exit status of each of `pids` that has exited, in order of exit."""

        def read_statuses(state: RunState) -> dict[int, int | None]:
            exits = [
                (process.end["time"], process)
                for process in state.processes.values()
                if process.end and process.pid in pids
            ]
            return {
                process.pid: state.get_exit_status(process) for _, process in sorted(exits, key=lambda pair: pair[0])
            }

        return self.collector.read_state(read_statuses)

    def has_failed(self) -> bool:
        return diagnose.build_verdict(self.collector.snapshot(), "")[1] is not None

    def _start_threads(self, pid: int | None, is_attached: bool) -> None:
        self._root_pid, options = pid, self._options
        self.collector.start()
        self.output_files.start()
        self._sampler = MachineSampler(self.collector, self._mmap_logs, pid)
        self._hang_watchdog = HangWatchdog(
            self.collector,
            self._mmap_logs,
            self._masker,
            self.run,
            pid,
            options.hang_after,
            is_attached,
            self._handle_hang,
            self._report_unresolved_stall,
        )
        self._failure_thread = threading.Thread(target=self._monitor_failures, name="failure monitor", daemon=True)
        self._failure_thread.start()

    def _stop_threads(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the job's remaining processes to exit."""
        self._job_ended.set()
        self._hang_watchdog.stop()
        self.collector.stop(timeout)
        self.output_files.stop()
        self._sampler.stop()
        self._failure_thread.join()

    def record_signal(self, signal_number: int, by_gpumon: bool = False) -> None:
        """Called from a signal handler, which another handler may interrupt, so it never waits for a lock."""
        self._pending_signals.append(
            {"type": "job_signal", "time": time.time(), "signal": int(signal_number), "by_gpumon": by_gpumon}
        )
        should_cancel = self._job_ended.is_set() or signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if should_cancel and self._cancel_lock.acquire(blocking=False):  # `Event.set` is not reentrant.
            self._cancelled.set()

    def finalize_run(
        self, status: int | None, is_detached: bool = False, drain: Callable[[], None] = lambda: None
    ) -> None:
        end_time = time.time()
        self._job_ended.set()
        self._hang_watchdog.stop()
        with contextlib.suppress(OSError):
            self.run.update_metadata(job_ended=end_time)
        drain()
        self._stop_threads(0 if is_detached else _EXIT_TIMEOUT_SECONDS)
        self.collector.close_sockets()
        for path in self.output_files.get_shared_paths():
            if status or self.has_failed():
                self.collector.emit(
                    {
                        "type": "unchecked",
                        "time": time.time(),
                        "text": f"part of the output in {path} (another process writes there too)",
                    }
                )
        self._emit_pending_signals()
        self.collector.emit({"type": "job_end", "time": end_time, "status": status, "detached": is_detached})
        self._hang_watchdog.finalize_hang(self.collector.snapshot())
        self._add_core_stacks()
        report = self.report = self._examiner.examine_run(state := self.collector.snapshot())
        if report.verdict.cause is not None and self._options.replay and not self._cancelled.is_set():
            self.collector.emit(report.to_event(final=False))
            report = self.report = replay_failure(self._examiner, self._masker, self.collector, report, self._cancelled)
        self.collector.emit(report.to_event(final=True))
        close_run(self.run, self.workspace, state, report, self._masker)
        self.report = self._aggregate_report(report)
        self._notifier.notify_failure(self.report.bundle)
        self._notifier.wait_for_commands()

    def _aggregate_report(self, report: Report) -> Report:
        if self.run.job_directory is None:
            return report
        peers.sync_journal(self.run)
        return aggregation.aggregate_nodes(self.run.job_directory, self._masker) or report

    def _monitor_failures(self) -> None:
        """Save the bundle at the first failure, since the job may run for days longer, and serve snapshot requests."""
        report, announce_time, is_announced = Report(Verdict()), None, False
        poll_counter, start_time = itertools.count(), time.monotonic()
        while not self._job_ended.wait(_POLL_SECONDS):
            self._take_snapshots()
            if time.monotonic() - start_time >= _ANNOUNCE_DELAY_SECONDS:
                self._announce_unchecked()
            if self.run.job_directory is not None and next(poll_counter) % _POLLS_PER_SYNC == 0:
                peers.sync_journal(self.run)
            is_provisional = report.cause is None or any(
                finding.kind == "hang" for finding in report.verdict.get_findings()
            )
            if (
                is_provisional
                and self.collector.verdict_outdated.is_set()
                and not self._job_ended.wait(_DEBOUNCE_SECONDS)
            ):
                self.collector.verdict_outdated.clear()
                self._emit_pending_signals()
                self.output_files.poll()
                previous_report, report = report, self._examiner.examine_run(self.collector.snapshot())
                if report.cause is not None or previous_report.cause is not None:
                    self.collector.emit(report.to_event(final=False))
                if report.cause is None and previous_report.cause is not None:
                    self._aggregate_report(report)
                if report.cause is None and is_announced:
                    notifier.reset_notification((self.run.job_directory or self.run).bundle_path)
                    self._on_report(report)
                if (report.cause is None) != (previous_report.cause is None):
                    announce_time, is_announced = report.cause and time.monotonic() + _ANNOUNCE_DELAY_SECONDS, False
            if announce_time and time.monotonic() >= announce_time:
                announce_time, is_announced = None, True
                # Other ranks have reported since the last examination.
                if self.collector.verdict_outdated.is_set() and report.verdict.job is not None:
                    report = self._examiner.examine_run(self.collector.snapshot())
                    self.collector.emit(report.to_event(final=False))
                job_report = self._aggregate_report(report)
                self._on_report(job_report if job_report.verdict.cause else report)
                self._notifier.notify_failure(job_report.bundle)

    def _announce_unchecked(self) -> None:
        """Report each fallback early, so that the user of a long job does not have to wait for the final verdict."""
        unchecked = self.collector.read_state(RunState.get_unchecked)
        if new_items := [text for text in unchecked if text not in self._announced_unchecked]:
            self._announced_unchecked.update(new_items)
            self._on_report(Report(self._masker.mask_verdict(Verdict(unchecked=new_items)), is_warning=True))

    def _take_snapshots(self) -> None:
        for request in snapshot_requests.list_pending_requests(self.run):
            python_processes = [
                process_id
                for process_id in self.collector.get_running_processes()
                if process_tree.is_python(process_id.pid)
            ]
            threads_by_process, state = (
                stacks.read_stacks_by_process(python_processes, stacks.LOCALS, self._masker),
                self.collector.snapshot(),
            )
            for process_id, threads in threads_by_process.items():
                if isinstance(threads, str):
                    text = f"its stacks could not be read: {threads}"
                    state.apply_event({"type": "notice", "time": time.time(), "process": process_id, "text": text})
                else:
                    state.apply_event(
                        {
                            "type": "stacks",
                            "time": time.time(),
                            "process": process_id,
                            "threads": threads,
                            "is_evidence": True,
                        }
                    )
            with contextlib.suppress(OSError):
                self._examiner.save_snapshot(state, snapshot_requests.get_snapshot_path(request))
            with contextlib.suppress(OSError):
                request.unlink()

    def _add_core_stacks(self) -> None:
        processes = self.collector.snapshot().processes.values()
        crashes = [(crash["time"], process) for process in processes if process.end and (crash := process.end["crash"])]
        for _, process in sorted(crashes, key=lambda pair: pair[0])[:1]:
            if not self._cancelled.is_set() and (threads := core_files.read_core_threads(process, self._masker)):
                self.collector.emit(
                    {
                        "type": "stacks",
                        "time": time.time(),
                        "process": process.id,
                        "threads": threads,
                        "is_evidence": True,
                    }
                )

    def _report_unresolved_stall(self, stall: Finding) -> None:
        self._on_report(Report(self._masker.mask_verdict(Verdict(warnings=[stall])), is_warning=True))

    def _handle_hang(self) -> None:
        if not self._options.kill_on_hang:
            return
        self.record_signal(signal.SIGTERM, by_gpumon=True)
        processes = process_tree.list_job_processes(self._root_pid, self.collector.get_running_processes())
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal_number)
            if self._job_ended.wait(_KILL_GRACE_SECONDS) and signal_number == signal.SIGTERM:
                time.sleep(_POLL_SECONDS)

    def _emit_pending_signals(self) -> None:
        while self._pending_signals:
            self.collector.emit(self._pending_signals.pop(0))
