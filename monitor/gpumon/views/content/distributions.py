"""The parameters and entropy over time of each call site that constructs a distribution."""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple

from gpumon.state.events import DistributionEvent
from gpumon.state.process import Process
from gpumon.state.records import Statistics
from gpumon.views.content import formatting, training, workers
from gpumon.views.content.blocks import Cell, Column, Table
from gpumon.views.content.charts import Chart, Trace
from gpumon.views.sources.source import Source
from gpumon.views.styled import ACCENT, DIM, WARN, Line, join_parts, make_span, make_status_span

EMPTY_MESSAGE = "No torch.distributions object has been seen. Policies, VAEs and samplers that build one appear here."
_ENTROPY = "entropy"
_Statistic = Literal["min", "mean", "max"]
_COLUMNS = [
    Column("distribution"),
    Column("built at", 14, flexible=True),
    Column("in", drop=3),
    Column("entropy", 7, align_right=True),
    Column("", 8, flexible=True, drop=2),
    Column("latest parameters", 24, flexible=True),
]


class CallSite(NamedTuple):
    process: Process
    samples: list[DistributionEvent]

    @property
    def name(self) -> str:
        return str(self.samples[-1]["name"])

    @property
    def location(self) -> str:
        return formatting.format_call_site(self.samples[-1]["frames"][:1])


def list_call_sites(source: Source) -> list[CallSite]:
    processes = sorted(source.state.processes.values(), key=workers.get_sort_key)
    return [CallSite(process, samples) for process in processes for samples in process.distributions.values()]


def build_table(call_sites: list[CallSite]) -> Table:
    rows: list[list[Cell]] = []
    for site in call_sites:
        steps, entropies = _get_statistic_series(site, _ENTROPY, "mean")
        parameters = join_parts(
            _format_range(name, statistics) for name, statistics in site.samples[-1]["parameters"].items()
        )
        latest = formatting.format_number(entropies[-1] if entropies else None)
        trend = functools.partial(_draw_sparkline, steps, entropies)
        rows.append(
            [
                site.name,
                site.location,
                make_span(workers.get_process_name(site.process), DIM),
                latest,
                trend,
                parameters,
            ]
        )
    return Table(_COLUMNS, rows)


def build_charts(site: CallSite, source: Source) -> list[Chart]:
    def build_chart(name: str, tone: str) -> Chart:
        traces = [
            Trace(*_get_statistic_series(site, name, "mean"), tone, "mean"),
            Trace(*_get_statistic_series(site, name, "min"), DIM, "min"),
            Trace(*_get_statistic_series(site, name, "max"), DIM, "max"),
        ]
        return Chart(
            name, traces, marks=training.list_marks(source), log=False, empty_message="not known for this distribution"
        )

    return [build_chart(_ENTROPY, "teal"), *(build_chart(name, ACCENT) for name in site.samples[-1]["parameters"])]


def _get_statistic_series(site: CallSite, name: str, statistic: _Statistic) -> tuple[list[float], list[float]]:
    points = [
        (event["step"], event.get("entropy") if name == _ENTROPY else event["parameters"].get(name))
        for event in site.samples
    ]
    present = [(step, statistics) for step, statistics in points if statistics]
    return [step for step, _ in present], [float(statistics[statistic]) for _, statistics in present]


def _format_range(name: str, statistics: Statistics) -> Line:
    low, high = float(statistics["min"]), float(statistics["max"])
    if math.isnan(low) or math.isnan(high):
        return [make_status_span(WARN, f"{name} has NaN")]
    return [
        make_span(f"{name} ", DIM),
        make_span(formatting.format_number(low) + ("" if low == high else f" to {formatting.format_number(high)}")),
    ]


def _draw_sparkline(steps: list[float], values: list[float], width: int) -> Line:
    finite = list(filter(math.isfinite, values))
    return formatting.draw_sparkline(
        formatting.resample_values(steps, values, width), min(finite, default=0), max(finite, default=0), "teal"
    )
