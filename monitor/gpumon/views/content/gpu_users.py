"""The table of processes that use the GPUs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpumon.state.events import TorchEvent
from gpumon.state.process import Process
from gpumon.util import units
from gpumon.views.content import commands, formatting, gpus, workers
from gpumon.views.content.blocks import Column, Table
from gpumon.views.sources.source import Source
from gpumon.views.styled import DIM, make_span

if TYPE_CHECKING:
    from gpumon.probes.gpu_processes import GpuProcessInfo


class GpuProcessRow(NamedTuple):
    """One process on one GPU. The fields are the table's columns and the JSON keys of `gpumon top`."""

    gpu: int
    pid: int
    user: str | None
    kind: str | None
    gpu_memory: int | None
    allocated: int | None
    reserved: int | None
    utilisation: int | None
    bandwidth: int | None
    encoder: int | None
    decoder: int | None
    cpu: float | None
    memory: int | None
    age: float | None
    rank: int | None
    step: int | None
    command: str | None


_COLUMN_FORMATS: list[tuple[Column, str | Callable[[float], str]]] = [
    (Column("GPU", align_right=True), "{}"),
    (Column("pid", align_right=True), "{}"),
    (Column("user", drop=1), "{:.12}"),
    (Column("type", drop=8), "{}"),
    (Column("GPU mem", align_right=True), units.format_size),
    (Column("allocated", align_right=True, drop=4), units.format_size),
    (Column("reserved", align_right=True, drop=5), units.format_size),
    (Column("SM", 4, align_right=True), formatting.format_percent),
    (Column("bw", align_right=True, drop=9), formatting.format_percent),
    (Column("enc", align_right=True, drop=10), formatting.format_percent),
    (Column("dec", align_right=True, drop=10), formatting.format_percent),
    (Column("CPU", 4, align_right=True, drop=2), formatting.format_percent),
    (Column("RAM", align_right=True, drop=6), units.format_size),
    (Column("time", align_right=True, drop=7), formatting.format_seconds),
    (Column("rank", align_right=True, drop=3), "{}"),
    (Column("step", align_right=True, drop=3), "{:,}"),
    (Column("command", 18, flexible=True), "{}"),
]
COLUMN_TITLES = [column.title for column, _ in _COLUMN_FORMATS]
_ASCENDING_COLUMNS = ("GPU", "pid", "user", "type", "rank", "command")


def iter_process_rows(source: Source) -> Iterator[GpuProcessRow]:
    jobs = source.get_jobs()
    processes_by_pid = {
        process.pid: process
        for job in jobs
        for process in job.processes.values()
        if workers.is_on_first_node(process, job)
    }
    samples = {
        sample["pid"]: sample for job in jobs if job.machine_samples for sample in job.machine_samples[-1]["processes"]
    }
    for gpu in gpus.get_devices(source.state):
        for entry in gpu.get("processes") or () if gpu["state"] == gpus.OK else ():
            pid = entry["pid"]
            owner, sample = source.owners.get(pid), samples.get(pid)
            process = processes_by_pid.get(pid)
            allocator = gpus.find_allocator_stats(process.get_latest_event(TorchEvent) if process else None, gpu) or {}
            command = process.start["command"] if process else owner.command if owner else None
            yield GpuProcessRow(
                gpu["index"],
                pid,
                owner.user if owner else None,
                entry.get("kind"),
                entry["memory"],
                allocator.get("allocated_bytes"),
                allocator.get("reserved_bytes"),
                entry["utilisation"],
                entry.get("bandwidth"),
                entry.get("encoder"),
                entry.get("decoder"),
                sample["cpu"] if sample else owner.cpu if owner else None,
                sample["memory"] if sample else owner.memory if owner else None,
                _get_process_age(source.now, process, owner),
                process.rank if process else None,
                workers.get_step_count(process) if process else None,
                commands.format_short(command) if command else None,
            )


def _get_process_age(now: float, process: Process | None, owner: GpuProcessInfo | None) -> float | None:
    start_time = owner.start_time if owner else process.start["time"] if process else None
    return None if start_time is None else now - start_time


def sort_rows(rows: list[GpuProcessRow], column: int, reverse: bool) -> list[GpuProcessRow]:
    """Sorts by `column`: identifiers ascending and quantities descending, unless `reverse`. None sorts last."""
    sortable = [row for row in rows if row[column] is not None]
    sortable.sort(key=operator.itemgetter(column), reverse=is_descending(column, reverse))
    return [*sortable, *(row for row in rows if row[column] is None)]


def is_descending(column: int, reverse: bool) -> bool:
    return (COLUMN_TITLES[column] in _ASCENDING_COLUMNS) == reverse


def _format_cell(value: str | float | None, formatter: str | Callable[[float], str]) -> str:
    if isinstance(formatter, str):
        return formatting.format_optional(value, formatter)
    return value if isinstance(value, str) else formatting.format_optional(value, formatter)


def build_table(process_rows: list[GpuProcessRow]) -> Table:
    rows = [
        [
            *(_format_cell(value, formatter) for value, (_, formatter) in zip(row[:-1], _COLUMN_FORMATS, strict=False)),
            row.command or make_span("not seen", DIM),
        ]
        for row in process_rows
    ]
    return Table([column for column, _ in _COLUMN_FORMATS], rows)
