"""Starts the job under its sentinel, and reads the sentinel's reports."""

from __future__ import annotations

import contextlib
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.launch import sentinel
from gpumon.launch.signals import SignalForwarder
from gpumon.probes import exits

_POLL_SECONDS = 0.05


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise BadInput("no command to run; try: gpumon run -- python train.py")
    if shutil.which(command[0]) is None:
        is_script = command[0].endswith(".py") and Path(command[0]).is_file()
        hint = f"; try: gpumon run -- python {command[0]}" if is_script else ""
        raise BadInput(f"cannot run {command[0]}: no such command, or it is not executable{hint}")


class Job:
    """Without `has_own_session`, the job shares the monitor's process group, so job control works as without gpumon.

    With `has_own_session`, `streams[0]` becomes its controlling terminal.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: dict[str, str],
        streams: Sequence[int | None],
        has_own_session: bool,
        forwarder: SignalForwarder,
    ) -> None:
        self._forwarder = forwarder
        self._control, sentinel_control = socket.socketpair()
        # The sentinel inherits the mask, and gives the job the original one.
        original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with sentinel_control:
            self._sentinel = _start_sentinel(command, streams, sentinel_control.fileno())
        forwarder.install(self._sentinel.pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
        self._reports = (line.split() for line in self._control.makefile())
        with contextlib.suppress(OSError):
            self._control.sendall(
                marshal.dumps((list(command), environment, [*map(int, original_mask)], has_own_session))
            )
        for report_type, value in self._reports:
            if report_type == sentinel.START_FAILED:
                raise BadInput(f"cannot run {command[0]}: {os.strerror(int(value))}")
            if report_type == sentinel.STARTED:
                self.pid = int(value)
                break
        else:
            raise BadInput(f"cannot run {command[0]}: its parent process exited with status {self._sentinel.wait()}")
        self._pidfd = exits.open_pidfd(self.pid)
        forwarder.start(self.pid, has_own_session)

    def wait(self) -> int:
        """Return the exit status, which is negative for a signal."""
        status = self._read_exit_status()
        if status is None:  # The sentinel was killed.
            while exits.is_running(self.pid):
                time.sleep(_POLL_SECONDS)
            status = exits.read_exit_status(self.pid, self._pidfd)
        self._forwarder.stop_forwarding()
        self._sentinel.wait()
        return -signal.SIGKILL if status is None else status

    def _read_exit_status(self) -> int | None:
        with contextlib.suppress(OSError):
            for report_type, value in self._reports:
                if report_type == sentinel.EXITED:
                    return int(value)
                if report_type == sentinel.STOPPED:
                    self._forwarder.mirror_stop(self.pid, int(value))
                    self._control.send(b"\0")
                else:
                    self._forwarder.record_receipt(report_type, int(value))
        return None


def _start_sentinel(command: Sequence[str], streams: Sequence[int | None], control: int) -> subprocess.Popen[bytes]:
    """The sentinel's argv has `command` and no gpumon path, so `pkill -f` matches it whenever it matches the job."""
    stdin, stdout, stderr = streams
    with open(sentinel.__file__, "rb") as script:
        for descriptor in (script.fileno(), control):
            os.set_inheritable(descriptor, True)
        return subprocess.Popen(
            ["/proc/self/exe", "-I", "-S", f"/proc/self/fd/{script.fileno()}", str(control), *command],
            executable=sys.executable,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,
            cwd=os.curdir,  # Rules out posix_spawn, which leaves glibc's two internal signals ignored.
        )
