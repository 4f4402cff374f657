"""Framed boxes, and functions that combine them into layouts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gpumon.views.styled import (
    BOLD,
    DIM,
    Line,
    clip_line,
    fit_line,
    get_line_width,
    get_plain_text,
    make_glyph_span,
    make_span,
    skip_cells,
    take_cells,
    wrap_line,
)

BORDER_TONE = "rule"
# The cells that a frame and its padding occupy.
FRAME_WIDTH, FRAME_HEIGHT = 4, 2


def render_box(
    title: str | Line,
    lines: Sequence[Line],
    width: int,
    height: int,
    annotation: Line | None = None,
    footer: tuple[Line, Line] | None = None,
    tone: str = BORDER_TONE,
) -> list[Line]:
    left, right = make_glyph_span("│ ", tone), make_glyph_span(" │", tone)
    body = [[left, *fit_line(text, width - FRAME_WIDTH), right] for text in fit_to_height(lines, height - FRAME_HEIGHT)]
    top = _render_border(
        "╭╮", [make_span(title, BOLD)] if isinstance(title, str) else title, annotation or [], width, tone
    )
    return [top, *body, _render_border("╰╯", *(footer or ([], [])), width, tone)][:height]


def _render_border(corners: str, left: Line, right: Line, width: int, tone: str) -> Line:
    def pad_label(spans: Line) -> Line:
        return (
            [make_glyph_span("" if get_plain_text(spans).startswith(" ") else " "), *spans, make_glyph_span(" ")]
            if get_plain_text(spans)
            else []
        )

    left, right = pad_label(clip_line(left, width - 6)), pad_label(right)
    right = right if get_line_width(left) + get_line_width(right) <= width - 4 else []
    rule = make_glyph_span("─" * (width - 4 - get_line_width(left) - get_line_width(right)), tone)
    return [make_glyph_span(f"{corners[0]}─", tone), *left, rule, *right, make_glyph_span(f"─{corners[1]}", tone)]


def fit_to_height(lines: Sequence[Line], height: int) -> list[Line]:
    return [*lines[: max(0, height)], *([] for _ in range(height - len(lines)))]


def join_columns(*columns: Sequence[Line]) -> list[Line]:
    """Join `columns` side by side. All must have the same height, and the lines of each the same width."""
    return [list(itertools.chain(*parts)) for parts in zip(*columns, strict=True)]


def split_evenly(total: int, count: int) -> list[int]:
    return [(total + index) // count for index in reversed(range(count))]


def center_text(text: str, width: int, height: int) -> list[Line]:
    lines = wrap_line([make_span(text, DIM)], min(width, 72))
    top_padding: list[Line] = [[]] * ((height - len(lines)) // 2)
    return [*top_padding, *([make_glyph_span(" " * ((width - get_line_width(part)) // 2)), *part] for part in lines)]


def render_message(title: str, text: str, width: int, height: int) -> list[Line]:
    return render_box(title, center_text(text, width - FRAME_WIDTH, height - FRAME_HEIGHT), width, height)


def overlay_centered(lines: list[Line], overlay: list[Line], width: int) -> list[Line]:
    """Draw `overlay` over the center of `lines`."""
    overlay_width = get_line_width(overlay[0])
    top, left = max(0, (len(lines) - len(overlay)) // 2), (width - overlay_width) // 2
    merged_lines = [
        [*fit_line(take_cells(background, left), left), *text, *skip_cells(background, left + overlay_width)]
        for background, text in zip(lines[top:], overlay, strict=False)
    ]
    return [*lines[:top], *merged_lines, *lines[top + len(merged_lines) :]]
