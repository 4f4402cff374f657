"""Rules for errors caused by an earlier NaN, and for similar errors with other causes."""

from __future__ import annotations

import re

from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext

_UNSEEN_NAN_ORIGIN = "where the NaN was made"
_NAN_ORIGIN_ADVICE = "look for a NaN made earlier: a division by zero, the log of zero, bad data or exploding gradients"
_NONFINITE_PATTERN = r"(?i)\b(?:nan|inf)\b"
_PARAMETER_PATTERN = r"Expected parameter (\w+) .{0,200}?of distribution (\w+)"


def _extract_invalid_values(context: RuleContext) -> str:
    return context.text.partition("found invalid values")[2]


def _check_nan_parameter(context: RuleContext) -> RuleMatch | None:
    match = re.search(_PARAMETER_PATTERN, context.text)
    if match is None or not re.search(r"\bnan\b", _extract_invalid_values(context)):
        return None
    return RuleMatch(summary=f"{match[2]}'s parameter {match[1]} holds NaN")


def _check_simplex_rounding(context: RuleContext) -> RuleMatch | None:
    values = _extract_invalid_values(context)
    if re.search(rf"{_NONFINITE_PATTERN}|(?<!e)-\d", values) or not re.search(r"\d\.\d", values):
        return None
    is_complete = "..." not in values
    return RuleMatch([f"the values {'are all' if is_complete else 'that it prints are'} finite and not negative"])


RULES = (
    Rule(
        "nan-parameter",
        "bad-distribution",
        "A distribution's check fails, and the values that it prints hold NaN.",
        "None known.",
        _NAN_ORIGIN_ADVICE,
        check=_check_nan_parameter,
        unseen=_UNSEEN_NAN_ORIGIN,
    ),
    Rule(
        "simplex-rounding",
        "bad-distribution",
        "The Simplex check fails, and every value printed is finite and not negative.",
        "torch prints only the corners of a large tensor, and a NaN may be in the rest.",
        "pass logits= instead of probs=, or do the softmax in float32",
        r"constraint Simplex",
        _check_simplex_rounding,
        likely="only rounding: the check wants a sum within 1e-6 of 1, which low precision misses",
        unseen="the sums, and the values that were not printed",
    ),
    Rule(
        "invalid-parameter",
        "bad-distribution",
        "Any other failure of a distribution's check on a parameter.",
        "None known.",
        "keep the parameter in its range, with softplus or a clamp; a NaN fails every check",
        rf"{_PARAMETER_PATTERN}|The parameter \w+ has invalid values",
        unseen="the op that made the value",
    ),
    Rule(
        "outside-support",
        "value-range",
        "A value given to log_prob is outside the distribution's support.",
        "None known.",
        "clamp the value into the support, and check it for NaN",
        r"to be within the support|value argument must be within the support",
        unseen="the op that made the value",
    ),
    Rule(
        "nan-deviation",
        "bad-distribution",
        'A normal draw fails with "std >= 0.0".',
        "A deviation that is learned directly can really go negative.",
        f"{_NAN_ORIGIN_ADVICE}; keep the deviation positive with exp or softplus",
        r"normal(?:_)? expects (?:all elements of )?std >=? 0",
        summary="a normal draw was given a deviation that is NaN or negative",
        likely="it is NaN, which fails the test for std >= 0.0 too",
        unseen=_UNSEEN_NAN_ORIGIN,
    ),
    Rule(
        "loss-scale-at-minimum",
        "nonfinite-backward",
        "DeepSpeed, fairseq or apex has lowered the loss scale as far as it goes.",
        "None known. One overflow and a lower scale are healthy, and are not reported.",
        "look for a NaN in the forward pass, which no scale can fix; bfloat16 needs no scale",
        r"loss scale already at minimum|Minimum loss scale reached|reducing loss scale to 0\.0\s*$",
        summary="the gradients are NaN or infinite at every loss scale, down to its minimum",
        likely="the loss or the activations are already non-finite",
        unseen=_UNSEEN_NAN_ORIGIN,
    ),
    Rule(
        "nan-in-backward",
        "nonfinite-backward",
        "Anomaly detection names a backward function, or gradient clipping finds a non-finite norm.",
        "The forward pass may have produced the NaN, and the backward function only propagated it.",
        "look for sqrt, log, pow or a norm at 0, also in a branch that torch.where masks away",
        r"returned nan values in its|total norm of order .{0,60} is non-finite|(?i:found nan in .{0,20}grad)",
        unseen=_UNSEEN_NAN_ORIGIN,
    ),
    Rule(
        "nan-gradient-norm",
        "nonfinite-backward",
        "A log prints a non-finite gradient norm ten times, and never a finite one again.",
        "The NaN may come from the forward pass: Hugging Face's Trainer prints a NaN loss as an ordinary number.",
        _NAN_ORIGIN_ADVICE,
        r"^the gradient norm .{0,10}non-finite",
        unseen="whether the forward or the backward pass made the NaN",
    ),
    Rule(
        "nan-weights",
        "nonfinite-update",
        "The job's own check says that weights or parameters are NaN.",
        "None known.",
        "check the gradients before the update, and Adam's eps in half precision",
        r"(?i)^\w+: [^\n]{0,60}(?:\b(?:weights?|parameters?)\b[\w .']{0,40} (?:is|are|contains?) nan\b"
        r"|\bnans? (?:\w+ ){0,2}in (?:\w+ )?(?:weights|parameters))",
        unseen=_UNSEEN_NAN_ORIGIN,
    ),
    Rule(
        "nan-input",
        "nonfinite-data",
        "scikit-learn, SciPy or the job's own check refuses an input that holds NaN.",
        "The input may be the model's own output.",
        "check the data, and what made it",
        r"Input (?:\w+ )?contains (?:NaN|infinity)|must not contain infs or NaNs|found (?:nan|inf) in (?:obs|reward)",
        unseen=_UNSEEN_NAN_ORIGIN,
    ),
    Rule(
        "nan-loss",
        "nonfinite-forward",
        "The job's own check stops it for a NaN, or its log prints a NaN loss and never a finite one again.",
        "A metric that is named like a loss, and is NaN because it has no data.",
        _NAN_ORIGIN_ADVICE,
        r"(?i)^[^\n]{0,200}loss[^\n]{0,40}\b(?:nan|inf|infinite|non-?finite|not finite)\b"
        r"|\b(?:nan|non-?finite) (?:\w+ ){0,3}loss"
        r"|invalid value \((?:nan|inf)\) encountered in|Tensor had (?:NaN|Inf)",
        unseen=_UNSEEN_NAN_ORIGIN,
    ),
)
