"""Finds the rank that desynchronised, when the job reported only that other ranks waited for it."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter

from gpumon.diagnosis import catalogue, deaths, ordering
from gpumon.diagnosis.incident import Fault, Incident, Severity, create_finding
from gpumon.diagnosis.ranks import skips
from gpumon.diagnosis.ranks.rank_group import Rank, RankGroup, format_ranks
from gpumon.diagnosis.rule import SecondaryError
from gpumon.state.records import Collective
from gpumon.state.run import RunState
from gpumon.state.verdict import UNSEEN_PREFIX, Finding
from gpumon_hooks.formats import bundle

# In other collectives, the tensor size may differ between ranks.
_EQUAL_SIZE_OPS = ("all_reduce", "broadcast")
_RANK_ERROR_RULES = ("collective-mismatch", "collective-timeout", "peer-closed")
_EXTERNAL_SIGNAL_RULES = ("terminated", "time-limit")

CallSignature = tuple[str, int | None]


@dataclasses.dataclass
class _Desync:
    rule_name: str
    culprits: list[Rank]
    summary: str
    evidence: list[str]


def find_desync_cause(first_failure: Incident, state: RunState) -> list[Incident]:
    """Returns the cause of `first_failure`, if that failure only reports waiting for a rank or losing one."""
    rank_group, secondary_error = (
        RankGroup.from_state(state, first_failure.process, first_failure.time),
        ordering.get_secondary_error(first_failure),
    )
    is_in_rank = first_failure.process is not None and first_failure.process.membership is not None
    is_rank_error = first_failure.finding.rule in _RANK_ERROR_RULES  # A parent may re-raise its rank's error.
    if is_rank_error or (is_in_rank and (secondary_error or first_failure.original_kind == "hang")):
        desync = (
            _detect_mismatch(rank_group)
            or _detect_early_exit(rank_group)
            or (_detect_absent_ranks(rank_group) if secondary_error is not SecondaryError.LOST_PEER else None)
        )
        first_failure.finding.evidence += _describe_missing_ranks(rank_group) if desync is None else []
    else:
        # Any rank may lag when a signal arrives. Only mismatched calls prove that the job was already hung.
        is_hung = first_failure.finding.rule in _EXTERNAL_SIGNAL_RULES and all(
            rank.is_waiting for rank in rank_group.ranks
        )
        desync = _detect_mismatch(rank_group) if is_hung else None
    if desync is None:
        return []
    evidence = [
        *desync.evidence,
        *skips.describe_skips(desync.culprits[:1], rank_group),
        *_describe_missing_ranks(rank_group),
    ]
    if (
        first_failure.original_kind == "hang" and not secondary_error
    ):  # The stacks of the hang already identify the culprit.
        first_failure.finding.evidence += evidence
        return []
    rule = catalogue.RULES[desync.rule_name]
    if not desync.culprits:
        finding = Finding(rule.kind, desync.summary, evidence, rule.advice, rule=rule.name)
        return [Incident(first_failure.time, Severity.FAILURE, finding)]
    culprit = desync.culprits[0]
    process, stack = culprit.process, culprit.stack.frames_since_start
    finding = create_finding(
        process,
        rule.kind,
        desync.summary,
        stack,
        evidence=evidence,
        advice=rule.advice,
        rule=rule.name,
        step=culprit.step,
    )
    fault: Fault = {"kind": bundle.SIGNAL, "signal": None, "tape": deaths.find_last_tape(process), "line": None}
    return [Incident(first_failure.time, Severity.FAILURE, finding, process, culprit.position, fault)]


def _describe_missing_ranks(rank_group: RankGroup) -> list[str]:
    return (
        [f"{UNSEEN_PREFIX}{format_ranks(rank_group.missing_ranks)}, of which this record holds nothing"]
        if rank_group.missing_ranks
        else []
    )


def _detect_mismatch(rank_group: RankGroup) -> _Desync | None:
    """Finds the first collective whose call signature differs between ranks."""
    calls: dict[tuple[str, int], dict[Rank, CallSignature]] = {}
    for rank in rank_group.ranks:
        for entry in rank.recent_collectives:
            calls.setdefault((entry[0], entry[1]), {}).setdefault(rank, _get_call_signature(entry))
    mismatched_keys = [key for key, call_by_rank in calls.items() if len(set(call_by_rank.values())) > 1]
    if not mismatched_keys:
        return None
    group, sequence_number = min(mismatched_keys, key=lambda key: key[1])
    ranks_by_call: dict[CallSignature, list[Rank]] = {}
    for rank, call in calls[group, sequence_number].items():
        ranks_by_call.setdefault(call, []).append(rank)
    evidence = [
        f"{_format_collective(group, sequence_number)} is {_format_call(call)} on {_format_rank_list(ranks)}"
        for call, ranks in ranks_by_call.items()
    ]
    outlier = _find_outlier_call(ranks_by_call, sequence_number, rank_group)
    if outlier is None:
        evidence.append(f"{UNSEEN_PREFIX}which of them is right")
        return _Desync("ranks-part", [], "the ranks called different collectives", evidence)
    summary = f"{_format_rank_list(ranks_by_call[outlier])} called {outlier[0]} out of step with the other ranks"
    return _Desync("ranks-part", ranks_by_call[outlier], summary, evidence)


def _find_outlier_call(
    ranks_by_call: dict[CallSignature, list[Rank]], sequence_number: int, rank_group: RankGroup
) -> CallSignature | None:
    """Returns the call to blame, or None on a tie.

    The criteria, in order: its ranks skipped a batch, it has the fewest ranks, it is the rarest in their earlier calls.
    """
    skipping_ranks = set(skips.find_skipping_ranks(rank_group))
    earlier_call_counts = {
        call: Counter(_get_call_signature(entry) for entry in ranks[0].recent_collectives if entry[1] < sequence_number)
        for call, ranks in ranks_by_call.items()
    }
    sort_keys = {
        call: (skipping_ranks.isdisjoint(ranks), len(ranks), earlier_call_counts[call][call])
        for call, ranks in ranks_by_call.items()
    }
    outlier, second, *_ = sorted(ranks_by_call, key=sort_keys.__getitem__)
    return outlier if sort_keys[outlier] != sort_keys[second] else None


def _detect_early_exit(rank_group: RankGroup) -> _Desync | None:
    exited_ranks = [rank for rank in _find_lagging_ranks(rank_group) if rank.has_left]
    if not exited_ranks:
        return None
    pronoun = "them" if len(exited_ranks) > 1 else "it"
    summary = f"{_format_rank_list(exited_ranks)} finished while the other ranks still needed {pronoun}"
    return _Desync("rank-left-early", exited_ranks, summary, _describe_lag(exited_ranks[0], rank_group))


def _detect_absent_ranks(rank_group: RankGroup) -> _Desync | None:
    lagging, min_counts = _find_lagging_ranks(rank_group), rank_group.get_extreme_counts(min)
    # A rank that waits in a collective may lag in this process group because it is blocked in another.
    unblocked_ranks = [
        rank for rank in lagging if all(count == min_counts[group] for group, count in rank.collective_counts.items())
    ]
    culprits = [rank for rank in lagging if not rank.is_waiting] or unblocked_ranks
    if culprits:
        summary = f"{_format_rank_list(culprits)} never arrived at the collective that the other ranks waited in"
        return _Desync("rank-never-arrived", culprits, summary, _describe_lag(culprits[0], rank_group))
    unresponsive_ranks = [rank for rank in rank_group.ranks if rank.position is None]
    if not unresponsive_ranks and (skipping_ranks := skips.find_skipping_ranks(rank_group)):
        return _Desync(
            "ranks-part",
            skipping_ranks,
            f"{_format_rank_list(skipping_ranks)} fell out of step with the other ranks",
            [],
        )
    if 0 < len(unresponsive_ranks) < len(rank_group.ranks) and all(
        rank.is_waiting for rank in rank_group.ranks if rank.position
    ):
        evidence = [f"{UNSEEN_PREFIX}its line: it was stopped, or held the GIL, or its machine fell silent"]
        return _Desync(
            "rank-never-arrived",
            unresponsive_ranks,
            f"{_format_rank_list(unresponsive_ranks)} fell silent while the others waited",
            evidence,
        )
    return None


def _find_lagging_ranks(rank_group: RankGroup) -> list[Rank]:
    max_counts = rank_group.get_extreme_counts(max)
    return [
        rank
        for rank in rank_group.ranks
        if any(count < max_counts[group] for group, count in rank.collective_counts.items())
    ]


def _describe_lag(culprit: Rank, rank_group: RankGroup) -> list[str]:
    max_counts = rank_group.get_extreme_counts(max)
    group, count = next(
        (group, count) for group, count in culprit.collective_counts.items() if count < max_counts[group]
    )
    ahead = [rank for rank in rank_group.ranks if rank.collective_counts.get(group, 0) > count]
    awaited = (
        _get_call_signature(entry)
        for rank in ahead
        for entry in rank.recent_collectives
        if (entry[0], entry[1]) == (group, count + 1)
    )
    call_text = f" ({_format_call(call)})" if (call := next(awaited, None)) else ""
    return [
        f"{_format_rank_list(ahead)} had started {_format_collective(group, count + 1)}{call_text}, "
        f"and rank {culprit.number} had not"
    ]


def _get_call_signature(entry: Collective) -> CallSignature:
    _, _, op, shapes = entry
    return op, sum(map(math.prod, shapes)) if op in _EQUAL_SIZE_OPS else None


def _format_call(call: CallSignature) -> str:
    op, element_count = call
    return op if element_count is None else f"{op} of {element_count:,} element{'s' * (element_count != 1)}"


def _format_collective(group: str, sequence_number: int) -> str:
    return f"collective {sequence_number}" + ("" if group == "0" else f" of group {group}")


def _format_rank_list(ranks: list[Rank]) -> str:
    return format_ranks(rank.number for rank in ranks)
