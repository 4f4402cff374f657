"""Inspects the job's processes through psutil and /proc, whether or not they have loaded the hooks."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from gpumon.state.events import ProcessStartEvent
from gpumon.state.process import Process
from gpumon_hooks.formats import sources

_STDLIB = re.compile(r" (/.*/python3\.\d+t?)/lib-dynload/")
_FORK_SERVER = "from multiprocessing.forkserver import main"


def list_process_tree(pid: int) -> list[psutil.Process]:
    """Returns process `pid` and its descendants."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def is_in_tree(process: psutil.Process, root_pid: int) -> bool:
    return process.pid == root_pid or any(ancestor.pid == root_pid for ancestor in process.parents())


def list_job_processes(root_pid: int | None, known_processes: Iterable[Process]) -> list[psutil.Process]:
    """`root_pid` is None for workers that a cluster started, which have no common ancestor within the job."""
    if root_pid is not None:
        return list_process_tree(root_pid)
    processes = []
    for process in known_processes:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(process.pid))
    return processes


def create_start_event(process: psutil.Process) -> ProcessStartEvent:
    working_directory, rank, stdlib, interpreter_start = "", "", None, None
    with contextlib.suppress(psutil.AccessDenied, OSError):
        interpreter_start = sources.read_interpreter_start(process.pid)
        working_directory, rank = process.cwd(), process.environ().get("RANK", "")
        stdlib = _STDLIB.search(read_memory_maps(process.pid))
    return {
        "type": "process_start",
        "time": process.create_time(),
        "process": f"{process.pid}-{int(process.create_time() * 100):x}",
        "pid": process.pid,
        "parent_pid": _get_logical_parent_pid(process),
        "command": [argument[:500] for argument in process.cmdline()[:100]] or [process.name()],
        "python": None,
        "python_version": None,
        "stdlib": stdlib[1] if stdlib else "/usr/lib/python3",
        "folder": working_directory,
        "rank": int(rank) if rank.isdecimal() else None,
        "hooked": False,
        "interpreter_start": interpreter_start,
    }


def _get_logical_parent_pid(process: psutil.Process) -> int:
    """A fork server forks on behalf of its own parent. Its descendants inherit its command line."""
    with contextlib.suppress(psutil.Error):
        if _FORK_SERVER in " ".join(command := process.cmdline()):
            ancestors = process.parents()[:2]
            if [ancestor.cmdline() == command for ancestor in ancestors] == [True, False]:
                return ancestors[1].pid
    return process.ppid()


def read_environment(pid: int) -> dict[str, str]:
    """Returns the environment that the process started with. Empty for another user's process."""
    try:
        return psutil.Process(pid).environ()
    except psutil.Error:
        return {}


def has_variable(pid: int, name: str, value: str) -> bool:
    """Whether the process was started with that environment variable. False if it is another user's."""
    try:
        return os.fsencode(f"{name}={value}") in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return False


def read_memory_maps(pid: int) -> str:
    return Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape")


def is_python(pid: int) -> bool:
    try:
        return bool(re.search(r"/(?:lib)?python[\d.]*t?(?:\.so[\d.]*)?(?: \(deleted\))?$", read_memory_maps(pid), re.M))
    except OSError:
        return False
