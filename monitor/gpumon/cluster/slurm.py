"""Reads the identity and the time limit of the SLURM job in which gpumon runs."""

from __future__ import annotations

import re
import subprocess
import time
from collections.abc import Mapping
from typing import TypedDict

from gpumon.state.records import SlurmJob

_SQUEUE_TIMEOUT_SECONDS = 2.0
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


class SchedulerFields(TypedDict, total=False):
    """The fields that SLURM contributes to a `JobStartEvent`."""

    deadline: float | None
    slurm: SlurmJob | None


def read_scheduler_fields(environment: Mapping[str, str]) -> SchedulerFields:
    if not (job_id := environment.get("SLURM_JOB_ID")) and "SLURM_JOB_END_TIME" not in environment:
        return {}
    start, end = (environment.get(f"SLURM_JOB_{name}_TIME", "") for name in ("START", "END"))
    deadline: int | None
    if end.isdecimal():
        limit, deadline = int(end) - int(start) if start.isdecimal() else None, int(end)
    # Older SLURM versions do not set these variables. Only task 0 runs squeue, to limit the controller's load.
    else:
        limit, deadline = (
            _query_time_limit(str(job_id)) if environment.get("SLURM_PROCID", "0") == "0" else (None, None)
        )
    step, node = environment.get("SLURM_STEP_ID"), environment.get("SLURMD_NODENAME")
    return {
        "deadline": deadline,
        "slurm": {"job": job_id, "step": step, "node": node, "seconds": limit} if job_id else None,
    }


def _query_time_limit(job_id: str) -> tuple[int | None, int | None]:
    """Return the time limit in seconds and the deadline as a Unix time."""
    command = ["squeue", "--noheader", f"--jobs={job_id}", "--format=%l %L"]
    try:
        output = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SQUEUE_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None, None
    durations = [[int(part or 0) for part in groups] for groups in _DURATION.findall(output.decode(errors="replace"))]
    seconds = [
        ((days * 24 + hours) * 60 + minutes) * 60 + extra_seconds for days, hours, minutes, extra_seconds in durations
    ]
    return (seconds[0], int(time.time()) + seconds[1]) if len(seconds) >= 2 else (None, None)
