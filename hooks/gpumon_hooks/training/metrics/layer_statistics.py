"""The statistics of one layer's tensors. They are reduced on the device and combined on the host."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import islice

import torch

# Bounds the temporary memory, and keeps a count exact in float32.
_PIECE_ELEMENTS = 1 << 21
_SCALARS_PER_PIECE = 5
# The number of elements of each weight that are copied to measure its update. A full copy could run the job out of
# memory.
_SAMPLED_ELEMENTS = 4096

_thread = threading.local()


class LayerStatistics:
    """The caller copies `scalars` to the host.

    `build_row` turns their values into the numeric part of a "layers" row.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.dtype = str(tensors[0].dtype).removeprefix("torch.")
        self.element_count = sum(map(torch.Tensor.numel, tensors))
        self.scalars = [
            scalar for tensor in tensors for piece in _split_tensor(tensor.detach()) for scalar in _reduce_piece(piece)
        ]
        self._piece_count = len(self.scalars) // _SCALARS_PER_PIECE
        self._before: torch.Tensor | None = None
        self._has_update_ratio = False

    def before_update(self, weights: Sequence[torch.Tensor]) -> None:
        self._before = _sample_elements(weights)

    def after_update(self, weights: Sequence[torch.Tensor]) -> None:
        before, after = self._before, _sample_elements(weights) if weights else None
        if before is not None and after is not None and (before.shape, before.device) == (after.shape, after.device):
            self.scalars.append(torch.linalg.vector_norm(after - before) / torch.linalg.vector_norm(before))
            self._has_update_ratio = True
        self._before = None

    def build_row(self, values: Iterator[float]) -> tuple[object, ...]:
        numbers = list(islice(values, self._piece_count * _SCALARS_PER_PIECE))
        lows, highs, norms, nonzero, finite_nonzero = (
            numbers[index::_SCALARS_PER_PIECE] for index in range(_SCALARS_PER_PIECE)
        )
        ratio = next(values) if self._has_update_ratio else math.nan
        lowest, highest, norm = min(lows), max(highs), math.hypot(*norms)
        return (
            self.dtype,
            self.element_count,
            int(sum(nonzero) - sum(finite_nonzero)),
            self.element_count - int(sum(nonzero)),
            lowest,
            highest,
            norm if math.isfinite(norm) else max(-lowest, highest),
            ratio if math.isfinite(ratio) else None,
        )


def _split_tensor(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= _PIECE_ELEMENTS:
        yield tensor
    elif rows := len(tensor) * _PIECE_ELEMENTS // tensor.numel():
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from _split_tensor(row)


def _reduce_piece(piece: torch.Tensor) -> tuple[torch.Tensor, ...]:
    finite = torch.nan_to_num(piece, 0.0, 0.0, 0.0, out=_get_scratch(piece) if piece.is_cpu else None)
    norm = torch.linalg.vector_norm(finite, dtype=torch.promote_types(piece.dtype, torch.float32))
    return *torch.aminmax(finite), norm, piece.count_nonzero(), finite.count_nonzero()


def _get_scratch(piece: torch.Tensor) -> torch.Tensor:
    """A fresh temporary for each piece would fragment the C heap, between the scalars, by the size of the model."""
    if getattr(_thread, "scratch", None) is None or len(_thread.scratch) < piece.nbytes:
        with torch.inference_mode(False):
            _thread.scratch = torch.empty(piece.nbytes, dtype=torch.uint8, device="cpu")
    scratch: torch.Tensor = _thread.scratch
    return scratch[: piece.nbytes].view(piece.dtype).view(piece.shape)


def _sample_elements(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    parts = []
    for weight in weights:
        flat = weight.detach().reshape(-1) if weight.is_contiguous() else next(_split_tensor(weight.detach())).flatten()
        # An odd stride avoids sampling a single column.
        parts.append(flat[:: len(flat) // _SAMPLED_ELEMENTS | 1].to(weights[0].device, torch.float32))
    return torch.cat(parts)
