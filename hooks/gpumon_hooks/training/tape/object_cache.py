"""Caches the pickle and tensor groups of each module, optimizer, class or function across steps."""

from __future__ import annotations

import contextlib
import functools
import marshal
import operator
import sys
import weakref
from types import FunctionType
from typing import Any

import torch

from gpumon_hooks.formats import tape
from gpumon_hooks.process import id_tables
from gpumon_hooks.process.guard import get_message, reraise_signal_error
from gpumon_hooks.settings import config
from gpumon_hooks.training import process_state
from gpumon_hooks.training.tape import catalogue, pickling, sharding, weights
from gpumon_hooks.training.tape.module_structure import ModuleStructure, get_stateless_settings
from gpumon_hooks.training.tape.optimizer_state import OptimizerState
from gpumon_hooks.training.tape.values import TapeWriter
from gpumon_hooks.training.time_budget import TimeBudget

_budget = TimeBudget(share=0.1, advance=5.0)
_entries: dict[int, ObjectEntry] = process_state.create_table()
# Jobs often create a module such as nn.MSELoss() in every step. Those with equal settings share one entry.
_stateless_entries: dict[tuple[object, ...], ObjectEntry] = process_state.create_table()
_MAX_STATELESS = 256
_get_group_weights = operator.itemgetter("params")


def get_entry(value: object) -> ObjectEntry:
    object_entry = _entries.get(id(value))
    if object_entry is None and (module_settings := get_stateless_settings(value)) is not None:
        if module_settings not in _stateless_entries and len(_stateless_entries) < _MAX_STATELESS:
            _stateless_entries[module_settings] = ObjectEntry(value)
        if module_settings in _stateless_entries:
            return _stateless_entries[module_settings]
    if object_entry is None or not object_entry.is_valid_for(value):
        object_entry = ObjectEntry(value)
        with contextlib.suppress(TypeError):  # An object that supports no weak reference gets a new entry each time.
            object_entry.subject = id_tables.create_reference(value, _entries)
            _entries[id(value)] = object_entry
    return object_entry


def clear_cache() -> None:
    _entries.clear()
    _stateless_entries.clear()


class ObjectEntry:
    def __init__(self, value: object) -> None:
        self.key = next(weights.key_counter)
        self.reference = "object", self.key
        self.subject: weakref.ref[object] | None = None
        self.name = value.__qualname__ if isinstance(value, type | FunctionType) else type(value).__name__
        self.pickle: int | None = None
        self.failure: str | None = None
        self.tensors: list[weakref.ref[torch.Tensor]] = []
        self.groups: list[weights.Group] = []
        self._record: bytes | None = None
        self._unresolved_modules: set[str] = set()
        is_sharded = sharding.is_sharded(value)
        is_stored = config.stores_replay_state and not is_sharded
        self._structure = ModuleStructure(value) if isinstance(value, torch.nn.Module) and is_stored else None
        self.is_optimizer = isinstance(value, torch.optim.Optimizer)
        self._weight_count = self.is_optimizer and _count_weights(value)
        if not config.stores_replay_state:
            self.failure = "--light keeps no model"
        elif is_sharded:
            self.failure = sharding.NOT_STORED_REASON
        elif not _budget.can_afford():
            self.failure = "it is rebuilt or changed too often to keep up with"
        else:
            with _budget.measure_cost():
                self._store_pickle(value)

    def is_valid_for(self, value: object) -> bool:
        if (
            self.subject is None
            or self.subject() is not value
            or (self.is_optimizer and self._weight_count != _count_weights(value))
            or (self._unresolved_modules and self._has_resolved_import())
        ):
            return False
        return self._structure is None or self._structure.compare()

    def take_changes(self) -> list[tuple[int, str, object]]:
        """Returns the attributes and buffers that `is_valid_for` found replaced since the object was pickled."""
        if self._structure is None:
            return []
        changes, self._structure.changes = self._structure.changes, []
        return changes

    def is_outdated(self) -> bool:
        """Whether the object has changed since it was pickled, in a way that `is_valid_for` cannot detect.

        This is slow.
        """
        value = self.subject() if self.subject else None
        if self.pickle is None or value is None:
            return False
        if self._has_resolved_import():
            # The failing call was the first to use a lazy import, so the pickle lacks that module.
            pickled = pickling.dumps(value)
            if list(map(id, pickled.tensors)) == [id(reference()) for reference in self.tensors]:
                self._add_to_catalogue(value, pickled, replaces=self.pickle)
            return True
        is_module = isinstance(value, torch.nn.Module)
        return is_module and not catalogue.get_catalogue().has_pickle(self.pickle, pickling.dumps(value).data)

    def get_current_groups(self) -> list[weights.Group]:
        for group in self.groups:
            # An optimizer only refers to its parameters. Those that the step needs are copied where they are used.
            if not group.is_current(to_copy=not self.is_optimizer):
                self._rebuild_groups()
                break
        return self.groups

    def encode_record(self, segment: TapeWriter) -> bytes:
        """Returns the "object" record, which holds the pickle's id and a reference for each of its tensors."""
        if self._record is not None:
            return self._record
        # A tensor that the step produces has a different reference in each segment, so the record is then not cached.
        tensor_references: list[object] = []
        tensor_reference: tuple[object, ...] | None
        is_stable = True
        grouped = {key: entry[1] for group in self.groups for key, entry in group.references.items()}
        for reference in self.tensors:
            tensor = reference()
            step_reference = tensor is not None and tensor.requires_grad and segment.get_reference(tensor)
            if step_reference and step_reference[0] == "out":
                tensor_reference, is_stable = step_reference, False
            elif tensor is None:
                tensor_reference = "missing", "a tensor that has been replaced"
            elif (tensor_reference := grouped.get(id(tensor))) is None:
                tensor_reference, is_stable = segment.add_tensor(tensor), False
            tensor_references.append(tensor_reference)
        record = marshal.dumps(("object", self.key, self.pickle, tensor_references), 2)
        self._record = record if is_stable else None
        return record

    @functools.cached_property
    def optimizer_state(self) -> OptimizerState:
        return OptimizerState()

    def _store_pickle(self, value: object) -> None:
        try:
            self._add_to_catalogue(value, pickled := pickling.dumps(value))
        except Exception as error:
            reraise_signal_error(error)
            self.failure = get_message(error)[:200]
            return
        self.tensors = [weakref.ref(tensor) for tensor in pickled.tensors]
        self._unresolved_modules = pickled.unresolved_modules
        self._rebuild_groups()

    def _add_to_catalogue(self, value: object, pickled: pickling.Pickled, replaces: int | None = None) -> None:
        names = _get_tensor_names(value)
        tensor_names = [names.get(id(tensor)) for tensor in pickled.tensors]
        self.pickle = catalogue.get_catalogue().add_pickle(self.name, pickled.data, tensor_names, replaces)
        for file in pickled.source_files:
            catalogue.get_catalogue().add_source(file)

    def _has_resolved_import(self) -> bool:
        return not sys.modules.keys().isdisjoint(self._unresolved_modules)

    def _rebuild_groups(self) -> None:
        """Buffers get their own group: the forward pass changes them, and even a large model's are cheap to copy."""
        leaves = [
            tensor for reference in self.tensors if (tensor := reference()) is not None and tensor.grad_fn is None
        ]
        parameters = [tensor for tensor in leaves if isinstance(tensor, torch.nn.Parameter)]
        others = [tensor for tensor in leaves if not isinstance(tensor, torch.nn.Parameter)]
        self._record = None
        self.groups = [weights.Group(tape.WEIGHTS, members) for members in (parameters, others) if members]


def _count_weights(optimizer: Any) -> int:
    return sum(map(len, map(_get_group_weights, optimizer.param_groups)))


def _get_tensor_names(value: object) -> dict[int, str]:
    if not isinstance(value, torch.nn.Module):
        return {}
    module = pickling.unwrap_module(value)
    named = [*torch.nn.Module.named_parameters(module), *torch.nn.Module.named_buffers(module)]
    return {id(tensor): name for name, tensor in named}
