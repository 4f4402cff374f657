"""Converts the mmap logs of a tape to the members of a bundle."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gpumon.state.records import FailureContext
from gpumon.storage.mmap_logs import Extent, MmapLogs, Record
from gpumon.util.files import to_json_compatible
from gpumon_hooks.formats import bundle, tape, tensors


@dataclasses.dataclass
class ExportedTape:
    content: Record
    pickles: dict[int, bytes]
    # By role: each tensor's name, spec and bytes.
    tensors: dict[str, list[tuple[str, tensors.Spec, Extent]]]
    # The size of the weights that the failing step uses and the bundle lacks, and the step of an outdated snapshot.
    missing_weight_bytes: int
    stale_step: int | None

    def iter_safetensors(self, role: str) -> Iterator[bytes]:
        yield tensors.build_safetensors_header((name, spec) for name, spec, _ in self.tensors[role])
        for _, _, extent in self.tensors[role]:
            yield from extent.read_chunks()


def export_tape(mmap_logs: MmapLogs, process_id: str, fault: FailureContext) -> ExportedTape | None:
    """Returns None if the tape has no segment for the failing step."""
    if not (tape_name := fault.get("tape")):
        return None
    segments = mmap_logs.read_segments(tape_name)
    serial = fault.get("serial", segments[-1]["serial"] if segments else None)
    failing_segment = next((segment for segment in segments if segment["serial"] == serial), None)
    if failing_segment is None:
        return None
    segments = segments[: segments.index(failing_segment) + 1]
    # Selects the snapshot of the failing step, or else the latest earlier one, or else that of the next step.
    candidates = [
        snapshot for snapshot in mmap_logs.read_snapshots(tape_name) if snapshot["step"] <= failing_segment["step"] + 1
    ]
    snapshot = max(
        candidates,
        key=lambda item: (item["step"] <= failing_segment["step"], item["step"], item["serial"]),
        default=None,
    )
    stored: dict[str, list[tuple[str, tensors.Spec, Extent]]] = {}
    for container in filter(None, (*segments, snapshot)):
        for record in container["records"]:
            if record["record"] == "tensors":
                _name_tensors(record, f"step{container['step']}", stored)
    catalogue = mmap_logs.read_catalogue(process_id)
    records = [record for segment in segments for record in segment["records"]]
    sites, pickles = _find_referenced(catalogue, records, "site"), _find_referenced(catalogue, records, "pickle")
    content = {
        "fault": fault | {"serial": serial},
        "numerics": [item for item in catalogue if item["record"] == "numerics"][-1]["settings"],
        "sites": sites,
        "pickles": [{name: value for name, value in item.items() if name != "data"} for item in pickles],
        "segments": segments,
        "snapshot": snapshot,
    }
    stale_step = snapshot["step"] if snapshot and snapshot["step"] != failing_segment["step"] else None
    data = {item["id"]: item["data"] for item in pickles}
    return ExportedTape(
        to_json_compatible(content), data, stored, _count_missing_weight_bytes(failing_segment, snapshot), stale_step
    )


def build_members(exported: ExportedTape) -> Iterator[tuple[str, Iterator[bytes]]]:
    return ((bundle.get_tensors_member(role), exported.iter_safetensors(role)) for role in exported.tensors)


def _name_tensors(record: Record, prefix: str, stored: dict[str, list[tuple[str, tensors.Spec, Extent]]]) -> None:
    record["names"] = []
    for fields, extent in zip(record["specs"], record.pop("extents"), strict=True):
        name = None
        if extent is not None:
            role_tensors = stored.setdefault(record["role"], [])
            name = f"{prefix}.{len(role_tensors)}"
            role_tensors.append((name, tensors.Spec(*fields), extent))
        record["names"].append(name)


def _find_referenced(catalogue: list[Record], records: list[Record], kind: str) -> list[Record]:
    referenced_ids = {record[kind] for record in records if kind in record}
    return list(
        {item["id"]: item for item in catalogue if item["record"] == kind and item["id"] in referenced_ids}.values()
    )


def _count_missing_weight_bytes(failing_segment: Record, snapshot: Record | None) -> int:
    declared, present = {}, set()
    for record in (*failing_segment["records"], *(snapshot["records"] if snapshot else ())):
        if record.get("role") == tape.WEIGHTS and record["needed"]:
            for fields, name in zip(record["specs"], record["names"], strict=True):
                declared[fields[0]] = tensors.Spec(*fields).nbytes
                present |= {fields[0]} if name else set()
    return sum(nbytes for key, nbytes in declared.items() if key not in present)
