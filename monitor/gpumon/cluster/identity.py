"""Derives a key that is the same on all nodes of one job, without communication between them."""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Mapping, Sequence


def compute_job_key(name: str | None, command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """Return None for a job with a single monitor. `name` is the value of --job."""
    identifiers: Sequence[str | None] | None = (
        [name]
        if name
        else _get_torchrun_identifiers(command, environment)
        or _get_srun_identifiers(environment)
        or _get_launcher_identifiers(environment)
    )
    return hashlib.sha256(repr(identifiers).encode(errors="replace")).hexdigest()[:8] if identifiers else None


def get_node_name(environment: Mapping[str, str]) -> str:
    return environment.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def _get_torchrun_identifiers(command: Sequence[str], environment: Mapping[str, str]) -> list[str | None] | None:
    """torchrun reads each option missing from `command` from a PET_ variable, which Kubeflow sets."""
    node_count, *rendezvous = (
        _get_option_value(command, name) or environment.get(f"PET_{name.upper().replace('-', '_')}")
        for name in ("nnodes", "rdzv-id", "rdzv-endpoint", "master-addr", "master-port")
    )
    return None if node_count in (None, "1", "1:1") else rendezvous


def _get_srun_identifiers(environment: Mapping[str, str]) -> list[str | None] | None:
    if (_parse_integer(environment.get("SLURM_STEP_NUM_TASKS")) or 1) == 1:
        return None
    return [environment.get(f"SLURM_{name}") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]


def _get_launcher_identifiers(environment: Mapping[str, str]) -> list[str | None] | None:
    """Identify a job whose launcher has started gpumon itself as a rank."""
    if (_parse_integer(environment.get("WORLD_SIZE")) or 1) == 1 or "MASTER_PORT" not in environment:
        return None
    return [environment.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")]


def _get_option_value(command: Sequence[str], name: str) -> str | None:
    for argument, next_argument in zip(command, [*command[1:], None], strict=True):
        option, separator, value = argument.partition("=")
        if option.replace("_", "-") == f"--{name}":
            return value if separator else next_argument
    return None


def _parse_integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
