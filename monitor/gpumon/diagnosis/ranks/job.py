"""Builds the job summary of a verdict: the ranks, the nodes and the scheduler."""

from __future__ import annotations

from collections.abc import Iterator

from gpumon.diagnosis.incident import Incident
from gpumon.diagnosis.ranks import table
from gpumon.diagnosis.ranks.rank_group import RankGroup, format_ranks
from gpumon.state.run import RunState
from gpumon.state.verdict import Job
from gpumon.util import units

_MAX_ROWS = _MAX_NODES = 8


def describe_job(state: RunState, cause: Incident) -> Job | None:
    """Returns None for a single-rank job outside a scheduler."""
    rank_group = RankGroup.from_state(state, cause.process, cause.time)
    node = state.nodes.get(cause.process.node) if cause.process else None
    start = node.start if node else state.start
    slurm = start.get("slurm") if start else None
    if not (rank_group.size > 1 or slurm or len(state.nodes) > 1):
        return None
    rows = list(map(str, table.build_rows(rank_group, state))) if rank_group.size > 1 else []
    if len(rows) > _MAX_ROWS:
        rows[_MAX_ROWS - 1 : -1] = [f"and {len(rows) - _MAX_ROWS} more rows"]
    restarts = max((rank.membership["restarts"] for rank in RankGroup.from_state(state).ranks), default=None)
    time_limits = (job.get("seconds") for other in state.nodes.values() if (job := other.start.get("slurm")))
    is_node_known = node is not None or len(state.nodes) == 1
    return Job(
        node=(start.get("node") or (slurm.get("node") if slurm else None) or start.get("host"))
        if start and is_node_known
        else None,
        nodes=len(state.nodes),
        world_size=rank_group.size or None,
        restarts=restarts,
        slurm_job=slurm["job"] if slurm else None,
        slurm_step=slurm.get("step") if slurm else None,
        time_limit=next(filter(None, time_limits), None),
        ranks=rows,
        notes=list(_generate_notes(state)),
    )


def attribute_to_lost_node(cause: Incident, state: RunState) -> None:
    """Rewrites `cause` as a node failure if its process vanished together with the node's monitor."""
    node = state.nodes.get(cause.process.node) if cause.process else None
    if (
        cause.finding.rule != "vanished"
        or node is None
        or node.name is None
        or not (node.end and node.end.get("recovered"))
    ):
        return
    ranks = [process.rank for process in state.processes.values() if process.node == node.name and process.membership]
    rank_text = f", with {format_ranks(rank or 0 for rank in ranks)}" if ranks else ""
    finding = cause.finding
    finding.summary, finding.rule = f"node {node.name} vanished{rank_text}", "node-vanished"
    finding.evidence = ["its record breaks off: neither its processes nor its monitor were seen to end"]
    finding.advice = "look in the node's kernel log and the scheduler's for a crash, a reboot or a preemption"
    finding.pid, finding.rank = None, ranks[0] if len(ranks) == 1 else None


def _generate_notes(state: RunState) -> Iterator[str]:
    skewed_nodes = [node for node in state.nodes.values() if node.start.get("skew")]
    for node in skewed_nodes[:_MAX_NODES]:
        skew = node.start["skew"]
        direction = "ahead" if skew > 0 else "behind"
        offset = units.format_duration(abs(skew))
        yield f"the clock of {node.name} is {offset} {direction}, which the times here allow for"
    running_nodes = [str(node.name) for node in state.nodes.values() if node.end is None]
    if running_nodes and len(running_nodes) < len(state.nodes):
        suffix = ", ..." if len(running_nodes) > _MAX_NODES else ""
        yield f"not yet seen to end: {', '.join(running_nodes[:_MAX_NODES])}{suffix}"
