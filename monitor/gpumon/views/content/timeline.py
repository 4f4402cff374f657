"""A timeline of the end of a run, across all of its processes."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from gpumon.views.content import events, formatting, workers
from gpumon.views.content.blocks import Block, Cell, Column, Facts, Heading, Table, make_note
from gpumon.views.sources.source import Source
from gpumon.views.styled import DIM, FAULT, Line, justify_line, make_line, make_span

_MAX_LANES, _MAX_ENTRIES_BEFORE_FAULT, _MAX_ENTRIES_AFTER_FAULT = 24, 6, 60
_MIN_MARGIN_SECONDS = 0.05


def build_blocks(source: Source) -> Iterator[Block]:
    entries = events.collapse_repeats(events.list_entries(source))
    if not entries:
        yield make_note("No event was recorded.")
        return
    first_fault_index = next((index for index, entry in enumerate(entries) if entry.tone == FAULT), None)
    if first_fault_index is None:
        origin, window, visible_entries = (
            entries[0].time,
            (entries[0].time, source.now),
            entries[-_MAX_ENTRIES_AFTER_FAULT:],
        )
    else:
        origin, last_time = entries[first_fault_index].time, entries[-1].time
        window = origin - max((last_time - origin) / 3, _MIN_MARGIN_SECONDS), last_time + _MIN_MARGIN_SECONDS
        visible_entries = entries[
            max(0, first_fault_index - _MAX_ENTRIES_BEFORE_FAULT) : first_fault_index + _MAX_ENTRIES_AFTER_FAULT
        ]
    yield Heading("Processes", f"times are from the {'start' if first_fault_index is None else 'first error seen'}")
    yield from _build_lanes(source, origin, window)
    yield Heading(
        "In order", f"{len(visible_entries)} of {len(entries)} events" if len(visible_entries) < len(entries) else ""
    )
    yield events.build_table(visible_entries, origin)


def _build_lanes(source: Source, origin: float, window: tuple[float, float]) -> Iterator[Block]:
    def has_failed(worker: workers.Worker) -> bool:
        return any(True for _ in workers.iter_failure_times(worker, source.state))

    def draw_axis(width: int) -> Line:
        left, right = ([make_span(f"{timestamp - origin:+.2f} s", DIM)] for timestamp in window)
        return justify_line(left, right, width)

    candidates = [
        worker
        for worker in workers.list_workers(source.state)
        if has_failed(worker) or not (worker.thread or (worker.process.end and worker.process.end["time"] < window[0]))
    ]
    visible_keys = {worker.key for worker in sorted(candidates, key=lambda worker: not has_failed(worker))[:_MAX_LANES]}
    rows: list[list[Cell]] = [
        [
            make_line(make_span(worker.branch, "rule"), worker.name),
            make_span("" if worker.thread else str(worker.process.pid), DIM),
            functools.partial(workers.draw_lane, worker, source, window),
            workers.format_state(worker, source, None),
        ]
        for worker in candidates
        if worker.key in visible_keys
    ]
    columns = [
        Column("", 16, flexible=True),
        Column("", align_right=True, drop=1),
        Column("", 20, flexible=True),
        Column(""),
    ]
    yield Table(columns, [*rows, ["", "", draw_axis, ""]]) if rows else make_note("No process was seen.")
    if len(candidates) > len(visible_keys):
        yield make_note(f"and {formatting.format_count(len(candidates) - len(visible_keys), 'more process')}")


def build_summary_blocks(source: Source, max_rows: int) -> list[Block]:
    """Returns up to `max_rows` notable entries, starting at the first fault."""
    entries = events.collapse_repeats(events.list_entries(source, notable_only=True))
    first_fault_index = next((index for index, entry in enumerate(entries) if entry.tone == FAULT), 0)
    summary_rows = [
        (
            events.format_time_offset(entries[first_fault_index].time, entry),
            make_line(make_span(f"{entry.subject} ", DIM), entry.format_line()),
        )
        for entry in entries[first_fault_index : first_fault_index + max_rows]
    ]
    return [Facts(summary_rows) if summary_rows else make_note("No error was seen in any process.")]
