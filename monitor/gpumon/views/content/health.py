"""A one-line summary of a run's health."""

from __future__ import annotations

from typing import NamedTuple

from gpumon.util import units
from gpumon.views.content import commands, events, formatting, gpus, workers
from gpumon.views.sources.source import Source
from gpumon.views.styled import FAULT, GOOD, WARN


class Health(NamedTuple):
    tone: str
    headline: str
    # The facts are in descending order of importance.
    facts: list[str]


def assess_health(source: Source) -> Health:
    tone, headline = _assess_job(source) if source.has_job else _assess_machine(source)
    return Health(
        tone, headline, _list_job_facts(source) if source.has_job else [gpus.format_driver_versions(source.state)]
    )


def _assess_job(source: Source) -> tuple[str, str]:
    if source.cause is not None:
        return FAULT, f"FAILED: {source.cause.summary}"
    if source.state.start is None:
        return "", "starting" if source.is_live else "nothing was recorded"
    alerts = [finding.summary for finding in source.state.get_active_findings()]
    verdict_warnings = [finding.summary for finding in source.verdict.warnings] if source.verdict else []
    if warnings := list(dict.fromkeys([*verdict_warnings, *alerts, *gpus.list_hardware_faults(source.state)])):
        return WARN, f"{formatting.format_count(len(warnings), 'warning')}: {warnings[-1]}"
    return GOOD if source.is_live or source.verdict else "", "no failure seen"


def _assess_machine(source: Source) -> tuple[str, str]:
    if not source.state.machine_samples:
        return "", "reading the machine"
    if faults := gpus.list_hardware_faults(source.state):
        return WARN, "; ".join(faults)
    devices = gpus.get_devices(source.state)
    return (
        (GOOD, f"{formatting.format_count(len(devices), 'GPU')}, no fault seen")
        if devices
        else ("", gpus.describe_missing_gpus(source.state))
    )


def _list_job_facts(source: Source) -> list[str]:
    state = source.state
    if state.start is None:
        return []
    steps = [count for process in state.processes.values() if (count := workers.get_step_count(process))]
    step = source.cause.step if source.cause else max(steps, default=None)
    if state.end:
        job_status = events.describe_job_end(state.end)
    else:
        job_status = "running" if source.is_live else "running when saved" if source.verdict else "no longer monitored"
    elapsed = max(1, (state.end["time"] if state.end else source.now) - state.start["time"])
    duration = f"{elapsed:.0f} s" if elapsed < 60 else units.format_duration(elapsed)
    return [
        *([] if step is None else [f"step {step:,}"]),
        job_status,
        duration,
        commands.format_short(state.start["command"]),
    ]
