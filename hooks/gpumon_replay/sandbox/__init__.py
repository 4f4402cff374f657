"""Isolates a replay from files, processes and hosts outside its own directories. It does not import torch.

`kernel` enforces the isolation, as far as this kernel allows. `audit` enforces it for Python code on any kernel.
`filesystem`, `network` and `processes` substitute harmless operations first, so that the step can continue.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from gpumon_replay.sandbox import audit, filesystem, kernel, network, processes
from gpumon_replay.sandbox.policy import Policy


def enter_sandbox(writable_directories: Sequence[str], log_path: str) -> None:
    """Irreversible, and must run before any thread starts. Each withheld operation is a line in `log_path`."""
    directories = [os.path.realpath(directory) for directory in writable_directories]
    sys.dont_write_bytecode = True
    has_namespaces, has_landlock = kernel.enter_namespaces(directories), kernel.apply_landlock(directories)
    policy = Policy(directories, log_path, is_kernel_enforced=has_namespaces or has_landlock)
    filesystem.redirect_writes(policy, os.path.join(directories[0], "shadow"))
    network.discard_traffic(policy)
    processes.skip_commands_and_signals(policy)
    audit.install_hook(policy)
