"""Checks one optimizer's weights after each of its updates."""

from __future__ import annotations

import math
import mmap
from operator import attrgetter

import torch

from gpumon_hooks.training import numerics
from gpumon_hooks.training.cuda.readout import Readout, ReadoutBuffer
from gpumon_hooks.training.tape import store

_MAX_GATHERED_BYTES = 4 << 20
_requires_grad = attrgetter("requires_grad")


class WeightCheck:
    def __init__(self, optimizer: torch.optim.Optimizer, readout_buffer: ReadoutBuffer) -> None:
        # Some weights start with infinities in them, such as a CRF's forbidden transitions.
        parts = {
            id(weight): part
            for weight in numerics.get_weights(optimizer)
            for part in numerics.get_dense_parts([weight])
        }
        self._weight_ids = list(parts)
        self._max_magnitudes = Readout(
            numerics.compute_max_magnitudes(list(parts.values())), readout_buffer, wait=False
        )
        self._initially_nonfinite: dict[int, float] | None = None
        self._layout: store.Layout | None = None
        self._host: _HostMemory | None = None

    def get_checked_weights(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Returns the weights that an update may make non-finite."""
        if self._initially_nonfinite is None and (largest := self._max_magnitudes.get_values()) is not None:
            pairs = zip(self._weight_ids, largest, strict=True)
            self._initially_nonfinite = {weight_id: value for weight_id, value in pairs if not math.isfinite(value)}
        weights = list(filter(_requires_grad, numerics.get_weights(optimizer)))
        return [weight for weight in weights if not self._is_exempt(weight)] if self._initially_nonfinite else weights

    def _is_exempt(self, weight: torch.Tensor) -> bool:
        """An initial infinity is a mask. An initial NaN is harmless while nothing uses the weight."""
        initial = (self._initially_nonfinite or {}).get(id(weight), 0.0)
        return math.isinf(initial) or (math.isnan(initial) and weight.grad is None)

    def compute_norms(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Returns scalars that are finite only if the weights are finite."""
        weights = self.get_checked_weights(optimizer)
        if (layout := _get_layout(weights)) != self._layout:
            is_plain = layout is not None and all(map(_is_dense_on_host, weights))
            self._layout, self._host = layout, _HostMemory(*layout) if layout is not None and is_plain else None
        return self._host.compute_squared_norms() if self._host else numerics.compute_norms(weights)


class _HostMemory:
    """Reads float32 weights by their addresses, which is several times cheaper than having torch flatten them."""

    def __init__(self, addresses: list[int], sizes: list[int]) -> None:
        self._small: list[memoryview] = []
        self._vectors: list[torch.Tensor] = []
        gathered_bytes = 0
        for view in map(store.view_memory, addresses, sizes):
            if len(view) <= numerics.MAX_GATHER_BYTES and gathered_bytes < _MAX_GATHERED_BYTES:
                self._small.append(view)
                gathered_bytes += len(view)
            else:
                self._vectors.append(torch.frombuffer(view, dtype=torch.float32))
        if gathered_bytes:
            self._scratch = mmap.mmap(-1, gathered_bytes, mmap.MAP_PRIVATE)
            self._vectors.append(torch.frombuffer(self._scratch, dtype=torch.float32))

    def compute_squared_norms(self) -> list[torch.Tensor]:
        if self._small:
            self._scratch.seek(0)
            sum(map(self._scratch.write, self._small))
        return list(map(torch.Tensor.dot, self._vectors, self._vectors))


def _get_layout(weights: list[torch.Tensor]) -> store.Layout | None:
    if not weights or not numerics.PLAIN_TENSORS.issuperset(map(type, weights)) or weights[0].is_cuda:
        return None
    try:
        return store.get_layout(weights)
    except RuntimeError:  # A weight is sparse.
        return None


def _is_dense_on_host(weight: torch.Tensor) -> bool:
    form = store.get_form(weight)
    # BLAS counts elements in 32 bits.
    return (
        form is not None and store.is_row_major(weight) and weight.dtype is torch.float32 and 0 < form.nbytes < 1 << 32
    )
