"""Classifies a run's incidents as the cause, its consequences and the warnings."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterator

from gpumon.diagnosis import catalogue, deaths, exceptions, log_reports, ordering, updates
from gpumon.diagnosis.cuda import asserts, hardware, memory
from gpumon.diagnosis.hangs import incidents
from gpumon.diagnosis.incident import Fault, Incident, Severity, create_finding
from gpumon.diagnosis.ranks import desync, job, nonfinite, stragglers
from gpumon.diagnosis.ranks.rank_group import RankGroup, format_ranges
from gpumon.diagnosis.rule import SecondaryError
from gpumon.diagnosis.rule_context import CONSEQUENCE_WINDOW_SECONDS, RuleContext
from gpumon.state.events import BadEnvironmentEvent, HangEvent, ProcessExitEvent, ReportEvent, TapeStartEvent, is_event
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding, Verdict, format_numbers
from gpumon.util import units
from gpumon_hooks.formats import bundle, events

# A step that was in progress when a worker died does not prove that the job continued without the worker.
_STEP_IN_FLIGHT_SECONDS = 1.0
_CHILD_ERRORS = ("CalledProcessError", "ChildFailedError", "SystemExit")


def build_verdict(state: RunState, output: str) -> tuple[Verdict, Incident | None]:
    interrupt_time = min(_get_interrupt_time(state), _get_stop_time(state))
    # Incidents after Ctrl-C or --kill-on-hang are part of the shutdown.
    all_incidents = _collect_incidents(state, output)
    incidents = [
        incident for incident in all_incidents if incident.time < interrupt_time or incident.event_type == "hang"
    ]
    if state.end and state.job_status and interrupt_time == math.inf and not _has_failure(incidents):
        incidents.append(_create_exit_status_incident(state))
    for context in RuleContext.create_all(incidents, state, output):
        catalogue.apply_rules(context)
    incidents += hardware.create_xid_incidents(incidents, state)
    incidents.sort(key=lambda incident: incident.time)
    nonfinite.move_source_rank_first(incidents, state)
    ordering.move_root_cause_first(incidents)
    # Iterate in reverse, so that a cascade of worker failures is traced back to the first one.
    failures: list[Incident] = []
    warnings: list[Finding] = []
    for incident in reversed(incidents):
        if incident.severity is Severity.FAILURE or _has_caused_failures(incident, failures, state):
            failures.insert(0, incident)
        elif _is_reportable_warning(incident):
            warnings.insert(0, incident.symptom or incident.finding)
    failures[:0] = _find_preceding_signal(failures, state, output)
    _add_dead_worker_evidence(failures)
    if failures:
        failures[:0] = desync.find_desync_cause(failures[0], state)
        job.attribute_to_lost_node(failures[0], state)
    for process in state.processes.values() if failures else ():
        environment_events = process.get_incidents(BadEnvironmentEvent)
        warnings += [
            updates.create_environment_finding(event, process)
            for event in environment_events
            if event["time"] <= failures[0].time
        ]
    if failures or state.end is None:
        warnings += state.get_active_findings()
    findings = _merge_duplicates(
        [finding for failure in failures for finding in _get_reported_findings(failure, failures[0])]
    )
    warnings = _merge_duplicates(
        [
            *warnings,
            *stragglers.generate_warnings(RankGroup.from_state(state)),
            *_find_coverage_gaps(state, failed=bool(failures)),
        ]
    )
    if not failures:
        return Verdict(warnings=warnings, unchecked=state.get_unchecked()), None
    job_summary = job.describe_job(state, failures[0])
    return Verdict(findings[0], findings[1:], warnings, job=job_summary, unchecked=state.get_unchecked()), failures[0]


def _get_reported_findings(failure: Incident, first_failure: Incident) -> list[Finding]:
    """Omits the diagnosis of a later error, except a kernel assertion, which the error text does not contain."""
    is_kernel_assert = any(rule.name == (failure.fault or {}).get("rule") for rule in asserts.RULES)
    is_diagnosis_reported = (
        failure.symptom is None or is_kernel_assert or failure.finding.summary == first_failure.finding.summary
    )
    return [
        *([failure.finding] if is_diagnosis_reported else []),
        *filter(None, [failure.symptom]),
        *failure.consequences,
    ]


def _collect_incidents(state: RunState, output: str) -> Iterator[Incident]:
    for process in state.processes.values():
        for event in process.incidents:
            if event["type"] == "nonfinite":
                yield updates.create_incident(event, process)
            elif event["type"] == "exception":
                yield from filter(None, [exceptions.create_incident(event, process, state)])
            elif event["type"] == "hang":
                yield incidents.create_incident(event, process)
            elif event["type"] == "gpu_oom":
                yield from filter(None, [memory.create_recovered_oom_incident(event, process, state)])
            elif event["type"] in ("notice", "internal_error"):
                prefix = "a hook failed, and the job went on: " if event["type"] == "internal_error" else ""
                yield Incident(
                    event["time"], Severity.WARNING, create_finding(process, "gpumon", prefix + event["text"])
                )
        yield from (log_reports.create_incident(event, process) for event in process.get_events(ReportEvent))
        yield from filter(None, [deaths.create_incident(process, state, output)])


def _has_failure(incidents: list[Incident]) -> bool:
    return any(incident.severity is Severity.FAILURE for incident in incidents)


def _get_interrupt_time(state: RunState) -> float:
    """Returns the time at which Ctrl-C ended the job, or infinity if there was none or training continued."""
    times = [event["time"] for event in state.signals if event["signal"] == signal.SIGINT]
    for process in filter(state.is_root, state.processes.values()):
        times += [event["time"] for event in process.incidents if exceptions.is_interrupt(event)]
    if state.end and state.job_status in (-signal.SIGINT, 128 + signal.SIGINT):
        times.append(state.end["time"])
    last_step_time = max((process.last_step_time for process in state.processes.values()), default=0.0)
    return min((time for time in times if time > last_step_time - CONSEQUENCE_WINDOW_SECONDS), default=math.inf)


def _get_stop_time(state: RunState) -> float:
    times = [event["time"] - deaths.DETECTION_DELAY_SECONDS for event in state.signals if event.get("by_gpumon")]
    return min(times, default=math.inf)


def _find_preceding_signal(failures: list[Incident], state: RunState, output: str) -> list[Incident]:
    """A job that handles SIGTERM or SIGHUP may exit with an error that does not mention the signal."""
    first_failure = next(iter(failures), None)
    if first_failure is None or first_failure.original_kind not in ("exception", "exit") or not state.job_status:
        return []
    for event in state.signals:
        signal_number, context = event["signal"], RuleContext(first_failure, state)
        is_recent = 0 <= first_failure.time - event["time"] <= CONSEQUENCE_WINDOW_SECONDS and not _has_trained_after(
            event["time"], state
        )
        if signal_number in (signal.SIGTERM, signal.SIGHUP) and is_recent and context.signal != signal_number:
            finding = Finding(
                "killed", f"the job was sent {units.get_signal_name(signal_number)}", step=first_failure.finding.step
            )
            signal_incident = Incident(
                event["time"],
                Severity.FAILURE,
                finding,
                first_failure.process,
                fault=first_failure.fault,
                signal=signal_number,
            )
            catalogue.apply_rules(RuleContext(signal_incident, state, output))
            return [signal_incident]
    return []


def _has_trained_after(time: float, state: RunState) -> bool:
    return any(process.last_step_time > time + _STEP_IN_FLIGHT_SECONDS for process in state.processes.values())


def _create_exit_status_incident(state: RunState) -> Incident:
    assert state.end is not None
    status = state.end["status"]
    assert status is not None
    kind = deaths.NATIVE_CRASHES[-status][0] if -status in deaths.NATIVE_CRASHES else "killed" if status < 0 else "exit"
    finding = Finding(
        kind, f"the job {'was ' * (status < 0)}{units.describe_exit_status(status)}", ["no exception or crash was seen"]
    )
    trainers = [
        process
        for process in state.processes.values()
        if process.get_events(TapeStartEvent) and state.get_exit_status(process) != 0
    ]
    signal_number = -status if status < 0 else None
    if len(trainers) != 1:
        return Incident(state.end["time"], Severity.FAILURE, finding, signal=signal_number)
    finding.pid, finding.step = trainers[0].pid, trainers[0].step_count
    fault: Fault = {"kind": bundle.EXCEPTION, "tape": deaths.find_last_tape(trainers[0])}
    return Incident(state.end["time"], Severity.FAILURE, finding, trainers[0], fault=fault, signal=signal_number)


def _has_caused_failures(suspect: Incident, later_failures: list[Incident], state: RunState) -> bool:
    """Whether `suspect`, the failure of a worker or thread that had not trained, caused `later_failures`."""
    if suspect.severity is not Severity.SUSPECT or not later_failures or suspect.process is None:
        return False
    if suspect.disposition == events.FORWARDED:
        if suspect.process.series and any(
            ordering.get_secondary_error(failure) is SecondaryError.LAUNCHER for failure in later_failures
        ):
            return True  # Ray Tune reports only that a trial failed.
        return any(exceptions.is_reraised(suspect, failure) for failure in later_failures)
    next_failure = later_failures[0]
    if is_event(next_failure.event, HangEvent):
        return suspect.event is not None and suspect.event["time"] == next_failure.event["after"]
    if suspect.finding.summary == next_failure.finding.summary:
        return True
    if ordering.is_secondary_error(next_failure, suspect):
        return True
    if next_failure.original_kind not in ("exception", "exit", "killed") or state.end is None or state.job_status == 0:
        return False
    if next_failure.finding.kind not in ("exception", "exit", "killed", suspect.finding.kind):
        return False  # `next_failure` has an independent cause.
    if suspect.event_type == "process_end" and suspect.process.series:
        return True
    processes = state.processes.values()
    if _has_trained_after(suspect.time, state) or next_failure.time - suspect.time > CONSEQUENCE_WINDOW_SECONDS:
        return False
    if suspect.process.role or suspect.disposition == events.ENDED_THREAD:
        return True
    # A plain subprocess may be a probe that is expected to fail. It counts only if its status failed the job.
    has_later_process = any(process.start["time"] > suspect.time for process in processes)
    exception_type = next_failure.exception["chain"][0]["type"] if next_failure.exception else "SystemExit"
    return not has_later_process and exception_type in _CHILD_ERRORS


def _add_dead_worker_evidence(failures: list[Incident]) -> None:
    """Names the failed worker in its parent's findings, because a connection error does not identify it."""
    worker = failures[0].process if failures else None
    if worker is None or worker.role is None or worker.end is None:
        return
    for failure in failures[1:]:
        if failure.process and (failure.process.node, failure.process.pid) == (worker.node, worker.parent_pid):
            failure.finding.evidence.append(f"raised after the failure of {worker.role} (pid {worker.pid})")


def _is_reportable_warning(incident: Incident) -> bool:
    """A failed probe, a helper's exit status and a worker's SIGTERM are normal, and produce no warning."""
    if incident.disposition in (events.ENDED_PROCESS, events.HANDLED_AT_EXIT):
        return incident.process is not None and incident.process.role is not None
    if incident.event_type == "process_end":
        return incident.process is not None and bool(incident.process.series) and incident.signal == signal.SIGKILL
    return incident.disposition != events.EXITED


def _find_coverage_gaps(state: RunState, failed: bool) -> Iterator[Finding]:
    if (
        state.end
        and not state.get_unchecked()
        and not (state.start and state.start.get("attached"))
        and not any(process.is_hooked for process in state.processes.values())
    ):
        advice = "python -I, -E and -S, and wrappers that replace PYTHONPATH, keep the hooks out"
        yield Finding("gpumon", "no Python process was hooked, so only the exit status was seen", advice=advice)
    exits = [event for process in state.processes.values() for event in process.get_events(ProcessExitEvent)]
    if failed and (dropped := sum(event["dropped"] for event in exits)):
        yield Finding("gpumon", f"{dropped} events were dropped so as not to hold the job up")


def _merge_duplicates(findings: list[Finding]) -> list[Finding]:
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.summary, finding.file, finding.line), []).append(finding)
    for first, *duplicates in groups.values():
        pids = {finding.pid for finding in (first, *duplicates) if finding.pid is not None}
        ranks = {finding.rank for finding in (first, *duplicates) if finding.rank is not None}
        if len(pids) > max(len(ranks), 1):
            first.evidence.append(f"the same in {len(pids)} processes: {format_numbers(pids)}")
        elif len(ranks) > 1:
            first.evidence.append(f"the same in {len(ranks)} ranks: {format_ranges(ranks)}")
        elif duplicates and not nonfinite.is_source_unknown(first):
            first.evidence.append(f"{len(duplicates) + 1} times")
    return [first for first, *_ in groups.values()]
