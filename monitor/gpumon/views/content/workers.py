"""The job's processes and threads, as a tree."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from gpumon.state.events import Disposition, ProcessRoleEvent, ThreadEndEvent, ThreadStartEvent
from gpumon.state.process import Process
from gpumon.state.records import ProcessSample
from gpumon.state.run import RunState
from gpumon.util import units
from gpumon.views.content import commands, formatting, severity, trees
from gpumon.views.content.blocks import Cell, Column, Facts, Table
from gpumon.views.sources.source import Source
from gpumon.views.styled import (
    ACCENT,
    DIM,
    GOOD,
    TONE_SYMBOLS,
    WARN,
    Line,
    Span,
    join_parts,
    make_line,
    make_span,
    make_status_span,
    merge_cells,
)
from gpumon_hooks.formats import events

_COLUMNS = [
    Column("process or thread", 22, flexible=True),
    Column("pid", align_right=True),
    Column("step", align_right=True, drop=1),
    Column("CPU", 4, align_right=True, drop=2),
    Column("RAM", 9, align_right=True, drop=4),
    Column("threads", align_right=True, drop=6),
    Column("files", align_right=True, drop=7),
    Column("lifetime", 8, flexible=True, drop=3),
    Column("", align_right=True, drop=5),
    Column("state", 20, flexible=True),
]
_STALE_HEARTBEAT_SECONDS = 10


class Worker(NamedTuple):
    branch: str
    process: Process
    # The thread's start and end events, or None if this row is the process itself.
    thread: tuple[ThreadStartEvent, ThreadEndEvent | None] | None = None

    @property
    def key(self) -> tuple[str, int | None]:
        return self.process.id, self.thread[0]["ident"] if self.thread else None

    @property
    def name(self) -> str:
        return str(self.thread[0]["thread"]) if self.thread else get_process_title(self.process)


def get_process_name(process: Process) -> str:
    name, rank = (process.role or f"pid {process.pid}").removeprefix("DataLoader "), process.rank
    has_worker_role = process.membership is None and process.get_latest_event(ProcessRoleEvent) is not None
    return name if rank is None or not has_worker_role else f"rank {rank} {name}"


def get_sort_key(process: Process) -> tuple[int, int]:
    return process.rank or 0, process.pid


def get_process_title(process: Process) -> str:
    return process.role or commands.format_short(process.start["command"])


def get_step_count(process: Process) -> int | None:
    return process.step_count if process.series else None


def get_latest_samples(state: RunState) -> dict[tuple[str | None, int], ProcessSample]:
    """Returns the latest sample of each process, keyed by (node, pid)."""
    latest = [(name, node.machine_sample) for name, node in state.nodes.items() if node.machine_sample]
    return {(name, sample["pid"]): sample for name, machine in latest for sample in machine["processes"]}


def is_on_first_node(process: Process, state: RunState) -> bool:
    """Returns whether `process` is on the node that the host readings, GPU readings and `Source.is_local` describe.

    On that node, a pid from another node refers to an unrelated process.
    """
    return process.node == state.first_node_name


def list_workers(state: RunState) -> list[Worker]:
    by_pid: dict[tuple[str | None, int | None], Process] = {}
    children: dict[str | None, list[Worker]] = {}
    for process in sorted(state.processes.values(), key=lambda process: process.start["time"]):
        parent = by_pid.get((process.node, process.parent_pid))
        children.setdefault(parent.id if parent else None, []).append(Worker("", process))
        children[process.id] = [Worker("", process, thread) for thread in process.get_threads()]
        by_pid[process.node, process.pid] = process
    for siblings in children.values():
        siblings.sort(key=lambda worker: (not worker.thread, get_sort_key(worker.process)))
    rows = trees.walk_tree(children.get(None, []), lambda worker: [] if worker.thread else children[worker.process.id])
    return [worker._replace(branch=branch) for branch, worker in rows]


def build_table(source: Source, visible_workers: list[Worker]) -> Table:
    latest = get_latest_samples(source.state)
    first_start_time = min((process.start["time"] for process in source.state.processes.values()), default=0)
    rows: list[list[Cell]] = []
    for worker in visible_workers:
        process, (start, end) = worker.process, _get_lifetime(worker, source)
        sample = None if process.end or worker.thread else latest.get((process.node, process.pid))
        rows.append(
            [
                make_line(make_span(worker.branch, "rule"), make_span(worker.name, DIM if worker.thread else "")),
                make_span("thread", DIM) if worker.thread else str(process.pid),
                "" if worker.thread or (steps := get_step_count(process)) is None else f"{steps:,}",
                *_format_usage(sample),
                functools.partial(draw_lane, worker, source, (first_start_time, source.now)),
                make_span(formatting.format_seconds(end - start), DIM),
                format_state(worker, source, sample),
            ]
        )
    return Table(_COLUMNS, rows)


def _format_usage(sample: ProcessSample | None) -> list[str]:
    """Returns the cells of the columns CPU, RAM, threads and files."""
    if sample is None:
        return [""] * 4
    counts = ("" if count is None else str(count) for count in (sample.get("threads"), sample.get("descriptors")))
    return [
        "" if sample["cpu"] is None else formatting.format_percent(sample["cpu"]),
        units.format_size(sample["memory"]),
        *counts,
    ]


def build_facts(worker: Worker, source: Source) -> Facts:
    process, (start, end) = worker.process, _get_lifetime(worker, source)
    parent, method = process.parent_pid, process.start_method
    start_text = (
        f"{formatting.format_clock_time(start)} by {f'pid {process.pid}' if worker.thread else f'pid {parent}'}"
    )
    sample = None if process.end or worker.thread else get_latest_samples(source.state).get((process.node, process.pid))
    usage = {"thread": sample.get("threads"), "open file": sample.get("descriptors")} if sample else {}
    counts = [formatting.format_count(count, noun) for noun, count in usage.items() if count is not None]
    return Facts(
        [
            (
                "state",
                join_parts([format_state(worker, source, sample), *counts, None if process.is_hooked else "no hooks"]),
            ),
            (
                "started",
                join_parts(
                    [start_text, None if worker.thread else method, f"ran {formatting.format_seconds(end - start)}"]
                ),
            ),
            ("command", commands.format_full(process.start["command"])),
        ]
    )


def format_state(worker: Worker, source: Source, sample: ProcessSample | None) -> Span:
    process, state = worker.process, source.state
    if worker.thread:
        exception_state = _format_exception_state(process, source, events.ENDED_THREAD, worker.thread[0]["thread"])
        return exception_state or make_span("ended" if worker.thread[1] or process.end else "running", DIM)
    if process.end is None:
        return _format_running_state(source, sample)
    if process.end.get("replaced"):
        return make_span("replaced by exec", DIM)
    if state.was_stopped_by_job(process):
        return make_span("stopped by the job", DIM)
    status = state.get_exit_status(process)
    exit_state = (
        make_status_span(
            severity.get_error_tone(source, process, process.end["time"]), units.describe_exit_status(status)
        )
        if status
        else None
    )
    return (
        _format_exception_state(process, source, events.ENDED_PROCESS)
        or exit_state
        or make_span("ended" if status is None else "exited", DIM)
    )


def _format_running_state(source: Source, sample: ProcessSample | None) -> Span:
    phase, status = (sample.get("phase"), sample.get("state")) if sample else (None, None)
    if not source.is_live or source.state.end:
        return make_span(f"last seen {phase or 'running'}", DIM)
    if status is not None and status in ("stopped", "tracing-stop", "zombie"):
        return make_status_span(WARN, status)
    heartbeat_age = source.now - ((sample.get("heartbeat") if sample else None) or source.now)
    duration_suffix = (
        f" for {formatting.format_seconds(heartbeat_age)}"
        if heartbeat_age >= _STALE_HEARTBEAT_SECONDS and phase
        else ""
    )
    return make_status_span(GOOD, (phase or status or "running") + duration_suffix)


def _format_exception_state(
    process: Process, source: Source, disposition: Disposition, thread: str | None = None
) -> Span | None:
    exceptions = [event for event in process.get_exceptions(disposition) if thread in (None, event["thread"])]
    if not exceptions:
        return None
    return make_status_span(
        severity.get_error_tone(source, process, exceptions[-1]["time"]), f"raised {exceptions[-1]['chain'][0]['type']}"
    )


def _get_lifetime(worker: Worker, source: Source) -> tuple[float, float]:
    start = worker.thread[0] if worker.thread else worker.process.start
    end = (worker.thread[1] if worker.thread else None) or worker.process.end
    return start["time"], end["time"] if end else max(source.now, start["time"])


def iter_failure_times(worker: Worker, state: RunState) -> Iterator[float]:
    process = worker.process
    for event in process.incidents:
        if event["type"] in severity.ERROR_EVENT_TYPES and (
            not worker.thread or event.get("thread") == worker.thread[0]["thread"]
        ):
            yield event["time"]
    if (
        process.end
        and not worker.thread
        and (state.get_exit_status(process) or 0) < 0
        and not state.was_stopped_by_job(process)
    ):
        yield severity.get_end_time(process.end)


def draw_lane(worker: Worker, source: Source, window: tuple[float, float], width: int) -> Line:
    """Draws the lifetime of `worker` within the time range `window`, with a symbol at each error."""
    window_start, window_end = window

    def get_column(timestamp: float) -> int:
        return min(max(int((timestamp - window_start) / max(window_end - window_start, 1e-9) * width), 0), width - 1)

    start, end = _get_lifetime(worker, source)
    cells = [(" ", "")] * width
    if end >= window_start:
        stroke = ("─", DIM) if worker.thread else ("━", ACCENT)
        cells[get_column(start) : get_column(end) + 1] = [stroke] * (get_column(end) + 1 - get_column(start))
    for timestamp in iter_failure_times(worker, source.state):
        if (
            timestamp >= window_start
            and (tone := severity.get_error_tone(source, worker.process, timestamp)) in TONE_SYMBOLS
        ):
            cells[get_column(timestamp)] = TONE_SYMBOLS[tone], tone
    return merge_cells(cells)
