"""Renders a sequence of blocks as lines, stacked vertically."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpumon.views.content.blocks import Block, Facts, Heading, Listing, Paragraph, Table
from gpumon.views.content.charts import Chart
from gpumon.views.drawing import braille, tables
from gpumon.views.styled import ACCENT, BOLD, DIM, Line, fit_line, make_glyph_span, make_line, make_span, wrap_line

_CHART_HEIGHT = 9


def render_blocks(blocks: Sequence[Block], width: int) -> list[Line]:
    lines: list[Line] = []
    for previous, block in zip([None, *blocks], blocks, strict=False):
        follows_heading = isinstance(previous, Heading) and not isinstance(block, Heading)
        if previous is not None and not follows_heading:
            lines.append([])
        lines += _render_block(block, width)
    return lines


def _render_block(block: Block, width: int) -> Iterator[Line]:
    match block:
        case Heading(text, annotation):
            yield from wrap_line(
                make_line(make_span(text, f"{BOLD} {ACCENT}"), make_span(f"  {annotation}", DIM) if annotation else ""),
                width,
            )
        case Paragraph(text):
            yield from wrap_line(text, width)
        case Facts(rows):
            labels = [make_span(label, DIM) for label, _ in rows]
            indent = min(max((label.width for label in labels), default=0) + 2, width // 2)
            for label, (_, value) in zip(labels, rows, strict=True):
                for index, part in enumerate(wrap_line(make_line(value), width - indent)):
                    yield [*fit_line([] if index else [label], indent - 2), make_glyph_span("  "), *part]
        case Listing(lines, hanging_indent):
            for text in lines:
                yield from wrap_line(text, width, hanging_indent)
        case Table():
            yield from tables.render_table(block, width)[not any(column.title for column in block.columns) :]
        case Chart():
            yield from braille.render_chart(block, width, _CHART_HEIGHT)
