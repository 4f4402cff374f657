"""Turns a call's arguments into the values of the tape (see formats/tape.py)."""

from __future__ import annotations

import enum
import functools
import itertools
import marshal
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch

from gpumon_hooks.formats import tape
from gpumon_hooks.training.tape import pickling

# A tagged tape value that refers to a tensor or an object, such as ("out", serial, call, index).
type Reference = tuple[object, ...]

MAX_ITEMS = 20_000

PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[type, str] = {tuple: "tuple", list: "list", torch.Size: "size"}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_OBJECTS = (torch.nn.Module, torch.optim.Optimizer, type, types.FunctionType, enum.Enum)
# The types whose instances are known to be stored by their attributes.
_instance_types: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class TapeWriter(Protocol):
    """The part of a segment that encoding uses to refer to tensors and objects, and to add new ones."""

    references: dict[int, tuple[weakref.ref[object], Reference]]

    def get_reference(self, value: object) -> Reference | None: ...

    def add_tensor(self, tensor: torch.Tensor) -> Reference: ...

    def add_object(self, value: object) -> Reference: ...


class Encoded(bytes):
    """A value in the tape's form, marshalled once for many records."""


def marshal_value(value: Any) -> Encoded:
    return Encoded(marshal.dumps(value, 2))


def make_placeholder(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[object, ...]:
    return "placeholder", str(dtype).removeprefix("torch."), str(tensor.device), *tensor.shape


def get_autocast_flags() -> tuple[bool, dict[str, str]]:
    """Returns the same object for the same flags, so that a guard can compare by identity."""
    is_enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return _intern_flags(
        torch.is_grad_enabled(), is_enabled("cpu") and dtype("cpu"), is_enabled("cuda") and dtype("cuda")
    )


@functools.cache
def _intern_flags(
    with_gradients: bool, cpu: torch.dtype | bool, cuda: torch.dtype | bool
) -> tuple[bool, dict[str, str]]:
    dtypes = {"cpu": cpu, "cuda": cuda}
    return with_gradients, {device: str(dtype).removeprefix("torch.") for device, dtype in dtypes.items() if dtype}


def encode(value: Any, segment: TapeWriter, depth: int = 0) -> object:
    value_type = type(value)
    if value_type in PRIMITIVE_TYPES or value_type is Encoded:
        return value
    if reference := segment.get_reference(value):
        return reference
    if issubclass(value_type, torch.Tensor):
        return segment.add_tensor(value)
    if value_type is slice:
        return "slice", *encode_all((value.start, value.stop, value.step), segment, depth)
    if issubclass(value_type, _OBJECTS):
        return segment.add_object(value)
    if depth >= tape.MAX_NESTING:
        return "missing", f"a {value_type.__name__} nested more than {tape.MAX_NESTING} deep"
    if issubclass(value_type, (tuple, list, dict)) and len(value) > MAX_ITEMS:
        return "missing", f"a {value_type.__name__} of more than {MAX_ITEMS} items"
    if value_type in _SEQUENCES:
        return _SEQUENCES[value_type], *encode_all(value, segment, depth)
    if value_type is dict:
        return "dict", *encode_all(itertools.chain.from_iterable(value.items()), segment, depth)
    return _encode_uncommon(value, segment, depth)


def encode_all(items: Iterable[object], segment: TapeWriter, depth: int) -> list[object]:
    references = segment.references
    return [
        item
        if type(item) in PRIMITIVE_TYPES
        else entry[1]
        if (entry := references.get(id(item))) is not None and entry[0]() is item
        else encode(item, segment, depth + 1)
        for item in items
    ]


def _encode_uncommon(value: Any, segment: TapeWriter, depth: int) -> object:
    value_type = type(value)
    if value_type in _TORCH_CONSTANTS:
        return "torch", str(value).removeprefix("torch.")
    if value_type is torch.device:
        return "device", str(value)
    if value is Ellipsis:
        return ("ellipsis",)
    if value_type is complex:
        return "complex", repr(value)
    if value_type is torch.Generator:
        return "generator", str(value.device), segment.add_tensor(value.get_state())
    if (
        value_type is types.MethodType
        and isinstance(value.__self__, _OBJECTS)
        and hasattr(value.__self__, value.__name__)
    ):
        return "method", segment.add_object(value.__self__), value.__name__
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(value_type, numpy.generic) and type(number := value.item()) in PRIMITIVE_TYPES:
        return number
    if numpy is not None and value_type is numpy.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return "array", segment.add_tensor(torch.from_numpy(value.copy()))
    if value_type.__module__ == "torch.return_types":
        return encode(tuple(value), segment, depth)
    is_instance = _instance_types.get(value_type)
    if is_instance is None and pickling.is_excluded(value):
        return "missing", f"a {value_type.__name__}", pickling.get_plain_numbers(value)
    if is_instance or issubclass(value_type, (tuple, dict)) or pickling.is_plain_python(value_type):
        _instance_types[value_type] = True
        items = tuple(value) if issubclass(value_type, tuple) else dict(value) if issubclass(value_type, dict) else None
        fields = dict(getattr(value, "__dict__", {}))
        return "instance", segment.add_object(value_type), encode(fields, segment, depth), encode(items, segment, depth)
    return segment.add_object(value)
