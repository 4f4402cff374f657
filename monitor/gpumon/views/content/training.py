"""Training step metrics: their charts, and the breakdown of step time by phase."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from gpumon.state import series
from gpumon.state.process import Process
from gpumon.state.verdict import Finding
from gpumon.views.content import formatting, workers
from gpumon.views.content.blocks import Cell, Column, Table
from gpumon.views.content.charts import Chart, Mark, Trace
from gpumon.views.sources.source import Source
from gpumon.views.styled import ACCENT, DIM, FAULT, WARN, make_span

_RECENT_STEPS = 50
_CHARTS: list[tuple[str, int, Callable[[float], str] | None, str]] = [
    ("loss", series.LOSS, None, ACCENT),
    ("gradient norm", series.GRADIENT_NORM, None, "violet"),
    ("learning rate", series.LEARNING_RATE, None, "teal"),
    ("step time", series.SECONDS, formatting.format_seconds, "sand"),
]
_PHASES = [
    ("data wait", series.DATA_SECONDS, "sand"),
    ("forward", series.FORWARD_SECONDS, ACCENT),
    ("backward", series.BACKWARD_SECONDS, "violet"),
    ("update", series.UPDATE_SECONDS, "teal"),
]


class Trainer(NamedTuple):
    """One optimizer of one process."""

    process: Process
    optimizer: str
    rows: list[series.Row]

    @property
    def label(self) -> str:
        return f"{self.optimizer}, {workers.get_process_name(self.process)}"


def list_trainers(source: Source) -> list[Trainer]:
    """Returns the trainers, with the failed one first and then the longest-running ones.

    The sort key is coarse so that the order is stable between dashboard frames.
    """
    all_trainers = [
        Trainer(process, name, steps.rows)
        for process in source.state.processes.values()
        for name, steps in process.series.items()
        if steps.rows
    ]
    max_step = max((trainer.rows[-1][series.STEP] for trainer in all_trainers), default=0)
    latest_time = max((trainer.rows[-1][series.TIME] for trainer in all_trainers), default=0)

    def get_sort_key(trainer: Trainer) -> tuple[bool, bool, bool, int]:
        last_row, process = trainer.rows[-1], trainer.process
        has_failed = source.cause is not None and source.cause.pid == process.pid
        has_ended_earlier = process.end is not None and process.end["time"] < latest_time - 10
        return not has_failed, has_ended_earlier, last_row[series.STEP] < max_step // 2, process.rank or 0

    return sorted(all_trainers, key=get_sort_key)


def list_marks(source: Source) -> list[Mark]:
    warning_steps = [
        Finding.from_json(event["finding"]).step for event in source.state.alerts if not event["withdrawn"]
    ]
    failure_steps = [source.cause.step] if source.cause else []
    return [
        Mark(step, tone)
        for tone, steps in ((WARN, warning_steps), (FAULT, failure_steps))
        for step in steps
        if step is not None
    ]


def build_charts(
    source: Source, trainer: Trainer | None, last_step_count: int | None = None, log: bool | None = None
) -> list[Chart]:
    """Builds the metric charts. `last_step_count` limits them to that number of recent steps."""
    rows = trainer.rows[-(last_step_count or 0) :] if trainer else []
    chart_marks, empty_message = list_marks(source), "not seen" if rows else describe_missing_steps(source)
    return [
        Chart(
            title,
            [Trace(*series.get_column_points(rows, column), tone)],
            unit,
            chart_marks,
            log,
            empty_message=empty_message,
        )
        for title, column, unit, tone in _CHARTS
    ]


def describe_missing_steps(source: Source) -> str:
    processes = source.state.processes.values()
    if processes and not any(process.is_hooked for process in processes):
        return "not seen: the job has no hooks"
    return "no optimizer step yet" if source.is_live and not source.state.end else "no optimizer step was seen"


def build_phase_table(trainer: Trainer | None) -> Table | None:
    """Builds a table of mean phase times over recent steps, in host time. Returns None if no phase was timed."""
    rows = [row for row in _get_recent_rows(trainer) if any(row[column] is not None for _, column, _ in _PHASES)]
    if not rows:
        return None
    parts = [(name, _compute_mean(rows, column), tone) for name, column, tone in _PHASES]
    timed_seconds = sum(seconds or 0 for _, seconds, _ in parts)
    step_seconds = max(_compute_mean(rows, series.SECONDS) or 0, timed_seconds, 1e-9)
    cells: list[list[Cell]] = []
    for name, seconds, tone in [*parts, ("other", step_seconds - timed_seconds, DIM)]:
        percentage = formatting.compute_percent(seconds, step_seconds)
        bar = functools.partial(formatting.draw_gauge, percentage, tone=tone)
        cells.append(
            [
                name,
                bar,
                formatting.format_percent(percentage),
                make_span(formatting.format_optional(seconds, formatting.format_seconds), DIM),
            ]
        )
    columns = [
        Column(""),
        Column("", 4, flexible=True),
        Column("", 4, align_right=True),
        Column("", 8, align_right=True, drop=1),
    ]
    return Table(columns, cells)


def format_hook_overhead(trainer: Trainer | None) -> str | None:
    rows = [row for row in _get_recent_rows(trainer) if row[series.OVERHEAD_SECONDS] is not None]
    hook_seconds, step_seconds = _compute_mean(rows, series.OVERHEAD_SECONDS), _compute_mean(rows, series.SECONDS)
    return (
        None
        if hook_seconds is None or not step_seconds
        else f"{formatting.format_fraction(hook_seconds / step_seconds)} of a step"
    )


def format_step_rate(trainer: Trainer | None) -> str | None:
    seconds = _compute_mean(_get_recent_rows(trainer), series.SECONDS)
    return f"{formatting.format_number(1 / seconds)} steps/s" if seconds else None


def format_loss_scale(trainer: Trainer | None) -> str | None:
    scale = trainer.rows[-1][series.LOSS_SCALE] if trainer else None
    return None if scale is None else f"loss scale {formatting.format_number(scale)}"


def _get_recent_rows(trainer: Trainer | None) -> list[series.Row]:
    return [row for row in trainer.rows[-_RECENT_STEPS:] if row[series.SECONDS]] if trainer else []


def _compute_mean(rows: list[series.Row], column: int) -> float | None:
    values = series.get_column_points(rows, column)[1]
    return sum(values) / len(values) if values else None
