"""Creates incidents for processes that ended without an exception."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from gpumon.diagnosis.incident import Fault, Incident, Severity, create_finding
from gpumon.probes import c_stack, crash_dump
from gpumon.state.events import (
    ExceptionEvent,
    ProcessEndEvent,
    ProcessExitEvent,
    ProcessRoleEvent,
    TapeStartEvent,
    ThreadStartEvent,
)
from gpumon.state.process import Process
from gpumon.state.records import CrashDump, DumpedThread, ThreadStack
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding
from gpumon.util import units
from gpumon_hooks.formats import bundle, events, frames

NATIVE_CRASHES: dict[int, tuple[str, str]] = {
    signal.SIGSEGV: ("segfault", "segmentation fault"),
    signal.SIGBUS: ("segfault", "bus error"),
    signal.SIGILL: ("segfault", "illegal instruction"),
    signal.SIGFPE: ("segfault", "arithmetic fault"),
    signal.SIGABRT: ("abort", "abort"),
}
# A parent detects a child's exit before the monitor does and may raise at once, so the exit is backdated by this.
DETECTION_DELAY_SECONDS = 0.25
# The longest interval of events that can be lost when a node fails.
_UNRECORDED_SECONDS = 10.0


def create_incident(process: Process, state: RunState, output: str) -> Incident | None:
    end, status = process.end, state.get_exit_status(process)
    if end is None or state.was_stopped_by_job(process):
        return None
    dump = end["crash"]
    # A dump followed by a normal exit comes from a signal that another handler recovered from.
    signal_number = (
        -status
        if status is not None
        else dump["signal"]
        if dump and not process.get_latest_event(ProcessExitEvent)
        else 0
    )
    if status is None and not signal_number:
        return _create_vanished_incident(process, end, state)
    if signal_number < 0:
        return _create_worker_exit_incident(process, end, -signal_number)
    if signal_number == 0 or signal_number in (signal.SIGINT, signal.SIGPIPE):
        return None
    if signal_number not in NATIVE_CRASHES and _is_idle_ray_worker_shutdown(process, end, output):
        return None
    fields, evidence = _describe_progress(process, end)
    thread = None
    if signal_number in NATIVE_CRASHES:
        severity, (kind, summary) = Severity.FAILURE, describe_native_crash(signal_number)
        # If the job enabled faulthandler itself, the dump is in `output`.
        logged_dump = end.get("logged_crash")
        dump = dump or (
            logged_dump
            if logged_dump and logged_dump["signal"] == signal_number
            else _find_dump_in_output(output, signal_number, state)
        )
        thread = crash_dump.get_crashed_thread(dump)
        if not process.is_hooked:
            evidence.append("it was not hooked, so no Python stack was seen")
        elif thread is None:
            evidence.append(
                "no Python stack was seen: the crash came from a native thread, or faulthandler was replaced"
            )
        evidence += c_stack.describe_stack(dump.get("native", ()) if dump else ())
        finding = create_finding(
            process, kind, summary, thread["frames"] if thread else (), evidence=evidence, **fields
        )
        finding.thread = _get_thread_name(process, thread) if thread else None
    else:
        severity = Severity.FAILURE if state.is_root(process) else Severity.SUSPECT
        evidence.append(_describe_last_location(process, end))
        finding = create_finding(
            process, "killed", units.describe_exit_status(-signal_number), evidence=evidence, **fields
        )
        if dump and dump["signal"] == signal_number and (thread := crash_dump.get_crashed_thread(dump)):
            evidence[-1:] = [f"the signal found it at {location}" for location in _format_locations(process, [thread])]
    fault: Fault = {
        "kind": bundle.SIGNAL,
        "signal": signal_number,
        "tape": find_last_tape(process, thread),
        "line": finding.line,
    }
    crash_time = end["crash"].get("time") if end["crash"] else None
    time = _clamp_after_incidents(end["time"] - DETECTION_DELAY_SECONDS if crash_time is None else crash_time, process)
    event, stack = end | {"crash": dump}, thread["frames"] if thread else ()
    return Incident(time, severity, finding, process, event, fault, stack=stack, signal=signal_number)


def describe_native_crash(signal_number: int) -> tuple[str, str]:
    """Returns the finding's kind and summary for `signal_number`."""
    kind, description = NATIVE_CRASHES[signal_number]
    return kind, f"{description} in native code ({units.get_signal_name(signal_number)})"


def _create_worker_exit_incident(process: Process, end: ProcessEndEvent, status: int) -> Incident | None:
    """Reports a worker that called os._exit or C's exit.

    Neither raises an exception, so the parent detects only the exit.
    """
    if process.membership or not process.get_latest_event(ProcessRoleEvent) or process.get_incidents(ExceptionEvent):
        return None
    fields, evidence = _describe_progress(process, end)
    evidence.append("it raised no exception, so it called os._exit, or native code called exit")
    finding = create_finding(
        process, "exit", f"{process.role} {units.describe_exit_status(status)}", evidence=evidence, **fields
    )
    return Incident(
        _clamp_after_incidents(end["time"] - DETECTION_DELAY_SECONDS, process), Severity.SUSPECT, finding, process, end
    )


def _is_idle_ray_worker_shutdown(process: Process, end: ProcessEndEvent, output: str) -> bool:
    """Ray stops each idle worker with a signal, and prints the pid only of a worker that died unexpectedly."""
    if (role := process.get_latest_event(ProcessRoleEvent)) is None or role["role"] != events.RAY_WORKER:
        return False
    return not (end.get("resources") or {}).get("oom_kills") and not re.search(rf"(?i)\bpid: {process.pid}\b", output)


def _create_vanished_incident(process: Process, end: ProcessEndEvent, state: RunState) -> Incident | None:
    """If no exit status is available, treats a hooked process that skipped its exit handlers as killed."""
    node = state.nodes.get(process.node)
    is_status_unavailable = node is not None and (
        node.start.get("attached") or (node.end and node.end.get("recovered"))
    )
    if (
        not is_status_unavailable
        or not process.is_hooked
        or end.get("replaced")
        or process.get_latest_event(ProcessExitEvent)
    ):
        return None
    if not (state.is_root(process) or _has_trained(process, end)):
        return None
    if _has_job_outlived_record(process, end, state):
        summary = f"the record of node {process.node} breaks off, and the job went on: only its monitor was lost"
        return Incident(end["time"], Severity.WARNING, Finding("gpumon", summary))
    fields, evidence = _describe_progress(process, end)
    evidence += ["its status was not seen", _describe_last_location(process, end)]
    summary = "the process vanished without exiting"
    finding = create_finding(process, "killed", summary, evidence=evidence, rule="vanished", **fields)
    fault: Fault = {"kind": bundle.SIGNAL, "signal": None, "tape": find_last_tape(process), "line": None}
    return Incident(
        _clamp_after_incidents(end["time"] - DETECTION_DELAY_SECONDS, process),
        Severity.FAILURE,
        finding,
        process,
        end,
        fault,
    )


def _has_job_outlived_record(process: Process, end: ProcessEndEvent, state: RunState) -> bool:
    """Ranks cannot step without all their peers, so `process` was still alive if its peers stepped after `end`."""
    peers = (peer for peer in state.processes.values() if peer.node != process.node and peer.membership)
    cutoff_time = end["time"] + _UNRECORDED_SECONDS
    return any(peer.start["time"] < end["time"] and peer.last_step_time > cutoff_time for peer in peers)


def _clamp_after_incidents(time: float, process: Process) -> float:
    return max([time, *(event["time"] + 1e-6 for event in process.incidents)])


def _has_trained(process: Process, end: ProcessEndEvent) -> bool:
    return bool(process.series or (end["progress"] and end["progress"]["step"]) or process.get_events(TapeStartEvent))


class _ProgressFields(TypedDict):
    step: int | None
    sample: int | None


def _describe_progress(process: Process, end: ProcessEndEvent) -> tuple[_ProgressFields, list[str]]:
    if not (progress := end["progress"]):
        return {"step": None, "sample": None}, []
    step = progress["step"] if _has_trained(process, end) else None
    return {"step": step, "sample": progress["sample"]}, [f"its phase was: {progress['phase']}"]


def _describe_last_location(process: Process, end: ProcessEndEvent) -> str:
    threads = sorted(end.get("stacks") or (), key=lambda thread: thread["thread"] != "MainThread")
    if not (locations := _format_locations(process, threads)):
        return "a process has no chance to say which line it is on when it is killed"
    age = end.get("stacks_age")
    return f"last seen at {locations[0]}" + ("" if age is None else f", {units.format_duration(age)} before its death")


def _format_locations(process: Process, threads: Sequence[ThreadStack | DumpedThread]) -> list[str]:
    blamed_frames = (frames.find_blamed(thread["frames"], process.start["stdlib"]) for thread in threads)
    return [f"{Path(frame[0]).name}:{frame[1]} in {frame[2]}" for frame in blamed_frames if frame]


def find_last_tape(process: Process, thread: DumpedThread | None = None) -> str | None:
    """Returns the tape of `thread`, or else the tape that `process` started last."""
    tapes = sorted(process.get_events(TapeStartEvent), key=lambda event: event["time"])
    thread_tapes = [event for event in tapes if thread and event["ident"] == thread["ident"]]
    return str((thread_tapes or tapes)[-1]["tape"]) if tapes else None


def _get_thread_name(process: Process, thread: DumpedThread) -> str | None:
    """A single-thread dump has no ident, so only its outermost frames identify the main thread."""
    if starts := [event for event in process.get_events(ThreadStartEvent) if event["ident"] == thread["ident"]]:
        return str(starts[-1]["thread"])
    return None if any(frame[2] == "_bootstrap_inner" for frame in thread["frames"][:2]) else "MainThread"


def _find_dump_in_output(output: str, signal_number: int, state: RunState) -> CrashDump | None:
    """A dump has no pid, so it is used only if exactly one process died from `signal_number`."""
    signalled_processes = [
        process for process in state.processes.values() if state.get_exit_status(process) == -signal_number
    ]
    dump = crash_dump.parse_dump(output) if len(signalled_processes) == 1 else None
    return dump if dump and dump["signal"] == signal_number else None
