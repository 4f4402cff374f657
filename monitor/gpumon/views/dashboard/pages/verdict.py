"""The post-mortem: the cause, and a section for each kind of evidence."""

from __future__ import annotations

from typing import ClassVar

from gpumon.views.content import cause, report, timeline, training
from gpumon.views.content.blocks import Block
from gpumon.views.dashboard.keys import KeyBinding, bind_horizontal_keys
from gpumon.views.dashboard.pages.page import DocumentPage, PageHost, render_chart_grid
from gpumon.views.drawing import boxes, document
from gpumon.views.drawing.boxes import FRAME_HEIGHT, FRAME_WIDTH
from gpumon.views.styled import ACCENT, BOLD, DIM, Line, join_parts, make_span

_SECTIONS = list(report.EVIDENCE_BUILDERS)
_MIN_SPLIT_WIDTH, _CAUSE_WIDTH = 140, 96
_CHART_HEIGHT = 9
_SOURCE_CONTEXT_LINES = (7, 4, 2, 1, 0)


class VerdictPage(DocumentPage):
    title = "Verdict"
    KEYS: ClassVar[list[KeyBinding]] = [bind_horizontal_keys("Another section", "section"), *DocumentPage.KEYS]

    def __init__(self, controller: PageHost) -> None:
        super().__init__(controller)
        self._section_index = 0
        self._cache_key: object = None

    def move_horizontally(self, offset: int) -> None:
        self.select_section((self._section_index + offset) % len(_SECTIONS))

    def select_section(self, index: int) -> None:
        self._section_index, self.scroll.top = index, 0

    def draw(self, width: int, height: int) -> list[Line]:
        source, section_name = self.source, _SECTIONS[self._section_index]
        is_split = section_name == report.CAUSE and width >= _MIN_SPLIT_WIDTH and source.cause is not None
        main_width = max(_CAUSE_WIDTH, width * 3 // 5) if is_split else width
        # These sections are slow to lay out and change only with the verdict, so their cache key omits the time.
        timestamp = None if section_name in ("Stacks", "Batches", "Parameters") else source.now
        if self._cache_key != (
            cache_key := (section_name, width, height, timestamp, source.verdict, self._get_pending_replay_status())
        ):
            self._cache_key = cache_key
            self.set_blocks(
                self._build_cause_blocks(main_width, height)
                if section_name == report.CAUSE
                else list(report.EVIDENCE_BUILDERS[section_name](source))
            )
        section_tabs = join_parts(
            (
                make_span(
                    f"[{title}]" if title == section_name else title,
                    f"{BOLD} {ACCENT}" if title == section_name else DIM,
                    ("select_section", index),
                )
                for index, title in enumerate(_SECTIONS)
            ),
            "  ",
        )
        footer = [make_span(str(source.bundle_path or ""), DIM)]
        if not is_split:
            return self.render_viewport(section_tabs, width, height, footer)
        return boxes.join_columns(
            self.render_viewport(section_tabs, main_width, height, footer),
            self._render_side_panel(width - main_width, height),
        )

    def _build_cause_blocks(self, width: int, height: int) -> list[Block]:
        """Use the largest source context in `_SOURCE_CONTEXT_LINES` with which the entire cause chain fits."""
        for context_lines in _SOURCE_CONTEXT_LINES:
            blocks = list(cause.build_blocks(self.source, context_lines, self._get_pending_replay_status()))
            if len(document.render_blocks(blocks, width - FRAME_WIDTH)) <= height - FRAME_HEIGHT:
                break
        return blocks

    def _get_pending_replay_status(self) -> str | None:
        source = self.source
        if source.cause is None or source.bundle_path is None or (source.verdict and source.verdict.replay):
            return None
        return "under way" if self.controller.is_replayed_by_monitor() else "not run yet: press r"

    def _render_side_panel(self, width: int, height: int) -> list[Line]:
        trainers = training.list_trainers(self.source)
        timeline_lines = document.render_blocks(timeline.build_summary_blocks(self.source, height), width - FRAME_WIDTH)
        timeline_height = min(len(timeline_lines) + FRAME_HEIGHT, height * 2 // 5) if trainers else height
        charts = (
            training.build_charts(self.source, trainers[0])[: max(1, (height - timeline_height) // _CHART_HEIGHT)]
            if trainers
            else []
        )
        return [
            *(render_chart_grid(charts, width, height - timeline_height, 1) if charts else ()),
            *boxes.render_box(report.TIMELINE.lower(), timeline_lines, width, timeline_height),
        ]
