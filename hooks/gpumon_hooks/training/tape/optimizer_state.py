"""Encodes an optimizer's settings and state as tape values, again only when they have changed."""

from __future__ import annotations

import gc
from itertools import chain

import torch

from gpumon_hooks.formats import tape
from gpumon_hooks.training.tape import values, weights


class OptimizerState:
    def __init__(self) -> None:
        self._tensors: tuple[weights.Group, values.Encoded] | None = None
        self._state_ids: list[int] | None = None
        self._settings = values.marshal_value(None)
        # The settings are kept alive in `_held_settings`, so that their ids are not reused.
        self._setting_ids: list[int] | None = None
        self._held_settings: list[dict[str, object]] = []

    def encode_state(self, optimizer: torch.optim.Optimizer) -> tuple[weights.Group, values.Encoded]:
        """Returns the group of the state's tensors, and [parameter, name, value] for each entry of the state."""
        ids = list(map(id, gc.get_referents(*optimizer.state.values())))
        if self._tensors is None or ids != self._state_ids or not self._tensors[0].is_current():
            current = [item for entries in optimizer.state.values() for item in entries.values()]
            group = weights.Group(tape.OPTIMIZER_STATE, [item for item in current if isinstance(item, torch.Tensor)])
            layout = [
                ("tuple", weights.register_tensor(weight)[1], str(name), _encode_state_value(value, group))
                for weight, entries in optimizer.state.items()
                if isinstance(weight, torch.Tensor)
                for name, value in entries.items()
            ]
            # A counter stored as a Python number could reuse the id of its old value, so such a state is never cached.
            self._state_ids = ids if len(group.references) == len(current) else None
            self._tensors = group, values.marshal_value(("list", *layout))
        return self._tensors

    def encode_settings(self, optimizer: torch.optim.Optimizer, segment: values.TapeWriter) -> values.Encoded:
        ids = list(map(id, chain.from_iterable(map(dict.values, optimizer.param_groups))))
        if ids != self._setting_ids:
            groups = [group.copy() for group in optimizer.param_groups]
            for group in groups:
                del group["params"]
            self._settings = values.marshal_value(values.encode(groups, segment))
            is_fixed = all(map(_is_immutable, chain.from_iterable(map(dict.values, groups))))
            self._setting_ids, self._held_settings = (ids, groups) if is_fixed else (None, [])
        return self._settings


def _is_immutable(value: object) -> bool:
    return values.PRIMITIVE_TYPES.issuperset(map(type, value if type(value) is tuple else (value,)))


def _encode_state_value(value: object, group: weights.Group) -> object:
    if id(value) in group.references:
        return group.references[id(value)][1]
    value_type = type(value)
    return (
        value
        if value_type in values.PRIMITIVE_TYPES
        else ("missing", f"optimizer state that is a {value_type.__name__}")
    )
