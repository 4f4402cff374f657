"""The definition of a rule: its name, its check and its documentation."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Callable, Sequence

from gpumon.diagnosis.rule_context import RuleContext


class SecondaryError(enum.IntEnum):
    """The ways in which an error reports another process's failure, in increasing order of certainty."""

    NONE = 0
    PEER_WAIT = 1
    LOST_PEER = 2
    LAUNCHER = 3


@dataclasses.dataclass(frozen=True)
class RuleMatch:
    """The result of a rule that matched. A field that is set overrides the rule's field."""

    evidence: Sequence[str] = ()
    summary: str | None = None
    likely: str | None = None
    advice: str | None = None
    kind: str | None = None
    unseen: str | None = None
    # A kernel failed asynchronously, so the host raised the error on a later line.
    is_asynchronous: bool = False
    # The cause is in another process, which the reporting process only waited for.
    is_from_other_process: bool = False
    # The log line of the cause, if it differs from the line of the error.
    log_line: int | None = None


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    kind: str
    # For docs/diagnoses.md: the condition that the rule detects, and its known false positives.
    evidence: str
    false_alarms: str
    advice: str | None = None
    # The rule matches if the error text contains `pattern` and `check` returns a match. A rule that has neither is
    # assigned by name in other code.
    pattern: str | None = None
    check: Callable[[RuleContext], RuleMatch | None] | None = None
    # The underlying cause, if the error does not state it. The error is then reported as a consequence.
    summary: str | None = None
    # The probable cause, which the evidence does not prove.
    likely: str | None = None
    # The information that a log lacks and a run under gpumon would record.
    unseen: str | None = None
    secondary_error: SecondaryError = SecondaryError.NONE

    def match(self, context: RuleContext) -> RuleMatch | None:
        if self.pattern is not None and not re.search(self.pattern, context.text):
            return None
        return self.check(context) if self.check else RuleMatch() if self.pattern else None
