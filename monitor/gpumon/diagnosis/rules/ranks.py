"""Rules for collectives. The rank that reports the error is rarely the cause."""

from __future__ import annotations

import re

from gpumon.diagnosis.rule import Rule, RuleMatch, SecondaryError
from gpumon.diagnosis.rule_context import RuleContext
from gpumon.state.verdict import format_numbers

# The second and third alternatives match the NCCL backend of torch 2.16.
NCCL_TIMEOUT_PATTERN = (
    r"Watchdog caught collective operation timeout|\] Operation timed out after \d+|on rank \d+ due to timeout"
)
TIMEOUT_PATTERN = (
    rf"{NCCL_TIMEOUT_PATTERN}|NCCL operation timed out|Timed out waiting \d+ms for (?:send|recv)|monitoredBarrier"
)
_COLLECTIVE_PATTERN = r"SeqNum=(\d+), OpType=(\w+)"


def _collect_timeout_messages(context: RuleContext) -> dict[int, str]:
    """Returns the first timeout message of each rank."""
    messages = reversed([(other.finding.rank, other.text) for other in context.all_incidents])
    return {rank: text for rank, text in messages if rank is not None and re.search(TIMEOUT_PATTERN, text)}


def _collect_timed_out_ops(context: RuleContext) -> dict[str, dict[str, int]]:
    """Maps each sequence number to the ops that timed out at it, each with one rank that called it."""
    ops_by_sequence: dict[str, dict[str, int]] = {}
    for rank, text in context.compute_once(_collect_timeout_messages).items():
        if match := re.search(_COLLECTIVE_PATTERN, text):
            ops_by_sequence.setdefault(match[1], {}).setdefault(match[2], rank)
    return ops_by_sequence


def _find_silent_ranks(context: RuleContext) -> set[int]:
    known_ranks = {process.rank for process in context.state.processes.values() if process.rank is not None}
    known_ranks |= set(context.state.start.get("ranks", ()) if context.state.start else ())
    waiting_ranks = set(context.compute_once(_collect_timeout_messages))
    # Rank numbers are contiguous, so a gap is a silent rank. If most are missing, the log is incomplete instead.
    if waiting_ranks and max(waiting_ranks) < 2 * len(waiting_ranks):
        known_ranks |= set(range(max(waiting_ranks)))
    return known_ranks - waiting_ranks


def _check_collective_mismatch(context: RuleContext) -> RuleMatch | None:
    if context.incident.original_kind == "abort" and not context.is_from_log and "op.preamble" in context.text:
        description = f"gloo aborted rank {context.incident.finding.rank}, which was sent more than it expected"
        return RuleMatch([description], "the ranks called different collectives", is_from_other_process=True)
    if not re.search(TIMEOUT_PATTERN, context.text):
        return RuleMatch()
    own_match = re.search(_COLLECTIVE_PATTERN, context.text)
    other_ops = (
        [
            (op, rank)
            for op, rank in context.compute_once(_collect_timed_out_ops).get(own_match[1], {}).items()
            if op != own_match[2]
        ]
        if own_match
        else []
    )
    if own_match is None or not other_ops:
        return None
    description = f"collective {own_match[1]} is {own_match[2]} here, and {other_ops[0][0]} on rank {other_ops[0][1]}"
    return RuleMatch([description], "the ranks called different collectives")


def _check_collective_timeout(context: RuleContext) -> RuleMatch:
    if barrier_match := re.search(r"Ranks? (\d+(?:, \d+)*) failed to pass monitoredBarrier", context.text):
        return RuleMatch(
            summary=f"rank {barrier_match[1]} did not reach a barrier in time",
            likely=_ABSENT_RANK_TEMPLATE.format("it"),
        )
    waiting_ranks, silent_ranks = (
        context.compute_once(_collect_timeout_messages),
        context.compute_once(_find_silent_ranks),
    )
    evidence = [f"timed out while waiting: rank {format_numbers(waiting_ranks)}"] if waiting_ranks else []
    if not silent_ranks or not waiting_ranks:
        likely = "a rank that is not in this log never joined, or the ranks are out of step, or the network failed"
        return RuleMatch(
            evidence, "a collective timed out" if context.incident.original_kind == "report" else None, likely
        )
    evidence.append(f"reported no timeout: rank {format_numbers(silent_ranks)}")
    summary = f"a collective timed out, and rank {format_numbers(silent_ranks)} stayed silent"
    return RuleMatch(
        evidence,
        summary,
        _ABSENT_RANK_TEMPLATE.format(f"rank {format_numbers(silent_ranks)}"),
        is_from_other_process=context.is_from_log,
    )


_ABSENT_RANK_TEMPLATE = (
    "{} never joined: it is stuck or skipped the collective, or is only slow, as when it saves or evaluates"
)

RULES = (
    Rule(
        "collective-mismatch",
        "collective-mismatch",
        "torch or gloo finds that ranks differ in a collective or in their models, or they time out in different ones.",
        "Two process groups number their collectives independently.",
        "make every rank take the same branches, with the same shapes; TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call",
        rf"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes|{TIMEOUT_PATTERN}"
        r"|DDP expects same model across all ranks|appears not to match (?:sizes|strides) of the same param",
        _check_collective_mismatch,
        unseen="the line that each rank was on",
    ),
    Rule(
        "collective-timeout",
        "hang",
        "NCCL's watchdog or gloo times out in a collective. The ranks that report no timeout are the suspects.",
        "The silent rank may only be slow, or its log may be missing.",
        "give every rank the same number of batches and collectives; if one is only slow, raise the group's timeout",
        TIMEOUT_PATTERN,
        _check_collective_timeout,
        unseen="the line that the missing rank was on",
        secondary_error=SecondaryError.PEER_WAIT,
    ),
    Rule(
        "port-in-use",
        "exception",
        "A server socket cannot listen, because its address is in use.",
        "None known.",
        "choose another port, as with --master-port, or end the earlier job that holds it",
        r"[Aa]ddress already in use|EADDRINUSE",
    ),
    Rule(
        "rendezvous-failed",
        "hang",
        "The store times out before all the ranks have joined.",
        "A rank may have crashed at its start, in another log.",
        "check MASTER_ADDR, the port, the firewall, and that WORLD_SIZE ranks were started",
        r"RendezvousTimeoutError|client socket has timed out|Timed out after \d+ seconds waiting for clients"
        r"|Timed out initializing process group|Socket Timeout|wait timeout after \d+ms",
        secondary_error=SecondaryError.PEER_WAIT,
    ),
    Rule(
        "peer-closed",
        "exception",
        "gloo, NCCL or the store loses its connection to another rank. Any other rank's failure outranks it.",
        "The network itself may have failed.",
        "read the log of the rank that ended first; give all the ranks' logs to gpumon explain together",
        r"Connection closed by peer|(?:gloo|NCCL|DistNetwork|DistBackend)[^\n]{0,200}(?:reset by peer|Broken pipe)"
        r"|remote process exited|ncclRemoteError|RendezvousConnectionError|[Ff]ailed to recv, got 0 bytes",
        likely="another rank crashed, was killed or finished early, and this one only noticed",
        unseen="why the other rank ended",
        secondary_error=SecondaryError.LOST_PEER,
    ),
    Rule(
        "nccl-error",
        "cuda-library",
        "Any other error of NCCL.",
        "It may follow from another rank's failure.",
        "run with NCCL_DEBUG=WARN for the reason, and check NCCL_SOCKET_IFNAME and the size of /dev/shm",
        r"NCCL [Ee]rror|nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalidUsage|NCCL communicator was aborted"
        r"|nccl hit async error",
        secondary_error=SecondaryError.PEER_WAIT,
    ),
    Rule(
        "unused-parameters",
        "exception",
        "DDP finds that the previous step left some gradients unreduced.",
        "None known.",
        "use every parameter in the loss, freeze those that are not, or pass find_unused_parameters=True",
        r"Expected to have finished reduction|parameters that were not used in producing",
    ),
)
