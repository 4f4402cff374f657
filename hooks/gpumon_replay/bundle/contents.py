"""A bundle's batches, distributions and weights as tensors, for the Python API. Nothing is unpickled or run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from gpumon_hooks.formats import tape, tensors
from gpumon_hooks.formats.tape_records import TapeRecord, TapeSegment, TensorKey, get_tensor_key
from gpumon_replay.bundle.recording import Recording


class Input(NamedTuple):
    """A tensor that a step used and did not compute."""

    step: int
    # The source line that used the tensor.
    file: str | None
    line: int | None
    # If a DataLoader yielded it: its path in the batch, such as "['labels']", and each row's index in the dataset.
    field: str | None
    samples: list[int] | None
    tensor: torch.Tensor


class Distribution(NamedTuple):
    step: int
    name: str
    file: str | None
    line: int | None
    parameters: dict[str, torch.Tensor]


def read_inputs(recording: Recording) -> Iterator[Input]:
    for segment in recording.segments.values():
        batches = {record["key"]: record for record in segment["records"] if record["record"] == "batch"}
        for key, tensor, site_id in _iterate_segment_inputs(recording, segment):
            batch = batches.get(key)
            field, samples = (batch["field"], batch["samples"]) if batch else (None, None)
            yield Input(segment["step"], *_get_source_line(recording, site_id), field, samples, tensor)


def read_distributions(recording: Recording) -> Iterator[Distribution]:
    for segment in recording.segments.values():
        stored = _load_tensors(recording, segment["records"], tape.DISTRIBUTION)
        for record in segment["records"]:
            if record["record"] == "distribution":
                parameters = {name: stored[key] for name, key in record["parameters"].items() if key in stored}
                yield Distribution(
                    segment["step"], record["name"], *_get_source_line(recording, record["site"]), parameters
                )


def read_weights(recording: Recording) -> dict[str, dict[str, torch.Tensor]]:
    """Returns a state dict for each object, from the failing step's first use of it, or else from the snapshot."""
    records = [record for segment in recording.plan_replay().step_segments for record in segment["records"]]
    stored = _load_tensors(recording, [*recording.snapshot_records, *reversed(records)], tape.WEIGHTS)
    state_dicts: dict[str, dict[str, torch.Tensor]] = {}
    for record in {record["key"]: record for record in records if record["record"] == "object"}.values():
        entry = recording.pickles[record["pickle"]]
        pairs = zip(entry["names"], map(get_tensor_key, record["tensors"]), strict=True)
        if state_dict := {name: stored[key] for name, key in pairs if name and key is not None and key in stored}:
            duplicate_count = sum(name.partition(" ")[0] == entry["name"] for name in state_dicts)
            state_dicts[f"{entry['name']} {duplicate_count + 1}" if duplicate_count else entry["name"]] = state_dict
    return state_dicts


def _iterate_segment_inputs(
    recording: Recording, segment: TapeSegment
) -> Iterator[tuple[TensorKey, torch.Tensor, int | None]]:
    """Yields each input's key and tensor, with the site id of the next call, or None if no call follows."""
    pending: list[tuple[TensorKey, torch.Tensor]] = []
    for record in segment["records"]:
        pending += _load_tensors(recording, [record], tape.INPUT).items()
        if record["record"] == "call":
            for key, tensor in pending:
                yield key, tensor, record["site"]
            pending.clear()
    for key, tensor in pending:
        yield key, tensor, None


def _load_tensors(recording: Recording, records: list[TapeRecord], role: str) -> dict[TensorKey, torch.Tensor]:
    names = {
        spec[0]: (name, tensors.Spec(*spec))
        for record in records
        if record["record"] == "tensors" and record["role"] == role
        for spec, name in zip(record["specs"], record["names"], strict=True)
        if name is not None
    }
    return {key: recording.load_tensor(role, name, spec) for key, (name, spec) in names.items()}


def _get_source_line(recording: Recording, site_id: int | None) -> tuple[str | None, int | None]:
    frames = recording.sites[site_id]["frames"] if site_id is not None else None
    return (frames[0][0], frames[0][1]) if frames else (None, None)
