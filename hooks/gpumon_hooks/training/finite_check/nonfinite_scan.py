"""Scans the data that live frames hold, such as rollout and replay buffers, for NaN. It runs only after a failure."""

from __future__ import annotations

import sys
import time
import types
from collections import deque
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from gpumon_hooks.formats import frames

_TIMEOUT_SECONDS, _MAX_DEPTH, _MAX_MEMBERS, _MAX_ELEMENTS = 0.5, 3, 200, 1 << 26
# The scan allocates temporaries, and a GPU may be nearly full.
_MAX_DEVICE_ELEMENTS = 1 << 20
_MAX_RESULTS = 3
# The finite check covers weights, and code objects hold no data.
_SKIPPED_TYPES = (torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType)


def find_nonfinite_data(live_frames: Sequence[types.FrameType]) -> list[str]:
    """Sorts the arrays by their share of non-finite values.

    NaN spreads, so the smallest share is nearest the source.
    """
    matches = [match for path, array in _find_arrays(live_frames) if (match := _inspect_array(path, array))]
    return [text for _, text in sorted(matches)[:_MAX_RESULTS]]


def _find_arrays(live_frames: Sequence[types.FrameType]) -> Iterator[tuple[str, object]]:
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    job_frames = [
        frame for frame in live_frames if frames.get_owner(frame.f_code.co_filename) in (frames.USER, frames.LIBRARY)
    ]
    queue = deque((name, value, 0) for frame in reversed(job_frames) for name, value in list(frame.f_locals.items()))
    seen_ids, deadline = set(), time.monotonic() + _TIMEOUT_SECONDS
    while queue and time.monotonic() < deadline:
        path, value, depth = queue.popleft()
        value_type = type(value)
        if id(value) in seen_ids or issubclass(value_type, _SKIPPED_TYPES):
            continue
        seen_ids.add(id(value))
        if value_type is ndarray or value_type is torch.Tensor:
            yield path, value
        elif depth < _MAX_DEPTH:
            queue += [(path + accessor, member, depth + 1) for accessor, member in _list_members(value)]


def _list_members(value: Any) -> list[tuple[str, object]]:
    """Runs none of the job's code: no properties and no iterators."""
    if type(value) in (list, tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value[:_MAX_MEMBERS])]
    try:
        names = value if type(value) is dict else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    template = "[{!r}]" if names is value else ".{}"
    return [(template.format(name), item) for name, item in list(names.items()) if type(name) is str][:_MAX_MEMBERS]


def _inspect_array(path: str, array: Any) -> tuple[float, str] | None:
    if isinstance(array, torch.Tensor):
        is_data = array.is_floating_point() and array.itemsize > 1 and not array.requires_grad
        is_dense = array.layout is torch.strided and not (array.is_nested or array.is_meta)
        size = array.numel() if is_data and is_dense and array.untyped_storage().nbytes() else 0
        size = size if array.is_cpu or size <= _MAX_DEVICE_ELEMENTS else 0
        library: ModuleType = torch
    else:
        size, library = array.size if array.dtype.kind == "f" else 0, sys.modules["numpy"]
    # Negative infinity is ignored, because masks use it.
    if not 1 < size <= _MAX_ELEMENTS or not (
        count := int((nonfinite_mask := library.isnan(array) | (array == float("inf"))).sum())
    ):
        return None
    element = library.argwhere(nonfinite_mask)[0].tolist()
    value = "NaN" if library.isnan(array[tuple(element)]) else "inf"
    others = f", and {count - 1} more of its {size} values" if count > 1 else ""
    return count / size, f"{path}{element} is {value}{others}"
