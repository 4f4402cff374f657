"""Rules for an invalid index or value: the assertion that a kernel prints, and the equivalent CPU error."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext

# The pattern starts with a literal, so that matching takes linear time on long lines.
_ASSERTION = re.compile(r"block: \[[\d, ]+\], thread: \[[\d, ]+\] Assertion `?(.{1,500}?)[`']? failed")
_DEFAULT_UNSEEN = "the op, the value and the sample"


class Assertion(NamedTuple):
    condition: str
    thread_count: int

    @property
    def rule(self) -> Rule:
        return next(rule for rule, condition in _RULE_CONDITIONS if re.search(condition, self.condition))


def find_first_assertion(output: str) -> Assertion | None:
    conditions = _ASSERTION.findall(output)
    return Assertion(conditions[0], conditions.count(conditions[0])) if conditions else None


def collapse_repeated_assertions(output: str) -> str:
    """Replaces consecutive lines of `output` that have the same assertion with one line and a count."""
    lines: list[str] = []
    previous, repeat_count = None, 0
    for line in [*output.split("\n"), ""]:
        condition = match[1] if (match := _ASSERTION.search(line)) else None
        if condition is not None and condition == previous:
            repeat_count += 1
            continue
        if repeat_count:
            lines[-1] += f" [and {repeat_count} more threads]"
        lines.append(line)
        previous, repeat_count = condition, 0
    return "\n".join(lines[:-1])


def _find_output_assertion(context: RuleContext) -> Assertion | None:
    return find_first_assertion(context.output)


def _find_causing_assertion(context: RuleContext) -> Assertion | None:
    if logged_assertion := context.incident.log_fields.get("assertion"):
        assertion = find_first_assertion(logged_assertion["text"])
        return assertion and Assertion(assertion.condition, logged_assertion["threads"])
    return (
        find_first_assertion(context.text) or context.compute_once(_find_output_assertion)
        if context.is_device_lost
        else None
    )


def _create_rule(
    name: str, kind: str, summary: str, advice: str | None, condition: str, cpu_pattern: str, **overrides: str
) -> tuple[Rule, str]:
    def check(context: RuleContext) -> RuleMatch | None:
        if (assertion := _find_causing_assertion(context)) is None:
            return (
                RuleMatch()
                if cpu_pattern and re.search(cpu_pattern, context.text) and context.is_original_error
                else None
            )
        if assertion.rule.name != name:
            return None
        thread_text = f"{assertion.thread_count} threads" if assertion.thread_count > 1 else "1 thread"
        assertion_text, log_line = f"the kernel asserted `{assertion.condition[:200]}` in {thread_text}", None
        if logged_assertion := context.incident.log_fields.get("assertion"):
            log_line = logged_assertion["log_line"]
        return RuleMatch([assertion_text], is_asynchronous=True, log_line=log_line)

    evidence = f"A kernel assertion{', or the equivalent CPU error' * bool(cpu_pattern)}: {summary}."
    false_alarms = overrides.pop("false_alarms", "None known.")
    likely, unseen = overrides.get("likely"), overrides.get("unseen", _DEFAULT_UNSEEN)
    return Rule(name, kind, evidence, false_alarms, advice, None, check, summary, likely, unseen), condition


_INDEX_ADVICE = "check the code that computes the index, and any padding value in it"
# The two patterns of each rule match the kernel's assertion condition and the equivalent CPU error.
_RULE_CONDITIONS = (
    _create_rule(
        "nan-probabilities",
        "bad-distribution",
        "multinomial was given NaN, infinite or negative probabilities",
        "look for a NaN made earlier: it is the usual cause",
        r"probability tensor contains|\bval >= zero|ge\(val, zero\)|_isnan\(val\)|isinf\(val\)|^!\(val < zero\)",
        r"probability tensor contains|encountering probability entry",
        likely="they are NaN, which fails the test for a negative entry too",
        unseen="where the NaN was made",
        false_alarms="Logits passed as probabilities are really negative.",
    ),
    _create_rule(
        "zero-probabilities",
        "value-range",
        "multinomial was given probabilities that sum to 0",
        "leave at least one choice with a positive probability",
        r"invalid multinomial distribution|cumdist\[size - 1\] >|sum > accZero",
        r"invalid multinomial distribution \(sum of",
    ),
    _create_rule(
        "label-out-of-range",
        "index-range",
        "a class label is out of range",
        "keep the labels below the number of classes, and give padding the ignore_index",
        r"t < n_classes|target(?:_k|_idx)? >= 0 && target(?:_k|_idx)? < dim",
        r"Target -?\d+ is out of bounds|cur_target < n_classes|label value of -?\d+ which is outside",
    ),
    _create_rule(
        "embedding-index",
        "index-range",
        "an index is out of range in an embedding, index_select or gather",
        "keep the ids below the table's size; after adding tokens, resize the embeddings",
        r"srcIndex < srcSelectDimSize|vectorized gather kernel index out of bounds|index_select\(\)|embedding_renorm_"
        r"|in EmbeddingBag|input_idx < numRows",
        r"index out of range in self|out of DATA bounds|indices\[[\d,]+\] = -?\d+ is not in \[",
    ),
    _create_rule(
        "gather-index",
        "index-range",
        "an index is out of range in gather or scatter",
        _INDEX_ADVICE,
        r"idx_dim < index_size|indexValue < (?:src|tensor)\.sizes|scatter (?:kernel )?index out of bounds",
        r"RuntimeError: index -?\d+ is out of bounds for dimension",
    ),
    _create_rule(
        "tensor-index",
        "index-range",
        "an index is out of range in tensor[index]",
        _INDEX_ADVICE,
        r"index < sizes\[i\]",
        r"IndexError: index -?\d+ is out of bounds for dimension",
    ),
    _create_rule(
        "compiled-index",
        "index-range",
        "an index is out of range in a compiled kernel",
        _INDEX_ADVICE,
        r"^index out of bounds: ",
        "",
    ),
    _create_rule(
        "other-index",
        "index-range",
        "an index is out of range in index_add, index_copy, index_fill, take, put or a similar op",
        _INDEX_ADVICE,
        r"index (?:is )?out of bounds|dstIndex < dst\w+DimSize",
        "",
    ),
    _create_rule(
        "bce-input",
        "value-range",
        "binary cross-entropy was given a probability that is NaN or outside 0 to 1",
        "pass logits to binary_cross_entropy_with_logits instead",
        r"input_val >= zero|input >= 0\. &&",
        r"all elements of input should be between 0 and 1",
    ),
    _create_rule(
        "bce-target",
        "value-range",
        "binary cross-entropy was given a target outside 0 to 1",
        "scale the targets into 0 to 1, and mask out padding",
        r"target_val >= zero",
        r"all elements of target should be between 0 and 1",
    ),
    _create_rule(
        "bernoulli-probability",
        "value-range",
        "bernoulli was given a probability that is NaN or outside 0 to 1",
        "apply a sigmoid first, or clamp",
        r"p[1-4] <= 1",
        r"p_in >= 0 && p_in <= 1",
    ),
    _create_rule("kernel-assert", "device-assert", "an assertion failed in a GPU kernel", None, "", ""),
)
RULES = tuple(rule for rule, _ in _RULE_CONDITIONS)
