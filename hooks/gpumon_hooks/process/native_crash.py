"""Has faulthandler write the Python stacks to the run's `.crash` file on a segfault or an abort.

faulthandler has one destination. A job that chooses its own keeps it, and the monitor looks for the dump in the
file that the job chose, or in its output.
"""

from __future__ import annotations

import _thread
import faulthandler
import os
import sys

from gpumon_hooks.process import lifecycle, patches
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import BuiltinWrapper, guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Below faulthandler's limit by a margin for native threads, which `_thread._count` omits.
_MANY_THREADS_COUNT = 64
_MAX_DUMPED_THREADS = 10_000

_enable, _disable, _is_enabled = faulthandler.enable, faulthandler.disable, faulthandler.is_enabled


class _DumpState:
    """Lives as long as the process, as faulthandler's own state does."""

    def __init__(self) -> None:
        self.job_owns_handler = False
        # The descriptor that the job passed to faulthandler.enable.
        self.job_descriptor = 2
        # The descriptor and inode of each `.crash` file that is open.
        self.descriptors: list[tuple[int, int]] = []


_state = _DumpState()


def install() -> None:
    _state.job_owns_handler = _is_enabled()
    patches.replace_attribute(faulthandler, "enable", BuiltinWrapper(_enable_for_job, _enable, "faulthandler"))
    patches.replace_attribute(faulthandler, "disable", BuiltinWrapper(_disable_for_job, _disable, "faulthandler"))
    patches.replace_attribute(
        faulthandler, "is_enabled", BuiltinWrapper(lambda: _state.job_owns_handler, _is_enabled, "faulthandler")
    )
    lifecycle.state.after_thread_start.append(_update_dump_options)
    lifecycle.state.after_fork.append(enable_dump)
    lifecycle.state.after_fork_report.append(report_dump_path)
    lifecycle.state.before_detach.append(_uninstall)
    enable_dump()
    report_dump_path()


@guarded
def enable_dump() -> None:
    if _state.job_owns_handler or not channel.is_open:
        return
    path = channel.get_log_path("crash")
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    _enable(descriptor, **_get_dump_options())
    _state.descriptors[:] = [entry for entry in _state.descriptors if entry[0] != descriptor]
    _close_descriptors()
    _state.descriptors.append((descriptor, os.fstat(descriptor).st_ino))


def _get_dump_options() -> dict[str, Any]:
    """faulthandler dumps the newest 100 threads, which may leave out the one that crashed."""
    if sys.version_info >= (3, 15):
        return {"all_threads": True, "max_threads": _MAX_DUMPED_THREADS}
    return {"all_threads": _thread._count() < _MANY_THREADS_COUNT}


def _update_dump_options() -> None:
    if _thread._count() >= _MANY_THREADS_COUNT and not _state.job_owns_handler and _state.descriptors and _is_enabled():
        _enable(_state.descriptors[-1][0], **_get_dump_options())


@guarded
def report_dump_path() -> None:
    """Reports the file that the job chose for faulthandler. Ray, for example, gives each worker its own log."""
    link = f"/proc/self/fd/{_state.job_descriptor}"
    if _state.job_owns_handler and os.path.isfile(link):
        channel.send("crash_log", path=os.readlink(link), offset=os.stat(link).st_size)


def _uninstall() -> None:
    disable_dump()
    _close_descriptors()


def _close_descriptors() -> None:
    while _state.descriptors:
        descriptor, inode = _state.descriptors.pop()
        try:
            if os.fstat(descriptor).st_ino == inode:  # The job may have closed it and reused its number.
                os.close(descriptor)
        except OSError:
            pass


def disable_dump() -> None:
    """Call before a library installs its signal handlers. A later `enable_dump` then runs first and chains to them."""
    if not _state.job_owns_handler:
        _disable()


def _enable_for_job(*args: Any, **kwargs: Any) -> None:
    _enable(*args, **kwargs)
    file = args[0] if args else kwargs.get("file")
    file = sys.stderr if file is None else file
    _state.job_owns_handler, _state.job_descriptor = True, file if isinstance(file, int) else file.fileno()
    report_dump_path()


def _disable_for_job() -> bool:
    was_enabled, _state.job_owns_handler = _state.job_owns_handler, False
    if was_enabled:
        _disable()
        enable_dump()
    return was_enabled
