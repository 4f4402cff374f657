"""Selects the tone of an error. Only the failure and later errors are FAULT, because jobs survive many errors."""

from __future__ import annotations

from gpumon.state.events import IncidentEvent, ProcessEndEvent
from gpumon.state.process import Process
from gpumon.state.verdict import Finding
from gpumon.views.sources.source import Source
from gpumon.views.styled import DIM, FAULT, WARN

ERROR_EVENT_TYPES = ("exception", "nonfinite", "hang", "gpu_oom")
# Another process may report a consequence of the failure up to this long before the blamed process reports.
_ONSET_TOLERANCE_SECONDS = 1.0


def get_error_tone(source: Source, process: Process, timestamp: float) -> str:
    if (cause := source.cause) and timestamp >= _find_onset_time(source, cause) - _ONSET_TOLERANCE_SECONDS * (
        process.pid != cause.pid
    ):
        return FAULT
    # Jobs often start a Python subprocess as a probe that may fail, so errors in such processes are DIM.
    return WARN if process.role or process.series or source.state.is_root(process) else DIM


def get_incident_step(event: IncidentEvent) -> int | None:
    if event["type"] == "exception" or event["type"] == "nonfinite":
        return event["scene"].get("step") if event["scene"] else None
    return event["step"] if event["type"] == "gpu_oom" or event["type"] == "bad_environment" else None


def get_end_time(end: ProcessEndEvent) -> float:
    return end["crash"].get("time", end["time"]) if end["crash"] else end["time"]


def _find_onset_time(source: Source, cause: Finding) -> float:
    """Returns the time at which `cause` was first observed, or 0 if no process observed it."""
    candidates = [candidate for candidate in reversed(source.state.processes.values()) if candidate.pid == cause.pid]
    process = max(candidates, key=lambda candidate: candidate.rank == cause.rank, default=None)
    if process is None:
        return 0.0
    warnings = source.verdict.warnings if source.verdict else []
    warning_text = " ".join(finding.summary for finding in warnings if finding.pid == cause.pid)
    errors = [
        event
        for event in process.incidents
        if event["type"] in ERROR_EVENT_TYPES
        and not (event["type"] == "exception" and event["chain"][0]["type"] in warning_text)
    ]
    matching_errors = [event for event in errors if get_incident_step(event) == cause.step] or errors[-1:]
    return matching_errors[0]["time"] if matching_errors else get_end_time(process.end) if process.end else 0.0
