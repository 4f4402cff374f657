"""Handlers for calls that the tape records as one entry, or not at all. The tape's mode is disabled inside them."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from gpumon_hooks.formats import mmap_log, tape
from gpumon_hooks.process.guard import guarded
from gpumon_hooks.settings import config
from gpumon_hooks.training import thread_state, torch_private
from gpumon_hooks.training.cuda import cuda_backend
from gpumon_hooks.training.finite_check import update_check
from gpumon_hooks.training.handlers import manual_update
from gpumon_hooks.training.handlers.manual_update import pending_update_slot
from gpumon_hooks.training.instrumentation import CALLER_DEPTH, CallContext
from gpumon_hooks.training.metrics import layer_sampling, model_names
from gpumon_hooks.training.tape import batches, call_cache, disk_space, inference, mode, object_cache, sites, weights
from gpumon_hooks.training.tape import recorder as recorders
from gpumon_hooks.training.tape.recorder import recorder_slot
from gpumon_hooks.training.tape.segment import Position, Segment

_OPAQUE_TARGETS = (tape.CALL, "method:apply", "method:forward")


def enter_opaque_call() -> None:
    thread_state.thread.is_in_call = True
    mode.disable_mode()


def exit_opaque_call() -> None:
    thread = thread_state.thread
    thread.is_in_call, recorder = False, recorder_slot.local.value
    if recorder is not None and recorder.is_awake and config.records_calls:
        mode.enable_mode()


class UnrecordedCall(CallContext):
    """A call that the tape does not record."""

    def __init__(self, phase: int | None = None) -> None:
        thread = thread_state.thread
        self._was_in_call, thread.is_in_call = thread.is_in_call, True
        self._previous_phase = None if phase is None else thread.timer.enter(phase)
        mode.disable_mode()

    def on_exit(self, result: object, error: BaseException | None) -> None:
        try:
            self.finish(result, error)
        finally:
            if self._previous_phase is not None:
                thread_state.thread.timer.enter(self._previous_phase)
            if not self._was_in_call:
                exit_opaque_call()

    def finish(self, result: object, error: BaseException | None) -> None:
        recorder = recorder_slot.local.value
        if recorder is not None and recorder.segment is not None:
            recorder.segment.has_unrecorded_call = True


class RecordedCall(UnrecordedCall):
    """A call that the tape records as one entry, if the recorder is awake."""

    recorder: recorders.Recorder | None = None
    segment: Segment | None = None

    def record(
        self, target: str, args: Sequence[object], kwargs: dict[str, object] | None = None, depth: int = 1
    ) -> RecordedCall:
        """`depth` is the minimum number of frames between this method and the handler."""
        recorder = recorder_slot.local.value
        if recorder is not None:
            try:
                if (segment := recorder.get_writable_segment()) is not None:
                    if target in _OPAQUE_TARGETS and config.records_calls:
                        segment.prepare_opaque_call()
                    if not (cached_call := segment.cached_call.successor).try_record(
                        cached_call, segment, target, args, kwargs
                    ):
                        marks = sites.get_frame_marks(sys._getframe()) if segment.is_caching else None
                        guard_builder = (
                            call_cache.GuardBuilder(segment.call_count, segment.input_count, target, marks)
                            if marks
                            else None
                        )
                        segment.add_call(
                            sites.find_site(target, CALLER_DEPTH + depth), target, args, kwargs, guard_builder
                        )
                    self.recorder, self.segment, self.cached_call = recorder, segment, segment.cached_call
            except Exception as error:
                recorder.abort_recording(error)
        return self

    def finish(self, result: object, error: BaseException | None) -> None:
        if self.segment is None or self.recorder is None:
            return
        if error is not None:
            self.recorder.record_exception(self.segment, self.cached_call.call_index, error)
        elif result is not None and config.records_calls:
            self.segment.add_outputs(self.cached_call.call_index, result)


class _ForwardCall(RecordedCall):
    def __init__(
        self,
        target: str,
        args: Sequence[object],
        kwargs: dict[str, object] | None,
        layer_context: CallContext | None = None,
    ) -> None:
        """`layer_context` samples the outputs of this call's layers."""
        super().__init__(mmap_log.FORWARD)
        self._call, self._layer_context = (target, args, kwargs), layer_context
        recorder, with_gradients = recorder_slot.local.value, torch.is_grad_enabled()
        if recorder is None and with_gradients and thread_state.are_tensors_real():
            recorder = recorders.get_recorder()
        if recorder is not None:
            recorder.handle_module_call(with_gradients)
            if recorder.is_awake:
                self.record(target, args, kwargs, depth=2)
                if with_gradients:
                    recorder.mark_gradient_work()

    def finish(self, result: object, error: BaseException | None) -> None:
        try:
            # Rollouts and evaluation are not recorded, but the arguments of a failed call are still available.
            is_unrecorded = isinstance(error, Exception) and (self.segment is None or self.segment.has_placeholders)
            if (
                is_unrecorded
                and cuda_backend.wait_for_devices() != cuda_backend.LOST
                and (recorder := recorders.get_recorder())
            ):
                inference.end_segment()
                recorder.wake()
                self.record(*self._call)
            RecordedCall.finish(self, result, error)
        finally:
            if self._layer_context is not None:
                self._layer_context.on_exit(result, error)


class _InferenceCall(CallContext):
    """A module call without gradients while the recorder sleeps.

    Rollouts make many of these, so it does minimal work.
    """

    def __init__(self, module: torch.nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        thread = thread_state.thread
        thread.is_in_call = True
        self._call = module, args, kwargs, thread.timer.enter(mmap_log.FORWARD)

    def on_exit(self, result: object, error: BaseException | None) -> None:
        module, args, kwargs, previous_phase = self._call
        thread = thread_state.thread
        thread.is_in_call = False
        thread.timer.enter(previous_phase)
        if error is not None and not _is_recomputation(module):
            _ForwardCall(tape.CALL, (module, *args), kwargs).on_exit(result, error)


def handle_module_call(
    module: torch.nn.Module, args: Sequence[object], kwargs: dict[str, object]
) -> CallContext | None:
    thread = thread_state.thread
    if thread.is_in_call:  # Nested calls reach this handler only while some thread samples its layers.
        return layer_sampling.handle_nested_call(module)
    if (
        pending_update_slot.local.value is not None
        and not _is_recomputation(module)
        and thread_state.are_tensors_real()
    ):
        guarded(manual_update.end_step)()
    if torch_private.cuda_state["_initialized"] and not _is_recomputation(module):
        inference.handle_module_call(args, kwargs)
    if not torch.is_grad_enabled() and _is_tape_asleep():
        return _InferenceCall(module, args, kwargs)
    if _is_recomputation(module):
        return UnrecordedCall()
    return _ForwardCall(tape.CALL, (module, *args), kwargs, layer_sampling.handle_outermost_call(module))


def _is_recomputation(module: torch.nn.Module) -> bool:
    """DataParallel's replicas and the autograd engine's recomputation run in threads of their own."""
    return "_is_replica" in vars(module) or torch_private.get_backward_task_id() != -1


def _is_tape_asleep() -> bool:
    recorder = recorder_slot.local.value
    return (recorder is None or not recorder.is_awake) and not torch_private.get_mode_count()


def handle_compiled_call(function: object, args: Sequence[object], kwargs: dict[str, object]) -> CallContext:
    if torch_private.cuda_state["_initialized"]:
        inference.handle_module_call(args, kwargs)
    return _ForwardCall(tape.CALL, (function, *args), kwargs)


def handle_attention_forward(*args: object) -> CallContext:
    """Attention layers leave their fast path, and change their output, if they see any mode."""
    return _ForwardCall("method:forward", args, None)


def handle_custom_function(function: type, args: Sequence[object], kwargs: dict[str, object]) -> CallContext:
    return RecordedCall().record("method:apply", (function, *args), kwargs)


def handle_zero_grad(owner: object, set_to_none: bool) -> CallContext | None:
    if (check := update_check.check_slot.local.value) is not None:
        check.handle_zero_grad()
    return RecordedCall().record("method:zero_grad", (owner, set_to_none)) if config.records_calls else None


class _ClipNormCall(RecordedCall):
    # The parameters whose clipped gradients are finite if the returned norm is finite.
    covered_parameters: Sequence[object] = ()

    def finish(self, result: object, error: BaseException | None) -> None:
        RecordedCall.finish(self, result, error)
        _add_clipped_norm(result, self.covered_parameters, self.segment.get_position() if self.segment else None)


class GradientUtilityHandler:
    """The handler of a function in torch.nn.utils that takes parameters or their gradients."""

    # The `norm_type` of the last call of get_total_norm.
    _norm_type = None

    def __init__(self, name: str) -> None:
        self._name, self._target = name, f"torch.nn.utils:{name}"

    def __call__(self, tensors: object, *rest: Any) -> CallContext | None:
        call = _ClipNormCall() if self._name == "clip_grad_norm_" and rest[1] == 2 else RecordedCall()
        if self._name == "get_total_norm":
            GradientUtilityHandler._norm_type = rest[0]
        elif self._name == "clip_grads_with_norm_" and self._norm_type == 2:
            GradientUtilityHandler._norm_type = None
            guarded(_add_clipped_norm)(rest[1], (), None)
        if recorder_slot.local.value is None or not config.records_calls:
            return call
        if isinstance(tensors, types.GeneratorType):
            tensors = list(tensors)
            # Still a generator: torch warns about an empty one, but not about an empty list.
            call.arguments = (item for item in tensors), *rest
        if type(call) is _ClipNormCall and type(tensors) is list and type(rest[0]) in (int, float) and rest[0] >= 0:
            call.covered_parameters = tensors
        return call.record(self._target, (tensors, *rest))


def _add_clipped_norm(norm: object, covered_parameters: Sequence[object], position: Position | None) -> None:
    if type(norm) is torch.Tensor and not norm.dim() and thread_state.are_tensors_real():
        update_check.get_current_check().add_clipped_norm(
            norm.detach() if norm.requires_grad else norm, covered_parameters, position
        )


class _WeightRewriteCall(UnrecordedCall):
    def finish(self, result: object, error: BaseException | None) -> None:
        super().finish(result, error)
        recorder = recorder_slot.local.value
        if recorder is not None and recorder.segment is not None:
            recorder.segment.forget_objects()


def handle_weight_rewrite(module: torch.nn.Module) -> CallContext:
    model_names.register_root(module)
    weights.invalidate_layouts()
    return _WeightRewriteCall()


def handle_unrecorded_call() -> CallContext:
    return UnrecordedCall()


def handle_save() -> CallContext:
    disk_space.make_room_for_checkpoint()
    return UnrecordedCall()


class _WakingCall(UnrecordedCall):
    def __init__(self) -> None:
        super().__init__()
        if (recorder := recorders.get_recorder()) is not None:
            recorder.wake()


def handle_optimizer_init() -> CallContext:
    """Wakes the recorder, so that the first step's ops before its first module call are recorded."""
    manual_update.register_optimizer()
    return _WakingCall()


class _OpaqueCall(CallContext):
    """Only prevents the nested calls from being handled individually."""

    def __init__(self) -> None:
        thread_state.thread.is_in_call = True

    def on_exit(self, result: object, error: BaseException | None) -> None:
        thread_state.thread.is_in_call = False


def handle_train(module: torch.nn.Module, training: bool) -> CallContext | None:
    """`train()` ends a rollout or an evaluation, before the ops that prepare the next batch."""
    model_names.register_root(module)
    recorder = recorder_slot.local.value
    if training is True and recorder is not None and not recorder.is_awake and config.records_calls:
        return _WakingCall()
    if not training and recorder is not None and _is_tape_asleep():
        return _OpaqueCall()
    return _WeightRewriteCall()  # Adapters merge and unmerge their weights here.


def handle_swap_tensors() -> CallContext:
    """Drops the tape's weak references, since torch refuses to swap a tensor that has any."""
    call = UnrecordedCall()
    batches.clear_origins()
    object_cache.clear_cache()
    weights.clear_registry()
    if (recorder := recorder_slot.local.value) is not None:
        recorder.drop_references()
    return call
