"""Finds this user's training processes."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

import psutil

from gpumon.probes import process_tree
from gpumon.redaction.masker import Masker


class TrainingProcess(NamedTuple):
    pid: int
    command: list[str]


def find_training_processes() -> list[TrainingProcess]:
    """Returns the processes that have loaded torch, without the workers and ranks that descend from them."""
    uid = int(os.environ.get("SUDO_UID", os.getuid()))
    torch_processes = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real == uid and "/libtorch_python." in process_tree.read_memory_maps(process.pid):
                torch_processes[process.pid] = (
                    Masker().mask_command(process.cmdline()),
                    {parent.pid for parent in process.parents()},
                )
    return [
        TrainingProcess(pid, command)
        for pid, (command, ancestors) in torch_processes.items()
        if not ancestors & torch_processes.keys() and "gpumon_replay" not in " ".join(command)
    ]
