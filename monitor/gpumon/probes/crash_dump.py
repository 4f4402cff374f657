"""Reads what faulthandler writes on a segfault or an abort."""

from __future__ import annotations

import os
import re
import signal

from gpumon.probes import c_stack
from gpumon.state.records import CrashDump, DumpedThread, Frame
from gpumon_hooks.formats import frames

SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}
_MAX_LOG_BYTES = 256 << 10
_DUMP_START = re.compile(f"Fatal Python error: ({'|'.join(SIGNALS)})")
# A dump of a single thread has the heading "Stack".
THREAD_HEADER = re.compile(
    r"(?:(Current thread|Thread) (0x[0-9a-f]+)(?: \[.{0,99}\])?|Stack) \(most recent call first\):"
)
_FRAME_PATTERN = re.compile(r'\s*File "(.*)", line (\d{1,9}) in ?(\S*)')


def parse_dump(text: str) -> CrashDump | None:
    """Parses the last dump in `text`: its signal, each thread's frames, and the `native` frames of the crash.

    `current` marks the thread that crashed. No thread has it if that thread was not started by Python.
    """
    *_, start = None, *_DUMP_START.finditer(text)
    if start is None:
        return None
    threads: list[DumpedThread] = []
    c_frames = []
    for line in text[start.end() :].splitlines():
        if header := THREAD_HEADER.match(line):
            threads.append({"ident": int(header[2] or "0", 16), "current": is_current_thread(header), "frames": []})
        elif (frame := parse_frame(line)) and threads:
            threads[-1]["frames"].append(frame)
        elif frame := c_stack.parse_frame(line):
            c_frames.append(frame)
    native = c_stack.trim_stack(c_frames)
    for dumped_thread in threads:
        dumped_thread["frames"] = [
            frame for frame in reversed(dumped_thread["frames"]) if frames.remove_hook_frames([frame])
        ]
        dumped_thread["native"] = native if dumped_thread["current"] else []
    return {"signal": int(SIGNALS[start[1]]), "threads": threads, "native": native}


def is_current_thread(header: re.Match[str]) -> bool:
    return header[1] != "Thread"


def parse_frame(line: str) -> Frame | None:
    match = _FRAME_PATTERN.match(line)
    return (_unescape_text(match[1]), int(match[2]), _unescape_text(match[3])) if match else None


def get_crashed_thread(dump: CrashDump | None) -> DumpedThread | None:
    return next((thread for thread in dump["threads"] if thread["current"]), None) if dump else None


def _unescape_text(text: str) -> str:
    """Decodes backslash escapes, because faulthandler writes only ASCII."""
    return re.sub(
        r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})", lambda code: chr(int(code[0][2:], 16)), text
    )


def read_last_dump(path: str, offset: int) -> CrashDump | None:
    """Returns the last dump that was written to `path` after `offset`."""
    try:
        with open(path, "rb") as log:
            log.seek(max(offset, log.seek(0, os.SEEK_END) - _MAX_LOG_BYTES))
            return parse_dump(log.read(_MAX_LOG_BYTES).decode(errors="replace"))
    except OSError:
        return None
