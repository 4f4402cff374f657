"""Builds the findings that describe a hang."""

from __future__ import annotations

from collections.abc import Sequence

from gpumon.diagnosis.hangs.culprit import WaitChain, is_waiting_for_ranks
from gpumon.diagnosis.hangs.waits import Stack, WaitTarget
from gpumon.diagnosis.incident import create_finding
from gpumon.state.process import Process
from gpumon.state.records import Progress
from gpumon.state.verdict import LIKELY_PREFIX, UNSEEN_PREFIX, Finding
from gpumon.util import units

_MAX_LISTED = 8
_RECENT_EXIT_SECONDS = 30.0


def describe_hang(
    chain: WaitChain,
    progress: dict[str, Progress],
    stall_seconds: float,
    is_busy: bool,
    stall_start_time: float,
    subject: str = "the job",
) -> list[Finding]:
    """Returns the culprit's finding, then the findings of the threads that wait for it."""
    culprit = chain.culprit
    finding = _create_stack_finding(
        culprit, f"{subject} hangs: {culprit.thread_label} {_describe_activity(chain, is_busy)}"
    )
    finding.rule = "ranks-all-wait" if is_waiting_for_ranks(culprit) else "hang"
    finding.sample = progress[culprit.process.id]["sample"] if culprit.process.id in progress else None
    trainer = culprit if culprit.process.series else chain.stacks[0]
    finding.step = progress[trainer.process.id]["step"] if trainer.process.id in progress else None
    finding.evidence.append(f"no process had made progress for {units.format_duration(stall_seconds)}")
    evidence, finding.advice = _get_evidence_and_advice(chain, is_busy, stall_start_time)
    finding.evidence += evidence
    if chain.same_location_stacks:
        finding.evidence.append(f"on the same line: {_format_thread_names(chain.same_location_stacks)}")
    return [
        finding,
        *(
            _create_stack_finding(
                stack, f"{stack.thread_label} waits for {_describe_wait_target(stack)}, at {stack.location}"
            )
            for stack in reversed(chain.stacks[:-1])
        ),
    ]


def describe_hang_without_stacks(process: Process, stall_seconds: float, reason: str) -> Finding:
    summary = (
        f"the job hangs: no process has made progress for {units.format_duration(stall_seconds)}, and none is working"
    )
    evidence = [f"{UNSEEN_PREFIX}the stacks, and so the culprit: {reason}"]
    return create_finding(process, "hang", summary, evidence=evidence, rule="hang", step=process.step_count)


def _create_stack_finding(stack: Stack, summary: str) -> Finding:
    return create_finding(stack.process, "hang", summary, stack.frames_since_start, thread=stack.thread["thread"])


def _describe_wait_target(stack: Stack) -> str:
    return (WaitTarget.RANKS if is_waiting_for_ranks(stack) else stack.wait_target).value


def _describe_activity(chain: WaitChain, is_busy: bool) -> str:
    culprit = chain.culprit
    if culprit.wait_target is WaitTarget.SLEEP:
        return "is asleep, or polling"
    if culprit.wait_target is WaitTarget.UNKNOWN and not is_waiting_for_ranks(culprit):
        return "is busy in one place" if is_busy else "is blocked"
    return f"waits for {_describe_wait_target(culprit)}"


def _get_evidence_and_advice(chain: WaitChain, is_busy: bool, stall_start_time: float) -> tuple[list[str], str]:
    culprit, process = chain.culprit, chain.culprit.process
    if chain.termination is not None:
        terminated_process, event = chain.termination
        name = (
            f"thread {event.get('thread')}"
            if terminated_process is process
            else f"{terminated_process.role} (pid {terminated_process.pid})"
        )
        return [f"{name} has died, and cannot answer"], "pass a producer's errors on, and wait with a timeout"
    if culprit.wait_target is WaitTarget.LOCK and process.start_method == "fork" and not chain.sibling_stacks:
        advice = 'start workers with "spawn" or "forkserver", or make the lock anew in worker_init_fn or after the fork'
        return [
            f"{LIKELY_PREFIX}the lock was held when this process was forked: it has no other thread to free it"
        ], advice
    if culprit.wait_target is WaitTarget.LOCK:
        lock_waiters = [
            f"{stack.thread_label} waits for a lock too, at {stack.location}"
            for stack in chain.sibling_stacks
            if stack.wait_target is WaitTarget.LOCK
        ]
        return lock_waiters[:_MAX_LISTED], "find who holds the lock in the other stacks, and take locks in one order"
    if is_waiting_for_ranks(culprit):
        return ["every rank that was seen is waiting"], "make every rank call the same collectives in the same order"
    if any(map(is_waiting_for_ranks, chain.stacks)):
        return [
            f"{culprit.thread_label} has not arrived at a collective"
        ], "make every rank take the same branches and steps"
    if culprit.wait_target is WaitTarget.GPU:
        advice = "run with CUDA_LAUNCH_BLOCKING=1, so that the job stops at the kernel that does not finish"
        return ["a GPU kernel has not finished; it was launched on this line or before it"], advice
    if culprit.wait_target in (WaitTarget.THREAD, WaitTarget.PROCESS, WaitTarget.LOADER):
        thread_ends = [
            end for _, end in process.get_threads() if end and end["time"] > stall_start_time - _RECENT_EXIT_SECONDS
        ]
        exit_evidence = [f"thread {end['thread']} had ended, without an error" for end in thread_ends[-1:]]
        return exit_evidence or [
            "nothing that it could be waiting for is at work"
        ], "wait with a timeout, and signal the end"
    evidence = ["it holds the GIL"] if is_busy and culprit.thread.get("holds_gil") else []
    if not culprit.is_main and len(chain.stacks) > 1:
        evidence.append(f"{LIKELY_PREFIX}this is the thread being waited for: a stack does not say who feeds a queue")
    return evidence, "bound this loop, or give this call a timeout"


def _format_thread_names(stacks: Sequence[Stack]) -> str:
    names = [f"{stack.thread_label} (pid {stack.process.pid})" for stack in stacks[:_MAX_LISTED]]
    return ", ".join(names) + (", ..." if len(stacks) > _MAX_LISTED else "")
