"""The base classes and layout functions of the pages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

from gpumon.views.content.blocks import Block, Table
from gpumon.views.content.charts import Chart
from gpumon.views.dashboard.chrome import Dialog
from gpumon.views.dashboard.cursor import POINTER_WIDTH, Cursor, ScrollState
from gpumon.views.dashboard.keys import KeyBinding, bind_key, bind_search_key
from gpumon.views.drawing import boxes, braille, document, tables
from gpumon.views.drawing.boxes import FRAME_HEIGHT, FRAME_WIDTH
from gpumon.views.sources.source import Source
from gpumon.views.styled import DIM, ClickAction, Line, apply_tone, get_plain_text, make_span

_MIN_CHART_WIDTH = 36
# The rows that a table needs besides its data: the frame and the header line.
TABLE_OVERHEAD = FRAME_HEIGHT + 1


class PageHost(Protocol):
    """The operations that a page needs from the dashboard's controller."""

    source: Source

    def show_notice(self, notice: str) -> None: ...

    def open_dialog(self, dialog: Dialog) -> None: ...

    def open_overlay(self, overlay: DocumentPage) -> None: ...

    def run_in_background[Result](self, task: Callable[[], Result], on_done: Callable[[Result], None]) -> None: ...

    def is_replayed_by_monitor(self) -> bool: ...


class Page:
    """A view of `source`. Each `draw` call renders the entire page at the given size."""

    title = ""
    short_title = ""
    KEYS: ClassVar[list[KeyBinding]] = []

    def __init__(self, controller: PageHost) -> None:
        self.controller, self.source = controller, controller.source
        self.scroll = ScrollState()
        self.query = ""

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def move_rows(self, row_count: int) -> None:
        self.scroll.move(row_count)

    def move_pages(self, page_count: int) -> None:
        self.move_rows(page_count * max(1, self.scroll.height - 1))

    def set_query(self, query: str) -> None:
        self.query = query

    def matches_query(self, *texts: object) -> bool:
        return any(self.query.lower() in str(text).lower() for text in texts if text is not None)

    def get_empty_message(self, default: str) -> str:
        return f"Nothing matches {self.query!r}. Esc clears the search." if self.query else default


class ListPage(Page):
    def __init__(self, controller: PageHost, follows_end: bool = False) -> None:
        super().__init__(controller)
        self.scroll = self.cursor = Cursor(follows_end)

    def select_row(self, index: int) -> None:
        self.move_rows(index - self.cursor.index)

    def render_list[Item](
        self,
        title: str | Line,
        items: Sequence[Item],
        build_table: Callable[[list[Item]], Table],
        size: tuple[int, int],
        annotation: Line | None = None,
        footer: Line | None = None,
        get_header_action: Callable[[int], ClickAction] | None = None,
    ) -> list[Line]:
        width, height = size
        visible_table = build_table(list(self.cursor.update_viewport(items, height - TABLE_OVERHEAD)))
        lines = self.cursor.highlight_selection(
            tables.render_table(visible_table, width - FRAME_WIDTH - POINTER_WIDTH, get_header_action),
            width - FRAME_WIDTH,
        )
        return boxes.render_box(title, lines, width, height, annotation, (footer or [], self.cursor.render_position()))


class DocumentPage(Page):
    """A scrollable, searchable document, displayed over the page that opened it."""

    KEYS: ClassVar[list[KeyBinding]] = [
        bind_search_key("this text"),
        bind_key("n", ("go_to_next_match",), "Go to the next match"),
    ]

    def __init__(self, controller: PageHost, title: str = "", blocks: Sequence[Block] = ()) -> None:
        super().__init__(controller)
        self.title, self._blocks = title or self.title, blocks
        self._layout_cache: tuple[int, list[Line]] = 0, []

    def draw(self, width: int, height: int) -> list[Line]:
        return self.render_viewport(self.title, width, height, [make_span("Esc closes", DIM, ("go_back",))])

    def set_blocks(self, blocks: Sequence[Block]) -> None:
        self._blocks, self._layout_cache = blocks, (0, [])

    def set_query(self, query: str) -> None:
        super().set_query(query)
        self.scroll.top = next((max(0, index - 2) for index in self._find_matching_lines()), self.scroll.top)

    def go_to_next_match(self) -> None:
        match_offsets = [max(0, index - 2) for index in self._find_matching_lines()]
        is_at_end = self.scroll.top + self.scroll.height >= self.scroll.item_count
        later_offsets = [top for top in match_offsets if top > self.scroll.top and not is_at_end]
        self.scroll.top = (later_offsets or match_offsets or [self.scroll.top])[0]

    def render_viewport(self, title: str | Line, width: int, height: int, footer: Line | None = None) -> list[Line]:
        if self._layout_cache[0] != width:
            self._layout_cache = width, document.render_blocks(self._blocks, width - FRAME_WIDTH)
        lines = self.scroll.update_viewport(self._layout_cache[1], height - FRAME_HEIGHT)
        if self.query:
            lines = [
                apply_tone(text, "selected") if self.matches_query(get_plain_text(text)) else text for text in lines
            ]
            footer = [make_span(f"{len(self._find_matching_lines())} lines match; n goes to the next", DIM)]
        return boxes.render_box(title, lines, width, height, footer=(footer or [], self.scroll.render_position()))

    def _find_matching_lines(self) -> list[int]:
        return [
            index
            for index, text in enumerate(self._layout_cache[1])
            if self.query and self.matches_query(get_plain_text(text))
        ]


def render_chart_row(charts: Sequence[Chart], width: int, height: int) -> list[Line]:
    """Render side by side as many of `charts` as fit at `_MIN_CHART_WIDTH` each, and at least one."""
    visible_charts = charts[: max(1, width // _MIN_CHART_WIDTH)]
    widths = boxes.split_evenly(width, len(visible_charts))
    return boxes.join_columns(
        *(
            braille.render_chart(chart, chart_width, height)
            for chart, chart_width in zip(visible_charts, widths, strict=True)
        )
    )


def render_chart_grid(charts: Sequence[Chart], width: int, height: int, column_count: int) -> list[Line]:
    rows = [charts[start : start + column_count] for start in range(0, len(charts), column_count)]
    heights = boxes.split_evenly(height, len(rows))
    return [
        text for row, row_height in zip(rows, heights, strict=True) for text in render_chart_row(row, width, row_height)
    ]


def render_panel(
    title: str | Line, blocks: Sequence[Block], width: int, height: int, annotation: Line | None = None
) -> list[Line]:
    return boxes.render_box(title, document.render_blocks(blocks, width - FRAME_WIDTH), width, height, annotation)
