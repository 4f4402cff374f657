"""Detects slow ranks. All ranks have the same step time, so the time in each phase is compared."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from gpumon.diagnosis.ranks.rank_group import Rank, RankGroup, format_ranks
from gpumon.state import series
from gpumon.state.verdict import Finding
from gpumon.util import units

_WINDOW_STEPS, _MIN_STEPS = 100, 20
_MARGIN_FRACTION, _MIN_MARGIN_SECONDS = 0.2, 0.02
# The others wait for the straggler in their backward pass, where the gradients are reduced.
_LOADING_PHASE, _NON_BACKWARD_PHASE = "loading data", "outside the backward pass"


class Straggler(NamedTuple):
    rank: Rank
    phase: str
    seconds: float
    typical_seconds: float


def find_stragglers(rank_group: RankGroup) -> list[Straggler]:
    rows = {rank: steps for rank in rank_group.ranks if len(steps := _get_latest_steps(rank)) >= _MIN_STEPS}
    if len(rows) < 2:
        return []
    step_seconds = statistics.median(steps[len(steps) // 2][series.SECONDS] or 0 for steps in rows.values())
    margin, stragglers = max(_MARGIN_FRACTION * step_seconds, _MIN_MARGIN_SECONDS), dict[Rank, Straggler]()
    # With NCCL a rank waits at its next synchronisation, which is outside the backward pass too.
    is_nccl = any("nccl" in rank.membership["backend"] for rank in rows)
    for phase in (_LOADING_PHASE,) if is_nccl else (_LOADING_PHASE, _NON_BACKWARD_PHASE):
        quartiles = {
            rank: statistics.quantiles(_get_phase_seconds(row, phase) for row in steps) for rank, steps in rows.items()
        }
        _, typical, typical_upper = sorted(quartiles.values(), key=lambda cut_points: cut_points[1])[
            (len(rows) - 1) // 2
        ]
        for rank, (lower, median, _) in quartiles.items():
            if lower - typical_upper > margin:
                stragglers.setdefault(rank, Straggler(rank, phase, median, typical))
    return list(stragglers.values())


def generate_warnings(rank_group: RankGroup) -> Iterator[Finding]:
    if stragglers := find_stragglers(rank_group):
        worst = max(stragglers, key=lambda straggler: straggler.seconds - straggler.typical_seconds)
        process, duration, typical = (
            worst.rank.process,
            units.format_duration(worst.seconds),
            units.format_duration(worst.typical_seconds),
        )
        summary = f"the other ranks wait for it: it spends {duration} a step {worst.phase}, and they {typical}"
        evidence = (
            [f"slow: {format_ranks(straggler.rank.number for straggler in stragglers)}"] if len(stragglers) > 1 else []
        )
        yield Finding("straggler", summary, evidence, pid=process.pid, rank=worst.rank.number, rule="straggler")


def _get_latest_steps(rank: Rank) -> list[series.Row]:
    rows = max((step_series.rows for step_series in rank.process.series.values()), key=len, default=[])[-_WINDOW_STEPS:]
    return [row for row in rows if row[series.SECONDS] is not None and row[series.BACKWARD_SECONDS] is not None]


def _get_phase_seconds(row: series.Row, phase: str) -> float:
    if phase == _LOADING_PHASE:
        return row[series.DATA_SECONDS] or 0.0
    return (row[series.SECONDS] or 0.0) - (row[series.BACKWARD_SECONDS] or 0.0)
