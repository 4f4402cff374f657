"""This process's part in the disk budget: its checkpoint estimate, and shedding evidence when space is low."""

from __future__ import annotations

import contextlib
import errno

from gpumon_hooks.formats import disk_budget, mmap_log
from gpumon_hooks.process import guard
from gpumon_hooks.process.channel import channel
from gpumon_hooks.settings import config


def map_space_file() -> memoryview:
    """Indexed by disk_budget.CHECKPOINT_BYTES and SHED_REQUEST, without a system call."""
    return memoryview(mmap_log.map_file(channel.get_log_path("space"), disk_budget.SPACE.size)).cast("q")


def make_room_for_checkpoint() -> None:
    """Checkpoints in quick succession can fill the disk between two of the monitor's polls."""
    with contextlib.suppress(OSError):
        if not disk_budget.has_room(config.log_directory):
            disk_budget.shed_snapshots(config.log_directory)


def report_shed(kind: str, error: OSError | None = None) -> None:
    if error is None or error.errno in (errno.ENOSPC, errno.EDQUOT):
        disk_budget.mark_shed(config.log_directory, kind)
    else:
        guard.report_notice(f"the {kind} could not be recorded for replay in {config.log_directory}: {error.strerror}")
