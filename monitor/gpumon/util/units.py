"""Parses and formats sizes, durations, signals and exit statuses."""

from __future__ import annotations

import re
import signal

_PREFIXES = "KMGT"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", text, re.IGNORECASE)
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 0, 500M or 2GiB")
    return int(float(match[1]) * 1024 ** (_PREFIXES.index(match[2].upper()) + 1 if match[2] else 0))


def format_size(nbytes: float) -> str:
    power = next((power for power in range(len(_PREFIXES), 0, -1) if nbytes >= 1024**power), 0)
    return f"{nbytes / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{nbytes:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes = int(seconds // 60)
    return f"{minutes} min {int(seconds % 60)} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def get_signal_name(signal_number: int) -> str:
    return next((member.name for member in signal.Signals if member == signal_number), f"signal {signal_number}")


def describe_exit_status(status: int) -> str:
    """A negative `status` is a signal number, as in subprocess."""
    return f"killed by {get_signal_name(-status)}" if status < 0 else f"exited with status {status}"
