"""The sampled statistics of one model's layers."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from typing import NamedTuple

from gpumon.state import history
from gpumon.state.events import LayersEvent
from gpumon_hooks.formats import tensors

MAX_SAMPLES = 128


class LayerReading(NamedTuple):
    """One module's output, gradients or weights at one step. It is a row of a "layers" event."""

    # The dotted name, which is empty for the model itself, and the class.
    module: str
    kind: str
    role: str
    dtype: str
    element_count: int
    nonfinite_count: int
    zero_count: int
    # In the extremes and the norm, a non-finite value counts as 0.
    minimum: float
    maximum: float
    norm: float
    # For weights: the norm of this step's change, over the norm of the weights.
    update_ratio: float | None

    @property
    def headroom(self) -> float | None:
        """How many times larger the values could grow before their dtype overflows."""
        max_magnitude = max(-self.minimum, self.maximum)
        return (
            tensors.MAX_FINITE_VALUES[self.dtype] / max_magnitude
            if max_magnitude > 0 and self.dtype in tensors.MAX_FINITE_VALUES
            else None
        )


@dataclasses.dataclass
class LayerSample:
    step: int
    time: float
    readings: list[LayerReading]


class ModelHistory:
    def __init__(self, name: str) -> None:
        self.name = name
        # Oldest first. A sample need not cover every module, or every role.
        self.samples: list[LayerSample] = []

    def add_event(self, event: LayersEvent) -> None:
        if not self.samples or self.samples[-1].step != event["step"]:  # A large sample comes in parts.
            self.samples.append(LayerSample(event["step"], event["time"], []))
        self.samples[-1].readings += [
            LayerReading._make((*map(sys.intern, row[:4]), *row[4:])) for row in event["rows"]
        ]

    def downsample(self, max_readings: int) -> None:
        readings_per_sample = max(len(sample.readings) for sample in self.samples)
        history.downsample_history(self.samples, min(MAX_SAMPLES, max_readings // max(1, readings_per_sample)))

    def get_latest_readings(self) -> dict[tuple[str, str], LayerReading]:
        """Returns the latest reading for each (module, role)."""
        return {(reading.module, reading.role): reading for sample in self.samples for reading in sample.readings}

    def get_history(self, module: str, role: str) -> list[tuple[int, LayerReading]]:
        return [
            (sample.step, reading)
            for sample in self.samples
            for reading in sample.readings
            if reading.module == module and reading.role == role
        ]

    def to_events(self, process_id: str) -> Iterator[LayersEvent]:
        for sample in self.samples:
            rows = [reading[:] for reading in sample.readings]  # orjson rejects a NamedTuple.
            yield {
                "type": "layers",
                "time": sample.time,
                "process": process_id,
                "model": self.name,
                "step": sample.step,
                "rows": rows,
            }
