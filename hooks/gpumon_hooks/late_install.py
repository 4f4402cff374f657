"""Installs the hooks in a process that is already running."""

from __future__ import annotations

import _thread
import os

from gpumon_hooks.settings import config

_FORK_TIMEOUT_SECONDS = 5.0

_install_lock = _thread.allocate_lock()
_lock_holder_ids: set[int] = set()


def install_hooks(environment: dict[str, str], from_outside: bool) -> None:
    """Idempotent. Does nothing if a live monitor already has this process, or if the new monitor's socket is gone."""
    with _install_lock:
        from gpumon_hooks import settings, startup
        from gpumon_hooks.process.channel import channel

        if channel.is_monitor_reachable() or not os.path.exists(environment["GPUMON_SOCKET"]):
            return
        if channel.is_open:  # The previous monitor was killed.
            startup.uninstall()
        os.environ.update(environment | settings.build_python_path())
        config.is_late_install = True
        startup.install(mid_step=from_outside)


def _acquire_before_fork() -> None:
    """Delays a fork during an install: the child would inherit partial hooks and held import locks."""
    if _install_lock.acquire(timeout=_FORK_TIMEOUT_SECONDS):
        _lock_holder_ids.add(_thread.get_ident())


def _release_after_fork() -> None:
    if _thread.get_ident() in _lock_holder_ids:
        _lock_holder_ids.clear()
        _install_lock.release()


os.register_at_fork(
    before=_acquire_before_fork, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
)
