"""Removes source code from the text of a shared copy: the lines in printed tracebacks, and the names of operands."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gpumon.diagnosis.updates import NONFINITE_SCAN_PREFIX

# The next lines are source, after a traceback's frame and after the location of a warning.
_LOCATION = re.compile(r'File "[^"\n]*", line \d+|\.py:\d+: \w*Warning: ')
# These lines end the quoted source. All other lines may be source, since TorchScript does not indent it.
_TRACEBACK_TEXT = re.compile(
    r"(?:[a-z_][\w.]*\.)?[A-Z]\w*(?:: .*)?$|(?:Original )?Traceback \(|During handling of |The above exception "
)
# A traceback inside the repr of an exception.
_ESCAPED_SOURCE = re.compile(r'(", line \d+, in [^\\\n]{1,200})(?:\\n {4}(?:(?!\\n).)*)+')
_OPERAND_NAMES = (
    (re.compile(r"( / 0(?: at element \[[\d, ]*\] of [\d x]+)?): .* is 0 there"), r"\1"),
    (re.compile(rf"^{NONFINITE_SCAN_PREFIX}.*(?=\[[\d, ]*\] is )"), f"{NONFINITE_SCAN_PREFIX}an array"),
)
_MAX_EVIDENCE_LENGTH = 300


def remove_source(documents: dict[str, object]) -> Any:
    """A finding's evidence is the last line of its message, which is a source line if the message was truncated."""
    texts = (text for text in _find_strings(documents) if "\n" in text)
    quoted = {
        line.strip()[:_MAX_EVIDENCE_LENGTH] for text in texts for line, is_source in _mark_lines(text) if is_source
    }

    def clean_value(value: object, name: str = "") -> object:
        if isinstance(value, dict):
            return {key: clean_value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [clean_value(item) for item in value if name != "evidence" or item not in quoted]
        return _clean_text(value) if isinstance(value, str) else value

    return clean_value(documents)


def _clean_text(text: str) -> str:
    for pattern, replacement in (*_OPERAND_NAMES, (_ESCAPED_SOURCE, r"\1")):
        text = pattern.sub(replacement, text)
    return "\n".join(line for line, is_source in _mark_lines(text) if not is_source)


def _mark_lines(text: str) -> Iterator[tuple[str, bool]]:
    """Yields each line, and whether it quotes source."""
    is_quoting = False
    for line in text.split("\n"):
        is_location = bool(_LOCATION.search(line))
        is_quoting = is_location or (is_quoting and not _TRACEBACK_TEXT.match(line))
        yield line, is_quoting and not is_location


def _find_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_strings(item)
