"""Forwards the monitor's signals to the job, and mirrors the job's stops and its death by a signal."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import queue
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import psutil

from gpumon.launch import sentinel

_STOP_SIGNALS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# By default these do not terminate a process, so they are no evidence of how the job ended.
_NON_TERMINATING_SIGNALS = {*_STOP_SIGNALS, signal.SIGCONT, signal.SIGWINCH, signal.SIGURG}
# The kernel raises these for the monitor's own instructions, writes and children.
_MONITOR_SIGNALS = {
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS),
    *(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD),
}
FORWARDED_SIGNALS = signal.valid_signals() - _MONITOR_SIGNALS - {signal.SIGKILL, signal.SIGSTOP}

# A sender that signals several pids does so within this time before or after it signals the monitor.
_LOOKBACK_SECONDS, _FORWARD_DELAY_SECONDS = 0.5, 0.2
_JOB_SIGNAL = "job_signal"
_PR_SET_DUMPABLE = 4


class SignalForwarder:
    """Forwards a signal unless a receipt shows that the job has received it too.

    A receipt comes from the job's parent (every pid was signalled, or those that match the job's command), from the
    sentinel in the monitor's process group, or from the hooks in the job's root process (it was signalled by pid).
    """

    def __init__(self, socket_directory: Path, on_signal: Callable[[int], None]) -> None:
        """`on_signal` is called from a signal handler, for signals that may terminate the job."""
        self.mirrors_stops = True
        self._socket_directory, self._on_signal = socket_directory, on_signal
        self._ignored_signals = {number for number in FORWARDED_SIGNALS if signal.getsignal(number) is signal.SIG_IGN}
        self._pending: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
        self._receipt_times: dict[tuple[str, int], float] = {}
        self._forward_times: dict[int, float] = {}
        self._has_job_ended = False
        self._requested_stop: int | None = None
        self._resumed = threading.Event()

    def install(self, parent_pid: int) -> None:
        """Call this after starting the job's parent, which must inherit the original dispositions and limits."""
        receipts = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):
            receipts.bind(str(path := self._socket_directory / f"signals-{parent_pid}"))
            path.chmod(0o600)
        threading.Thread(target=self._read_receipts, args=(receipts,), name="signal receipts", daemon=True).start()
        # A SIGXCPU for the monitor's own CPU time would be forwarded to the job.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_CPU)
        resource.setrlimit(resource.RLIMIT_CPU, (hard_limit, hard_limit))
        self.install_handlers()

    def install_handlers(self) -> None:
        for number in FORWARDED_SIGNALS:
            signal.signal(number, self._handle_signal)

    def restore_handlers(self) -> None:
        for number in FORWARDED_SIGNALS:
            signal.signal(number, signal.SIG_IGN if number in self._ignored_signals else signal.SIG_DFL)

    def start(self, job_pid: int, has_own_session: bool) -> None:
        # Without gpumon, the job would lead this process group, and so could not leave it.
        self._forwards_group_signals = has_own_session or os.getpgrp() == os.getpid()
        threading.Thread(target=self._forward_pending_signals, args=(job_pid,), name="signals", daemon=True).start()

    def stop_forwarding(self) -> None:
        self._has_job_ended = True

    def record_receipt(self, source: str, number: int) -> None:
        self._receipt_times[source, number] = time.monotonic()

    def mirror_stop(self, job_pid: int, number: int) -> None:
        """Stop this process with the signal that stopped the job, and return once it has been continued."""
        with contextlib.suppress(psutil.Error, OSError):
            if not self.mirrors_stops or psutil.Process(job_pid).status() != psutil.STATUS_STOPPED:
                return
            if number == signal.SIGSTOP:
                signal.raise_signal(number)
            # The kernel discards a stop signal in an orphaned group, since no shell can continue it.
            elif _is_process_group_orphaned():
                os.killpg(os.getpgid(job_pid), signal.SIGCONT)
            else:  # Only the main thread can change a handler.
                self._resumed.clear()
                self._requested_stop = number
                signal.pthread_kill(threading.main_thread().ident or 0, number)
                self._resumed.wait()

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        if number == self._requested_stop or (self._has_job_ended and number in _STOP_SIGNALS):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, self._handle_signal)
            if number == self._requested_stop:
                self._requested_stop = None
                self._resumed.set()
            return
        if number not in _NON_TERMINATING_SIGNALS | self._ignored_signals:
            self._on_signal(number)
        self._pending.put((number, time.monotonic()))

    def _read_receipts(self, receipts: socket.socket) -> None:
        while True:
            number = int.from_bytes(receipts.recv(1))
            was_forwarded = time.monotonic() - self._forward_times.pop(number, -math.inf) < _LOOKBACK_SECONDS
            if not was_forwarded:
                self.record_receipt(_JOB_SIGNAL, number)

    def _forward_pending_signals(self, job_pid: int) -> None:
        while True:
            number, arrival_time = self._pending.get()
            time.sleep(max(0.0, arrival_time + _FORWARD_DELAY_SECONDS - time.monotonic()))
            if self._has_job_ended:
                return
            with contextlib.suppress(OSError):
                self._forward_signal(job_pid, number, since=arrival_time - _LOOKBACK_SECONDS)

    def _forward_signal(self, job_pid: int, number: int, since: float) -> None:
        def has_receipt(source: str) -> bool:
            return self._receipt_times.get((source, number), -math.inf) >= since

        if has_receipt(sentinel.PARENT_SIGNAL) or has_receipt(_JOB_SIGNAL):
            return
        if not has_receipt(sentinel.GROUP_SIGNAL):
            self._forward_times[number] = time.monotonic()
            os.kill(job_pid, number)
        elif self._forwards_group_signals and (job_group := os.getpgid(job_pid)) != os.getpgrp():
            self._forward_times[number] = time.monotonic()
            os.killpg(job_group, number)


def _is_process_group_orphaned() -> bool:
    ancestor_pids = [ancestor.pid for ancestor in psutil.Process().parents()]
    return not any(os.getsid(pid) == os.getsid(0) and os.getpgid(pid) != os.getpgrp() for pid in ancestor_pids)


def raise_fatal_signal(number: int) -> None:
    """Terminate this process with signal `number`. Returns in pid 1, which the kernel protects from its own signals."""
    # Disable the monitor's core dump, which could overwrite the job's.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))
    with contextlib.suppress(OSError):  # SIGKILL has no disposition to reset.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
