"""Monitors a live run's files: sheds evidence as the disk fills, and pins the files against deletion."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from pathlib import Path

from gpumon.storage import pinned_files
from gpumon.storage.run_directory import RunDirectory
from gpumon_hooks.formats import disk_budget

_POLL_SECONDS = 0.25
# A tape, an output log or a bundle up to this size is never shed, because that would free too little space.
_MIN_SHED_BYTES = 1 << 20
_KEPT_OUTPUT_BYTES = 256 << 10


class DiskGuard:
    def __init__(self, run: RunDirectory, mmap_log_directory: Path) -> None:
        self._run, self._mmap_log_directory = run, mmap_log_directory
        self._mmap_log_root = (
            run.path if mmap_log_directory == run.mmap_log_directory.absolute() else mmap_log_directory
        )
        self._missing_paths: set[Path] = set()
        self._start_thread()
        os.register_at_fork(after_in_child=self._start_thread)  # The monitor forks to follow a background job.

    def _start_thread(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll_files, name="disk guard", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        for path in pinned_files.list_pinned(self._mmap_log_directory) | pinned_files.list_pinned(self._run.path):
            pinned_files.unpin_file(path)

    def _poll_files(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self._stopped.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):  # A directory is gone or read-only.
                self._update_pins()
                if "job_ended" not in self._run.written_metadata:
                    self._shed_evidence()

    def _update_pins(self) -> None:
        # Snapshots are left out, so that removing one frees its blocks at once.
        present_paths = {
            path for path in self._mmap_log_directory.iterdir() if not path.suffix.startswith((".snapshot", ".spill"))
        }
        for path in (*present_paths, self._run.output_path, self._run.fingerprints_path):
            pinned_files.pin_file(path)
        # A file that is missing at two polls from a directory that still exists was removed by gpumon itself.
        missing_paths = pinned_files.list_pinned(self._mmap_log_directory) - present_paths
        for path in missing_paths & self._missing_paths:
            pinned_files.unpin_file(path)
        self._missing_paths = missing_paths

    def _shed_evidence(self) -> None:
        """Sheds evidence until there is enough free space, starting with the least useful per byte."""
        checkpoint_bytes = disk_budget.read_checkpoint_bytes(str(self._mmap_log_directory))
        for directory, shed in (
            (self._run.path, self._truncate_output),
            (self._mmap_log_root, lambda: disk_budget.shed_snapshots(str(self._mmap_log_directory))),
            (self._run.path, self._remove_bundle),
            (self._mmap_log_root, self._request_tape_shedding),
        ):
            if not disk_budget.has_room(str(directory), 0, checkpoint_bytes):
                shed()
            elif self._mmap_log_root == self._run.path:
                return

    def _truncate_output(self) -> None:
        """The relay appends to the log, so the kept tail goes into the rotated file."""
        log, rotated_log = self._run.output_path, self._run.output_path.with_suffix(".log.1")
        if sum(path.stat().st_size for path in (log, rotated_log) if path.exists()) > _MIN_SHED_BYTES:
            tail = self._run.read_output_tail(_KEPT_OUTPUT_BYTES)
            os.truncate(log, 0)
            disk_budget.mark_shed(str(self._mmap_log_directory), disk_budget.OUTPUT)
            rotated_log.touch(0o600)
            rotated_log.write_bytes(tail)

    def _remove_bundle(self) -> None:
        """The bundle is written again when the job ends."""
        if self._run.bundle_path.exists() and self._run.bundle_path.stat().st_size > _MIN_SHED_BYTES:
            self._run.bundle_path.unlink()
            disk_budget.mark_shed(str(self._mmap_log_directory), disk_budget.BUNDLE)

    def _request_tape_shedding(self) -> None:
        """Sets a flag in the .space file, because only the process that has mapped a tape can free it."""
        for space_path in self._mmap_log_directory.glob("*.space"):
            if (
                sum(path.stat().st_size for path in self._mmap_log_directory.glob(f"{space_path.stem}.*.segment*"))
                > _MIN_SHED_BYTES
            ):
                with space_path.open("r+b") as file:
                    os.pwrite(file.fileno(), b"\1", 8 * disk_budget.SHED_REQUEST)
