"""Reads the C stack that faulthandler prints from Python 3.14."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from gpumon.state.records import Frame

_FRAME_PATTERN = re.compile(
    r'\s*Binary file "(.{1,1000})"(?:, at ([^\s+-]{0,2000})([+-]0x[0-9a-f]{1,16}))? \[0x[0-9a-f]+\]'
)
_NESTED_NAME, _NAME_LENGTH = re.compile(r"_Z(?:NK?)?(?=\d)"), re.compile(r"\d{1,3}")
_MAX_DESCRIBED_FRAMES, _MAX_SYMBOL_LENGTH = 6, 100


def parse_frame(line: str) -> Frame | None:
    """Returns `(library, 0, symbol)`, like a native frame from pystack. A frame with no symbol has its offset."""
    if (frame := _FRAME_PATTERN.match(line)) is None:
        return None
    return frame[1], 0, _demangle(frame[2]) if frame[2] else frame[3] or "?"


def trim_stack(printed_frames: Sequence[Frame]) -> list[Frame]:
    """Returns the frames from the interpreter's call to the crash, outermost first.

    `printed_frames` starts with faulthandler's frames, in the interpreter's binary, and libc's signal trampoline.
    """
    interpreter = printed_frames[0][0] if printed_frames else None
    crash_frames = list(itertools.dropwhile(lambda frame: frame[0] == interpreter, printed_frames))[1:]
    native = list(itertools.takewhile(lambda frame: not frame[2].startswith("_PyEval_EvalFrame"), crash_frames))[::-1]
    return list(itertools.dropwhile(lambda frame: frame[0] == interpreter, native)) or native


def describe_stack(frames: Sequence[Frame]) -> list[str]:
    """Returns one line of evidence, or none. Consecutive frames without a symbol in one library count as one."""
    names = []
    for library, _, symbol in reversed(frames):
        file_name = PurePosixPath(library).name
        names.append(file_name if symbol.startswith(("+", "-", "?")) else f"{symbol} ({file_name})")
    distinct = [name for name, _ in itertools.groupby(names)]
    return [f"C stack, innermost first: {' < '.join(distinct[:_MAX_DESCRIBED_FRAMES])}"] if distinct else []


def _demangle(symbol: str) -> str:
    """Reads only the qualified name of a C++ symbol, without template and parameter types."""
    parts, index = [], prefix.end() if (prefix := _NESTED_NAME.match(symbol)) else len(symbol)
    while length := _NAME_LENGTH.match(symbol, index):
        index = length.end() + int(length[0])
        parts.append(symbol[length.end() : index])
        if not symbol.startswith("_ZN"):
            break
    return ("::".join(parts) or symbol)[:_MAX_SYMBOL_LENGTH]
