"""The GPU list, the details of the selected GPU, and the GPU processes."""

from __future__ import annotations

import dataclasses
import signal
from typing import ClassVar

import psutil

from gpumon.probes.gpu_processes import GpuProcessInfo
from gpumon.views.content import commands, formatting, gpu_users, gpus, host
from gpumon.views.content.blocks import Block, Table
from gpumon.views.dashboard.chrome import Dialog, DialogOption
from gpumon.views.dashboard.cursor import POINTER_WIDTH, Cursor, highlight_row
from gpumon.views.dashboard.keys import KeyBinding, bind_horizontal_keys, bind_key, bind_search_key
from gpumon.views.dashboard.pages.page import (
    TABLE_OVERHEAD,
    DocumentPage,
    ListPage,
    PageHost,
    render_chart_grid,
    render_chart_row,
)
from gpumon.views.drawing import boxes, document, tables
from gpumon.views.drawing.boxes import FRAME_HEIGHT, FRAME_WIDTH
from gpumon.views.styled import ACCENT, DIM, Line, join_parts, make_line, make_span

_MIN_DETAIL_HEIGHT, _FULL_DETAIL_HEIGHT, _MIN_PROCESS_LIST_HEIGHT = 6, 14, 5
_FACTS_WIDTH = 76
_MAX_COMMAND_LENGTH = 200


class GpusPage(ListPage):
    title = "GPUs"
    KEYS: ClassVar[list[KeyBinding]] = [
        bind_horizontal_keys("Another card", "card"),
        bind_key("Enter", ("open_device_details",), "All about this card", "details"),
        bind_key("s", ("cycle_sort_column",), "Sort the processes by the next column (or click its title)", "sort"),
        bind_key("S", ("reverse_order",), "Reverse the order"),
        bind_key("T", ("confirm_signal", signal.SIGTERM), "Send the process SIGTERM, after asking", "terminate"),
        bind_key("K", ("confirm_signal", signal.SIGKILL), "Send the process SIGKILL, after asking"),
        bind_key("I", ("confirm_signal", signal.SIGINT), "Send the process SIGINT, after asking"),
        bind_search_key("the processes"),
    ]

    def __init__(self, controller: PageHost) -> None:
        super().__init__(controller)
        self._device_cursor = Cursor()
        self._sort_column, self._is_reversed = 0, False
        self._selected_process: gpu_users.GpuProcessRow | None = None
        self._sortable_columns: list[int] = [0]

    def move_horizontally(self, offset: int) -> None:
        self.select_device((self._device_cursor.index + offset) % max(1, self._device_cursor.item_count))

    def select_device(self, index: int) -> None:
        self._device_cursor.move(index - self._device_cursor.index)

    def open_device_details(self) -> None:
        state = self.source.state
        if device := self._device_cursor.resolve_selection(gpus.get_devices(state), lambda device: device["index"]):
            blocks: list[Block] = [
                gpus.build_facts(device, state, self.source.get_jobs()),
                *gpus.build_charts(device, state),
            ]
            self.controller.open_overlay(
                DocumentPage(
                    self.controller,
                    f"{_format_device_name(device)}, at {formatting.format_clock_time(self.source.now)}",
                    blocks,
                )
            )

    def sort_by_column(self, column: int) -> None:
        self._sort_column, self._is_reversed = column, column == self._sort_column and not self._is_reversed

    def cycle_sort_column(self) -> None:
        self.sort_by_column(
            next((column for column in self._sortable_columns if column > self._sort_column), self._sortable_columns[0])
        )

    def reverse_order(self) -> None:
        self.sort_by_column(self._sort_column)

    def confirm_signal(self, signal_number: signal.Signals) -> None:
        if (user := self._selected_process) is None:
            self.controller.show_notice("no process is selected")
        elif not self.source.is_local:
            self.controller.show_notice("no signal: these are not processes that this machine runs now")
        elif (owner := self.source.owners.get(user.pid)) is None:
            self.controller.show_notice(f"no signal: pid {user.pid} has ended, or is outside this container")
        else:
            message = f"{owner.user}: {commands.format_full(owner.command)[:_MAX_COMMAND_LENGTH]}"
            option = DialogOption(("y",), "send it", lambda: self._send_signal(owner, signal_number))
            self.controller.open_dialog(Dialog(f"Send {signal_number.name} to pid {user.pid}?", message, [option]))

    def _send_signal(self, owner: GpuProcessInfo, signal_number: signal.Signals) -> None:
        try:
            owner.process.send_signal(signal_number)
            self.controller.show_notice(f"sent {signal_number.name} to pid {owner.process.pid}")
        except psutil.AccessDenied:
            self.controller.show_notice(f"not allowed to signal pid {owner.process.pid}, which is {owner.user}'s")
        except psutil.Error:
            self.controller.show_notice(f"pid {owner.process.pid} had ended already")

    def draw(self, width: int, height: int) -> list[Line]:
        state, devices = self.source.state, gpus.get_devices(self.source.state)
        if (device := self._device_cursor.resolve_selection(devices, lambda device: device["index"])) is None:
            host_height = min(height * 2 // 3, 20)
            message = f"{gpus.describe_missing_gpus(state)}: NVIDIA cards appear here with their processes"
            return [
                *boxes.render_message("GPUs", message, width, height - host_height),
                *render_chart_row(host.build_charts(state), width, host_height),
            ]
        users = self._list_processes()
        list_height = min(len(devices) + TABLE_OVERHEAD, max(TABLE_OVERHEAD + 1, height - _MIN_PROCESS_LIST_HEIGHT))
        available_height = (
            height
            - list_height
            - max(_MIN_PROCESS_LIST_HEIGHT, min(len(users) + TABLE_OVERHEAD, (height - list_height) * 2 // 5))
        )
        detail_height = (
            0
            if available_height < _MIN_DETAIL_HEIGHT
            else min(available_height, max(_FULL_DETAIL_HEIGHT, height * 2 // 5))
        )
        # The host charts get the height that the GPU details and the process list do not need.
        remaining_height = (
            height - list_height - detail_height - max(_MIN_PROCESS_LIST_HEIGHT, len(users) + TABLE_OVERHEAD)
        )
        history_height = min(remaining_height, 12) if remaining_height >= _MIN_DETAIL_HEIGHT else 0
        return [
            *self._render_device_list(devices, width, list_height),
            *(self._render_device_details(device, width, detail_height) if detail_height else ()),
            *self._render_process_list(users, width, height - list_height - detail_height - history_height),
            *(render_chart_row(host.build_charts(state), width, history_height) if history_height else ()),
        ]

    def _render_device_list(self, devices: list[gpus.Gpu], width: int, height: int) -> list[Line]:
        table = gpus.build_table(list(self._device_cursor.update_viewport(devices, height - TABLE_OVERHEAD)))
        inner_width = width - FRAME_WIDTH
        lines = highlight_row(
            tables.render_table(table, inner_width - POINTER_WIDTH),
            self._device_cursor.index,
            self._device_cursor.top,
            inner_width,
            "select_device",
        )
        footer = [make_span(host.format_summary(self.source.state), DIM)], self._device_cursor.render_position()
        return boxes.render_box(
            "GPUs", lines, width, height, [make_span(gpus.format_driver_versions(self.source.state), DIM)], footer
        )

    def _render_device_details(self, device: gpus.Gpu, width: int, height: int) -> list[Line]:
        state = self.source.state
        facts_width = width if width < _FACTS_WIDTH + 36 else _FACTS_WIDTH
        lines = document.render_blocks(
            [gpus.build_facts(device, state, self.source.get_jobs())], facts_width - FRAME_WIDTH
        )
        overflow_hint = (
            [make_span("Enter shows all", DIM, ("open_device_details",))] if len(lines) > height - FRAME_HEIGHT else []
        )
        if (
            facts_width == width and height >= _FULL_DETAIL_HEIGHT - 2
        ):  # Too narrow for two columns: stack the charts below.
            facts = boxes.render_box(
                _format_device_name(device), lines, facts_width, height - _MIN_DETAIL_HEIGHT, footer=([], overflow_hint)
            )
            return [*facts, *render_chart_row(gpus.build_charts(device, state), width, _MIN_DETAIL_HEIGHT)]
        facts = boxes.render_box(_format_device_name(device), lines, facts_width, height, footer=([], overflow_hint))
        if facts_width == width:
            return facts
        column_count = 2 if width - facts_width >= 72 else 1
        charts = gpus.build_charts(device, state)[: column_count * (2 if height >= 10 else 1)]
        return boxes.join_columns(facts, render_chart_grid(charts, width - facts_width, height, column_count))

    def _list_processes(self) -> list[gpu_users.GpuProcessRow]:
        matching_users = [
            user
            for user in gpu_users.iter_process_rows(self.source)
            if self.matches_query(user.pid, user.user, user.command)
        ]
        return gpu_users.sort_rows(matching_users, self._sort_column, self._is_reversed)

    def _render_process_list(self, users: list[gpu_users.GpuProcessRow], width: int, height: int) -> list[Line]:
        self._selected_process = self.cursor.resolve_selection(users, lambda user: (user.gpu, user.pid))
        if not users:
            has_process_list = any(
                device.get("processes") is not None for device in gpus.get_devices(self.source.state)
            )
            message = "No process is on a GPU." if has_process_list else "The driver does not list processes."
            return boxes.render_message("processes", self.get_empty_message(message), width, height)
        title = make_line(make_span("processes", "bold"), make_span(f" {len(users)}", DIM))
        annotation = join_parts(
            [make_span(f"by {gpu_users.COLUMN_TITLES[self._sort_column]}", ACCENT, ("cycle_sort_column",))]
        )
        lines = self.render_list(
            title,
            users,
            self._build_process_table,
            (width, height),
            annotation,
            get_header_action=lambda column: ("sort_by_column", column),
        )
        self._sortable_columns = [item.click[1] for item in lines[1] if item.click] or [0]
        return lines

    def _build_process_table(self, visible_users: list[gpu_users.GpuProcessRow]) -> Table:
        columns, rows = gpu_users.build_table(visible_users)
        arrow = "↓" if gpu_users.is_descending(self._sort_column, self._is_reversed) else "↑"
        sort_column = dataclasses.replace(
            columns[self._sort_column], title=columns[self._sort_column].title + arrow, drop=0
        )
        return Table([*columns[: self._sort_column], sort_column, *columns[self._sort_column + 1 :]], rows)


def _format_device_name(device: gpus.Gpu) -> str:
    return f"GPU {device['index']}  {device.get('name') or ''}".rstrip()
