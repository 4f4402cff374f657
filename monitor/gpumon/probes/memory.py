"""Evidence of the host running out of memory."""

from __future__ import annotations

import contextlib
import re
import time
from collections import deque
from pathlib import Path

import psutil

from gpumon.state.records import MemoryUsage, Resources

_CGROUPS = Path("/sys/fs/cgroup")
# The kernel counts an OOM kill before it sends the signal, and a large process takes seconds to exit.
_EXIT_DELAY_SECONDS = 5.0


class MemorySampler:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, int | None, MemoryUsage]] = deque(maxlen=60)

    def record_sample(self, pid: int) -> None:
        self._readings.append((time.monotonic(), _read_oom_kill_count(), read_memory_usage(pid)))

    def get_usage_before_exit(self) -> Resources:
        readings, kill_count = list(self._readings), _read_oom_kill_count()
        window_start = time.monotonic() - _EXIT_DELAY_SECONDS
        recent = [reading for reading in readings if reading[0] < window_start][-1:] + [
            reading for reading in readings if reading[0] >= window_start
        ]
        earlier_kill_count = recent[0][1] if recent else None
        peak_usage = max(
            (usage for _, _, usage in recent), key=lambda usage: usage["used"] / usage["limit"], default=None
        )
        return {
            "memory": peak_usage,
            "oom_kills": None if kill_count is None or earlier_kill_count is None else kill_count - earlier_kill_count,
        }


def read_memory_usage(pid: int) -> MemoryUsage:
    """Returns the usage and limit of the host, or of the process's control group with the lowest limit."""
    host = psutil.virtual_memory()
    usage: MemoryUsage = {"used": host.total - host.available, "limit": host.total}
    with contextlib.suppress(OSError):
        for controllers, path in re.findall(r"^\d+:(.*?):(/.*)$", Path(f"/proc/{pid}/cgroup").read_text(), re.M):
            if controllers not in ("", "memory"):
                continue
            usage_name, limit_name = ("usage_in_bytes", "limit_in_bytes") if controllers else ("current", "max")
            for group in (Path(path), *Path(path).parents):
                directory = _CGROUPS / controllers / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # The file is missing, or the limit is "max".
                    if 0 < (limit_bytes := int((directory / f"memory.{limit_name}").read_text())) < usage["limit"]:
                        charged_bytes = int((directory / f"memory.{usage_name}").read_text())
                        usage = {
                            "used": max(0, charged_bytes - _read_page_cache(directory, bool(controllers))),
                            "limit": limit_bytes,
                        }
    return usage


def _read_page_cache(directory: Path, is_cgroup_v1: bool) -> int:
    """Returns the bytes on the file LRU lists, which the kernel reclaims before it kills. Excludes shared memory."""
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    prefix = "total_" if is_cgroup_v1 else ""
    return sum(int(statistics.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))


def _read_oom_kill_count() -> int | None:
    """Returns the machine's total count of OOM kills, including those for a control group's limit."""
    try:
        match = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M)
    except OSError:
        return None
    return int(match[1]) if match else None
