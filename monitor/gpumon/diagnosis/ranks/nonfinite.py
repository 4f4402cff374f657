"""Finds the rank that produced a NaN, which an all-reduce then propagated to every rank."""

from __future__ import annotations

from gpumon.diagnosis.incident import Incident, Severity
from gpumon.diagnosis.ranks.rank_group import RankGroup, format_ranks
from gpumon.state.events import NonfiniteEvent, ReplayedAloneEvent, is_event
from gpumon.state.run import RunState
from gpumon.state.verdict import UNSEEN_PREFIX, Finding

_UNKNOWN_SOURCE_EVIDENCE = (
    f"{UNSEEN_PREFIX}whose batch made them: the ranks share their gradients, and every loss that was seen is finite"
)


def move_source_rank_first(incidents: list[Incident], state: RunState) -> None:
    """Backdates the source rank's incident to before the others, and keeps `incidents` sorted by time."""
    updates = [
        update for update in incidents if update.event_type == "nonfinite" and update.severity is Severity.FAILURE
    ]
    first = next(iter(updates), None)
    if (
        first is None
        or first.process is None
        or first.process.membership is None
        or first.process.membership["size"] == 1
    ):
        return
    peer_ids = {rank.process.id for rank in RankGroup.from_state(state, first.process, first.time).ranks}
    group_updates = [update for update in updates if update.process is not None and update.process.id in peer_ids]
    step = min(update.finding.step or 0 for update in group_updates)
    is_late = first.process.membership and first.process.membership.get("is_late")
    concurrent_updates = [update for update in group_updates if is_late or (update.finding.step or 0) == step]
    concurrent_updates.sort(key=lambda update: update.finding.rank or 0)
    sources = [
        update
        for update in concurrent_updates
        if _get_update(update)["stage"] == "forward" or _get_isolated_replay_failure(update)
    ]
    # With tensor parallelism the forward pass also propagates the NaN, so only non-finite data identifies the source.
    sources.sort(key=lambda update: not _get_update(update)["scene"].get("data"))
    if sources:
        for incident in concurrent_updates:
            if _get_update(incident)["stage"] == "backward" and not _get_isolated_replay_failure(incident):
                _mark_as_propagated(incident, sources)
    elif all(_get_update(update)["stage"] == "backward" for update in concurrent_updates):
        for incident in concurrent_updates:
            incident.finding.rank = incident.finding.pid = None
            incident.finding.evidence.append(_UNKNOWN_SOURCE_EVIDENCE)
    root_cause = next(iter(sources), None) or min(
        concurrent_updates, key=lambda update: _get_isolated_replay_failure(update) is not None
    )
    root_cause.time = first.time - 1e-6
    incidents.sort(key=lambda incident: incident.time)


def is_replay_needed(incident: Incident) -> bool:
    """Whether the source rank is unknown and this rank's step has not yet been replayed in isolation."""
    return is_source_unknown(incident.finding) and _get_isolated_replay_failure(incident) is None


def is_source_unknown(finding: Finding) -> bool:
    """Whether `move_source_rank_first` has cleared the pid of `finding`, because the source rank is unknown."""
    return finding.rule == "nonfinite-backward" and finding.pid is None


def _get_update(incident: Incident) -> NonfiniteEvent:
    assert is_event(incident.event, NonfiniteEvent)
    return incident.event


def _get_isolated_replay_failure(incident: Incident) -> bool | None:
    replay_event = incident.process and incident.process.get_latest_event(ReplayedAloneEvent)
    return bool(replay_event["fails"]) if replay_event else None


def _mark_as_propagated(incident: Incident, sources: list[Incident]) -> None:
    source_ranks = format_ranks(source.finding.rank or 0 for source in sources)
    incident.finding.summary = f"its own loss is finite, and it shares the non-finite gradients of {source_ranks}"
    incident.finding.evidence = []
