"""Formats numbers, times and one-line graphics. None is a missing value and is never drawn as zero."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Callable, Sequence

from gpumon.state.records import Frame
from gpumon.util import units
from gpumon.views.styled import ACCENT, FAULT, TONE_SYMBOLS, Line, make_glyph_span, merge_cells
from gpumon_hooks.formats import frames

UNKNOWN = "–"
SPARKLINE_LEVELS = "▁▂▃▄▅▆▇"  # The full block is omitted so that adjacent rows do not touch.


def format_number(value: float | str | None, digits: int = 3) -> str:
    if value is None:
        return UNKNOWN
    value = float(value)
    if math.isnan(value):
        return "NaN"
    if 10**digits <= abs(value) < 1e6:
        return f"{value:.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value + 0:.{digits}g}")


def format_optional[T](value: T | None, formatter: str | Callable[[T], str] = "{}") -> str:
    return UNKNOWN if value is None else formatter(value) if callable(formatter) else formatter.format(value)


def format_percent(value: float | None) -> str:
    return format_optional(value, "{:.0f}%")


def format_fraction(fraction: float) -> str:
    """Formats `fraction` as a percentage, with one decimal near 0% and 100% so that it is not rounded to either."""
    return f"{fraction:.1%}" if 0 < fraction < 0.1 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def compute_percent(used: float | None, total: float | None) -> float | None:
    return 100 * used / total if used is not None and total else None


def format_memory_usage(used: float | None, total: float | None) -> str:
    if used is None or not total:
        return UNKNOWN
    amount, unit = units.format_size(total).split()
    return f"{used / units.parse_size(f'1{unit}'):.1f}/{amount.removesuffix('.0')} {unit}"


def format_seconds(value: float) -> str:
    if not math.isfinite(value):
        return format_number(value)
    return "1.0 s" if 0.9995 <= value < 1 else units.format_duration(max(0.0, value))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_clock_time(timestamp: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(timestamp))


def format_location(file: str, line_number: int | None) -> str:
    return os.path.basename(file) + ("" if line_number is None else f":{line_number}")


def format_call_site(stack: Sequence[Frame]) -> str:
    """Returns "file:line" for the blamed frame of `stack`, or for the innermost frame if none is blamed."""
    frame = frames.find_blamed(stack) or (stack[-1] if stack else None)
    return format_location(frame[0], frame[1]) if frame else ""


def draw_gauge(percentage: float | None, width: int, tone: str = ACCENT) -> Line:
    filled = round(min(max(percentage or 0, 0), 100) / 100 * width)
    return [
        make_glyph_span("━" * filled, tone),
        make_glyph_span(("┄" if percentage is None else "─") * (width - filled), "rule"),
    ]


def resample_values(steps: Sequence[float], values: Sequence[float | None], width: int) -> list[float | None]:
    """Resamples `values` to `width` cells, spaced evenly by step.

    A cell takes the maximum of its values, where non-finite ranks highest. An empty cell repeats the previous value.
    """
    buckets: list[list[float]] = [[] for _ in range(width)]
    for step, value in zip(steps, values, strict=True):
        if value is not None:
            fraction = (step - steps[0]) / max(steps[-1] - steps[0], 1)
            buckets[min(max(int(fraction * width), 0), width - 1)].append(value)
    cells, previous = [], None
    for bucket in buckets:
        cells.append(max(bucket, key=lambda value: value if math.isfinite(value) else math.inf) if bucket else previous)
        previous = bucket[-1] if bucket else previous
    return cells


def draw_sparkline(values: Sequence[float | None], low: float, high: float, tone: str | None = ACCENT) -> Line:
    """Draws one bar per value, scaled from `low` to `high`. If `tone` is None, the colour also encodes the value."""

    def draw_cell(value: float | None) -> tuple[str, str]:
        if value is None:
            return " ", ""
        if not math.isfinite(value):
            return TONE_SYMBOLS[FAULT], FAULT
        height = (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5
        level = int(min(max(height, 0), 0.999) * len(SPARKLINE_LEVELS))
        return SPARKLINE_LEVELS[level], tone or f"heat{level}"

    return merge_cells(map(draw_cell, values))
