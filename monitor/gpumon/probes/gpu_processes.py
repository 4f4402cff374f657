"""Identifies the processes on a GPU. Only dashboards use this, so other users' commands stay out of bundles.

Reading /proc can block on a process that is stuck in the driver, so none of this may run on the dashboard's thread.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Container, Iterable
from pathlib import Path

import psutil

from gpumon.state.records import GpuReading

# The kernel gives the first pid namespace this number on every machine: PROC_PID_INIT_INO.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_DRIVER_MAPPING = re.compile(rb"/dev/nvidia|/libcuda\.|/libnvidia-")
_SAMPLE_SECONDS = 1.5


@dataclasses.dataclass(frozen=True)
class GpuProcessInfo:
    # psutil.Process does not signal a later process that reuses the pid.
    process: psutil.Process
    user: str
    command: list[str]
    start_time: float
    cpu: float | None = None
    memory: int | None = None
    sample_time: float = 0.0


class GpuProcessResolver:
    def __init__(self) -> None:
        self._cache: dict[int, GpuProcessInfo] = {}

    def resolve_processes(
        self, devices: Iterable[GpuReading], measured_pids: Container[int] = ()
    ) -> dict[int, GpuProcessInfo]:
        """Omits processes that are not visible here. The caller measures CPU and memory for `measured_pids`."""
        previous, self._cache = self._cache, {}
        for pid in {gpu_process["pid"] for device in devices for gpu_process in device.get("processes") or ()}:
            with contextlib.suppress(psutil.Error, OSError):
                if info := previous.get(pid) or _identify_process(pid):
                    self._cache[pid] = info if pid in measured_pids else _sample_usage(info)
        return self._cache


def _identify_process(pid: int) -> GpuProcessInfo | None:
    # In a container NVML may report the host's pids, which can belong to other processes in this namespace.
    is_in_container = os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE
    if is_in_container and not _DRIVER_MAPPING.search(Path(f"/proc/{pid}/maps").read_bytes()):
        return None
    process = psutil.Process(pid)
    return GpuProcessInfo(process, process.username(), process.cmdline() or [process.name()], process.create_time())


def _sample_usage(info: GpuProcessInfo) -> GpuProcessInfo:
    if (now := time.monotonic()) - info.sample_time < _SAMPLE_SECONDS:
        return info
    cpu, memory = info.process.cpu_percent(), info.process.memory_info().rss
    # The first `cpu_percent` call only sets the baseline.
    return dataclasses.replace(info, cpu=cpu if info.sample_time else None, memory=memory, sample_time=now)
