"""What a replay may do, and the log of the operations that were withheld."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gpumon_hooks.formats import frames
from gpumon_replay.sandbox import kernel

type PathName = str | bytes | os.PathLike[str] | os.PathLike[bytes]
type PathOrDescriptor = PathName | int
type Command = PathName | Sequence[PathName]
type SocketAddress = tuple[object, ...] | str | bytes

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_ENTRIES, _MAX_ENTRY_LENGTH = 20, 300


class Policy:
    def __init__(self, writable_directories: Sequence[str], log_path: str, is_kernel_enforced: bool) -> None:
        self._prefixes = tuple(f"{directory}/" for directory in (*writable_directories, f"/proc/{os.getpid()}"))
        self._devices = [*kernel.DEVICES, *(os.ttyname(stream) for stream in range(3) if os.isatty(stream))]
        self._is_kernel_enforced = is_kernel_enforced
        self._log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._entries: set[str] = set()

    def record_withheld(self, operation: str) -> None:
        """Writes at once, since the step may crash the process. Standard error is the user's terminal under --pdb."""
        entry = repr(operation[:_MAX_ENTRY_LENGTH])[1:-1] if len(self._entries) < _MAX_ENTRIES else "more operations"
        if entry not in self._entries:
            self._entries.add(entry)
            with contextlib.suppress(OSError):
                os.write(self._log, f"{entry}\n".encode())
                os.write(2, f"gpumon: withheld: {entry}\n".encode())

    def allows_write(self, resolved_path: str) -> bool:
        is_device = any(fnmatch.fnmatchcase(resolved_path, pattern) for pattern in self._devices)
        return is_device or f"{resolved_path}/".startswith(self._prefixes)

    def allows_address(self, address: object) -> bool:
        """Only a Unix socket in a writable directory."""
        return (
            isinstance(address, str | bytes)
            and "\0" not in os.fsdecode(address)
            and self.allows_write(resolve_path(address))
        )

    def allows_command(self) -> bool:
        """Whether the caller may start a process. Libraries need compilers, which inherit `kernel`'s rules."""
        files = [
            frame[0] for frame in frames.extract_stack(sys._getframe()) if frames.get_owner(frame[0]) != frames.PYTHON
        ]
        if not files or (owner := frames.get_owner(files[-1])) == frames.USER:
            return False
        return self._is_kernel_enforced or owner == frames.TORCH or "/triton/" in files[-1]

    def allows_signal(self, pid: int, number: int) -> bool:
        """Only to this process and its children. Signal 0 is a query."""
        children = (
            int(child) for path in Path("/proc/self/task").glob("*/children") for child in path.read_text().split()
        )
        return number == 0 or pid == os.getpid() or pid in children


def resolve_path(path: PathOrDescriptor, dir_fd: int | None = None, follow_symlinks: bool = True) -> str:
    """The absolute path, without symbolic links, that a system call would act on. `path` may be a descriptor."""
    name = f"/proc/self/fd/{path}" if isinstance(path, int) else os.fsdecode(path)
    if dir_fd is not None and dir_fd >= 0:
        name = os.path.join(f"/proc/self/fd/{dir_fd}", name)
    directory, basename = os.path.split(name)
    if follow_symlinks or basename in ("", ".", ".."):
        return os.path.realpath(name)
    return os.path.join(os.path.realpath(directory), basename)


def format_address(address: SocketAddress) -> str:
    return ":".join(map(str, address[:2])) if isinstance(address, tuple) else os.fsdecode(address)


def get_program_name(command: Command) -> str:
    """Without the arguments or leading variable assignments, which may hold secrets."""
    first = command if isinstance(command, str | bytes | os.PathLike) else next(iter(command), "")
    program = next(iter(os.fsdecode(first).split()), "")
    return "a shell command" if "=" in program else os.path.basename(program)
