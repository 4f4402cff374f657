"""Tracks whether the loss or the gradient norm that a job prints became non-finite and stayed non-finite."""

from __future__ import annotations

import re

from gpumon.logs import lines
from gpumon.logs.lines import Line
from gpumon.logs.log_match import REPORT, LogMatch, Scope

# These patterns match a line without its digits, in which a finite number is a bare decimal point. Each starts with a
# literal, which makes the search faster.
_VALUE = r"""(?: is|\(s\))?["' :=|(\[]{1,30}(?:tensor\()?[-+]?(?:(?P<nonfinite>(?i:nan|inf))\b|\.)"""
_NOT_TRAINING = "".join(
    f"(?<!(?i:{word}).[Ll]oss)" for word in ("val", "valid", "validation", "test", "dev", "best", "min", "aux")
)
_LOSS = re.compile(rf"oss(?<=[Ll]oss){_NOT_TRAINING}{_VALUE}")
_GRADIENT_NORM = re.compile(rf"rad[_ ][Nn]orm{_VALUE}")
# A loss scaler routinely skips a few steps, so a few non-finite values are not a failure.
_MIN_NONFINITE_LOSSES, _MIN_NONFINITE_NORMS = 3, 10


class MetricTracker:
    def __init__(self, name: str, pattern: re.Pattern[str], min_count: int) -> None:
        self._name, self._pattern, self._min_count = name, pattern, min_count
        self._was_finite = False
        self._first_nonfinite_line: Line | None = None
        self._nonfinite_count = 0

    def prefilter(self, templates: str) -> bool:
        """Checks the distinct `templates` of a block.

        Returns True if one has a non-finite value, in which case the caller must pass the block's values to
        `record_value` in order.
        """
        if self._pattern.search(templates) is None:
            return False
        lowered = templates.lower()
        if ("nan" in lowered or "inf" in lowered) and any(
            match["nonfinite"] for match in self._pattern.finditer(templates)
        ):
            return True
        self._was_finite, self._first_nonfinite_line, self._nonfinite_count = True, None, 0
        return False

    def check_template(self, template: str) -> bool | None:
        """Returns whether the metric is non-finite in `template`, or None if `template` does not contain the metric."""
        flags = [bool(match["nonfinite"]) for match in self._pattern.finditer(template)]
        return any(flags) if flags else None

    def record_value(self, is_nonfinite: bool, raw: bytes, number: int) -> None:
        if not is_nonfinite:
            self._was_finite, self._first_nonfinite_line, self._nonfinite_count = True, None, 0
            return
        self._first_nonfinite_line = self._first_nonfinite_line or Line(
            number, lines.clean_text(raw[: lines.MAX_CHARACTERS]).strip()
        )
        self._nonfinite_count += 1

    def build_match(self) -> LogMatch | None:
        """A metric that was never finite is weaker evidence, since some jobs print NaN before their first value."""
        is_persistent = self._nonfinite_count >= self._min_count
        if self._first_nonfinite_line is None or not (is_persistent or (self._was_finite and self._pattern is _LOSS)):
            return None
        scope = (
            Scope.PROCESS if self._was_finite and is_persistent else Scope.SCRIPT if self._was_finite else Scope.UNKNOWN
        )
        text = f"the {self._name} {'turned non-finite' if self._was_finite else 'is non-finite from the start'}"
        frequency = f"{self._nonfinite_count} times" if self._nonfinite_count > 1 else "once"
        evidence = [self._first_nonfinite_line.text[:200], f"it is printed so {frequency}, and never finite after that"]
        return LogMatch(REPORT, self._first_nonfinite_line, scope, text, evidence=evidence)


def create_trackers() -> list[MetricTracker]:
    return [
        MetricTracker("loss", _LOSS, _MIN_NONFINITE_LOSSES),
        MetricTracker("gradient norm", _GRADIENT_NORM, _MIN_NONFINITE_NORMS),
    ]
