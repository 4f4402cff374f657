"""Finds the log files that the user's paths refer to, and opens them."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumon.errors import BadInput

STDIN = Path("-")
MAX_FILES = 10_000
_LOG_NAME = re.compile(r"(?i)[._](?:log|out|err|txt|std(?:out|err)|[oe]\d+)(?:[._-]|$)|^(?:std(?:out|err)|log|dmesg)")
_GZIP_MAGIC = b"\x1f\x8b"
# One in eight random bytes is such a control code. NUL is excluded, because a crash can leave a run of NULs in a log.
_CONTROL = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_SAMPLE_BYTES, _MAX_CONTROL_FRACTION = 4096, 0.04


def find_logs(paths: Sequence[Path]) -> list[Path]:
    """Returns each file in `paths` once, in order. A directory is expanded to the logs under it."""
    logs = (log for path in paths for log in (_find_in_directory(path) if path != STDIN and path.is_dir() else [path]))
    return list(dict.fromkeys(logs))


def _find_in_directory(directory: Path) -> list[Path]:
    candidates = (path for path in directory.rglob("*") if _LOG_NAME.search(path.name) and path.is_file())
    logs = list(itertools.islice(candidates, MAX_FILES + 1))
    if len(logs) > MAX_FILES:
        raise BadInput(f"{directory} holds more than {MAX_FILES} logs: name those of one job")
    if not (logs := [path for path in logs if not path.name.startswith("events.out.tfevents")]):
        raise BadInput(f"{directory} holds no file named like a log, such as *.log, *.out or *.err: name the files")
    return sorted(logs)


def get_display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def infer_rank(path: Path) -> int | None:
    match = re.search(r"(?i)rank[_.-]?(\d{1,6})\b", "/".join(path.parts[-2:]))
    return int(match[1]) if match else None


@contextlib.contextmanager
def open_log(path: Path) -> Iterator[tuple[io.BufferedReader | gzip.GzipFile, io.BufferedReader]]:
    """Yields the decompressed stream and the underlying file, which are the same object for a plain log."""
    if path == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise BadInput("name a log, or pipe one in: gpumon explain train.log")
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
            yield (gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file), file
    except OSError as error:
        raise BadInput(f"cannot read {get_display_name(path)}: {error.strerror or error}") from error


def require_text(header: bytes, path: Path) -> None:
    if header.startswith(b"PK\x03\x04"):
        raise BadInput(
            f"{get_display_name(path)} is a zip file, not a log: unpack it, or open a bundle with gpumon show"
        )
    sample = header[:_SAMPLE_BYTES]
    if len(_CONTROL.findall(sample)) > 2 + len(sample) * _MAX_CONTROL_FRACTION:
        raise BadInput(f"{get_display_name(path)} is not text: give a log, plain or gzipped")
