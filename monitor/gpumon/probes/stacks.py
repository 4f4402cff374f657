"""Reads stacks from another process, which works if the target is stuck or holds the GIL, and on a core file."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from gpumon.probes import ptrace
from gpumon.redaction.masker import Masker
from gpumon.state.process import Process
from gpumon.state.records import Frame, ThreadDetails, ThreadStack
from gpumon_hooks.formats import frames

# Only FRAMES leaves the process running. The others stop it for a few tenths of a second.
FRAMES, LOCALS, NATIVE = "frames", "locals", "native"
_READER_SCRIPT = Path(__file__).with_name("stack_reader.py")
_TIMEOUT_SECONDS, _CORE_TIMEOUT_SECONDS = 20.0, 300.0


class _RawThread(ThreadDetails):
    frames: list[Frame]


class _ReaderResult(TypedDict, total=False):
    """One line of the output of stack_reader.py. It has `error`, or else `threads` and, for a core file, `pid`."""

    error: str
    threads: list[_RawThread]
    pid: int


class StackReadError(Exception):
    """The stacks cannot be read. The message gives the reason."""


def read_process_stacks(pid: int, detailed: bool = False) -> list[ThreadStack]:
    return _build_thread_stacks(
        _run_reader([NATIVE if detailed else FRAMES, str(pid)], 1, _TIMEOUT_SECONDS)[0], pid, {}, Masker()
    )


def read_stacks_by_process(
    processes: Sequence[Process], detail: str, masker: Masker
) -> dict[str, list[ThreadStack] | str]:
    """Returns, by process id, the threads or the reason that they could not be read."""
    stacks_by_process: dict[str, list[ThreadStack] | str] = {}
    results = _run_reader(
        [detail, *(str(process.pid) for process in processes)], len(processes), _TIMEOUT_SECONDS + len(processes)
    )
    for process, result in zip(processes, results, strict=True):
        try:
            stacks_by_process[process.id] = _build_thread_stacks(
                result, process.pid, process.get_thread_names(), masker
            )
        except StackReadError as error:
            stacks_by_process[process.id] = str(error)
    return stacks_by_process


def read_core_stacks(file: Path, executable: Path | None, masker: Masker) -> tuple[int, list[ThreadStack]]:
    """Returns the pid of the process that dumped the core file, and its threads."""
    result = _run_reader(["core", str(file), *map(str, filter(None, [executable]))], 1, _CORE_TIMEOUT_SECONDS)[0]
    if "error" in result:
        raise StackReadError(result["error"])
    return result["pid"], _build_thread_stacks(result, result["pid"], {}, masker)


def _run_reader(arguments: list[str], result_count: int, timeout_seconds: float) -> list[_ReaderResult]:
    # With the script's directory on sys.path, gpumon's modules would shadow those that pystack imports.
    bootstrap_code = f"import runpy, sys; del sys.path[0]; runpy.run_path({str(_READER_SCRIPT)!r}, run_name='__main__')"
    try:
        reader = ptrace.start_tracer([sys.executable, "-c", bootstrap_code, *arguments], stdout=subprocess.PIPE)
        # The reader is never killed, because that could leave the target process stopped.
        lines, failure = (
            reader.communicate(timeout=timeout_seconds)[0].splitlines(),
            "pystack is not installed, or crashed",
        )
    except (subprocess.TimeoutExpired, OSError):
        lines, failure = [], "pystack did not answer"
    results: list[_ReaderResult] = []
    for line in lines:
        with contextlib.suppress(ValueError):
            results.append(json.loads(line))
    return results + [_ReaderResult(error=failure)] * (result_count - len(results))


def _build_thread_stacks(
    result: _ReaderResult, pid: int, thread_names: Mapping[int, str], masker: Masker
) -> list[ThreadStack]:
    if "error" in result:
        raise StackReadError(ptrace.find_trace_error(pid) or result["error"])
    threads: list[ThreadStack] = []
    for thread in sorted(result["threads"], key=lambda thread: (thread["tid"] != pid, thread["tid"])):
        frames_with_locals = [
            pair for pair in zip(thread["frames"], thread["locals"], strict=True) if frames.remove_hook_frames(pair[:1])
        ]
        name = "MainThread" if thread["tid"] == pid else thread_names.get(thread["tid"], f"thread {thread['tid']}")
        variables = [masker.mask_variables(values) for _, values in frames_with_locals]
        is_in_hooks = any(frames.get_owner(file) == frames.GPUMON for file, *_ in thread["frames"][-1:])
        stack = [frame for frame, _ in frames_with_locals]
        threads.append({**thread, "frames": stack, "locals": variables, "thread": name, "is_in_hooks": is_in_hooks})
    return threads
