"""The dispatch mode that checks every op of the forward pass, the backward pass and the update."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.distributions import Distribution
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gpumon_hooks.process.guard import list_traceback_entries
from gpumon_hooks.training import numerics, torch_private
from gpumon_hooks.training.cuda import cuda_backend
from gpumon_replay.analysis import arithmetic, distributions, locations, preconditions
from gpumon_replay.analysis.finding import Finding, describe_tensor, find_first_nonfinite
from gpumon_replay.analysis.locations import CallContext, Location
from gpumon_replay.analysis.observer import Observer
from gpumon_replay.analysis.ops import Op, get_value_at, iterate_tensors
from gpumon_replay.analysis.origins import Origin, OriginTable, select_earliest

_UNINITIALIZED_OPS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_REORDERING_OPS = ("index", "index_select", "sort", "flip", "roll")
_IDENTIFIABLE_OPS = {name for names in preconditions.OPS_BY_RULE.values() for name in names}
_MASKED_NAN_ADVICE = (
    "torch.where and masks do not stop a NaN's gradient: make the value safe before this op, not after it"
)


class Inspector(TorchDispatchMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observer = observer
        self._event_index = 0
        self.origins = OriginTable()
        self.losses: list[float] = []
        self.nonfinite_loss_origins: list[Origin | None] = []
        self.gradient_checksum: int | None = None
        # Whether an update was non-finite, and the cause of the first such update, which may be unknown.
        self.update_failed = False
        self.update_cause: Finding | None = None
        self.drew_random_numbers = False
        self._call = CallContext([], None)
        self._kept_outputs: list[torch.Tensor] | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._node_sequence_numbers: list[int] = []
        self._node_creators: list[tuple[Location, Op]] = []
        self._invalid_distributions: dict[int, tuple[Distribution, Finding]] = {}
        self._reordered_batches: list[list[int]] = []
        self._last_error: tuple[BaseException, Finding] | None = None
        # By op name and location: the calls of the ops in `preconditions.OPS_BY_RULE`.
        self._checked_calls: dict[tuple[str, str], Finding] = {}

    @contextlib.contextmanager
    def inspect_call(self, call: CallContext, keep_outputs: bool) -> Iterator[list[torch.Tensor]]:
        kept_outputs: list[torch.Tensor] = []
        self._call, self._kept_outputs = call, kept_outputs if keep_outputs else None
        # A backward op's stack and autograd node are readable only if autograd runs on this thread.
        with self, torch.autograd.set_multithreading_enabled(False):
            yield kept_outputs
            self._check_device()

    def record_invalid_value(self, value: torch.Tensor | Distribution, finding: Finding) -> None:
        finding.event_index = self._event_index = self._event_index + 1
        self.observer.on_invalid_value(self._event_index, value, finding.location)

    def blame_error(self, error: BaseException) -> Finding:
        live_frames = [entry.tb_frame for entry in reversed(list_traceback_entries(error.__traceback__))]
        if finding := self._find_invalid_distribution(live_frames):
            return finding
        if self._last_error is not None and str(self._last_error[0]) in str(error):
            return self._last_error[1]
        return Finding("exception", locations.get_current_location(self._call, iter(live_frames)))

    def blame_tensors(self, tensors: Iterable[torch.Tensor]) -> Finding | None:
        origin = select_earliest([self.origins.get(tensor) for tensor in tensors if numerics.find_nonfinite(tensor)])
        return origin.finding if origin else None

    def find_only_call(self, op_names: Collection[str]) -> Finding | None:
        """Locates a kernel assert that did not recur, if a single line calls its op."""
        findings = [finding for (name, _), finding in self._checked_calls.items() if name in op_names]
        return findings[0] if len(findings) == 1 else None

    def check_gradients(self, gradients: list[torch.Tensor]) -> None:
        if self.update_failed or not (self.nonfinite_loss_origins or any(map(numerics.find_nonfinite, gradients))):
            return
        self.update_failed, self.gradient_checksum = True, numerics.compute_checksum(gradients)
        origin = select_earliest(self.nonfinite_loss_origins)
        if origin is not None and not origin.is_intentional:
            self.update_cause = origin.finding
            return
        self.update_cause = cause = self.blame_tensors(gradients) or (origin.finding if origin else None)
        if cause is not None and cause.kind == "nonfinite-forward" and not self.nonfinite_loss_origins:
            evidence = [*cause.evidence, "the loss stays finite, but the backward pass meets this value again"]
            self.update_cause = dataclasses.replace(
                cause, kind="nonfinite-backward", evidence=evidence, advice=_MASKED_NAN_ADVICE
            )

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        self._check_device()
        op = Op(func, args, kwargs or {})
        self.drew_random_numbers |= torch.Tag.nondeterministic_seeded in func.tags and op.get_argument("dropout_p") != 0
        written_tensors = op.get_written_tensors()
        node = torch._C._current_autograd_node()
        self._record_forward_op(op)
        self._event_index += 1
        creator = self._find_node_creator(node)
        self.observer.before_op(
            self._event_index, op, lambda: creator[0] if creator else self._get_location(), creator and creator[1]
        )
        # An update that applies non-finite gradients only propagates values that are already blamed.
        if (func.is_view and not written_tensors) or (self._optimizer is not None and self.update_failed):
            return self._run_op(op)
        op_snapshot = op.snapshot_operands(written_tensors) if written_tensors else op
        origins_before = {
            id(copy): self.origins.get(tensor)
            for copy, tensor in zip(op_snapshot.get_inputs(), op.get_inputs(), strict=True)
        }
        result = self._run_op(op)
        outputs = written_tensors or list(iterate_tensors(result))
        for index, output in enumerate(outputs):
            if op.name in _UNINITIALIZED_OPS and output.is_floating_point():
                output.zero_()  # Uninitialized memory may contain NaN.
            elif numerics.find_nonfinite(output):
                item_op = op_snapshot.select_list_item(index % len(args[0])) if op.is_foreach else op_snapshot
                self.origins.set(output, self._find_origin(item_op, output, origins_before, node))
        return result

    def _run_op(self, op: Op) -> object:
        if op.name in _IDENTIFIABLE_OPS:
            location, evidence = (
                self._get_location(),
                [f"likely: this line, the only recorded one that calls {op.name}"],
            )
            self._checked_calls[op.name, repr(location.frames)] = Finding(
                "exception", location, None, evidence, op=op.label
            )
        violation = preconditions.find_violation(op)
        # The finding is built before the launch, because no tensor is readable after a device assert.
        finding = violation and self._blame_violation(violation, op)
        try:
            if finding and not self.observer.launches_invalid_ops:
                raise RuntimeError(finding.summary)
            result = op.overload(*op.args, **op.kwargs)
            _synchronize_devices()
        except Exception as error:
            operands = ", ".join(map(describe_tensor, op.get_inputs()[:6]))
            evidence = [f"raised by {op.label}({operands})"]
            self._last_error = (
                error,
                finding
                or Finding(
                    "exception", self._get_location(), evidence=evidence, op=op.label, event_index=self._event_index
                ),
            )
            raise
        self.observer.after_op(op, result)
        if self._kept_outputs is not None:
            self._kept_outputs += iterate_tensors(result)
        return result

    def _check_device(self) -> None:
        """Each op is synchronized, so an error between two ops comes from a kernel launched outside the dispatcher."""
        try:
            _synchronize_devices()
        except RuntimeError as error:
            evidence = ["the kernel was launched outside torch's ops, by an extension or Triton, during this call"]
            self._last_error = error, Finding("exception", Location(self._call.frames, None, None), evidence=evidence)
            raise

    def _blame_violation(self, violation: preconditions.Precondition, op: Op) -> Finding:
        if upstream_finding := self.blame_tensors([violation.tensor]):
            return upstream_finding
        return dataclasses.replace(
            preconditions.build_finding(violation, op, self._get_location()), event_index=self._event_index
        )

    def _find_node_creator(self, node: Any) -> tuple[Location, Op] | None:
        if node is None or torch.is_grad_enabled() or self._optimizer is not None:
            return None
        index = bisect.bisect_left(self._node_sequence_numbers, node._sequence_nr())
        return self._node_creators[index] if index < len(self._node_sequence_numbers) else None

    def _get_location(self) -> Location:
        location = locations.get_current_location(self._call)
        if location.batch and location.batch.samples in self._reordered_batches:
            return location._replace(batch=location.batch._replace(is_reordered=True))
        return location

    def _record_forward_op(self, op: Op) -> None:
        batch = self._call.batch
        if (
            batch
            and op.name in _REORDERING_OPS
            and op.args[0].shape[:1] == (len(batch.samples),)
            and _is_row_reordering(op)
        ):
            self._reordered_batches.append(batch.samples)
        # Autograd runs before this mode, so the latest node is the one that `op` created.
        sequence_number = torch_private.get_next_sequence_number() - 1
        if self._optimizer is None and (
            not self._node_sequence_numbers or sequence_number > self._node_sequence_numbers[-1]
        ):
            self._node_sequence_numbers.append(sequence_number)
            # The operands show where a singular derivative was evaluated. Those of other ops would waste memory.
            self._node_creators.append(
                (
                    self._get_location(),
                    op if op.name in arithmetic.OPS_WITH_SINGULAR_DERIVATIVE else op._replace(args=()),
                )
            )

    def _find_origin(self, op: Op, output: torch.Tensor, origins: dict[int, Origin | None], node: Any) -> Origin | None:
        output = output.detach() if output.layout is torch.strided else output._values()
        element = find_first_nonfinite(output)
        is_nan = bool(output[element].isnan())
        nonfinite_inputs = _find_nonfinite_inputs(op, output, element)
        nan_inputs = [tensor for tensor, defect in nonfinite_inputs if defect == "NaN"]
        inherited_origin = select_earliest(
            [origins.get(id(tensor)) for tensor in nan_inputs or [pair[0] for pair in nonfinite_inputs]]
        )
        if inherited_origin is not None and not (inherited_origin.is_intentional and is_nan):
            return inherited_origin
        if nan_inputs and op.name != "lift_fresh":
            return None  # The NaN was produced outside the dispatcher.
        if finding := self._find_invalid_distribution(locations.iterate_running_frames()):
            return Origin(finding)
        is_intentional = not is_nan and bool(nonfinite_inputs or op.get_nonfinite_literals())
        return Origin(self._explain_nonfinite(op, output, element, node), is_intentional)

    def _explain_nonfinite(self, op: Op, output: torch.Tensor, element: tuple[int, ...], node: Any) -> Finding:
        location, label = self._get_location(), op.label
        nonfinite = arithmetic.NonfiniteResult(op, output, element, [])
        if self._optimizer is not None:
            kind, explanation = "nonfinite-update", arithmetic.explain_update(nonfinite, self._optimizer)
        elif node is not None and not torch.is_grad_enabled():
            forward = None
            if creator := self._find_node_creator(node):
                location, forward = creator
                label = forward.label
            if issubclass(type(node), torch.autograd.function.BackwardCFunction):
                forward, label = None, node.name()
            kind, explanation = "nonfinite-backward", arithmetic.explain_backward(nonfinite, forward, node.name())
        else:
            nonfinite = nonfinite._replace(operand_texts=location.get_operand_texts())
            kind, explanation = "nonfinite-forward", arithmetic.explain_forward(nonfinite)
        sample = (
            location.batch.get_sample_at(output.shape, element) if location.batch and self._optimizer is None else None
        )
        return Finding(
            kind, location, None, [explanation.description], explanation.advice, label, sample, self._event_index
        )

    def _find_invalid_distribution(self, live_frames: Iterable[FrameType]) -> Finding | None:
        """Returns the finding for an invalid distribution that has a method running in `live_frames`."""
        owners = (frame.f_locals.get("self") for frame in live_frames) if self._invalid_distributions else ()
        return next(
            (self._invalid_distributions[id(owner)][1] for owner in owners if id(owner) in self._invalid_distributions),
            None,
        )

    @contextlib.contextmanager
    def patch_torch(self) -> Iterator[None]:
        """Hooks distributions, backward and optimizer steps, which the tape or a compiled training step may call."""
        original_init, original_backward = Distribution.__init__, torch.autograd.backward
        active_root_ids: list[int] = []

        def init_and_check(distribution: Distribution, *args: Any, **kwargs: Any) -> None:
            with _disable_current_modes():
                if invalid := distributions.check_parameters(distribution, self._get_location()):
                    self.record_invalid_value(distribution, invalid.finding)
                    cause = (
                        self.blame_tensors([invalid.parameter])
                        if numerics.find_nonfinite(invalid.parameter) == "NaN"
                        else None
                    )
                    self._invalid_distributions[id(distribution)] = distribution, cause or invalid.finding
            original_init(distribution, *args, **kwargs)

        def record_and_run_backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
            # Under a torch function mode, backward calls itself again through this name.
            is_repeat = active_root_ids == [id(tensor) for tensor in iterate_tensors(tensors)]
            with _disable_current_modes():
                for root in iterate_tensors(tensors) if grad_tensors is None and not is_repeat else ():
                    self.losses += [root.item()] if root.numel() == 1 else []
                    self.nonfinite_loss_origins += [self.origins.get(root)] if numerics.find_nonfinite(root) else []
            active_root_ids[:] = map(id, iterate_tensors(tensors))
            try:
                original_backward(tensors, grad_tensors, *args, **kwargs)
            finally:
                active_root_ids.clear()

        Distribution.__init__, torch.autograd.backward = init_and_check, record_and_run_backward  # type: ignore[method-assign, assignment]
        try:
            with (
                register_optimizer_step_pre_hook(self._on_update_start),
                register_optimizer_step_post_hook(self._on_update_end),
            ):
                yield
        finally:
            Distribution.__init__, torch.autograd.backward = original_init, original_backward  # type: ignore[method-assign]

    def _on_update_start(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        with _disable_current_modes():
            if not vars(optimizer).get("found_inf"):
                self.check_gradients(numerics.get_gradients(optimizer))
        self._optimizer = optimizer

    def _on_update_end(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        self._optimizer = None
        with _disable_current_modes():
            nonfinite_weights = [
                weight for weight in numerics.get_weights(optimizer) if numerics.find_nonfinite(weight)
            ]
            origins = [self.origins.get(weight) for weight in nonfinite_weights]
            if not self.update_failed and not all(origin and origin.is_intentional for origin in origins):
                self.update_failed, self.update_cause = True, self.blame_tensors(nonfinite_weights)


def _synchronize_devices() -> None:
    for index in cuda_backend.get_active_devices():
        torch.cuda.synchronize(index)


def _find_nonfinite_inputs(op: Op, output: torch.Tensor, element: tuple[int, ...]) -> list[tuple[torch.Tensor, str]]:
    """Returns the inputs that could have propagated a non-finite value to `element`, each with its defect."""
    inputs = op.get_inputs()
    if not op.is_pointwise:
        return [(tensor, defect) for tensor in inputs if (defect := numerics.find_nonfinite(tensor))]
    if op.name == "where":
        inputs = [op.args[1] if get_value_at(op.args[0], output.shape, element) else op.args[2]]
    values = [(tensor, get_value_at(tensor, output.shape, element)) for tensor in iterate_tensors(inputs)]
    return [
        (tensor, "NaN" if math.isnan(value) else "infinite")
        for tensor, value in values
        if isinstance(value, float) and not math.isfinite(value)
    ]


def _is_row_reordering(op: Op) -> bool:
    if op.name == "index":
        rows = op.args[1][0]
        return rows is not None and rows.flatten().tolist() != list(range(len(op.args[0])))
    dimensions = op.get_argument("dims") if op.name in ("flip", "roll") else [op.get_argument("dim")]
    return not dimensions or any(dimension % op.args[0].dim() == 0 for dimension in dimensions)
