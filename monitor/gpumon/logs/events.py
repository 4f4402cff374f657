"""Converts the matches in the logs of one job to the events of a run."""

from __future__ import annotations

import contextlib
import re
import shlex
import signal
from collections.abc import Iterator, Sequence
from typing import cast

from gpumon.diagnosis import log_reports
from gpumon.logs import notices, outcomes
from gpumon.logs.log_match import ASSERTION, EXCEPTION, MAX_KEPT_MATCHES, XID, LogMatch, PrintedFrame, ScanResult, Scope
from gpumon.logs.scanner import Scanner
from gpumon.probes import c_stack
from gpumon.state.events import (
    AlertEvent,
    Disposition,
    Event,
    ExceptionEvent,
    JobStartEvent,
    LogFields,
    ReportEvent,
    XidEvent,
    merge_fields,
)
from gpumon.state.records import ChainLink, Frame, LogHint
from gpumon.state.verdict import UNSEEN_PREFIX, Finding
from gpumon_hooks.formats import events

# Logs have no common clock. Synthetic times this far apart preserve the order of the errors, and keep them close enough
# for the diagnosis to relate them.
_TICK_SECONDS = 1e-5
MAX_MATCHES = 10_000
_AFTER_ASSERT = re.compile(
    r"CUDA error|CU[A-Z]+_STATUS_|device-side assert|cuda runtime error|(?i:cublas runtime error)"
)
_STDLIB = re.compile(r"(.*/(?:lib(?:64)?/python[\d.]+t?|[Ll]ib(?=/[\w/]+\.py)))/(?!site-packages|dist-packages)")
_IGNORED_FILE = re.compile(r"\.pyx$|/bin/(?:torchrun|accelerate|deepspeed)$")


# No process of a log has this pid, so none counts as the job's root.
_NO_ROOT_PID = -1


def build_events(scanners: Sequence[Scanner]) -> Iterator[Event]:
    results = [scanner.result for scanner in scanners]
    failures_by_scanner = {scanner: outcomes.find_failures(scanner.result) for scanner in scanners}
    has_failed = any(failures_by_scanner.values())
    yield _build_job_start(results)
    classified = [
        (scanner.result, log_match, fields)
        for scanner in scanners
        for log_match, fields in _classify_matches(scanner, failures_by_scanner[scanner], has_failed)
    ]
    kept = sorted(classified, key=lambda item: item[2]["went_on"])[:MAX_MATCHES]
    for number, (result, log_match, fields) in enumerate(kept, 1):
        yield from _build_match_events(log_match, result, number * _TICK_SECONDS, str(number), fields)
    read_errors = [read_error for result in results for read_error in result.read_errors]
    evicted_count = sum(max(0, result.match_count - 2 * MAX_KEPT_MATCHES) for result in results)
    if dropped_count := len(classified) - len(kept) + evicted_count:
        read_errors.append(f"there are too many errors to weigh them all: {dropped_count} were left out")
    yield from (_build_alert(Finding("gpumon", read_error)) for read_error in read_errors)


def _build_job_start(results: list[ScanResult]) -> JobStartEvent:
    hints: list[LogHint] = [
        {"subject": subject, "text": line.text, "log_line": line.number}
        for result in results
        for subject, line in result.hints.items()
    ]
    command: list[str] = []
    for hint in hints:
        if hint["subject"] == "command":
            with contextlib.suppress(ValueError):
                command = shlex.split(re.split(r" (?:\d?>|[|&;])", hint["text"])[0])
    ranks = {rank for result in results for rank in (result.rank, *result.ranks_by_pid.values()) if rank is not None}
    return {
        "type": "job_start",
        "time": 0.0,
        "pid": _NO_ROOT_PID,
        "host": "",
        "log": True,
        "command": command,
        "hints": hints,
        "ranks": sorted(ranks),
    }


def _classify_matches(
    scanner: Scanner, failures: list[LogMatch], has_failed: bool
) -> Iterator[tuple[LogMatch, LogFields]]:
    """Yields the matches in log order, each with the fields that depend on the other matches."""
    result, failed = scanner.result, set(failures)
    metric_matches = [log_match for metric in scanner.metrics if (log_match := metric.build_match())][:1]
    # A persistent NaN is a failure if there is no other failure. If there is one, a metric that was finite before it
    # turned NaN is a failure too.
    failed |= {match for match in metric_matches if match.scope != (Scope.UNKNOWN if has_failed else Scope.SCRIPT)}
    metric_matches = [match for match in metric_matches if match in failed or not has_failed]
    assertion = next((log_match for log_match in failures if log_match.kind == ASSERTION), None)
    cuda_errors = [log_match for log_match in failures if assertion and _AFTER_ASSERT.search(_join_messages(log_match))]
    cuda_errors = [log_match for log_match in cuda_errors if log_match.kind != ASSERTION]
    sort_keys = {log_match: log_match.line.number for log_match in (*result.matches, *metric_matches)}
    # The CUDA error that an assert caused has the rank, so it replaces the assert in the order.
    if assertion and cuda_errors:
        sort_keys[cuda_errors[0]] = min(sort_keys[cuda_errors[0]], sort_keys.pop(assertion))
    for log_match in sorted(sort_keys, key=sort_keys.__getitem__):
        evidence = [*log_match.evidence, *c_stack.describe_stack(c_stack.trim_stack(log_match.c_frames))]
        fields: LogFields = {"went_on": log_match not in failed, "evidence": evidence}
        if assertion and (log_match.kind == ASSERTION or log_match in cuda_errors):
            source = log_match if log_match.kind == ASSERTION else assertion
            fields["assertion"] = {"text": source.text, "threads": source.repeat_count, "log_line": source.line.number}
        if log_match in failed and log_match not in metric_matches:
            fields["evidence"] += _describe_uncertainty(log_match, result, is_last=log_match is failures[-1])
        yield log_match, fields


def _join_messages(log_match: LogMatch) -> str:
    return " ".join([log_match.text, *(link.message for link in log_match.chain)])


def _describe_uncertainty(log_match: LogMatch, result: ScanResult, is_last: bool) -> Iterator[str]:
    if result.progress_count - log_match.progress_count >= outcomes.MAX_PROGRESS_LINES:
        yield "the log goes on after it: other processes worked on, or the job was started again"
    elif is_last and log_match.scope is Scope.UNKNOWN and not log_match.thread:
        yield f"{UNSEEN_PREFIX}whether it ended the job; no progress follows it"


def _build_match_events(
    log_match: LogMatch, result: ScanResult, time: float, process_id: str, fields: LogFields
) -> Iterator[Event]:
    line = log_match.line
    fields |= {"log": result.name, "log_line": line.number, "stream": line.stream}
    if log_match.kind == XID and (xid := notices.XID_LINE.search(log_match.text)):
        xid_event = XidEvent(type="gpu_event", time=time, uuid=xid[1], xid=int(xid[2]))
        yield merge_fields(xid_event, fields)
        return
    chain: list[ChainLink] = [
        {
            "type": link.type,
            "message": link.message,
            "frames": _normalize_frames(link.frames),
            "explicit": link.explicit,
            "log_line": link.log_line,
        }
        for link in log_match.chain
    ]
    frames = _normalize_frames(log_match.frames)
    files = [frame[0] for stack in (frames, *(link["frames"] for link in chain)) for frame in stack]
    stdlib = next((match[1] for file in files if (match := _STDLIB.match(file))), "<none>")
    rank = next((rank for rank in (line.rank, result.ranks_by_pid.get(line.pid or 0)) if rank is not None), None)
    yield {
        "type": "process_start",
        "time": time,
        "process": process_id,
        "pid": line.pid or 0,
        "parent_pid": None,
        "command": [],
        "python_version": None,
        "stdlib": stdlib,
        "folder": "",
        "rank": result.rank if rank is None else rank,
    }
    if log_match.role:
        yield {
            "type": "process_role",
            "time": time,
            "process": process_id,
            "role": log_match.role,
            "local_rank": log_match.local_rank,
        }
    if _is_interrupt(log_match):
        yield from _build_interrupt_events(chain[0]["frames"] if chain else frames, stdlib, time, fields)
    elif log_match.kind == EXCEPTION:
        is_feeder = any(frame[2] == "_feed" for link in chain for frame in link["frames"])
        disposition: Disposition = (
            events.LOST_MESSAGE if is_feeder else events.ENDED_THREAD if log_match.thread else log_reports.PRINTED
        )
        thread = log_match.thread or ("QueueFeederThread" if is_feeder else None)
        exception = ExceptionEvent(
            type="exception",
            time=time,
            process=process_id,
            fate=disposition,
            thread=thread,
            chain=chain,
            stacks=[],
            scene=None,
        )
        yield merge_fields(exception, fields)
    else:
        report = ReportEvent(
            type="report", time=time, process=process_id, text=log_match.text, status=log_match.status, frames=frames
        )
        yield merge_fields(report, fields)


def _is_interrupt(log_match: LogMatch) -> bool:
    signatures = {(link.type, link.message.endswith("got signal: 2")) for link in log_match.chain[-1:]}
    return log_match.status == -signal.SIGINT or bool(
        signatures & {("KeyboardInterrupt", False), ("SignalException", True)}
    )


def _build_interrupt_events(frames: list[Frame], stdlib: str, time: float, fields: LogFields) -> Iterator[Event]:
    """Ctrl-C is not a failure, but a user who interrupts a hang needs the location of the hang."""
    if fields["went_on"]:
        return
    finding = Finding("interrupted", "Ctrl-C stopped the job", log=fields["log"], log_line=fields["log_line"])
    finding.set_location(frames, stdlib)
    yield _build_alert(finding)
    yield {"type": "job_signal", "time": time, "signal": signal.SIGINT}


def _build_alert(finding: Finding) -> AlertEvent:
    key = repr((finding.summary, finding.file, finding.line))
    return {"type": "alert", "time": 0.0, "key": key, "withdrawn": False, "finding": finding.to_json()}


def _normalize_frames(frames: list[PrintedFrame]) -> list[Frame]:
    """A printed frame may have its source line as a fourth item, which `Finding.set_location` quotes."""
    return [cast(Frame, (file.replace("\\", "/"), *rest)) for file, *rest in frames if not _IGNORED_FILE.search(file)]
