"""Reads torch's own counters and Flight Recorder entries for this rank's collectives."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

_MAX_GROUPS, _MAX_RECENT = 64, 64

_C: Any = torch._C._distributed_c10d
_c10d: ModuleType = torch.distributed.distributed_c10d


def get_counts(entries: Sequence[list[Any]] = ()) -> dict[str, int]:
    """Returns the number of collectives that this rank has started in each group, keyed by the group's shared name.

    A group's own counter may include sends, receives and monitored barriers, so the numbers in `entries` replace it.
    """
    groups = list(_c10d._world.pg_names.items())[:_MAX_GROUPS]
    counters = {str(name): count for group, name in groups if (count := _get_group_count(group)) is not None}
    return counters | {name: number for name, number, *_ in entries if name in counters}


def _get_group_count(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # MPI, and backends from outside torch, keep no count.
        return None


def get_recent_entries(may_query_device: bool) -> list[list[object]]:
    """Returns the Flight Recorder's last entries, and the last of each group, as group, number, op and input shapes.

    Dumping the legacy NCCL recorder queries CUDA events, which from another thread would break a graph capture.
    """
    dumps: list[Callable[..., bytes]] = [_C._dump_fr_trace]
    if hasattr(_C, "FlightRecorderHook"):  # From torch 2.16, each backend has a recorder of its own.
        dumps = [functools.partial(_C._dump_fr_trace, backend=name) for name in _get_backend_names()]
    if may_query_device and hasattr(_C, "_dump_nccl_trace"):
        dumps.append(_C._dump_nccl_trace)
    traces = [pickle.loads(dump(includeCollectives=True, includeStackTraces=False)) for dump in dumps]
    entries = [entry for trace in traces for entry in trace.get("entries", ()) if not entry.get("is_p2p")]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    older, latest = entries[:-_MAX_RECENT], entries[-_MAX_RECENT:]
    last_by_group = {entry["process_group"][0]: entry for entry in older}
    for entry in latest:
        last_by_group.pop(entry["process_group"][0], None)
    return [
        [
            str(entry["process_group"][0]),
            entry["collective_seq_id"],
            entry["profiling_name"].rpartition(":")[2],
            [list(shape) for shape in entry["input_sizes"][:4]],
        ]
        for entry in (*list(last_by_group.values())[:_MAX_GROUPS], *latest)
    ]


def _get_backend_names() -> set[str]:
    groups = list(_c10d._world.pg_names)[:_MAX_GROUPS]
    return {group._get_backend(device).name() for group in groups for device in group._device_types}
