"""A bundle's tape, tensors and pickles, and the choice of which segments to play."""

from __future__ import annotations

import json
import linecache
import mmap
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gpumon_hooks.formats import bundle, tape, tensors
from gpumon_hooks.formats.tape_records import CallRecord, TapeDocument, TapeRecord, TapeSegment


class ReplayPlan(NamedTuple):
    # The earlier segments whose outputs the step uses. Only their forward calls are played.
    dependencies: list[TapeSegment]
    step_segments: list[TapeSegment]
    # False if the start of the step is no longer on the tape.
    is_complete: bool


class Link(NamedTuple):
    """A reference to a tensor that the call at `call_index` of the segment `serial` produced under autograd."""

    # "out" for an output of the call, and "node" for a tensor inside it.
    tag: str
    serial: int
    call_index: int


class Recording:
    def __init__(self, path: str) -> None:
        self._zip = zipfile.ZipFile(path)
        with open(path, "rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._members: dict[str, tuple[mmap.mmap | bytearray, dict[str, int]]] = {}
        content: TapeDocument = json.loads(self._read_member(bundle.TAPE))
        self.fault = content["fault"]
        self.numerics = content["numerics"]
        self.snapshot = content["snapshot"]
        self.snapshot_records = self.snapshot["records"] if self.snapshot else []
        self.sites = {site["id"]: site for site in content["sites"]}
        self.pickles = {pickle["id"]: pickle for pickle in content["pickles"]}
        self.segments = {segment["serial"]: segment for segment in content["segments"]}
        self.sources: dict[str, str] = json.loads(self._read_member(bundle.SOURCES))

    def install_sources(self) -> None:
        """Fills linecache, so that tracebacks and pdb show the recorded lines even if the job's files have changed."""
        for file_name, text in self.sources.items():
            # With None as the modification time, linecache never checks the file on disk.
            linecache.cache[file_name] = len(text), None, text.splitlines(keepends=True), file_name

    def read_pickle(self, pickle_id: int) -> bytes:
        return self._read_member(bundle.get_pickle_member(pickle_id))

    def load_tensor(self, role: str, name: str, spec: tensors.Spec) -> torch.Tensor:
        return self.map_tensor(role, name, spec).clone()

    def map_tensor(self, role: str, name: str, spec: tensors.Spec) -> torch.Tensor:
        """Returns a view of the bundle's bytes. They may be unaligned, so use the view only as a copy's source."""
        dtype = getattr(torch, spec.dtype)
        if not spec.nbytes:
            return torch.empty(spec.shape, dtype=dtype, device="cpu")
        buffer, offsets = self._map_member(role)
        data = torch.frombuffer(buffer, dtype=torch.uint8, count=spec.nbytes, offset=offsets[name])
        return data.view(dtype).view(spec.shape)

    def get_devices(self) -> set[str]:
        records = (record for segment in self.segments.values() for record in segment["records"])
        return {
            tensors.Spec(*spec).device
            for record in records
            if record["record"] == "tensors"
            for spec in record["specs"]
        }

    def iterate_calls(self, segment: TapeSegment) -> Iterator[CallRecord]:
        return (record for record in segment["records"] if record["record"] == "call")

    def has_call(self, segments: list[TapeSegment], target: str) -> bool:
        return any(
            self.sites[call["site"]]["target"] == target for segment in segments for call in self.iterate_calls(segment)
        )

    def plan_replay(self) -> ReplayPlan:
        last_segment = self.segments[self.fault["serial"]]
        first_serial = last_segment["first"]
        if self.fault.get("device_lost"):  # In an evaluation, the host may have run several segments ahead.
            first_serial = min(
                first_serial,
                *(serial for serial, segment in self.segments.items() if segment["step"] == last_segment["step"]),
            )
        step_segments = self._get_segments_between(first_serial, last_segment["serial"])
        # With several optimizers, the gradients may have been computed before another optimizer's step.
        while self.fault["kind"] == bundle.NONFINITE and not self.has_call(step_segments, tape.BACKWARD):
            earlier_segments = self._get_segments_between(0, first_serial - 1)
            if not earlier_segments or self.has_call(step_segments, tape.CALL):
                break
            first_serial = earlier_segments[-1]["first"]
            step_segments = self._get_segments_between(first_serial, last_segment["serial"])
        dependencies: list[TapeSegment] = []
        for segment in reversed(self._get_segments_between(0, first_serial - 1)):
            if any(
                segment["serial"] in _get_linked_serials(later["records"]) for later in (*dependencies, *step_segments)
            ):
                dependencies.insert(0, segment)
        return ReplayPlan(dependencies, step_segments, first_serial in self.segments)

    def _read_member(self, name: str) -> bytes:
        """Reads at most the member's declared size. ZipFile.read decompresses 1 GiB before it checks the size."""
        with self._zip.open(name) as member:
            return member.read(self._zip.getinfo(name).file_size)

    def _get_segments_between(self, first_serial: int, last_serial: int) -> list[TapeSegment]:
        return [self.segments[serial] for serial in sorted(self.segments) if first_serial <= serial <= last_serial]

    def _map_member(self, role: str) -> tuple[mmap.mmap | bytearray, dict[str, int]]:
        """Returns the buffer that holds the tensors of `role`, and the offset of each tensor in it."""
        if role not in self._members:
            member_info = self._zip.getinfo(bundle.get_tensors_member(role))
            with self._zip.open(member_info) as member:
                buffer: mmap.mmap | bytearray = self._bytes
                start = member._fileobj.tell()  # type: ignore[attr-defined]
                offsets = tensors.read_safetensors_offsets(member)
            if member_info.compress_type != zipfile.ZIP_STORED:  # The user has extracted and recompressed the bundle.
                buffer, start = bytearray(self._read_member(member_info.filename)), 0
            self._members[role] = buffer, {name: start + offset for name, offset in offsets.items()}
        return self._members[role]


def iterate_links(value: object) -> Iterator[Link]:
    """Yields the target of each "linked" value in `value`, which is any part of the tape."""
    match value:
        case ["linked", [str(tag), int(serial), int(call_index), *_], _]:
            yield Link(tag, serial, call_index)
        case list() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                yield from iterate_links(item)


def _get_linked_serials(records: list[TapeRecord]) -> set[int]:
    return {link.serial for link in iterate_links(records)}
