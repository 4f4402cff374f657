"""Jobs that update their weights without torch.optim. A step then runs from a backward pass to the next module call.

A backward pass is not necessarily for training, so such a step fails only if it leaves the weights non-finite.
"""

from __future__ import annotations

from typing import Any

from gpumon_hooks.formats import tape
from gpumon_hooks.settings import config
from gpumon_hooks.training import numerics, progress
from gpumon_hooks.training.finite_check import update_check
from gpumon_hooks.training.metrics import layer_sampling
from gpumon_hooks.training.tape import sites, weights
from gpumon_hooks.training.tape.recorder import recorder_slot
from gpumon_hooks.training.thread_state import ThreadSlot

# The update that began at this thread's last backward pass.
pending_update_slot: ThreadSlot[update_check.Update] = ThreadSlot()


class _ManualOptimizer:
    """The part of torch.optim.Optimizer's interface that the finite check uses."""

    def __init__(self) -> None:
        self.state: dict[object, object] = {}
        # Cleared for the life of the process when the job creates or steps a torch optimizer.
        self.is_enabled = True

    @property
    def param_groups(self) -> list[dict[str, object]]:
        return [{"params": weights.list_trainable()}]


_ManualOptimizer.__name__ = "the job's own code"
_optimizer: Any = _ManualOptimizer()


def register_optimizer() -> None:
    _optimizer.is_enabled, pending_update_slot.local.value = False, None


def start_update() -> None:
    if _optimizer.is_enabled and config.records_calls and numerics.get_gradients(_optimizer):
        pending = pending_update_slot.local.value
        if pending is None or pending.facts is None:
            pending_update_slot.local.value = update_check.get_current_check().before_update(
                _optimizer, sites.find_site(tape.STEP), None
            )


def end_step() -> None:
    if (update := pending_update_slot.local.value) is None:
        return
    has_nonfinite_weights = update.facts is not None and any(
        map(numerics.find_nonfinite, numerics.get_weights(_optimizer))
    )
    if (
        update.facts is not None
        and not has_nonfinite_weights
        and any(map(numerics.find_nonfinite, numerics.get_gradients(_optimizer)))
    ):
        return  # The non-finite gradients are still accumulating, and may be applied later.
    pending_update_slot.local.value = None
    try:
        update_check.get_current_check().after_update(update, _optimizer)
        layer_sampling.after_update()
    finally:
        progress.count_step()
        if recorder_slot.local.value is not None:
            recorder_slot.local.value.end_step()
