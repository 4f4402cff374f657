"""The monitor process for one node's Ray workers, which `gpumon.cluster.ray_workers.watch` starts."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.session.monitor import Monitor, MonitorOptions

# The monitor exits if no worker starts within the startup timeout, or none has run for the idle timeout.
_STARTUP_TIMEOUT_SECONDS, _IDLE_TIMEOUT_SECONDS, _POLL_SECONDS = 30.0, 5.0, 0.2


def run_monitor(root: Path, job: str, settings_path: Path) -> None:
    try:
        monitor = Monitor(
            ["ray", "job", job.split()[-1]], MonitorOptions(root, replay=False, job=job), on_report=lambda _: None
        )
    except BadInput as error:
        print(json.dumps({"error": str(error)}))
        return
    monitor.start(None, is_attached=False)
    print(json.dumps(monitor.build_hook_environment()), flush=True)
    os.dup2(2, 1)
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if monitor.collector.get_running_processes():
            deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
    settings_path.unlink(missing_ok=True)
    monitor.finalize_run(None)


if __name__ == "__main__" and os.fork() == 0:  # Ray kills the children of a worker that exits.
    run_monitor(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
