"""--metrics: serves this node's metrics to Prometheus."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gpumon.errors import BadInput
from gpumon.state import series
from gpumon.state.records import JsonFloat
from gpumon.state.run import RunState

if TYPE_CHECKING:
    from prometheus_client.core import GaugeMetricFamily

# A metric's name, help text, labels and value.
Sample = tuple[str, str, dict[str, str], JsonFloat | None]

_STEP_METRICS = {
    series.TIME: ("last_step_timestamp_seconds", "When the last step ended."),
    series.SECONDS: ("step_seconds", "How long the last step took."),
    series.DATA_SECONDS: ("data_seconds", "How long the last step waited for data."),
    series.LOSS: ("loss", "The last step's loss."),
    series.GRADIENT_NORM: ("gradient_norm", "The last step's gradient norm, before clipping."),
    series.LEARNING_RATE: ("learning_rate", "The first parameter group's learning rate."),
}
_GPU_METRICS = {
    "utilisation": ("gpu_utilization_ratio", "The share of time in which a kernel ran.", 0.01),
    "memory_used": ("gpu_memory_used_bytes", "Memory in use.", 1),
    "memory": ("gpu_memory_total_bytes", "All of the card's memory.", 1),
    "temperature": ("gpu_temperature_celsius", "The chip's temperature.", 1),
    "power": ("gpu_power_watts", "Power drawn.", 1),
}


class MetricsServer:
    def __init__(self, address: tuple[str, int]) -> None:
        """Listen on `address` immediately, so that a port in use is an error before the job starts."""
        try:
            import prometheus_client
        except ImportError as error:
            raise BadInput("--metrics needs prometheus-client: pip install prometheus-client") from error
        # Calls its argument with the run's state, under the collector's lock.
        self.read_state: Callable[[Callable[[RunState], list[Sample]]], list[Sample]] | None = None
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        try:
            server, _ = prometheus_client.start_http_server(address[1], address[0], registry)
        except OSError as error:
            raise BadInput(f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}") from error
        # The monitor forks to follow a background job.
        os.register_at_fork(after_in_child=lambda: threading.Thread(target=server.serve_forever, daemon=True).start())

    def collect(self) -> list[GaugeMetricFamily]:
        from prometheus_client.core import GaugeMetricFamily

        families: dict[str, GaugeMetricFamily] = {}
        for name, help_text, labels, value in self.read_state(_collect_samples) if self.read_state else ():
            if value is not None:
                family = families.setdefault(name, GaugeMetricFamily(f"gpumon_{name}", help_text, labels=list(labels)))
                family.add_metric(list(labels.values()), float(value))
        return list(families.values())


def _collect_samples(state: RunState) -> list[Sample]:
    return [*_collect_health_samples(state), *_collect_training_samples(state), *_collect_gpu_samples(state)]


def _collect_health_samples(state: RunState) -> Iterator[Sample]:
    kinds = [finding.kind for finding in state.get_active_findings()]
    has_failed = bool(state.verdict and state.verdict["verdict"]["cause"])
    yield "failed", "1 once a failure has been seen.", {}, has_failed
    yield "stalled", "1 while the job makes no progress.", {}, "stall" in kinds or _has_hang(state)
    for kind in sorted(set(kinds)):
        yield "warnings", "Early warnings that stand.", {"kind": kind}, kinds.count(kind)


def _has_hang(state: RunState) -> bool:
    return any(event["type"] == "hang" for process in state.processes.values() for event in process.incidents)


def _collect_training_samples(state: RunState) -> Iterator[Sample]:
    for process in state.processes.values():
        if process.end is None and process.series:
            process_labels = {"pid": str(process.pid), "rank": "" if process.rank is None else str(process.rank)}
            yield "steps", "Optimizer steps completed.", process_labels, process.step_count
            for optimizer, steps in process.series.items():
                for column, (name, help_text) in _STEP_METRICS.items():
                    yield name, help_text, process_labels | {"optimizer": optimizer}, steps.rows[-1][column]


def _collect_gpu_samples(state: RunState) -> Iterator[Sample]:
    for device in state.machine_samples[-1]["gpus"]["devices"] if state.machine_samples else ():
        gpu_labels = {"gpu": str(device["index"]), "uuid": str(device.get("uuid") or "")}
        for field, (name, help_text, factor) in _GPU_METRICS.items():
            yield (
                name,
                help_text,
                gpu_labels,
                value * factor if isinstance(value := device.get(field), int | float) else None,
            )
