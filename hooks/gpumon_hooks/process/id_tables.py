"""Tables keyed by `id`, for the job's objects, whose `__hash__` and `__eq__` the hooks must not call."""

from __future__ import annotations

import _weakref


def create_reference[T, E](value: T, table: dict[int, E]) -> _weakref.ReferenceType[T]:
    """Returns a weak reference to store in the entry of `value`. It removes that entry before the id can be reused."""
    value_id, remove_entry = id(value), table.pop
    return _weakref.ref(value, lambda _: remove_entry(value_id, None))
