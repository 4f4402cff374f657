"""Renders a chart as inline SVG."""

from __future__ import annotations

from html import escape

from gpumon.views.content.charts import Bar, Chart, Plot
from gpumon.views.styled import FAULT, TONE_SYMBOLS

_WIDTH, _HEIGHT = 520, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 510, 18, 166
_COLUMN_COUNT = 150
_GRID_HEIGHTS = (0.0, 0.5, 1.0)


def render_chart(chart: Chart) -> str:
    plot = Plot(chart, _COLUMN_COUNT)
    elements = (
        [_render_text(_WIDTH / 2, _HEIGHT / 2, chart.empty_message, "middle")]
        if plot.is_empty
        else _render_elements(plot)
    )
    label = escape(chart.title)
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(elements)}</svg>'


def _render_elements(plot: Plot) -> list[str]:
    elements = []
    heights = (_GRID_HEIGHTS if plot.low < plot.high else (0.5,)) if plot.has_values else ()
    for height, label in zip(heights, plot.format_labels(heights), strict=True):
        elements += [
            f'<path class="rule" d="M{_LEFT} {_scale_y(height)}H{_RIGHT}"/>',
            _render_text(_LEFT - 8, _scale_y(height) + 4, label, "end"),
        ]
    elements += [
        _render_text(_LEFT, _HEIGHT - 6, plot.chart.x_label(plot.first_x), "start"),
        _render_text(_RIGHT, _HEIGHT - 6, plot.chart.x_label(plot.last_x), "end"),
        _render_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "log scale" if plot.is_log else "", "middle"),
    ]
    for tone, bars in reversed(plot.bars):
        band = "".join(
            f"M{_scale_x(bar.column)} {_scale_y(bar.low)}V{_scale_y(bar.high)}" for bar in bars if bar.high > bar.low
        )
        elements += [
            f'<path class="{tone} spread" d="{band}"/>',
            f'<path class="{tone} trace" d="{_build_median_path(bars)}"/>',
        ]
    for column, tone in (dict.fromkeys(plot.nonfinite_columns, FAULT) | plot.marks).items():
        if column in plot.marks:
            elements.append(f'<path class="{tone} mark" d="M{_scale_x(column)} {_TOP}V{_BOTTOM}"/>')
        elements.append(_render_text(_scale_x(column), _TOP - 5, TONE_SYMBOLS[tone], "middle", tone))
    return elements


def _build_median_path(bars: list[Bar]) -> str:
    # The zero-length segment `h0` makes an isolated point visible.
    return "".join(
        f"{'L' if bar.is_connected and index else 'M'}{_scale_x(bar.column)} {_scale_y(bar.median)}h0"
        for index, bar in enumerate(bars)
    )


def _scale_x(column: int) -> float:
    return round(_LEFT + column * (_RIGHT - _LEFT) / (_COLUMN_COUNT - 1), 1)


def _scale_y(height: float) -> float:
    return round(_BOTTOM - height * (_BOTTOM - _TOP), 1)


def _render_text(x: float, y: float, text: str, anchor: str, tone: str = "dim") -> str:
    return f'<text class="{tone}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
