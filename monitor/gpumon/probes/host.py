"""Reads the host's CPU and memory use."""

from __future__ import annotations

import psutil

from gpumon.state.records import HostReading


def read_host_usage() -> HostReading:
    """`cpu` covers the time since this thread's last reading."""
    memory = psutil.virtual_memory()
    return {"cpu": psutil.cpu_percent(), "memory_used": memory.total - memory.available, "memory": memory.total}
