"""Explains how an op produced NaN or infinity from finite operands, and gives the usual fix."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpumon_replay.analysis.finding import format_element, format_number, get_dtype_name
from gpumon_replay.analysis.ops import Op, get_value_at


class Explanation(NamedTuple):
    description: str
    advice: str | None


class NonfiniteResult(NamedTuple):
    """An `element` of `result` at which `op` produced NaN or infinity."""

    op: Op
    result: torch.Tensor
    element: tuple[int, ...]
    # The source text of the operands, where known.
    operand_texts: list[str]

    @property
    def element_text(self) -> str:
        return format_element(self.result.shape, self.element)

    @property
    def value_text(self) -> str:
        return format_number(self.result[self.element])

    @property
    def is_nan(self) -> bool:
        return bool(self.result[self.element].isnan())

    def get_operand(self, index: int) -> Any:
        args = self.op.args
        return get_value_at(args[index], self.result.shape, self.element) if index < len(args) else None


def explain_forward(nonfinite: NonfiniteResult) -> Explanation:
    rule = _FORWARD_RULES.get(nonfinite.op.name)
    return (rule and rule(nonfinite)) or _explain_generic(nonfinite)


def explain_backward(nonfinite: NonfiniteResult, forward: Op | None, node_name: str) -> Explanation:
    """`forward` is the op that created the autograd node named `node_name`, if it is known."""
    name = forward.name if forward else node_name
    value = (
        get_value_at(forward.args[0], nonfinite.result.shape, nonfinite.element) if forward and forward.args else None
    )
    operand_text = f" at {format_number(value)}" if value is not None and forward and forward.is_pointwise else ""
    gradient_text = nonfinite.value_text + nonfinite.element_text
    description = f"the derivative of {name}{operand_text} makes the gradient {gradient_text} ({node_name})"
    return Explanation(description, _BACKWARD_ADVICE.get(name) or _explain_generic(nonfinite).advice)


def explain_update(nonfinite: NonfiniteResult, optimizer: torch.optim.Optimizer) -> Explanation:
    dtype, name = nonfinite.result.dtype, type(optimizer).__name__
    description = explain_forward(nonfinite).description
    epsilons = [group["eps"] for group in optimizer.param_groups if isinstance(group.get("eps"), float)]
    underflowed_eps = next((eps for eps in epsilons if torch.tensor(eps, device="cpu").to(dtype) == 0), None)
    if underflowed_eps is not None and nonfinite.op.name.startswith(("addcdiv", "div", "rsqrt", "reciprocal", "fused")):
        reason = (
            f"{name}'s eps={underflowed_eps:g} is 0 in {get_dtype_name(nonfinite.result)}"
            if underflowed_eps
            else f"{name}'s eps is 0"
        )
        return Explanation(
            f"{reason}: {description}", "keep the weights in float32 and use autocast, or raise eps to 1e-4"
        )
    return Explanation(
        f"{name}: {description}", "lower the learning rate or clip the gradients, and keep the weights in float32"
    )


def _explain_division(nonfinite: NonfiniteResult) -> Explanation | None:
    numerator_index = 1 if nonfinite.op.name == "addcdiv" else 0
    numerator, denominator = (
        (1, nonfinite.get_operand(0))
        if nonfinite.op.name == "reciprocal"
        else map(nonfinite.get_operand, (numerator_index, numerator_index + 1))
    )
    if denominator != 0:
        return None
    denominator_text = f": {nonfinite.operand_texts[1]} is 0 there" if nonfinite.operand_texts else ""
    empty_advice = "clamp the denominator, or drop empty sequences"
    return Explanation(
        f"{format_number(numerator)} / 0{nonfinite.element_text}{denominator_text}",
        empty_advice if numerator == 0 else "clamp the denominator, or add an epsilon to it",
    )


def _make_domain_rule(
    is_outside: Callable[[float], bool], advice: str
) -> Callable[[NonfiniteResult], Explanation | None]:
    def explain_domain_error(nonfinite: NonfiniteResult) -> Explanation | None:
        value = nonfinite.get_operand(0)
        if not isinstance(value, int | float) or not is_outside(value):
            return None
        return Explanation(
            f"{nonfinite.op.name} of {format_number(value)} is {nonfinite.value_text}{nonfinite.element_text}", advice
        )

    return explain_domain_error


def _explain_power(nonfinite: NonfiniteResult) -> Explanation | None:
    base, exponent = nonfinite.get_operand(0), nonfinite.get_operand(1)
    power_text = f"{format_number(base)} to the power {format_number(exponent)}"
    description = f"{power_text} is {nonfinite.value_text}{nonfinite.element_text}"
    if base == 0 or (base < 0 and nonfinite.is_nan):
        return Explanation(description, "clamp the base to a small positive number")
    return None


def _explain_softmax(nonfinite: NonfiniteResult) -> Explanation | None:
    dimension = nonfinite.op.args[1] % max(1, len(nonfinite.element))
    index = tuple(slice(None) if axis == dimension else coordinate for axis, coordinate in enumerate(nonfinite.element))
    if not nonfinite.op.args[0][index].isneginf().all():
        return None
    return Explanation(
        f"{nonfinite.op.name} over a fully masked row{nonfinite.element_text}: every score in it is -inf",
        "drop sequences that are all padding, leave one position unmasked, or mask with torch.finfo(dtype).min",
    )


def _explain_variance(nonfinite: NonfiniteResult) -> Explanation | None:
    element_count = nonfinite.op.args[0].numel() // max(1, nonfinite.result.numel())
    if element_count > 1:
        return None
    return Explanation(
        f"{nonfinite.op.name} of {element_count} element is NaN: it divides by the count less one",
        "drop a last batch of one sample, or skip the normalisation for it",
    )


def _explain_mean(nonfinite: NonfiniteResult) -> Explanation | None:
    if nonfinite.op.args[0].numel():
        return None
    shape = list(nonfinite.op.args[0].shape)
    return Explanation(
        f"{nonfinite.op.name} of an empty tensor {shape} is NaN", "skip this term when nothing is selected"
    )


def _explain_class_loss(nonfinite: NonfiniteResult) -> Explanation | None:
    target, ignore_index = nonfinite.op.get_argument("target"), nonfinite.op.get_argument("ignore_index")
    if not (target == ignore_index).all():
        return None
    return Explanation(
        f"every target is ignore_index ({ignore_index}), so the mean loss is 0 / 0",
        "skip batches with no labelled position; check that truncation leaves some",
    )


def _explain_ctc_loss(nonfinite: NonfiniteResult) -> Explanation | None:
    if nonfinite.result.dim() != 1 or nonfinite.is_nan:
        return None
    row = nonfinite.element[0]
    frame_count, label_count = (nonfinite.op.get_argument(name)[row] for name in ("input_lengths", "target_lengths"))
    return Explanation(
        f"CTC cannot align sequence {row}: its target has {format_number(label_count)} labels, "
        f"and its input {format_number(frame_count)} frames",
        "an input needs a frame for each label and each repeat: drop such samples, or pass zero_infinity=True",
    )


def _explain_generic(nonfinite: NonfiniteResult) -> Explanation:
    op, result = nonfinite.op, nonfinite.result
    operands = [nonfinite.get_operand(index) for index in range(len(op.args))] if op.is_pointwise else []
    numbers = [value for value in operands if value is not None]
    float_inputs = [tensor for tensor in op.get_inputs() if tensor.is_floating_point() and tensor.numel()]
    if numbers:
        call_text = f"{op.name}({', '.join(map(format_number, numbers))})"
    else:
        largest = max((float(tensor.abs().nan_to_num(0, 0, 0).max()) for tensor in float_inputs), default=None)
        call_text = op.name if largest is None else f"{op.name} of values up to {format_number(largest)}"
    description = f"{call_text} is {nonfinite.value_text}{nonfinite.element_text}"
    has_infinite_operand = (
        any(map(math.isinf, numbers)) if numbers else any(tensor.isinf().any() for tensor in float_inputs)
    )
    if has_infinite_operand:
        return Explanation(
            description, "a masking infinity reached arithmetic: mask with a large finite number, or use where()"
        )
    if nonfinite.is_nan or 0 in numbers:
        return Explanation(description, None)
    limit_text = f"{get_dtype_name(result)} overflows above {torch.finfo(result.dtype).max:.6g}"
    advice = "use bfloat16, or do this part in float32" if result.dtype == torch.float16 else _DIVERGENCE_ADVICE
    return Explanation(
        f"{description}: {limit_text}", "clamp the exponent, or work in log space" if op.name == "exp" else advice
    )


_DIVERGENCE_ADVICE = "values are diverging: lower the learning rate, clip the gradients, or normalise the inputs"
_LOGARITHM_RULE = _make_domain_rule(
    lambda value: value <= 0, "clamp the argument above 0, or use log_softmax or logsigmoid"
)
_ROOT_RULE = _make_domain_rule(lambda value: value <= 0, "clamp the argument to a small positive number")
_INVERSE_TRIGONOMETRIC_RULE = _make_domain_rule(
    lambda value: abs(value) >= 1, "clamp the argument to just inside -1 and 1"
)

_FORWARD_RULES: dict[str, Callable[[NonfiniteResult], Explanation | None]] = {
    **dict.fromkeys(("div", "addcdiv", "reciprocal", "floor_divide", "remainder", "fmod"), _explain_division),
    **dict.fromkeys(("log", "log2", "log10"), _LOGARITHM_RULE),
    "log1p": _make_domain_rule(lambda value: value <= -1, "clamp the argument above -1"),
    **dict.fromkeys(("sqrt", "rsqrt"), _ROOT_RULE),
    **dict.fromkeys(("acos", "asin", "atanh"), _INVERSE_TRIGONOMETRIC_RULE),
    "pow": _explain_power,
    **dict.fromkeys(("ctc_loss", "cudnn_ctc_loss"), _explain_ctc_loss),
    **dict.fromkeys(("softmax", "log_softmax"), _explain_softmax),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), _explain_variance),
    **dict.fromkeys(
        ("mean", "median", "mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"), _explain_mean
    ),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _explain_class_loss),
}

_BACKWARD_ADVICE = {
    "sqrt": "add a small epsilon under the root, or use torch.linalg.vector_norm, whose gradient at 0 is 0",
    "pow": "keep the base away from 0: a power below 1 has an infinite slope there",
    **dict.fromkeys(("acos", "asin"), "clamp the argument to just inside -1 and 1: the slope is infinite at the ends"),
    **dict.fromkeys(("log", "log2", "log10", "div", "reciprocal", "rsqrt"), "keep the argument away from 0"),
    "atan2": "keep the two arguments from being 0 together",
    "std": "use (var + epsilon).sqrt(): the slope is infinite where all values are equal",
    **dict.fromkeys(("linalg_svd", "linalg_eigh"), "the gradient is undefined for repeated eigenvalues: add jitter"),
}
OPS_WITH_SINGULAR_DERIVATIVE = frozenset(_BACKWARD_ADVICE)
