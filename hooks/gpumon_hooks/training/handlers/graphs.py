"""CUDA graphs that hold a backward pass or an update. Replaying one runs no Python, so it is checked afterwards."""

from __future__ import annotations

import weakref

import torch

from gpumon_hooks.training import progress, thread_state
from gpumon_hooks.training.finite_check import update_check
from gpumon_hooks.training.instrumentation import CALLER_DEPTH, CallContext
from gpumon_hooks.training.tape import sites
from gpumon_hooks.training.tape.recorder import recorder_slot

_TARGET = "method:replay"


class _GraphReplay(CallContext):
    """Shared by all replays of one graph."""

    def __init__(self) -> None:
        self.capture = thread_state.GraphCapture()

    def on_exit(self, result: object, error: BaseException | None) -> None:
        if error is not None or not thread_state.are_tensors_real():
            return
        check = update_check.get_current_check()
        for loss in self.capture.losses:
            check.add_loss(loss)
        for optimizer in filter(None, (reference() for reference in self.capture.optimizers)):
            thread_state.thread.has_trained = True
            check.check_captured_update(optimizer, sites.find_site(_TARGET, CALLER_DEPTH))
            progress.count_step()
            if recorder_slot.local.value is not None:
                recorder_slot.local.value.end_step()


_replays: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, _GraphReplay] = weakref.WeakKeyDictionary()


def handle_capture_begin(graph: torch.cuda.CUDAGraph) -> None:
    replay = _replays[graph] = _GraphReplay()
    thread_state.thread.capture = replay.capture


def handle_capture_end() -> None:
    thread_state.thread.capture = None


def handle_replay(graph: torch.cuda.CUDAGraph) -> CallContext | None:
    replay = _replays.get(graph)
    return replay if replay is not None and (replay.capture.losses or replay.capture.optimizers) else None
