"""An audit hook that refuses, on any kernel, the side effects of Python code that have no substitute."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any

from gpumon_replay.sandbox.policy import (
    WRITE_FLAGS,
    PathOrDescriptor,
    Policy,
    format_address,
    get_program_name,
    resolve_path,
)
from gpumon_replay.sandbox.processes import NO_OP_COMMANDS

# For each event, the argument indices of the paths that it changes, each with that of its dir_fd.
_ENTRY_EVENTS: dict[str, dict[int, int | None]] = {
    "os.mkdir": {0: 2},
    "os.remove": {0: 1},
    "os.rmdir": {0: 1},
    "os.rename": {0: 2, 1: 3},
    "os.link": {0: 2, 1: 3},
    "os.symlink": {1: 2},
}
# These follow a symbolic link.
_CONTENT_EVENTS: dict[str, dict[int, int | None]] = {
    "open": {0: None},
    "os.truncate": {0: None},
    "os.chmod": {0: 2},
    "os.chown": {0: 3},
    "os.utime": {0: 3},
    "os.setxattr": {0: None},
    "os.removexattr": {0: None},
}
_PATH_EVENTS = _ENTRY_EVENTS | _CONTENT_EVENTS
# The argument index of the command.
_COMMAND_EVENTS = {"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}


class OperationWithheld(PermissionError):
    """Has its own name, so that it is not taken for an error that the job raised."""


def install_hook(policy: Policy) -> None:
    def check_event(event: str, arguments: tuple[Any, ...]) -> None:
        if operation := _describe_violation(policy, event, arguments):
            policy.record_withheld(operation)
            raise OperationWithheld(errno.EACCES, f"a replay may not {operation}")

    sys.addaudithook(check_event)


def _describe_violation(policy: Policy, event: str, arguments: tuple[Any, ...]) -> str | None:
    if event in _PATH_EVENTS:
        if event == "open" and not _is_opened_for_writing(*arguments):
            return None
        for index, dir_fd_index in _PATH_EVENTS[event].items():
            dir_fd = None if dir_fd_index is None else arguments[dir_fd_index]
            path = resolve_path(arguments[index], dir_fd, follow_symlinks=event in _CONTENT_EVENTS)
            if not policy.allows_write(path) and not (isinstance(arguments[index], int) and _is_memory(path)):
                return f"change {path}"
    elif event in _COMMAND_EVENTS:
        command = arguments[_COMMAND_EVENTS[event]]
        is_no_op = isinstance(command, list | tuple) and list(command) in NO_OP_COMMANDS
        if not is_no_op and not policy.allows_command():
            return f"run {get_program_name(command)}"
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg", "socket.bind"):
        address = arguments[1]
        is_ipv6_probe = event == "socket.bind" and address == ("::1", 0)  # urllib3 makes it on import.
        if address is not None and not is_ipv6_probe and not policy.allows_address(address):
            return f"{'listen on' if event == 'socket.bind' else 'send to'} {format_address(address)}"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"):
        return f"resolve {arguments[0]}"
    elif event in ("os.kill", "os.killpg") and not policy.allows_signal(*arguments):
        return f"send signal {arguments[1]:d} to pid {arguments[0]}"
    return None


def _is_opened_for_writing(path: PathOrDescriptor, _mode: str | None, flags: int) -> bool:
    return bool(flags & WRITE_FLAGS) and not isinstance(path, int) and not os.path.isdir(path)


def _is_memory(path: str) -> bool:
    """A memfd or POSIX shared memory, which is sized through its descriptor."""
    return path.startswith(("/memfd:", "/dev/shm/"))
