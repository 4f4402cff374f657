"""Maps each storage that holds NaN or infinity to the op or input that produced those values."""

from __future__ import annotations

import dataclasses
import itertools

import torch

from gpumon_hooks.training import numerics
from gpumon_replay.analysis.finding import Finding

_order_counter = itertools.count()


@dataclasses.dataclass
class Origin:
    finding: Finding
    # A literal infinity, such as a mask, is intentional. It is blamed only if there is no other origin.
    is_intentional: bool = False
    order: int = dataclasses.field(default_factory=lambda: next(_order_counter))


class OriginTable:
    """Keyed by address, so that views share an origin. An entry is valid only while its tensor is non-finite."""

    def __init__(self) -> None:
        self._by_address: dict[int, Origin | None] = {}

    def set(self, tensor: torch.Tensor, origin: Origin | None) -> None:
        self._by_address[_get_storage_address(tensor)] = origin

    def get(self, tensor: torch.Tensor) -> Origin | None:
        return self._by_address.get(_get_storage_address(tensor))


def select_earliest(origins: list[Origin | None]) -> Origin | None:
    known_origins = [origin for origin in origins if origin is not None]
    return min(known_origins, key=lambda origin: (origin.is_intentional, origin.order), default=None)


def _get_storage_address(tensor: torch.Tensor) -> int:
    part = numerics.get_dense_part(tensor)
    return 0 if part is None else part.untyped_storage().data_ptr()
