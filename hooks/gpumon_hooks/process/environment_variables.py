"""Sends this process's environment to the monitor, which needs the secret values in order to mask them.

The events are sent with `offer`, so that they never reach the spill file.
"""

from __future__ import annotations

import os

from gpumon_hooks.process import patches
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import BuiltinWrapper, guarded

# Both lengths are in characters.
_MAX_VALUE_LENGTH, _MAX_PACKET_LENGTH = 8000, 20_000


def install() -> None:
    """Scripts also set secrets as they run, from a .env file for instance. `os.environ` does that through putenv."""
    _send_environment()
    original = os.putenv

    def putenv(name: str | bytes, value: str | bytes, /) -> None:
        original(name, value)
        _send_variable(name, value)

    patches.replace_attribute(os, "putenv", BuiltinWrapper(putenv, original, "os"))


@guarded
def _send_environment() -> None:
    variables: dict[str, str] = {}
    size = 0
    for name, value in os.environ.copy().items():
        variables[name] = value[:_MAX_VALUE_LENGTH]
        if (size := size + len(name) + len(variables[name]) + 10) > _MAX_PACKET_LENGTH:
            channel.offer("environment", name=name, variables=variables)
            variables, size = {}, 0
    channel.offer("environment", name="", variables=variables)


@guarded
def _send_variable(name: str | bytes, value: str | bytes) -> None:
    channel.offer(
        "environment", name=os.fsdecode(name), variables={os.fsdecode(name): os.fsdecode(value)[:_MAX_VALUE_LENGTH]}
    )
