"""Layer statistics: the module tree, its heat map, and the history of one layer."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import NamedTuple

from gpumon.state.layers import LayerReading, ModelHistory
from gpumon.state.process import Process
from gpumon.views.content import formatting, training, trees, workers
from gpumon.views.content.blocks import Cell, Column, Table
from gpumon.views.content.charts import Chart, Trace
from gpumon.views.content.layer_index import ROLES, LayerIndex, ModuleNode, compute_rms
from gpumon.views.sources.source import Source
from gpumon.views.styled import ACCENT, DIM, FAULT, WARN, Line, Span, clip_line, make_line, make_span, make_status_span
from gpumon_hooks.formats.events import WEIGHT

_CLASS_WIDTH = 18
_TONES = dict(zip(ROLES, (ACCENT, "violet", "teal"), strict=True))


class ProcessModel(NamedTuple):
    process: Process
    model: ModelHistory

    @property
    def label(self) -> str:
        return f"{self.model.name}, {workers.get_process_name(self.process)}"


class Row(NamedTuple):
    branch: str
    label: str
    module: ModuleNode


def list_models(source: Source) -> list[ProcessModel]:
    models = [
        ProcessModel(process, model) for process in source.state.processes.values() for model in process.models.values()
    ]
    failed_pid = source.cause.pid if source.cause else None
    return sorted(
        models, key=lambda process_model: (process_model.process.pid != failed_pid, process_model.process.rank or 0)
    )


def describe_missing_samples(source: Source) -> str:
    if source.state.start and source.state.start.get("light") and any(training.list_trainers(source)):
        return "No layer has been sampled. The job runs with --light."
    if training.list_trainers(source):
        return "No layer has been sampled."
    return f"No layer has been sampled: {training.describe_missing_steps(source)}."


def list_rows(index: LayerIndex, name: str, worst_first: bool = True, collapsed: Collection[str] = ()) -> list[Row]:
    def get_children(module: ModuleNode) -> list[ModuleNode]:
        if module.name in collapsed:
            return []
        needs_sorting = worst_first and module.worst.severity
        return (
            sorted(module.children, key=operator.attrgetter("worst"), reverse=True)
            if needs_sorting
            else module.children
        )

    return [
        Row(branch, module.name.rpartition(".")[2] or name, module)
        for branch, module in trees.walk_tree([index.root], get_children)
    ]


def build_table(
    index: LayerIndex, visible_rows: list[Row], role: str, has_failed: bool, collapsed: Collection[str] = ()
) -> Table:
    columns = [
        Column("module", 18, flexible=True),
        Column("class", 14, flexible=True, drop=4),
        *(Column(name, 8, align_right=True, drop=0 if name == role else 2) for name in ROLES),
        Column("update", 8, align_right=True, drop=3),
        Column(f"{role} map", 14, flexible=True),
        Column("remark", 24, flexible=True) if index.root.worst.severity else Column(""),
    ]
    cells: list[list[Cell]] = []
    for branch, label, module in visible_rows:
        latest = [index.latest[name].get(module.name) for name in ROLES]
        weight, is_collapsed = index.latest[WEIGHT].get(module.name), module.name in collapsed
        cells.append(
            [
                make_line(
                    make_span(branch, "rule"),
                    label,
                    make_span(f" +{len(module.children)}", DIM) if is_collapsed else "",
                ),
                clip_line([make_span(module.kind, DIM)], _CLASS_WIDTH),
                *(_format_rms(reading) for reading in latest),
                formatting.format_number(weight.update_ratio, 2) if weight and weight.update_ratio is not None else "",
                functools.partial(_draw_heat_map, index, module.name, role),
                _format_anomaly(module, is_collapsed, has_failed),
            ]
        )
    return Table(columns, cells)


def build_legend(index: LayerIndex, role: str) -> Line:
    low, high = index.get_rms_range(role)
    scale = formatting.draw_sparkline(
        range(len(formatting.SPARKLINE_LEVELS)), 0, len(formatting.SPARKLINE_LEVELS) - 1, None
    )
    return make_line(
        make_span(f"RMS {formatting.format_number(low, 2)} ", DIM),
        scale,
        make_span(f" {formatting.format_number(high, 2)}", DIM),
    )


def build_charts(index: LayerIndex, module: str, source: Source) -> dict[str, Chart]:
    """Returns a chart for each role and one for the update ratio, omitting those that have no data for `module`."""

    def build_chart(title: str, role: str, tone: str, get_metric: Callable[[LayerReading], float | None]) -> Chart:
        readings = zip(index.steps, index.get_history(module, role), strict=True)
        points = [(step, value) for step, reading in readings if reading and (value := get_metric(reading)) is not None]
        trace = Trace([step for step, _ in points], [float(value) for _, value in points], tone)
        return Chart(title, [trace], marks=training.list_marks(source))

    charts_by_name = {role: build_chart(f"{role} RMS", role, tone, compute_rms) for role, tone in _TONES.items()}
    charts_by_name["update"] = build_chart("update / weight", WEIGHT, "sand", operator.attrgetter("update_ratio"))
    return {name: charts_by_name[name] for name in charts_by_name if charts_by_name[name].traces[0].ys}


def build_readings_table(index: LayerIndex, module: str) -> Table:
    titles = ("elements", "lowest", "highest", "zeros", "non-finite")
    columns = [Column(""), Column("dtype", drop=1), *(Column(title, align_right=True) for title in titles)]
    latest = [reading for role in ROLES if (reading := index.latest[role].get(module))]
    cells = [
        [
            reading.role,
            reading.dtype,
            f"{reading.element_count:,}",
            *(
                formatting.format_number(None if reading.nonfinite_count == reading.element_count else value)
                for value in (reading.minimum, reading.maximum)
            ),
            formatting.format_fraction(reading.zero_count / (reading.element_count or 1)),
            f"{reading.nonfinite_count:,}",
        ]
        for reading in latest
    ]
    return Table(columns, cells)


def _format_rms(reading: LayerReading | None) -> Span:
    return make_span(
        ""
        if reading is None
        else "not finite"
        if reading.nonfinite_count
        else formatting.format_number(compute_rms(reading))
    )


def _format_anomaly(module: ModuleNode, is_collapsed: bool, has_failed: bool) -> Span:
    anomaly = module.worst if is_collapsed else module.anomaly
    # Unless the job has failed, infinities may be a mask or an overflow that GradScaler will skip.
    return (
        make_status_span(FAULT if anomaly.is_nonfinite and has_failed else WARN, anomaly.text)
        if anomaly.text
        else make_span("")
    )


def _draw_heat_map(index: LayerIndex, module: str, role: str, width: int) -> Line:
    low, high = index.get_rms_range(role)
    rms_values = [None if reading is None else compute_rms(reading) for reading in index.get_history(module, role)]
    log_values = [rms if rms is None or rms != rms else math.log(max(rms, low)) for rms in rms_values]
    return formatting.draw_sparkline(
        formatting.resample_values(index.steps, log_values, width), math.log(low), math.log(high), None
    )
