"""Finds the core file that a crashed process left, where the kernel writes cores to plain files."""

from __future__ import annotations

import contextlib
import glob
import re
from pathlib import Path

from gpumon.probes import stacks
from gpumon.redaction.masker import Masker
from gpumon.state.process import Process
from gpumon.state.records import ThreadStack


def read_core_threads(process: Process, masker: Masker) -> list[ThreadStack] | None:
    with contextlib.suppress(OSError):
        core_pattern = Path("/proc/sys/kernel/core_pattern").read_text().strip()
        glob_pattern = re.sub("%.", "*", core_pattern.replace("%p", str(process.pid))) + "*"
        for name in glob.glob(str(Path(glob.escape(process.start["folder"]), glob_pattern))):
            if (
                (core_path := Path(name)).is_file()
                and core_path.stat().st_mtime >= process.start["time"]
                and _is_elf(core_path)
            ):
                with contextlib.suppress(stacks.StackReadError):
                    pid, threads = stacks.read_core_stacks(core_path, None, masker)
                    if pid == process.pid:
                        return threads
    return None


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
