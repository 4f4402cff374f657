"""The rules that need the data of a monitored run, over events as the hooks and the monitor write them."""

import signal

import pytest

from gpumon.diagnosis import diagnose
from gpumon.state.run import RunState
from gpumon.state.verdict import Verdict

GIB = 1 << 30
FRAMES = [["/job/train.py", 7, "step"]]


def build_process_start(pid=1, rank=None, **extra_fields):
    fields = {"pid": pid, "parent_pid": 1, "rank": rank, "stdlib": "/lib/python3.11", **extra_fields}
    return {"type": "process_start", "time": 0.0, "process": str(pid), **fields}


def build_process_end(status, pid=1, time=10.0, **extra_fields):
    fields = {"status": status, "crash": None, "progress": None, **extra_fields}
    return {"type": "process_end", "time": time, "process": str(pid), **fields}


def build_exception(error, pid=1, time=9.0, **extra_fields):
    kind, _, message = error.partition(": ")
    chain = [{"type": kind, "message": message, "frames": FRAMES, "explicit": False}]
    fields = {
        "fate": "ended its process",
        "thread": "MainThread",
        "chain": chain,
        "scene": {"trained": True},
        **extra_fields,
    }
    return {"type": "exception", "time": time, "process": str(pid), **fields}


def build_job_signal(signal_number, time=8.0, **extra_fields):
    return {"type": "job_signal", "time": time, "signal": signal_number, **extra_fields}


def diagnose_events(*events, status=1, output="", **job):
    first = {"type": "job_start", "time": 0.0, "pid": 1, "command": ["python"], **job}
    last = [] if status == "running" else [{"type": "job_end", "time": 11.0, "status": status}]
    return diagnose.build_verdict(RunState([first, build_process_start(), *events, *last]), output)[0]


def get_finding_text(finding):
    return " ".join([finding.summary, *finding.evidence])


@pytest.mark.parametrize(
    ("resources", "kind", "expected_text"),
    [({"oom_kills": 1}, "host-oom", "probably"), ({"oom_kills": 0}, "killed", "not that"), (None, "killed", "SIGKILL")],
)
def test_sigkill_is_classified_by_the_kernels_oom_kill_count(resources, kind, expected_text):
    cause = diagnose_events(build_process_end(-9, resources=resources), status=-9).cause
    assert (cause.kind, expected_text in get_finding_text(cause)) == (kind, True)


def test_the_last_stack_of_a_killed_process_is_evidence_and_blames_no_line():
    stacks = [{"thread": "MainThread", "ident": 1, "frames": FRAMES}]
    cause = diagnose_events(build_process_end(-9, stacks=stacks, stacks_age=2.0), status=-9).cause
    assert (cause.line, cause.evidence) == (None, ["last seen at train.py:7 in step, 2.0 s before its death"])


@pytest.mark.parametrize(("free", "kind"), [(4096, "shm-full"), (30 * GIB, "segfault")])
def test_a_workers_bus_error_is_full_shared_memory_unless_space_was_free(free, kind):
    role = {"type": "process_role", "time": 0.0, "process": "2", "role": "DataLoader worker 0"}
    end_event = build_process_end(-7, pid=2, time=8.0, resources={"shared_memory": {"free": free, "total": 32 * GIB}})
    assert (
        diagnose_events(
            build_process_start(2), role, end_event, build_exception("RuntimeError: DataLoader worker (pid 2) died")
        ).cause.kind
        == kind
    )


@pytest.mark.parametrize(("free", "kind"), [(0, "disk-full"), (90 * GIB, "exception")])
def test_a_failed_checkpoint_is_a_full_disk_unless_space_was_free(free, kind):
    resources = {"disks": [{"path": "/job", "free": free, "total": 100 * GIB}]}
    assert (
        diagnose_events(build_exception("RuntimeError: unexpected pos 64 vs 0", resources=resources)).cause.kind == kind
    )


def test_a_lost_descriptor_gives_the_limit():
    resources = {"descriptors": {"open": 1024, "limit": 1024}}
    cause = diagnose_events(build_exception("RuntimeError: received 0 items of ancdata", resources=resources)).cause
    assert (cause.kind, "the limit is 1024" in get_finding_text(cause)) == ("fd-limit", True)


@pytest.mark.parametrize(("signal_number", "rule"), [(signal.SIGTERM, "terminated"), (signal.SIGHUP, "hang-up")])
def test_sigterm_and_sighup_are_distinguished_even_when_handled(signal_number, rule):
    unhandled = diagnose_events(
        build_job_signal(signal_number), build_process_end(-signal_number), status=-signal_number
    )
    handled = diagnose_events(
        build_job_signal(signal_number), build_exception("RuntimeError: stopping"), build_process_end(1)
    )
    assert [
        (verdict.cause.rule, "from outside" in get_finding_text(verdict.cause)) for verdict in (unhandled, handled)
    ] == [(rule, True)] * 2
    assert handled.consequences[0].summary == "RuntimeError: stopping"


def test_a_time_limit_needs_evidence_from_the_scheduler():
    slurm_output = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
    assert diagnose_events(build_process_end(-15), status=-15, output=slurm_output).cause.kind == "time-limit"
    assert diagnose_events(build_process_end(-15), status=-15, deadline=12.0).cause.kind == "time-limit"
    assert diagnose_events(build_process_end(-15), status=124, command=["timeout", "9"]).cause.kind == "time-limit"
    assert diagnose_events(build_process_end(-15), status=-15, deadline=9000.0).cause.kind == "killed"


def test_early_warnings_are_reported_only_for_a_failed_or_running_job():
    alert = {
        "type": "alert",
        "time": 5.0,
        "key": "k",
        "withdrawn": False,
        "finding": {"kind": "loss-spike", "summary": ""},
    }
    counts = [len(diagnose_events(alert, status=status).warnings) for status in (0, 1, "running")]
    assert counts == [0, 1, 1]


def test_the_signal_from_kill_on_hang_is_not_a_finding():
    hang = {"type": "hang", "time": 7.9, "process": "1", "finding": {"kind": "hang", "summary": "x"}, "followers": []}
    verdict = diagnose_events(hang, build_job_signal(15, by_gpumon=True), build_process_end(-15, time=8.01), status=-15)
    assert [finding.kind for finding in verdict.get_findings()] == ["hang"]


def test_a_process_with_unknown_status_has_vanished_unless_it_sent_an_exit_event():
    exit_event = {"type": "process_exit", "time": 9.0, "process": "1", "dropped": 0}
    assert diagnose_events(build_process_end(None), status="running", attached=True).cause.rule == "vanished"
    assert diagnose_events(exit_event, build_process_end(None), status="running", attached=True).cause is None


def test_a_rank_that_lost_its_peer_is_not_the_cause_even_if_it_reports_first():
    peer = build_exception("RuntimeError: Connection closed by peer", pid=2, time=8.0)
    verdict = diagnose_events(
        build_process_start(2, rank=0), build_process_start(3, rank=1), peer, build_process_end(-9, pid=3)
    )
    assert (verdict.cause.rank, verdict.consequences[0].rule) == (1, "peer-closed")


@pytest.mark.parametrize(("growth", "rule"), [(GIB, "gpu-memory-growth"), (0, "gpu-memory-too-small")])
def test_gpu_memory_growth_is_distinguished_from_a_step_that_is_too_large(growth, rule):
    sizes = {"requested": GIB, "limit": 24 * GIB, "free": 0, "allocated": 23 * GIB, "reserved": 23 * GIB}
    history = [[step, 9 * GIB + step * growth] for step in range(9)]
    report = {"type": "gpu_oom", "time": 8.9, "process": "1", "device": 0, "step": 0, "history": history, **sizes}
    assert diagnose_events(report, build_exception("OutOfMemoryError: CUDA out of memory.")).cause.rule == rule


def test_a_verdict_stored_without_rules_still_loads():
    stored = {"cause": {"kind": "exit", "summary": ""}, "consequences": [], "warnings": [], "replay": None}
    assert Verdict.from_json(stored).cause.rule is None
