"""Timeouts after which a job without progress counts as hung."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from gpumon.diagnosis.hangs.culprit import WaitChain, is_waiting_for_ranks
from gpumon.diagnosis.hangs.waits import Stack, WaitTarget

SHORTEST_SECONDS = 30.0
_LONGEST_PAUSE_FACTOR = 5
_SLOW_FACTOR, _INFINITE_FACTOR = 10.0, math.inf


def compute_base_timeout(longest_pause: float) -> float:
    return max(SHORTEST_SECONDS, _LONGEST_PAUSE_FACTOR * longest_pause)


def is_interactive(stacks: Sequence[Stack]) -> bool:
    return any(
        stack.wait_target is WaitTarget.USER_INPUT and (stack.is_main or "db.py" in stack.call_path) for stack in stacks
    )


def get_timeout_factor(
    chain: WaitChain, stacks: Sequence[Stack], busy_pids: Collection[int], has_moved: bool, is_in_step: bool
) -> float:
    """Returns the multiplier of the base timeout. `busy_pids` are the processes that use the CPU or do I/O."""
    culprit = chain.culprit
    # CUDA and NCCL busy-wait, so their CPU usage does not indicate progress.
    working_pids = set(busy_pids) - {
        stack.process.pid for stack in stacks if is_waiting_for_ranks(stack) or stack.wait_target is WaitTarget.GPU
    }
    is_working = culprit.process.pid in working_pids
    if culprit.is_compiling_or_saving:
        return _INFINITE_FACTOR if working_pids else _SLOW_FACTOR
    if chain.termination is not None:
        return 1.0
    if culprit.wait_target is WaitTarget.PROCESS and working_pids:
        return _INFINITE_FACTOR
    if is_working and culprit.wait_target in (WaitTarget.UNKNOWN, WaitTarget.SLEEP):
        if is_in_step:
            return _SLOW_FACTOR if has_moved else 1.0
        return _INFINITE_FACTOR if has_moved else _SLOW_FACTOR
    return (
        _SLOW_FACTOR
        if culprit.has_slow_function_name or has_moved or (working_pids and culprit.wait_target is not WaitTarget.LOCK)
        else 1.0
    )


def is_possibly_idle(chain: WaitChain, is_in_step: bool) -> bool:
    """A job that sleeps between steps and blocks no other thread may be polling for data or serving its model."""
    return chain.culprit.wait_target is WaitTarget.SLEEP and len(chain.stacks) == 1 and not is_in_step


def get_timeout_factor_without_stacks(is_busy: bool) -> float:
    """Without stacks, an interactive prompt is indistinguishable from a hang."""
    return _INFINITE_FACTOR if is_busy else _SLOW_FACTOR
