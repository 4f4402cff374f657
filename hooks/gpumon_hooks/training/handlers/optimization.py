"""Handlers for backward passes, optimizer steps and GradScaler. They run the finite check and end each step."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch

from gpumon_hooks.formats import mmap_log, tape
from gpumon_hooks.process.guard import guarded, strip_hook_frames
from gpumon_hooks.settings import config
from gpumon_hooks.training import progress, thread_state, torch_private
from gpumon_hooks.training.cuda import memory
from gpumon_hooks.training.finite_check import update_check
from gpumon_hooks.training.handlers import distributions, late_attach, manual_update
from gpumon_hooks.training.handlers.calls import RecordedCall, UnrecordedCall, enter_opaque_call, exit_opaque_call
from gpumon_hooks.training.instrumentation import CALLER_DEPTH, CallContext, has_active_call, instrument
from gpumon_hooks.training.metrics import layer_sampling
from gpumon_hooks.training.tape import inference, sites
from gpumon_hooks.training.tape import recorder as recorders
from gpumon_hooks.training.tape.recorder import recorder_slot

# Both backward functions start with the roots, their gradients, retain_graph and create_graph.
_POSITIONAL_COUNT = 4
# The attributes that GradScaler sets on a fused optimizer, which then unscales and skips by itself.
_SCALER_ATTRIBUTES = ("found_inf", "grad_scale")
_exit_closure = guarded(enter_opaque_call)


class _ScalerState:
    """Carries one step's loss from GradScaler.scale to the backward pass."""

    def __init__(self) -> None:
        # The latest result of GradScaler.scale, and the unscaled loss behind it.
        self.scaled_loss: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None


_scaler_state = _ScalerState()


class _BackwardCall(RecordedCall):
    is_training = False

    def finish(self, result: object, error: BaseException | None) -> None:
        if self.is_training:
            thread_state.threads.backward_callers.pop(get_ident(), None)
        super().finish(result, error)
        if self.is_training and error is None:
            manual_update.start_update()


def instrument_backward(function: Callable[..., None]) -> None:
    """Takes the keywords from the signature, so that those of a later torch reach the tape too."""
    parameters = list(inspect.signature(function).parameters.values())
    keywords = parameters[_POSITIONAL_COUNT:]

    def handle_backward(*values: object) -> CallContext:
        pairs = zip(keywords, values[_POSITIONAL_COUNT:], strict=True)
        changed = {keyword.name: value for keyword, value in pairs if value is not keyword.default}
        return _start_backward(values[:_POSITIONAL_COUNT], changed)

    instrument(function, handle_backward, [parameter.name for parameter in parameters])


def _start_backward(args: tuple[object, ...], kwargs: dict[str, object]) -> CallContext:
    roots, gradients = args[:2]
    call = _BackwardCall(mmap_log.BACKWARD)
    thread = thread_state.thread
    if not thread_state.are_tensors_real() or torch_private.get_backward_task_id() != -1:
        if thread.capture is not None and gradients is None:
            thread.capture.losses += _get_losses(roots)
        return call
    thread.has_trained = call.is_training = True
    if torch_private.cuda_state["_initialized"]:
        thread_state.threads.backward_callers[get_ident()] = thread_state.get_thread_dicts()
        inference.end_segment()
    if gradients is None:
        _add_losses(roots)
    if (recorder := recorders.get_recorder()) is not None and config.records_calls:
        recorder.wake()
        call.record(tape.BACKWARD, args, kwargs, depth=2)
        recorder.mark_gradient_work()
    return call


@guarded
def _add_losses(roots: object) -> None:
    for loss in _get_losses(roots):
        update_check.get_current_check().add_loss(loss)


def _get_losses(roots: object) -> Iterator[torch.Tensor]:
    for root in roots if isinstance(roots, (list, tuple)) else (roots,):
        if type(root) is torch.Tensor and root.numel() == 1 and root.is_floating_point() and not root.is_meta:
            scaled = _scaler_state.scaled_loss
            loss = scaled[1] if scaled and scaled[0]() is root else root.detach()
            yield loss.reshape(()) if loss.dim() else loss


class _StepCall(RecordedCall):
    update: update_check.Update | None = None

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # If the hooks were attached during this step, or an interrupted handler left `is_in_call` set, tracking
        # restarts with the next step.
        thread = thread_state.thread
        self._ends_attach_wait = thread.is_in_call and not has_active_call()
        RecordedCall.__init__(self, mmap_log.UPDATE)
        self._optimizer: torch.optim.Optimizer = args[0]
        if config.is_late_install and not progress.state.counters[mmap_log.STEP]:
            guarded(late_attach.count_earlier_steps)(self._optimizer)
        thread.is_stepping = thread.has_trained = True
        manual_update.register_optimizer()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure) or self._was_in_call:
            self._check_before_update()
        elif len(args) > 1:
            self.arguments = (args[0], self._wrap_closure(closure), *args[2:]), kwargs
        else:
            self.arguments = args, {**kwargs, "closure": self._wrap_closure(closure)}

    def _wrap_closure(self, closure: Callable[..., object]) -> Callable[..., object]:
        """Runs the finite check after `closure`, in which Lightning and L-BFGS run the forward and backward passes."""

        def checked_closure(*args: object, **kwargs: object) -> object:
            self._enter_closure()
            try:
                loss = closure(*args, **kwargs)
            except BaseException as error:
                strip_hook_frames(error)
                raise
            finally:
                _exit_closure()
            scope = torch_private.no_torch_functions()
            try:  # Not `with`, for the reason given in instrumentation._on_start.
                scope.__enter__()
                self._check_before_update(after_closure=True)
            finally:
                scope.__exit__(None, None, None)
            return loss

        return checked_closure

    @guarded
    def _enter_closure(self) -> None:
        if self.segment is not None and self.recorder is not None:
            self.recorder.end_step()  # The optimizer has updated the weights, and evaluates the closure again.
        self.segment = None
        exit_opaque_call()

    @guarded
    def _check_before_update(self, after_closure: bool = False) -> None:
        if after_closure:
            thread_state.thread.timer.enter(mmap_log.UPDATE)
        position = None
        if not self._was_in_call and config.records_calls and (recorder := recorders.get_recorder()) is not None:
            position = recorder.segment.get_position() if recorder.segment else None
            self._record_step(recorder)
        site = self.cached_call.site if self.segment else sites.find_site(tape.STEP, CALLER_DEPTH + 2)
        self.update = update_check.get_current_check().before_update(self._optimizer, site, position)

    def _record_step(self, recorder: recorders.Recorder) -> None:
        optimizer = self._optimizer
        recorder.wake()
        try:
            if (segment := recorder.get_writable_segment()) is None:
                return
            state = segment.add_optimizer_state(optimizer)
        except Exception as error:
            recorder.abort_recording(error)
            return
        scaling = {name: vars(optimizer)[name] for name in _SCALER_ATTRIBUTES if name in vars(optimizer)}
        self.record(tape.STEP, (optimizer, *state), scaling)

    def finish(self, result: object, error: BaseException | None) -> None:
        thread_state.thread.is_stepping = False
        if self._ends_attach_wait:
            thread_state.end_attach_wait()
            self._was_in_call = False
            if config.records_calls:
                recorders.get_recorder()
        self.arguments = None  # The wrapped closure refers back to this object.
        if error is not None:
            super().finish(None, error)
            return
        try:
            if self.update is not None:
                update_check.get_current_check().after_update(self.update, self._optimizer)
            layer_sampling.after_update()
            distributions.flush()
            memory.sample_allocation()
        finally:
            progress.count_step()
            _end_step()


class _StepInBackwardCall(_StepCall):
    """On CUDA, a gradient hook steps the optimizer on an autograd thread, which borrows the waiting caller's state."""

    def __init__(
        self, args: tuple[object, ...], kwargs: dict[str, object], caller_dicts: thread_state.ThreadDicts
    ) -> None:
        thread_dicts = thread_state.get_thread_dicts()
        self._saved_dicts, self._caller_dicts = [attributes.copy() for attributes in thread_dicts], caller_dicts
        for attributes, caller_attributes in zip(thread_dicts, caller_dicts, strict=True):
            attributes.update(caller_attributes)
        super().__init__(args, kwargs)
        self._ends_attach_wait = False

    def on_exit(self, result: object, error: BaseException | None) -> None:
        try:
            super().on_exit(result, error)
        finally:
            thread_dicts = thread_state.get_thread_dicts()
            for attributes, caller_attributes, saved in zip(
                thread_dicts, self._caller_dicts, self._saved_dicts, strict=True
            ):
                caller_attributes.update(attributes)
                attributes.clear()
                attributes.update(saved)


def handle_optimizer_step(args: tuple[Any, ...], kwargs: dict[str, object]) -> CallContext | None:
    # An optimizer may call its base class's step, or that of an optimizer it wraps.
    if thread_state.thread.is_stepping and has_active_call():
        return None
    if not thread_state.are_tensors_real():
        if thread_state.thread.capture is not None:
            thread_state.thread.capture.optimizers.append(weakref.ref(args[0]))
        return UnrecordedCall()
    callers = thread_state.threads.backward_callers
    if len(callers) == 1 and get_ident() not in callers and torch_private.get_backward_task_id() != -1:
        return _StepInBackwardCall(args, kwargs, *callers.values())
    return _StepCall(args, kwargs)


def _end_step() -> None:
    if recorder_slot.local.value is not None:
        recorder_slot.local.value.end_step()


class _ScaleCall(CallContext):
    def __init__(self, loss: torch.Tensor) -> None:
        self._loss = loss

    def on_exit(self, result: object, error: BaseException | None) -> None:
        if type(result) is torch.Tensor:
            _scaler_state.scaled_loss = weakref.ref(result), self._loss.detach()


def handle_scaler_scale(_scaler: object, outputs: object) -> CallContext | None:
    """Keeps the loss before scaling, which is the value to report."""
    return _ScaleCall(outputs) if type(outputs) is torch.Tensor and outputs.numel() == 1 else None


def handle_scaler_unscale(optimizer: torch.optim.Optimizer, inverse_scale: object) -> CallContext:
    # accelerate hands GradScaler its own wrapper around the optimizer.
    call = RecordedCall()
    return call.record(tape.UNSCALE, (_unwrap_optimizer(optimizer), inverse_scale)) if config.records_calls else call


class _ScalerStepCall(CallContext):
    def __init__(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        self._scaler, self._optimizer, self._step = scaler, optimizer, progress.state.counters[mmap_log.STEP]

    def on_exit(self, result: object, error: BaseException | None) -> None:
        if error is None:
            is_skipped = progress.state.counters[mmap_log.STEP] == self._step
            update_check.get_current_check().check_scaler_step(
                self._scaler, _unwrap_optimizer(self._optimizer), is_skipped
            )


def handle_maybe_opt_step(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> CallContext | None:
    return _ScalerStepCall(scaler, optimizer) if thread_state.are_tensors_real() else None


def handle_scaler_step(scaler: torch.amp.GradScaler) -> None:
    if scaler.is_enabled() and scaler._scale is not None and thread_state.are_tensors_real():
        update_check.get_current_check().set_loss_scale(scaler._scale)


class _ScalerUpdateCall(UnrecordedCall):
    def finish(self, result: object, error: BaseException | None) -> None:
        recorder = recorder_slot.local.value
        # A skipped step has not ended yet, and may never.
        if recorder is not None and recorder.has_gradient_work:
            _end_step()


def handle_scaler_update(scaler: torch.amp.GradScaler) -> CallContext | None:
    return _ScalerUpdateCall() if scaler.is_enabled() else None


def _unwrap_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return _unwrap_optimizer(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer
