"""Owns the training hooks' state that is valid for one process and one attach.

Each layer defines the types of its own state and registers the state here. `reset_all` runs when the hooks are
installed, and in a forked child, which must never write to the mappings that it inherits.
"""

from __future__ import annotations

from collections.abc import Callable

_reset_callbacks: list[Callable[[], None]] = []


class ProcessState:
    """A subclass sets its attributes in `reset`. The object is reset in place, so importers may hold it."""

    def __init__(self) -> None:
        self.reset()
        _reset_callbacks.append(self.reset)

    def reset(self) -> None:
        raise NotImplementedError


def create_table[K, V]() -> dict[K, V]:
    """Returns a dict that `reset_all` clears. Hot paths read it as a global, without an attribute lookup."""
    table: dict[K, V] = {}
    _reset_callbacks.append(table.clear)
    return table


def reset_all() -> None:
    for reset in _reset_callbacks:
        reset()
