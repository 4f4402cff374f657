"""A run's records stay bounded in size, and keep spikes, verdicts and bundles."""

import os
import random
import subprocess
import sys

from gpumon.state import series
from gpumon.state.run import RunState
from gpumon.state.verdict import Verdict
from gpumon.storage import journal, run_directory
from gpumon.storage.overflow import OverflowFile

PROCESS_START = {"type": "process_start", "time": 0, "process": "p", "pid": 1, "parent_pid": None, "rank": None}
PROCESS_START |= {"command": [], "python_version": None, "stdlib": "/lib", "folder": "/"}


def test_downsampling_keeps_spikes_and_the_latest_steps():
    generator, steps = random.Random(0), series.StepSeries()
    for first_step in range(0, 100_000, 100):
        losses = {1234: 1e6, 56_789: "nan"}
        rows = [
            (step, step, 0.1, losses.get(step, generator.random()), 1.0, 0.1)
            for step in range(first_step, first_step + 100)
        ]
        steps.extend(rows)
    kept_steps = [row[series.STEP] for row in steps.rows]
    assert len(kept_steps) <= series.MAX_ROWS and kept_steps == sorted(kept_steps)
    assert {1234, 56_789, *range(99_000, 100_000)} <= set(kept_steps)


def test_a_follower_sees_the_same_state_after_the_journal_is_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_GROWTH_BYTES", 2000)
    state, path = RunState(), tmp_path / "events.jsonl"
    writer, follower = journal.JournalWriter(path, state), journal.JournalFollower(path)
    threads = [
        {"type": "thread_start", "time": timestamp, "process": "p", "thread": "t", "ident": 7}
        for timestamp in range(500)
    ]
    for event in [PROCESS_START, *threads]:
        state.apply_event(event)
        writer.append(event)
        assert follower.read_state().to_events() == state.to_events()
    assert path.stat().st_size < 3000


def test_pruning_keeps_bundles_and_live_runs(tmp_path, monkeypatch):
    def create_finished_run(name, healthy):
        program = f"""
from pathlib import Path
from gpumon.storage.run_directory import RunDirectory
run = RunDirectory.create(Path({str(tmp_path)!r}), [{name!r}])
run.update_metadata(command=["x"], healthy={healthy})
"""
        subprocess.run([sys.executable, "-c", program], check=True)
        if not healthy:
            (path,) = tmp_path.glob(f"*-{name}")
            run_directory.RunDirectory(path).bundle_path.touch()

    create_finished_run("healthy", True)
    create_finished_run("failed", False)
    run_directory.RunDirectory.create(tmp_path, ["live"]).update_metadata(command=["x"], healthy=True)
    monkeypatch.setattr(run_directory, "MAX_HEALTHY_BYTES", 0)
    run_directory.prune_healthy_runs(tmp_path)
    assert sorted(name.rpartition("-")[2] for name in os.listdir(tmp_path)) == ["failed", "live"]


def test_the_overflow_file_keeps_the_verdict_of_a_state_that_does_not_fit(tmp_path):
    path = tmp_path / "events.jsonl"
    verdict = {"type": "verdict", "time": 1, "verdict": Verdict().to_json(), "bundle": None, "final": True}
    (overflow := OverflowFile(path)).allocate()
    overflow.write_events([{"type": "alert", "text": random.Random(0).randbytes(1 << 20).hex()}, verdict])
    assert journal.read_last_verdict(path) == verdict


def test_pruning_keeps_snapshots_shared_copies_and_runs_that_await_recovery(tmp_path, monkeypatch):
    kept = {"snapshot": "snapshot-1.zip", "moved": "kept/crash-shared.zip", "abandoned": "flight/1-a.tape0.segment0"}
    for name, file in (kept | {"healthy": "output.log"}).items():
        (tmp_path / name / file).parent.mkdir(parents=True)
        (tmp_path / name / file).touch()
        run_directory.RunDirectory(tmp_path / name).update_metadata(
            command=["x"], **({} if name == "abandoned" else {"healthy": True})
        )
    monkeypatch.setattr(run_directory, "MAX_HEALTHY_BYTES", 0)
    run_directory.prune_healthy_runs(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == kept.keys()
