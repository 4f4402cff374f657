"""Preserves the evidence of a failure, which the process would overwrite if it continued.

A failure context names the tape that holds the failing step, for the monitor, and what replay must look for in it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from gpumon_hooks.formats import mmap_log
from gpumon_hooks.process import exceptions, guard
from gpumon_hooks.process.guard import guarded, list_traceback_entries
from gpumon_hooks.training import numerics, progress, thread_state, torch_private
from gpumon_hooks.training.cuda import cuda_backend, forks, memory
from gpumon_hooks.training.finite_check import nonfinite_scan
from gpumon_hooks.training.metrics.step_report import send_torch_state
from gpumon_hooks.training.tape import recorder as recorders
from gpumon_hooks.training.tape.recorder import recorder_slot
from gpumon_hooks.training.tape.segment import Segment

_MAX_SUSPECTS = 16
_SCANNED_FRAME_COUNT = 10


class TapeMark(NamedTuple):
    """Identifies one step's segment on a tape."""

    step: int
    recorder: recorders.Recorder | None
    serial: int | None


def get_tape_mark() -> TapeMark:
    recorder = recorder_slot.local.value
    return TapeMark(
        progress.state.counters[mmap_log.STEP],
        recorder,
        recorder.segment.serial if recorder and recorder.segment else None,
    )


def snapshot_weights(urgent: bool) -> None:
    if (recorder := recorder_slot.local.value) is not None:
        recorder.take_snapshot(urgent)


def capture_update_context(tape_mark: TapeMark, seal: bool) -> dict[str, object]:
    context: dict[str, object] = {"step": tape_mark.step, "trained": True}
    if seal:
        send_torch_state()
        context["data"] = guarded(nonfinite_scan.find_nonfinite_data)(exceptions.get_running_frames())
        if tape_mark.recorder is not None:
            failed_segments = [segment for segment in tape_mark.recorder.recent if segment.serial == tape_mark.serial]
            context["outdated"] = guarded(failed_segments[0].list_outdated_objects)() if failed_segments else None
            context |= {"tape": tape_mark.recorder.seal(), "serial": tape_mark.serial}
        recorders.stop_recording()  # Every later step would fail too, and add no evidence.
    return context


def is_step_error(error: BaseException) -> bool:
    recorder = recorder_slot.local.value
    raised = recorder.raised if recorder is not None and thread_state.thread.has_trained else None
    return guard.is_device_error(error) or (
        raised is not None and raised.matches_any(exceptions.get_exception_chain(error))
    )


def capture_exception_context(error: BaseException, flush_checks: Callable[[], None]) -> dict[str, object]:
    thread, recorder = thread_state.thread, recorder_slot.local.value
    with torch_private.no_torch_functions():
        device_status = cuda_backend.wait_for_devices()
        flush_checks()  # The cause may be an update whose check is still pending.
        send_torch_state()
        sample = progress.state.counters[mmap_log.SAMPLE]
        context: dict[str, object] = {
            "step": None if isinstance(progress.state.counters, list) else progress.state.counters[mmap_log.STEP],
            "trained": thread.has_trained,
            "sample": None if sample == mmap_log.NO_SAMPLE else sample,
            "device_lost": device_status == cuda_backend.LOST,
            "cuda_fork": forks.state.inherited,
            "memory_snapshot": guarded(memory.save_snapshot)() if memory.is_out_of_memory(error) else None,
        }
        if recorder is None or recorder is not recorder_slot.local.value or not recorder.recent:
            return context
        segment = recorder.recent[-1]
        chain = exceptions.get_exception_chain(error)
        raised = recorder.raised if recorder.raised and recorder.raised.matches_any(chain) else None
        context["outdated"] = guarded(segment.list_outdated_objects)() if raised else None
        if device_status == cuda_backend.LOST:
            context["step"] = segment.step  # The host may have run ahead.
        elif device_status == cuda_backend.READY:
            context["suspects"] = guarded(_find_nonfinite_locals)(error, segment)
            guarded(recorder.take_snapshot)(urgent=True)
        serial, call_index = (raised.serial, raised.call_index) if raised else (segment.serial, None)
        return context | {"tape": recorder.seal(), "serial": serial, "call": call_index}


def _find_nonfinite_locals(error: BaseException, segment: Segment) -> list[tuple[object, ...]]:
    """Returns references to this step's results that hold NaN.

    A job that tests its loss and raises has no failing torch call.
    """
    frames = [
        entry.tb_frame for entry in list_traceback_entries(error.__traceback__)
    ] or exceptions.get_running_frames()
    suspects = []
    for frame in frames[-_SCANNED_FRAME_COUNT:]:
        for value in list(frame.f_locals.values()):
            if (
                type(value) is torch.Tensor
                and value.grad_fn is not None
                and (reference := segment.get_absolute_reference(value))
            ):
                nonfinite_kind = numerics.find_nonfinite(value)
                if nonfinite_kind == "NaN" or (nonfinite_kind and value.numel() == 1):
                    suspects.append(reference)
    return suspects[:_MAX_SUSPECTS]
