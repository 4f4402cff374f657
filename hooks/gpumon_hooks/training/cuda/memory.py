"""Evidence for a GPU out-of-memory error. It all comes from the allocator's statistics on the host."""

from __future__ import annotations

import os
import pickle
import sys
import time

import torch

from gpumon_hooks.formats import frames, mmap_log
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import guarded
from gpumon_hooks.training import progress, torch_private
from gpumon_hooks.training.cuda import cuda_backend, properties

_SAMPLE_SECONDS = 0.05
_MAX_SAMPLES = 64
_MAX_REPORTS = 50


class _MemoryHistory:
    """Memory allocated at the end of a step. The sampling interval doubles as needed, so the samples span the run."""

    def __init__(self) -> None:
        self.samples: list[tuple[int, dict[int, int]]] = []
        self.next_sample_time, self.interval = 0.0, _SAMPLE_SECONDS
        self.report_count = 0


_history = _MemoryHistory()


def sample_allocation() -> None:
    if (now := time.monotonic()) < _history.next_sample_time:
        return
    _history.next_sample_time = now + _history.interval
    if allocated := {
        index: properties.get_allocator_state(index)["allocated_bytes"] for index in cuda_backend.get_active_devices()
    }:
        _history.samples.append((progress.state.counters[mmap_log.STEP], allocated))
    if len(_history.samples) > _MAX_SAMPLES:
        _history.samples, _history.interval = _history.samples[::2], _history.interval * 2


def observe_out_of_memory() -> None:
    torch_private.observe_out_of_memory(guarded(report_out_of_memory))


def report_out_of_memory(device: int, requested: int, limit: int, free: int) -> None:
    """The allocator calls this just before it raises, whether or not the job will catch the error."""
    _history.report_count += 1
    if _history.report_count > _MAX_REPORTS:
        return
    allocator = properties.get_allocator_state(device)
    channel.send(
        "gpu_oom",
        device=device,
        requested=requested,
        limit=limit,
        free=free,
        allocated=allocator["allocated_bytes"],
        reserved=allocator["reserved_bytes"],
        history=[(step, allocated[device]) for step, allocated in _history.samples if device in allocated],
        step=progress.state.counters[mmap_log.STEP],
        frames=frames.extract_stack(sys._getframe()),
    )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError)


def save_snapshot() -> str:
    """Writes the format of torch.cuda.memory._dump_snapshot, and returns the name of the file."""
    path = channel.get_log_path("allocations")
    data = pickle.dumps(torch.cuda.memory._snapshot(), protocol=4)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    return os.path.basename(path)
