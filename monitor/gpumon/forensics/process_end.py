"""Reads the crash dump and the progress that a terminated process left in its mmap logs."""

from __future__ import annotations

import time

from gpumon.probes import crash_dump
from gpumon.state.events import ProcessEndEvent, ProcessExitEvent, StacksEvent
from gpumon.state.process import Process
from gpumon.state.records import CrashDump
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.pinned_files import get_readable_path


def read_process_end(mmap_logs: MmapLogs, process: Process, status: int | None) -> ProcessEndEvent:
    event: ProcessEndEvent = {
        "type": "process_end",
        "time": time.time(),
        "process": process.id,
        "status": status,
        "crash": _read_crash(mmap_logs, process.id),
        "progress": mmap_logs.read_progress(process.id),
    }
    if (stacks := process.get_latest_event(StacksEvent)) is not None and not process.get_latest_event(ProcessExitEvent):
        event["stacks"], event["stacks_age"] = stacks["threads"], event["time"] - stacks["time"]
    return event


def _read_crash(mmap_logs: MmapLogs, process_id: str) -> CrashDump | None:
    path = get_readable_path(mmap_logs.directory / f"{process_id}.crash")
    try:
        dump = crash_dump.parse_dump(path.read_text(errors="replace"))
        return dump | {"time": path.stat().st_mtime} if dump else None
    except OSError:
        return None
