"""Stack frames as `[file, line, function]`, outermost first, and the owner of each frame's code."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType
    from typing import Any

    Frame = Sequence[Any]

USER, LIBRARY, TORCH, PYTHON, GPUMON = "user", "library", "torch", "python", "gpumon"
STDLIB = os.path.dirname(os.__file__)
MAX_DEPTH = 100

# The name of the frames through which the tape calls torch.
TRAMPOLINE = "<gpumon>"


def get_owner(file: str, stdlib: str = STDLIB) -> str:
    if "/gpumon_hooks/" in file or "/gpumon_replay/" in file:
        return GPUMON
    _, installed, relative_path = file.replace("/dist-packages/", "/site-packages/").rpartition("/site-packages/")
    if installed:
        return TORCH if relative_path.startswith("torch/") else LIBRARY
    if "/torchinductor_" in file:  # The code that torch.compile generates.
        return TORCH
    # Seen from outside a process, `stdlib` has its symlinks resolved, and the frames do not.
    if file.startswith((stdlib + "/", "<frozen ")) or "/lib/python3." in file:
        return PYTHON
    torch_directories = getattr(
        sys.modules.get("torch"), "__path__", ()
    )  # A build from source is not in site-packages.
    return TORCH if any(file.startswith(directory + "/") for directory in torch_directories) else USER


def remove_hook_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if frame[2] != TRAMPOLINE and get_owner(frame[0]) != GPUMON]


def extract_stack(frame: FrameType | None) -> list[Frame]:
    frames: list[Frame] = []
    while frame is not None and len(frames) < MAX_DEPTH:
        frames.append([frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name])
        frame = frame.f_back
    return remove_hook_frames(frames[::-1])


def find_innermost(frames: Sequence[Frame], expected_owner: str, stdlib: str = STDLIB) -> Frame | None:
    owned = [frame for frame in frames if get_owner(frame[0], stdlib) == expected_owner]
    # Generated code, such as a dataclass's __init__, has no line to show.
    readable = [frame for frame in owned if not frame[0].startswith("<")]
    return (readable or owned)[-1] if owned else None


def find_blamed(frames: Sequence[Frame], stdlib: str = STDLIB) -> Frame | None:
    """The innermost frame of the user's own code, else of a library other than torch."""
    return find_innermost(frames, USER, stdlib) or find_innermost(frames, LIBRARY, stdlib)
