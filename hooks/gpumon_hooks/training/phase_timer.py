"""Measures the host time that a thread spends in each phase of a step."""

from __future__ import annotations

from time import perf_counter

from gpumon_hooks.formats import mmap_log
from gpumon_hooks.formats.mmap_log import HEARTBEAT, PHASE
from gpumon_hooks.training import progress

# The total seconds spent in the hooks in this process. A list, so that other modules can add to it without a call.
hook_seconds = [0.0]


class PhaseTimer:
    def __init__(self) -> None:
        self._phase, self._phase_start = mmap_log.BETWEEN, perf_counter()
        self._seconds = [0.0] * len(mmap_log.PHASES)

    def enter(self, phase: int) -> int:
        """Starts `phase`, and returns the previous phase."""
        previous_phase, time = self._phase, perf_counter()
        self._seconds[previous_phase] += time - self._phase_start
        self._phase, self._phase_start = phase, time
        counters = progress.state.counters
        counters[PHASE] = phase
        counters[HEARTBEAT] += 1
        return previous_phase

    def get_totals(self) -> list[float]:
        """Returns the seconds of loading, forward, backward and update up to the last phase change, then
        `hook_seconds`.
        """
        return self._seconds[mmap_log.LOADING :] + hook_seconds
