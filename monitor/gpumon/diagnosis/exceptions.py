"""Creates incidents for exceptions, with their severity and the root cause in their chain."""

from __future__ import annotations

import itertools
import re
from typing import Final

from gpumon.diagnosis import log_reports
from gpumon.diagnosis.incident import Incident, Severity, create_fault, create_finding
from gpumon.diagnosis.rules.workers import MISSING_MAIN_GUARD, WORKER_DIED_PATTERN
from gpumon.state.events import ExceptionEvent, IncidentEvent
from gpumon.state.process import Process
from gpumon.state.records import ChainLink
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding
from gpumon_hooks.formats import bundle, events, frames

_MAX_SUMMARY_LENGTH = 300
# These types are caught in normal control flow, so an error raised while handling one is not caused by it.
_ROUTINELY_CAUGHT_TYPES = frozenset(
    {"KeyError", "AttributeError", "StopIteration", "ImportError", "ModuleNotFoundError", "Empty", "KeyboardInterrupt"}
)
# Python attaches this as the `__cause__` of the real error, only to show the location of the lazy import.
_LAZY_IMPORT_NOTE = re.compile(r"(?:lazy|deferred) import of '.*' raised an exception during resolution")
_EXIT_DISPOSITIONS: Final = (events.HANDLED_AT_EXIT, events.EXITED)


def create_incident(event: ExceptionEvent, process: Process, state: RunState) -> Incident | None:
    severity = _get_severity(event, process, state)
    if severity is None:
        return None
    failure_context, (last_link, *earlier_links) = event["scene"] or {}, event["chain"]
    chain = [last_link, *(link for link in earlier_links if not _LAZY_IMPORT_NOTE.fullmatch(link["message"]))]
    root_index = _find_root_index(chain, raised_by_torch=failure_context.get("call") is not None)
    finding, *consequences = (
        _create_link_finding(link, event, process, state) for link in reversed(chain[: root_index + 1])
    )
    finding.sample = failure_context.get("sample")
    if event["fate"] in (events.ENDED_THREAD, events.LOST_MESSAGE):
        finding.evidence.append(f"it {event['fate']} ({event['thread']})")
    fault = create_fault(bundle.EXCEPTION, failure_context) | {"exceptions": [link["type"] for link in chain]}
    text, stack = _format_chain(chain, root_index), chain[root_index]["frames"]
    incident = Incident(event["time"], severity, finding, process, event, fault, consequences, text, stack)
    return log_reports.apply_log_fields(incident) if "log" in event else incident


def is_interrupt(event: IncidentEvent) -> bool:
    return bool(event["type"] == "exception" and event["chain"][0]["type"] == "KeyboardInterrupt")


def is_reraised(forwarded: Incident, later: Incident) -> bool:
    """Whether `later` repeats the message of `forwarded`, as when a pool or DataLoader re-raises in the parent."""
    if forwarded.exception is None or later.exception is None or later.process is forwarded.process:
        return False
    original = forwarded.exception["chain"][0]
    return any(
        original["message"][:200] in link["message"] and original["type"] in link["type"] + link["message"]
        for link in later.exception["chain"]
    )


def _get_severity(event: ExceptionEvent, process: Process, state: RunState) -> Severity | None:
    disposition, has_trained = event["fate"], bool((event["scene"] or {}).get("trained"))
    if is_interrupt(event):
        return None
    if disposition == events.LOST_MESSAGE:
        return Severity.WARNING
    if MISSING_MAIN_GUARD in event["chain"][0]["message"]:
        return Severity.FAILURE  # No worker can start, and a Pool respawns them indefinitely.
    if disposition == events.FORWARDED:
        # If only the workers are monitored, the caller's handling of the exception cannot be observed.
        return Severity.FAILURE if process.series and state.start and state.start.get("hosted") else Severity.SUSPECT
    if disposition == events.ENDED_THREAD:
        return Severity.FAILURE if has_trained else Severity.SUSPECT
    if disposition in _EXIT_DISPOSITIONS:
        # SystemExit may be caught, or raised in a thread. Only the last one before a nonzero exit status counts.
        exit_events = process.get_exceptions(*_EXIT_DISPOSITIONS, events.ENDED_PROCESS)
        # multiprocessing ends a spawned process with a sys.exit of its own, which only repeats the status.
        exit_events = [other for other in exit_events if not _is_spawn_exit(other)] or exit_events
        if exit_events[-1] is not event or (state.get_exit_status(process) or 0) <= 0:
            return None
    if state.is_root(process) or (disposition != events.EXITED and (has_trained or process.series)):
        return Severity.FAILURE
    return Severity.SUSPECT


def _is_spawn_exit(event: ExceptionEvent) -> bool:
    return event["fate"] == events.EXITED and any(
        frame[2] == "spawn_main" for frame in event["chain"][0]["frames"][-1:]
    )


def _find_root_index(chain: list[ChainLink], raised_by_torch: bool) -> int:
    root_index = 0
    for index, link in enumerate(chain[1:], 1):
        is_routine = link["type"] in _ROUTINELY_CAUGHT_TYPES and not (chain[index - 1]["explicit"] or raised_by_torch)
        # An empty queue or a refused connection is only a symptom of the worker's exit.
        is_symptom = chain[index - 1]["explicit"] and re.search(WORKER_DIED_PATTERN, chain[index - 1]["message"])
        if is_routine or is_symptom or link["type"].endswith("RemoteTraceback"):
            break
        root_index = index
    return root_index


def _format_chain(chain: list[ChainLink], root_index: int) -> str:
    """Formats the root error and the errors explicitly chained from it. Errors raised during cleanup are unrelated."""
    links = [chain[root_index], *itertools.takewhile(lambda link: link["explicit"], reversed(chain[:root_index]))]
    return "\n".join(f"{link['type']}: {link['message']}" for link in links)


def _create_link_finding(link: ChainLink, event: ExceptionEvent, process: Process, state: RunState) -> Finding:
    first_line, *other_lines = [line for line in link["message"].splitlines() if line.strip(" \t=")] or [""]
    summary = f"{link['type']}: {first_line.strip()[:_MAX_SUMMARY_LENGTH]}".removesuffix(": ")
    if link["type"] == "SystemExit" and "log" not in event:
        status = state.get_exit_status(process)
        summary = f"sys.exit({first_line[:_MAX_SUMMARY_LENGTH]}) ended the process with status {status}"
    if "log" in event:  # A log does not mark the end of a message, so the next line counts only after a colon.
        other_lines = other_lines[:1] if first_line.endswith(":") else []
    evidence = [line.strip()[:_MAX_SUMMARY_LENGTH] for line in other_lines[-1:]]
    if event["fate"] == log_reports.PRINTED and process.role and process.rank is None:
        evidence.append(f"raised in {process.role}")
    step = (event["scene"] or {}).get("step") if process.series or (event["scene"] or {}).get("trained") else None
    step = 0 if step is None and (event["scene"] or {}).get("tape") else step
    # An error caught by a library has only the frames below the handler. The last error has the outer frames.
    stack = link["frames"]
    if stack and frames.find_innermost(stack, frames.USER, process.start["stdlib"]) is None:
        stack = [*event["chain"][0]["frames"], *stack]
    return create_finding(
        process,
        "exception",
        summary,
        stack,
        evidence=evidence,
        step=step,
        thread=event["thread"],
        log_line=link.get("log_line"),
    )
