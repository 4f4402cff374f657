"""A process that copies the job's output to its original destination, and to a log.

Run as a script, without site-packages: output_relay.py MODE PREDECESSOR SCRIPT CONTROL MONITOR_PID SOURCE:TARGET...
It exits once the monitor has exited and the job's streams are closed. A standby process holds the same descriptors, and
takes over if the relay is killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import sys
import termios
import time

DRAIN, RELEASE = b"d", b"r"
# PASSTHROUGH: the job reads the terminal directly. LOG_ONLY: the dashboard owns the terminal. INTERACTIVE: the
# dashboard has closed, and the relay forwards the job's input.
PASSTHROUGH, LOG_ONLY, INTERACTIVE = "passthrough", "log_only", "interactive"
INPUT_FLAGS, OUTPUT_FLAGS, LOCAL_FLAGS, CONTROL_CHARACTERS = 0, 1, 3, 6

LOG_VARIABLE = "GPUMON_OUTPUT_LOG"
MAX_LOG_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 16
_POLL_SECONDS = 0.2
_DRAIN_TIMEOUT_SECONDS = 1.0
# From asm-generic/termbits.h and ioctls.h. With EXTPROC, a pseudo-terminal leaves echo, line editing and signal
# characters to the program at its master.
_EXTPROC, _TIOCGPTPEER = 0o200000, 0x5441


class Relay:
    def __init__(
        self, log_path: str, script: int, control: int, monitor_pid: int, mode: str, routes: dict[int, int]
    ) -> None:
        """`routes` maps each source to its target. `control` is -1 once the monitor has exited."""
        self._log_path, self._script, self._control, self._monitor_pid = log_path, script, control, monitor_pid
        self._mode, self._routes = mode, routes
        self._terminals = {target for target in routes.values() if os.isatty(target)}
        self._standby_pid = self._standby_pipe = -1
        self._mirrored_attributes: object = None

    def run(self) -> None:
        next_standby_time = 0.0
        while self._control >= 0 or self._routes:
            if self._standby_pid < 0 and self._routes and time.monotonic() >= next_standby_time:
                self._start_standby()
                next_standby_time = time.monotonic() + _POLL_SECONDS
            input_descriptor = 0 if self._is_ready_for_input() else -1
            ready = self._copy_ready_sources(_POLL_SECONDS, [self._control, self._standby_pipe, input_descriptor])
            if input_descriptor in ready:
                self._forward_input()
            if self._standby_pipe in ready:  # A pipe without a reader polls as ready.
                self._stop_standby()
            if self._control in ready:
                self._handle_request(_read_chunk(self._control))
            for source, target in self._routes.items():
                copy_window_size(target, source)

    def _copy_ready_sources(self, timeout: float, extra_descriptors: list[int]) -> list[int]:
        ready = select.select(
            [*self._routes, *(descriptor for descriptor in extra_descriptors if descriptor >= 0)], [], [], timeout
        )[0]
        for source in [source for source in ready if source in self._routes]:
            data, target = _read_chunk(source), self._routes[source]
            append_to_log(self._log_path, data)
            self._mirror_attributes()  # Echo must be off before a password prompt appears.
            # If a pipe's reader has exited, closing the source gives the job the EPIPE that it would get without
            # gpumon. If a terminal has hung up, the remaining output is still logged.
            if not data or not (self._mode == LOG_ONLY or _write_all(target, data) or target in self._terminals):
                self._close_route(source)
        return ready

    def _close_route(self, source: int) -> None:
        self._stop_standby()
        os.close(source)
        if (target := self._routes.pop(source)) not in self._terminals:  # The pipe's reader needs end-of-file.
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), target)

    def _handle_request(self, request: bytes) -> None:
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while self._copy_ready_sources(0, []) and time.monotonic() < deadline:
            pass
        if self._mode == LOG_ONLY and request != DRAIN:
            self._stop_standby()
            self._mode = INTERACTIVE
            self._mirror_attributes()
            for path in (f"{self._log_path}.1", self._log_path):
                with contextlib.suppress(OSError), open(path, "rb") as log:
                    _write_all(1, log.read())
        if not request or not _write_all(self._control, request):
            self._control = -1

    def _get_input_terminal(self) -> int | None:
        """Return the master of the job's terminal, if the job would be in the foreground without gpumon."""
        if self._mode != INTERACTIVE or self._control < 0 or not _is_in_foreground(self._monitor_pid):
            self._mirrored_attributes = None
            return None
        return next((source for source, target in self._routes.items() if target == 1), None)

    def _mirror_attributes(self) -> None:
        """Copy the job's terminal modes to the real terminal, which performs echo, line editing and signals."""
        if (master := self._get_input_terminal()) is None:
            return
        with contextlib.suppress(termios.error):
            if (job_attributes := termios.tcgetattr(master)) != self._mirrored_attributes:
                attributes = termios.tcgetattr(0)
                for index in (INPUT_FLAGS, LOCAL_FLAGS, CONTROL_CHARACTERS):
                    attributes[index] = job_attributes[index]
                attributes[LOCAL_FLAGS] &= ~_EXTPROC
                termios.tcsetattr(0, termios.TCSANOW, attributes)
                self._mirrored_attributes = job_attributes

    def _is_ready_for_input(self) -> bool:
        """Input stays in the real terminal until the job has read the previous line."""
        self._mirror_attributes()
        if (master := self._get_input_terminal()) is None or not os.isatty(0):
            return False
        try:
            slave = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDONLY | os.O_NOCTTY)
        except OSError:
            return False
        has_unread_input = select.select([slave], [], [], 0)[0]
        os.close(slave)
        return not has_unread_input

    def _forward_input(self) -> None:
        if (master := self._get_input_terminal()) is None:
            return
        data = _read_chunk(0)
        if not os.isatty(0):  # A terminal hangup must not be forwarded as end-of-file.
            return
        attributes = termios.tcgetattr(master)
        if not attributes[LOCAL_FLAGS] & _EXTPROC:
            attributes[LOCAL_FLAGS] |= _EXTPROC
            termios.tcsetattr(master, termios.TCSANOW, attributes)
        if data or attributes[LOCAL_FLAGS] & termios.ICANON:
            _write_all(master, data or attributes[CONTROL_CHARACTERS][termios.VEOF])

    def _start_standby(self) -> None:
        """The standby's argv contains neither gpumon nor Python, so a kill by name does not match both processes."""
        reader, writer = os.pipe()
        os.set_inheritable(reader, True)
        arguments = format_arguments(self._mode, reader, self._script, self._control, self._monitor_pid, self._routes)
        command = ["/proc/self/exe", "-I", "-S", f"/proc/self/fd/{self._script}", *arguments]
        try:
            self._standby_pid, self._standby_pipe = os.posix_spawn(command[0], command, os.environ), writer
        except OSError:
            os.close(writer)
        os.close(reader)

    def _stop_standby(self) -> None:
        """Called when the standby's copy of the state is stale, or when the standby has been killed."""
        if self._standby_pid >= 0:
            os.kill(self._standby_pid, signal.SIGKILL)
            os.waitpid(self._standby_pid, 0)
            os.close(self._standby_pipe)
            self._standby_pid = self._standby_pipe = -1


def format_arguments(
    mode: str, predecessor: int, script: int, control: int, monitor_pid: int, routes: dict[int, int]
) -> list[str]:
    """Return the script's arguments.

    The script first waits for end-of-file on `predecessor`, unless that is -1. `script` is a descriptor of this file.
    """
    numbers = map(str, (predecessor, script, control, monitor_pid))
    return [mode, *numbers, *(f"{source}:{target}" for source, target in routes.items())]


def run_relay(mode: str, *arguments: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # A scheduler signals every process.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # `waitpid` fails while it is ignored.
    predecessor, script, control, monitor_pid = map(int, arguments[:4])
    if predecessor >= 0:
        os.read(predecessor, 1)
        os.close(predecessor)
    routes = {int(source): int(target) for source, target in (route.split(":") for route in arguments[4:])}
    Relay(os.environ[LOG_VARIABLE], script, control, monitor_pid, mode, routes).run()


def append_to_log(path: str, data: bytes) -> None:
    """Several processes may append to `path`, and any of them may rotate it."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    with contextlib.suppress(OSError), open(os.open(path, flags, 0o600), "ab") as log:
        log.write(data)
        if log.tell() > MAX_LOG_BYTES:
            os.replace(path, f"{path}.1")
            os.close(os.open(path, flags, 0o600))


def copy_window_size(terminal: int, pseudo_terminal: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(pseudo_terminal, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def _is_in_foreground(pid: int) -> bool:
    """The relay is in another session, so the kernel applies no job control to its use of the terminal."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            _, _, process_group, _, _, foreground_group, *_ = stat.read().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return False
    return process_group == foreground_group


def _read_chunk(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _CHUNK_BYTES)
    except OSError:  # A closed pseudo-terminal raises EIO.
        return b""


def _write_all(descriptor: int, data: bytes) -> bool:
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return False
    return True


if __name__ == "__main__":
    run_relay(*sys.argv[1:])
