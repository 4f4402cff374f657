"""Gauges and charts for machine-wide resource usage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from gpumon.state.events import MachineEvent
from gpumon.state.records import GpuReading, HostReading
from gpumon.state.run import RunState
from gpumon.views.content import formatting, gpus
from gpumon.views.content.blocks import Cell, Column, Table
from gpumon.views.content.charts import Chart, Trace
from gpumon.views.styled import ACCENT, DIM, WARN, make_span, make_status_span

_COLUMNS = [
    Column(""),
    Column("", 4, flexible=True),
    Column("", 4, align_right=True),
    Column("", align_right=True, drop=1),
]


def build_gauges(state: RunState, max_rows: int) -> Table:
    """Builds the gauges, with rows for each GPU if they fit in `max_rows` and aggregate rows otherwise."""
    host, devices = state.machine_samples[-1]["host"], gpus.get_devices(state)
    cells = [_build_gauge_row("CPU", host["cpu"], ACCENT, ""), _build_memory_row("RAM", [host])]
    if 2 * len(devices) <= max_rows - len(cells):
        for gpu in devices:
            cells += [_build_utilisation_row(f"GPU {gpu['index']}", [gpu]), _build_memory_row("  memory", [gpu])]
    else:
        if len(devices) < max_rows - len(cells):
            cells += [_build_utilisation_row(f"GPU {gpu['index']}", [gpu]) for gpu in devices]
        else:
            cells.append(_build_utilisation_row(formatting.format_count(len(devices), "GPU"), devices))
        cells.append(_build_memory_row("  memory", devices))
    return Table(_COLUMNS, cells)


def format_summary(state: RunState) -> str:
    host = state.machine_samples[-1]["host"]
    memory = formatting.format_memory_usage(host["memory_used"], host["memory"])
    return f"host: CPU {formatting.format_percent(host['cpu'])} · RAM {memory}"


def build_charts(state: RunState) -> list[Chart]:
    def build_chart(title: str, tone: str, get_metric: Callable[[MachineEvent], float | None]) -> Chart:
        trace = Trace(*gpus.get_time_series(state, get_metric), tone)
        return Chart(
            title,
            [trace],
            formatting.format_percent,
            limits=(0, 100),
            x_label=formatting.format_clock_time,
            empty_message="no reading yet",
        )

    return [
        build_chart("CPU", ACCENT, lambda sample: sample["host"]["cpu"]),
        build_chart("RAM", "violet", lambda sample: gpus.get_memory_percent(sample["host"])),
    ]


def _build_utilisation_row(label: str, devices: list[GpuReading]) -> list[Cell]:
    if unavailable := [gpu for gpu in devices if gpu["state"] != gpus.OK]:
        if len(unavailable) == len(devices):
            return [label, "", "", gpus.format_status(unavailable[0])]
        annotation = make_status_span(WARN, f"{len(unavailable)} not read")
    else:
        max_temperature = max((gpu["temperature"] for gpu in devices if gpu["temperature"] is not None), default=None)
        power = _sum_known_values(gpu.get("power") for gpu in devices)
        tone = DIM if all(gpus.format_status(gpu).tone == DIM for gpu in devices) else WARN
        annotation = make_status_span(
            tone,
            f"{formatting.format_optional(max_temperature, '{}°C')} {formatting.format_optional(power, '{:.0f} W')}",
        )
    known_values = [value for gpu in devices if (value := gpu.get("utilisation")) is not None]
    return [
        *_build_gauge_row(label, sum(known_values) / len(known_values) if known_values else None, "teal", "")[:-1],
        annotation,
    ]


def _build_memory_row(label: str, readings: Sequence[GpuReading | HostReading]) -> list[Cell]:
    used = _sum_known_values(reading.get("memory_used") for reading in readings)
    total = _sum_known_values(reading.get("memory") for reading in readings)
    return _build_gauge_row(
        label, formatting.compute_percent(used, total), "violet", formatting.format_memory_usage(used, total)
    )


def _sum_known_values(values: Iterable[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return sum(known_values) if known_values else None


def _build_gauge_row(label: str, percentage: float | None, tone: str, annotation: str) -> list[Cell]:
    return [
        label,
        functools.partial(formatting.draw_gauge, percentage, tone=tone),
        formatting.format_percent(percentage),
        make_span(annotation, DIM),
    ]
