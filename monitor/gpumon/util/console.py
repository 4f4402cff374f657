"""Escapes control characters in untrusted text, and writes to standard error."""

from __future__ import annotations

import contextlib
import os
import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Returns `text` with every character that a terminal would interpret replaced by its escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def write_stderr(message: str) -> None:
    """Ignores write errors, so that a closed standard error does not replace the job's exit status."""
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
