"""Renders a table in a given width, and drops columns one at a time until it fits."""

from __future__ import annotations

from collections.abc import Callable

from gpumon.views.content.blocks import Table
from gpumon.views.styled import DIM, ClickAction, Line, fit_line, get_line_width, make_glyph_span, make_line, make_span

_COLUMN_GAP = make_glyph_span("  ")
_TEXT_COLUMN_WEIGHT = 3


def render_table(table: Table, width: int, get_header_action: Callable[[int], ClickAction] | None = None) -> list[Line]:
    """Return the header line, followed by one line for each row."""
    header = [
        [make_span(column.title, DIM, get_header_action and get_header_action(index))]
        for index, column in enumerate(table.columns)
    ]
    rows = [[cell if callable(cell) else make_line(cell) for cell in row] for row in (header, *table.rows)]
    preferred_widths = [
        max(column.min_width, *(width if callable(cell := row[index]) else get_line_width(cell) for row in rows))
        for index, column in enumerate(table.columns)
    ]
    widths = _allocate_widths(table, preferred_widths, width)
    lines = []
    for row in rows:
        spans: Line = []
        for index, column_width in widths.items():
            cell = row[index]
            spans += (
                _COLUMN_GAP,
                *fit_line(
                    cell(column_width) if callable(cell) else cell, column_width, table.columns[index].align_right
                ),
            )
        lines.append(spans[1:])
    return lines


def _allocate_widths(table: Table, preferred_widths: list[int], width: int) -> dict[int, int]:
    widths = {
        index: column.min_width if column.flexible else preferred_widths[index]
        for index, column in enumerate(table.columns)
    }

    def get_free_width() -> int:
        return width - sum(widths.values()) - _COLUMN_GAP.width * (len(widths) - 1)

    droppable = sorted(
        (index for index in widths if table.columns[index].drop), key=lambda index: table.columns[index].drop
    )
    while get_free_width() < 0 and droppable:
        del widths[droppable.pop()]
    # Text columns have a higher weight than graphics, which request the full `width`. Size the columns that need the
    # least extra width per weight first, so that the width that they do not use goes to the others.
    weights = {
        index: 1 if preferred_widths[index] == width else _TEXT_COLUMN_WEIGHT
        for index in widths
        if table.columns[index].flexible
    }
    for index in sorted(weights, key=lambda index: (preferred_widths[index] - widths[index]) / weights[index]):
        widths[index] = max(
            1, min(preferred_widths[index], widths[index] + get_free_width() * weights[index] // sum(weights.values()))
        )
        del weights[index]
    return widths
