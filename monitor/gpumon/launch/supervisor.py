"""Supervises a job that gpumon launches, from its start to its final verdict."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

import psutil

from gpumon.errors import BadInput
from gpumon.forensics.examiner import Report
from gpumon.launch import background
from gpumon.launch.job import Job, check_command
from gpumon.launch.output import JobOutput
from gpumon.launch.signals import SignalForwarder
from gpumon.probes import process_tree
from gpumon.session.monitor import Monitor, MonitorOptions
from gpumon_hooks import settings

# A process that exits within this time after the command does not need a monitor in the background.
_BACKGROUND_GRACE_SECONDS = 0.3
_POLL_SECONDS = 0.05


class Supervisor:
    def __init__(
        self, command: Sequence[str], options: MonitorOptions, has_dashboard: bool, on_report: Callable[[Report], None]
    ) -> None:
        """With `has_dashboard`, the dashboard owns the terminal, and the job survives a hangup of that terminal."""
        check_command(command)
        self.monitor = Monitor(command, options, on_report)
        self.status = 0
        # Set once the verdict is final, or once only `background_jobs` are left.
        self.finished = threading.Event()
        self.background_jobs: list[psutil.Process] = []
        self._output = JobOutput(self.monitor.run.output_path, has_dashboard)
        self.monitor.output_files.follow_process(os.getpid(), self._is_job_process, is_attached=False)
        self._forwarder = SignalForwarder(self.monitor.workspace.socket_path.parent, self.monitor.record_signal)
        self._forwarder.mirrors_stops = not has_dashboard
        environment = {**os.environ, **self.monitor.build_hook_environment(), **settings.build_python_path()}
        try:
            self._job = Job(command, environment, self._output.job_streams, has_dashboard, self._forwarder)
        except BadInput:
            self.monitor.discard_run()
            raise
        self._output.close_job_streams()
        self.monitor.start(self._job.pid, is_attached=False)
        self._thread = threading.Thread(target=self._supervise_job, name="supervisor", daemon=True)
        self._thread.start()

    def interrupt_job(self) -> None:
        """Emulate Ctrl-C while the dashboard reads the keyboard. SIGINT also reaches a script that started gpumon."""
        os.killpg(0, signal.SIGINT)

    def release_terminal(self) -> None:
        """After the dashboard closes, reinstall the signal handlers that it replaced, except the one for SIGHUP."""
        hangup_handler = signal.getsignal(signal.SIGHUP)
        self._forwarder.install_handlers()
        signal.signal(signal.SIGHUP, hangup_handler)
        self._forwarder.mirrors_stops = True
        self._output.release_terminal()

    def fork_background_monitor(self) -> bool:
        """Return True in the child. If the fork fails, a later command recovers the run from its files."""
        self._thread.join()
        try:
            return self.monitor.fork_monitor(self.background_jobs[0].pid, len(self.background_jobs) == 1) == 0
        except OSError:
            return False

    def follow_background_jobs(self) -> None:
        """Return once all background jobs have ended and the verdict is final."""
        self._forwarder.restore_handlers()
        jobs, followed_pids = self.background_jobs, []
        while jobs:
            pids = [job.pid for job in jobs]
            followed_pids += pids
            is_running = True
            while is_running:
                members = (member.pid for pid in pids for member in process_tree.list_process_tree(pid))
                background.release_inherited_descriptors(self._output.has_pipe_writer(members))
                is_running = not self._wait_for_exit(pids, timeout=1.0)
            jobs = self._adopt_background_jobs(pids)
        self._finalize_run(followed_pids)

    def _supervise_job(self) -> None:
        try:
            self.status = self._job.wait()
            jobs = self._adopt_background_jobs([self._job.pid]) if self.status == 0 else []
            pids = [job.pid for job in jobs]
            deadline = time.monotonic() + _BACKGROUND_GRACE_SECONDS
            while jobs and self._wait_for_exit([job.pid for job in jobs], deadline - time.monotonic()):
                jobs = self._adopt_background_jobs(pids)
                pids += [job.pid for job in jobs]
            if jobs:
                self.background_jobs = jobs
            else:
                self._finalize_run(pids)
        finally:
            self.finished.set()

    def _adopt_background_jobs(self, exited_pids: list[int]) -> list[psutil.Process]:
        """Return no jobs if the run has already failed, since its verdict must not wait for leftover processes."""
        jobs = background.find_background_jobs(self.monitor, exited_pids)
        if not jobs or any(self.monitor.get_exit_statuses(exited_pids).values()) or self.monitor.has_failed():
            return []
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                self.monitor.collector.adopt_process(job)
        return jobs

    def _wait_for_exit(self, pids: list[int], timeout: float) -> bool:
        """Return whether all of `pids` have exited within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while any(process.pid in pids for process in self.monitor.collector.get_running_processes()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _finalize_run(self, background_pids: list[int]) -> None:
        """Finalize the run. The first background job that failed replaces the command as the root process."""
        status: int | None = self.status
        statuses = self.monitor.get_exit_statuses(background_pids)
        if failed_pids := [pid for pid in statuses if statuses[pid]] or [
            pid for pid in statuses if statuses[pid] is None
        ]:
            self.monitor.replace_root(failed_pids[0])
            status = statuses[failed_pids[0]]
        self.monitor.finalize_run(status, drain=self._output.drain)

    def _is_job_process(self, process: psutil.Process) -> bool:
        return process_tree.is_in_tree(process, os.getpid()) or self.monitor.is_inherited_by(process.pid)
