"""Finds, in a directory, the edited versions of the files that a bundle holds."""

from __future__ import annotations

import os
import re
import tokenize
from pathlib import Path, PurePosixPath

from gpumon.errors import BadInput
from gpumon.forensics.pruning import restore_omitted
from gpumon_hooks.formats.replay_protocol import SourceEdit


def find_edited_files(sources: dict[str, str], directory: Path) -> dict[str, SourceEdit]:
    """Returns each file in `directory` that differs from its version in `sources`, by recorded name."""
    matches = sorted(
        (match for recorded in sources if (match := _find_matching_file(recorded, directory))), reverse=True
    )
    recorded_by_path: dict[Path, str] = {}
    for _, path, recorded in matches:
        recorded_by_path.setdefault(path, recorded)
    if not recorded_by_path:
        names = ", ".join(sorted({PurePosixPath(recorded).name for recorded in sources})[:5])
        raise BadInput(f"{directory} holds none of the step's source files ({names})")
    edited: dict[str, SourceEdit] = {}
    for path, recorded in recorded_by_path.items():
        try:
            with tokenize.open(path) as file:
                text = _apply_recorded_masks(sources[recorded], file.read())
        except (OSError, SyntaxError, ValueError) as error:
            raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
        recorded_text = restore_omitted(sources[recorded], text)
        if _get_code_lines(text) != _get_code_lines(recorded_text):
            # A file edited in place needs a distinct path string, since one replay has lines of both versions.
            name = os.path.join(path.parent, ".", path.name) if str(path) == recorded else str(path)
            edited[recorded] = {"path": name, "text": text, "recorded_text": recorded_text}
    return edited


def _get_code_lines(text: str) -> list[str]:
    """The bundle's copy lacks the comments between its statements."""
    return ["" if line.lstrip().startswith("#") else line for line in text.split("\n")]


def _apply_recorded_masks(recorded: str, text: str) -> str:
    """Replaces each line of `text` that differs from a line of `recorded` only in masked secrets with that line."""
    masked: dict[int, set[bytes]] = {}
    for line in recorded.encode().split(b"\n"):
        if b"***" in line:
            masked.setdefault(len(line), set()).add(line)
    lines = [
        next((masked_line for masked_line in masked.get(len(line), ()) if _is_masked_form(masked_line, line)), line)
        for line in text.encode().split(b"\n")
    ]
    return b"\n".join(lines).decode()


def _is_masked_form(masked: bytes, line: bytes) -> bool:
    return re.sub(rb"\*{3,}", lambda run: line[run.start() : run.end()], masked) == line


def _find_matching_file(recorded: str, directory: Path) -> tuple[int, Path, str] | None:
    """Returns the file in `directory` that shares the longest suffix with `recorded`, after the suffix's length."""
    parts = [part for part in PurePosixPath(recorded).parts if part not in ("/", "..")]
    for start in range(len(parts)):
        if os.path.isfile(path := directory.absolute().joinpath(*parts[start:])):
            return len(parts) - start, path, recorded
    return None
