"""Formats command lines with credentials masked, because a dashboard is often on a shared screen."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from gpumon.redaction.masker import Masker
from gpumon.views import text


def format_full(command: Sequence[str]) -> str:
    return _mask_and_format(tuple(command))[0]


def format_short(command: Sequence[str]) -> str:
    return _mask_and_format(tuple(command))[1]


@functools.lru_cache(maxsize=1024)
def _mask_and_format(command: tuple[str, ...]) -> tuple[str, str]:
    masked = Masker().mask_command(command)
    # The kernel runs an installed script, such as torchrun, as the argument of its interpreter.
    is_script = re.fullmatch(r"\S*python[\d.]* \S*/bin/[\w-]+", " ".join(masked[:2]))
    return " ".join(masked), text.shorten_command(masked[1:] if is_script else masked)
