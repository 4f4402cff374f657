"""A run's events as JSON Lines. Past a size limit the file is rewritten from the state, which bounds its size."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from gpumon.errors import VALUE_ERRORS
from gpumon.state import clocks, validation
from gpumon.state.events import Event, VerdictEvent
from gpumon.state.run import RunState
from gpumon.storage.overflow import OverflowFile
from gpumon.storage.run_directory import RunDirectory
from gpumon.util.files import to_json, write_atomically
from gpumon_hooks.formats import disk_budget

MAX_GROWTH_BYTES = 8 << 20
_DISK_CHECK_BYTES = 64 << 10
_RETRY_SECONDS = 1.0


class JournalWriter:
    def __init__(self, path: Path, state: RunState) -> None:
        self._path, self._state = path, state
        self._appended_bytes = self._rewritten_bytes = self._checked_bytes = 0
        self._overflow = OverflowFile(path)
        # While the journal lacks events, the time of the next attempt to rewrite it.
        self._retry_time = 0.0 if self._overflow.is_used() else None
        self._batch: bytearray | None = None
        self._descriptor = self._open_file()

    def append(self, event: Event) -> None:
        """`event` must already be applied to the state. On a full disk, the state goes into the overflow file."""
        if event["type"] in ("verdict", "job_end") and (self._retry_time is not None or not self._path.exists()):
            self._retry_time = 0.0
        if self._batch is None:
            self._write_lines(to_json(event))
        else:
            self._batch += to_json(event)

    @contextlib.contextmanager
    def batch_writes(self) -> Iterator[None]:
        """Combines the events that are appended inside the block into one write."""
        self._batch = bytearray()
        try:
            yield
        finally:
            lines, self._batch = self._batch, None
            self._write_lines(lines)

    def _write_lines(self, lines: bytes | bytearray) -> None:
        if self._retry_time is None:
            with contextlib.suppress(OSError):
                if os.write(self._descriptor, lines) == len(lines):
                    self._appended_bytes += len(lines)
                    if not self._has_outgrown_limit():
                        return
        elif time.monotonic() < self._retry_time:
            return
        if self._state.start is not None or self._state.processes:  # The journal of several nodes has no state.
            self._rewrite_file()

    def _has_outgrown_limit(self) -> bool:
        # Rewriting only after the file has doubled keeps the amortised cost per event constant.
        if self._appended_bytes <= self._rewritten_bytes:
            return False
        if self._appended_bytes - self._checked_bytes < _DISK_CHECK_BYTES:
            return self._appended_bytes > MAX_GROWTH_BYTES
        self._checked_bytes = self._appended_bytes
        free_bytes = disk_budget.get_free_bytes(str(self._path.parent))
        return self._appended_bytes > min(MAX_GROWTH_BYTES, free_bytes * disk_budget.NEGLIGIBLE_SHARE / 2)

    def _rewrite_file(self) -> None:
        self._appended_bytes = self._checked_bytes = 0
        try:
            with write_atomically(self._path) as file:
                file.writelines(map(to_json, self._state.to_events()))
                self._rewritten_bytes = file.tell()
            previous_descriptor, self._descriptor = self._descriptor, self._open_file()
            os.close(previous_descriptor)
            self._overflow.release()
            self._retry_time = None
        except OSError:
            self._retry_time = time.monotonic() + _RETRY_SECONDS
            with contextlib.suppress(OSError):
                self._overflow.write_events(self._state.to_events())

    def close(self) -> None:
        os.close(self._descriptor)

    def _open_file(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def read_last_verdict(path: Path) -> VerdictEvent | None:
    return _JournalReader(path).read_state().verdict


class JournalFollower:
    """Follows a journal and, for a multi-node job, whose own journal has only verdicts, each node's journal."""

    def __init__(self, path: Path) -> None:
        self._run, self._reader = RunDirectory(path.parent), _JournalReader(path)
        self._node_readers: dict[str, _JournalReader] = {}
        self.state = RunState()

    def read_state(self) -> RunState:
        self.state = RunState()  # A rewritten journal is read again, and two states would double the memory.
        for node in self._run.list_nodes():
            if node.path.name not in self._node_readers:
                self._node_readers[node.path.name] = _JournalReader(node.journal_path, node.path.name)
        own_state, states = (
            self._reader.read_state(),
            {name: reader.read_state() for name, reader in self._node_readers.items()},
        )
        for name, skew in clocks.estimate_skews(states).items():
            states[name] = self._node_readers[name].add_skew(skew)
        self.state = RunState.merge_nodes(states.values()) if states else own_state
        self.state.verdict = own_state.verdict
        return self.state


class _JournalReader:
    def __init__(self, path: Path, node: str | None = None) -> None:
        self._path, self._node, self._skew = path, node, 0.0
        self._inode = self._offset = 0
        self._overflow = OverflowFile(path)
        self._state = RunState()

    def read_state(self) -> RunState:
        if (events := self._overflow.read_events()) is not None:
            self._inode, self._state = 0, RunState()
            self._apply_events(events)
            return self._state
        # On NFS, a journal that another machine has just rewritten is briefly a stale handle.
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                self._inode, self._offset, self._state = inode, 0, RunState()
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with contextlib.suppress(orjson.JSONDecodeError):  # A full disk truncates lines.
                    self._apply_events([orjson.loads(line)])
        return self._state

    def _apply_events(self, values: Iterable[object]) -> None:
        for event in validation.parse_stored_events(values):
            with contextlib.suppress(*VALUE_ERRORS):
                self._state.apply_event(
                    event if self._node is None else clocks.assign_to_node(event, self._node, self._skew)
                )

    def add_skew(self, skew: float) -> RunState:
        self._skew, self._inode = self._skew + skew, 0
        return self.read_state()
