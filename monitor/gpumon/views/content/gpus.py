"""GPU content: the summary table, the details of one GPU, and its history charts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from gpumon.state.events import MachineEvent, TorchEvent
from gpumon.state.records import GpuMetrics, GpuReading, HostReading
from gpumon.state.run import RunState
from gpumon.util import units
from gpumon.views.content import formatting, xids
from gpumon.views.content.blocks import Cell, Column, Facts, Table
from gpumon.views.content.charts import Chart, Trace
from gpumon.views.content.formatting import format_optional, format_percent
from gpumon.views.styled import (
    ACCENT,
    DIM,
    FAULT,
    WARN,
    Line,
    Part,
    Span,
    join_parts,
    make_line,
    make_span,
    make_status_span,
)

Gpu = GpuReading

OK, _STARTING = "ok", "starting"
# A GPU under full load reaches its power cap, so this throttle reason is not a fault.
_USUAL_THROTTLING = ["power cap"]
_COLUMNS = [
    Column("GPU", align_right=True),
    Column("name", 9, flexible=True),
    Column("busy", 10, flexible=True),
    Column("memory", align_right=True),
    Column("", 4, flexible=True, drop=3),
    Column("temp", align_right=True),
    Column("power", align_right=True, drop=1),
    Column("tensor", align_right=True, drop=4),
    Column("bandwidth", align_right=True, drop=6),
    Column("clock", align_right=True, drop=7),
    Column("fan", align_right=True, drop=9),
    Column("P", drop=8),
    Column("state", 15, flexible=True),
]


def get_devices(state: RunState) -> list[Gpu]:
    return list(state.machine_samples[-1]["gpus"]["devices"]) if state.machine_samples else []


def describe_missing_gpus(state: RunState) -> str:
    return str(state.machine_samples[-1]["gpus"]["absent"] or "no GPU") if state.machine_samples else "no reading yet"


def format_driver_versions(state: RunState) -> str:
    if not state.machine_samples:
        return ""
    summary = state.machine_samples[-1]["gpus"]
    versions = {"driver": summary["driver"], "CUDA": summary["cuda_driver"]}
    return " · ".join(f"{name} {version}" for name, version in versions.items() if version)


def list_hardware_faults(state: RunState) -> list[str]:
    """Describes the hardware faults. ECC error counts are excluded because they may be months old."""
    failed_gpus = [gpu for gpu in get_devices(state) if gpu["state"] not in (OK, _STARTING)]
    hardware_xids = [event for event in state.gpu_events if xids.is_hardware_xid(event["xid"])]
    return [
        *(f"GPU {gpu['index']}: {gpu['state']}" for gpu in failed_gpus),
        *(xids.describe_event(event, state) for event in hardware_xids[-1:]),
    ]


def format_status(gpu: Gpu) -> Span:
    if gpu["state"] != OK:
        return make_span(_STARTING, DIM) if gpu["state"] == _STARTING else make_status_span(FAULT, gpu["state"])
    if gpu["remapping_failed"]:
        return make_status_span(FAULT, "remapping failed")
    if gpu["ecc_uncorrected"]:
        return make_status_span(WARN, formatting.format_count(gpu["ecc_uncorrected"], "ECC error"))
    if gpu["throttled"] and gpu["throttled"] != _USUAL_THROTTLING:
        return make_status_span(WARN, ", ".join(reversed(gpu["throttled"])))
    return make_span(", ".join(gpu["throttled"] or [OK]), DIM)


def get_memory_percent(reading: Gpu | HostReading) -> float | None:
    return formatting.compute_percent(reading.get("memory_used"), reading.get("memory"))


def build_table(devices: list[Gpu]) -> Table:
    return Table(_COLUMNS, [_build_row(gpu) for gpu in devices])


def _build_row(gpu: Gpu) -> list[Cell]:
    # The metrics of an unresponsive GPU are stale, so they are not shown.
    metrics: GpuMetrics = gpu if gpu["state"] == OK else {}

    def draw_utilisation(width: int) -> Line:
        return make_line(
            formatting.draw_gauge(metrics.get("utilisation"), width - 5, "teal"),
            format_percent(metrics.get("utilisation")).rjust(5),
        )

    return [
        str(gpu["index"]),
        format_optional(gpu.get("name")).removeprefix("NVIDIA "),
        draw_utilisation,
        formatting.format_memory_usage(metrics.get("memory_used"), metrics.get("memory")),
        functools.partial(
            formatting.draw_gauge,
            formatting.compute_percent(metrics.get("memory_used"), metrics.get("memory")),
            tone="violet",
        ),
        format_optional(metrics.get("temperature"), "{}°C"),
        format_optional(metrics.get("power"), "{:.0f} W"),
        format_percent(metrics.get("tensor_activity")),
        format_percent(metrics.get("bandwidth")),
        format_optional(metrics.get("sm_clock"), "{} MHz"),
        format_percent(metrics.get("fan")),
        format_optional(metrics.get("performance_state"), "P{}"),
        format_status(gpu),
    ]


def build_facts(gpu: Gpu, state: RunState, jobs: list[RunState]) -> Facts:
    """Returns the details of `gpu`, most important first, because a small terminal shows only the first rows."""
    rows = [
        *(_iter_metric_rows(gpu, jobs) if gpu["state"] == OK else [("state", format_status(gpu))]),
        *_iter_identity_rows(gpu),
    ]
    events = [event for event in state.gpu_events if event["uuid"] == gpu.get("uuid")][-3:]
    xid_rows = [
        (
            "Xid",
            make_status_span(
                WARN,
                f"{event['xid']} at {formatting.format_clock_time(event['time'])}: {xids.describe_xid(event['xid'])}",
            ),
        )
        for event in events
    ]
    return Facts([*xid_rows, *((label, value or formatting.UNKNOWN) for label, value in rows)])


def _iter_metric_rows(gpu: Gpu, jobs: list[RunState]) -> Iterator[tuple[str, Part]]:
    def format_metric(value: float | None, template: str) -> str | None:
        return None if value is None else template.format(value)

    def format_with_limit(value: float | None, limit: float | None, unit: str, label: str = "") -> str | None:
        suffix = "" if limit is None else f"/{limit:.0f}"
        return None if value is None else f"{label}{value:.0f}{suffix} {unit}"

    def format_traffic(outgoing: float | None, incoming: float | None, template: str) -> list[str]:
        sizes = {"out": outgoing, "in": incoming}
        return [
            template.format(direction=name, size=units.format_size(size))
            for name, size in sizes.items()
            if size is not None
        ]

    activity = [
        format_metric(gpu.get("utilisation"), "SM {}%"),
        format_metric(gpu.get("tensor_activity"), "tensor cores {:.0f}%"),
        format_metric(gpu.get("bandwidth"), "bandwidth {}%"),
    ]
    yield "busy", join_parts(activity)
    yield (
        "memory",
        join_parts(
            [formatting.format_memory_usage(gpu["memory_used"], gpu["memory"]), _format_allocator_totals(gpu, jobs)]
        ),
    )
    throttled = f"throttled: {', '.join(gpu['throttled'])}" if gpu["throttled"] else None
    power = format_with_limit(gpu["power"], gpu.get("power_limit"), "W")
    yield "power", join_parts([power, format_metric(gpu.get("performance_state"), "P{}"), throttled])
    cooling = [
        format_metric(gpu.get("temperature"), "{} °C"),
        format_metric(gpu.get("slowdown_temperature"), "slows at {} °C"),
        format_metric(gpu.get("fan"), "fan {}%"),
    ]
    yield "heat", join_parts(cooling)
    clocks = (
        format_with_limit(gpu["sm_clock"], gpu.get("max_sm_clock"), "MHz", "SM "),
        format_with_limit(gpu["memory_clock"], gpu.get("max_memory_clock"), "MHz", "memory "),
    )
    yield "clocks", join_parts(clocks)
    link = _format_pcie_link(gpu.get("pcie_generation"), gpu.get("pcie_width"))
    max_link = _format_pcie_link(gpu.get("max_pcie_generation"), gpu.get("max_pcie_width"))
    traffic = format_traffic(gpu.get("pcie_sent"), gpu.get("pcie_received"), "{direction} {size}/s")
    yield "PCIe", join_parts([link and (link if max_link in (link, None) else f"{link} (of {max_link})"), *traffic])
    errors = [
        format_metric(gpu.get("ecc_corrected"), "{} corrected"),
        format_metric(gpu.get("ecc_uncorrected"), "{} uncorrected"),
    ]
    yield "ECC", join_parts([*errors, "row remapping failed" if gpu["remapping_failed"] else None])
    if links := gpu["nvlink"]:
        totals = format_traffic(links["total_sent"], links["total_received"], "{size} {direction}")
        yield "NVLink", join_parts([f"{links['active']} of {links['links']} links up", *totals])
    for instance in gpu["mig"] or ():
        yield (
            "MIG",
            join_parts(
                [
                    instance.get("name"),
                    formatting.format_memory_usage(instance["memory_used"], instance["memory"]),
                    instance["uuid"],
                ]
            ),
        )
    yield (
        "video",
        join_parts(
            [format_metric(gpu.get("encoder"), "encoder {}%"), format_metric(gpu.get("decoder"), "decoder {}%")]
        ),
    )


def _iter_identity_rows(gpu: Gpu) -> Iterator[tuple[str, Part]]:
    modes = [
        f"{name} {'on' if gpu.get(name) else 'off'}" for name in ("persistence", "display") if gpu.get(name) is not None
    ]
    yield "modes", join_parts([gpu.get("compute_mode") and f"{gpu['compute_mode']} compute", *modes])
    yield "card", join_parts([gpu.get("capability") and f"compute capability {gpu['capability']}", gpu.get("bus")])
    yield "UUID", gpu.get("uuid") or ""


def _format_pcie_link(generation: int | None, lanes: int | None) -> str | None:
    return None if generation is None or lanes is None else f"gen {generation} x{lanes}"


def find_allocator_stats(torch: TorchEvent | None, gpu: Gpu) -> dict[str, int] | None:
    """Returns a process's torch allocator statistics for `gpu`.

    Devices are matched by UUID, because CUDA and NVML device indices can differ.
    """
    uuids = {gpu.get("uuid"), *(instance["uuid"] for instance in gpu.get("mig") or ())} - {None}
    devices = torch["cuda"]["devices"] if torch else ()
    return next((device["allocator"] for device in devices if device["uuid"] in uuids and device["in_use"]), None)


def _format_allocator_totals(gpu: Gpu, jobs: list[RunState]) -> str | None:
    processes = [process for job in jobs for process in job.processes.values() if process.end is None or job.end]
    allocators = [
        allocator
        for process in processes
        if (allocator := find_allocator_stats(process.get_latest_event(TorchEvent), gpu))
    ]
    allocated, reserved = (
        sum(allocator[name] for allocator in allocators) for name in ("allocated_bytes", "reserved_bytes")
    )
    return (
        f"torch: {units.format_size(allocated)} allocated, {units.format_size(reserved)} reserved"
        if allocators
        else None
    )


def get_time_series(
    state: RunState, get_metric: Callable[[MachineEvent], float | None]
) -> tuple[list[float], list[float]]:
    points = [(sample["time"], value) for sample in state.machine_samples if (value := get_metric(sample)) is not None]
    return [timestamp for timestamp, _ in points], [value for _, value in points]


def build_charts(gpu: Gpu, state: RunState) -> list[Chart]:
    def build_trace(get_metric: Callable[[Gpu], float | None], tone: str, label: str = "") -> Trace:
        def read_metric(sample: MachineEvent) -> float | None:
            for device in sample["gpus"]["devices"]:
                if device["index"] == gpu["index"] and device["state"] == OK:
                    return get_metric(device)
            return None

        return Trace(*get_time_series(state, read_metric), tone, label)

    def make_chart(
        title: str, traces: list[Trace], unit: Callable[[float], str], limits: tuple[float, float] | None = None
    ) -> Chart:
        return Chart(
            title,
            traces,
            unit,
            log=False,
            limits=limits,
            x_label=formatting.format_clock_time,
            empty_message="not reported",
        )

    utilisation_traces = [
        build_trace(lambda gpu: gpu.get("utilisation"), "teal", "SM"),
        build_trace(lambda gpu: gpu.get("tensor_activity"), ACCENT, "tensor"),
    ]
    return [
        make_chart("busy", utilisation_traces, format_percent, limits=(0, 100)),
        make_chart("memory", [build_trace(get_memory_percent, "violet")], format_percent, limits=(0, 100)),
        make_chart("power", [build_trace(lambda gpu: gpu.get("power"), "sand")], "{:.0f} W".format),
        make_chart("temperature", [build_trace(lambda gpu: gpu.get("temperature"), ACCENT)], "{:.0f} °C".format),
    ]
