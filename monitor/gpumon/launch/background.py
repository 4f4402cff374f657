"""Finds the processes that a command has put in the background before exiting."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time

import psutil

from gpumon.probes import exits, process_tree
from gpumon.session.monitor import Monitor
from gpumon.state.events import ProcessExitEvent, TapeStartEvent
from gpumon.state.run import RunState

_POLL_SECONDS = 0.02
_MULTIPROCESSING_HELPER = re.compile(r"from multiprocessing\.\w+ import")


def find_background_jobs(monitor: Monitor, exited_pids: list[int]) -> list[psutil.Process]:
    """The topmost surviving processes of the run, oldest first.

    A process that has used torch leaves workers and helpers behind, such as loggers and compilers. A survivor that
    started before such a process exited therefore counts only if it trains, or if it came from a plain `os.fork`.
    """
    # A scan misses a process that is in `execve`, and the child of one that forks and exits during the scan.
    survivors = _find_survivors(monitor)
    time.sleep(_POLL_SECONDS)
    if not (survivors := survivors | _find_survivors(monitor)):
        return []
    # Their final events may still be unread.
    while any(process.pid in exited_pids for process in monitor.collector.get_running_processes()):
        time.sleep(_POLL_SECONDS)
    state = monitor.collector.snapshot()
    running = [process for process in state.processes.values() if process.end is None]
    worker_pids = {process.pid for process in running if process.role}
    trainer_pids = {process.pid for process in running if process.series}
    forked_pids = {process.pid for process in running if process.start_method == "fork"}
    last_exit_time = _get_last_torch_exit_time(state)
    pids, jobs = {process.pid for process in survivors if exits.is_running(process.pid)}, []
    for process in survivors:
        with contextlib.suppress(psutil.Error):
            if process.pid in worker_pids or _MULTIPROCESSING_HELPER.search(" ".join(process.cmdline())):
                continue
            is_training = any(member.pid in trainer_pids for member in process_tree.list_process_tree(process.pid))
            is_topmost = process.pid in pids and process.ppid() not in pids
            if is_topmost and (is_training or process.pid in forked_pids or _get_start_time(process) > last_exit_time):
                jobs.append(process)
    return sorted(jobs, key=lambda process: (process.create_time(), process.pid))


def _find_survivors(monitor: Monitor) -> set[psutil.Process]:
    survivors, known_pids = set(), {process.pid for process in monitor.collector.get_running_processes()}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if pid in known_pids or monitor.is_inherited_by(pid):
                survivors.add(psutil.Process(pid))
    return survivors


def _get_last_torch_exit_time(state: RunState) -> float:
    exit_events = [
        process.get_latest_event(ProcessExitEvent) or process.end
        for process in state.processes.values()
        if process.end and (process.series or process.get_events(TapeStartEvent))
    ]
    return float(max((event["time"] for event in exit_events), default=0.0))


def _get_start_time(process: psutil.Process) -> float:
    """`create_time` is based on a boot time that is truncated to whole seconds."""
    return process.create_time() - psutil.boot_time() + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def release_inherited_descriptors(keeps_error_pipe: bool) -> None:
    """Redirect inherited descriptors to /dev/null, so a reader of the command's pipes gets end-of-file."""
    keeps_stderr = keeps_error_pipe or os.isatty(2) or stat.S_ISREG(os.fstat(2).st_mode)
    with open(os.devnull, "r+b") as null:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if os.get_inheritable(descriptor) and not (descriptor == 2 and keeps_stderr):
                    os.dup2(null.fileno(), descriptor, inheritable=descriptor <= 2)
