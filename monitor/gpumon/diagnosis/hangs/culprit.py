"""Follows the wait-for chain from the training thread to the thread that blocks it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from gpumon.diagnosis.hangs.waits import Stack, WaitTarget
from gpumon.state.events import ExceptionEvent, ProcessEndEvent, TapeStartEvent
from gpumon.state.process import Process
from gpumon.state.run import RunState
from gpumon_hooks.formats import events

_DEPENDENT_WAITS = (WaitTarget.LOADER, WaitTarget.PROCESS, WaitTarget.THREAD, WaitTarget.RANKS)
# A producer may exit this long before its consumer has drained the buffered items.
_BUFFERED_SECONDS = 300.0


# A process, and the event that ended it or one of its threads.
Termination = tuple[Process, ExceptionEvent | ProcessEndEvent]


@dataclasses.dataclass
class WaitChain:
    # The first stack is the training thread's, each waits for the next, and the last is the culprit.
    stacks: list[Stack]
    # The other threads that are blocked on the culprit's line.
    same_location_stacks: list[Stack] = dataclasses.field(default_factory=list)
    # The other threads of the culprit's process that run user code.
    sibling_stacks: list[Stack] = dataclasses.field(default_factory=list)
    # The exit of the process or thread that the culprit waits for, if it has exited.
    termination: Termination | None = None

    @property
    def culprit(self) -> Stack:
        return self.stacks[-1]


def find_wait_chain(stacks: Sequence[Stack], state: RunState, stall_start_time: float) -> WaitChain | None:
    training_stacks = _find_training_stacks(stacks)
    if not training_stacks:
        return None
    # With NCCL a collective returns at once, so a rank that is ahead blocks later, on any line that needs its result.
    has_unblocked_lagging_rank = any(stack.is_behind and not is_waiting_for_ranks(stack) for stack in training_stacks)
    for stack in training_stacks:
        stack.is_ahead &= has_unblocked_lagging_rank
    waiting = [stack for stack in training_stacks if is_waiting_for_ranks(stack)]
    start = min(training_stacks, key=lambda stack: (stack in waiting, not stack.is_behind))
    chain = WaitChain([*waiting[:1], start] if start not in waiting else [start])
    while chain.culprit.wait_target in _DEPENDENT_WAITS:
        candidates = [stack for stack in _find_awaited_stacks(chain.culprit, stacks) if stack not in chain.stacks]
        next_stack = min(candidates, key=_get_idle_score, default=None)
        if next_stack is None or _get_idle_score(next_stack) > 0:
            chain.termination = _find_recent_termination(chain.culprit, state, stall_start_time)
        if next_stack is None or chain.termination is not None:
            break
        chain.stacks.append(next_stack)
    chain.same_location_stacks = [
        stack for stack in stacks if stack is not chain.culprit and stack.location == chain.culprit.location
    ]
    chain.sibling_stacks = [
        stack
        for stack in stacks
        if stack.process is chain.culprit.process and stack.user_frame and stack is not chain.culprit
    ]
    return chain


def is_waiting_for_ranks(stack: Stack) -> bool:
    """DDP's all-reduce is inside the backward pass. An NCCL collective is a kernel, which the rank waits for later."""
    membership = stack.process.membership
    if (
        stack.wait_target is WaitTarget.GPU
        and membership
        and "nccl" in membership["backend"]
        and membership["size"] > 1
    ):
        return not stack.is_behind
    return (
        stack.is_ahead
        or stack.wait_target is WaitTarget.RANKS
        or (stack.process.rank is not None and stack.is_in_backward)
    )


def _find_training_stacks(stacks: Sequence[Stack]) -> list[Stack]:
    """Returns the stacks of the training threads and ranks, or else a main thread, preferably one in user code."""
    main_stacks = [stack for stack in stacks if stack.is_main and stack.wait_target is not WaitTarget.WORK]
    recording_stacks = [
        stack
        for stack in reversed(stacks)  # A main thread that only built the optimizer comes last.
        if stack.wait_target is not WaitTarget.WORK
        and any(event["thread"] == stack.thread["thread"] for event in stack.process.get_events(TapeStartEvent))
    ]
    pids = {stack.process.pid for stack in main_stacks if stack.process.rank is not None}
    ranks = [stack for stack in main_stacks if stack.process.pid in pids and stack.process.parent_pid not in pids]
    stack_by_process = {stack.process.id: stack for stack in reversed([*recording_stacks, *ranks])}
    ordered = sorted(
        stack_by_process.values(), key=lambda stack: (stack.process.rank or 0, stack.process.start["time"])
    )
    return ordered or [stack for stack in main_stacks if stack.user_frame][:1] or main_stacks[:1]


def _find_awaited_stacks(waiter: Stack, stacks: Sequence[Stack]) -> list[Stack]:
    if waiter.wait_target is WaitTarget.RANKS:
        return []
    active = [stack for stack in stacks if stack.wait_target is not WaitTarget.WORK]
    children = [stack for stack in active if stack.is_main and _is_descendant(stack.process, waiter.process, stacks)]
    if waiter.wait_target is WaitTarget.LOADER:
        return [stack for stack in children if "_worker_loop" in stack.call_path]
    siblings = [stack for stack in active if stack.process is waiter.process and stack.user_frame]
    return children if waiter.wait_target is WaitTarget.PROCESS else [*siblings, *children]


def _is_descendant(process: Process, ancestor: Process, stacks: Sequence[Stack]) -> bool:
    """Whether `process` is a child or a grandchild of `ancestor`."""
    children = {stack.process.pid for stack in stacks if stack.process.parent_pid == ancestor.pid}
    return process.parent_pid in (ancestor.pid, *children)


def _get_idle_score(stack: Stack) -> int:
    """Scores how unlikely `stack` is to be the culprit.

    A sleeping thread may be a logger or a heartbeat, and a thread that waits for others may be idle.
    """
    if stack.wait_target in _DEPENDENT_WAITS:
        return 2
    return int(stack.wait_target is WaitTarget.SLEEP and not stack.is_main)


def _find_recent_termination(waiter: Stack, state: RunState, stall_start_time: float) -> Termination | None:
    terminations: list[Termination] = [
        (waiter.process, event) for event in waiter.process.get_exceptions(events.ENDED_THREAD)
    ]
    for child in state.processes.values():
        has_failed = state.get_exit_status(child) and not state.was_stopped_by_job(child)
        if child.end and child.role and has_failed and child.parent_pid == waiter.process.pid:
            exceptions = child.get_exceptions(events.ENDED_PROCESS)
            terminations.append((child, exceptions[-1] if exceptions else child.end))
    recent = [
        termination for termination in terminations if termination[1]["time"] > stall_start_time - _BUFFERED_SECONDS
    ]
    return max(recent, key=lambda termination: termination[1]["time"], default=None)
