"""The job's output, processed to match what a terminal would display."""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from gpumon.diagnosis.cuda import asserts
from gpumon.views.styled import DIM, Line, make_line, make_span

NOT_CAPTURED_MESSAGE = (
    "gpumon did not start this job, so it has none of its output. Look where the job itself writes it."
)
_MAX_LINE_LENGTH = 2000
_ESCAPE_SEQUENCE_PATTERN = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")


class OutputLine(NamedTuple):
    text: str
    repeat_count: int = 1

    def format_line(self) -> Line:
        truncation_note = make_span(
            f" … {len(self.text) - _MAX_LINE_LENGTH:,} more" if len(self.text) > _MAX_LINE_LENGTH else "", DIM
        )
        return make_line(
            self.text[:_MAX_LINE_LENGTH],
            truncation_note,
            make_span(f"  x{self.repeat_count:,}" if self.repeat_count > 1 else "", DIM),
        )


def parse_output(output: str, collapse_repeats: bool = True) -> list[OutputLine]:
    """Splits `output` into lines, without escape sequences and with only the final state of each progress bar."""
    output = _ESCAPE_SEQUENCE_PATTERN.sub("", output)
    output = asserts.collapse_repeated_assertions(output) if collapse_repeats and "Assertion" in output else output
    lines = output.removesuffix("\n").split("\n") if output else []
    if "\r" in output:
        lines = [text.rstrip("\r").rpartition("\r")[2] for text in lines]
    if not collapse_repeats:
        return list(map(OutputLine, lines))
    return [OutputLine(text, len(list(group)) if text else 1) for text, group in itertools.groupby(lines)]
