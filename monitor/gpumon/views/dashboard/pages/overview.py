"""The first page: training charts, the step time breakdown, machine usage and the latest alerts."""

from __future__ import annotations

from typing import ClassVar

from gpumon.state.series import EXACT_ROWS
from gpumon.views.content import events, formatting, gpus, host, output, training
from gpumon.views.dashboard.keys import KeyBinding, bind_horizontal_keys, bind_key
from gpumon.views.dashboard.pages.page import Page, PageHost, render_chart_grid
from gpumon.views.drawing import boxes, document, tables
from gpumon.views.drawing.boxes import FRAME_HEIGHT, FRAME_WIDTH
from gpumon.views.styled import DIM, Line, join_parts, make_line, make_span

_WINDOWS = (None, EXACT_ROWS, 100)
_LOG_SCALE_MODES = {None: "where the values call for it", True: "on, where all values are above zero", False: "off"}
_TAIL_BYTES = 16 << 10
_TALL_LAYOUT_HEIGHT, _WIDE_LAYOUT_WIDTH = 28, 120


class OverviewPage(Page):
    title = "Overview"
    KEYS: ClassVar[list[KeyBinding]] = [
        bind_horizontal_keys("Another optimizer or rank", "optimizer"),
        bind_key("w", ("cycle_window",), "Chart the whole run, the last 1,000 steps or the last 100", "window"),
        bind_key("y", ("cycle_scale",), "Log scale: automatic, on or off", "log"),
    ]

    def __init__(self, controller: PageHost) -> None:
        super().__init__(controller)
        self._trainer_index = self._window_index = self._scale_index = 0

    def move_horizontally(self, offset: int) -> None:
        self._trainer_index += offset
        if len(training.list_trainers(self.source)) < 2:
            self.controller.show_notice("there is no other optimizer")

    def cycle_window(self) -> None:
        self._window_index = (self._window_index + 1) % len(_WINDOWS)
        self.controller.show_notice(
            f"the last {step_count:,} steps" if (step_count := _WINDOWS[self._window_index]) else "the whole run"
        )

    def cycle_scale(self) -> None:
        self._scale_index = (self._scale_index + 1) % len(_LOG_SCALE_MODES)
        self.controller.show_notice(f"log scale {list(_LOG_SCALE_MODES.values())[self._scale_index]}")

    def draw(self, width: int, height: int) -> list[Line]:
        trainers = training.list_trainers(self.source)
        trainer = trainers[self._trainer_index % len(trainers)] if trainers else None
        charts = training.build_charts(
            self.source, trainer, _WINDOWS[self._window_index], list(_LOG_SCALE_MODES)[self._scale_index]
        )
        is_tall = height >= _TALL_LAYOUT_HEIGHT
        preferred_height = 5 + len(gpus.get_devices(self.source.state))
        middle_height = max(7, min(preferred_height, height // 3)) if is_tall else 6
        bottom_height = min(10, height // 5) if is_tall else 3
        charts_height = height - middle_height - bottom_height
        left_width, right_width = boxes.split_evenly(width, 2)
        trainer_label = (
            f"{trainer.label} ({self._trainer_index % len(trainers) + 1} of {len(trainers)})"
            if trainer and trainers[1:]
            else ""
        )
        return [
            *render_chart_grid(charts if charts_height >= 10 else charts[:2], width, charts_height, 2),
            *boxes.join_columns(
                self._render_step_panel(trainer, trainer_label, left_width, middle_height),
                self._render_machine_panel(right_width, middle_height),
            ),
            *self._render_bottom_panels(width, bottom_height, is_tall and width >= _WIDE_LAYOUT_WIDTH - 20),
        ]

    def _render_step_panel(
        self, trainer: training.Trainer | None, trainer_label: str, width: int, height: int
    ) -> list[Line]:
        inner_size = width - FRAME_WIDTH, height - FRAME_HEIGHT
        if (table := training.build_phase_table(trainer)) is None:
            lines = boxes.center_text(
                "phases not timed" if trainer else training.describe_missing_steps(self.source), *inner_size
            )
        else:
            lines = document.render_blocks([table], inner_size[0])
        hook_overhead, scale = training.format_hook_overhead(trainer), training.format_loss_scale(trainer)
        footer = (
            make_line((hook_overhead and make_span(f"gpumon's hooks: {hook_overhead}", DIM)) or ""),
            make_line(make_span(scale or "", DIM)),
        )
        return boxes.render_box(
            trainer_label or "where a step goes",
            lines,
            width,
            height,
            [make_span(training.format_step_rate(trainer) or "", DIM)],
            footer,
        )

    def _render_machine_panel(self, width: int, height: int) -> list[Line]:
        state, row_count = self.source.state, height - FRAME_HEIGHT
        if not state.machine_samples:
            return boxes.render_message("machine", gpus.describe_missing_gpus(state), width, height)
        lines = document.render_blocks([host.build_gauges(state, row_count)], width - FRAME_WIDTH)
        if not gpus.get_devices(state):
            lines.append(make_line("GPU  ", make_span(gpus.describe_missing_gpus(state), DIM)))
        monitor_cpu_percent = self.source.monitor_cpu_percent
        footer = (
            []
            if monitor_cpu_percent is None
            else [make_span(f"this monitor: {formatting.format_fraction(monitor_cpu_percent / 100)} of a core", DIM)]
        )
        return boxes.render_box(
            "machine", lines, width, height, [make_span(state.start["host"] if state.start else "", DIM)], (footer, [])
        )

    def _render_bottom_panels(self, width: int, height: int, is_split: bool) -> list[Line]:
        alerts = events.collapse_repeats(events.list_entries(self.source, notable_only=True))
        if is_split:
            left_width, right_width = boxes.split_evenly(width, 2)
            return boxes.join_columns(
                self._render_alerts(alerts, left_width, height), self._render_output(right_width, height)
            )
        if alerts or not self.source.read_output(_TAIL_BYTES):
            return self._render_alerts(alerts, width, height)
        return self._render_output(width, height, [make_span("no alerts", DIM)])

    def _render_alerts(self, alerts: list[events.Entry], width: int, height: int) -> list[Line]:
        if not alerts:
            return boxes.render_message("alerts", "none", width, height)
        visible_alerts = alerts[FRAME_HEIGHT - height :]
        lines = tables.render_table(events.build_table(visible_alerts), width - FRAME_WIDTH)[1:]
        annotation = (
            join_parts([make_span(f"{len(alerts) - len(visible_alerts)} earlier", DIM)])
            if len(alerts) > len(visible_alerts)
            else None
        )
        return boxes.render_box("alerts", lines, width, height, annotation)

    def _render_output(self, width: int, height: int, annotation: Line | None = None) -> list[Line]:
        if not (text := self.source.read_output(_TAIL_BYTES)):
            return boxes.render_message(
                "output", "not kept: gpumon did not start this job" if text is None else "none", width, height
            )
        lines = [output_line.format_line() for output_line in output.parse_output(text)[FRAME_HEIGHT - height :]]
        return boxes.render_box("output", lines, width, height, annotation)
