"""Scroll and selection state for a list that is longer than its panel. Only visible rows are laid out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from gpumon.views.styled import ACCENT, DIM, Line, apply_tone, fit_line, make_glyph_span, make_span


class ScrollState:
    def __init__(self, follows_end: bool = False) -> None:
        self.top, self.height, self.item_count = 0, 1, 0
        self._can_follow = self.is_following = follows_end

    def move(self, row_count: int) -> None:
        max_top = max(0, self.item_count - self.height)
        self.top = min(max(self.top + row_count, 0), max_top)
        self.is_following = self._can_follow and self.top == max_top

    def update_viewport[Item](self, items: Sequence[Item], height: int) -> Sequence[Item]:
        self.item_count, self.height = len(items), max(1, height)
        max_top = max(0, self.item_count - self.height)
        self.top = max_top if self.is_following else min(self.top, max_top)
        return items[self.top : self.top + self.height]

    def render_position(self) -> Line:
        if self.item_count <= self.height:
            return []
        arrows = "↑" * (self.top > 0) + "↓" * (self.top + self.height < self.item_count)
        return [
            make_span(
                f"{arrows} {self.top + 1:,}-{min(self.item_count, self.top + self.height):,} of {self.item_count:,}",
                DIM,
            )
        ]


class Cursor(ScrollState):
    """A selection. After the first `move`, it tracks the selected item when other items are added or removed."""

    def __init__(self, follows_end: bool = False) -> None:
        super().__init__(follows_end)
        self.index = 0
        self._selected_key: Hashable = None
        self._has_moved = False

    def move(self, row_count: int) -> None:
        self.index = min(max(self.index + row_count, 0), max(0, self.item_count - 1))
        self.is_following = self._can_follow and self.index >= self.item_count - 1
        self._selected_key, self._has_moved = None, True

    def set_default_index(self, index: int) -> None:
        """Select `index`, unless the user has already moved the cursor."""
        self.index = self.index if self._has_moved else index

    def resolve_selection[Item](self, items: Sequence[Item], get_key: Callable[[Item], Hashable]) -> Item | None:
        self.item_count = len(items)
        self.index = max(0, self.item_count - 1 if self.is_following else min(self.index, self.item_count - 1))
        if not items:
            return None
        if (
            self._selected_key is not None
            and not self.is_following
            and get_key(items[self.index]) != self._selected_key
        ):
            self.index = next(
                (index for index, item in enumerate(items) if get_key(item) == self._selected_key), self.index
            )
        self._selected_key = get_key(items[self.index]) if self._has_moved else None
        return items[self.index]

    def update_viewport[Item](self, items: Sequence[Item], height: int) -> Sequence[Item]:
        self.top = min(max(self.top, self.index - max(1, height) + 1), self.index)
        return super().update_viewport(items, height)

    def highlight_selection(self, table: list[Line], width: int) -> list[Line]:
        """`table` is the header line and the visible rows. Add a left margin that marks the selected row."""
        return highlight_row(table, self.index, self.top, width, "select_row")


POINTER_WIDTH = 2


def highlight_row(table: list[Line], selected_index: int, top: int, width: int, action: str) -> list[Line]:
    header, *rows = table
    lines = [[make_glyph_span("  "), *header]]
    for index, row in enumerate(rows, top):
        text = fit_line([make_glyph_span("▸ " if index == selected_index else "  ", ACCENT), *row], width)
        lines.append(apply_tone(text, "selected" if index == selected_index else "", (action, index)))
    return lines
