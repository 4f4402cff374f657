"""The dashboard's only widget: displays styled lines, and repaints only the lines that changed."""

from __future__ import annotations

from collections.abc import Mapping

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpumon.views.palette import BACKGROUNDS
from gpumon.views.styled import BOLD, DIM, ClickAction, Line


class _StyleCache(dict[str, Style]):
    """A cache of styles by tone. If a tone names several, the last foreground and the first background apply."""

    def __init__(self, colors: Mapping[str, str] | None) -> None:
        self._colors = colors

    def __missing__(self, tone: str) -> Style:
        names, colors = tone.split(), self._colors
        foreground = next((name for name in reversed(names) if name != BOLD and name not in BACKGROUNDS), "text")
        background = next((name for name in names if name in BACKGROUNDS), "page")
        if colors is None:
            style = Style(
                bold=BOLD in names,
                dim=foreground in (DIM, "rule", "band"),
                reverse=background in ("selected", "marked"),
            )
        else:
            style = Style(color=colors[foreground], bgcolor=colors[background], bold=BOLD in names)
        return self.setdefault(tone, style)


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._styles = _StyleCache(None)

    def set_colors(self, colors: Mapping[str, str] | None) -> None:
        """Set the color palette. `colors=None` disables color."""
        self._styles = _StyleCache(colors)
        self.refresh()

    def set_lines(self, lines: list[Line]) -> None:
        previous_lines, self.lines = self.lines, lines
        changed_rows = [y for y, text in enumerate(lines) if y >= len(previous_lines) or text != previous_lines[y]]
        if changed_rows:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed_rows))

    def render_line(self, y: int) -> Strip:
        spans, styles = self.lines[y] if y < len(self.lines) else [], self._styles
        segments = [Segment(item.text, styles[item.tone]) for item in spans if item.text]
        return Strip(segments, sum([item.width for item in spans])).adjust_cell_length(self.size.width, styles[""])

    def get_click_action(self, x: int, y: int) -> ClickAction | None:
        for item in self.lines[y] if y < len(self.lines) else ():
            if x < item.width:
                return item.click
            x -= item.width
        return None
