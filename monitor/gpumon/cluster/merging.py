"""Merges the records of a job's nodes into one state and one verdict."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from gpumon.diagnosis import diagnose
from gpumon.diagnosis.incident import Incident
from gpumon.forensics import bundle_writer
from gpumon.forensics.sources import merge_sources, quote_finding
from gpumon.state import clocks
from gpumon.state.events import Event
from gpumon.state.run import RunState
from gpumon.state.verdict import Verdict
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.journal import JournalFollower
from gpumon.storage.run_directory import RunDirectory
from gpumon_hooks.formats import bundle as members

_MAX_OUTPUT_BYTES = 4 << 20


@dataclasses.dataclass
class MergedRun:
    state: RunState
    verdict: Verdict
    cause: Incident | None
    output: str
    # Maps the path of each of the user's source files to its text.
    sources: dict[str, str]
    # The bundle that was saved for `cause`, and therefore contains its tape.
    principal_bundle: Bundle | None


def read_events(record: Bundle | RunDirectory) -> list[Event]:
    if isinstance(record, RunDirectory):
        return JournalFollower(record.journal_path).read_state().to_events()
    return record.read_events()


def group_events_by_node(events: list[Event], default_name: str) -> dict[str, list[Event]]:
    nodes: dict[str, list[Event]] = {}
    for event in events:
        if event["type"] != "verdict":
            nodes.setdefault(event.get("node") or default_name, []).append(event)
    return nodes


def merge_records(records: Sequence[Bundle | RunDirectory]) -> MergedRun | None:
    """Return None unless `records` contain disjoint ranks of the same process group."""
    nodes: dict[str, list[Event]] = {}
    worlds, seen_ranks = set[tuple[str, int]](), set[int]()
    for record in records:
        with record.guard_values() if isinstance(record, Bundle) else contextlib.nullcontext():
            events = read_events(record)
            rank_events = [event for event in events if event["type"] == "rank"]
            record_worlds = {(event["world"], event["size"]) for event in rank_events}
            ranks = {event["rank"] for event in rank_events if not event["restarts"]}
            if not record_worlds or (worlds and worlds.isdisjoint(record_worlds)) or not seen_ranks.isdisjoint(ranks):
                return None
            worlds, seen_ranks = worlds | record_worlds, seen_ranks | ranks
            for name, node_events in group_events_by_node(events, str(events[0].get("host"))).items():
                nodes[f"{name}-{len(nodes) + 1}" if name in nodes else name] = node_events
    bundles = [record for record in records if isinstance(record, Bundle)]
    with bundles[0].guard_values() if bundles else contextlib.nullcontext():
        return merge_node_events(nodes, bundles)


def merge_node_events(nodes: dict[str, list[Event]], bundles: Sequence[Bundle]) -> MergedRun:
    """Mutates the events in `nodes`. No file whose path comes from a bundle is opened."""
    state, output = _merge_node_states(nodes), _concatenate_output(bundles)
    # One node's non-zero exit status is the job's status, even if the other nodes are still running.
    state.end = state.end or next((node.end for node in state.nodes.values() if node.end and node.end["status"]), None)
    verdict, cause = diagnose.build_verdict(state, output)
    subject = cause and bundle_writer.get_incident_key(cause)
    principal = next(
        (bundle for bundle in bundles if subject and bundle.read_environment().get("subject") == subject), None
    )
    if principal is not None:
        _copy_replay_result(verdict, principal.read_verdict())
    texts = merge_sources(sorted(bundles, key=lambda bundle: bundle is not principal))
    for finding in verdict.get_findings():
        if finding.file in texts:
            quote_finding(finding, texts[finding.file])
    return MergedRun(state, verdict, cause, output, texts, principal)


def _merge_node_states(nodes: dict[str, list[Event]]) -> RunState:
    def build_state(name: str, skew: float) -> RunState:
        return RunState(clocks.assign_to_node(event, name, skew) for event in nodes[name])

    states = {name: build_state(name, 0.0) for name in nodes}
    states |= {name: build_state(name, skew) for name, skew in clocks.estimate_skews(states).items()}
    return RunState.merge_nodes(states.values())


def _copy_replay_result(verdict: Verdict, node_verdict: Verdict) -> None:
    """Copy the replay result and gpumon's own warnings from the verdict of the node that has the tape."""
    verdict.warnings += [
        warning for warning in node_verdict.warnings if warning.kind == "gpumon" and warning not in verdict.warnings
    ]
    if node_verdict.replay is not None and node_verdict.cause is not None and verdict.cause is not None:
        if verdict.cause.kind == "exception" != node_verdict.cause.kind:
            verdict.consequences.insert(0, verdict.cause)
        verdict.cause, verdict.replay = node_verdict.cause, node_verdict.replay


def _concatenate_output(bundles: Sequence[Bundle]) -> str:
    texts = [bundle.read_text(members.OUTPUT, _MAX_OUTPUT_BYTES) for bundle in bundles if members.OUTPUT in bundle]
    return "".join(text[-(_MAX_OUTPUT_BYTES // len(texts)) :] for text in texts)
