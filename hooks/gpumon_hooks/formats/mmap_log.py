"""The mmap logs: files that each process writes before a risky operation, so that the data outlives the process.

    PROCESS.crash        faulthandler's dump
    PROCESS.spill        events that the socket did not take
    PROCESS.progress     step, phase and the sample being fetched
    PROCESS.space        see disk_budget.py
    PROCESS.catalogue    a log of call sites, pickled objects and sources
    PROCESS.allocations  the CUDA allocator's snapshot, after running out of memory
    TAPE.segment0..3     a ring of logs, one for each recent step of a thread
    TAPE.snapshot0..1    logs of large weights

A log is a header and marshalled records (see tape.py), some followed by raw bytes. The length in the header is updated
only after a record is complete, so a reader never sees a partial record.
"""

from __future__ import annotations

import contextlib
import errno
import marshal
import mmap
import os
import struct
import sys
from collections.abc import Buffer, Callable, Iterable
from typing import Any

from gpumon_hooks.formats import disk_budget

SEGMENTS, SNAPSHOTS = 4, 2
PHASES = ("between calls", "loading data", "forward", "backward", "update")
BETWEEN, LOADING, FORWARD, BACKWARD, UPDATE = range(len(PHASES))

# The progress file is four 64-bit integers. HEARTBEAT counts phase changes, so it also advances during evaluation.
STEP, PHASE, SAMPLE, HEARTBEAT = range(4)
NO_SAMPLE = -1
PROGRESS = struct.Struct("=4q")

TICKET = struct.Struct("<q")

_LENGTH = struct.Struct("=Q")
_INITIAL_SIZE = 64 * 1024


def get_ticket_offset(offset: int, nbytes: int) -> int:
    """Returns the offset of the ticket: the completion marker after `nbytes` that a device copies to `offset`."""
    return offset + nbytes + -nbytes % TICKET.size


def map_file(path: str, size: int) -> mmap.mmap:
    """Maps anonymous memory if the file cannot be allocated, since the checks must go on without a disk."""
    try:
        return _map_blocks(path, size, os.O_CREAT)
    except OSError:
        _remove_file(path)
        return mmap.mmap(-1, size)


def _remove_file(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _map_blocks(path: str, size: int, flags: int) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR | flags, 0o600)
    try:
        # Without allocated blocks, a write to the mapping on a full disk would raise SIGBUS.
        os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


class _NullMapping:
    """Discards the writes of a closed log."""

    def write(self, data: Buffer) -> int:
        return memoryview(data).nbytes

    def seek(self, position: int) -> None:
        pass

    def tell(self) -> int:
        return 0


class Log:
    """A log that cannot grow, or would exceed the disk budget, closes itself and drops its later records."""

    # Called with the error by each failed log that has no `on_failure` of its own.
    default_on_failure: Callable[[OSError], None] = staticmethod(lambda _: None)

    def __init__(self, path: str, on_failure: Callable[[OSError], None] | None = None) -> None:
        self.path, self.is_closed = path, False
        self._on_failure = on_failure or Log.default_on_failure
        self._memory: mmap.mmap | _NullMapping = _NullMapping()
        self._header: memoryview | list[int] = [0]
        self._size = 0
        self._remap(_INITIAL_SIZE, _LENGTH.size)
        self.clear()

    @property
    def length(self) -> int:
        return self._header[0]

    def close(self) -> None:
        """Safe while another thread appends: the mapping lasts until its last reference is dropped."""
        self.is_closed, self._memory, self._size, self._header = True, _NullMapping(), sys.maxsize, [0]

    def remove(self) -> None:
        self.clear()  # The monitor may hold the file open.
        self.close()
        _remove_file(self.path)

    def clear(self) -> None:
        self._header[0] = _LENGTH.size
        self._memory.seek(_LENGTH.size)

    def append(self, record: tuple[Any, ...]) -> None:
        self.append_encoded(marshal.dumps(record, 2))

    def append_encoded(self, data: bytes) -> None:
        try:
            self._memory.write(data)
        except ValueError:  # The mapping is full.
            self._grow(self._memory.tell() + len(data))
            self._memory.write(data)
        self._header[0] = self._memory.tell()

    def append_with_bytes(self, encoded: bytes, chunks: Iterable[Buffer], nbytes: int) -> None:
        start = self._memory.tell()
        end = start + len(encoded) + nbytes
        if end > self._size:
            self._grow(end)
        write = self._memory.write
        try:
            write(encoded)
            if sum(map(write, chunks)) != nbytes:
                raise ValueError("the bytes do not match their record")
        except BaseException:
            self._memory.seek(start)
            raise
        self._header[0] = end

    def append_unmapped(self, encoded: bytes, chunks: Iterable[Buffer], nbytes: int) -> None:
        """For large weights. Bytes written through the mapping would count as the job's own memory."""
        end = self.length + len(encoded) + nbytes
        self._remap(max(self._size, end + _INITIAL_SIZE), end)
        if self.is_closed:
            return
        try:
            with open(self.path, "r+b") as file:
                file.seek(self.length)
                if file.write(encoded) + sum(map(file.write, chunks)) != len(encoded) + nbytes:
                    raise ValueError("the bytes do not match their record")
        except OSError as error:
            self._close_on_error(error)
        self._header[0] = end

    def _close_on_error(self, error: OSError) -> None:
        self._on_failure(error)
        self.close()

    def _grow(self, required_size: int) -> None:
        self._remap(required_size + min(required_size, 8 << 20), self._memory.tell())

    def _remap(self, size: int, position: int) -> None:
        if self.is_closed:
            return
        try:
            growth = size - (os.path.getsize(self.path) if os.path.exists(self.path) else 0)
            if growth > 0 and not disk_budget.has_room(os.path.dirname(self.path), growth):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            memory = _map_blocks(self.path, size, 0 if self._size else os.O_CREAT)
        except OSError as error:
            self._close_on_error(error)
            return
        memory.seek(position)
        self._memory, self._size, self._header = memory, size, memoryview(memory)[: _LENGTH.size].cast("Q")
