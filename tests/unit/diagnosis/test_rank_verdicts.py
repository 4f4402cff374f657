"""Verdicts over more ranks, nodes and clocks than one machine can run, from events as the hooks write them."""

import pytest

from gpumon.cluster import identity, merging, slurm
from gpumon.views.sources.merged import MergedSource
from gpumon.views.text import render_verdict
from gpumon_hooks.formats.events import EXITED, HANDLED_AT_EXIT
from support.screens import run_dashboard

USER_FRAMES = [["/job/train.py", 40, "main"]]
WAITING_FRAMES = [
    ["/job/train.py", 52, "main"],
    ["/env/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce"],
]
TIMED_OUT, CLOSED = "Timed out waiting 1800000ms for recv operation", "Connection closed by peer"


def build_rank_events(
    rank, size, counts=None, frames=WAITING_FRAMES, error=None, recent=(), failure_time=100.0, start=0.0, restarts=0
):
    """Every rank has the same pid, as ranks on different nodes may."""
    rows = [[step, start + step, 1.0, 1.0, 1.0, 0.1] for step in range(30)]
    position = {
        "step": 30,
        "phase": "backward",
        "frames": frames,
        "counts": counts,
        "recent": list(recent),
        "paces": [],
    }
    chain = [{"type": "RuntimeError", "message": error, "frames": frames, "explicit": False}]
    exception = {"fate": "ended its process", "thread": "MainThread", "chain": chain, "scene": {"trained": True}}
    events = [
        (
            start,
            "process_start",
            {"pid": 7, "parent_pid": 1, "rank": None, "stdlib": "/lib", "folder": "/job", "command": ["python"]},
        ),
        (start, "rank", {"rank": rank, "size": size, "world": "29500", "backend": "nccl", "restarts": restarts}),
        (start + 30, "steps", {"optimizer": "SGD 1", "rows": rows}),
        *([(failure_time, "position", position | {"occasion": "raised" if error else "stalled"})] if counts else []),
        *([(failure_time, "exception", exception)] if error else []),
    ]
    return [{"type": kind, "time": time, "process": f"{rank}-{restarts}", **fields} for time, kind, fields in events]


def merge_nodes(*nodes, **job):
    start = {"type": "job_start", "time": 0.0, "pid": 1, "command": ["torchrun"], "host": "host", "light": False, **job}
    return merging.merge_node_events({f"n{index}": [dict(start), *events] for index, events in enumerate(nodes)}, [])


def test_the_rank_that_never_arrived_is_named_with_its_line_and_the_others_are_folded():
    waiting = [build_rank_events(rank, 4, {"0": 31}, error=TIMED_OUT) for rank in (0, 1, 3)]
    verdict = merge_nodes(*waiting, build_rank_events(2, 4, {"0": 30}, USER_FRAMES)).verdict
    assert (verdict.cause.rank, verdict.cause.line, verdict.job.node) == (2, 40, "n3")
    assert [row.partition(":")[0] for row in verdict.job.ranks] == ["2", "0-1, 3"]


def test_a_rank_that_arrives_after_the_others_time_out_is_still_blamed():
    late = build_rank_events(1, 2, {"0": 31}, error=CLOSED, failure_time=110.0)
    cause = merge_nodes(build_rank_events(0, 2, {"0": 31}, error=TIMED_OUT), late).verdict.cause
    assert (cause.rule, cause.rank, cause.line) == ("rank-never-arrived", 1, None)


def test_the_error_of_a_spawned_rank_is_not_hidden_by_the_exit_that_follows_it():
    *events, error = build_rank_events(0, 1, {"0": 1}, USER_FRAMES, "its own")
    system_exit = {
        "type": "SystemExit",
        "message": "1",
        "frames": [["/lib/spawn.py", 9, "spawn_main"]],
        "explicit": False,
    }
    events += [error | {"fate": HANDLED_AT_EXIT}, error | {"fate": EXITED, "chain": [system_exit]}]
    end_event = {"type": "process_end", "time": 101.0, "process": "0-0", "status": 1, "crash": None, "progress": None}
    assert merge_nodes([*events, end_event]).verdict.cause.summary == "RuntimeError: its own"


def test_a_rank_that_is_blocked_in_another_group_is_not_blamed():
    first = build_rank_events(0, 3, {"1": 6}, error=TIMED_OUT)
    cause = merge_nodes(
        first, build_rank_events(1, 3, {"1": 5, "2": 9}), build_rank_events(2, 3, {"2": 8})
    ).verdict.cause
    assert (cause.rule, cause.rank) == ("rank-never-arrived", 2)


def build_recent_calls(last):
    return [["0", 30, "all_reduce", [[8]]], ["0", 31, last, [[8]]]]


@pytest.mark.parametrize(
    ("last_calls", "expected_rank"),
    [(["barrier", "broadcast", "barrier"], 1), (["broadcast", "all_reduce"], 0), (["barrier", "broadcast"], None)],
)
def test_of_different_collectives_the_rarer_or_the_new_one_is_blamed_and_a_tie_is_not_guessed(
    last_calls, expected_rank
):
    size = len(last_calls)
    ranks = [
        build_rank_events(index, size, {"0": 31}, error=TIMED_OUT, recent=build_recent_calls(last))
        for index, last in enumerate(last_calls)
    ]
    cause = merge_nodes(*ranks).verdict.cause
    assert (cause.kind, cause.rank) == ("collective-mismatch", expected_rank)


@pytest.mark.parametrize(("last", "rule"), [("barrier", "ranks-part"), ("all_reduce", "terminated")])
def test_a_terminated_job_had_already_failed_only_if_its_ranks_had_a_desync(last, rule):
    ranks = [
        build_rank_events(index, 2, {"0": 31}, recent=build_recent_calls(call))
        for index, call in enumerate(["all_reduce", last])
    ]
    job_end = {"type": "job_end", "time": 200.0, "status": -15}
    assert merge_nodes([*ranks[0], job_end], ranks[1]).verdict.cause.rule == rule


def test_ranks_of_which_there_is_no_record_are_not_blamed():
    verdict = merge_nodes(build_rank_events(0, 3, {"0": 31}, error=TIMED_OUT)).verdict
    assert verdict.cause.rule == "collective-timeout"
    assert "not seen: ranks 1-2, of which this record holds nothing" in verdict.cause.evidence


def test_clock_skew_does_not_reorder_failures():
    ahead = build_rank_events(1, 2, {"0": 31}, USER_FRAMES, "the first", failure_time=100 + 45, start=45)
    verdict = merge_nodes(
        build_rank_events(0, 2, {"0": 31}, USER_FRAMES, "the second", failure_time=102), ahead
    ).verdict
    assert (verdict.cause.rank, verdict.job.notes) == (1, [verdict.job.notes[0]])
    assert "n1 is 45.0 s ahead" in verdict.job.notes[0]


def test_a_restarted_rank_is_not_compared_with_those_of_the_attempt_before():
    restart_options = {"start": 200.0, "failure_time": 300.0, "restarts": 1}
    first = build_rank_events(0, 2, {"0": 31}, error=TIMED_OUT) + build_rank_events(
        0, 2, {"0": 3}, USER_FRAMES, **restart_options
    )
    verdict = merge_nodes(
        first, build_rank_events(1, 2, {"0": 30}, USER_FRAMES) + build_rank_events(1, 2, {"0": 4}, **restart_options)
    ).verdict
    assert (verdict.cause.rank, verdict.job.restarts, verdict.job.notes) == (1, 1, [])


def build_lost_node_events(time):
    end_event = {"type": "process_end", "time": time, "process": "1-0", "status": None, "crash": None, "progress": None}
    return [*build_rank_events(1, 2), end_event, {"type": "job_end", "time": time, "status": None, "recovered": True}]


def test_a_node_whose_journal_ends_abruptly_is_the_cause():
    cause = merge_nodes(
        build_rank_events(0, 2, {"0": 31}, error=CLOSED, failure_time=31.0), build_lost_node_events(30.0)
    ).verdict.cause
    assert (cause.summary, cause.rank) == ("node n1 vanished, with rank 1", 1)


def test_a_node_whose_peers_keep_training_has_lost_only_its_monitor():
    verdict = merge_nodes(build_rank_events(0, 2), build_lost_node_events(5.0)).verdict
    assert (verdict.cause, "only its monitor" in verdict.warnings[0].summary) == (None, True)


def test_a_reaped_childs_status_applies_only_on_the_parents_node():
    end_event = {"type": "process_end", "time": 31.0, "status": None, "crash": None, "progress": None}
    reaped = {"type": "child_reaped", "time": 31.0, "process": "launcher", "pid": 7, "status": -9}
    state = merge_nodes(
        [*build_rank_events(0, 2), end_event | {"process": "0-0"}],
        [*build_rank_events(1, 2), end_event | {"process": "1-0"}, reaped],
    ).state
    assert [state.get_exit_status(process) for process in state.processes.values()] == [None, -9]


def test_slurms_job_node_and_time_limit_are_in_the_verdict():
    times = {"SLURM_JOB_START_TIME": "1000", "SLURM_JOB_END_TIME": "8200"}
    facts = slurm.read_scheduler_fields({"SLURM_JOB_ID": "4112", "SLURM_STEP_ID": "0", **times})
    verdict = merge_nodes(build_rank_events(0, 1, {"0": 1}, USER_FRAMES, "wrong"), **facts).verdict
    assert "SLURM job 4112.0; node n0; time limit 2 h 0 min" in render_verdict(verdict, None)


def test_the_nodes_of_one_job_agree_on_its_key_and_other_jobs_have_another_or_none():
    def get_job_key(command, name=None, **environment):
        return identity.compute_job_key(name, command.split(), environment)

    first = get_job_key("torchrun --nnodes=2 --node-rank=0 --master-port=1 train.py")
    assert first == get_job_key("torchrun --nnodes 2 --node_rank 1 --master_port 1 train.py")
    assert first == get_job_key("torchrun train.py", PET_NNODES="2", PET_MASTER_PORT="1")
    step = {"SLURM_JOB_ID": "5", "SLURM_STEP_NUM_TASKS": "2"}
    others = [
        get_job_key("torchrun --nnodes=2 --master-port=2"),
        get_job_key("sh job.sh", "a"),
        get_job_key("python", **step),
    ]
    assert len({None, first, *others, get_job_key("python", **step, SLURM_STEP_ID="1")}) == 6
    assert [get_job_key("torchrun --nnodes=1"), get_job_key("python", SLURM_JOB_ID="5", SLURM_NTASKS="2")] == [
        None,
        None,
    ]


def test_the_dashboard_folds_the_ranks_and_lists_the_nodes():
    waiting = [build_rank_events(rank, 4, {"0": 31}) for rank in (0, 1, 3)]
    source = MergedSource(merge_nodes(*waiting, build_rank_events(2, 4, {"0": 30}, USER_FRAMES)))

    async def script(screen):
        await screen.press("5")
        assert "0-1, 3" in screen.find_line("waits for other ranks at train.py:52")
        assert "n3" in screen.find_line("at train.py:40")
        assert screen.find_line("n2 ").split()[1:3] == ["n2", "3"]

    run_dashboard([source], script, size=(120, 44))
