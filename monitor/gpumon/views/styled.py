"""Styled text that is independent of the output format. The terminal, HTML and Markdown each have a renderer for it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from gpumon.util.console import escape_controls

# A tone is a space-separated list of these style names and of the colour names in palette.py.
BOLD, DIM, ACCENT, GOOD, WARN, FAULT = "bold", "dim", "accent", "good", "warn", "fault"
# Each status tone has a symbol, so that colour is never the only indicator of a status.
TONE_SYMBOLS = {GOOD: "●", WARN: "▲", FAULT: "✗"}

# A click action is the name of a method of the page or the controller, followed by its arguments.
ClickAction = tuple[Any, ...]


class Span(NamedTuple):
    text: str
    tone: str
    width: int
    click: ClickAction | None = None


Line = list[Span]
Part = str | Span | Line


def make_span(text: str, tone: str = "", click: ClickAction | None = None) -> Span:
    """Creates a span with the control characters in `text` escaped. All untrusted text must go through here."""
    if not text.isprintable():
        text = escape_controls(text.expandtabs(4))
    return Span(text, tone, len(text) if text.isascii() else cell_len(text), click)


def make_glyph_span(text: str, tone: str = "") -> Span:
    """Creates a span without escaping or measuring `text`, which must hold only printable one-cell characters."""
    return Span(text, tone, len(text))


def make_line(*parts: Part) -> Line:
    spans: Line = []
    for part in parts:
        if isinstance(part, list):
            spans += part
        elif part:
            spans.append(part if isinstance(part, Span) else make_span(part))
    return spans


def make_status_span(tone: str, text: str) -> Span:
    return make_span(f"{TONE_SYMBOLS[tone]} {text}" if tone in TONE_SYMBOLS else text, tone)


def join_parts(parts: Iterable[Part | None], separator: str = " · ") -> Line:
    separator_span = make_span(separator, DIM)
    return make_line(*(item for part in parts if part for item in (separator_span, part)))[1:]


def merge_cells(cells: Iterable[tuple[str, str]]) -> Line:
    """Merges (character, tone) pairs into the minimum number of spans."""
    spans, text, current_tone = [], "", ""
    for character, tone in cells:
        if tone != current_tone and character != " ":
            spans.append(make_glyph_span(text, current_tone))
            text, current_tone = "", tone
        text += character
    return [item for item in (*spans, make_glyph_span(text, current_tone)) if item.text]


def apply_tone(spans: Line, tone: str = "", click: ClickAction | None = None) -> Line:
    return [Span(item.text, f"{item.tone} {tone}", item.width, item.click or click) for item in spans]


def get_plain_text(spans: Sequence[Span]) -> str:
    return "".join([item.text for item in spans])


def get_line_width(spans: Sequence[Span]) -> int:
    return sum([item.width for item in spans])


def take_cells(spans: Line, width: int) -> Line:
    prefix: Line = []
    for item in spans:
        if item.width > width:
            return [*prefix, item._replace(text=set_cell_size(item.text, width), width=width)] if width > 0 else prefix
        prefix.append(item)
        width -= item.width
    return prefix


def skip_cells(spans: Line, start: int) -> Line:
    """Returns `spans` without the first `start` cells."""
    for index, item in enumerate(spans):
        if item.width > start:
            remainder = item.text[len(set_cell_size(item.text, start)) :] if start else item.text
            remainder = (
                " " * (item.width - start - cell_len(remainder)) + remainder
            )  # `start` may split a wide character.
            return [item._replace(text=remainder, width=item.width - start), *spans[index + 1 :]]
        start -= item.width
    return []


def clip_line(spans: Line, width: int) -> Line:
    if get_line_width(spans) <= width:
        return spans
    return [*take_cells(spans, width - 1), make_glyph_span("…", DIM)] if width > 0 else []


def fit_line(spans: Line, width: int, align_right: bool = False) -> Line:
    """Pads or clips `spans` to exactly `width` cells. `align_right` aligns the text to the right."""
    padding = width - get_line_width(spans)
    if padding <= 0:
        return clip_line(spans, width) if padding else spans
    return [make_glyph_span(" " * padding), *spans] if align_right else [*spans, make_glyph_span(" " * padding)]


def justify_line(left: Line, right: Line, width: int) -> Line:
    """Aligns `left` and `right` to the two ends of `width` cells. `left` is clipped first."""
    return [
        *fit_line(left, max(0, width - get_line_width(right) - 1)),
        make_glyph_span(" "),
        *clip_line(right, width - 1),
    ]


def wrap_line(spans: Line, width: int, hanging_indent: int = 0) -> list[Line]:
    lines, width = [], max(width, 4)
    indent = make_glyph_span(" " * min(hanging_indent, width // 4))
    while get_line_width(spans) > width:
        prefix_text = get_plain_text(take_cells(spans, width + 1))
        break_column = cell_len(prefix_text[: prefix_text.rfind(" ")]) if " " in prefix_text[width // 2 :] else None
        first_line = take_cells(spans, break_column or width)
        if break_column is None and first_line[-1].text.endswith(" "):
            first_line = take_cells(spans, width - 1)  # Break before a wide character instead of splitting it.
        lines.append(first_line)
        spans = [indent, *skip_cells(spans, get_line_width(first_line) + (break_column is not None))]
    return [*lines, spans]
