"""Shared memory that a device copies tensors into, and that the monitor holds open.

A ticket, a unique 64-bit marker, is copied after each tensor on the same stream. If the ticket is present, the tensor's
bytes are complete, even if the device or the process has since failed.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os

import torch

from gpumon_hooks.formats import mmap_log
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import report_notice
from gpumon_hooks.training import process_state
from gpumon_hooks.training.cuda import cuda_backend

Location = tuple[str, int, int]

_CLOSE_ON_EXEC = 1
_ALIGNMENT = 64
_MIN_BLOCK_BYTES = 1 << 20
_MAX_TEMPORARY_BYTES = 16 << 20
# Far from any value that an earlier batch could have left at a ticket's offset.
_FIRST_TICKET, _TICKET_COUNT = 0x6770756D6F6E0000, 1 << 15

_ticket_counter = itertools.count()
_tickets: dict[torch.device, torch.Tensor] = process_state.create_table()
# Never released: a copy may be in progress, and freeing pinned memory after a device fault aborts the process.
_blocks: list[_Block] = []


class _Block:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.name = f"{channel.process}.memory{len(_blocks)}"
        self.size = nbytes + -nbytes % mmap.PAGESIZE
        descriptor = _create_memfd()
        try:
            os.posix_fallocate(descriptor, 0, self.size)
            self.memory = mmap.mmap(descriptor, self.size)
            channel.send_descriptor(descriptor, "shared_memory", name=self.name)
        finally:
            os.close(descriptor)
        with torch.inference_mode(False):
            self.shared = self.target = torch.frombuffer(self.memory, dtype=torch.uint8)
            if not cuda_backend.pin_memory(self.shared.data_ptr(), self.size, device):
                report_notice(
                    "CUDA would not pin shared memory, so a segfault or a kill loses the tensors produced on the GPU"
                )
                self.target = torch.zeros(self.size, dtype=torch.uint8, device="cpu", pin_memory=True)
                # Leaked, because interpreter shutdown would free it even though `_blocks` holds it.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.target))
        self.words = self.target.view(torch.int64)
        _blocks.append(self)


class Staging:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self.clear()

    def clear(self) -> None:
        self._current = self._offset = self.used = 0

    def put(self, tensor: torch.Tensor) -> Location:
        nbytes = tensor.nbytes
        block, offset = self._reserve(mmap_log.get_ticket_offset(0, nbytes) + mmap_log.TICKET.size, tensor.device)
        target = block.target[offset : offset + nbytes].view(tensor.dtype).view(tensor.shape)
        source = tensor.detach()
        if source.is_contiguous() or nbytes <= _MAX_TEMPORARY_BYTES:
            target.copy_(source, non_blocking=True)
        else:
            rows = max(1, len(source) * _MAX_TEMPORARY_BYTES // nbytes)
            for part_target, part in zip(target.split(rows), source.split(rows), strict=True):
                part_target.copy_(part, non_blocking=True)
        number = next(_ticket_counter) % _TICKET_COUNT
        slot = block.words[mmap_log.get_ticket_offset(offset, nbytes) // mmap_log.TICKET.size]
        slot.zero_()
        slot.copy_(_get_device_tickets(tensor.device)[number], non_blocking=True)
        return block.name, offset, _FIRST_TICKET + number

    def read(self, location: Location, nbytes: int) -> torch.Tensor | None:
        """Returns the bytes at `location`, or None if the copy is not complete."""
        name, offset, ticket = location
        block = next(block for block in self._blocks if block.name == name)
        is_complete = int(block.words[mmap_log.get_ticket_offset(offset, nbytes) // mmap_log.TICKET.size]) == ticket
        return block.target[offset : offset + nbytes] if is_complete else None

    def publish(self) -> None:
        """Copies the blocks that fell back to private pinned memory to the memory that the monitor shares."""
        for block in self._blocks:
            if block.target is not block.shared:
                block.shared.copy_(block.target)

    def _reserve(self, nbytes: int, device: torch.device) -> tuple[_Block, int]:
        nbytes += -nbytes % _ALIGNMENT
        while self._current < len(self._blocks) and self._offset + nbytes > self._blocks[self._current].size:
            self._current, self._offset = self._current + 1, 0
        if self._current == len(self._blocks):
            # Doubling keeps the total in proportion when batches keep growing.
            self._blocks.append(
                _Block(max(nbytes, _MIN_BLOCK_BYTES, sum(block.size for block in self._blocks)), device)
            )
        offset = self._offset
        self._offset += nbytes
        self.used += nbytes
        return self._blocks[self._current], offset


def _create_memfd() -> int:
    """Not os.memfd_create, which Pythons built against an old C library, such as conda's, lack."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"gpumon", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _get_device_tickets(device: torch.device) -> torch.Tensor:
    if device not in _tickets:
        # The offset is added afterwards: arange computes its length in floating point, which is inexact at that
        # magnitude.
        _tickets[device] = torch.arange(_TICKET_COUNT, device=device) + _FIRST_TICKET
    return _tickets[device]
