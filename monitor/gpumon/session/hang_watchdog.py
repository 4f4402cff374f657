"""Detects that the job makes no progress, inspects its stacks, and declares or withdraws a hang."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable

import psutil

from gpumon.cluster import peers
from gpumon.diagnosis.hangs import culprit, description, timeouts
from gpumon.diagnosis.hangs.waits import Stack, WaitTarget, build_stacks
from gpumon.diagnosis.ranks.rank_group import RankGroup
from gpumon.probes import process_tree, stacks
from gpumon.redaction.masker import Masker
from gpumon.session.collector import Collector
from gpumon.session.trainer_watchdog import TrainerWatchdog
from gpumon.state.events import ExceptionEvent
from gpumon.state.process import Process
from gpumon.state.records import Progress, ThreadStack
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.run_directory import RunDirectory
from gpumon.util import units
from gpumon_hooks.formats import mmap_log

_POLL_SECONDS = 0.5
# The first inspection is at this fraction of the threshold. Each later one is at the stall's duration at the previous
# inspection, multiplied by the backoff.
_FIRST_INSPECTION_FRACTION, _INSPECTION_BACKOFF = 0.45, 1.5
_BUSY_CORES, _BUSY_BYTES_PER_SECOND = 0.1, 256 << 10
_BETWEEN_STEPS_PHASE = mmap_log.PHASES[mmap_log.BETWEEN]
_MIN_STEPS_FOR_RATE = 2
_ALERT_KEY = "stall"


@dataclasses.dataclass
class _Stall:
    since: float
    next_inspection_seconds: float = 0.0
    # Maps each pid to the measurement time, its CPU seconds, and its bytes read and written.
    usage: dict[int, tuple[float, float, int]] = dataclasses.field(default_factory=dict)
    # Maps each (process id, thread id) to the distinct call stacks observed for that thread.
    observed_calls: dict[tuple[str, int], set[str]] = dataclasses.field(default_factory=dict)
    is_announced: bool = False
    culprit: Process | None = None
    blocked_lines: set[tuple[str, int | None]] = dataclasses.field(default_factory=set)


class HangWatchdog:
    def __init__(
        self,
        collector: Collector,
        mmap_logs: MmapLogs,
        masker: Masker,
        run_directory: RunDirectory,
        root_pid: int | None,
        hang_after: float | None,
        is_attached: bool,
        on_hang: Callable[[], None],
        on_unresolved_stall: Callable[[Finding], None],
    ) -> None:
        """`on_unresolved_stall` is called for a wait on other nodes that this node cannot classify as a hang."""
        self._collector, self._mmap_logs, self._masker, self._root_pid = collector, mmap_logs, masker, root_pid
        self._run_directory, self._hang_after, self._on_hang = run_directory, hang_after, on_hang
        self._on_unresolved_stall = on_unresolved_stall
        # The watchdog is armed by the first step or batch, since there is no step rate before then. An attached job may
        # have hung already.
        self._is_armed = is_attached or hang_after is not None
        self._progress: dict[str, Progress] = {}
        self._trainer_watchdog = TrainerWatchdog(collector, masker, hang_after, on_hang)
        self._stall, self._longest_pause = _Stall(time.monotonic()), 0.0
        self._stopped, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._run_watchdog_loop, name="hang watchdog", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        self._trainer_watchdog.stop()

    def finalize_hang(self, state: RunState) -> None:
        """Withdraw or confirm the hang after the job has ended.

        The hang is confirmed if the job was terminated externally, or raised an exception at a line where it was
        blocked.
        """
        self._trainer_watchdog.finalize_hangs(state)
        exceptions = [event for process in state.processes.values() for event in process.get_incidents(ExceptionEvent)]
        declaration_time = max((event["time"] for event in state.alerts if event["key"] == _ALERT_KEY), default=0.0)
        later_exceptions = [event for event in exceptions if event["time"] > declaration_time]
        traceback_lines = {
            (frame[0], frame[1]) for event in later_exceptions for link in event["chain"] for frame in link["frames"]
        }
        was_terminated = any(event["time"] > declaration_time - _POLL_SECONDS for event in state.signals)
        has_resumed = state.job_status == 0 or (
            bool(later_exceptions) and not traceback_lines & self._stall.blocked_lines
        )
        if self._stall.culprit is None or (has_resumed and not was_terminated):
            self._withdraw_stall()

    def _run_watchdog_loop(self) -> None:
        while not self._stopped.wait(min(_POLL_SECONDS, (self._hang_after or 60) / 8)):
            running_processes = self._collector.get_running_processes()
            progress = {
                process.id: current
                for process in running_processes
                if (current := self._mmap_logs.read_progress(process.id))
            }
            has_progressed = any(self._progress.get(process_id) != current for process_id, current in progress.items())
            if has_progressed:
                with self._lock:
                    self._record_progress()
                self._trainer_watchdog.check_progress(progress)
            self._progress, self._is_armed = progress, self._is_armed or has_progressed
            threshold = self._hang_after or timeouts.compute_base_timeout(self._longest_pause)
            stall = self._stall
            stall_seconds = time.monotonic() - stall.since
            if (
                self._is_armed
                and stall.culprit is None
                and stall_seconds >= max(stall.next_inspection_seconds, _FIRST_INSPECTION_FRACTION * threshold)
            ):
                self._inspect_stacks(threshold)

    def _record_progress(self) -> None:
        if self._progress:
            self._longest_pause = max(self._longest_pause, time.monotonic() - self._stall.since)
        if not self._stopped.is_set():
            self._withdraw_stall()

    def _withdraw_stall(self) -> None:
        stall, self._stall = self._stall, _Stall(time.monotonic())
        if stall.usage:
            peers.publish_waiting_ranks(self._run_directory, None)
        if stall.culprit is not None:
            self._collector.emit({"type": "hang_end", "time": time.time(), "process": stall.culprit.id})
        if stall.is_announced:
            self._collector.emit(
                {"type": "alert", "time": time.time(), "key": _ALERT_KEY, "finding": None, "withdrawn": True}
            )

    def _inspect_stacks(self, threshold: float) -> None:
        stall, job_processes = (
            self._stall,
            process_tree.list_job_processes(self._root_pid, self._collector.get_running_processes()),
        )
        stall_seconds, is_first_inspection = time.monotonic() - stall.since, not stall.usage
        busy_pids = _find_busy_pids(job_processes, stall.usage)
        state = self._collector.snapshot()
        python_processes = [
            process
            for process in state.processes.values()
            if process.end is None and process_tree.is_python(process.pid)
        ]
        threads_by_process = stacks.read_stacks_by_process(python_processes, stacks.FRAMES, self._masker)
        thread_stacks = _get_stacks(threads_by_process, state)
        stall.next_inspection_seconds = stall_seconds * _INSPECTION_BACKOFF
        if timeouts.is_interactive(thread_stacks) or any(map(_is_suspended, job_processes[:1])):
            with self._lock:
                self._withdraw_stall()
            return
        for stack in thread_stacks:
            stall.observed_calls.setdefault((stack.process.id, stack.thread["tid"]), set()).add(stack.call_path)
        since, may_wait_for_node = time.time() - stall_seconds, False
        if (chain := culprit.find_wait_chain(thread_stacks, state, since)) is not None:
            culprit_stack = chain.culprit
            has_stack_changed = len(stall.observed_calls[culprit_stack.process.id, culprit_stack.thread["tid"]]) > 1
            factor = timeouts.get_timeout_factor(
                chain, thread_stacks, busy_pids, has_stack_changed, self._is_in_step(culprit_stack.process)
            )
            if self._hang_after is None and timeouts.is_possibly_idle(chain, self._is_in_step(culprit_stack.process)):
                factor = math.inf
            may_wait_for_driver = self._root_pid is None and culprit_stack.wait_target in (
                WaitTarget.THREAD,
                WaitTarget.PROCESS,
            )
            if (may_wait_for_node := self._may_wait_for_another_node(chain, state)) or may_wait_for_driver:
                factor = math.inf
                stall.next_inspection_seconds = min(stall.next_inspection_seconds, stall_seconds + threshold)
            findings = description.describe_hang(
                chain, self._progress, stall_seconds, culprit_stack.process.pid in busy_pids, since
            )
        elif python_processes and not thread_stacks:
            blamed_process = max(python_processes, key=lambda process: process.step_count or 0)
            factor = timeouts.get_timeout_factor_without_stacks(bool(busy_pids))
            findings = [
                description.describe_hang_without_stacks(
                    blamed_process, stall_seconds, str(threads_by_process[blamed_process.id])
                )
            ]
        else:
            return
        if stall_seconds < threshold * factor:
            stall.next_inspection_seconds = min(stall.next_inspection_seconds, threshold * factor)
        if is_first_inspection or stall_seconds < threshold or self._has_progressed():
            return
        if stall_seconds < threshold * factor:
            stall_warning = _create_stall_warning(findings[0], chain, stall_seconds)
            if may_wait_for_node and not stall.is_announced and peers.is_only_node(self._run_directory):
                self._on_unresolved_stall(stall_warning)
            self._announce_stall(stall_warning)
            return
        blamed_process = chain.culprit.process if chain else blamed_process
        threads_by_process |= {
            process_id: native_threads
            for process_id, native_threads in stacks.read_stacks_by_process(
                [blamed_process], stacks.NATIVE, self._masker
            ).items()
            if not isinstance(native_threads, str)
        }
        # Only native frames reveal a wait for the GPU at an arbitrary Python line.
        if (
            chain
            and (native_chain := culprit.find_wait_chain(_get_stacks(threads_by_process, state), state, since))
            and native_chain.culprit.wait_target is WaitTarget.GPU
        ):
            chain, blamed_process = native_chain, native_chain.culprit.process
            findings = description.describe_hang(
                chain, self._progress, stall_seconds, blamed_process.pid in busy_pids, since
            )
        self._declare_hang(blamed_process, findings, chain, threads_by_process)

    def _may_wait_for_another_node(self, chain: culprit.WaitChain, state: RunState) -> bool:
        """A rank on another node may be saving or evaluating, which only that node's monitor can determine."""
        rank_group, is_waiting = RankGroup.from_state(state), culprit.is_waiting_for_ranks(chain.culprit)
        peers.publish_waiting_ranks(self._run_directory, len(rank_group.ranks) if is_waiting else None)
        if not is_waiting or not (rank_group.missing_ranks if rank_group.ranks else self._run_directory.job_directory):
            return False
        return not (rank_group.ranks and peers.is_wait_unresolvable(self._run_directory, rank_group.size))

    def _declare_hang(
        self,
        blamed_process: Process,
        findings: list[Finding],
        chain: culprit.WaitChain | None,
        threads_by_process: dict[str, list[ThreadStack] | str],
    ) -> None:
        with self._lock:
            if self._stopped.is_set() or self._has_progressed():
                return
            stall, (finding, *followers) = self._stall, map(Finding.to_json, findings)
            stall.culprit, stall.is_announced = blamed_process, True
            stall.blocked_lines = (
                {(stack.user_frame[0], stack.user_frame[1]) for stack in chain.stacks if stack.user_frame}
                if chain
                else set()
            )
            for process_id, threads in threads_by_process.items():
                if not isinstance(threads, str):
                    self._collector.emit(
                        {
                            "type": "stacks",
                            "time": time.time(),
                            "process": process_id,
                            "threads": threads,
                            "is_evidence": True,
                        }
                    )
            self._collector.emit(
                {"type": "alert", "time": time.time(), "key": _ALERT_KEY, "finding": None, "withdrawn": True}
            )
            death_time = chain.termination[1]["time"] if chain and chain.termination else None
            self._collector.emit(
                {
                    "type": "hang",
                    "time": time.time(),
                    "process": blamed_process.id,
                    "finding": finding,
                    "followers": followers,
                    "after": death_time,
                }
            )
        self._on_hang()

    def _announce_stall(self, finding: Finding) -> None:
        with self._lock:
            if not (self._stall.is_announced or self._stopped.is_set()):
                self._stall.is_announced = True
                self._collector.emit(
                    {
                        "type": "alert",
                        "time": time.time(),
                        "key": _ALERT_KEY,
                        "finding": finding.to_json(),
                        "withdrawn": False,
                    }
                )

    def _has_progressed(self) -> bool:
        return any(
            self._mmap_logs.read_progress(process_id) not in (previous, None)
            for process_id, previous in self._progress.items()
        )

    def _is_in_step(self, process: Process) -> bool:
        has_step_rate = any(progress["step"] >= _MIN_STEPS_FOR_RATE for progress in self._progress.values())
        progress = self._progress.get(process.id)
        return has_step_rate and progress is not None and progress["phase"] != _BETWEEN_STEPS_PHASE


def _get_stacks(threads_by_process: dict[str, list[ThreadStack] | str], state: RunState) -> list[Stack]:
    readable = (
        (state.processes[process_id], threads)
        for process_id, threads in threads_by_process.items()
        if not isinstance(threads, str)
    )
    thread_stacks = [stack for process, threads in readable for stack in build_stacks(process, threads)]
    RankGroup.from_state(state).mark_progress(thread_stacks)
    return thread_stacks


def _create_stall_warning(hang_finding: Finding, chain: culprit.WaitChain | None, stall_seconds: float) -> Finding:
    location = f"; {chain.culprit.thread_label} is at {chain.culprit.location}" if chain else ""
    summary = f"no step or batch for {units.format_duration(stall_seconds)}, which may only be long work{location}"
    return dataclasses.replace(hang_finding, kind="stall", summary=summary, evidence=[], advice=None, rule=None)


def _find_busy_pids(processes: list[psutil.Process], usage: dict[int, tuple[float, float, int]]) -> set[int]:
    """Return the pids that have used CPU or I/O since the previous call or their start, and update `usage`."""
    busy_pids = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            now, cpu_seconds, io_bytes = time.monotonic(), sum(process.cpu_times()[:4]), _read_io_bytes(process)
            previous_time, previous_cpu_seconds, previous_io_bytes = usage.get(
                process.pid, (now - time.time() + process.create_time(), 0.0, 0)
            )
            elapsed_seconds = now - previous_time
            has_used_cpu = cpu_seconds - previous_cpu_seconds > _BUSY_CORES * elapsed_seconds
            if has_used_cpu or io_bytes - previous_io_bytes > _BUSY_BYTES_PER_SECOND * elapsed_seconds:
                busy_pids.add(process.pid)
            usage[process.pid] = now, cpu_seconds, io_bytes
    return busy_pids


def _read_io_bytes(process: psutil.Process) -> int:
    try:
        counters = process.io_counters()
    except (psutil.AccessDenied, AttributeError):  # Some kernels have no I/O accounting.
        return 0
    return counters.read_chars + counters.write_chars


def _is_suspended(process: psutil.Process) -> bool:
    try:
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
