"""Distributions built with invalid parameters, whether or not the job validates them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.distributions import Distribution, constraints

from gpumon_hooks.training.handlers.distributions import get_parameters
from gpumon_replay.analysis.finding import Finding, find_first_true, format_element, format_number
from gpumon_replay.analysis.locations import Location

_ADVICE = {
    "scale": "learn the logarithm of the scale, or pass it through softplus and add a floor",
    "probs": "pass logits instead of probabilities",
}


class InvalidParameter(NamedTuple):
    finding: Finding
    parameter: torch.Tensor


def check_parameters(distribution: Distribution, location: Location) -> InvalidParameter | None:
    try:
        parameter_constraints = distribution.arg_constraints
    except NotImplementedError:
        return None
    for name, value in get_parameters(distribution).items():
        constraint = parameter_constraints.get(name)
        if constraint is None or constraints.is_dependent(constraint) or (valid := constraint.check(value)).all():
            continue
        element, label = find_first_true(~valid), f"{type(distribution).__name__}.{name}"
        numbers = value[element].flatten().tolist()
        value_text = (
            format_number(numbers[0]) if len(numbers) == 1 else f"[{', '.join(map(format_number, numbers[:8]))}]"
        )
        finding = Finding("bad-distribution", location, f"{label} is invalid", advice=_ADVICE.get(name))
        finding.evidence = [
            f"{label} is {value_text}{format_element(valid.shape, element)}; it must satisfy {constraint}"
        ]
        finding.sample = location.batch and location.batch.get_sample_at(valid.shape, element)
        return InvalidParameter(finding, value)
    return None
