"""Creates incidents for the updates that failed the finite check. Replay later finds the op and the line."""

from __future__ import annotations

import math
from pathlib import Path

from gpumon.diagnosis.incident import Incident, Severity, create_fault, create_finding
from gpumon.state.events import BadEnvironmentEvent, NonfiniteEvent
from gpumon.state.process import Process
from gpumon.state.records import NonfiniteCount
from gpumon.state.verdict import UNSEEN_PREFIX, Finding
from gpumon_hooks.formats import bundle, frames

NONFINITE_SCAN_PREFIX = "the job holds: "

_SUMMARIES = {
    "forward": "the loss is non-finite",
    "backward": "the loss is finite, but its gradients are not",
    "update": "the update left non-finite weights",
}


def create_incident(event: NonfiniteEvent, process: Process) -> Incident:
    facts, failure_context, stage = event["facts"], event["scene"], event["stage"]
    step, thread = failure_context["step"], event["thread"]
    kind, outcome = f"nonfinite-{stage}", _describe_outcome(event)
    if not event["applied"]:
        return Incident(
            event["time"],
            Severity.WARNING,
            create_finding(process, kind, outcome, event["frames"], step=step, thread=thread),
        )
    # The finite check has the stack of the update, but not of the op that produced a non-finite loss or gradient.
    stack = event["frames"] if stage == "update" else ()
    losses = [loss for loss in facts["losses"] if not math.isfinite(float(loss))] or facts["losses"][-1:]
    evidence = [f"the loss is {_format_loss(float(loss))}" for loss in losses[:1]]
    summary = _SUMMARIES[stage] if facts["losses"] or stage == "update" else "the gradients are non-finite"
    finding = create_finding(process, kind, summary, stack, evidence=evidence, rule=kind, step=step, thread=thread)
    if facts.get("captured") and (frame := frames.find_blamed(event["frames"], process.start["stdlib"])):
        finding.evidence.append(
            f"{UNSEEN_PREFIX}the op: the step is a CUDA graph, replayed at {Path(frame[0]).name}:{frame[1]}"
        )
        finding.advice = "run the step without the graph, so that its calls are recorded"
    finding.evidence += [f"{NONFINITE_SCAN_PREFIX}{text}" for text in failure_context.get("data") or ()]
    fault = create_fault(bundle.NONFINITE, failure_context) | {
        "losses": facts["losses"],
        "checksum": facts.get("checksum"),
    }
    fault["is_skipped"] = "skips" in facts
    consequence = create_finding(process, "nonfinite-update", outcome, event["frames"], step=step, thread=thread)
    return Incident(event["time"], Severity.FAILURE, finding, process, event, fault, [consequence])


def create_environment_finding(event: BadEnvironmentEvent, process: Process) -> Finding:
    """Reported only if the job fails, because an environment may return infinity for a wrapper to clip."""
    summary = f"{event['name']} returned {event['value']} as the {event['field']} of its step {event['step']}"
    return create_finding(process, "nonfinite-data", summary, event["frames"])


def _describe_outcome(event: NonfiniteEvent) -> str:
    facts = event["facts"]
    optimizer = facts["optimizer"]
    if event["stage"] == "update":
        return (
            f"{_format_count(facts['weights']) if facts['weights'] else 'weights are NaN'} after {optimizer}'s update"
        )
    if (count := facts["gradients"] or facts.get("weights")) and not count["bad"]:
        disposition = "--on-nan stop ended the job" if facts.get("stopped") else f"{optimizer} applies them"
        return f"the gradients stay finite, and {disposition}"
    gradients = (
        f"the gradients of {_format_count(facts['gradients'])}"
        if facts["gradients"]
        else "the gradients are non-finite"
    )
    if facts.get("stopped"):
        return f"{gradients}; --on-nan stop ended the job before {optimizer} applied them"
    if "skips" in facts:
        return f"{gradients}; GradScaler has skipped {facts['skips']} steps in a row, down to scale {facts['scale']:g}"
    return (
        f"{gradients}, and {optimizer} applies them" if event["applied"] else f"{gradients}, but {optimizer} skips them"
    )


def _format_count(count: NonfiniteCount) -> str:
    return f"{count['bad']} of {count['of']} parameters are {count['kind']}"


def _format_loss(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.6g}"
