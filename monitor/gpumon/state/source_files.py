"""Reads source files as a process of this machine loaded them. It must not be given a process from a bundle."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path

from gpumon.state.process import Process
from gpumon_hooks.formats import sources


def read_source(process: Process, file: str) -> str | None:
    """Returns the text of `file`, sources.CHANGED, or None if it cannot be read."""
    start = process.start
    path, interpreter_start = os.path.join(start["folder"], file), start.get("interpreter_start") or start["time"]
    return sources.read_loaded_source(path, process.id, start.get("source_directory"), interpreter_start)


def read_stored_sources(directory: str, max_bytes: int) -> Iterator[str]:
    """Yields the smallest files of a source store, up to `max_bytes` in total."""
    with contextlib.suppress(OSError):
        sizes = [(path.stat().st_size, path) for path in Path(directory).iterdir() if not path.is_symlink()]
        for size, path in sorted(sizes):
            if (max_bytes := max_bytes - size) < 0:
                return
            with contextlib.suppress(SyntaxError, ValueError):
                yield decode_source(path.read_bytes())


def get_line(text: str | None, line_number: int | None) -> str:
    """Returns an empty string if `text` has no such line."""
    return "".join(text.split("\n")[line_number - 1 : line_number]) if text and line_number else ""
