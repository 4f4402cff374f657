"""Indexes a model's readings by module, and builds the module tree with the anomalies of each node."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from gpumon.state.layers import LayerReading, LayerSample, ModelHistory
from gpumon.views.content import formatting
from gpumon_hooks.formats.events import ACTIVATION, GRADIENT, WEIGHT

ROLES = (ACTIVATION, GRADIENT, WEIGHT)

# These thresholds affect only the sort order and the remark column. The diagnosis decides whether to warn.
_MIN_HEADROOM, _MAX_GROWTH, _MAX_ZERO_FRACTION = 8.0, 100.0, 0.99
_NONFINITE, _NEAR_OVERFLOW, _GROWING, _MOSTLY_ZERO = 4, 3, 2, 1


class Anomaly(NamedTuple):
    severity: int
    # The score orders anomalies of equal severity.
    score: float = 0.0
    text: str = ""
    role: str = ACTIVATION

    @property
    def is_nonfinite(self) -> bool:
        return self.severity == _NONFINITE


NO_ANOMALY = Anomaly(0)


@dataclasses.dataclass(slots=True)
class ModuleNode:
    name: str
    kind: str = ""
    children: list[ModuleNode] = dataclasses.field(default_factory=list)
    anomaly: Anomaly = NO_ANOMALY
    # The most severe anomaly of this module and its descendants.
    worst: Anomaly = NO_ANOMALY


def compute_rms(reading: LayerReading) -> float:
    """Returns the root mean square, or NaN if any value is not finite."""
    return math.nan if reading.nonfinite_count else float(reading.norm) / math.sqrt(reading.element_count or 1)


class _IndexedSample:
    def __init__(self, sample: LayerSample) -> None:
        self.sample, self.reading_count = sample, len(sample.readings)
        self.by_role: dict[str, dict[str, LayerReading]] = {role: {} for role in ROLES}
        for reading in sample.readings:
            self.by_role[reading.role][reading.module] = reading


class LayerIndex:
    """An index that is rebuilt only when the samples change, because a model may have thousands of modules."""

    def __init__(self) -> None:
        self._samples: list[_IndexedSample] = []
        self.first: dict[str, dict[str, LayerReading]] = {}
        self.latest: dict[str, dict[str, LayerReading]] = {}
        self.root = ModuleNode("")
        self.modules: dict[str, ModuleNode] = {}
        self._rms_ranges: dict[str, tuple[float, float]] = {}

    def update(self, model: ModelHistory) -> None:
        """Indexes the samples of `model`. If they have changed, `root` is replaced with a new tree."""
        cached = {id(item.sample): item for item in self._samples if item.reading_count == len(item.sample.readings)}
        samples = [cached.get(id(sample)) or _IndexedSample(sample) for sample in model.samples]
        if samples == self._samples:
            return
        self._samples, self._rms_ranges = samples, {}
        self.first, self.latest = _merge_samples(samples[::-1]), _merge_samples(samples)
        self._build_tree()

    @property
    def steps(self) -> list[int]:
        return [item.sample.step for item in self._samples]

    def get_history(self, module: str, role: str) -> list[LayerReading | None]:
        """Returns one reading for each of `steps`, or None where `module` was not sampled."""
        return [item.by_role[role].get(module) for item in self._samples]

    def get_rms_range(self, role: str) -> tuple[float, float]:
        """Returns the minimum and maximum of the positive, finite RMS values in the first and latest readings."""
        if role not in self._rms_ranges:
            readings = (*self.first[role].values(), *self.latest[role].values())
            rms_values = [rms for rms in map(compute_rms, readings) if 0 < rms < math.inf]
            self._rms_ranges[role] = min(rms_values, default=1.0), max(rms_values, default=1.0)
        return self._rms_ranges[role]

    def _build_tree(self) -> None:
        self.root = ModuleNode("")
        self.modules = {"": self.root}
        for role in ROLES:
            first = self.first[role]
            for name, reading in self.latest[role].items():
                module = self.modules.get(name) or self._add_module(name)
                module.kind = reading.kind
                if (anomaly := _detect_anomaly(reading, first[name])) is not NO_ANOMALY:
                    module.anomaly = max(module.anomaly, anomaly)
        for module in reversed(self.modules.values()):  # Children were added after their parents.
            module.worst = max([module.anomaly, *[child.worst for child in module.children]])

    def _add_module(self, name: str) -> ModuleNode:
        parent_name = name.rpartition(".")[0]
        parent = self.modules.get(parent_name) or self._add_module(parent_name)
        module = self.modules[name] = ModuleNode(name)
        parent.children.append(module)
        return module


def _merge_samples(samples: list[_IndexedSample]) -> dict[str, dict[str, LayerReading]]:
    merged: dict[str, dict[str, LayerReading]] = {role: {} for role in ROLES}
    for item in samples:
        for role, readings in item.by_role.items():
            merged[role] |= readings
    return merged


def _detect_anomaly(reading: LayerReading, first: LayerReading) -> Anomaly:
    role, elements = reading.role, reading.element_count
    if reading.nonfinite_count:
        # The score follows the data flow: non-finite values propagate from activations to gradients to weights.
        return Anomaly(_NONFINITE, -ROLES.index(role), f"non-finite {role}s", role)
    if reading.dtype == "float16" and (headroom := reading.headroom) is not None and headroom < _MIN_HEADROOM:
        return Anomaly(_NEAR_OVERFLOW, -headroom, f"{role}s {headroom:.1f}x from overflow", role)
    # Only activations are checked for growth: weights may start near zero, and gradients include the loss scale.
    if role == ACTIVATION and first is not reading and compute_rms(reading) > _MAX_GROWTH * compute_rms(first) > 0:
        growth = compute_rms(reading) / compute_rms(first)
        return Anomaly(_GROWING, growth, f"{role}s grew {formatting.format_number(growth)}x", role)
    if elements and (
        reading.zero_count == elements or (role == ACTIVATION and reading.zero_count > _MAX_ZERO_FRACTION * elements)
    ):
        zero_fraction = reading.zero_count / elements
        return Anomaly(_MOSTLY_ZERO, zero_fraction, f"{role}s {formatting.format_fraction(zero_fraction)} zero", role)
    return NO_ANOMALY
