"""Monitors a job that gpumon did not start, from hook injection until the job ends or gpumon detaches."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

import psutil

from gpumon.attach import injection
from gpumon.forensics.examiner import Report
from gpumon.probes import exits, process_tree
from gpumon.session.monitor import Monitor, MonitorOptions
from gpumon.state.events import ProcessExitEvent
from gpumon.state.process import Process

_POLL_SECONDS, _SCAN_INTERVAL_SECONDS = 0.05, 1.0
_PENDING_TIMEOUT_SECONDS = 8.0
_MAX_ATTEMPTS = 5
_PENDING_REASON = "its main thread has not run Python since it was asked; the hooks start when it does"


class Attachment:
    def __init__(
        self,
        job: psutil.Process,
        options: MonitorOptions,
        on_report: Callable[[Report], None],
        print_message: Callable[[str], None],
        is_in_process_start: bool = False,
    ) -> None:
        """With `is_in_process_start`, `job` has called `gpumon.watch()` and installs the hooks itself."""
        self.monitor = Monitor(job.cmdline() or [job.name()], options, on_report)
        self.finished, self._should_detach = threading.Event(), False
        self._job, self._print_message, self._self_hooking_pid = (
            job,
            print_message,
            job.pid if is_in_process_start else None,
        )
        self._script_path = self.monitor.run.path / "attach.py"
        self._script_path.touch(0o600)
        self._script_path.write_text(injection.build_payload(self.monitor.build_hook_environment()))
        # By process id: the time of the injection, and the number of failed attempts.
        self._injection_times: dict[str, float] = {}
        self._failure_counts: dict[str, int] = {}
        self._reported_reasons: set[str] = set()
        self._ancestors = job.parents()
        self.monitor.output_files.follow_process(job.pid, self._is_job_process, is_attached=True)
        self.monitor.start(job.pid, is_attached=True)
        with contextlib.suppress(psutil.Error):
            self.monitor.collector.adopt_process(job)

    def start(self) -> None:
        threading.Thread(target=self._monitor_job, name="attachment", daemon=True).start()

    def report_attach_error(self, reason: str) -> None:
        """Report `reason` directly, since another user's process cannot be identified as Python for injection."""
        for process in self.monitor.collector.get_running_processes():
            self._report_unhooked(process, reason, should_report=True)

    def detach(self) -> None:
        self._should_detach = True

    def _monitor_job(self) -> None:
        try:
            for process in process_tree.list_process_tree(self._job.pid):
                with contextlib.suppress(psutil.Error):
                    self.monitor.collector.adopt_process(process)
            last_scan_time = 0.0
            while not self._should_detach and any(
                process.pid == self._job.pid for process in self.monitor.collector.get_running_processes()
            ):
                if time.monotonic() - last_scan_time >= _SCAN_INTERVAL_SECONDS:
                    self._inject_unhooked_processes()
                    last_scan_time = time.monotonic()
                time.sleep(_POLL_SECONDS)
            self._finalize_run()
        finally:
            self.finished.set()

    def _inject_unhooked_processes(self) -> None:
        """Inject the hooks into each unhooked Python process.

        Later children inherit the hooks, unless a shell or an unhooked process starts them.
        """
        for process in self.monitor.collector.get_running_processes():
            if (
                process.is_hooked
                or self._should_detach
                or process.pid == self._self_hooking_pid
                or not process_tree.is_python(process.pid)
            ):
                continue
            if process.id in self._injection_times:
                if time.monotonic() - self._injection_times[process.id] > _PENDING_TIMEOUT_SECONDS:
                    self._report_unhooked(process, _PENDING_REASON, should_report=process.pid == self._job.pid)
            elif self._failure_counts.get(process.id, 0) < _MAX_ATTEMPTS:
                self._inject_hooks(process)

    def _inject_hooks(self, process: Process) -> None:
        try:
            pause_seconds = injection.inject_hooks(process.pid, self._script_path)
        except injection.ProcessStoppedError:
            return
        except injection.TransientInjectionError as error:
            self._failure_counts[process.id] = self._failure_counts.get(process.id, 0) + 1
            if self._failure_counts[process.id] == _MAX_ATTEMPTS and exits.is_running(process.pid):
                self._report_unhooked(process, str(error), should_report=True)
        except injection.InjectionError as error:
            self._failure_counts[process.id] = _MAX_ATTEMPTS
            self._report_unhooked(process, str(error), should_report=True)
        else:
            self._injection_times[process.id] = time.monotonic()
            self.monitor.collector.emit(
                {"type": "injection", "time": time.time(), "pid": process.pid, "pause": pause_seconds}
            )

    def _report_unhooked(self, process: Process, reason: str, should_report: bool) -> None:
        """Report each distinct `reason` once, since the workers of `process` fail for the same reason."""
        if (reason_key := reason.partition(";")[0]) not in self._reported_reasons and should_report:
            self._reported_reasons.add(reason_key)
            text = f"process {process.pid} is seen from outside only: {reason}"
            self.monitor.collector.emit({"type": "notice", "time": time.time(), "process": process.id, "text": text})
            self._print_message(text)

    def _finalize_run(self) -> None:
        state = self.monitor.collector.snapshot()
        exit_statuses = [
            state.get_exit_status(process)
            for process in state.processes.values()
            if state.is_root(process) and process.end
        ]
        status = next((status for status in reversed(exit_statuses) if status is not None), None)
        is_detached = exits.is_running(self._job.pid)
        self.monitor.finalize_run(status, is_detached)
        for process in self.monitor.collector.get_running_processes():
            # An idle process would not detect that the monitor has detached, so a second injection prompts it.
            if process.is_hooked and not process.get_latest_event(ProcessExitEvent):
                with contextlib.suppress(injection.InjectionError):
                    injection.inject_hooks(process.pid, self._script_path)

    def _is_job_process(self, process: psutil.Process) -> bool:
        """An ancestor of the job counts, since reaping the job adds the job's writes to the ancestor's count."""
        return process in self._ancestors or any(
            process_tree.is_in_tree(process, pid) for pid in (self._job.pid, os.getpid())
        )
