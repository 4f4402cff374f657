"""A file that is allocated when a run starts, and stores the run's state when the disk is too full for the journal.

It is renamed on first use, so its name alone shows that the journal lacks events.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from gpumon.util.files import to_json

if TYPE_CHECKING:
    from gpumon.state.events import Event

_RESERVE_BYTES = 128 << 10
_HISTORY_EVENTS = ("steps", "layers", "distribution", "machine", "thread_start", "thread_end")
_ESSENTIAL_EVENTS = ("job_start", "job_end", "verdict")


class OverflowFile:
    def __init__(self, journal_path: Path) -> None:
        self._reserve_path, self._overflow_path = (
            journal_path.with_suffix(".reserve"),
            journal_path.with_suffix(".overflow"),
        )

    def allocate(self) -> None:
        self._reserve_path.touch(0o600)
        with contextlib.suppress(OSError), self._reserve_path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)

    def is_used(self) -> bool:
        return self._overflow_path.exists()

    def write_events(self, events: list[Event]) -> None:
        """Overwrites the file with the largest selection of `events` that fits."""
        with contextlib.suppress(FileNotFoundError):
            self._reserve_path.rename(self._overflow_path)
        selections = (
            events,
            [event for event in events if event["type"] not in _HISTORY_EVENTS],
            [event for event in events if event["type"] in _ESSENTIAL_EVENTS],
        )
        with self._overflow_path.open("r+b") as file:
            compressed = (zlib.compress(b"".join(map(to_json, selection)), 1) for selection in selections)
            file.write(next((data for data in compressed if len(data) <= _RESERVE_BYTES), b"\0"))

    def read_events(self) -> list[object] | None:
        """Returns the events without validation, or None if the file is unused or damaged."""
        try:
            return [orjson.loads(line) for line in zlib.decompress(self._overflow_path.read_bytes()).splitlines()]
        except (OSError, zlib.error, orjson.JSONDecodeError):
            return None

    def release(self) -> None:
        """Marks the file as unused. Call it when the journal is complete again."""
        with contextlib.suppress(FileNotFoundError):
            self._overflow_path.rename(self._reserve_path)

    def remove_reserve(self) -> None:
        self._reserve_path.unlink(missing_ok=True)
