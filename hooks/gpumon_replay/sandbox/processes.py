"""Skips the step's commands, which then succeed without output, and its signals to other processes."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable

from gpumon_replay.sandbox.patching import patch_function, patch_method
from gpumon_replay.sandbox.policy import Command, Policy, get_program_name

# The second is for a command whose standard input is a pipe.
NO_OP_COMMANDS = (["/bin/sh", "-c", ":"], ["/bin/sh", "-c", "cat > /dev/null"])


def skip_commands_and_signals(policy: Policy) -> None:
    def start_process(
        original: Callable[..., object], process: object, args: Command, *rest: object, **options: object
    ) -> None:
        if not policy.allows_command():
            policy.record_withheld(f"run {get_program_name(args)}")
            args = NO_OP_COMMANDS[options.get("stdin") == subprocess.PIPE]
            options = {
                name: value for name, value in options.items() if name not in ("shell", "executable", "cwd", "env")
            }
        original(process, args, *rest, **options)

    def run_shell(original: Callable[..., int], command: Command) -> int:
        if policy.allows_command():
            return original(command)
        policy.record_withheld(f"run {get_program_name(command)}")
        return 0

    def send_signal(original: Callable[..., None], pid: int, number: int) -> None:
        if policy.allows_signal(pid, number):
            original(pid, number)
        else:
            policy.record_withheld(f"send signal {number:d} to pid {pid}")

    patch_method(subprocess.Popen, "__init__", start_process)
    patch_function(os, "system", run_shell)
    for name in ("kill", "killpg"):
        patch_function(os, name, send_signal)
