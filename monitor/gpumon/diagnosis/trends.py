"""Early warnings for metrics that trend towards a failure. Each event is evaluated once, before downsampling."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator

from gpumon.diagnosis.incident import create_finding
from gpumon.state import series
from gpumon.state.events import AlertEvent, DistributionEvent, Event, LayersEvent, StepsEvent
from gpumon.state.layers import LayerReading
from gpumon.state.process import Process, evict_oldest
from gpumon.state.verdict import Finding
from gpumon_hooks.formats import events

# The alert key of a metric, and its finding, or None if the metric is in its normal range.
MetricResult = tuple[str, Finding | None]

_WARM_UP_STEPS, _WINDOW_STEPS = 20, 100
_LOG_RATIO_OVER_MEAN, _LOG_RATIO_OVER_INITIAL, _EXPLOSION_STEPS = math.log(100), math.log(10), 3
_SPIKE_DEVIATIONS, _SPIKE_EXPIRY_STEPS = 20, 1000
_MIN_SCALE, _COLLAPSE_RATIO = 1e-4, 100
_DISCRETE_PARAMETERS = ("probs", "logits")
_MIN_ENTROPY, _ENTROPY_SAMPLES = 0.05, 3
_MIN_HEADROOM = 2.0
# Values below the threshold are attention scores masked with the dtype's minimum.
_FLOAT16_MASK_THRESHOLD, _FLOAT16_MAX = -6e4, 65504.0
_MAX_TRACKED_OPTIMIZERS = 2000


class _RunningStatistics:
    """The moving mean and mean absolute deviation of a metric, over about `_WINDOW_STEPS` steps."""

    def __init__(self) -> None:
        self.count, self.mean, self.deviation, self.peak = 0, 0.0, 0.0, 0.0

    def add_value(self, value: float) -> None:
        self.count += 1
        weight, excess = 1 / min(self.count, _WINDOW_STEPS), value - self.mean if self.count > 1 else 0.0
        self.mean += (value - self.mean) * weight
        self.deviation += (abs(excess) - self.deviation) * weight
        self.peak = max(excess, self.peak * (1 - weight / 10))


@dataclasses.dataclass
class _OptimizerState:
    loss_statistics: _RunningStatistics = dataclasses.field(default_factory=_RunningStatistics)
    log_norm_statistics: _RunningStatistics = dataclasses.field(default_factory=_RunningStatistics)
    initial_log_norm: float = 0.0
    high_step_count: int = 0
    spike_step: int | None = None
    highest_loss_scale: float = 0.0


class TrendDetector:
    def __init__(self) -> None:
        self._optimizer_states: dict[tuple[str, str], _OptimizerState] = {}
        self._active_keys: set[str] = set()

    def detect_alerts(self, event: Event, process: Process) -> Iterator[AlertEvent]:
        """Yields the alerts that `event` raises or withdraws. `process` has already applied `event`."""
        for subject, finding in self._evaluate_event(event, process):
            key = f"{process.id} {subject}"
            if (finding is None) == (key in self._active_keys):
                self._active_keys ^= {key}
                fields = dataclasses.replace(finding, rule=finding.kind).to_json() if finding else None
                yield {
                    "type": "alert",
                    "time": time.time(),
                    "key": key,
                    "finding": fields,
                    "withdrawn": finding is None,
                }

    def _evaluate_event(self, event: Event, process: Process) -> Iterable[MetricResult]:
        if event["type"] == "steps":
            return self._evaluate_steps(event, process)
        if event["type"] == "distribution":
            return _evaluate_distribution(event, process)
        return _evaluate_layers(event, process) if event["type"] == "layers" else ()

    def _evaluate_steps(self, event: StepsEvent, process: Process) -> Iterator[MetricResult]:
        name = event["optimizer"]
        optimizer_state = self._optimizer_states.get((process.id, name)) or self._optimizer_states.setdefault(
            (process.id, name), _OptimizerState()
        )
        evict_oldest(self._optimizer_states, _MAX_TRACKED_OPTIMIZERS)
        for row in event["rows"]:
            step, loss, norm = row[series.STEP], row[series.LOSS], row[series.GRADIENT_NORM]
            if type(norm) is float and norm > 0:
                yield from _detect_gradient_explosion(
                    optimizer_state, math.log(norm), f"{name} gradients", step, process
                )
            if type(loss) is float:
                yield from _detect_loss_spike(optimizer_state, loss, f"{name} loss", step, process)
            if (scale := row[series.LOSS_SCALE]) is not None:
                yield f"{name} loss scale", _detect_loss_scale_collapse(optimizer_state, scale, step, process)


def _detect_gradient_explosion(
    optimizer_state: _OptimizerState, log_norm: float, key: str, step: int, process: Process
) -> Iterator[MetricResult]:
    """Warns if `log_norm` is far above both its moving mean and its initial value for `_EXPLOSION_STEPS` steps.

    A single large gradient, or consistently large ones, produce no warning.
    """
    statistics = optimizer_state.log_norm_statistics
    limit = max(
        statistics.mean + max(_LOG_RATIO_OVER_MEAN, 6 * statistics.deviation),
        optimizer_state.initial_log_norm + _LOG_RATIO_OVER_INITIAL,
    )
    if statistics.count >= _WARM_UP_STEPS and log_norm > limit:
        optimizer_state.high_step_count += 1
        if optimizer_state.high_step_count == _EXPLOSION_STEPS:
            summary = (
                f"the gradient norm has grown from about {math.exp(statistics.mean):.3g} to {math.exp(log_norm):.3g}"
            )
            advice = "lower the learning rate or clip the gradients"
            yield key, create_finding(process, "exploding-gradients", summary, step=step, advice=advice)
        return
    if optimizer_state.high_step_count:
        optimizer_state.high_step_count = 0
        yield key, None
    statistics.add_value(log_norm)
    if statistics.count <= _WARM_UP_STEPS:
        optimizer_state.initial_log_norm = statistics.mean


def _detect_loss_spike(
    optimizer_state: _OptimizerState, loss: float, key: str, step: int, process: Process
) -> Iterator[MetricResult]:
    """Warns if the increase in `loss` exceeds its mean, deviation and earlier peaks, so that noise is ignored."""
    statistics = optimizer_state.loss_statistics
    threshold = max(_SPIKE_DEVIATIONS * statistics.deviation, 3 * statistics.peak, abs(statistics.mean))
    if statistics.count >= _WINDOW_STEPS // 2 and loss - statistics.mean > threshold > 0:
        optimizer_state.spike_step = step
        summary = f"the loss jumped from about {statistics.mean:.3g} to {loss:.3g}"
        yield key, create_finding(process, "loss-spike", summary, step=step, advice="look at this step's batch")
    elif optimizer_state.spike_step is not None and step - optimizer_state.spike_step > _SPIKE_EXPIRY_STEPS:
        optimizer_state.spike_step = None
        yield key, None
    statistics.add_value(loss)


def _detect_loss_scale_collapse(
    optimizer_state: _OptimizerState, scale: float, step: int, process: Process
) -> Finding | None:
    """GradScaler lowers `scale` routinely. Below 1, scaling no longer prevents underflow."""
    optimizer_state.highest_loss_scale = max(optimizer_state.highest_loss_scale, scale)
    if scale >= 1 or optimizer_state.highest_loss_scale < _COLLAPSE_RATIO * scale:
        return None
    summary = f"the loss scale has fallen from {optimizer_state.highest_loss_scale:g} to {scale:g}"
    advice = "the gradients overflow float16 even unscaled: lower the learning rate, or use bfloat16"
    return create_finding(process, "collapsing-loss-scale", summary, step=step, advice=advice)


def _evaluate_distribution(event: DistributionEvent, process: Process) -> Iterator[MetricResult]:
    name, location = event["name"], str(event["frames"])
    samples = process.distributions[name, location]

    def create_warning(kind: str, summary: str, advice: str) -> Finding:
        return create_finding(process, kind, summary, event["frames"], step=event["step"], advice=advice)

    if scales := [float(sample["parameters"]["scale"]["min"]) for sample in samples if "scale" in sample["parameters"]]:
        has_collapsed = scales[-1] < min(_MIN_SCALE, scales[0] / _COLLAPSE_RATIO)
        summary = f"the smallest {name}.scale has fallen from {scales[0]:.3g} to {scales[-1]:.3g}"
        finding = create_warning("collapsing-scale", summary, "put a floor under the scale")
        yield f"{name} {location} scale", finding if has_collapsed else None
    # A continuous distribution's entropy has no lower bound, and the scale check detects the same collapse.
    if event.get("entropy") and any(parameter in event["parameters"] for parameter in _DISCRETE_PARAMETERS):
        entropies = [float(entropy["mean"]) for sample in samples if (entropy := sample.get("entropy"))]
        highest = max(entropies)
        has_collapsed = highest > _MIN_ENTROPY and max(entropies[-_ENTROPY_SAMPLES:]) < highest / _COLLAPSE_RATIO
        summary = f"the entropy of {name} has fallen from {highest:.3g} to {entropies[-1]:.3g}"
        finding = create_warning("collapsing-entropy", summary, "unless the task is solved, add an entropy bonus")
        yield f"{name} {location} entropy", finding if has_collapsed else None


def _evaluate_layers(event: LayersEvent, process: Process) -> Iterator[MetricResult]:
    """Warns of float16 values near overflow, except gradients, which GradScaler scales up intentionally."""

    def get_magnitude(reading: LayerReading) -> float:
        return max(reading.maximum, -reading.minimum if reading.minimum > _FLOAT16_MASK_THRESHOLD else 0)

    readings = process.models[event["model"]].samples[-1].readings
    float16_readings = [
        reading for reading in readings if reading.dtype == "float16" and reading.role != events.GRADIENT
    ]
    if (worst := max(float16_readings, key=get_magnitude, default=None)) is None:
        return
    subject = f"{'output' if worst.role == events.ACTIVATION else 'weights'} of {worst.module or event['model']}"
    summary = f"the {subject} reached {get_magnitude(worst):.5g}, and float16 overflows above {_FLOAT16_MAX:g}"
    advice = "use bfloat16, or keep this layer in float32"
    finding = create_finding(
        process, "near-overflow", summary, step=event["step"], module=worst.module or None, advice=advice
    )
    yield f"{event['model']} overflow", finding if get_magnitude(worst) * _MIN_HEADROOM > _FLOAT16_MAX else None
