"""The event list, in chronological order."""

from __future__ import annotations

from typing import ClassVar

from gpumon.views.content import events, formatting
from gpumon.views.content.blocks import Block, Listing
from gpumon.views.dashboard.keys import KeyBinding, bind_key, bind_search_key
from gpumon.views.dashboard.pages.page import DocumentPage, ListPage, PageHost, render_panel
from gpumon.views.drawing import boxes
from gpumon.views.styled import DIM, Line, make_span

_MAX_LINES = 200


class EventsPage(ListPage):
    title = "Events"
    KEYS: ClassVar[list[KeyBinding]] = [
        bind_key("Enter", ("open_event",), "Read the whole event", "read"),
        bind_key("a", ("toggle_notable_filter",), "Show all, or only alerts and errors", "alerts only"),
        bind_key("f", ("toggle_folding",), "Fold or unfold repeats", "fold"),
        bind_search_key("the events"),
    ]

    def __init__(self, controller: PageHost) -> None:
        super().__init__(controller, follows_end=True)
        self._is_folded, self._only_notable = True, False
        self._selected_entry: events.Entry | None = None

    def toggle_folding(self) -> None:
        self._is_folded = not self._is_folded

    def toggle_notable_filter(self) -> None:
        self._only_notable = not self._only_notable

    def open_event(self) -> None:
        if self._selected_entry is not None:
            self.controller.open_overlay(
                DocumentPage(
                    self.controller, _format_title(self._selected_entry), _build_detail_blocks(self._selected_entry)
                )
            )

    def draw(self, width: int, height: int) -> list[Line]:
        entries = events.list_entries(self.source, self._only_notable)
        entries = (
            [entry for entry in entries if self.matches_query(entry.subject, entry.text, *entry.details)]
            if self.query
            else entries
        )
        entries = events.collapse_repeats(entries) if self._is_folded else entries
        title = "alerts and errors" if self._only_notable else "events"
        self._selected_entry = entry = self.cursor.resolve_selection(entries, lambda entry: (entry.time, entry.text))
        if entry is None:
            return boxes.render_message(
                title,
                self.get_empty_message("None." if self.source.has_job else "No Xid event has been seen."),
                width,
                height,
            )
        detail_height = min(max(height // 4, 5), 9) if height >= 15 else 0
        annotation = [make_span("repeats folded" if self._is_folded else "", DIM)]
        return [
            *self.render_list(title, entries, events.build_table, (width, height - detail_height), annotation),
            *render_panel(_format_title(entry), _build_detail_blocks(entry), width, detail_height),
        ]


def _format_title(entry: events.Entry) -> str:
    return f"{formatting.format_clock_time(entry.time)}  {entry.subject}"


def _build_detail_blocks(entry: events.Entry) -> list[Block]:
    text_lines = [[make_span(text)] for text in entry.text.split("\n")[:_MAX_LINES]]
    return [Listing([*text_lines, *([make_span(text, DIM)] for text in entry.details)])]
