"""The states of the random generators, as bytes."""

from __future__ import annotations

import functools
import random
import struct
import sys
from typing import Any

import torch

from gpumon_hooks.training.cuda import cuda_backend
from gpumon_hooks.training.tape import store

# A Mersenne Twister: 624 words and a position. CPython puts the position first, and NumPy last.
PYTHON_STATE, NUMPY_STATE = struct.Struct("=i624I"), struct.Struct("=624Ii")
NON_TORCH_GENERATORS = "python", "numpy"
_UNREADABLE = memoryview(b"")


def read_torch_states() -> dict[str, torch.Tensor]:
    states = {"cpu": torch.default_generator.get_state()}
    for index in cuda_backend.get_active_devices():
        states[f"cuda:{index}"] = torch.cuda.default_generators[index].get_state()
    return states


def read_non_torch_states() -> tuple[bytes, bytes]:
    """Reads the states of NON_TORCH_GENERATORS from their memory, which is 20 times faster than their APIs."""
    legacy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return _view_python_state().tobytes(), b"" if legacy is None else _view_numpy_state(legacy._bit_generator).tobytes()


@functools.cache
def _view_python_state() -> memoryview:
    view = store.view_memory(id(random._inst) + object.__basicsize__, PYTHON_STATE.size)
    position, *words = PYTHON_STATE.unpack(view)
    return view if (*words, position) == random.getstate()[1] else _UNREADABLE


@functools.lru_cache(maxsize=1)
def _view_numpy_state(generator: Any) -> memoryview:
    is_twister = type(generator).__name__ == "MT19937"
    return store.view_memory(generator.ctypes.state_address, NUMPY_STATE.size) if is_twister else _UNREADABLE
