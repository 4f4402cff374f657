"""Requests a snapshot from a run's monitor through a file, so that it also works from another machine."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.storage.run_directory import RunDirectory

_REQUEST_SUFFIX = ".request"
_POLL_SECONDS, _TIMEOUT_SECONDS = 0.05, 120.0


def request_snapshot(run: RunDirectory) -> Path:
    request_path = run.path / f"snapshot-{time.strftime('%H%M%S')}-{os.getpid()}{_REQUEST_SUFFIX}"
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        request_path.touch(0o600)
        while request_path.exists() and run.is_live() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        request_path.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write to {run.path}: {error.strerror}") from error
    if not get_snapshot_path(request_path).exists():
        raise BadInput("no snapshot was taken: the job has ended, or its monitor could not write one")
    return get_snapshot_path(request_path)


def list_pending_requests(run: RunDirectory) -> list[Path]:
    """Returns the request files. The monitor removes each one after it has handled the request."""
    return sorted(run.path.glob(f"*{_REQUEST_SUFFIX}"))


def get_snapshot_path(request_path: Path) -> Path:
    return request_path.with_suffix(".zip")
