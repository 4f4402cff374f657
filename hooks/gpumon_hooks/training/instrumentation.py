"""Calls a handler at the start and end of a torch function, through `sys.monitoring`.

A wrapper would add a frame, which shows in tracebacks, moves warnings to the wrong line and changes what Dynamo
compiles. Monitoring events leave the function's code, identity and frames unchanged. The interpreter sends no events,
to any tool, while a handler runs.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from sys import monitoring
from time import perf_counter
from types import CodeType, FrameType

from gpumon_hooks.formats import events
from gpumon_hooks.process import patches
from gpumon_hooks.process.guard import BuiltinWrapper, guarded, report_internal_error, report_unchecked
from gpumon_hooks.training import thread_state, torch_private
from gpumon_hooks.training.phase_timer import hook_seconds
from gpumon_hooks.training.torch_private import no_torch_functions

# The number of frames from a handler, past the event callback and the instrumented function, to its caller.
CALLER_DEPTH = 3

_TOOL_NAME = "gpumon"
# 0, 1, 2 and 5 are reserved for debuggers, coverage, profilers and optimizers.
_TOOL_IDS = (4, 3)
# PY_UNWIND can be enabled for a single code object only from Python 3.15.
_GLOBAL_EVENTS = monitoring.events.NO_EVENTS if sys.version_info >= (3, 15) else monitoring.events.PY_UNWIND
_LOCAL_EVENTS = monitoring.events.PY_START | monitoring.events.PY_RETURN | monitoring.events.PY_UNWIND & ~_GLOBAL_EVENTS


class CallContext:
    """One call of an instrumented function. A handler returns one to be notified when the call ends."""

    # If set, these replace the arguments of the instrumented call.
    arguments: tuple[object, ...] | None = None

    def on_exit(self, result: object, error: BaseException | None) -> None:
        raise NotImplementedError


type Handler = Callable[..., CallContext | None]


class Hook:
    """The handler of one code object, and the names of the local variables that it receives."""

    __slots__ = ("code", "handler", "names", "nested_calls")

    def __init__(self, code: CodeType, handler: Handler, names: Sequence[str], nested_calls: bool) -> None:
        self.code, self.handler, self.names, self.nested_calls = code, handler, names, nested_calls


# Keyed by the id of the code object, whose hash is recomputed from its bytecode on every lookup.
_hooks: dict[int, Hook] = {}
_active_calls: dict[FrameType, CallContext] = {}


class _Tool:
    """The sys.monitoring tool id, which is held from `install` to `uninstall`."""

    id: int | None = None


_tool = _Tool()
_getframe = sys._getframe


def install() -> None:
    """Raises RuntimeError if other tools hold every id in `_TOOL_IDS`."""
    for callback in _CALLBACKS.values():
        torch_private.exclude_from_dynamo(callback.__code__, recursive=True)
    _acquire_tool_id(_TOOL_IDS)
    original = monitoring.use_tool_id

    def use_tool_id(tool_id: int, name: str, /) -> None:
        if tool_id == _tool.id:
            guarded(_hand_over_tool_id)()
        original(tool_id, name)

    patches.replace_attribute(monitoring, "use_tool_id", BuiltinWrapper(use_tool_id, original, "sys"))


def uninstall() -> None:
    """Calls in progress get no `on_exit`."""
    _release_tool_id()
    _hooks.clear()
    _active_calls.clear()


def instrument(
    function: Callable[..., object],
    handler: Handler,
    names: Sequence[str] | None = None,
    *,
    inner: str | None = None,
    nested_calls: bool = False,
) -> Hook:
    """Call `handler` with the variables in `names` (by default the parameters) whenever `function` starts.

    `inner` names a function defined inside `function`, to instrument instead. Calls made while the thread is inside
    another instrumented call are skipped, unless `nested_calls` is true.
    """
    code: CodeType = inspect.unwrap(getattr(function, "__func__", function)).__code__
    if inner is not None:
        code = {item.co_name: item for item in code.co_consts if isinstance(item, CodeType)}[inner]
    parameters = _get_parameter_names(code)
    if unknown := set(names or ()) - {*parameters, *code.co_freevars}:
        raise TypeError(f"{code.co_qualname} has no parameter {min(unknown)}")
    hook = _hooks[id(code)] = Hook(code, handler, parameters if names is None else names, nested_calls)
    if _tool.id is not None:
        monitoring.set_local_events(_tool.id, code, _LOCAL_EVENTS)
    return hook


def replace_handlers(handler: Handler) -> None:
    for hook in _hooks.values():
        hook.handler = handler


def has_active_call() -> bool:
    """Walks this thread's stack. Slow, but correct even if a signal handler's exception has interrupted a handler."""
    return any(frame in _active_calls for frame, _ in traceback.walk_stack(_getframe()))


def _on_start(code: CodeType, _offset: int) -> None:
    hook = _hooks.get(id(code))
    if hook is None or (thread_state.thread.is_in_call and not hook.nested_calls):
        return
    start, scope = perf_counter(), no_torch_functions()
    try:
        # Not `with`: on Python 3.14, a signal handler that raises just after __enter__ skips __exit__.
        scope.__enter__()
        frame = _getframe(1)
        call = hook.handler(*map(frame.f_locals.__getitem__, hook.names))
        if call is not None and _hooks:  # The handler may have detached.
            _active_calls[frame] = call
            if call.arguments is not None:
                _replace_arguments(frame, hook.names, call.arguments)
    except Exception as error:
        report_internal_error(error)
    finally:
        scope.__exit__(None, None, None)
        hook_seconds[0] += perf_counter() - start


def _on_return(_code: CodeType, _offset: int, result: object) -> None:
    if (call := _active_calls.pop(_getframe(1), None)) is not None:
        _exit_call(call, result, None)


def _on_unwind(code: CodeType, _offset: int, error: BaseException, hooks: dict[int, Hook] = _hooks) -> None:
    """As a global event, this runs for any code, even after interpreter shutdown has cleared this module's globals."""
    if id(code) in hooks and (call := _active_calls.pop(_getframe(1), None)) is not None:
        _exit_call(call, None, error)


_CALLBACKS: dict[int, Callable[..., None]] = {
    monitoring.events.PY_START: _on_start,
    monitoring.events.PY_RETURN: _on_return,
    monitoring.events.PY_UNWIND: _on_unwind,
}


def _exit_call(call: CallContext, result: object, error: BaseException | None) -> None:
    start, scope = perf_counter(), no_torch_functions()
    try:
        scope.__enter__()
        call.on_exit(result, error)
    except Exception as internal_error:
        report_internal_error(internal_error)
    finally:
        scope.__exit__(None, None, None)
        hook_seconds[0] += perf_counter() - start


def _replace_arguments(frame: FrameType, names: Sequence[str], values: Sequence[object]) -> None:
    frame.f_locals.update(dict(zip(names, values, strict=True)))
    if sys.version_info < (3, 13):  # f_locals is a snapshot, not a write-through proxy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _get_parameter_names(code: CodeType) -> Sequence[str]:
    variadic_count = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + variadic_count]


def _acquire_tool_id(candidates: Sequence[int]) -> None:
    tool_id = next((candidate for candidate in candidates if monitoring.get_tool(candidate) is None), None)
    if tool_id is None:
        raise RuntimeError("other tools hold the sys.monitoring ids {} and {}".format(*sorted(_TOOL_IDS)))
    monitoring.use_tool_id(tool_id, _TOOL_NAME)
    for event, callback in _CALLBACKS.items():
        monitoring.register_callback(tool_id, event, callback)
    _tool.id = tool_id
    _set_events(tool_id, _GLOBAL_EVENTS, _LOCAL_EVENTS)


def _release_tool_id() -> None:
    tool_id, _tool.id = _tool.id, None
    if tool_id is not None:
        # Before Python 3.14, free_tool_id leaves events and callbacks in place.
        _set_events(tool_id, monitoring.events.NO_EVENTS, monitoring.events.NO_EVENTS)
        for event in _CALLBACKS:
            monitoring.register_callback(tool_id, event, None)
        monitoring.free_tool_id(tool_id)


def _set_events(tool_id: int, global_events: int, local_events: int) -> None:
    monitoring.set_events(tool_id, global_events)
    for hook in [*_hooks.values()]:
        monitoring.set_local_events(tool_id, hook.code, local_events)


def _hand_over_tool_id() -> None:
    """The job requests the id that gpumon holds, and would get a ValueError."""
    candidates = [candidate for candidate in _TOOL_IDS if candidate != _tool.id]
    _release_tool_id()
    try:
        _acquire_tool_id(candidates)
    except RuntimeError as error:
        report_unchecked(events.ALL_TRAINING, str(error))
