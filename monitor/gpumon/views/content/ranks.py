"""The rank table, which groups ranks that have the same state, and the node table."""

from __future__ import annotations

import statistics

from gpumon.diagnosis.ranks import table
from gpumon.diagnosis.ranks.rank_group import RankGroup, format_ranges
from gpumon.state.node import Node
from gpumon.state.series import SECONDS
from gpumon.util import units
from gpumon.views.content import formatting
from gpumon.views.content.blocks import Cell, Column, Table
from gpumon.views.sources.source import Source
from gpumon.views.styled import DIM, GOOD, WARN, Span, make_span, make_status_span

_RANK_COLUMNS = [
    Column("ranks", 8),
    Column("step", align_right=True),
    Column("a step", align_right=True, drop=2),
    Column("node", drop=1),
    Column("state", 20, flexible=True),
]
_NODE_COLUMNS = [
    Column("node"),
    Column("ranks", drop=1),
    Column("GPUs", align_right=True, drop=5),
    Column("busy", align_right=True, drop=2),
    Column("GPU memory", align_right=True, drop=3),
    Column("CPU", align_right=True, drop=4),
    Column("RAM", align_right=True, drop=6),
    Column("state", 12, flexible=True),
]
# A node writes every second, and a network file system may delay the write by several seconds.
_NODE_TIMEOUT_SECONDS = 15


def build_rank_table(source: Source) -> Table | None:
    group = RankGroup.from_state(source.state)
    return (
        Table(_RANK_COLUMNS, list(map(_build_rank_cells, table.build_rows(group, source.state))))
        if group.size > 1
        else None
    )


def build_node_table(source: Source) -> Table | None:
    """Builds the node table, with problem nodes first. Returns None if there are fewer than two nodes."""
    if len(source.state.nodes) < 2:
        return None
    ranks_by_node: dict[str | None, list[int]] = {}
    for rank in RankGroup.from_state(source.state).ranks:
        ranks_by_node.setdefault(rank.process.node, []).append(rank.number)
    latest_time = max(node.last_event_time for node in source.state.nodes.values())
    nodes = sorted(source.state.nodes.values(), key=lambda node: _describe_node_problem(node, latest_time) is None)
    rows = [
        [
            str(node.name),
            format_ranges(ranks_by_node.get(node.name, ())),
            *_build_usage_cells(node),
            _format_node_state(node, latest_time),
        ]
        for node in nodes
    ]
    return Table(_NODE_COLUMNS, rows)


def _build_rank_cells(row: table.Row) -> list[Cell]:
    nodes = sorted({rank.process.node for rank in row.ranks if rank.process.node})
    latest = [steps.rows[-1][SECONDS] for rank in row.ranks for steps in rank.process.series.values()]
    seconds = [value for value in latest if value is not None]
    tone = {table.RUNNING: GOOD, table.FINISHED: DIM, table.NOT_SEEN: DIM}.get(row.condition, WARN)
    return [
        format_ranges(row.numbers),
        row.steps,
        units.format_duration(statistics.median(seconds)) if seconds else "",
        formatting.format_count(len(nodes), "node") if len(nodes) > 1 else "".join(nodes),
        make_span(row.condition, DIM) if tone == DIM else make_status_span(tone, row.condition),
    ]


def _build_usage_cells(node: Node) -> list[Cell]:
    if node.machine_sample is None or node.end is not None:
        return [""] * 5
    devices, host = node.machine_sample["gpus"]["devices"], node.machine_sample["host"]
    utilisations = [value for device in devices if (value := device.get("utilisation")) is not None]
    memory_used = [value for device in devices if (value := device.get("memory_used")) is not None]
    return [
        str(len(devices)),
        formatting.format_percent(statistics.mean(utilisations)) if utilisations else "",
        units.format_size(sum(memory_used)) if memory_used else "",
        formatting.format_percent(host["cpu"]),
        units.format_size(host["memory_used"]),
    ]


def _describe_node_problem(node: Node, latest_time: float) -> str | None:
    if node.end is None:
        idle_seconds = latest_time - node.last_event_time
        return f"silent for {formatting.format_seconds(idle_seconds)}" if idle_seconds > _NODE_TIMEOUT_SECONDS else None
    if node.end.get("recovered"):
        return "its record breaks off"
    return units.describe_exit_status(node.end["status"]) if node.end["status"] else None


def _format_node_state(node: Node, latest_time: float) -> Span:
    if problem := _describe_node_problem(node, latest_time):
        return make_status_span(WARN, problem)
    return make_status_span(GOOD, "running") if node.end is None else make_span("ended", DIM)
