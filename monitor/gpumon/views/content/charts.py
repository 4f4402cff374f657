"""Charts and their reduction to columns. NaN, infinity and constant series of any magnitude are valid input."""

from __future__ import annotations

import bisect
import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpumon.views.content import formatting
from gpumon.views.styled import ACCENT, BOLD, DIM, FAULT, Line, make_line, make_span, make_status_span

# A log scale is selected when the maximum exceeds the median by this factor, which would flatten a linear chart.
_LOG_SCALE_RATIO = 30
_MAX_DIGITS = 8


class Trace(NamedTuple):
    # The x values are in ascending order.
    xs: Sequence[float]
    ys: Sequence[float]
    tone: str = ACCENT
    label: str = ""


class Mark(NamedTuple):
    x: float
    tone: str


@dataclasses.dataclass
class Chart:
    title: str
    # The first trace is the primary one, whose last value is in the headline.
    traces: Sequence[Trace]
    # Formats a value with its unit. None formats a plain number.
    unit: Callable[[float], str] | None = None
    marks: Sequence[Mark] = ()
    # Whether to use a log scale. None selects the scale from the values.
    log: bool | None = None
    limits: tuple[float, float] | None = None
    x_label: Callable[[float], str] = "step {:,.0f}".format
    empty_message: str = "no steps yet"

    def format_value(self, value: float) -> str:
        return self.unit(value) if self.unit and math.isfinite(value) else formatting.format_number(value)

    def format_headline(self) -> Line:
        if not (self.traces and self.traces[0].ys):
            return [make_span(self.title, BOLD)]
        main, last = self.traces[0], self.traces[0].ys[-1]
        value = (
            make_span(self.format_value(last), f"{main.tone} {BOLD}")
            if math.isfinite(last)
            else make_status_span(FAULT, self.format_value(last))
        )
        return make_line(make_span(self.title, BOLD), " ", value)

    def format_legend(self) -> Line:
        labelled = [trace for trace in self.traces if trace.label and trace.ys]
        return make_line(*(make_span(f" {trace.label}", trace.tone or DIM) for trace in labelled))


class Bar(NamedTuple):
    """The minimum, median and maximum of the finite values in one column, as heights from 0 to 1."""

    column: int
    low: float
    median: float
    high: float
    # This is False after a non-finite value, so that the line has a gap there.
    is_connected: bool


class Plot:
    def __init__(self, chart: Chart, columns: int) -> None:
        self.chart, self._column_count = chart, columns
        traces = [trace for trace in chart.traces if trace.ys]
        self.first_x = min((trace.xs[0] for trace in traces), default=0)
        self.last_x = max((trace.xs[-1] for trace in traces), default=0)
        self.is_empty = not traces
        # The tone of the most severe mark in each column.
        self.marks = {self._get_column(mark.x): mark.tone for mark in self._get_visible_marks()}
        self.nonfinite_columns: set[int] = set()
        reduced = [(trace.tone, self._reduce_trace(trace)) for trace in traces]
        bars = [bar for _, trace_bars in reduced for bar in trace_bars]
        self.has_values = bool(bars)
        self.low, self.high = chart.limits or (
            min((bar.low for bar in bars), default=0.0),
            max((bar.high for bar in bars), default=0.0),
        )
        use_log_scale = chart.log
        if use_log_scale is None:
            use_log_scale = bool(bars) and self.high > _LOG_SCALE_RATIO * statistics.median_low(
                bar.median for bar in bars
            )
        self.is_log = use_log_scale and self.low > 0
        to_height = self._make_scale()
        self.bars = [
            (
                tone,
                [
                    Bar(bar.column, to_height(bar.low), to_height(bar.median), to_height(bar.high), bar.is_connected)
                    for bar in trace_bars
                ],
            )
            for tone, trace_bars in reduced
        ]

    def format_labels(self, heights: Sequence[float]) -> list[str]:
        """Returns an axis label for each of `heights`, with enough digits to distinguish different values."""
        values = [self._invert_scale(height) for height in heights]
        if self.chart.unit is not None:
            return [self.chart.unit(value) for value in values]
        for digits in range(3 if self.low == self.high else 2, _MAX_DIGITS):
            texts = [formatting.format_number(value, digits) for value in values]
            if len(set(texts)) == len(set(values)):
                break
        return texts

    def _get_visible_marks(self) -> list[Mark]:
        # A step that failed before its update has no data point, so its mark is at `last_x + 1`.
        visible = [mark for mark in self.chart.marks if self.first_x <= mark.x <= self.last_x + 1]
        return sorted(visible, key=lambda mark: mark.tone == FAULT)

    def _get_column(self, x: float) -> int:
        fraction = (x - self.first_x) / (self.last_x - self.first_x) if self.last_x > self.first_x else 1
        return min(max(int(fraction * (self._column_count - 1) + 0.5), 0), self._column_count - 1)

    def _reduce_trace(self, trace: Trace) -> list[Bar]:
        bars, start, is_connected = [], 0, False
        x_per_column = (self.last_x - self.first_x) / max(1, self._column_count - 1)
        while start < len(trace.ys):
            column = self._get_column(trace.xs[start])
            stop = bisect.bisect_left(trace.xs, self.first_x + (column + 0.5) * x_per_column, start + 1)
            values, start = trace.ys[start:stop], stop
            finite = sorted(values if math.isfinite(sum(values)) else filter(math.isfinite, values))
            if len(finite) < len(values):
                self.nonfinite_columns.add(column)
            if finite:
                bars.append(Bar(column, finite[0], finite[len(finite) // 2], finite[-1], is_connected))
            is_connected = math.isfinite(values[-1])
        return bars

    def _make_scale(self) -> Callable[[float], float]:
        # Linear values are halved so that the difference of two very large values does not overflow.
        transform: Callable[[float], float] = math.log if self.is_log else lambda value: value / 2
        bottom, extent = transform(self.low), transform(self.high) - transform(self.low)
        return lambda value: min(max((transform(value) - bottom) / extent, 0.0), 1.0) if extent > 0 else 0.5

    def _invert_scale(self, height: float) -> float:
        if self.low == self.high:
            return self.low
        if self.is_log:
            return math.pow(self.low, 1 - height) * math.pow(self.high, height)
        return self.low * (1 - height) + self.high * height
