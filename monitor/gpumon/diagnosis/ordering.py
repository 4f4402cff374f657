"""Reorders incidents when the first error is secondary to another process's failure that was reported later."""

from __future__ import annotations

from gpumon.diagnosis import catalogue
from gpumon.diagnosis.incident import Incident, Severity
from gpumon.diagnosis.rule import SecondaryError
from gpumon.diagnosis.rule_context import CONSEQUENCE_WINDOW_SECONDS
from gpumon.state.events import ProcessRoleEvent
from gpumon.state.verdict import Finding

# Rules that match when a launcher, watchdog or scheduler stops a job that is already hung or failing.
_CLEANUP_RULES = ("terminated", "time-limit", "job-cancelled", "killed", "abort", "failing-status")
_UNEXPLAINED_SIGNAL_RULES = ("terminated", "job-cancelled", "killed", "probably-out-of-memory")
_SIGNAL_CAUSE_RULES = ("out-of-memory-killer", "time-limit", "preempted", "node-failure")


def get_secondary_error(incident: Incident) -> SecondaryError:
    return _get_rule_secondary_error(incident.finding)


def _get_rule_secondary_error(finding: Finding) -> SecondaryError:
    rule = catalogue.RULES.get(finding.rule or "")
    return rule.secondary_error if rule else SecondaryError.NONE


def has_independent_cause(finding: Finding) -> bool:
    return not _get_rule_secondary_error(finding) and finding.rule not in (*_CLEANUP_RULES, *_UNEXPLAINED_SIGNAL_RULES)


def is_secondary_error(later: Incident, earlier: Incident) -> bool:
    """Whether `later` is the error that a rank raises on losing the peer that failed with `earlier`."""
    is_within_window = later.time - earlier.time <= CONSEQUENCE_WINDOW_SECONDS
    return (
        is_within_window
        and get_secondary_error(later) is SecondaryError.LOST_PEER
        and earlier.finding.rank not in (None, later.finding.rank)
    )


def move_root_cause_first(incidents: list[Incident]) -> None:
    """Backdates the root cause to just before its secondary error, and keeps `incidents` sorted by time."""
    for is_cause in (_is_possible_cause, _is_signal_cause):
        first = next((incident for incident in incidents if incident.severity is Severity.FAILURE), None)
        if first is None:
            return
        others = [other for other in incidents if other.time >= first.time and other.severity is not Severity.WARNING]
        candidates = [other for other in others if other.process is not first.process and is_cause(other, first)]
        if root_cause := min(
            candidates,
            key=lambda candidate: (get_secondary_error(candidate), candidate.finding.rule in _CLEANUP_RULES),
            default=None,
        ):
            root_cause.time, root_cause.severity = first.time - 1e-6, Severity.FAILURE
            incidents.sort(key=lambda incident: incident.time)


def _is_signal_cause(other: Incident, first: Incident) -> bool:
    """In logs, the cause of a signal may be reported after the signal, or in another file."""
    if "log" not in first.log_fields or first.finding.rule not in _UNEXPLAINED_SIGNAL_RULES:
        return False
    if other.finding.rule in _SIGNAL_CAUSE_RULES:
        return True
    return (
        has_independent_cause(other.finding)
        and other.finding.log != first.finding.log
        and first.finding.rule in _CLEANUP_RULES
    )


def _is_from_other_rank(other: Incident, first: Incident) -> bool:
    """Whether `other` is known to come from a different rank than `first`."""
    sources = {(incident.log_fields.get("log"), incident.log_fields.get("stream")) for incident in (other, first)}
    return other.finding.rank is not None or len(sources) > 1


def _has_local_rank(incident: Incident, rank: int | None) -> bool:
    role = incident.process.get_latest_event(ProcessRoleEvent) if incident.process else None
    return rank is not None and role is not None and role.get("local_rank") == rank


def _is_possible_cause(other: Incident, first: Incident) -> bool:
    if get_secondary_error(other) >= get_secondary_error(first):
        return False
    if other.time - first.time > CONSEQUENCE_WINDOW_SECONDS:
        return False
    if other.process is not None and "log" not in other.log_fields and other.process.start["time"] > first.time:
        return False  # `other` belongs to the attempt after a restart.
    if other.finding.rank is not None and other.finding.rank == first.finding.rank:
        return False
    if other.finding.rule == "abort" and _has_local_rank(other, first.finding.rank):
        return False  # NCCL's watchdog aborts the rank that lost its peer.
    if get_secondary_error(first) is SecondaryError.PEER_WAIT:
        return _is_from_other_rank(other, first) and other.finding.rule not in (
            *_CLEANUP_RULES,
            *_UNEXPLAINED_SIGNAL_RULES,
        )
    if other.finding.rule in ("terminated", "failing-status"):
        return False
    if get_secondary_error(first) is SecondaryError.LAUNCHER or (
        first.finding.log and first.finding.rule == "peer-closed"
    ):
        return True
    # An error that a parent raises after its worker's exit is not the cause of that exit.
    return other.original_kind != "exception" or _is_from_other_rank(other, first)
