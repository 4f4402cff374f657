"""Records where CUDA was first used and where the process then forked. A forked child cannot use CUDA again."""

from __future__ import annotations

import os
import sys

from gpumon_hooks.formats import frames
from gpumon_hooks.process.guard import guarded


class _CudaUsage:
    """Survives forks. Each dict has `how` CUDA was used and the `used` stack, and after a fork the `forked` stack."""

    def __init__(self) -> None:
        self.first_use: dict[str, object] | None = None
        # Set in the parent just before each fork.
        self.last_fork: dict[str, object] | None = None
        # Set only in a child that was forked after CUDA was used.
        self.inherited: dict[str, object] | None = None


state = _CudaUsage()


def record_initialisation() -> None:
    state.first_use = {"how": "initialised", "used": _get_stack()}


def record_probe() -> None:
    """torch.cuda.is_available() initialises the driver, which also breaks CUDA in a later fork, unless it uses NVML."""
    if state.first_use is None and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        state.first_use = {"how": "started by torch.cuda.is_available()", "used": _get_stack()}


def _record_fork() -> None:
    state.last_fork = state.inherited or (state.first_use and state.first_use | {"forked": _get_stack()})


def _inherit_in_child() -> None:
    state.inherited = state.last_fork


def _get_stack() -> list[frames.Frame]:
    return frames.extract_stack(sys._getframe())[-30:]


os.register_at_fork(before=guarded(_record_fork), after_in_child=_inherit_in_child)
