"""Maps each tensor that a DataLoader yields to the dataset samples that it holds."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch

from gpumon_hooks.process import id_tables
from gpumon_hooks.training import process_state


class Origin(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    field: str
    samples: list[int] | None


_origins: dict[int, Origin] = process_state.create_table()
# Takes the tensor's id.
get_origin = _origins.get


def set_origin(tensor: torch.Tensor, field: str, samples: list[int] | None) -> None:
    _origins[id(tensor)] = Origin(id_tables.create_reference(tensor, _origins), field, samples)


def clear_origins() -> None:
    _origins.clear()
