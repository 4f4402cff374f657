"""Prints stacks as JSON, one line per process. It is a script, so that a crash in pystack cannot end the monitor.

stack_reader.py frames|locals|native PID...
stack_reader.py core FILE [EXECUTABLE]
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable

from pystack import engine
from pystack.types import NativeFrame, PyThread, frame_type

_MAX_THREADS, _MAX_FRAMES = 256, 100
# A process that is not stopped may change its frames while they are read.
_MAX_ATTEMPTS = 3
# A specialised call of a class pushes a frame without source below that of its __init__. Tracebacks omit it.
_INIT_SHIM_FILE = "__init__"


def _read_process(detail: str, pid: str) -> dict[str, object]:
    should_stop = detail != "frames"
    native = engine.NativeReportingMode.PYTHON if detail == "native" else engine.NativeReportingMode.OFF
    return {
        "threads": _serialise_threads(engine.get_process_threads(int(pid), should_stop, native, locals=should_stop))
    }


def _read_core(file: str, executable: str | None = None) -> dict[str, object]:
    core = engine.CoreFileAnalyzer(file)
    executable = executable or str(next(mapping.path for mapping in core.extract_maps() if mapping.path))
    return {
        "threads": _serialise_threads(engine.get_process_threads_for_core(file, executable, locals=True)),
        "pid": core.extract_pid(),
    }


def _serialise_threads(threads: list[PyThread]) -> list[dict[str, object]]:
    records: list[dict[str, object]] = []
    for thread in threads[:_MAX_THREADS]:
        frames = [frame for frame in thread.frames if frame.code.filename != _INIT_SHIM_FILE][-_MAX_FRAMES:]
        native = [
            [frame.path if frame.linenumber else frame.library, frame.linenumber, frame.symbol]
            for frame in thread.native_frames
            if frame_type(frame, thread.python_version) is NativeFrame.FrameType.OTHER
        ]
        records.append(
            {
                "tid": thread.tid,
                "is_autograd": (thread.name or "").startswith("pt_autograd"),
                "frames": [[frame.code.filename, frame.code.location.lineno, frame.code.scope] for frame in frames],
                "locals": [frame.arguments | frame.locals for frame in frames],
                "native": native[-_MAX_FRAMES:],
                "holds_gil": thread.holds_the_gil > 0,
            }
        )
    return records


def _print_result(read: Callable[..., dict[str, object]], *arguments: str) -> None:
    for _ in range(_MAX_ATTEMPTS):
        try:
            result = read(*arguments)
            break
        except Exception as error:
            result = {"error": str(error).removeprefix("Engine error: ")}
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "core":
        _print_result(_read_core, *sys.argv[2:])
    else:
        for target_pid in sys.argv[2:]:
            _print_result(_read_process, sys.argv[1], target_pid)
