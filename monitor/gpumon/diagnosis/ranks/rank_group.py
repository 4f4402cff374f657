"""The ranks of one process group at a given time, and the position of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from gpumon.diagnosis.hangs.culprit import is_waiting_for_ranks
from gpumon.diagnosis.hangs.waits import Stack
from gpumon.state.events import ExceptionEvent, PositionEvent
from gpumon.state.process import Process
from gpumon.state.records import ChainLink, Collective
from gpumon.state.run import RunState
from gpumon_hooks.formats import events

# Ranks do not return from init_process_group at the same instant, and their clocks differ.
_JOIN_TOLERANCE_SECONDS = 1.0
_RESPONSE_SECONDS = 2.0
_MAX_RANGES = 8


class Rank:
    def __init__(self, process: Process, cutoff_time: float = math.inf) -> None:
        """Ignores positions after `cutoff_time`, which belong to the shutdown, unless they report a stall."""
        assert process.membership is not None
        self.process, self.membership = process, process.membership
        self._positions = [
            event
            for event in process.get_events(PositionEvent)
            if event["time"] <= cutoff_time or event["occasion"] == events.STALLED
        ]
        self.number: int = self.membership["rank"]

    @cached_property
    def position(self) -> PositionEvent | None:
        """The last reported position, or None if the rank has taken a step since."""
        latest = max(
            self._positions,
            key=lambda event: (event["step"], self._is_final_position(event), event["time"]),
            default=None,
        )
        return latest if latest is not None and latest["step"] >= (self.process.step_count or 0) else None

    @property
    def step(self) -> int | None:
        return self.process.step_count if self.position is None else int(self.position["step"])

    @property
    def collective_counts(self) -> dict[str, int]:
        return {} if self.position is None else self.position["counts"]

    @cached_property
    def recent_collectives(self) -> list[Collective]:
        recorded_events = [event for event in self._positions if event["recent"]]
        return max(recorded_events, key=lambda event: event["time"])["recent"] if recorded_events else []

    @property
    def has_left(self) -> bool:
        return self.position is not None and self.position["occasion"] == events.LEFT

    @cached_property
    def error(self) -> ChainLink | None:
        """The exception raised at the current position, if there is one."""
        if self.position is None or self.position["occasion"] != events.RAISED:
            return None
        exceptions = self.process.get_incidents(ExceptionEvent)
        return next((event["chain"][0] for event in exceptions if event["time"] >= self.position["time"]), None)

    @cached_property
    def stack(self) -> Stack:
        frames = self.error["frames"] if self.error else self.position["frames"] if self.position else []
        return Stack(self.process, {"thread": "MainThread", "frames": frames})

    @cached_property
    def is_waiting(self) -> bool:
        return self.position is not None and not self.has_left and is_waiting_for_ranks(self.stack)

    def _is_final_position(self, position: PositionEvent) -> bool:
        """Whether `position` is an uncaught exception. A rank that starts another collective has caught it."""
        latest = max(self._positions, key=lambda event: event["time"])
        return position["occasion"] == events.RAISED and latest["counts"] in (position["counts"], {})


class RankGroup:
    def __init__(self, ranks: Iterable[Rank], size: int) -> None:
        self.ranks, self.size = sorted(ranks, key=lambda rank: rank.number), size

    @classmethod
    def from_state(cls, state: RunState, process: Process | None = None, time: float = math.inf) -> RankGroup:
        """Returns the group of `process` at `time`, or else the latest group.

        After a restart, a new process reuses each rank number.
        """
        members = [Rank(member) for member in state.processes.values() if member.membership is not None]
        members = [rank for rank in members if rank.membership["time"] <= time + _JOIN_TOLERANCE_SECONDS]
        members.sort(key=lambda rank: rank.membership["time"])
        if not members:
            return cls((), 0)
        anchor = next((rank for rank in members if rank.process is process), members[-1])
        world, size, start_time = anchor.membership["world"], anchor.membership["size"], anchor.process.start["time"]
        by_number = {
            rank.number: rank
            for rank in members
            if (rank.membership["world"], rank.membership["size"]) == (world, size)
            and (rank.process.end is None or rank.process.end["time"] >= start_time)
        }
        error_times = [rank.position["time"] for rank in by_number.values() if rank.position and rank.error]
        cutoff_time = min(error_times, default=math.inf) + _RESPONSE_SECONDS
        return cls((Rank(rank.process, cutoff_time) for rank in by_number.values()), size)

    def get_extreme_counts(self, select: Callable[[int, int], int]) -> dict[str, int]:
        """Returns the `min` or `max` of the ranks' collective counts for each process group."""
        extremes: dict[str, int] = {}
        for rank in self.ranks:
            for group, count in rank.collective_counts.items():
                extremes[group] = select(extremes.get(group, count), count)
        return extremes

    def mark_progress(self, stacks: Iterable[Stack]) -> None:
        """Sets `is_ahead` and `is_behind` on the stacks of the ranks. A rank that is both counts as behind."""
        min_counts, max_counts = self.get_extreme_counts(min), self.get_extreme_counts(max)
        counts = {rank.process.id: rank.collective_counts for rank in self.ranks}
        for stack in stacks:
            rank_counts = counts.get(stack.process.id, {}).items()
            stack.is_behind = any(count < max_counts[group] for group, count in rank_counts)
            stack.is_ahead = not stack.is_behind and any(count > min_counts[group] for group, count in rank_counts)

    @property
    def missing_ranks(self) -> set[int]:
        """The ranks of which there is no record."""
        return set(range(self.size)) - {rank.number for rank in self.ranks}


def format_ranges(numbers: Iterable[int]) -> str:
    """Formats `numbers` as ranges, such as "0-3, 5"."""
    ranges: list[list[int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][-1] == number - 1:
            ranges[-1][1:] = [number]
        else:
            ranges.append([number])
    return ", ".join("-".join(map(str, bounds)) for bounds in ranges[:_MAX_RANGES]) + (
        ", ..." * (len(ranges) > _MAX_RANGES)
    )


def format_ranks(numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    return f"rank{'s' * (len(distinct) > 1)} {format_ranges(distinct)}"
