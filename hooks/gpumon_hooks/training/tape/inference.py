"""Keeps the tape recording during evaluation and generation on CUDA.

On the CPU a failing call raises at once, while its arguments are available, so the recorder can sleep. A device assert
surfaces later and destroys them. Only integer tensors can hold an invalid index, so these segments copy only those.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gpumon_hooks.formats import tape
from gpumon_hooks.settings import config
from gpumon_hooks.training import thread_state
from gpumon_hooks.training.tape import recorder as recorders
from gpumon_hooks.training.tape.recorder import recorder_slot

# Module calls in one segment. It ends at the next batch after the minimum, and before the recorder's idle limit.
_MIN_CALL_COUNT, _MAX_CALL_COUNT = 8, 15


def handle_batch() -> None:
    """Starting a segment here keeps the copy to the device, which links the batch to its samples, on the tape."""
    thread = thread_state.thread
    thread.has_new_batch = True
    if thread.no_grad_call_count >= _MIN_CALL_COUNT:
        _start_segment()


def handle_module_call(args: Sequence[object], kwargs: dict[str, object]) -> None:
    thread = thread_state.thread
    recorder, has_new_batch, thread.has_new_batch = recorder_slot.local.value, thread.has_new_batch, False
    if torch.is_grad_enabled():
        thread.no_grad_call_count = 0
        end_segment()
        return
    is_due = recorder is None or not recorder.is_awake or thread.no_grad_call_count >= _MAX_CALL_COUNT
    if is_due and (has_new_batch or _has_device_indices((args, kwargs))):
        _start_segment()
    thread.no_grad_call_count += 1


def end_segment() -> None:
    """The next call needs real inputs, so it must not use a result that was computed from placeholders."""
    recorder = recorder_slot.local.value
    if recorder is not None and recorder.segment is not None:
        recorder.segment.is_indices_only = False
        if recorder.segment.has_placeholders:
            recorder.segment = None


def _has_device_indices(value: object) -> bool:
    return any(
        tensor.is_cuda and not tensor.is_floating_point() for _, tensor in tape.iterate_leaves(value, torch.Tensor)
    )


def _start_segment() -> None:
    if not config.records_calls or not thread_state.are_tensors_real():
        return
    recorder = recorders.get_recorder()
    # Segments of an unfinished training step must stay in the ring.
    if recorder is not None and not recorder.has_gradient_work:
        thread_state.thread.no_grad_call_count, recorder.segment = 0, None
        recorder.wake()
        if (segment := recorder.get_writable_segment()) is not None:
            segment.is_indices_only = True
