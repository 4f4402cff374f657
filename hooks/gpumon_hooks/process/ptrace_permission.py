"""Lets the monitor read this process's stacks where Yama allows tracing only by an ancestor."""

from __future__ import annotations

import sys

from gpumon_hooks.process import lifecycle
from gpumon_hooks.process.import_hooks import call_on_import
from gpumon_hooks.settings import config

_PR_SET_PTRACER = 0x59616D61


def install() -> None:
    call_on_import("ctypes", lambda _: _allow_monitor())  # torch and NumPy both load it.
    lifecycle.state.after_fork.append(_allow_monitor)
    lifecycle.state.before_detach.append(lambda: _set_ptracer(0))


def _allow_monitor() -> None:
    _set_ptracer(config.monitor_pid)


def _set_ptracer(pid: int) -> None:
    if (ctypes := sys.modules.get("ctypes")) is not None and config.monitor_pid:
        # Fails with EINVAL without Yama.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))
