"""Copies what the job writes to regular files into the run's log, without what other processes write there.

A file does not record who wrote each byte. So the bytes that it gains between two polls are copied only if no process
outside the job can have written to it in that interval.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from gpumon.session import output_relay

_MIN_POLL_SECONDS = 0.25
# A poll reads the descriptors of every process on the machine.
_CPU_FRACTION = 0.005
_CHUNK_BYTES = 1 << 16
# From sys/inotify.h. Events on a watched file have no name.
_IN_CLOSE_WRITE, _IN_CLOSE_NOWRITE, _IN_OPEN = 0x08, 0x10, 0x20
_INOTIFY_EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None)


class OutputFiles:
    def __init__(self, log_path: Path) -> None:
        self._log_path = str(log_path)
        self._files: list[_OutputFile] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def follow_process(self, pid: int, is_job_process: Callable[[psutil.Process], bool], is_attached: bool) -> None:
        """Follow the standard output and error of `pid`, where they are regular files."""
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                status = os.stat(link := f"/proc/{pid}/fd/{descriptor}")
                if stat.S_ISREG(status.st_mode) and not any(file.is_same_file(status) for file in self._files):
                    self._files.append(file := _OutputFile(link, is_job_process))
                    output_relay.append_to_log(self._log_path, b"")
                    if is_attached and file.is_exclusive_to(pid, descriptor):
                        file.offset = 0

    def start(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run_polling_loop, name="output files", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def poll(self) -> None:
        with self._lock:
            for file in self._files:
                with contextlib.suppress(OSError):
                    file.copy_new_output(self._log_path)

    def get_shared_paths(self) -> list[str]:
        """Return the paths of the files from which some output has been omitted."""
        self.poll()
        return [file.path for file in self._files if file.is_shared]

    def _run_polling_loop(self) -> None:
        interval = 0.0
        while self._files and not self._stopped.wait(interval):
            start = time.thread_time()
            self.poll()
            interval = max(_MIN_POLL_SECONDS, (time.thread_time() - start) / _CPU_FRACTION)


class _OutputFile:
    def __init__(self, link: str, is_job_process: Callable[[psutil.Process], bool]) -> None:
        self.path, self.is_shared = os.readlink(link), False
        self._descriptor = os.open(link, os.O_RDONLY)
        self._is_job_process, self._is_omitting = is_job_process, False
        self._inotify: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        _libc.inotify_add_watch(self._inotify, link.encode(), _IN_OPEN | _IN_CLOSE_WRITE | _IN_CLOSE_NOWRITE)
        self._unhandled_events: list[int] = []
        self._job_processes: set[psutil.Process] = set()
        self._descriptors = {"1", "2"}
        self._write_counts = self._read_write_counts(scans_all_descriptors=True)
        self.offset = os.fstat(self._descriptor).st_size

    def is_same_file(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, os.fstat(self._descriptor))

    def is_exclusive_to(self, pid: int, descriptor: int) -> bool:
        """Whether the existing content is the job's: the file was opened for it alone, and not for appending."""
        flags = re.search(r"flags:\s*(\d+)", Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text())
        if flags is None or int(flags[1], 8) & os.O_APPEND or self._write_counts:
            return False
        with contextlib.suppress(psutil.Error):
            return not self._find_descriptors(psutil.Process(pid).ppid(), self._descriptors)
        return False

    def copy_new_output(self, log_path: str) -> None:
        size = os.fstat(self._descriptor).st_size
        start = self.offset if self.offset <= size else 0  # The file may have been truncated.
        self.offset = size
        if self._may_have_other_writer():
            if size > start and not self._is_omitting:
                self.is_shared = self._is_omitting = True
                output_relay.append_to_log(
                    log_path, b"\n[gpumon: output omitted: another process was writing to the same file]\n"
                )
            return
        for offset in range(max(start, size - 2 * output_relay.MAX_LOG_BYTES), size, _CHUNK_BYTES):
            self._is_omitting = False
            output_relay.append_to_log(log_path, os.pread(self._descriptor, min(_CHUNK_BYTES, size - offset), offset))

    def _may_have_other_writer(self) -> bool:
        """Whether another holder of the file has written, appeared or disappeared since the previous call."""
        events = self._unhandled_events + self._read_events()
        previous, self._write_counts = self._write_counts, self._read_write_counts(_IN_OPEN in events)
        # These events may concern bytes on either side of the size that the caller has read.
        self._unhandled_events = self._read_events()
        has_transient_writer = _has_transient_writer(events + self._unhandled_events)
        return has_transient_writer or previous != self._write_counts or None in previous.values()

    def _read_events(self) -> list[int]:
        events: list[int] = []
        with contextlib.suppress(OSError):
            while True:
                events += [mask for _, mask, _, _ in _INOTIFY_EVENT.iter_unpack(os.read(self._inotify, _CHUNK_BYTES))]
        return events

    def _read_write_counts(self, scans_all_descriptors: bool) -> dict[int, int | None]:
        """Map the pid of each non-job process that can write to the file to its bytes written to any file."""
        counts: dict[int, int | None] = {}
        job_processes = set()
        self._current_path = os.readlink(f"/proc/self/fd/{self._descriptor}")
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                candidates = os.listdir(f"/proc/{pid}/fd") if scans_all_descriptors else self._descriptors
                if descriptors := self._find_descriptors(pid, candidates):
                    process = psutil.Process(pid)
                    if process in self._job_processes or self._is_job_process(process):
                        job_processes.add(process)  # It remains a job process if it is orphaned.
                    elif process.cmdline():  # The command line is empty while a process exits.
                        self._descriptors.update(descriptors)
                        counts[pid] = _read_write_count(process)
        self._job_processes = job_processes
        return counts

    def _find_descriptors(self, pid: int, candidates: Iterable[str]) -> list[str]:
        """Return the descriptors in `candidates` that `pid` has open for writing to the file."""
        descriptors = []
        for descriptor in candidates:
            with contextlib.suppress(OSError):
                link = f"/proc/{pid}/fd/{descriptor}"
                if os.readlink(link) == self._current_path and os.lstat(link).st_mode & stat.S_IWUSR:
                    descriptors.append(descriptor)
        return descriptors


def _has_transient_writer(events: list[int]) -> bool:
    """Whether the file was opened for writing and closed again. The job's exit closes it without opening it."""
    open_count = 0
    for event in events:
        if event == _IN_CLOSE_WRITE and open_count:
            return True
        open_count = open_count + 1 if event == _IN_OPEN else max(0, open_count - 1)
    return False


def _read_write_count(process: psutil.Process) -> int | None:
    """Return the bytes that `process` and its reaped children have written."""
    try:
        return process.io_counters().write_chars
    except (psutil.AccessDenied, AttributeError):  # Some kernels have no I/O accounting.
        return None
