"""Where an op ran: its lines, its module, and the batch that it worked on."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

import torch

from gpumon_hooks.formats import frames
from gpumon_hooks.training.tape import sites

if TYPE_CHECKING:
    from gpumon_hooks.formats.frames import Frame

_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Batch(NamedTuple):
    samples: list[int]
    tensors: list[object]
    # After the rows are reordered, only a row's contents identify its sample.
    is_reordered: bool = False

    def get_sample_at(self, shape: Sequence[int], element: Sequence[int]) -> int | None:
        """Returns the sample of `element`, if the first dimension of `shape` is the only one of the batch size."""
        batch_size = len(self.samples)
        if batch_size == 1 or self.is_reordered:
            return self.samples[0] if batch_size == 1 else None
        return self.samples[element[0]] if shape and shape[0] == batch_size and batch_size not in shape[1:] else None

    def find_sample_in(self, tensor: torch.Tensor, flat_index: int) -> int | None:
        """Returns the sample at `flat_index`, if `tensor` is a reshaped tensor of this batch."""
        for batch_tensor in self.tensors:
            if (
                isinstance(batch_tensor, torch.Tensor)
                and batch_tensor.shape[:1] == (len(self.samples),)
                and len(self.samples) not in batch_tensor.shape[1:]
                and batch_tensor.numel() == tensor.numel()
                and torch.equal(batch_tensor.flatten().to(tensor), tensor.flatten())
            ):
                return self.samples[flat_index * len(self.samples) // tensor.numel()]
        return None

    def find_samples_with_value(self, value: float) -> list[int]:
        rows = set()
        for tensor in self.tensors:
            if isinstance(tensor, torch.Tensor) and tensor.dim() and len(tensor) == len(self.samples):
                rows |= set((tensor == value).reshape(len(tensor), -1).any(1).nonzero().flatten().tolist())
        return [self.samples[row] for row in sorted(rows)]


class CallContext(NamedTuple):
    """The recorded call that is being played."""

    frames: list[Frame]
    batch: Batch | None


class Location(NamedTuple):
    frames: list[Frame]
    # The outermost module being called, and the innermost.
    modules: tuple[torch.nn.Module, torch.nn.Module] | None
    batch: Batch | None

    def get_module_name(self) -> str | None:
        if self.modules is None:
            return None
        outermost, innermost = self.modules
        return next((name for name, module in outermost.named_modules() if module is innermost), None) or None

    def get_operand_texts(self) -> list[str]:
        """Returns the source text of both operands, if the blamed expression is a binary operation."""
        frame = frames.find_blamed(self.frames)
        if frame is None or frame is not self.frames[-1] or len(frame) < 4 or frame[3] is None:
            return []
        first_line, last_line, start_column, end_column = frame[3]
        lines = [linecache.getline(frame[0], number).encode() for number in range(first_line, last_line + 1)]
        lines[-1] = lines[-1][:end_column]
        try:
            node = ast.parse(b"(" + b"".join(lines)[start_column:] + b")", mode="eval").body
        except (SyntaxError, ValueError):
            return []
        if isinstance(node, ast.BinOp):
            return [ast.unparse(node.left), ast.unparse(node.right)]
        return []


def get_current_location(call: CallContext, live_frames: Iterator[FrameType] | None = None) -> Location:
    """The frames are those of the recorded `call`, then those of the job's code that is running inside it."""
    inner_frames, modules = [], []
    for frame in live_frames or iterate_running_frames():
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif sites.owners[frame.f_code.co_filename] in (frames.USER, frames.LIBRARY):
            inner_frames.append(sites.describe_frame(frame))
    return Location([*call.frames, *reversed(inner_frames)], (modules[-1], modules[0]) if modules else None, call.batch)


def iterate_running_frames() -> Iterator[FrameType]:
    """Yields the caller's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
