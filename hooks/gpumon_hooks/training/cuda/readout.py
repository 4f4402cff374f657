"""Asynchronous copies of scalars from the device to the host."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from gpumon_hooks.training.cuda.staging import Location, Staging

_RING_BYTES = 1 << 20
_get_item, _is_cuda = operator.methodcaller("item"), operator.attrgetter("is_cuda")


class ReadoutBuffer:
    """A ring buffer for one thread's readouts. A readout that is overwritten before it is read never completes."""

    def __init__(self) -> None:
        self.staging = Staging()

    def enqueue(self, tensor: torch.Tensor) -> Location:
        if self.staging.used + tensor.nbytes > _RING_BYTES // 2:
            self.staging.clear()
        return self.staging.put(tensor)


class Readout:
    """Reads the values of 0-dimensional tensors, with at most one synchronization."""

    def __init__(self, scalars: Sequence[torch.Tensor], readout_buffer: ReadoutBuffer, wait: bool) -> None:
        self._values: list[float] | None = None
        if not any(map(_is_cuda, scalars)):
            self._values = list(map(_get_item, scalars))
            return
        device = next(filter(_is_cuda, scalars)).device
        packed = torch.stack([scalar.to(device, non_blocking=True) for scalar in scalars]).double()
        if wait:
            self._values = packed.tolist()
        else:
            self._staging, self._nbytes, self._location = (
                readout_buffer.staging,
                packed.nbytes,
                readout_buffer.enqueue(packed),
            )

    def get_values(self) -> list[float] | None:
        """Returns None while the copy is in progress."""
        if self._values is None and (data := self._staging.read(self._location, self._nbytes)) is not None:
            self._values = data.view(torch.float64).tolist()
        return self._values
