"""Free disk space and descriptors. They are read at the failure, since a process releases them when it exits."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_EMFILE = 24


def read_at_error(error: BaseException) -> dict[str, object]:
    filename = error.filename if isinstance(error, OSError) and isinstance(error.filename, str) else None
    return {"descriptors": _count_descriptors(), **read_free_space(os.path.dirname(filename or "") or ".")}


def read_free_space(directory: str) -> dict[str, Any]:
    disks = [read_disk_usage(path) for path in dict.fromkeys([directory, os.environ.get("TMPDIR", "/tmp")])]
    return {"shared_memory": read_disk_usage("/dev/shm"), "disks": [disk for disk in disks if disk]}


def read_disk_usage(path: str) -> dict[str, Any] | None:
    try:
        disk, absolute_path = os.statvfs(path), os.path.abspath(path)
    except (OSError, ValueError):
        return None
    return {"path": absolute_path, "free": disk.f_bavail * disk.f_frsize, "total": disk.f_blocks * disk.f_frsize}


def _count_descriptors() -> dict[str, int] | None:
    limit = os.sysconf("SC_OPEN_MAX")
    try:
        return {"open": len(os.listdir("/proc/self/fd")) - 1, "limit": limit}
    except OSError as error:
        return {"open": limit, "limit": limit} if error.errno == _EMFILE else None
