"""How much of a disk gpumon's files may take. The hooks and the monitor apply the same rule.

In the directory of the mmap logs:

    PROCESS.space  the process's estimate of its checkpoint size, and the monitor's request to shed its tape
    shed.KIND      an empty file, which a full disk still accepts, for each kind of evidence that was shed
"""

from __future__ import annotations

import contextlib
import math
import os
import struct
from collections.abc import Iterator

# The space file is two 64-bit integers.
CHECKPOINT_BYTES, SHED_REQUEST = range(2)
SPACE = struct.Struct("=2q")

WEIGHTS, TAPE, OUTPUT, BUNDLE, TENSORS = "weights", "tape", "output", "bundle", "tensors"

# A job usually writes a new checkpoint before it removes the old one.
_RESERVED_CHECKPOINTS = 2
# Shedding evidence under this share of the free space would not help the job.
NEGLIGIBLE_SHARE = 0.05


def has_room(directory: str, nbytes: int = 0, checkpoint_bytes: int | None = None) -> bool:
    """Whether the files under `directory`, with `nbytes` more, leave the job its reserve.

    The reserve is two checkpoints, plus as much again as those files take, for the job's other output.
    """
    if checkpoint_bytes is None:
        checkpoint_bytes = read_checkpoint_bytes(directory)
    used, free = sum(size for _, size in list_files(directory)) + nbytes, get_free_bytes(directory) - nbytes
    return used <= free * NEGLIGIBLE_SHARE or free >= _RESERVED_CHECKPOINTS * checkpoint_bytes + used


def get_free_bytes(directory: str) -> float:
    """Infinite on a file system that reports no size."""
    disk = os.statvfs(directory)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf


def list_files(directory: str) -> Iterator[tuple[str, int]]:
    """The path and size of each file, recursively."""
    for parent, _, names in os.walk(directory):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                yield path, os.lstat(path).st_size


def read_checkpoint_bytes(directory: str) -> int:
    """The largest estimate of any process."""
    estimates = [0]
    for path, _ in list_files(directory):
        if path.endswith(".space"):
            with contextlib.suppress(OSError, struct.error), open(path, "rb") as file:
                estimates.append(SPACE.unpack(file.read())[CHECKPOINT_BYTES])
    return max(estimates)


def shed_snapshots(log_directory: str) -> None:
    """Removes the snapshots of every process. They are mapped only while being written, so this frees their blocks."""
    for path, _ in list_files(log_directory):
        if ".snapshot" in os.path.basename(path):
            with contextlib.suppress(OSError):
                os.unlink(path)
            mark_shed(log_directory, WEIGHTS)


def mark_shed(log_directory: str, kind: str) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(f"{log_directory}/shed.{kind}", os.O_WRONLY | os.O_CREAT, 0o600))
