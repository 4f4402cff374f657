"""Gives the job streams of the same type as the monitor's, which the relay copies to those and to the log."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import subprocess
import sys
import termios
from collections.abc import Iterable
from pathlib import Path

from gpumon.session import output_relay

_REPLY_TIMEOUT_SECONDS = 5.0


class JobOutput:
    def __init__(self, log_path: Path, has_dashboard: bool) -> None:
        """With `has_dashboard`, the dashboard owns the terminal, and output goes only to `log_path`."""
        self.job_streams: list[int | None] = [None, None, None]
        self._pipe_names: set[str] = set()
        routes: dict[int, int] = {}
        # A single stream for stdout and stderr preserves the order of their lines.
        is_shared_stream = os.path.samestat(os.fstat(1), os.fstat(2)) and os.get_inheritable(1) == os.get_inheritable(2)
        for targets in [(1, 2)] if is_shared_stream else [(1,), (2,)]:
            if (stream_ends := _open_stream(targets[0])) is not None:
                source, job_end = stream_ends
                routes[source] = targets[0]
                if stat.S_ISFIFO(os.fstat(source).st_mode):
                    self._pipe_names.add(os.readlink(f"/proc/self/fd/{source}"))
                for target in targets:
                    self.job_streams[target] = job_end
        if has_dashboard:
            self.job_streams[0] = self.job_streams[1]
        # An empty log means that the job wrote nothing. A missing log means that output is not captured.
        output_relay.append_to_log(str(log_path), b"")
        self._control = _start_relay(log_path, has_dashboard, routes)

    def close_job_streams(self) -> None:
        for descriptor in set(self.job_streams):
            if descriptor is not None:
                os.close(descriptor)

    def has_pipe_writer(self, pids: Iterable[int]) -> bool:
        """Whether the standard output or error of one of `pids` is still a pipe to the relay."""
        for path in (f"/proc/{pid}/fd/{descriptor}" for pid in pids for descriptor in (1, 2)):
            with contextlib.suppress(OSError):
                if os.readlink(path) in self._pipe_names:
                    return True
        return False

    def drain(self) -> None:
        """Return once what the job has written so far has been copied."""
        self._send_request(output_relay.DRAIN)

    def release_terminal(self) -> None:
        """After the dashboard closes, print the logged output and connect the job to the terminal."""
        self._send_request(output_relay.RELEASE)

    def _send_request(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            self._control.send(request)
            self._control.recv(1)


def _start_relay(log_path: Path, has_dashboard: bool, routes: dict[int, int]) -> socket.socket:
    """Start the relay, which takes ownership of the sources in `routes`, and return its control socket."""
    control, relay_control = socket.socketpair()
    control.settimeout(_REPLY_TIMEOUT_SECONDS)
    stdout, stderr = (None if target in routes.values() else subprocess.DEVNULL for target in (1, 2))
    with relay_control, open(output_relay.__file__, "rb") as script:
        mode = output_relay.LOG_ONLY if has_dashboard else output_relay.PASSTHROUGH
        arguments = output_relay.format_arguments(
            mode, -1, script.fileno(), relay_control.fileno(), os.getpid(), routes
        )
        # The relay has its own session, so that the job's output continues if the monitor is interrupted or killed.
        subprocess.Popen(
            [sys.executable, "-I", "-S", output_relay.__file__, *arguments],
            env=os.environ | {output_relay.LOG_VARIABLE: str(log_path)},
            stdin=None if has_dashboard else subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[script.fileno(), relay_control.fileno(), *routes],
            start_new_session=True,
        )
    for source in routes:
        os.close(source)
    return control


def _open_stream(target: int) -> tuple[int, int] | None:
    """Return the relay's and the job's ends of a new stream for `target`, or None if the job uses `target` directly.

    The job uses a regular file directly, since it may seek in it or sync it. A stream that is not inheritable was
    closed when gpumon started, and stays closed for the job.
    """
    if not os.get_inheritable(target) or stat.S_ISREG(os.fstat(target).st_mode):
        return None
    if not os.isatty(target):
        return os.pipe()
    source, job_end = os.openpty()
    attributes = termios.tcgetattr(target)
    attributes[output_relay.OUTPUT_FLAGS] &= ~termios.OPOST  # The real terminal does the output processing.
    termios.tcsetattr(job_end, termios.TCSANOW, attributes)
    output_relay.copy_window_size(target, source)
    return source, job_end
