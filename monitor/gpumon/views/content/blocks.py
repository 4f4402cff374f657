"""The block types that make up a view or a report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpumon.views.content.charts import Chart
from gpumon.views.styled import DIM, Line, Part, make_line, make_span

# A callable cell draws a graphic, such as a gauge, and receives the width of its column.
Cell = Part | Callable[[int], Line]
_DEFAULT_GRAPHIC_WIDTH = 40


class Heading(NamedTuple):
    text: str
    subtitle: str = ""


class Paragraph(NamedTuple):
    text: Line


class Facts(NamedTuple):
    rows: Sequence[tuple[str, Part]]


class Listing(NamedTuple):
    """Preformatted lines, such as source code or a stack."""

    lines: Sequence[Line]
    # The indent of the continuation lines of a wrapped line.
    hanging_indent: int = 8


@dataclasses.dataclass(frozen=True)
class Column:
    title: str
    # The minimum width in cells. A column that is not `flexible` grows to fit its widest cell.
    min_width: int = 0
    align_right: bool = False
    flexible: bool = False
    # In a narrow terminal, the column with the highest value is dropped first. 0 means never drop.
    drop: int = 0


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]


Block = Heading | Paragraph | Facts | Listing | Table | Chart


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]


def make_note(text: str) -> Paragraph:
    """Returns a dimmed paragraph, used to report missing or omitted data."""
    return Paragraph([make_span(text, DIM)])


def render_cell(cell: Cell, width: int = _DEFAULT_GRAPHIC_WIDTH) -> Line:
    return cell(width) if callable(cell) else make_line(cell)
