"""Builds a table of the ranks, with one row for all ranks in the same condition."""

from __future__ import annotations

from typing import NamedTuple

from gpumon.diagnosis.ranks import stragglers
from gpumon.diagnosis.ranks.rank_group import Rank, RankGroup, format_ranges
from gpumon.state.run import RunState
from gpumon.util import units
from gpumon_hooks.formats import events

RUNNING, FINISHED, NOT_SEEN = "running", "finished", "not seen"
# A rank reports a stall after one second, which a long step or a data load can exceed.
_STALL_SECONDS = 3.0


class Row(NamedTuple):
    numbers: list[int]
    ranks: list[Rank]
    condition: str

    @property
    def steps(self) -> str:
        steps = [rank.step for rank in self.ranks if rank.step is not None]
        return "-".join(map(str, sorted({min(steps), max(steps)}))) if steps else ""

    def __str__(self) -> str:
        return f"{format_ranges(self.numbers)}: {f'step {self.steps}, ' if self.steps else ''}{self.condition}"


def build_rows(rank_group: RankGroup, state: RunState) -> list[Row]:
    """Returns the rows with the fewest ranks first, so that outliers are at the top."""
    straggler_suffixes = {
        straggler.rank: f", slow {straggler.phase}" for straggler in stragglers.find_stragglers(rank_group)
    }
    ranks_by_condition: dict[str, list[Rank]] = {}
    for rank in rank_group.ranks:
        ranks_by_condition.setdefault(_describe_condition(rank, state) + straggler_suffixes.get(rank, ""), []).append(
            rank
        )
    rows = [Row([rank.number for rank in ranks], ranks, condition) for condition, ranks in ranks_by_condition.items()]
    rows.sort(key=lambda row: len(row.ranks))
    return rows + ([Row(sorted(rank_group.missing_ranks), [], NOT_SEEN)] if rank_group.missing_ranks else [])


def _describe_condition(rank: Rank, state: RunState) -> str:
    process, position = rank.process, rank.position
    status = state.get_exit_status(process)
    if rank.error is not None:
        return f"raised {rank.error['type']} at {rank.stack.location}"
    if status and not state.was_stopped_by_job(process):
        return units.describe_exit_status(status)
    if rank.has_left:
        return FINISHED
    if position is None or (process.end is None and not _has_stalled(rank)):
        return RUNNING if process.end is None else "stopped by its launcher" if status else "ended"
    return f"{'waits for other ranks ' if rank.is_waiting else ''}at {rank.stack.location}"


def _has_stalled(rank: Rank) -> bool:
    assert rank.position is not None
    last_progress_time = max(rank.process.last_step_time, rank.membership["time"])
    return bool(
        rank.position["occasion"] != events.STALLED or rank.position["time"] - last_progress_time >= _STALL_SECONDS
    )
