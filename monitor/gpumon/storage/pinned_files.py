"""Holds a live run's files open, so that they stay readable if the job deletes DIR, as `git clean -fdx` does."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_descriptors: dict[Path, int] = {}


def pin_file(path: Path) -> None:
    """Opens `path`, or reopens it if the file has been replaced since it was pinned."""
    with contextlib.suppress(OSError):
        if path not in _descriptors:
            _descriptors[path] = os.open(path, os.O_RDONLY)
        elif not os.path.samestat(path.stat(), os.fstat(_descriptors[path])):
            with path.open("rb") as file:
                os.dup2(file.fileno(), _descriptors[path], inheritable=False)


def unpin_file(path: Path) -> None:
    if (descriptor := _descriptors.pop(path, None)) is not None:
        os.close(descriptor)


def list_pinned(directory: Path) -> set[Path]:
    return {path for path in list(_descriptors) if path.parent == directory}


def get_readable_path(path: Path) -> Path:
    """Returns `path`, or its /proc/self/fd link if it is pinned and has been deleted."""
    descriptor = _descriptors.get(path)
    return path if descriptor is None or path.exists() else Path(f"/proc/self/fd/{descriptor}")
