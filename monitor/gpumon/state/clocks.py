"""Corrects the clock skew between nodes. Ranks that synchronise gradients end each step at the same time."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from gpumon.state.events import Event
from gpumon.state.process import Process
from gpumon.state.run import RunState
from gpumon.state.series import SECONDS, STEP, TIME

# A smaller offset may be a real difference in when a step ends.
MIN_SKEW_SECONDS = 0.25
_MAX_COMPARED_STEPS, _MIN_COMPARED_STEPS = 200, 5


def assign_to_node(event: Event, node: str, skew: float) -> Event:
    """Modifies `event` in place: sets its node, and subtracts `skew` from its timestamps."""
    event["node"] = node
    if skew:
        event["time"] -= skew if event["time"] else 0
        if event["type"] == "steps":
            event["rows"] = [(row[STEP], row[TIME] - skew, *row[SECONDS:]) for row in event["rows"]]
        elif event["type"] == "job_start":
            event["skew"] = event.get("skew", 0.0) + skew
        elif event["type"] == "hang" and (after := event.get("after")):
            event["after"] = after - skew
        elif event["type"] == "process_end" and (crash := event["crash"]) and crash.get("time"):
            crash["time"] -= skew
        elif event["type"] == "machine":
            for sample in event["processes"]:
                if sample.get("heartbeat"):
                    sample["heartbeat"] -= skew
    return event


def estimate_skews(states: Mapping[str, RunState]) -> dict[str, float]:
    """Returns how far each node's clock is ahead of the first node that has trained, where that is measurable."""
    ranks_by_node = {node: ranks for node, state in states.items() if (ranks := _select_reference_ranks(state))}
    reference = [(process, _get_step_times(process)) for process in next(iter(ranks_by_node.values()), [])]
    skew_by_node = {}
    for node, processes in list(ranks_by_node.items())[1:]:
        # A restart repeats step numbers at later times. The pair with the smallest offset is from one attempt.
        offsets = [
            _estimate_offset(process, reference_process, times)
            for process in processes
            for reference_process, times in reference
        ]
        skew = min((offset for offset in offsets if offset is not None), key=abs, default=0.0)
        if abs(skew) >= MIN_SKEW_SECONDS:
            skew_by_node[node] = skew
    return skew_by_node


def _select_reference_ranks(state: RunState) -> list[Process]:
    """Returns one rank for each attempt of the job."""
    members = [
        (process.membership, process) for process in state.processes.values() if process.membership and process.series
    ]
    return list(
        {
            (membership["world"], membership["restarts"]): process
            for membership, process in members
            if not membership.get("is_late")
        }.values()
    )


def _get_step_times(process: Process) -> dict[int, float]:
    return {row[STEP]: row[TIME] for series in process.series.values() for row in series.rows[-_MAX_COMPARED_STEPS:]}


def _estimate_offset(process: Process, reference_process: Process, reference_times: dict[int, float]) -> float | None:
    assert process.membership is not None and reference_process.membership is not None
    differences = [
        time - reference_times[step] for step, time in _get_step_times(process).items() if step in reference_times
    ]
    if process.membership["world"] != reference_process.membership["world"] or len(differences) < _MIN_COMPARED_STEPS:
        return None
    lower, median, upper = statistics.quantiles(differences)
    return median if upper - lower < max(MIN_SKEW_SECONDS, abs(median) / 10) else None
