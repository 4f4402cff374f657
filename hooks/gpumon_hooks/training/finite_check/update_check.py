"""The finite check: tests the losses and gradients before every update, and the weights after it.

An update fails if it leaves NaN or infinity in the weights, or follows a non-finite loss. If an optimizer receives
non-finite gradients and skips them, the result is a warning.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from gpumon_hooks.formats import events, tape
from gpumon_hooks.process import exceptions, lifecycle
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import guarded
from gpumon_hooks.settings import config
from gpumon_hooks.training import numerics, progress, thread_state
from gpumon_hooks.training.cuda import cuda_backend
from gpumon_hooks.training.cuda.readout import Readout, ReadoutBuffer
from gpumon_hooks.training.finite_check import failure_context
from gpumon_hooks.training.finite_check.weight_check import WeightCheck
from gpumon_hooks.training.metrics import layer_sampling
from gpumon_hooks.training.metrics.step_report import StepReport
from gpumon_hooks.training.tape import sites
from gpumon_hooks.training.tape.segment import Position
from gpumon_hooks.training.thread_state import ThreadSlot

_MAX_LOSSES = 1024
_MAX_PENDING = 256
_MAX_WARNINGS = 3
# GradScaler halves its scale at each overflow. Gradients that still overflow at this scale will never be finite.
_MIN_LOSS_SCALE, _MAX_SKIP_COUNT = 2.0**-10, 10


class Update:
    """The state of one optimizer step's check."""

    weight_readout: Readout | None = None
    # Whether `before_update` returned before the readout completed, so that the gradients can no longer be inspected.
    is_late = True
    is_captured = False
    # Filled in once the loss or the gradients have proved non-finite.
    facts: dict[str, Any] | None = None
    # These are set once `poll_values` returns True. Finite gradients count as non-finite here if their norm overflowed.
    losses: list[float]
    gradient_norm: float | None = None
    has_nonfinite_loss = has_nonfinite_gradients = is_skipped = False
    loss_scale: float | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        site: sites.Site,
        readout: Readout,
        boundaries: tuple[int, ...],
        uses_losses: bool,
    ) -> None:
        """`boundaries` splits the values of `readout` into sections.

        They are the losses, the norms, the norms before clipping, the loss scale, and a fused optimizer's `found_inf`
        and `grad_scale`. `uses_losses` is false if zero_grad was called after the losses, which then may not have
        contributed to the gradients.
        """
        self.optimizer, self.site = weakref.ref(optimizer), site
        self.is_fused = "found_inf" in vars(optimizer)  # GradScaler sets it on a fused optimizer.
        self._readout, self._boundaries, self._uses_losses = readout, boundaries, uses_losses
        self.mark = failure_context.get_tape_mark()
        self.time, self.seconds = time.time(), thread_state.thread.timer.get_totals()
        self.step = self.mark.step

    def poll_values(self) -> bool:
        if self.gradient_norm is None and (values := self._readout.get_values()) is not None:
            loss_end, norm_end, clipped_end, scale_end = self._boundaries
            is_skipped, scale = values[scale_end:] or (False, 1)  # A fused optimizer skips for GradScaler.
            norm = math.hypot(*values[loss_end:norm_end]) / (scale or math.nan)
            self.losses, self.is_skipped = values[:loss_end], bool(is_skipped)
            self.has_nonfinite_loss = self._uses_losses and not (is_skipped or all(map(math.isfinite, self.losses)))
            self.has_nonfinite_gradients = not (is_skipped or math.isfinite(norm))
            self.loss_scale = values[clipped_end] if scale_end > clipped_end else None
            # Report the norm before clipping, since clipping would hide its growth.
            self.gradient_norm = max(norm, math.hypot(*values[norm_end:clipped_end]))
        return self.gradient_norm is not None


class FiniteCheck:
    """One thread's finite check. On a GPU, an update is evaluated as soon as its readouts complete."""

    def __init__(self) -> None:
        self.readout_buffer = ReadoutBuffer()
        self.report = StepReport()
        self._losses: deque[torch.Tensor] = deque(maxlen=_MAX_LOSSES)
        self._are_losses_zeroed = False
        self._clipped_norms: deque[torch.Tensor] = deque(maxlen=_MAX_LOSSES)
        # The ids of the weights whose gradients were clipped last, and the tape position at that time.
        self._last_clip: tuple[set[int], Position | None] = set(), None
        self._loss_scale: list[torch.Tensor] = []
        self._pending: deque[Update] = deque(maxlen=_MAX_PENDING)
        self._weight_checks: weakref.WeakKeyDictionary[torch.optim.Optimizer, WeightCheck] = weakref.WeakKeyDictionary()
        self._warning_count = self._skip_count = 0
        self._has_failed = False

    def add_loss(self, loss: torch.Tensor) -> None:
        if self._are_losses_zeroed:
            self._losses.clear()  # The job has skipped that batch.
        self._losses.append(loss)
        self._are_losses_zeroed = False

    def handle_zero_grad(self) -> None:
        self._are_losses_zeroed = True
        self._clipped_norms.clear()

    def add_clipped_norm(
        self, norm: torch.Tensor, clipped_weights: Sequence[object], position: Position | None
    ) -> None:
        self._clipped_norms.append(norm)
        self._last_clip = set(map(id, clipped_weights)), position

    def set_loss_scale(self, scale: torch.Tensor) -> None:
        self._loss_scale = [scale.reshape(())]

    def before_update(self, optimizer: torch.optim.Optimizer, site: sites.Site, position: Position | None) -> Update:
        """`position` is the current tape position, or None if an unrecorded call followed the last recorded one."""
        update = self._start_update(optimizer, site, position, wait=config.waits_for_device)
        self.process_pending()
        update.is_late = not update.poll_values()
        if update.is_fused and not update.is_late:
            self._count_fused_skip(update, optimizer)
        if (
            not update.is_late
            and (update.has_nonfinite_gradients or update.has_nonfinite_loss)
            and not self._has_failed
        ):
            facts = _describe_gradients(optimizer)
            update.facts = facts if update.has_nonfinite_loss or facts["gradients"]["bad"] else None
        is_failing = update.facts is not None and self._warning_count < _MAX_WARNINGS
        layer_sampling.before_update(optimizer, update.gradient_norm, is_failing)
        failure_context.snapshot_weights(urgent=is_failing)  # The weights are last known to be finite here.
        if config.stops_on_nan and update.facts is not None and not _is_manual(optimizer):
            self._report_nonfinite(
                optimizer, site, update.mark, update.losses, update.facts | {"stopped": True}, applied=True
            )
        return update

    def after_update(self, update: Update, optimizer: torch.optim.Optimizer) -> None:
        update.weight_readout = Readout(
            self._weight_checks[optimizer].compute_norms(optimizer), self.readout_buffer, wait=update.facts is not None
        )
        self._pending.append(update)
        self.process_pending()

    def check_captured_update(self, optimizer: torch.optim.Optimizer, site: sites.Site) -> None:
        """A CUDA graph has already applied the update. Synchronizing would cost the time that the graph saves."""
        update = self._start_update(optimizer, site, None, wait=False)
        update.is_captured, update.mark = True, update.mark._replace(recorder=None, serial=None)
        self.after_update(update, optimizer)

    def check_scaler_step(
        self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer, is_skipped: bool
    ) -> None:
        """GradScaler skips the optimizer on overflow, which is normal until the scale falls to `_MIN_LOSS_SCALE`."""
        if not is_skipped:
            self._skip_count = 0
            return
        self._skip_count += 1
        if (
            self._skip_count >= _MAX_SKIP_COUNT
            and not self._has_failed
            and (scale := scaler.get_scale()) <= _MIN_LOSS_SCALE
        ):
            losses = [float(loss) for loss in self._losses]
            self._report_skips(optimizer, sites.find_site(tape.STEP), failure_context.get_tape_mark(), losses, scale)
        self._losses.clear()
        self._clipped_norms.clear()

    def process_pending(self) -> None:
        while self._pending:
            update = self._pending[0]
            if not (
                update.poll_values()
                and update.weight_readout
                and (weight_norms := update.weight_readout.get_values()) is not None
            ):
                return
            self._pending.popleft()
            if (optimizer := update.optimizer()) is not None:
                self.report.add(optimizer, update)
                if update.is_late and update.is_fused:
                    self._count_fused_skip(update, optimizer)
                if not self._has_failed and (
                    update.has_nonfinite_loss or update.has_nonfinite_gradients or not math.isfinite(sum(weight_norms))
                ):
                    self._evaluate_update(update, optimizer, sum(weight_norms))

    def finish(self) -> None:
        """Waits for the last update's check, at the end of the thread."""
        if self._pending and cuda_backend.wait_for_devices() == cuda_backend.READY:
            self.process_pending()
        self.report.flush()

    def _start_update(
        self, optimizer: torch.optim.Optimizer, site: sites.Site, position: Position | None, wait: bool
    ) -> Update:
        update = Update(optimizer, site, *self._start_readout(optimizer, position, wait), not self._are_losses_zeroed)
        if optimizer not in self._weight_checks:
            self._weight_checks[optimizer] = WeightCheck(optimizer, self.readout_buffer)
        return update

    def _count_fused_skip(self, update: Update, optimizer: torch.optim.Optimizer) -> None:
        """GradScaler always calls a fused optimizer, which skips the update itself."""
        self._skip_count = self._skip_count + 1 if update.is_skipped else 0
        scale = math.inf if update.loss_scale is None else update.loss_scale
        if self._skip_count >= _MAX_SKIP_COUNT and not self._has_failed and scale <= _MIN_LOSS_SCALE:
            self._report_skips(optimizer, update.site, update.mark, update.losses, scale)

    def _report_skips(
        self,
        optimizer: torch.optim.Optimizer,
        site: sites.Site,
        mark: failure_context.TapeMark,
        losses: list[float],
        scale: float,
    ) -> None:
        facts = _describe_gradients(optimizer) | {"skips": self._skip_count, "scale": scale}
        failure_context.snapshot_weights(urgent=True)
        self._report_nonfinite(optimizer, site, mark, losses, facts, applied=True)

    def _start_readout(
        self, optimizer: torch.optim.Optimizer, position: Position | None, wait: bool
    ) -> tuple[Readout, tuple[int, ...]]:
        scalars = [*self._losses]
        self._losses.clear()
        loss_end, (clipped_weights, clip_position) = len(scalars), self._last_clip
        # Clipping has just computed the norm of every gradient, so it need not be computed again.
        if (
            position
            and position == clip_position
            and clipped_weights.issuperset(map(id, numerics.get_weights(optimizer)))
        ):
            scalars.append(self._clipped_norms[-1])
        else:
            scalars += numerics.compute_norms(numerics.get_gradients(optimizer))
        norm_end = len(scalars)
        scalars += self._clipped_norms
        clipped_end = len(scalars)
        scalars += self._loss_scale
        boundaries = loss_end, norm_end, clipped_end, len(scalars)
        self._clipped_norms.clear()
        self._loss_scale = []
        if isinstance(overflow := vars(optimizer).get("found_inf"), torch.Tensor):
            scale = vars(optimizer).get("grad_scale")
            scalars += overflow.reshape(()), overflow.new_ones(()) if scale is None else scale.reshape(())
        return Readout(scalars, self.readout_buffer, wait), boundaries

    def _evaluate_update(self, update: Update, optimizer: torch.optim.Optimizer, weight_norm: float) -> None:
        # After a late readout the gradients have been overwritten, so only their norm shows that they were non-finite.
        is_suspect = update.has_nonfinite_loss or update.has_nonfinite_gradients
        facts = update.facts or ({"gradients": None} if is_suspect and update.is_late else {})
        facts |= {"captured": True} if update.is_captured else {}
        if cuda_backend.wait_for_devices() == cuda_backend.LOST:
            # The weights can no longer be read. An infinite norm may be overflow, but NaN is proof.
            if math.isnan(weight_norm) or update.has_nonfinite_loss:
                self._report_nonfinite(
                    optimizer, update.site, update.mark, update.losses, facts | {"weights": None}, True
                )
            return
        weights = self._weight_checks[optimizer].get_checked_weights(optimizer)
        weight_defects = [defect for defect in map(numerics.find_nonfinite, weights) if defect]
        if not weight_defects and _is_manual(optimizer):
            self._warning_count += 1
            return
        if not weight_defects and update.facts is None and not update.has_nonfinite_loss:
            return  # Finite values so large that their norm overflowed.
        state = [value for values in optimizer.state.values() for _, value in tape.iterate_leaves(values, torch.Tensor)]
        applied = bool(weight_defects) or not update.has_nonfinite_gradients or any(map(numerics.find_nonfinite, state))
        facts |= {"weights": _summarize_defects(weight_defects, len(weights))}
        self._report_nonfinite(optimizer, update.site, update.mark, update.losses, facts, applied)

    def _report_nonfinite(
        self,
        optimizer: torch.optim.Optimizer,
        site: sites.Site,
        mark: failure_context.TapeMark,
        losses: list[float],
        facts: dict[str, Any],
        applied: bool,
    ) -> None:
        self._has_failed = applied
        self._warning_count += not applied
        if not applied and self._warning_count > _MAX_WARNINGS:
            return
        has_nonfinite_loss = not all(map(math.isfinite, losses))
        self.report.flush()
        channel.send(
            "nonfinite",
            stage="update" if "gradients" not in facts else "forward" if has_nonfinite_loss else "backward",
            applied=applied,
            thread=lifecycle.get_thread_name(),
            frames=[list(frame[:3]) for frame in site.frames],
            stacks=exceptions.get_other_stacks(),
            scene=failure_context.capture_update_context(mark, seal=applied) | {"by_hand": _is_manual(optimizer)},
            facts={**facts, "optimizer": type(optimizer).__name__, "losses": [events.number(loss) for loss in losses]},
        )
        if applied and config.stops_on_nan:
            raise SystemExit(1)  # Not os._exit: the job's finally blocks may want to save the weights.


check_slot: ThreadSlot[FiniteCheck] = ThreadSlot()


def flush_pending_checks() -> None:
    """Evaluate this thread's completed updates, and send their metrics."""
    if (check := check_slot.local.value) is not None:
        guarded(check.process_pending)()
        check.report.flush()


def get_current_check() -> FiniteCheck:
    if (check := check_slot.local.value) is None:
        progress.map_to_file()
        check = check_slot.local.value = FiniteCheck()
    return check


def _is_manual(updater: object) -> bool:
    return not isinstance(updater, torch.optim.Optimizer)


def _describe_gradients(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    gradients = numerics.get_gradients(optimizer)
    defects = [defect for defect in map(numerics.find_nonfinite, gradients) if defect]
    return {"gradients": _summarize_defects(defects, len(gradients)), "checksum": numerics.compute_checksum(gradients)}


def _summarize_defects(defects: list[str], total: int) -> dict[str, object]:
    return {"bad": len(defects), "of": total, "kind": "NaN" if "NaN" in defects else "infinite"}
