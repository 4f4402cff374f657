"""The job's output."""

from __future__ import annotations

from typing import ClassVar

from gpumon.util import units
from gpumon.views.content import formatting, output
from gpumon.views.dashboard.cursor import ScrollState
from gpumon.views.dashboard.keys import MAX_ROW_OFFSET, KeyBinding, bind_horizontal_keys, bind_key, bind_search_key
from gpumon.views.dashboard.pages.page import Page, PageHost
from gpumon.views.drawing import boxes
from gpumon.views.drawing.boxes import FRAME_HEIGHT
from gpumon.views.styled import DIM, Line, make_line, make_span, skip_cells

# Follow mode reads a short tail, because it reads every second. Scrolling back or searching reads more, once.
_FOLLOW_TAIL_BYTES, _SEARCH_TAIL_BYTES = 64 << 10, 512 << 10
_HORIZONTAL_SCROLL_COLUMNS = 20


class OutputPage(Page):
    title = "Output"
    KEYS: ClassVar[list[KeyBinding]] = [
        bind_search_key("the output"),
        bind_horizontal_keys("Scroll sideways", "sideways"),
        bind_key("f", ("toggle_folding",), "Fold or unfold repeats", "fold"),
    ]

    def __init__(self, controller: PageHost) -> None:
        super().__init__(controller)
        self.scroll = ScrollState(follows_end=True)
        self._is_folded, self._column_offset = True, 0
        self._text: str | None = None
        self._max_bytes = 0
        self._all_lines: list[output.OutputLine] = []
        self._filtered_lines: list[output.OutputLine] = []

    def move_horizontally(self, offset: int) -> None:
        self._column_offset = max(0, self._column_offset + offset * _HORIZONTAL_SCROLL_COLUMNS)

    def move_rows(self, row_count: int) -> None:
        if row_count < 0 and self.scroll.is_following:
            self._read_output(_SEARCH_TAIL_BYTES)
            self.scroll.update_viewport(self._filtered_lines, self.scroll.height)
        self.scroll.move(row_count)

    def toggle_folding(self) -> None:
        self._is_folded, self._text = not self._is_folded, None
        self._read_output(self._max_bytes)

    def set_query(self, query: str) -> None:
        self.query = query
        if self._max_bytes != _SEARCH_TAIL_BYTES:
            self._read_output(_SEARCH_TAIL_BYTES)
        self._filter_lines()
        self.scroll.move(MAX_ROW_OFFSET)

    def draw(self, width: int, height: int) -> list[Line]:
        # The text is not reloaded while the user has scrolled up or has a search query, so that it does not shift.
        is_following = self.scroll.is_following and not self.query
        if is_following:
            self._read_output(_FOLLOW_TAIL_BYTES)
        if not self._filtered_lines:
            message = (
                output.NOT_CAPTURED_MESSAGE
                if self._text is None
                else self.get_empty_message("The job has printed nothing.")
            )
            return boxes.render_message("output", message, width, height)
        visible_lines = self.scroll.update_viewport(self._filtered_lines, height - FRAME_HEIGHT)
        lines = [
            skip_cells(self._highlight_match(output_line.format_line()), self._column_offset)
            for output_line in visible_lines
        ]
        is_truncated = len(self._text or "") > 0.9 * self._max_bytes and not is_following
        extent = f" in the last {units.format_size(self._max_bytes)}" if is_truncated else ""
        if self.query:
            annotation = f"{formatting.format_count(len(self._filtered_lines), 'line')} found{extent}"
        else:
            annotation = (
                f"held{extent}; End follows again" if not is_following else "following" if self.source.is_live else ""
            )
        footer = (
            [make_span(str(self.source.log_path or ""), DIM)],
            [] if is_following else self.scroll.render_position(),
        )
        return boxes.render_box("output", lines, width, height, [make_span(annotation, DIM)], footer)

    def _read_output(self, max_bytes: int) -> None:
        text, self._max_bytes = self.source.read_output(max_bytes), max_bytes
        if text != self._text:
            self._text, self._all_lines = text, output.parse_output(text or "", self._is_folded)
            self._filter_lines()

    def _filter_lines(self) -> None:
        query = self.query.lower()
        self._filtered_lines = (
            [output_line for output_line in self._all_lines if query in output_line.text.lower()]
            if query
            else self._all_lines
        )

    def _highlight_match(self, spans: Line) -> Line:
        if not self.query or not spans or (start := spans[0].text.lower().find(self.query.lower())) < 0:
            return spans
        text, stop = spans[0].text, start + len(self.query)
        return make_line(text[:start], make_span(text[start:stop], "selected bold accent"), text[stop:], spans[1:])
