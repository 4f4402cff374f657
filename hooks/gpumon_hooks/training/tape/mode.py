"""The torch function mode that sees the calls between modules, such as the loss code, where most NaNs originate."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any
from weakref import ref

import torch
from torch.overrides import TorchFunctionMode

from gpumon_hooks.formats import tape
from gpumon_hooks.process.guard import strip_hook_frames
from gpumon_hooks.training import thread_state, torch_private
from gpumon_hooks.training.phase_timer import hook_seconds
from gpumon_hooks.training.tape import call_cache, callers, sites, values, weights
from gpumon_hooks.training.tape.recorder import Recorder, recorder_slot
from gpumon_hooks.training.tape.segment import Segment
from gpumon_hooks.training.tape.targets import OpPolicy
from gpumon_hooks.training.torch_private import get_mode_count, pop_mode, push_mode

_LARGE_TABLE_BYTES = 16 << 10
_LOOKUPS = ("__getitem__", "__setitem__", "index_select", "gather", "take")
_HANDLE_TORCH_FUNCTION = torch.overrides.handle_torch_function.__code__
_NO_KEYWORDS: dict[str, object] = {}
_RECORD, _IGNORE, _SELECT = OpPolicy.RECORD, OpPolicy.IGNORE, OpPolicy.SELECT
_Tensor, _getframe = torch.Tensor, sys._getframe


class TapeMode(TorchFunctionMode):
    """The mode is on a thread's stack only while the thread is between modules and the recorder is awake."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        thread = thread_state.thread
        recorder: Any = recorder_slot.local.value
        was_in_call = thread.is_in_call
        cached_call: Any
        try:
            if recorder is None or was_in_call:
                trampoline, cached_call = callers.call_function, None
            else:
                segment = recorder.segment
                if segment is not None and (cached_call := segment.cached_call.successor).try_record(
                    cached_call, segment, func, args, kwargs
                ):
                    trampoline = cached_call.trampoline
                else:
                    trampoline, cached_call = _record_call(recorder, func, args, kwargs)
                    segment = recorder.segment
        except Exception as error:
            trampoline, cached_call = callers.call_function, None
            recorder.abort_recording(error)
        thread.is_in_call = True
        try:
            result = trampoline(func, args, kwargs or _NO_KEYWORDS)
        except BaseException as error:
            if cached_call is not None:
                recorder.record_exception(segment, cached_call.call_index, error)
            strip_hook_frames(error)
            raise
        finally:
            thread.is_in_call = was_in_call
        if cached_call is not None:
            try:
                if type(result) is _Tensor and args and result is not args[0]:
                    segment.references[id(result)] = ref(result), cached_call.output_reference
                else:
                    segment.add_outputs(cached_call.call_index, result, args[0] if args else None)
            except Exception as error:
                recorder.abort_recording(error)
        return result


MODE = TapeMode()


def enable_mode() -> None:
    """Inserts the mode below the job's own modes, since those exit by popping the top of the stack.

    A default device's mode must stay at the bottom.
    """
    if not get_mode_count():
        push_mode(MODE)
        return
    stack = _pop_job_modes()
    stack.insert(bool(stack) and stack[0] is torch_private.get_default_device_mode(), MODE)
    for mode in stack:
        push_mode(mode)


def disable_mode() -> None:
    if (count := get_mode_count()) <= 1:
        if count and (top_mode := pop_mode()) is not MODE:
            push_mode(top_mode)
        return
    for mode in _pop_job_modes():
        push_mode(mode)


def _pop_job_modes() -> list[TorchFunctionMode]:
    """Empty the thread's mode stack, and return the job's own modes, bottom first."""
    stack = []
    for _ in range(get_mode_count()):
        if (mode := pop_mode()) is not MODE:
            stack.append(mode)
    return stack[::-1]


def _record_call(
    recorder: Recorder, function: Callable[..., object], args: Any, kwargs: dict[str, object] | None
) -> tuple[Callable[..., object], call_cache.CachedCall | None]:
    """Returns the trampoline for calling `function`, and the cached call if the call was recorded."""
    frame: Any = _getframe(depth := 2)
    if frame.f_code is _HANDLE_TORCH_FUNCTION and frame.f_back.f_back:
        frame = _getframe(depth := 4)
    caller = callers.get_caller(function, frame)
    if (policy := caller.policy) is _IGNORE:
        return caller.trampoline, None
    start, cached_call = perf_counter(), None
    if (policy is _RECORD or _should_record(recorder, policy, args)) and (segment := recorder.get_writable_segment()):
        guard_builder = None
        if segment.is_caching and policy is not OpPolicy.REPLACE and (marks := sites.get_frame_marks(_getframe(1))):
            marks = list(dict.fromkeys([(depth - 1, frame.f_code, frame.f_lasti), *marks]))
            guard_builder = call_cache.GuardBuilder(
                segment.call_count, segment.input_count, function, marks, caller.trampoline
            )
            if policy is _SELECT and args and type(args[0]) is _Tensor:
                guard_builder.require(_should_record_table)
        cached_call = segment.add_call(
            caller.resolver.fixed_site or caller.resolver.resolve(depth + 1), function, args, kwargs, guard_builder
        )
    elif policy is _SELECT and _is_device_lookup(function, args) and (segment := recorder.get_writable_segment()):
        # This is enough for replay to check the indices. No cached call is returned, so the result is copied at its
        # next use.
        table = values.marshal_value(values.make_placeholder(args[0], torch.bool))
        operands = (args[1], False) if function.__name__ == "__setitem__" else args[1:]
        segment.add_call(
            caller.resolver.fixed_site or caller.resolver.resolve(depth + 1), function, (table, *operands), kwargs, None
        )
    hook_seconds[0] += perf_counter() - start
    return caller.trampoline, cached_call


def _should_record_table(segment: Segment | None, args: Sequence[object]) -> bool:
    """Whether to record a call that selects part of its first argument.

    Otherwise only its result is copied, when used.
    """
    table = args[0] if args else None
    if type(table) is not _Tensor or (segment and segment.get_reference(table)) or not thread_state.are_tensors_real():
        return True
    if table.requires_grad or table.layout is not torch.strided or table.nbytes <= _LARGE_TABLE_BYTES:
        return True
    # A rollout buffer that takes values with gradients is part of the graph.
    return type(args[-1]) is _Tensor and args[-1].requires_grad


def _is_device_lookup(function: Callable[..., object], args: Any) -> bool:
    """Whether a tensor indexes a table on the device, where a bad index raises only later."""
    if function.__name__ not in _LOOKUPS or not args[0].is_cuda:
        return False
    indices = args[1] if function.__name__ == "__setitem__" else args[1:]
    return any(index.dtype in (torch.int64, torch.int32) for _, index in tape.iterate_leaves(indices, _Tensor))


def _should_record(recorder: Recorder, policy: OpPolicy, args: Sequence[object]) -> bool:
    segment = recorder.segment
    if policy is _SELECT:
        return _should_record_table(segment, args)
    if policy is OpPolicy.REPLACE:
        weights.invalidate_layouts()
        return True
    if policy is OpPolicy.CONVERT:
        return bool(args) and isinstance(args[-1], _Tensor)
    if segment is not None:
        segment.has_unrecorded_call = True
        if policy is OpPolicy.FORGET:
            for _, tensor in tape.iterate_leaves(args, _Tensor):
                segment.forget_tensor(tensor)
    return False
