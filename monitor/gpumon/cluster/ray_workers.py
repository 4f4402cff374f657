"""Monitors a job's workers on an existing Ray cluster."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

_DEFAULT_ROOT = "~/.gpumon"


def watch() -> None:
    """The `worker_process_setup_hook`. It never raises, since Ray terminates a worker whose hook raises."""
    try:
        _connect_to_monitor()
    except Exception as error:
        print(f"gpumon: this Ray worker is not watched: {error}", file=sys.stderr)


def _connect_to_monitor() -> None:
    from gpumon_hooks import late_install
    from gpumon_hooks.process.channel import channel

    if channel.is_monitor_reachable():
        return
    context = sys.modules["ray"].get_runtime_context()
    job = f"{context.get_session_name()} {context.get_job_id()}"
    digest = hashlib.sha256(f"{job} {context.get_node_id()}".encode()).hexdigest()[:16]
    settings_path = Path(f"/tmp/gpumon.ray-{os.geteuid()}-{digest}")
    # The lock serializes the node's workers, so that only the first starts a monitor.
    with open(os.open(settings_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{settings_path} belongs to another user")
        fcntl.flock(file, fcntl.LOCK_EX)
        settings = json.loads(file.read() or "{}")
        if not os.path.exists(settings.get("GPUMON_SOCKET", "")):
            settings = _start_monitor(job, settings_path)
            file.seek(0)
            json.dump(settings, file)
            file.truncate()
    late_install.install_hooks(settings, from_outside=False)


def _start_monitor(job: str, settings_path: Path) -> dict[str, str]:
    root = Path(os.environ.get("GPUMON_DIR", _DEFAULT_ROOT)).expanduser().absolute()
    # The monitor must not keep the worker's log open, or be killed with the worker's process group.
    reply = subprocess.run(
        [sys.executable, "-m", "gpumon.launch.ray_monitor", str(root), job, str(settings_path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ).stdout
    settings: dict[str, str] = json.loads(reply or '{"error": "the monitor did not start"}')
    if "error" in settings:
        raise RuntimeError(settings["error"])
    return settings
