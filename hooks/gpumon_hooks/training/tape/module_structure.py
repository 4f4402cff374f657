"""Detects what has been replaced in a module tree since it was pickled, without pickling it again."""

from __future__ import annotations

import weakref
from gc import get_referents
from operator import getitem, itemgetter
from typing import Any

import torch

from gpumon_hooks.formats import objects
from gpumon_hooks.training.tape import pickling
from gpumon_hooks.training.tape.values import PRIMITIVE_TYPES

_BASE_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"training"}
_get_children, _get_counted_dicts = itemgetter("_modules", "_parameters"), itemgetter("_buffers", "_forward_hooks")
_get_buffers = itemgetter("_buffers")


class ModuleStructure:
    def __init__(self, root: torch.nn.Module) -> None:
        modules = objects.list_submodules(pickling.unwrap_module(root))
        self._modules = [weakref.ref(module) for module in modules]
        tracked = [(index, name) for index, module in enumerate(modules) for name in _get_tracked_names(module)]
        buffers = [(index, name) for index, module in enumerate(modules) for name in module._buffers.keys()]  # noqa: SIM118
        self._names: list[tuple[int, str]] = tracked + buffers
        self._attribute_owners, self._attributes = [index for index, _ in tracked], [name for _, name in tracked]
        self._buffer_owners, self._buffers = [index for index, _ in buffers], [name for _, name in buffers]
        self._structure, values = self._read_tree()
        self._value_ids = list(map(id, values))
        self._originals = list(map(_remember_value, values))
        self._volatile = [
            value_index for value_index, original in enumerate(self._originals) if type(original) not in PRIMITIVE_TYPES
        ]
        # As attributes, generators are rebuilt on the device that replay chooses.
        pairs = zip(self._names, values, strict=True)
        self.changes: list[tuple[int, str, object]] = [
            (index, name, value) for (index, name), value in pairs if type(value) is torch.Generator
        ]

    def compare(self) -> bool:
        """Returns False if modules or parameters were added or removed. Otherwise sets `changes`."""
        try:
            structure, values = self._read_tree()
        except (TypeError, KeyError):  # A submodule or a buffer is gone.
            return False
        if structure != self._structure:
            return False
        value_indices = self._volatile if list(map(id, values)) == self._value_ids else range(len(values))
        self.changes = [
            (self._names[value_index][0], self._names[value_index][1], values[value_index])
            for value_index in value_indices
            if not _is_original(self._originals[value_index], values[value_index])
        ]
        return True

    def _read_tree(self) -> tuple[list[int], list[object]]:
        """Runs no Python for each module, since there may be thousands. `get_referents` flattens containers."""
        modules = list(map(vars, map(weakref.ref.__call__, self._modules)))
        children = get_referents(*get_referents(*map(_get_children, modules)))
        structure = [*map(id, children), *map(len, modules + get_referents(*map(_get_counted_dicts, modules)))]
        values = list(map(dict.get, map(modules.__getitem__, self._attribute_owners), self._attributes))
        if self._buffers:
            values += map(getitem, map(_get_buffers, map(modules.__getitem__, self._buffer_owners)), self._buffers)
        return structure, values


def get_stateless_settings(value: object) -> tuple[object, ...] | None:
    """Returns the complete settings of a torch.nn module that has no tensors, children or hooks.

    None for other values.
    """
    if not isinstance(value, torch.nn.Module) or not type(value).__module__.startswith("torch.nn."):
        return None
    attributes = vars(value)
    if attributes["_parameters"] or any(buffer is not None for buffer in attributes["_buffers"].values()):
        return None
    attribute_settings = [(name, type(item), item) for name, item in attributes.items() if name not in _BASE_ATTRIBUTES]
    is_bare = not any(attributes[name] for name in _BASE_ATTRIBUTES - {"_buffers"})
    return (
        (type(value), *attribute_settings)
        if is_bare and all(kind in PRIMITIVE_TYPES for _, kind, _ in attribute_settings)
        else None
    )


def _remember_value(value: object) -> object:
    """A primitive is held, so that its id is not reused.

    A list or tuple has no weak reference, and always counts as changed.
    """
    if isinstance(value, torch.Tensor):
        return weakref.ref(value)
    return value if type(value) in PRIMITIVE_TYPES else object()


def _is_original(original: object, value: object) -> bool:
    if isinstance(original, weakref.ref):
        return original() is value and value is not None
    return original is value


def _get_tracked_names(module: torch.nn.Module) -> tuple[str, ...]:
    """Returns the attributes that training may change: a temperature, a recurrent state, a trainer's counters."""
    if type(module).__module__.startswith("torch.nn."):
        return ("training", "p") if "p" in vars(module) else ("training",)
    return tuple(
        name for name, value in vars(module).items() if name not in _BASE_ATTRIBUTES and _is_tracked_value(value)
    )


def _is_tracked_value(value: Any) -> bool:
    if type(value) in (tuple, list):
        return 0 < len(value) <= 8 and all(
            isinstance(item, torch.Tensor) and not isinstance(item, torch.nn.Parameter) for item in value
        )
    return (
        type(value) in PRIMITIVE_TYPES
        or isinstance(value, torch.Tensor | torch.Generator)
        or pickling.is_trainer_class(type(value))
    )
