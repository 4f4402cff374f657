"""The preconditions of ops on their indices and values.

On a GPU a violation is a device assert, which destroys the evidence, so these are checked before the launch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from gpumon_replay.analysis.finding import Finding, find_first_true, format_element, format_number
from gpumon_replay.analysis.locations import Location
from gpumon_replay.analysis.ops import Op


class Precondition(NamedTuple):
    kind: str
    tensor: torch.Tensor
    # True at each element of `tensor` that violates the precondition.
    violation_mask: torch.Tensor
    # A format string that takes the invalid value.
    summary_template: str
    advice: str


def find_violation(op: Op) -> Precondition | None:
    get_preconditions = _PRECONDITIONS_BY_OP.get(op.name)
    return (
        next((precondition for precondition in get_preconditions(op) if precondition.violation_mask.any()), None)
        if get_preconditions
        else None
    )


def build_finding(precondition: Precondition, op: Op, location: Location) -> Finding:
    element, shape = find_first_true(precondition.violation_mask), precondition.tensor.shape
    value, violation_count = precondition.tensor[element].item(), int(precondition.violation_mask.sum())
    count_text = f", the first of {violation_count}" if violation_count > 1 else ""
    finding = Finding(
        precondition.kind,
        location,
        precondition.summary_template.format(format_number(value)),
        advice=precondition.advice,
        op=op.label,
    )
    finding.evidence = [f"{op.name} was given {format_number(value)}{format_element(shape, element)}{count_text}"]
    if location.batch is not None:
        sample_by_index, matching_samples = (
            location.batch.get_sample_at(shape, element),
            location.batch.find_samples_with_value(value),
        )
        only_match = matching_samples[0] if len(matching_samples) == 1 else None
        finding.sample = location.batch.find_sample_in(
            precondition.tensor, find_first_true(precondition.violation_mask.flatten())[0]
        )
        if finding.sample is None:
            finding.sample = (
                sample_by_index if sample_by_index in matching_samples or not matching_samples else only_match
            )
    return finding


def _require_index_range(
    index: torch.Tensor, size: int, description: str, advice: str, *, allows_negative: bool = False
) -> Iterator[Precondition]:
    if index.dtype in (torch.int64, torch.int32):
        violation_mask = (index >= size) | (index < (-size if allows_negative else 0))
        yield Precondition(
            "index-range", index, violation_mask, f"index {{}} is out of range for {description}", advice
        )


def _check_embedding(op: Op) -> Iterator[Precondition]:
    row_count = len(op.get_argument("weight"))
    advice = f"keep the ids from 0 to {row_count - 1}, or enlarge the table; after adding tokens, resize the embeddings"
    return _require_index_range(op.get_argument("indices"), row_count, f"a table of {row_count}", advice)


def _check_dimension_index(op: Op) -> Iterator[Precondition]:
    source, dimension = op.args[0], op.get_argument("dim")
    if -source.dim() <= dimension < source.dim():
        size = source.shape[dimension]
        description = f"dimension {dimension} of size {size}"
        yield from _require_index_range(
            op.get_argument("index"), size, description, _INDEX_ADVICE, allows_negative=op.name == "index_fill"
        )


def _check_subscripts(op: Op) -> Iterator[Precondition]:
    source, dimension = op.args[0], 0
    for index in op.get_argument("indices"):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dimension < source.dim():
            size = source.shape[dimension]
            yield from _require_index_range(
                index, size, f"dimension {dimension} of size {size}", _INDEX_ADVICE, allows_negative=True
            )
        dimension += index.dim() if is_mask else 1


def _check_take(op: Op) -> Iterator[Precondition]:
    size = op.args[0].numel()
    return _require_index_range(op.get_argument("index"), size, f"{size} elements", _INDEX_ADVICE, allows_negative=True)


def _check_class_labels(op: Op) -> Iterator[Precondition]:
    scores, target = op.args[0], op.get_argument("target")
    class_count = scores.shape[min(1, scores.dim() - 1)]
    violation_mask = ((target < 0) | (target >= class_count)) & (target != op.get_argument("ignore_index"))
    advice = f"labels must run from 0 to {class_count - 1}: widen the output layer, or give padding the ignore_index"
    yield Precondition(
        "index-range", target, violation_mask, f"label {{}} is out of range for {class_count} classes", advice
    )


def _require_unit_interval(tensor: torch.Tensor, description: str, advice: str) -> Iterator[Precondition]:
    if isinstance(tensor, torch.Tensor):
        yield Precondition(
            "value-range", tensor, ~((tensor >= 0) & (tensor <= 1)), f"{description} {{}} is outside 0 to 1", advice
        )


def _check_binary_cross_entropy(op: Op) -> Iterator[Precondition]:
    yield from _require_unit_interval(
        op.args[0], "probability", "pass logits to binary_cross_entropy_with_logits instead"
    )
    yield from _require_unit_interval(op.args[1], "target", "scale the targets into 0 to 1, and mask out padding")


def _check_bernoulli(op: Op) -> Iterator[Precondition]:
    probabilities = op.args[0] if op.get_argument("p") is None else op.get_argument("p")
    return _require_unit_interval(probabilities, "probability", "apply a sigmoid first, or clamp")


def _check_multinomial(op: Op) -> Iterator[Precondition]:
    weights = op.args[0]
    violation_mask = ~(weights.isfinite() & (weights >= 0))
    yield Precondition(
        "value-range", weights, violation_mask, "multinomial was given the probability {}", "apply a softmax first"
    )
    totals = weights.sum(-1)
    advice = "leave at least one choice with a positive probability"
    yield Precondition("value-range", totals, totals <= 0, "multinomial was given probabilities that sum to {}", advice)


def _check_normal(op: Op) -> Iterator[Precondition]:
    if isinstance(std := op.get_argument("std"), torch.Tensor):
        advice = "learn the logarithm of the deviation, or apply softplus"
        yield Precondition("value-range", std, ~(std >= 0), "a normal draw was given the deviation {}", advice)


# The ops behind each kernel assert whose text names only them, by the name of the monitor's rule.
OPS_BY_RULE = {
    **dict.fromkeys(("nan-probabilities", "zero-probabilities"), ("multinomial",)),
    **dict.fromkeys(("bce-input", "bce-target"), ("binary_cross_entropy",)),
}
_INDEX_ADVICE = "check the code that computes this index, and any padding value in it"
_DIMENSION_INDEX_OPS = "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_fill"
_PRECONDITIONS_BY_OP: dict[str, Callable[[Op], Iterator[Precondition]]] = {
    **dict.fromkeys(("embedding", "embedding_bag", "embedding_bag_forward_only"), _check_embedding),
    **dict.fromkeys(_DIMENSION_INDEX_OPS.split(), _check_dimension_index),
    **dict.fromkeys(("index", "index_put", "index_put_impl"), _check_subscripts),
    **dict.fromkeys(("take", "put"), _check_take),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _check_class_labels),
    "binary_cross_entropy": _check_binary_cross_entropy,
    "bernoulli": _check_bernoulli,
    "multinomial": _check_multinomial,
    "normal": _check_normal,
}
