"""Attaches to a job that is already training, and detaches from a job that continues.

Only a thread itself can change its torch function mode stack, so both wait for that thread's next instrumented call.
"""

from __future__ import annotations

import _thread
import threading
import time

import torch

from gpumon_hooks.formats import mmap_log
from gpumon_hooks.process import lifecycle
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import report_notice
from gpumon_hooks.settings import config
from gpumon_hooks.training import instrumentation, progress, thread_state
from gpumon_hooks.training.tape import mode

_DETACH_TIMEOUT_SECONDS, _POLL_SECONDS = 2.0, 0.01


class _DetachState:
    """Outlives an attach, since the next attach may have to complete the previous detach."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_detaching = False
        # Holds a `finalizer` in each recording thread that started before the hooks.
        self.existing_thread = threading.local()


_state = _DetachState()


def begin_attach(mid_step: bool) -> None:
    """If `mid_step` is true, every thread counts as inside a call until one thread has finished an update."""
    deadline = time.monotonic() + _DETACH_TIMEOUT_SECONDS
    while thread_state.threads.recording_thread_ids and mid_step and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _finish_detach(timeout=_DETACH_TIMEOUT_SECONDS)
    mode.disable_mode()
    thread_state.reset_all_threads(is_in_call=mid_step)
    thread_state.threads.on_recording_start[:] = [_add_thread_finalizer]


def count_earlier_steps(optimizer: torch.optim.Optimizer) -> None:
    counts = [state["step"] for state in optimizer.state.values() if "step" in state][:1]
    progress.state.counters[mmap_log.STEP] = int(counts[0]) if counts else 0
    if not counts and (optimizer.state or "betas" not in optimizer.defaults):  # Adam without state has not stepped.
        report_notice(
            f"steps are counted from when gpumon attached, as {type(optimizer).__name__} had no count of its own"
        )


def begin_detach() -> None:
    _state.is_detaching = True
    config.fall_back_to_light()  # Calls in progress must not enable the mode again.
    instrumentation.replace_handlers(_detach_thread)
    if not thread_state.threads.recording_thread_ids or not thread_state.thread.is_in_call:
        _detach_thread()


def _detach_thread(*_args: object) -> None:
    mode.disable_mode()
    thread_state.reset_thread()
    thread_state.threads.recording_thread_ids.discard(_thread.get_ident())
    if not thread_state.threads.recording_thread_ids:
        _finish_detach(timeout=0)


def _finish_detach(timeout: float) -> None:
    """Uninstalls the instrumentation once, and never while the next attach is installing its own."""
    if _state.lock.acquire(timeout=timeout):
        try:
            if _state.is_detaching:
                _state.is_detaching = False
                instrumentation.uninstall()
        finally:
            _state.lock.release()


class _ThreadFinalizer:
    """Removes the torch function mode when the thread exits, while Python code can still run in it."""

    def __init__(self) -> None:
        self._ident, self._name = _thread.get_ident(), lifecycle.get_thread_name()

    def __del__(self) -> None:
        if _thread is not None and _thread.get_ident() == self._ident:
            mode.disable_mode()
            thread_state.threads.recording_thread_ids.discard(self._ident)
            channel.offer("thread_end", thread=self._name, ident=self._ident)


def _add_thread_finalizer() -> None:
    if _thread.get_ident() in lifecycle.state.existing_thread_ids and not hasattr(_state.existing_thread, "finalizer"):
        _state.existing_thread.finalizer = _ThreadFinalizer()
