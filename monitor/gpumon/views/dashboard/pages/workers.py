"""The process and thread tree, with a stack on demand."""

from __future__ import annotations

import functools
from typing import ClassVar

from gpumon.redaction.masker import Masker
from gpumon.state.source_files import read_source
from gpumon.views.content import formatting, ranks, stacks, workers
from gpumon.views.content.blocks import Block, Table, make_note
from gpumon.views.dashboard.keys import KeyBinding, bind_key, bind_search_key
from gpumon.views.dashboard.pages.page import TABLE_OVERHEAD, DocumentPage, ListPage, PageHost, render_panel
from gpumon.views.drawing import boxes
from gpumon.views.styled import DIM, Line, make_span

_DETAIL_HEIGHT = 5


class WorkersPage(ListPage):
    title = "Workers"
    KEYS: ClassVar[list[KeyBinding]] = [
        bind_key("Enter", ("open_stack",), "Read the stack, which stops the process for a moment", "stack"),
        bind_key("a", ("toggle_ended",), "Show all, or only those that run or have failed", "ended"),
        bind_search_key("the processes and threads"),
    ]

    def __init__(self, controller: PageHost) -> None:
        super().__init__(controller)
        self._shows_ended = True

    def toggle_ended(self) -> None:
        self._shows_ended = not self._shows_ended
        self.controller.show_notice("showing all" if self._shows_ended else "hiding those that ended well")

    def open_stack(self) -> None:
        if (worker := self._filter_and_select(workers.list_workers(self.source.state))[1]) is None:
            return
        overlay = DocumentPage(
            self.controller, f"{worker.name}, pid {worker.process.pid}", [make_note("reading the stack…")]
        )
        self.controller.open_overlay(overlay)
        is_local = self.source.is_local and workers.is_on_first_node(worker.process, self.source.state)
        if is_local and worker.process.end is None:
            self.controller.run_in_background(functools.partial(_read_live_stack, worker), overlay.set_blocks)
        else:
            snapshots = [
                snapshot
                for snapshot in self.source.get_evidence().stacks
                if stacks.is_process_snapshot(snapshot, worker.process)
            ]
            saved_blocks = [
                block for snapshot in snapshots for block in stacks.build_snapshot_blocks(snapshot, self.source)
            ]
            overlay.set_blocks(
                saved_blocks or [make_note("It is not running on this machine now, and no stack of it was saved.")]
            )

    def draw(self, width: int, height: int) -> list[Line]:
        all_workers = workers.list_workers(self.source.state)
        visible_workers, worker = self._filter_and_select(all_workers)
        if worker is None:
            message = "All have ended; a shows them." if all_workers else "No Python process has reported."
            return boxes.render_message("processes", self.get_empty_message(message), width, height)
        processes = self.source.state.processes.values()
        ended_count = sum(process.end is not None for process in processes)
        annotation = [
            make_span(
                formatting.format_count(len(processes), "process") + (f", {ended_count} ended" if ended_count else ""),
                DIM,
            )
        ]
        detail_height = _DETAIL_HEIGHT if height >= 3 * _DETAIL_HEIGHT else 0
        summary_lines = [*_render_summary("ranks", ranks.build_rank_table(self.source), width, height)]
        summary_lines += _render_summary("nodes", ranks.build_node_table(self.source), width, height)
        build_table = functools.partial(workers.build_table, self.source)
        return [
            *summary_lines,
            *self.render_list(
                "processes and threads",
                visible_workers,
                build_table,
                (width, height - detail_height - len(summary_lines)),
                annotation,
            ),
            *render_panel(worker.name, [workers.build_facts(worker, self.source)], width, detail_height),
        ]

    def _filter_and_select(
        self, all_workers: list[workers.Worker]
    ) -> tuple[list[workers.Worker], workers.Worker | None]:
        """Return the workers that pass the filters, and the selected worker."""
        visible_workers = [worker for worker in all_workers if self._is_visible(worker)]
        return visible_workers, self.cursor.resolve_selection(visible_workers, lambda worker: worker.key)

    def _is_visible(self, worker: workers.Worker) -> bool:
        has_ended = worker.process.end or (worker.thread and worker.thread[1])
        if has_ended and not self._shows_ended and not list(workers.iter_failure_times(worker, self.source.state)):
            return False
        return not self.query or self.matches_query(worker.name, worker.process.pid)


def _render_summary(title: str, table: Table | None, width: int, height: int) -> list[Line]:
    """Render `table` in at most a quarter of `height`."""
    if table is None or (max_rows := height // 4 - TABLE_OVERHEAD) < 1:
        return []
    visible_table, hidden_count = table._replace(rows=table.rows[:max_rows]), len(table.rows) - max_rows
    return render_panel(
        title,
        [visible_table],
        width,
        len(visible_table.rows) + TABLE_OVERHEAD,
        [make_span(f"and {hidden_count} more", DIM)] * (hidden_count > 0),
    )


def _read_live_stack(worker: workers.Worker) -> list[Block]:
    from gpumon.probes import stacks as stack_probe

    process, masker = worker.process, Masker()
    try:
        threads = stack_probe.read_process_stacks(process.pid, detailed=True)
    except stack_probe.StackReadError as error:
        return [make_note(f"The stack cannot be read: {error}")]
    names = process.get_thread_names()
    threads = [thread | {"thread": names.get(thread["tid"], thread["thread"])} for thread in threads]
    selected_threads = [thread for thread in threads if worker.thread and thread["tid"] == worker.thread[0].get("tid")]

    @functools.cache
    def get_source_text(file: str) -> str | None:
        return (text := read_source(process, file)) and masker.mask_source(text)

    return list(stacks.build_thread_blocks(selected_threads or threads, get_source_text, process.start["stdlib"]))
