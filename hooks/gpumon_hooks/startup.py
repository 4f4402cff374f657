"""Installs the hooks in this process.

Every Python process of the job runs this module, so it and `process/` import only modules that are built in or already
loaded. That excludes `typing`.
"""

from __future__ import annotations

import sys

from gpumon_hooks import settings
from gpumon_hooks.formats import events
from gpumon_hooks.process import (
    environment_variables,
    exceptions,
    import_hooks,
    lifecycle,
    native_crash,
    patches,
    ptrace_permission,
    signal_receipts,
    source_capture,
)
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import guarded, report_unchecked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def install(mid_step: bool = False) -> None:
    """`mid_step` is true if other threads of the process may be inside a training step."""
    channel.open(on_monitor_exit=guarded(uninstall))
    source_capture.install()
    lifecycle.report_process_start()
    if not channel.is_open:
        return
    lifecycle.install()
    exceptions.install()
    native_crash.install()
    import_hooks.call_on_import("gymnasium.core", _install_gymnasium_check)
    environment_variables.install()
    ptrace_permission.install()
    signal_receipts.install()
    if any(argument.endswith("ray/_private/workers/default_worker.py") for argument in sys.orig_argv[:3]):
        from gpumon_hooks.process import ray_worker

        ray_worker.install()
    is_training = mid_step and "torch" in sys.modules
    import_hooks.call_on_import("torch", lambda _: _install_training_hooks(is_training))


def uninstall() -> None:
    """Restore the process to its state before `install`. The monitor requests this by removing its socket."""
    lifecycle.uninstall()
    import_hooks.cancel_pending_hooks()
    patches.restore_attributes()
    settings.remove_from_environment()


def _install_gymnasium_check(core: ModuleType) -> None:
    from gpumon_hooks.process import gymnasium_check

    gymnasium_check.install(core)


def _install_training_hooks(mid_step: bool) -> None:
    try:
        from gpumon_hooks.training import install

        install.install(mid_step)
    except (AttributeError, ImportError, RuntimeError) as error:
        report_unchecked(events.ALL_TRAINING, f"with torch {sys.modules['torch'].__version__}: {error}")
