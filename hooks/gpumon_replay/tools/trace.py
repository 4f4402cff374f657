"""Writes the ops of a replay as lines of Python, and keeps the tensors that no op produced."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from gpumon_replay.analysis.ops import Op, iterate_tensors

# The dtype, storage offset, shape and strides of a view.
type _ViewKey = tuple[torch.dtype, int, torch.Size, tuple[int, ...]]


class UntraceableValue(Exception):
    """A value that the script cannot represent. The message describes the value."""


class Line(NamedTuple):
    text: str
    comment: str
    defines: set[str]
    uses: set[str]
    # These two hold storage keys, since a write through one view changes the other views.
    writes: set[int]
    reads: set[int]


class _Storage(NamedTuple):
    # Prevents the reuse of the storage key for another storage.
    reference: StorageWeakRef
    # Keyed by view, because autograd returns the same view as a different object.
    names: dict[_ViewKey, str]


class Trace:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.saved_tensors: dict[str, torch.Tensor] = {}
        self.namespaces: set[str] = set()
        self._storages: dict[int, _Storage] = {}
        self._variable_counter = itertools.count()

    def format_call(self, op: Op) -> tuple[str, set[str]]:
        """Returns the call's source and the names in it. Call it before `op` runs and overwrites its operands."""
        used_names: set[str] = set()
        arguments = [self.format_value(value, used_names) for value in op.args]
        arguments += [f"{name}={self.format_value(value, used_names)}" for name, value in op.kwargs.items()]
        self.namespaces.add(op.overload.namespace)
        return f"ops.{op.overload}({', '.join(arguments)})", used_names

    def add_op(self, op: Op, call: tuple[str, set[str]], result: object, comment: str) -> None:
        written_tensors = op.get_written_tensors()
        if torch.Tag.nondeterministic_seeded in op.overload.tags and "dropout_p" not in _get_parameter_names(op):
            # Random values are saved, because the script does not have the job's generator state.
            for tensor in written_tensors:
                name, random_name = self.get_variable_name(tensor), self._save_tensor(tensor.clone())
                self.lines.append(
                    Line(
                        f"{name}.copy_({random_name})",
                        comment,
                        set(),
                        {name, random_name},
                        _get_storage_keys([tensor]),
                        set(),
                    )
                )
            return
        names: set[str] = set()
        targets = "" if written_tensors else self._format_targets(result, names)
        if names or written_tensors:
            text = f"{targets} = {call[0]}" if names else call[0]
            self.lines.append(
                Line(
                    text,
                    comment,
                    names,
                    call[1],
                    _get_storage_keys(written_tensors),
                    _get_storage_keys(op.get_inputs()),
                )
            )

    def select_dependencies(self, names: set[str], tensors: list[torch.Tensor]) -> list[Line]:
        names, storage_keys, needed_lines = set(names), _get_storage_keys(tensors), []
        for line in reversed(self.lines):
            if line.defines & names or line.writes & storage_keys:
                needed_lines.append(line)
                names |= line.uses
                storage_keys |= line.reads | line.writes
        return needed_lines[::-1]

    def format_value(self, value: object, used_names: set[str]) -> str:
        if isinstance(value, torch.Tensor):
            used_names.add(name := self.get_variable_name(value))
            return name
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.format_value(item, used_names) for item in value)}]"
        if isinstance(value, torch.device):
            return 'torch.device("cpu")' if value.type == "cpu" else "DEVICE"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, int | float | complex | str | torch.dtype | torch.layout | torch.memory_format | None):
            return repr(value)
        return "None"  # A generator, or the profiler's handle.

    def get_variable_name(self, tensor: torch.Tensor) -> str:
        if tensor.layout is not torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UntraceableValue(f"a {type(tensor).__name__} with layout {tensor.layout}")
        storage = self._storages.get(_get_storage_key(tensor))
        if storage is not None and _get_view_key(tensor) in storage.names:
            return storage.names[_get_view_key(tensor)]
        base = storage and next((name for view, name in storage.names.items() if view[0] == tensor.dtype), None)
        if not base:
            return self._save_tensor(tensor)
        name = self._define_variable(tensor)
        text = f"{name} = {base}.as_strided({list(tensor.shape)}, {list(tensor.stride())}, {tensor.storage_offset()})"
        self.lines.append(Line(text, "", {name}, {base}, set(), set()))
        return name

    def _save_tensor(self, tensor: torch.Tensor) -> str:
        """Saves the entire storage of `tensor`, because later views may use other parts of it."""
        name = self._define_variable(tensor)
        full_storage = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
        self.saved_tensors[name] = full_storage.to("cpu", copy=True)
        transfer = "" if tensor.is_cpu else ".to(DEVICE)"
        view = f".as_strided({list(tensor.shape)}, {list(tensor.stride())}, {tensor.storage_offset()})"
        if tensor.is_contiguous() and tensor.numel() == full_storage.numel():
            self.saved_tensors[name], view = self.saved_tensors[name].view(tensor.shape), ""
        self.lines.append(Line(f'{name} = saved["{name}"]{transfer}{view}', "", {name}, set(), set(), set()))
        return name

    def _format_targets(self, result: object, names: set[str]) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._format_targets(item, names) for item in result)}]"
        if not isinstance(result, torch.Tensor) or result.layout is not torch.strided:
            return "_"
        storage = self._storages.get(_get_storage_key(result))
        if storage is not None and _get_view_key(result) in storage.names:
            return "_"  # An alias, such as a detach.
        names.add(name := self._define_variable(result))
        return name

    def _define_variable(self, tensor: torch.Tensor) -> str:
        storage = self._storages.setdefault(
            _get_storage_key(tensor), _Storage(StorageWeakRef(tensor.untyped_storage()), {})
        )
        name = storage.names[_get_view_key(tensor)] = f"t{next(self._variable_counter)}"
        return name


def _get_parameter_names(op: Op) -> list[str]:
    return [parameter.name for parameter in op.overload._schema.arguments]


def _get_storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _get_storage_keys(tensors: list[torch.Tensor]) -> set[int]:
    return {_get_storage_key(tensor) for tensor in iterate_tensors(tensors) if tensor.layout is torch.strided}


def _get_view_key(tensor: torch.Tensor) -> _ViewKey:
    return tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
