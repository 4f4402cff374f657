"""Hooks for a Ray worker, which catches its tasks' exceptions and sends them to their callers."""

from __future__ import annotations

from gpumon_hooks.formats import events
from gpumon_hooks.process import exceptions, native_crash
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.import_hooks import call_on_import


def install() -> None:
    channel.send("process_role", role=events.RAY_WORKER)
    call_on_import("ray.exceptions", lambda module: exceptions.patch_exception_wrapper(module.RayTaskError))
    # Ray turns faulthandler on before it gives the worker a log of its own.
    call_on_import("torch", lambda _: native_crash.report_dump_path())
