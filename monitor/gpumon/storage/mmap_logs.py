"""Reads the mmap logs, which outlive the processes that wrote them."""

from __future__ import annotations

import contextlib
import copy
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpumon.state import validation
from gpumon.state.events import Event
from gpumon.state.records import Progress
from gpumon.storage.bundle.tensor_sizes import get_tensor_bytes
from gpumon.storage.pinned_files import get_readable_path, list_pinned
from gpumon.util import unmarshal
from gpumon_hooks.formats import mmap_log, tape

Record = dict[str, Any]

_CHUNK_BYTES = 4 << 20
_LOG_HEADER_BYTES = 8
# The fields that the monitor itself relies on. Replay reads the others.
_FIELD_TYPES = {"serial": int, "step": int, "id": int, "file": str, "text": str, "data": bytes}
_VALUE_FIELDS = {"args", "kwargs", "tensors", "changes"}


class Extent(NamedTuple):
    """The file range that holds a tensor's bytes."""

    path: str
    offset: int
    nbytes: int

    def read_chunks(self) -> Iterator[bytes]:
        with open(self.path, "rb", buffering=0) as file:
            for start in range(0, self.nbytes, _CHUNK_BYTES):
                yield os.pread(file.fileno(), min(_CHUNK_BYTES, self.nbytes - start), self.offset + start)


class MmapLogs:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._shared_memory_descriptors: dict[str, int] = {}
        self._hidden_suffixes: tuple[str, ...] = ()

    def exclude_files(self, *suffixes: str) -> MmapLogs:
        """Returns a view without the logs whose suffix starts with one of `suffixes`."""
        view = copy.copy(self)
        view._hidden_suffixes = suffixes
        return view

    def count_tape_bytes(self, tape_name: str) -> int:
        """Returns the bytes that a bundle needs for a tape: its segments and one snapshot."""
        lengths = [[*map(_read_length, self.list_files(f"{tape_name}.{kind}*"))] for kind in ("segment", "snapshot")]
        return sum(lengths[0]) + max(lengths[1], default=0)

    def hold_shared_memory(self, name: str, descriptor: int) -> None:
        """Takes ownership of `descriptor`, which keeps alive the shared memory that a GPU copies into."""
        self._shared_memory_descriptors[name] = descriptor

    def list_files(self, pattern: str) -> set[Path]:
        """Includes the files that the job has deleted and the monitor still holds open."""
        pinned = set() if self.directory.exists() else list_pinned(self.directory)
        paths = {*self.directory.glob(pattern), *(path for path in pinned if path.match(pattern))}
        return {path for path in paths if not path.suffix.startswith(self._hidden_suffixes)}

    def remove_process_files(self, process_id: str) -> None:
        for path in self.directory.glob(f"{process_id}.*"):
            _remove_file(path)
        for name in [name for name in self._shared_memory_descriptors if name.startswith(f"{process_id}.")]:
            os.close(self._shared_memory_descriptors.pop(name))

    def drain_spilled_events(self, process_id: str = "*") -> Iterator[Event]:
        for path in sorted(self.directory.glob(f"{process_id}.spill")):
            data, start, has_rejection = path.read_bytes(), 0, False
            while start < len(data):
                end = start + 4 + int.from_bytes(data[start : start + 4], "little")
                try:
                    yield validation.decode_packet(data[start + 4 : end])
                except ValueError as error:
                    # A full disk or a kill can truncate the last packet, which is not a bug in the hooks.
                    if end <= len(data) and not has_rejection:
                        has_rejection = True
                        yield validation.create_rejection_event(path.stem, error)
                start = end
            _remove_file(path)  # Removed last, in case the monitor is killed before the events are in the journal.

    def read_progress(self, process_id: str) -> Progress | None:
        try:
            data = get_readable_path(self.directory / f"{process_id}.progress").read_bytes()
        except OSError:
            return None
        step, phase, sample, beat_count = mmap_log.PROGRESS.unpack_from(data.ljust(mmap_log.PROGRESS.size, b"\0"))
        if step < 0 or phase not in range(len(mmap_log.PHASES)):
            return None
        sample_index = None if sample == mmap_log.NO_SAMPLE else sample
        return {"step": step, "phase": mmap_log.PHASES[phase], "sample": sample_index, "beats": beat_count}

    def read_file(self, name: str | None) -> bytes | None:
        try:
            return (self.directory / Path(name).name).read_bytes() if name else None
        except OSError:
            return None

    def read_catalogue(self, process_id: str) -> list[Record]:
        return self._read_log(self.directory / f"{process_id}.catalogue")

    def read_segments(self, tape_name: str) -> list[Record]:
        """Returns the tape's segments, oldest first, each with its `records`."""
        logs = [self._read_log(path) for path in self.list_files(f"{tape_name}.segment*")]
        return sorted((_build_segment(*log) for log in logs if log), key=lambda segment: segment["serial"])

    def read_snapshots(self, tape_name: str) -> list[Record]:
        logs = [self._read_log(path) for path in self.list_files(f"{tape_name}.snapshot*")]
        return [log[-1] | {"records": log[:-1]} for log in logs if log and log[-1]["record"] == "snapshot"]

    def _read_log(self, path: Path) -> list[Record]:
        """Raises ValueError, TypeError or LookupError if the log is corrupt."""
        try:
            with (path := get_readable_path(path)).open("rb") as file:
                if os.fstat(file.fileno()).st_size < _LOG_HEADER_BYTES:  # The process died while creating the log.
                    return []
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
                    return list(self._parse_records(str(path), log))
        except FileNotFoundError:
            return []

    def _parse_records(self, path: str, log: mmap.mmap) -> Iterator[Record]:
        """A "tensors" record gets `extents`: one for each spec, or None where the bytes are unavailable."""
        length, offset = int.from_bytes(log[:_LOG_HEADER_BYTES], "little"), _LOG_HEADER_BYTES
        # A running process may have extended the log past the end of this mapping.
        while offset < min(length, len(log)):
            fields, offset = unmarshal.read_value(log, offset)
            if not isinstance(fields, tuple | list):
                raise ValueError("a record is damaged")
            kind, *values = fields
            record = {"record": kind, **dict(zip(tape.RECORDS[kind], values, strict=True))}
            if not all(isinstance(record[name], _FIELD_TYPES[name]) for name in record.keys() & _FIELD_TYPES):
                raise ValueError(f"a {kind} record is damaged")
            if kind == "tensors":
                if not re.fullmatch(r"[a-z]{1,32}", record["role"]):  # The role is part of a bundle member's name.
                    raise ValueError("a role is damaged")
                sizes, location = [get_tensor_bytes(spec) for spec in record["specs"]], record.pop("place")
                start = (path, offset) if location == tape.INLINE else self._locate_completed_copy(location, sum(sizes))
                record["needed"] = location is not None
                record["extents"] = _build_extents(start, sizes)
                if (offset := offset + (sum(sizes) if location == tape.INLINE else 0)) > len(log):
                    raise ValueError("a tensor is cut short")
            yield record

    def _locate_completed_copy(
        self, location: tuple[str, int, int] | str | None, nbytes: int
    ) -> tuple[str, int] | None:
        if not isinstance(location, tuple) or location[0] not in self._shared_memory_descriptors:
            return None
        name, offset, ticket = location
        if not (
            0 <= offset <= os.fstat(self._shared_memory_descriptors[name]).st_size - nbytes
            and type(ticket) is int
            and 0 <= ticket < 1 << 63
        ):
            raise ValueError("a tensor is outside its shared memory")
        stored_ticket = os.pread(
            self._shared_memory_descriptors[name], mmap_log.TICKET.size, mmap_log.get_ticket_offset(offset, nbytes)
        )
        return (
            (f"/proc/self/fd/{self._shared_memory_descriptors[name]}", offset)
            if stored_ticket == mmap_log.TICKET.pack(ticket)
            else None
        )


def _read_length(path: Path) -> int:
    try:
        with get_readable_path(path).open("rb") as file:
            return min(int.from_bytes(file.read(_LOG_HEADER_BYTES), "little"), os.fstat(file.fileno()).st_size)
    except OSError:
        return 0


def _build_segment(header: Record, *records: Record) -> Record:
    """Expands the relative keys and references that let the hooks write identical bytes in every step."""
    serial = header["serial"]
    for record in records:
        for field in record.keys() & _VALUE_FIELDS:
            record[field] = _expand_value(record[field], serial)
        if record["record"] == "tensors":
            record["specs"] = [(tape.expand_key(key, serial), *rest) for key, *rest in record["specs"]]
        elif record["record"] == "batch":
            record["key"] = tape.expand_key(record["key"], serial)
        elif record["record"] == "distribution":
            record["parameters"] = {
                name: tape.expand_key(key, serial) for name, key in dict(record["parameters"]).items()
            }
    return header | {"records": list(records)}


def _expand_value(value: object, serial: int, is_embedded: bool = False) -> object:
    if isinstance(value, bytes) and not is_embedded:
        return _expand_value(unmarshal.read_value(value, 0)[0], serial, is_embedded=True)
    if isinstance(value, dict):
        return {name: _expand_value(item, serial, is_embedded) for name, item in value.items()}
    if isinstance(value, tuple) and value[:1] in (("out",), ("tensor",)):
        return tape.expand_reference(value, serial)
    return (
        type(value)(_expand_value(item, serial, is_embedded) for item in value)
        if isinstance(value, tuple | list)
        else value
    )


def _build_extents(start: tuple[str, int] | None, sizes: list[int]) -> list[Extent | None]:
    if start is None:
        return [None] * len(sizes)
    (path, offset), extents = start, list[Extent | None]()
    for nbytes in sizes:
        extents.append(Extent(path, offset, nbytes))
        offset += nbytes
    return extents


def _remove_file(path: Path) -> None:
    with contextlib.suppress(OSError):  # The file is missing, or its file system has become read-only.
        path.unlink()
