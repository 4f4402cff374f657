"""Atomic writes of owner-only files, and JSON encoding."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, overload

import orjson

TEMPORARY_SUFFIX = ".part"


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=TEMPORARY_SUFFIX)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(temporary_path, path)
    except BaseException:
        Path(temporary_path).unlink(missing_ok=True)
        raise


def remove_temporary_files(directory: Path) -> None:
    """Removes the temporary files that a killed gpumon left. No process may be writing in `directory`."""
    for path in directory.glob(f".*{TEMPORARY_SUFFIX}"):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def to_json(value: object, indent: bool = False) -> bytes:
    option = orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS | (orjson.OPT_INDENT_2 if indent else 0)
    try:
        return orjson.dumps(value, option=option)
    except TypeError:
        return orjson.dumps(to_json_compatible(value), option=option)


@overload
def to_json_compatible(value: str) -> str: ...
@overload
def to_json_compatible[V](value: dict[str, V]) -> dict[str, object]: ...
@overload
def to_json_compatible(value: object) -> object: ...
def to_json_compatible(value: object) -> object:
    """Converts what JSON cannot represent: bytes, lone surrogates, and huge or non-finite numbers (tagged)."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, bytes):
        return repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        return ["float", repr(value)]
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        return ["int", str(value)]
    if isinstance(value, dict):
        return {to_json_compatible(key): to_json_compatible(item) for key, item in value.items()}
    return [to_json_compatible(item) for item in value] if isinstance(value, list | tuple) else value


def find_cloudpickle_file() -> str:
    """The hooks and replay load cloudpickle by path, so the job's environment does not need to have it."""
    spec = importlib.util.find_spec("cloudpickle")
    return str(Path(spec.origin).with_name("cloudpickle.py")) if spec and spec.origin else ""
