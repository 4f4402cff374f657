"""One replay: plays the step, and compares what happens with what the job recorded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import torch

from gpumon_hooks.formats import bundle, tape
from gpumon_hooks.formats.replay_protocol import ReplayRequest, ReplayResult, SaveResult
from gpumon_hooks.process.guard import get_message, is_device_error
from gpumon_hooks.training.cuda import properties
from gpumon_hooks.training.tape import pickling
from gpumon_replay.analysis import preconditions
from gpumon_replay.analysis.finding import Finding
from gpumon_replay.analysis.inspector import Inspector
from gpumon_replay.analysis.observer import Observer
from gpumon_replay.bundle.recording import Recording
from gpumon_replay.engine import environment
from gpumon_replay.engine.checkpoint import Checkpoint
from gpumon_replay.engine.object_store import EXACT
from gpumon_replay.engine.player import Player
from gpumon_replay.engine.variation import Variation


class ReplayUnavailable(Exception):
    """The step cannot run on this machine. The message gives the reason."""


class _UnexpectedError(NamedTuple):
    type_name: str
    reason: str


class ReplayContext:
    """The recording, devices and checkpoint that all trials of one bundle share."""

    def __init__(self, request: ReplayRequest) -> None:
        self.recording = Recording(request["bundle"])
        try:
            self.devices = environment.Devices(self.recording.get_devices(), request["device"])
        except LookupError as error:
            raise ReplayUnavailable(str(error)) from error
        self.recording.install_sources()
        pickling.load_cloudpickle(request["cloudpickle"])
        environment.restore_numerics(self.recording.numerics, self.devices)
        self.cuda = properties.get_cuda_state()  # Read before the step, which may destroy the CUDA context.
        try:
            self.checkpoint = Checkpoint(request["weights"]) if request["weights"] else None
        except Exception as error:
            raise ReplayUnavailable(
                f"could not read {request['weights']} as plain weights ({type(error).__name__})"
            ) from error


class Trial:
    def __init__(
        self, context: ReplayContext, observer: Observer, variation: Variation, save: SaveResult = lambda _: None
    ) -> None:
        """`save` writes a provisional result for the monitor, in case the step kills this process."""
        self._recording, self._devices, self._cuda, self._save = context.recording, context.devices, context.cuda, save
        self._fault = self._recording.fault
        self._inspector = Inspector(observer)
        self._player = Player(self._recording, self._devices, self._inspector, variation)
        self._player.object_store.checkpoint = context.checkpoint
        self._checked_loss_count = 0
        self._saved_weight_quality: str | None = None
        self._cause: Finding | None = None
        # The first exception that the replay raised and the job did not.
        self._unexpected_error: _UnexpectedError | None = None

    def run(self) -> ReplayResult:
        dependencies, self._step_segments, self._is_step_complete = self._recording.plan_replay()
        with self._inspector.patch_torch(), contextlib.closing(self._player):
            for segment in dependencies:
                self._player.play_segment(segment, forward_only=True)
            for segment in self._step_segments:
                on_error = functools.partial(self._on_error, segment["serial"])
                if self._player.play_segment(segment, before_call=self._before_call, on_error=on_error):
                    return self._build_result(bundle.REPRODUCED)
            return self._determine_outcome()

    def _before_call(self) -> None:
        # Without an optimizer step, the gradients must be checked before the job's code clears them.
        if self._fault.get("by_hand") and len(self._inspector.losses) > self._checked_loss_count:
            self._check_gradients()
        if (
            self._fault["kind"] == bundle.SIGNAL
            and self._saved_weight_quality != self._player.object_store.weight_quality
        ):
            self._saved_weight_quality = self._player.object_store.weight_quality
            self._save(self._build_result(None))

    def _check_gradients(self) -> None:
        self._checked_loss_count = len(self._inspector.losses)
        self._inspector.check_gradients([weight.grad for weight in self._get_weights() if weight.grad is not None])

    def _get_weights(self) -> list[torch.Tensor]:
        return [
            tensor for tensor in self._player.object_store.tensors.values() if isinstance(tensor, torch.nn.Parameter)
        ]

    def _on_error(self, serial: int, call_index: int, error: Exception, raised_in_job: bool) -> bool:
        fault, error_text = self._fault, f"{type(error).__name__}: {get_message(error)[:300]}"
        finding = self._inspector.blame_error(error)
        is_failing_call = (serial, call_index) == (fault["serial"], fault.get("call"))
        # A device reports a fault after the call that caused it, and with a different message.
        is_device_fault = fault.get("device_lost") and (finding.kind != "exception" or is_device_error(error))
        # Placeholder inputs can fail a value check that the job's inputs would have passed.
        is_device_fault = is_device_fault and (
            finding.kind == "index-range" or not self._player.object_store.has_placeholder_inputs
        )
        # On the CPU, a check that the job caught and survived raises too.
        is_device_fault = is_device_fault and (is_failing_call or not raised_in_job)
        # Compiled code and other device types raise different exception types for the same fault.
        may_differ_in_type = finding.kind != "exception" or (self._devices.changes_type and finding.op)
        is_same_error = type(error).__name__ in fault.get("exceptions", ()) or may_differ_in_type
        if is_device_fault or (is_failing_call and is_same_error):
            self._cause = finding
            self._inspector.observer.on_error(error)
            return True
        if not raised_in_job or is_failing_call:
            self._unexpected_error = self._unexpected_error or _UnexpectedError(
                type(error).__name__, f"the replay raised {error_text}"
            )
        return False

    def _determine_outcome(self) -> ReplayResult:
        fault, inspector, object_store = self._fault, self._inspector, self._player.object_store
        if fault["kind"] == bundle.NONFINITE:
            # GradScaler skipped the update, or the job has no optimizer.
            if fault.get("is_skipped") or not self._recording.has_call(self._step_segments, tape.STEP):
                self._check_gradients()
            if (
                fault.get("by_hand")
                and not inspector.update_failed
                and (cause := inspector.blame_tensors(self._get_weights()))
            ):
                inspector.update_failed, inspector.update_cause = (
                    True,
                    dataclasses.replace(cause, kind="nonfinite-update"),
                )
            if inspector.update_failed:
                self._cause = inspector.update_cause
                return self._build_result(bundle.REPRODUCED)
        elif fault.get("call") is None:
            suspects = [object_store.decode(value) for value in fault.get("suspects") or ()]
            self._cause = inspector.blame_tensors(value for value in suspects if isinstance(value, torch.Tensor))
            if self._cause is not None:
                return self._build_result(bundle.REPRODUCED)
        if fault.get("device_lost"):
            self._cause = inspector.find_only_call(preconditions.OPS_BY_RULE.get(fault.get("rule", ""), ()))
        if object_store.has_placeholder_inputs:
            return self._build_result(
                bundle.UNAVAILABLE, "in a long run of calls without gradients, only indices are recorded"
            )
        if self._player.missing_items:
            return self._build_result(bundle.UNAVAILABLE, f"the bundle does not hold {self._player.missing_items[0]}")
        if self._unexpected_error:
            return self._build_result(bundle.DIVERGED, self._unexpected_error.reason, self._unexpected_error.type_name)
        if inspector.update_failed and object_store.weight_quality == EXACT:
            return self._build_result(bundle.DIVERGED, "the replayed update was non-finite")
        reason = self._explain_inconclusive()
        return self._build_result(bundle.UNAVAILABLE if reason else bundle.CLEAN, reason)

    def _explain_inconclusive(self) -> str | None:
        """Returns the reason that a step which ran without failing is inconclusive, if there is one."""
        fault, object_store = self._fault, self._player.object_store
        if fault["kind"] == bundle.EXCEPTION and fault.get("call") is None and not fault.get("device_lost"):
            return "the error was raised outside the torch calls that are recorded, and those ran without failing"
        if object_store.weight_quality != EXACT:
            quality = object_store.weight_quality
            return f"the step did not fail with {quality} weights, and the bundle does not hold the exact ones"
        if self._devices.changes_type and self._inspector.drew_random_numbers:
            return f"the step did not fail on {self._devices.main}, but it draws random numbers, which differ there"
        if outdated := fault.get("outdated"):
            return f"the step did not fail, but attributes of {outdated[0]} had changed since it was stored"
        if not self._is_step_complete:
            return "the step was too long for the tape, and its last part did not fail"
        if object_store.is_graph_truncated:
            return "the step's graph reaches back into calls that are no longer on the tape"
        if fault["kind"] == bundle.NONFINITE and not self._inspector.losses:
            return "the backward pass that made the gradients is not on the tape"
        return None

    def _is_exact(self) -> bool | None:
        """Whether the losses and gradients are the job's, bit for bit. None if there is nothing to compare."""
        fault, inspector = self._fault, self._inspector
        checks = []
        if fault.get("checksum") is not None:
            checks.append(fault["checksum"] == inspector.gradient_checksum)
        if fault.get("losses") and not self._recording.has_call(self._step_segments, tape.UNSCALE):
            pairs = zip(map(float, reversed(fault["losses"])), reversed(inspector.losses), strict=False)
            checks += [
                recorded_loss == replayed_loss or (math.isnan(recorded_loss) and math.isnan(replayed_loss))
                for recorded_loss, replayed_loss in pairs
            ] or [False]
        # Results that are all NaN are equal whatever the weights were.
        return all(checks) and self._player.object_store.weight_quality == EXACT if checks else None

    def _build_result(
        self, outcome: str | None, reason: str | None = None, error_type: str | None = None
    ) -> ReplayResult:
        return {
            "outcome": outcome,
            "reason": reason,
            "error_type": error_type,
            "exact": self._is_exact() if outcome else None,
            "weights": self._player.object_store.weight_quality,
            "device": str(self._devices.main),
            "machine": {"versions": properties.get_versions(), "cuda": self._cuda},
            "cause": self._cause.to_json() if self._cause else None,
        }
