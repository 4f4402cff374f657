"""Detects batches that a rank loaded and did not train on. DDP fails only when the data is exhausted."""

from __future__ import annotations

import bisect
from collections import Counter

from gpumon.diagnosis.ranks.rank_group import Rank, RankGroup
from gpumon.state.verdict import LIKELY_PREFIX

_MAX_REPORTED_SKIPS = 3


def find_skipping_ranks(rank_group: RankGroup) -> list[Rank]:
    typical_counts = _TypicalBatchCounts(rank_group)
    return [rank for rank in rank_group.ranks if _find_extra_batches(rank, typical_counts)]


def describe_skips(ranks: list[Rank], rank_group: RankGroup) -> list[str]:
    typical_counts = _TypicalBatchCounts(rank_group)
    return [
        f"{LIKELY_PREFIX}it skipped a batch in step {step}: "
        f"rank {rank.number} drew {batch_count} for that step, and others {typical_count}"
        for rank in ranks
        for step, batch_count, typical_count in _find_extra_batches(rank, typical_counts)[:_MAX_REPORTED_SKIPS]
    ]


class _TypicalBatchCounts:
    """The most common batch count of each step across the ranks. A tie selects the smaller count."""

    def __init__(self, rank_group: RankGroup) -> None:
        self._histories = Counter(
            tuple(map(tuple, rank.position["paces"])) for rank in rank_group.ranks if rank.position
        )
        self._cache: dict[int, int] = {}

    def get_count(self, step: int) -> int:
        if step not in self._cache:
            votes: Counter[int] = Counter()
            for paces, rank_count in self._histories.items():
                if index := bisect.bisect_right(paces, step, key=lambda pace: pace[0]):
                    votes[paces[index - 1][1]] += rank_count
            self._cache[step] = min(votes, key=lambda batch_count: (-votes[batch_count], batch_count))
        return self._cache[step]


def _find_extra_batches(rank: Rank, typical_counts: _TypicalBatchCounts) -> list[tuple[int, int, int]]:
    """Returns (step, batch count, typical count) where `rank` began to load more batches than is typical.

    More than three times the typical count indicates an evaluation loop, and is ignored.
    """
    extra_batches = []
    for step, batch_count in rank.position["paces"] if rank.position else ():
        if (typical_count := typical_counts.get_count(step)) < batch_count <= 3 * typical_count:
            extra_batches.append((step, batch_count, typical_count))
    return extra_batches
