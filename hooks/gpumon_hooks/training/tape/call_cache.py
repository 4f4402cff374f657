"""Steps repeat, so a call is compared with the last step's call at that index, and only its inputs are stored.

A cached call holds an encoded record, and a guard function that tests whether a new call encodes to the same bytes.
The guard is generated as source, because a loop over the arguments would cost as much as encoding them. Calls with the
same structure share the guard's code. A call that fails its guard is encoded in full.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpumon_hooks.training import process_state, thread_state, torch_private
from gpumon_hooks.training.tape import sites, values

_MAX_CACHED_CALLS, _MAX_CHECKS = 25_000, 100
# Building a guard is slower than encoding, and is wasted on a call that differs in every step. The period is a prime,
# so that with several optimizers each one's segment is eventually cached.
_FIRST_SEGMENTS, _PERIOD = 8, 61
_CONSTANT_TAGS = ("size", "torch", "device", "ellipsis", "complex")

_SOURCE = """
def try_record(cached_call, segment, function, args, kwargs):
    constants, references = cached_call.constants, segment.references
    try:
        if not ({checks}):
            return False
    except (KeyError, ValueError):  # A tensor that the segment does not hold, or a shallower stack.
        return False
    if not ({writes}):
        return False
    segment.log.append_encoded(cached_call.record)
    segment.call_count += 1
    segment.cached_call = cached_call
    return True
"""
_GLOBALS = {
    "getframe": sys._getframe,
    "is_grad_enabled": torch.is_grad_enabled,
    "is_any_autocast_enabled": torch_private.is_any_autocast_enabled,
    "get_autocast_flags": values.get_autocast_flags,
    "are_tensors_real": thread_state.are_tensors_real,
}

_cached_calls: dict[tuple[int, int], CachedCall] = process_state.create_table()


def _never_match(*_args: object) -> bool:
    return False


class CachedCall:
    """The call of one site, at one index in a segment."""

    __slots__ = (
        "call_index",
        "constants",
        "output_reference",
        "record",
        "site",
        "successor",
        "trampoline",
        "try_record",
    )

    def __init__(self, site: sites.Site, call_index: int) -> None:
        self.site, self.call_index, self.output_reference = site, call_index, ("out", None, call_index, 0)
        # The guard. If the new call matches, it writes `record` and returns True.
        self.try_record: Callable[..., bool] = _never_match
        self.constants: tuple[object, ...] = ()
        self.record = b""
        self.trampoline: Callable[..., object] | None = None
        # The call that followed this one in the previous step.
        self.successor = self


def create_initial_call() -> CachedCall:
    """Returns the predecessor of a thread's first call."""
    return CachedCall(sites.Site(-1, "", [], []), 0)


def get_cached_call(site: sites.Site, call_index: int, guard_builder: GuardBuilder | None) -> CachedCall:
    """With a `guard_builder` the result is a new object, since another thread may be using the existing one."""
    previous = _cached_calls.get((site.id, call_index))
    if previous is not None and guard_builder is None:
        return previous
    if len(_cached_calls) >= _MAX_CACHED_CALLS:
        _cached_calls.clear()
    cached_call = _cached_calls[site.id, call_index] = CachedCall(site, call_index)
    cached_call.successor = previous.successor if previous else cached_call
    return cached_call


def is_caching_segment(serial: int) -> bool:
    return 0 < serial < _FIRST_SEGMENTS or serial % _PERIOD == _FIRST_SEGMENTS


class _Uncacheable(Exception):
    """The call has too many arguments, or one that a guard cannot verify."""


class GuardBuilder:
    """Collects the conditions under which a call may reuse an earlier call's record."""

    def __init__(
        self,
        call_count: int,
        input_count: int,
        function: object,
        marks: Sequence[sites.FrameMark],
        trampoline: Callable[..., object] | None = None,
    ) -> None:
        """Takes the segment's counts from before the call is encoded.

        The depths in `marks` are relative to the frame that will call `try_record`.
        """
        self._function, self._trampoline = function, trampoline
        self._constants: list[object] = []
        # Checks have no side effects. Writes add an input or an object to the tape, and compare the resulting
        # reference.
        self._checks = [f"function == {self._add_constant(function)}"]
        self._writes: list[str] = []
        self._has_step_tensor = False
        # Checks that come last, and only if the call needs more than the step's own tensors.
        self._conditions = [f"segment.input_count == {self._add_constant(input_count)}", "not segment.is_full"]
        self._conditions += ["are_tensors_real()"] if trampoline else []  # A handler has already checked this.
        for depth, code, instruction in marks:
            frame = f"(frame := getframe({depth + 1}))"
            self._checks += (
                f"{frame}.f_lasti == {self._add_constant(instruction)}",
                f"frame.f_code is {self._add_constant(code)}",
            )
        self._checks += f"segment.call_count == {self._add_constant(call_count)}", "not segment.has_unrecorded_call"

    def require(self, condition: Callable[..., bool]) -> None:
        """Adds `condition(segment, args)`, which is evaluated before any argument is copied."""
        self._conditions.append(f"{self._add_constant(condition)}(segment, args)")

    def compile_into(
        self,
        cached_call: CachedCall,
        args: Sequence[object],
        kwargs: dict[str, object] | None,
        record: tuple[Any, ...],
        data: bytes,
    ) -> None:
        _, _, flags, encoded, encoded_kwargs = record
        if isinstance(flags, bool):
            self._checks += "is_grad_enabled()" if flags else "not is_grad_enabled()", "not is_any_autocast_enabled()"
        else:
            self._checks.append(f"get_autocast_flags() is {self._add_constant(flags)}")
        self._checks.append("kwargs" if kwargs else "not kwargs")
        try:
            if len(encoded) > len(args):
                self._guard_value("function", self._function, encoded[0])
            self._guard_items("args", args, encoded[len(encoded) - len(args) :])
            if kwargs:
                self._guard_entries("kwargs", kwargs, list(encoded_kwargs.values()))
        except _Uncacheable:
            return
        # A result computed from the step's own tensors is real under any tracer. Other calls need the extra conditions.
        if self._writes or not self._has_step_tensor:
            self._checks += self._conditions
        cached_call.constants, cached_call.record = tuple(self._constants), data
        cached_call.trampoline = self._trampoline
        cached_call.try_record = _compile_guard(
            _SOURCE.format(checks=" and ".join(self._checks), writes=" and ".join(self._writes) or 1)
        )

    def _add_constant(self, constant: object) -> str:
        """Returns the expression for `constant`. No value from the job is interpolated into the source."""
        self._constants.append(constant)
        return f"constants[{len(self._constants) - 1}]"

    def _guard_value(self, path: str, value: object, encoded: Any) -> None:
        if len(self._checks) > _MAX_CHECKS:
            raise _Uncacheable
        tag, value_type = encoded[0] if type(encoded) is tuple else None, type(value)
        if tag == "out":
            self._has_step_tensor = True
            entry = f"(entry := references[id(value := {path})])"
            self._checks += f"{entry}[0]() is value", f"entry[1] == {self._add_constant(encoded)}"
        elif value is None or value_type is bool or value_type is values.Encoded:
            self._checks.append(f"{path} is {self._add_constant(value)}")
        else:
            self._checks.append(f"type({path}) is {self._add_constant(value_type)}")
            self._guard_contents(path, value, tag, encoded)

    def _guard_contents(self, path: str, value: Any, tag: str | None, encoded: Any) -> None:
        if type(encoded) is float and not encoded:  # 0.0 equals -0.0, but does not compute the same.
            self._checks.append(f"repr({path}) == {self._add_constant(repr(value))}")
        elif tag is None or tag in _CONSTANT_TAGS:
            self._checks.append(f"{path} == {self._add_constant(value)}")
        elif tag == "tensor":
            self._writes.append(f"segment.find_tensor({path}) == {self._add_constant(encoded)}")
        elif tag == "object" or (tag == "missing" and isinstance(value, torch.nn.Module)):
            self._writes.append(f"segment.add_object({path}) == {self._add_constant(encoded)}")
        elif tag in ("tuple", "list") and type(value) in (tuple, list):
            self._guard_items(path, value, encoded[1:])
        elif tag == "dict":
            self._guard_entries(path, value, encoded[2::2])
        elif tag == "slice":
            for name, encoded_item in zip(("start", "stop", "step"), encoded[1:], strict=True):
                self._guard_value(f"{path}.{name}", getattr(value, name), encoded_item)
        elif tag == "instance" and encoded[3] is None and encoded[2][0] == "dict" and hasattr(value, "__dict__"):
            self._guard_value(f"type({path})", type(value), encoded[1])
            self._guard_entries(f"{path}.__dict__", vars(value), encoded[2][2::2])
        else:
            raise _Uncacheable

    def _guard_items(self, path: str, items: Sequence[object], encoded: Sequence[object]) -> None:
        self._checks.append(f"len({path}) == {len(items)}")
        for index, (item, encoded_item) in enumerate(zip(items, encoded, strict=True)):
            self._guard_value(f"{path}[{index}]", item, encoded_item)

    def _guard_entries(self, path: str, entries: dict[str, object], encoded: Sequence[object]) -> None:
        if not all(type(name) is str for name in entries):
            raise _Uncacheable
        self._checks.append(f"[*{path}] == {self._add_constant([*entries])}")
        for (name, item), encoded_item in zip(entries.items(), encoded, strict=True):
            self._guard_value(f"{path}[{self._add_constant(name)}]", item, encoded_item)


@functools.lru_cache(maxsize=1024)
def _compile_guard(source: str) -> Callable[..., bool]:
    namespace: dict[str, Callable[..., bool]] = {}
    exec(compile(source, f"{__file__} (generated)", "exec"), _GLOBALS, namespace)
    return namespace["try_record"]
