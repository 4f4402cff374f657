"""Reads the exit status of a process that is not a child of the monitor."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import struct
from pathlib import Path

# From linux/pidfd.h, 6.15 and up. struct pidfd_info starts with a mask and ends, at byte 60, with the exit code.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")
# Field indices in /proc/PID/stat, counted from the field after the command name.
_STATE_INDEX, _EXIT_CODE_INDEX = 0, 49
# The system call number is the same on x86-64, Arm and POWER.
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None)


def open_pidfd(pid: int) -> int | None:
    """Returns None on failure. Pythons built against old kernel headers, such as conda's, lack os.pidfd_open."""
    descriptor: int = _libc.syscall(_SYS_PIDFD_OPEN, pid, 0)
    return descriptor if descriptor >= 0 else None


def is_running(pid: int) -> bool:
    fields = _read_stat_fields(pid)
    return bool(fields) and fields[_STATE_INDEX] != b"Z"


def read_exit_status(pid: int, pidfd: int | None) -> int | None:
    """Negative for a signal. A zombie's status is in /proc; after reaping, only Linux 6.15+ reports it."""
    fields = _read_stat_fields(pid)
    if (
        len(fields) > _EXIT_CODE_INDEX
        and fields[_STATE_INDEX] == b"Z"
        and (wait_status := int(fields[_EXIT_CODE_INDEX]))
    ):
        return os.waitstatus_to_exitcode(wait_status)
    if pidfd is not None:
        with contextlib.suppress(OSError):
            mask, wait_status = _PIDFD_INFO.unpack(
                fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            )
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(wait_status)
    # Sandboxes report 0 for every zombie, so 0 is trusted only on a kernel that has pidfds.
    return 0 if pidfd is not None and fields and fields[_STATE_INDEX] == b"Z" else None


def _read_stat_fields(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
