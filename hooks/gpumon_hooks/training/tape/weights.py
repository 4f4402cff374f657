"""The tensors that outlive a step: parameters, buffers and optimizer state.

Small groups are copied into every segment. Large ones are only declared there, and copied into a snapshot when the
time budget allows or the step has failed.
"""

from __future__ import annotations

import contextlib
import itertools
import marshal
import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from gpumon_hooks.formats import disk_budget, mmap_log, tape
from gpumon_hooks.process import id_tables
from gpumon_hooks.settings import config
from gpumon_hooks.training import process_state
from gpumon_hooks.training.cuda.staging import Staging
from gpumon_hooks.training.tape import disk_space, store
from gpumon_hooks.training.time_budget import TimeBudget

# A weak reference to a tensor, and its ("tensor", key) reference on the tape.
type RegistryEntry = tuple[weakref.ref[Any], tuple[str, int]]

_SMALL_GROUP_BYTES = 256 << 10
_COPY_BYTES_PER_SECOND = 500e6
# Up to this size the first snapshot ignores the time budget, since first updates often fail.
_FIRST_COPY_BYTES = 128 << 20

key_counter = itertools.count()
# Counts the events that may have replaced a weight or its memory. While the count is unchanged, a group that is only
# declared needs no check.
_invalidation_count = [0]
_registry: dict[int, RegistryEntry] = process_state.create_table()
_single_groups: dict[int, tuple[object, Group]] = process_state.create_table()


def register_tensor(tensor: torch.Tensor) -> RegistryEntry:
    """Gives a tensor the same key in every segment and object, which preserves tied weights."""
    entry = _registry.get(id(tensor))
    if entry is None or entry[0]() is not tensor:
        remove_entry = partial(_remove_entry, _registry, _invalidation_count, id(tensor))
        entry = _registry[id(tensor)] = weakref.ref(tensor, remove_entry), ("tensor", next(key_counter))
    return entry


def _remove_entry(
    registry: dict[int, RegistryEntry], invalidation_count: list[int], tensor_id: int, _reference: object
) -> None:
    """Uses no globals: a weight may outlive them when Python exits."""
    registry.pop(tensor_id, None)
    invalidation_count[0] += 1


def invalidate_layouts() -> None:
    _invalidation_count[0] += 1


def get_single_group(parameter: torch.Tensor) -> Group:
    """For a parameter that the job uses between modules, as a Polyak update does."""
    entry = _single_groups.get(id(parameter))
    if entry is None or not entry[1].is_current():
        entry = _single_groups[id(parameter)] = (
            id_tables.create_reference(parameter, _single_groups),
            Group(tape.WEIGHTS, [parameter]),
        )
    return entry[1]


def list_trainable() -> list[torch.Tensor]:
    tensors = [reference() for reference, _ in [*_registry.values()]]
    return [tensor for tensor in tensors if type(tensor) is torch.nn.Parameter and tensor.requires_grad]


def clear_registry() -> None:
    _registry.clear()
    _single_groups.clear()


class Group:
    """Tensors that are written together, with their precomputed specs, layout and records."""

    def __init__(self, role: str, members: Sequence[torch.Tensor]) -> None:
        self.role = role
        entries = [(member, register_tensor(member)) for member in members]
        specs = [store.get_spec(entry[1][1], member) for member, entry in entries]
        self.specs = [spec for spec in specs if spec]
        self.references = {id(member): entry for (member, entry), spec in zip(entries, specs, strict=True) if spec}
        self._weak_references = [entry[0] for entry in self.references.values()]
        stored = self.get_members()
        self._layout, self._checked_count = store.get_layout(stored), _invalidation_count[0]
        self.nbytes = sum(self._layout[1])
        self.is_small = self.nbytes <= _SMALL_GROUP_BYTES
        self._records: dict[str | None, bytes] = {}
        self._views = None
        if self.is_small and all(store.is_row_major(member) and not member.is_cuda for member in stored):
            self._views = list(map(store.view_memory, *self._layout))
        # The indices of the members with each (is_cuda, device, dtype).
        self._indices_by_type: dict[tuple[bool, torch.device, torch.dtype], list[int]] = {}
        for index, member in enumerate(stored):
            self._indices_by_type.setdefault((member.is_cuda, member.device, member.dtype), []).append(index)

    def get_members(self) -> list[Any]:
        return list(map(weakref.ref.__call__, self._weak_references))

    def is_current(self, to_copy: bool = True) -> bool:
        """Whether every tensor still has the same address and size. Only then may the group be written."""
        if self._checked_count == _invalidation_count[0] and not (to_copy and self.is_small):
            return True
        members, invalidation_count = self.get_members(), _invalidation_count[0]
        try:
            if store.get_layout(members) != self._layout:
                return False
        except (TypeError, RuntimeError):
            return False
        self._checked_count = invalidation_count
        return True

    def list_readable(self) -> list[tuple[store.Spec, torch.Tensor]]:
        """Returns the tensors that still have their declared dtype and shape, at any address."""
        pairs = zip(self.specs, self.get_members(), strict=True)
        readable = [(spec, member) for spec, member in pairs if member is not None and _is_as_declared(member, spec)]
        if len(readable) < len(self.specs):
            invalidate_layouts()
        return readable

    def declare(self, log: mmap_log.Log, location: str | None) -> None:
        log.append_encoded(self._encode_record(location))

    def _encode_record(self, location: str | None) -> bytes:
        if location not in self._records:
            self._records[location] = marshal.dumps(("tensors", self.role, self.specs, location), 2)
        return self._records[location]

    def write(self, log: mmap_log.Log, staging: Staging) -> None:
        if self._views is not None:
            log.append_with_bytes(self._encode_record(tape.INLINE), self._views, self.nbytes)
            return
        members = self.get_members()
        for (on_device, *_), indices in self._indices_by_type.items():
            specs, sources = [self.specs[index] for index in indices], [members[index] for index in indices]
            if on_device:
                store.write_flattened(log, staging, self.role, specs, sources)
            else:
                store.write_synchronously(log, self.role, specs, sources)


def _is_as_declared(tensor: torch.Tensor, spec: store.Spec) -> bool:
    form = store.get_form(tensor)
    return form is not None and form.spec[:2] == spec[1:3]


class Snapshots:
    """Two logs, written alternately, so that one is complete if the process dies while writing the other."""

    _budget = TimeBudget(share=0.003, advance=0.0)

    def __init__(self, tape_path: str, space: memoryview) -> None:
        self._paths = [f"{tape_path}.snapshot{slot}" for slot in range(mmap_log.SNAPSHOTS)]
        self._space = space
        # The last step and registry size for which the checkpoint was estimated.
        self._estimated_step = self._estimated_count = 0
        self._is_shed = False
        self._snapshot_count = 0
        # The estimated duration of the last snapshot that was considered.
        self._estimated_seconds = 0.0
        self._last_snapshot: tuple[int, int] | None = None

    def may_be_due(self) -> bool:
        return not self._snapshot_count or self._estimated_step == 0 or self._budget.can_afford(self._estimated_seconds)

    def remove_files(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def take(self, serial: int, step: int, groups: Sequence[Group], urgent: bool) -> None:
        self._estimate_checkpoint(step)
        # The optimizer's state is dropped first if not everything fits.
        weights = [group for group in groups if group.role == tape.WEIGHTS]
        choices = [chosen for chosen in (groups, weights) if _count_bytes(chosen) <= config.max_weight_bytes]
        if not choices or (self._is_shed and not urgent):
            return
        nbytes = _count_bytes(choices[0])
        is_affordable = urgent or (not self._snapshot_count and nbytes <= _FIRST_COPY_BYTES)
        self._estimated_seconds = nbytes / _COPY_BYTES_PER_SECOND
        is_affordable = is_affordable or self._budget.can_afford(self._estimated_seconds)
        if not nbytes or not is_affordable or self._last_snapshot == (serial, step):
            return
        with self._budget.measure_cost():
            if not (chosen := self._make_room(choices)):
                return
            # Not kept mapped, so that any process can free its blocks.
            log = mmap_log.Log(self._paths[self._snapshot_count % mmap_log.SNAPSHOTS], self._stop_copying)
            written: set[int] = set()
            for group in chosen:
                pairs = [pair for pair in group.list_readable() if pair[0][0] not in written]
                written.update(spec[0] for spec, _ in pairs)
                store.write_synchronously(
                    log, group.role, [spec for spec, _ in pairs], [member for _, member in pairs], mapped=False
                )
            log.append(("snapshot", serial, step))  # Written last: it marks the snapshot as complete.
            self._snapshot_count, self._last_snapshot = self._snapshot_count + 1, (serial, step)
            if log.is_closed:
                log.remove()

    def _make_room(self, choices: list[Sequence[Group]]) -> Sequence[Group]:
        """Returns the first choice within the disk budget, removing this tape's older snapshots if that needs it."""
        sizes = [os.path.getsize(path) if os.path.exists(path) else 0 for path in self._paths]
        try:
            if disk_budget.has_room(
                config.log_directory, _count_bytes(choices[0]) - sizes[self._snapshot_count % mmap_log.SNAPSHOTS]
            ):
                return choices[0]
            fitting = [
                choice
                for choice in choices
                if disk_budget.has_room(config.log_directory, _count_bytes(choice) - sum(sizes))
            ]
        except OSError as error:
            self._stop_copying(error)
            return ()
        if fitting[:1] != choices[:1]:
            self._stop_copying()
        if fitting:
            self.remove_files()
        return fitting[0] if fitting else ()

    def _stop_copying(self, error: OSError | None = None) -> None:
        """Stops snapshots until a failure, so that healthy steps do not query the disk again."""
        self._is_shed = True
        disk_space.report_shed(disk_budget.WEIGHTS, None if isinstance(error, FileNotFoundError) else error)

    def _estimate_checkpoint(self, step: int) -> None:
        if self._estimated_step and len(_registry) <= self._estimated_count:
            return
        self._estimated_step, self._estimated_count = step, len(_registry)
        tensors = [reference() for reference, _ in [*_registry.values()]]
        if step == 0:  # The optimizer has no state yet. Adam will keep two tensors for each trainable one.
            tensors += 2 * list_trainable()
        sizes = (tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)
        self._space[disk_budget.CHECKPOINT_BYTES] = sum(sizes)


def _count_bytes(groups: Sequence[Group]) -> int:
    return sum(group.nbytes for group in groups)
