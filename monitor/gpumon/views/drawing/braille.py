"""Renders a chart in braille dots: a line through each column's median, over a dimmer band from minimum to maximum."""

from __future__ import annotations

from gpumon.views.content.charts import Bar, Chart, Plot
from gpumon.views.drawing.boxes import center_text, render_box
from gpumon.views.styled import DIM, FAULT, TONE_SYMBOLS, Line, make_glyph_span, make_line, make_span, merge_cells

_DOT_COLUMNS_PER_CELL, _DOT_ROWS_PER_CELL = 2, 4
_DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
# The bit mask of a vertical stroke within one cell, indexed by dot column, top dot and bottom dot.
_STROKE_MASKS = [[[sum(side[top : bottom + 1]) for bottom in range(4)] for top in range(4)] for side in _DOT_BITS]
_BLANK_BRAILLE = 0x2800
_GUTTER_WIDTH = 8

DotMasks = dict[tuple[int, int], int]


def render_chart(chart: Chart, width: int, height: int) -> list[Line]:
    inner_width, row_count = width - 4, max(1, height - 2)
    gutter_width = _GUTTER_WIDTH if inner_width >= 3 * _GUTTER_WIDTH else 0
    column_count = max(1, inner_width - gutter_width)
    plot = Plot(chart, column_count * _DOT_COLUMNS_PER_CELL)
    if plot.is_empty:
        return render_box(
            chart.format_headline(), center_text(chart.empty_message, inner_width, row_count), width, height
        )
    labels = _build_y_labels(plot, row_count)
    if gutter_width and (label_width := max(map(len, labels)) + 1) > gutter_width:
        gutter_width, column_count = label_width, max(1, inner_width - label_width)
        plot = Plot(chart, column_count * _DOT_COLUMNS_PER_CELL)
    lines = [
        [make_glyph_span(f"{label} ".rjust(gutter_width) if gutter_width else "", DIM), *merge_cells(cells)]
        for label, cells in zip(labels, _rasterize_plot(plot, column_count, row_count), strict=True)
    ]
    annotation = make_line(chart.format_legend(), make_span(" log", DIM) if plot.is_log else "")
    x_labels = [make_span(chart.x_label(plot.first_x), DIM)], [make_span(chart.x_label(plot.last_x), DIM)]
    return render_box(chart.format_headline(), lines, width, height, annotation, x_labels)


def _build_y_labels(plot: Plot, row_count: int) -> list[str]:
    if not plot.has_values:
        label_rows = []
    elif plot.low == plot.high:
        label_rows = [round((row_count * _DOT_ROWS_PER_CELL - 1) / 2) // _DOT_ROWS_PER_CELL]
    else:
        label_rows = sorted({0, row_count - 1, *([row_count // 2] if row_count > 5 else [])})
    label_by_row = dict(
        zip(label_rows, plot.format_labels([1 - row / max(1, row_count - 1) for row in label_rows]), strict=True)
    )
    return [label_by_row.get(row, "") for row in range(row_count)]


def _rasterize_plot(plot: Plot, column_count: int, row_count: int) -> list[list[tuple[str, str]]]:
    cells = [[(" ", "")] * column_count for _ in range(row_count)]
    marks = {column // _DOT_COLUMNS_PER_CELL: tone for column, tone in plot.marks.items()}
    for column, tone in marks.items():
        for row in cells:
            row[column] = "┊", tone
    layers = [(tone, *_rasterize_bars(bars, row_count)) for tone, bars in reversed(plot.bars)]
    for tone, dots in [
        *(("band", band_dots) for _, band_dots, _ in layers),
        *((tone, median_dots) for tone, _, median_dots in layers),
    ]:
        for (row_index, column), bits in dots.items():
            cells[row_index][column] = chr(_BLANK_BRAILLE + bits), tone
    for column, tone in (marks | {column // _DOT_COLUMNS_PER_CELL: FAULT for column in plot.nonfinite_columns}).items():
        cells[0][column] = TONE_SYMBOLS[tone], tone
    return cells


def _rasterize_bars(bars: list[Bar], row_count: int) -> tuple[DotMasks, DotMasks]:
    band_dots: DotMasks = {}
    median_dots: DotMasks = {}
    max_y = row_count * _DOT_ROWS_PER_CELL - 1
    previous = None
    for column, low, median, high, is_connected in bars:
        y = round((1 - median) * max_y)
        if high > low:
            _draw_stroke(band_dots, column, round((1 - high) * max_y), round((1 - low) * max_y))
        last_column, last_y = previous if previous and is_connected else (column, y)
        if column == last_column:
            _draw_stroke(median_dots, column, y, y)
        start_y, slope = last_y, (y - last_y) / max(1, column - last_column)
        for dot_column in range(last_column + 1, column + 1):
            next_y = round(start_y + slope * (dot_column - last_column))
            stroke_start = last_y + (next_y > last_y) - (next_y < last_y)
            _draw_stroke(median_dots, dot_column, min(stroke_start, next_y), max(stroke_start, next_y))
            last_y = next_y
        previous = column, y
    return band_dots, median_dots


def _draw_stroke(dots: DotMasks, column: int, top: int, bottom: int) -> None:
    strokes, cell_column = _STROKE_MASKS[column & 1], column >> 1
    first_row, last_row = top >> 2, bottom >> 2
    for row in range(first_row, last_row + 1):
        bits = strokes[top & 3 if row == first_row else 0][bottom & 3 if row == last_row else 3]
        dots[row, cell_column] = dots.get((row, cell_column), 0) | bits
