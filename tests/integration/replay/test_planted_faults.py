"""A seeded property test: wherever a fault is injected, replay finds its line."""

import json
import linecache
import sys

from gpumon.diagnosis import diagnose
from gpumon.forensics import bundle_writer
from gpumon.forensics.sources import Sources
from gpumon.redaction.masker import Masker
from gpumon.session.collector import Collector
from gpumon.state.run import RunState
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.util.files import find_cloudpickle_file
from gpumon_hooks import settings
from gpumon_hooks.formats import frames
from support.paths import JOBS

SEEDS = range(100)


def test_the_injected_line_is_blamed_in_at_least_99_of_100_jobs(workspace, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", workspace.env["XDG_STATE_HOME"])
    # All jobs share one collector. Each then gets its own bundle, as if it had been a separate run.
    mmap_logs, address = MmapLogs(tmp_path_factory.mktemp("mmap")), tmp_path_factory.mktemp("s") / "socket"
    collector = Collector(address, mmap_logs, workspace.path / "events.jsonl", Masker())
    collector.start()
    original_env = workspace.env
    hook_paths = {"socket": str(address), "flight": str(mmap_logs.directory), "cloudpickle": find_cloudpickle_file()}
    workspace.env = (
        original_env
        | settings.build_environment(**hook_paths, light=False, stop=False, max_weights=1 << 20)
        | settings.build_python_path()
    )
    workspace.run_command(sys.executable, JOBS / "planted.py", "train", *SEEDS, check=True)
    collector.stop(timeout=5)
    bundles = []
    for process in collector.snapshot().processes.values():
        state = RunState([{"type": "job_start", "pid": process.pid}, *process.to_events()])
        verdict, cause = diagnose.build_verdict(state, "")
        if cause is not None:
            bundles.append(workspace.path / f"{process.pid}.zip")
            sources = Sources(mmap_logs.read_catalogue(process.id))
            bundle_writer.save_bundle(
                bundles[-1], bundle_writer.Evidence(state, verdict, cause, mmap_logs, sources, "", 1 << 20), Masker()
            )

    workspace.env = original_env
    replays = workspace.run_command(
        sys.executable, JOBS / "planted.py", "replay", *bundles, check=True
    ).stdout.splitlines()

    stacks = [(json.loads(line)[1].get("cause") or {}).get("frames", ()) for line in replays]
    blamed = [frames.find_blamed([frame for frame in stack if not frame[0].endswith("planted.py")]) for stack in stacks]
    missed = [frame for frame in blamed if frame is None or "# planted" not in linecache.getline(*frame[:2])]
    print(f"found {len(blamed) - len(missed)} of {len(SEEDS)}")
    assert len(blamed) - len(missed) >= 99, (len(bundles), len(replays), missed)
