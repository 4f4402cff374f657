"""Owns the state of each thread: its position among the instrumented calls, and one slot for each upper layer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpumon_hooks.training.cuda import cuda_backend
from gpumon_hooks.training.phase_timer import PhaseTimer
from gpumon_hooks.training.torch_private import (
    cuda_state,
    get_dispatch_mode_count,
    is_in_functorch_transform,
    is_jit_tracing,
)

# The `__dict__` of `thread` and of each slot, as one thread sees them.
type ThreadDicts = list[dict[str, object]]


class GraphCapture:
    """The losses and optimizers in one CUDA graph. Each replay writes new values to the same losses and gradients."""

    def __init__(self) -> None:
        self.losses: list[torch.Tensor] = []
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []


class _ThreadState(threading.local):
    # Whether the thread is inside a call that the tape records as one entry, or ignores.
    is_in_call = False
    is_stepping = False
    has_trained = False
    # The CUDA graph that this thread is capturing.
    capture: GraphCapture | None = None
    no_grad_call_count = 0
    has_new_batch = False

    def __init__(self) -> None:
        self.timer = PhaseTimer()


class _SlotValue[T](threading.local):
    value: T | None = None


class ThreadSlot[T]:
    """One value for each thread, in `local.value`. An upper layer defines the type, and this module resets it."""

    def __init__(self) -> None:
        self.reset()
        _slots.append(self)

    def reset(self) -> None:
        self.local: _SlotValue[T] = _SlotValue()


class _ThreadRegistry:
    """What the threads of this process need to know about each other."""

    def __init__(self) -> None:
        # The threads that may have the tape's mode enabled.
        self.recording_thread_ids: set[int] = set()
        # Callbacks that run in a thread when it joins `recording_thread_ids`.
        self.on_recording_start: list[Callable[[], None]] = []
        # The state of each thread that is inside backward(), keyed by thread id.
        self.backward_callers: dict[int, ThreadDicts] = {}

    def clear(self) -> None:
        self.recording_thread_ids.clear()
        self.backward_callers.clear()


thread = _ThreadState()
threads = _ThreadRegistry()
_slots: list[ThreadSlot[Any]] = []


def get_thread_dicts() -> ThreadDicts:
    return [vars(thread), *[vars(slot.local) for slot in _slots]]


def reset_thread() -> None:
    """Discard the current thread's state, in a forked child and on detach."""
    for attributes in get_thread_dicts():
        attributes.clear()
    thread.timer = PhaseTimer()


def reset_all_threads(is_in_call: bool) -> None:
    """Discard the state of every thread. A threading.local cannot be cleared for other threads, so it is replaced."""
    global thread
    _ThreadState.is_in_call, thread = is_in_call, _ThreadState()
    for slot in _slots:
        slot.reset()
    threads.clear()


def end_attach_wait() -> None:
    """After an attach in the middle of a step, `is_in_call` defaults to true in every thread until this call."""
    _ThreadState.is_in_call = False


def are_tensors_real() -> bool:
    """False under tracers, transforms and graph capture, where the hooks' ops would fail or be captured."""
    is_traced = get_dispatch_mode_count() or is_in_functorch_transform() or is_jit_tracing()
    return not (is_traced or (cuda_state["_initialized"] and cuda_backend.is_capturing()))
