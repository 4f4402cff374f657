"""Detects runs as they start."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

from gpumon.storage.run_directory import RunDirectory, list_runs

# Network file systems send no events.
_POLL_SECONDS = 2.0


def list_live_runs(root: Path) -> list[RunDirectory]:
    return [run for run in list_runs(root) if run.is_live()]


class _ChangeHandler(FileSystemEventHandler):
    def __init__(self) -> None:
        self.changed = threading.Event()

    def on_created(self, event: FileSystemEvent) -> None:
        self.changed.set()

    def on_moved(self, event: FileSystemEvent) -> None:
        self.changed.set()


def wait_for_runs(root: Path) -> list[RunDirectory]:
    """Returns the live runs, or else the next run that starts, even if it has ended before it is detected."""
    ended_paths = {run.path for run in list_runs(root) if not run.is_live()}
    while True:
        with _watch_directory(root) as changed:
            if runs := [run for run in list_runs(root) if run.path not in ended_paths]:
                return runs
            changed.wait(_POLL_SECONDS)


@contextlib.contextmanager
def _watch_directory(root: Path) -> Iterator[threading.Event]:
    existing_directory = next(directory for directory in (root, *root.absolute().parents) if directory.is_dir())
    handler, observer = _ChangeHandler(), Observer()
    observer.schedule(handler, str(existing_directory), recursive=existing_directory == root)
    with contextlib.suppress(OSError):  # If the inotify watches are exhausted, polling still works.
        observer.start()
    try:
        yield handler.changed
    finally:
        observer.stop()
