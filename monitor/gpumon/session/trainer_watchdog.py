"""Detects a trainer that has deadlocked while other processes of the job still make progress.

A process often waits legitimately while others work, so only a wait that no other process can end counts here: a
thread lock, or a blocked call inside a step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
import threading
import time
from collections.abc import Callable

import psutil

from gpumon.diagnosis.hangs import culprit, description, timeouts
from gpumon.diagnosis.hangs.waits import WaitTarget, build_stacks
from gpumon.probes import stacks
from gpumon.redaction.masker import Masker
from gpumon.session.collector import Collector
from gpumon.state.process import Process
from gpumon.state.records import Frame, Progress, ThreadStack
from gpumon.state.run import RunState
from gpumon.util import units
from gpumon_hooks.formats import mmap_log

_FIRST_CHECK_FRACTION, _BACKOFF = 0.5, 1.5
_IDLE_CORES = 0.1
_STEP_PHASES = tuple(mmap_log.PHASES[phase] for phase in (mmap_log.FORWARD, mmap_log.BACKWARD, mmap_log.UPDATE))
_INTERPROCESS_LOCK = re.compile(r"multiprocessing/(?:synchronize|managers)\.py|filelock/")


@dataclasses.dataclass
class _Trainer:
    progress: Progress
    last_progress_time: float
    longest_pause: float = 0.0
    next_check_seconds: float = 0.0
    # At the previous check: its time, the process's CPU seconds, and the blocked thread's frames.
    last_check: tuple[float, float, list[Frame]] | None = None
    is_declared: bool = False


class TrainerWatchdog:
    def __init__(
        self, collector: Collector, masker: Masker, hang_after: float | None, on_hang: Callable[[], None]
    ) -> None:
        self._collector, self._masker, self._hang_after, self._on_hang = collector, masker, hang_after, on_hang
        self._trainers: dict[str, _Trainer] = {}
        self._stopped = threading.Event()

    def check_progress(self, progress: dict[str, Progress]) -> None:
        """Called whenever any process has progressed. `progress` maps each running process's id to its progress."""
        now, previous_trainers = time.monotonic(), self._trainers
        self._trainers = {
            process_id: trainer
            for process_id, trainer in previous_trainers.items()
            if trainer.is_declared or process_id in progress
        }
        for process_id, current in progress.items():
            trainer = self._trainers.setdefault(process_id, _Trainer(current, now))
            stall_seconds, threshold = (
                now - trainer.last_progress_time,
                self._hang_after or timeouts.compute_base_timeout(trainer.longest_pause),
            )
            if current != trainer.progress:
                if trainer.is_declared:
                    self._collector.emit({"type": "hang_end", "time": time.time(), "process": process_id})
                self._trainers[process_id] = _Trainer(current, now, max(trainer.longest_pause, stall_seconds))
            elif current["step"] and stall_seconds >= max(
                trainer.next_check_seconds, _FIRST_CHECK_FRACTION * threshold
            ):
                trainer.next_check_seconds = max(
                    threshold, stall_seconds * _BACKOFF if trainer.last_check else stall_seconds + threshold / 4
                )
                with contextlib.suppress(psutil.Error, KeyError):  # The process has ended.
                    self._inspect_trainer(process_id, trainer, stall_seconds)

    def stop(self) -> None:
        self._stopped.set()

    def finalize_hangs(self, state: RunState) -> None:
        """After the job has ended, withdraw the hang of each trainer that exited with status 0."""
        for process_id, trainer in [*self._trainers.items()]:
            if (
                trainer.is_declared
                and process_id in state.processes
                and state.get_exit_status(state.processes[process_id]) == 0
            ):
                self._collector.emit({"type": "hang_end", "time": time.time(), "process": process_id})

    def _inspect_trainer(self, process_id: str, trainer: _Trainer, stall_seconds: float) -> None:
        state = self._collector.snapshot()
        process, since = state.processes[process_id], time.time() - stall_seconds
        chain, _ = self._read_wait_chain(process, state, since, stacks.FRAMES)
        frames = chain.culprit.thread["frames"] if chain and _is_blocked(chain, trainer.progress["phase"]) else []
        now, cpu_seconds = time.monotonic(), sum(psutil.Process(process.pid).cpu_times()[:2])
        previous, trainer.last_check = trainer.last_check, (now, cpu_seconds, frames)
        if not frames or previous is None or previous[2] != frames:
            return
        if cpu_seconds - previous[1] > _IDLE_CORES * (now - previous[0]):
            return
        chain, threads = self._read_wait_chain(process, state, since, stacks.NATIVE)
        if chain is None or chain.culprit.thread["frames"] != frames or self._stopped.is_set():
            return
        finding = description.describe_hang(
            chain, {process_id: trainer.progress}, stall_seconds, False, since, subject="a trainer"
        )[0]
        finding.evidence[0] = (
            f"it had made no progress for {units.format_duration(stall_seconds)}, while other processes had"
        )
        trainer.is_declared, trainer.next_check_seconds = True, math.inf
        self._collector.emit(
            {"type": "stacks", "time": time.time(), "process": process_id, "threads": threads, "is_evidence": True}
        )
        self._collector.emit(
            {
                "type": "hang",
                "time": time.time(),
                "process": process_id,
                "finding": finding.to_json(),
                "followers": [],
                "after": None,
            }
        )
        self._on_hang()

    def _read_wait_chain(
        self, process: Process, state: RunState, since: float, detail: str
    ) -> tuple[culprit.WaitChain | None, list[ThreadStack]]:
        threads = stacks.read_stacks_by_process([process], detail, self._masker)[process.id]
        if isinstance(threads, str):
            return None, []
        return culprit.find_wait_chain(build_stacks(process, threads), state, since), threads


def _is_blocked(chain: culprit.WaitChain, phase: str) -> bool:
    stack = chain.culprit
    if culprit.is_waiting_for_ranks(stack) or stack.has_slow_function_name or stack.is_compiling_or_saving:
        return False
    if stack.wait_target is WaitTarget.LOCK:
        return not _INTERPROCESS_LOCK.search(stack.call_path)
    return phase in _STEP_PHASES and stack.wait_target in (WaitTarget.UNKNOWN, WaitTarget.THREAD)
