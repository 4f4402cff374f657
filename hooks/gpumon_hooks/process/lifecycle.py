"""Reports the starts and ends of this process, its threads and its children."""

from __future__ import annotations

import _thread
import atexit
import os
import sys

from gpumon_hooks.formats import frames
from gpumon_hooks.process import patches, source_capture
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import BuiltinWrapper, copy_metadata, guarded, strip_hook_frames
from gpumon_hooks.process.import_hooks import call_on_import
from gpumon_hooks.settings import config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from threading import Thread
    from types import ModuleType
    from typing import Any


class _LifecycleState:
    """The callbacks that other hooks register, and the ids of the parent process and of existing threads."""

    def __init__(self) -> None:
        # Threads that started before the hooks. `before_thread_end` does not run in them.
        self.existing_thread_ids: set[int] = set()
        self.parent_pid = 0
        self.before_exit: list[Callable[[], None]] = []
        self.after_thread_start: list[Callable[[], None]] = []
        self.before_thread_end: list[Callable[[], None]] = []
        self.after_fork: list[Callable[[], None]] = []
        # These run in a forked child after its "process_start" event.
        self.after_fork_report: list[Callable[[], None]] = []
        self.before_detach: list[Callable[[], None]] = []

    def clear_callbacks(self) -> None:
        """Clears the lists in place, which also ends a loop over them if a callback caused the detach."""
        self.before_exit.clear()
        self.after_thread_start.clear()
        self.before_thread_end.clear()
        self.after_fork.clear()
        self.after_fork_report.clear()
        self.before_detach.clear()


state = _LifecycleState()


def install() -> None:
    atexit.register(_report_process_exit)
    state.after_fork.append(source_capture.inherit_versions)
    _wrap_exit()
    _wrap_waitpid()
    _wrap_kill("kill")
    _wrap_kill("killpg")
    call_on_import("threading", _patch_threads)
    call_on_import("multiprocessing.process", _patch_processes)
    call_on_import("multiprocessing.spawn", _patch_spawn_prepare)


def uninstall() -> None:
    channel.send("process_exit", dropped=channel.dropped_count, detached=True)
    channel.disable()
    atexit.unregister(_report_process_exit)
    for hook in state.before_detach:
        guarded(hook)()
    state.clear_callbacks()


def get_thread_name() -> str:
    # threading.current_thread() would register a thread that Python did not start.
    thread = getattr(sys.modules.get("threading"), "_active", {}).get(_thread.get_ident())
    return str(thread.name) if thread else "MainThread" if _thread.get_native_id() == os.getpid() else "native thread"


def report_process_start(start_method: str | None = None) -> None:
    # A fork server forks on behalf of its own parent, whose pid the child has inherited here.
    if start_method != "forkserver":
        state.parent_pid = os.getppid()
    rank = os.environ.get("RANK", "")
    channel.send(
        "process_start",
        pid=os.getpid(),
        parent_pid=state.parent_pid,
        command=[argument[:500] for argument in sys.orig_argv[:100]],
        python=sys.executable,
        python_version="{}.{}.{}".format(*sys.version_info),
        stdlib=frames.STDLIB,
        folder=os.getcwd(),
        rank=int(rank) if rank.isdecimal() else None,
        start_method=start_method,
        interpreter_start=source_capture.state.interpreter_start,
        source_directory=source_capture.get_directory(),
    )


def _reset_after_fork() -> None:
    if not channel.is_open:
        return
    channel.reset()
    state.existing_thread_ids.clear()
    for hook in state.after_fork:
        guarded(hook)()
    report_process_start("forkserver" if _is_forked_by_server() else "fork")
    for hook in state.after_fork_report:
        guarded(hook)()


def _is_forked_by_server() -> bool:
    file, _, function = (frames.extract_stack(sys._getframe()) or [["", 0, ""]])[-1]
    return bool(function == "main" and file.endswith("multiprocessing/forkserver.py"))


os.register_at_fork(after_in_child=guarded(_reset_after_fork))


def flush_thread() -> None:
    """Send the events that the current thread still buffers, since its work has ended."""
    for hook in state.before_thread_end:
        guarded(hook)()


@guarded
def _report_process_exit() -> None:
    for hook in state.before_exit:
        guarded(hook)()
    flush_thread()
    channel.send("process_exit", dropped=channel.dropped_count)
    channel.close()


def _wrap_exit() -> None:
    """Workers leave through os._exit, which skips atexit."""
    original = os._exit

    def _exit(status: int) -> None:
        try:
            _report_process_exit()
        finally:
            original(status)

    patches.replace_attribute(os, "_exit", BuiltinWrapper(_exit, original, "os"))


def _wrap_waitpid() -> None:
    """Before Linux 6.15, only a parent learns how its child ended."""
    original, send, get_exit_code = os.waitpid, guarded(channel.send), os.waitstatus_to_exitcode
    has_exited, was_signaled = (
        os.WIFEXITED,
        os.WIFSIGNALED,
    )  # Destructors wait for children after the module is torn down.

    def waitpid(pid: int, options: int, /) -> tuple[int, int]:
        child, status = original(pid, options)
        if child and (has_exited(status) or was_signaled(status)):
            send("child_reaped", pid=child, status=get_exit_code(status))
        return child, status

    patches.replace_attribute(os, "waitpid", BuiltinWrapper(waitpid, original, "os"))


def _wrap_kill(name: str) -> None:
    """Reports the signals that the job sends, since a worker that the job stops has not failed.

    A group's id is its leader's pid.
    """
    original, send = getattr(os, name), guarded(channel.send)

    def kill(pid: int, signal: int, /) -> None:
        if isinstance(pid, int) and isinstance(signal, int) and signal:
            send("signal_sent", pid=int(pid), signal=int(signal))
        original(pid, signal)

    patches.replace_attribute(os, name, BuiltinWrapper(kill, original, "os"))


def _patch_threads(threading: ModuleType) -> None:
    original, offer = threading.Thread._bootstrap_inner, guarded(channel.offer)

    def _bootstrap_inner(thread: Thread) -> None:
        state.existing_thread_ids.discard(_thread.get_ident())
        offer("thread_start", thread=str(thread.name), ident=_thread.get_ident(), tid=_thread.get_native_id())
        for hook in state.after_thread_start:
            guarded(hook)()
        try:
            original(thread)
        finally:
            flush_thread()
            offer("thread_end", thread=str(thread.name), ident=_thread.get_ident())

    patches.replace_attribute(threading.Thread, "_bootstrap_inner", copy_metadata(_bootstrap_inner, original))
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and thread.ident not in (None, _thread.get_ident()):
            state.existing_thread_ids.add(thread.ident)
            offer("thread_start", thread=str(thread.name), ident=thread.ident, tid=getattr(thread, "native_id", None))


def _patch_processes(module: ModuleType) -> None:
    original = module.BaseProcess._bootstrap

    def _bootstrap(process: object, *args: object, **kwargs: object) -> object:
        _report_role(process)
        return original(process, *args, **kwargs)

    patches.replace_attribute(module.BaseProcess, "_bootstrap", copy_metadata(_bootstrap, original))
    if config.is_late_install and module.parent_process() is not None:
        _report_role(module.current_process())


def _patch_spawn_prepare(spawn: ModuleType) -> None:
    """A spawn or forkserver child imports the main module and unpickles its target before `_bootstrap` runs."""
    original, send = spawn.prepare, guarded(channel.send)

    def prepare(data: dict[str, object]) -> None:
        send("process_role", role=str(data.get("name", "worker")))
        try:
            original(data)
        except BaseException as error:
            strip_hook_frames(error)
            raise

    patches.replace_attribute(spawn, "prepare", copy_metadata(prepare, original))


@guarded
def _report_role(process: Any) -> None:
    method = process._start_method or sys.modules["multiprocessing"].get_start_method(allow_none=True)
    target = getattr(vars(process).get("_target"), "__module__", None) or ""
    is_environment = "vec_env" in target or target.startswith("gymnasium.vector")
    role = f"environment {process.name}" if is_environment else str(process.name)
    channel.send("process_role", role=role, start_method=method, parent_pid=process._parent_pid)
