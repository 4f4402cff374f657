"""The finding that replay reports for one fault, and the helpers that format it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from gpumon_hooks.formats.replay_protocol import ReplayFinding
from gpumon_replay.analysis.locations import Location

SUMMARIES = {
    "nonfinite-forward": "non-finite value made in the forward pass",
    "nonfinite-backward": "non-finite gradient made in the backward pass",
    "nonfinite-update": "non-finite weight made by the optimizer's update",
}

_CHUNK_ELEMENTS = 1 << 20


@dataclasses.dataclass
class Finding:
    kind: str
    location: Location
    # None selects the entry in SUMMARIES or, without one, the monitor's summary.
    summary: str | None = None
    evidence: list[str] = dataclasses.field(default_factory=list)
    advice: str | None = None
    op: str | None = None
    sample: int | None = None
    # The index of the op, invalid input or invalid distribution in the replay's sequence of events.
    event_index: int | None = None

    def to_json(self) -> ReplayFinding:
        return {
            "kind": self.kind,
            "summary": self.summary or SUMMARIES.get(self.kind),
            "evidence": self.evidence,
            "advice": self.advice,
            "op": self.op,
            "module": self.location.get_module_name(),
            "sample": self.sample,
            "event_index": self.event_index,
            "frames": [frame[:3] for frame in self.location.frames],
        }


def find_first_true(mask: torch.Tensor) -> tuple[int, ...]:
    return _unravel_index(int(mask.reshape(-1).to(torch.uint8).argmax()), mask.shape)


def find_first_nonfinite(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the index of the first NaN, or else of the first infinity. An infinity beside a NaN may be a mask."""
    chunks = tensor.reshape(-1).split(_CHUNK_ELEMENTS)  # Once a NaN has spread, the first chunk holds one.
    for predicate in (torch.isnan, torch.isinf):
        for chunk_index, chunk in enumerate(chunks):
            if (mask := predicate(chunk)).any():
                return _unravel_index(chunk_index * _CHUNK_ELEMENTS + find_first_true(mask)[0], tensor.shape)
    return (0,) * tensor.dim()


def _unravel_index(flat_index: int, shape: Sequence[int]) -> tuple[int, ...]:
    element = []
    for size in reversed(shape):
        flat_index, index = divmod(flat_index, size)
        element.append(index)
    return tuple(reversed(element))


def format_element(shape: Sequence[int], element: Sequence[int]) -> str:
    return f" at element {list(element)} of {' x '.join(map(str, shape))}" if shape else ""


def format_number(value: object) -> str:
    if isinstance(value, torch.Tensor):
        value = value.item()
    return "NaN" if value != value else f"{value + 0:.6g}" if isinstance(value, float) else str(value)


def get_dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def describe_tensor(tensor: torch.Tensor) -> str:
    return f"{get_dtype_name(tensor)}{list(tensor.shape)}"
