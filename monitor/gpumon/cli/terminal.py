"""Terminal detection and output that the commands share."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from gpumon.state.verdict import Verdict
from gpumon.util.console import write_stderr
from gpumon.util.files import to_json
from gpumon.views import text


def can_show_dashboard() -> bool:
    try:
        in_foreground = os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
    return in_foreground and all(map(os.isatty, (1, 2))) and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def show_progress(description: str) -> Iterator[None]:
    if is_terminal := os.isatty(2):
        write_stderr(f"{description}...")
    try:
        yield
    finally:
        if is_terminal:
            write_stderr("\r\x1b[K")


def render_verdict(verdict: Verdict, bundle: Path | None) -> str:
    return text.render_verdict(verdict, bundle, shutil.get_terminal_size((100, 24)).columns)


def print_verdict(verdict: Verdict, bundle: Path | None, as_json: bool) -> None:
    sys.stdout.buffer.write(
        to_json(verdict.to_json(), indent=True) if as_json else render_verdict(verdict, bundle).encode()
    )
    sys.stdout.flush()
