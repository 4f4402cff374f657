"""The event log: a description of each event of a run, in chronological order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumon.state.events import IncidentEvent, JobEndEvent, ProcessEndEvent
from gpumon.state.process import Process
from gpumon.state.records import Frame
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding
from gpumon.util import units
from gpumon.views.content import commands, formatting, severity, workers, xids
from gpumon.views.content.blocks import Cell, Column, Table
from gpumon.views.sources.source import Source
from gpumon.views.styled import DIM, FAULT, GOOD, WARN, Line, make_line, make_span, make_status_span
from gpumon_hooks.formats.events import ENDED_PROCESS

# torchrun's error messages start with a line of "=" characters.
_BANNER = re.compile(r"\A\s*(=+\n)?")
_STAGE_SUBJECTS = {"forward": "the loss is", "backward": "the gradients are", "update": "the updated weights are"}


class Entry(NamedTuple):
    time: float
    # The tone is DIM for routine lifecycle events.
    tone: str
    subject: str
    text: str
    details: tuple[str, ...] = ()
    repeat_count: int = 1

    def format_line(self) -> Line:
        first_line, newline, _ = self.text.partition("\n")
        summary = make_span(f"  {first_line}") if self.tone == DIM else make_status_span(self.tone, first_line)
        return make_line(
            summary,
            make_span(" …" if newline else "", DIM),
            make_span(f"  x{self.repeat_count}" if self.repeat_count > 1 else "", DIM),
        )


def list_entries(source: Source, notable_only: bool = False) -> list[Entry]:
    """Returns the entries, oldest first. `notable_only` omits routine starts and exits."""
    state = source.state
    log_entries = [*_iter_job_entries(state)]
    if state.end and not notable_only:  # The status line already shows the end of the job.
        tone = FAULT if state.job_status and source.cause else DIM
        log_entries.append(Entry(state.end["time"], tone, "job", describe_job_end(state.end)))
    for process in state.processes.values():
        log_entries += [_make_incident_entry(event, process, source) for event in process.incidents]
        if not notable_only:
            log_entries.append(
                Entry(process.start["time"], DIM, workers.get_process_name(process), _describe_process_start(process))
            )
        if process.end is not None and (notable_only or not (state.end and state.is_root(process))):
            log_entries.append(_make_process_end_entry(process, process.end, source))
    return sorted(
        (entry for entry in log_entries if not notable_only or entry.tone != DIM), key=lambda entry: entry.time
    )


def collapse_repeats(log_entries: list[Entry]) -> list[Entry]:
    """Collapses consecutive entries that have the same text into one entry."""
    result = []
    for _, group in itertools.groupby(log_entries, key=lambda entry: entry.text):
        first, *rest = group
        names = list(dict.fromkeys(entry.subject for entry in (first, *rest)))
        subject, details = first.subject, first.details
        if len(names) > 1:
            subject, details = f"{subject} +{len(names) - 1}", (*details, ", ".join(names))
        result.append(Entry(first.time, first.tone, subject, first.text, details, 1 + len(rest)))
    return result


def build_table(visible_entries: list[Entry], origin: float | None = None) -> Table:
    """Builds the event table. Times are relative to `origin`, or wall-clock times if `origin` is None."""
    columns = [Column("time", align_right=True), Column("where", 8, drop=1), Column("  what", 30, flexible=True)]
    times = [
        formatting.format_clock_time(entry.time) if origin is None else format_time_offset(origin, entry)
        for entry in visible_entries
    ]
    rows: list[list[Cell]] = [
        [make_span(time_text, DIM), make_span(entry.subject, DIM), entry.format_line()]
        for time_text, entry in zip(times, visible_entries, strict=True)
    ]
    return Table(columns, rows)


def describe_job_end(end: JobEndEvent) -> str:
    """Describes how the job ended."""
    if end["status"] is not None:
        return units.describe_exit_status(end["status"])
    return "detached" if end.get("detached") else "ended, status not seen"


def format_time_offset(origin: float, entry: Entry) -> str:
    return f"{entry.time - origin:+.3f} s"


def _iter_job_entries(state: RunState) -> Iterator[Entry]:
    if state.start:
        yield Entry(state.start["time"], DIM, "job", f"watching {commands.format_short(state.start['command'])}")
    for event in state.signals:
        yield Entry(event["time"], DIM, "job", f"was sent {units.get_signal_name(event['signal'])}")
    for xid_event in state.gpu_events:
        yield Entry(xid_event["time"], WARN, "driver", xids.describe_event(xid_event, state))
    findings_by_key: dict[str, Finding] = {}
    for alert in state.alerts:
        if alert["finding"]:
            findings_by_key[alert["key"]] = Finding.from_json(alert["finding"])
        finding = findings_by_key.get(alert["key"]) or Finding("", "an earlier alert")
        subject = f"pid {finding.pid}" if finding.pid else "job"
        if alert["withdrawn"]:
            yield Entry(alert["time"], GOOD, subject, f"over: {finding.summary}")
        else:
            yield Entry(
                alert["time"],
                WARN,
                subject,
                _prefix_step(finding.step, finding.summary),
                _format_finding_details(finding),
            )


def _make_incident_entry(event: IncidentEvent, process: Process, source: Source) -> Entry:
    tone = severity.get_error_tone(source, process, event["time"])
    details: tuple[str, ...] = ()
    if event["type"] == "nonfinite" or event["type"] == "gpu_oom" or event["type"] == "bad_environment":
        details = _format_stack_location(event["frames"])
    match event["type"]:
        case "exception":
            error = event["chain"][0]
            message = _BANNER.sub("", error["message"])
            description = error["type"] + (f": {message}" if message else "")
            details = (*_format_stack_location(error["frames"]), f"it {event['fate']}")
            tone = DIM if error["type"] == "KeyboardInterrupt" else tone
        case "nonfinite":
            description = f"{_STAGE_SUBJECTS[event['stage']]} not finite" + ("" if event["applied"] else "; no update")
            tone = tone if event["applied"] else WARN
        case "hang":
            finding = Finding.from_json(event["finding"])
            description, details = finding.summary, _format_finding_details(finding)
        case "gpu_oom":
            requested = formatting.format_optional(event["requested"], units.format_size)
            description = f"out of memory on cuda:{event['device']}, asking for {requested}"
        case "bad_environment":
            description, tone = f"{event['name']} returned {event['value']} in its {event['field']}", WARN
        case _:
            description, tone = f"gpumon: {event['text']}", WARN
    return Entry(
        event["time"],
        tone,
        workers.get_process_name(process),
        _prefix_step(severity.get_incident_step(event), description),
        details,
    )


def _make_process_end_entry(process: Process, end: ProcessEndEvent, source: Source) -> Entry:
    state, end_time = source.state, severity.get_end_time(end)
    status, subject = state.get_exit_status(process), workers.get_process_name(process)
    if state.was_stopped_by_job(process):
        return Entry(end["time"], DIM, subject, "stopped by the job")
    has_raised = bool(process.get_exceptions(ENDED_PROCESS))
    is_notable = status and not has_raised and (status < 0 or process.role or process.series)
    description = (
        "replaced by exec" if end.get("replaced") else "ended" if status is None else units.describe_exit_status(status)
    )
    return Entry(
        end_time, severity.get_error_tone(source, process, end_time) if is_notable else DIM, subject, description
    )


def _describe_process_start(process: Process) -> str:
    method = f" by {process.start_method}" if process.start_method else ""
    return f"started{method}" + ("" if process.role else f": {commands.format_short(process.start['command'])}")


def _prefix_step(step: int | None, description: str) -> str:
    return description if step is None else f"step {step:,}: {description}"


def _format_stack_location(stack: list[Frame]) -> tuple[str, ...]:
    return (f"at {formatting.format_call_site(stack)}",) if stack else ()


def _format_finding_details(finding: Finding) -> tuple[str, ...]:
    location = [f"at {formatting.format_location(finding.file, finding.line)}"] if finding.file else []
    return *location, *finding.evidence, *([f"try: {finding.advice}"] if finding.advice else [])
