"""The current step, phase and sample of this process, in a mapped file that outlives the process."""

from __future__ import annotations

from collections.abc import Callable

from gpumon_hooks.formats import mmap_log
from gpumon_hooks.process.channel import channel
from gpumon_hooks.training import process_state


class _Progress(process_state.ProcessState):
    def __init__(self) -> None:
        super().__init__()
        # The number of batches that DataLoaders have yielded. Only differences are used, so it is never reset.
        self.batch_count = 0
        # Callbacks that run after each step is counted. Their owners remove them.
        self.after_step: list[Callable[[], None]] = []

    def reset(self) -> None:
        # Indexed by mmap_log.STEP, PHASE, SAMPLE and HEARTBEAT. A list until the process first trains or loads data.
        self.counters: list[int] | memoryview = [0, mmap_log.BETWEEN, mmap_log.NO_SAMPLE, 0]
        self.is_counting = True


state = _Progress()


def map_to_file() -> None:
    if isinstance(state.counters, list):
        memory = mmap_log.map_file(channel.get_log_path("progress"), mmap_log.PROGRESS.size)
        mmap_log.PROGRESS.pack_into(memory, 0, *state.counters)
        state.counters = memoryview(memory).cast("q")


def count_step() -> None:
    state.counters[mmap_log.STEP] += state.is_counting
    for hook in state.after_step:
        hook()


def stop_counting() -> None:
    """Called after a device failure: the steps that the host still queues will never complete."""
    state.is_counting = False
