"""Caches the target, policy and call site of each function that reaches the mode, for each line that calls it."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from gpumon_hooks.formats import frames
from gpumon_hooks.training import process_state
from gpumon_hooks.training.tape import sites, targets

_MAX_CALLERS = 50_000


def call_function(function: Any, args: Any, kwargs: Any) -> object: return function(*args, **kwargs)  # fmt: skip


class Caller:
    """One function, called from one instruction."""

    __slots__ = ("code", "policy", "resolver", "trampoline")

    def __init__(self, function: object, frame: FrameType) -> None:
        self.code = frame.f_code  # Kept alive, because its id is in a key.
        target, self.policy = targets.classify_function(function)
        self.resolver = sites.SiteResolver(target, self.code)
        self.trampoline = _get_trampoline(frame)


_callers: dict[tuple[object, int, int], Caller] = process_state.create_table()
_trampolines: dict[tuple[int, int], Callable[..., object]] = process_state.create_table()


def get_caller(function: object, frame: FrameType) -> Caller:
    key = function, id(frame.f_code), frame.f_lasti
    if (caller := _callers.get(key)) is None:
        if len(_callers) >= _MAX_CALLERS:
            _clear_callers()
        caller = _callers[key] = Caller(function, frame)
    return caller


def _clear_callers() -> None:
    _callers.clear()
    _trampolines.clear()


def _get_trampoline(frame: FrameType) -> Callable[..., object]:
    """Returns a function whose frame has the file, line and globals of `frame`.

    A warning names the frame that called torch, and is filtered by that frame's globals.
    """
    key = id(frame.f_code), frame.f_lineno or 0
    if key not in _trampolines:
        code = call_function.__code__.replace(
            co_filename=frame.f_code.co_filename, co_firstlineno=key[1], co_name=frames.TRAMPOLINE
        )
        _trampolines[key] = FunctionType(code, frame.f_globals)
    return _trampolines[key]
