"""Reports exceptions that nothing catches, and those that Python catches only to print or pass on."""

from __future__ import annotations

import _thread
import sys

from gpumon_hooks.formats import events, frames
from gpumon_hooks.process import lifecycle, patches, resources
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import (
    BuiltinWrapper,
    copy_metadata,
    get_message,
    guarded,
    list_traceback_entries,
    strip_hook_frames,
)
from gpumon_hooks.process.import_hooks import call_on_import
from gpumon_hooks.settings import config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType, TracebackType
    from typing import Any

_MAX_CHAIN_LENGTH, _MAX_MESSAGE_LENGTH, _MAX_THREADS = 5, 4000, 32
_MAX_REPORTS_PER_DISPOSITION = 100


class _ExceptionState:
    """Lives as long as the process. `report_counts` is cleared at each install and fork."""

    def __init__(self) -> None:
        # The training hooks set these. The first preserves the current step's tape and returns its failure context.
        self.capture_failure_context: Callable[[BaseException], dict[str, object] | None] | None = None
        self.is_step_error: Callable[[BaseException], bool] | None = None
        # Each is called with the exception's disposition.
        self.before_report: list[Callable[[str], None]] = []
        self.report_counts: dict[str, int] = {}


state = _ExceptionState()


def install() -> None:
    state.report_counts.clear()
    _wrap_excepthook()
    _wrap_sys_exit()
    lifecycle.state.before_exit.append(_report_unseen_last_error)
    lifecycle.state.after_fork.append(state.report_counts.clear)
    call_on_import("threading", _patch_threads)
    call_on_import("multiprocessing.process", _patch_processes)
    call_on_import("multiprocessing.spawn", _patch_child_startup)
    call_on_import("multiprocessing.queues", lambda module: _patch_queue_feeder(module.Queue))
    call_on_import("multiprocessing.pool", lambda module: patch_exception_wrapper(module.ExceptionWithTraceback))
    call_on_import("concurrent.futures.process", lambda module: patch_exception_wrapper(module._ExceptionWithTraceback))
    call_on_import("IPython.core.interactiveshell", lambda module: _patch_notebook_shell(module.InteractiveShell))
    call_on_import("torch._utils", lambda module: patch_exception_wrapper(module.ExceptionWrapper))


def report_exception(error: BaseException | None, disposition: str) -> None:
    try:
        _send_exception(error, disposition)
    except Exception as interruption:
        # One of the job's signal handlers raised, such as DataLoader's for a dead worker. An error in an excepthook
        # would corrupt the traceback that the job prints.
        _send_exception(error, disposition)
        if disposition != events.ENDED_PROCESS:
            raise
        _send_exception(interruption, disposition)


@guarded
def _send_exception(error: BaseException | None, disposition: str) -> None:
    if error is None or not channel.is_open or (isinstance(error, SystemExit) and disposition != events.EXITED):
        return
    errors = get_exception_chain(error)
    for chained_error in errors:
        strip_hook_frames(chained_error)
    state.report_counts[disposition] = state.report_counts.get(disposition, 0) + 1
    if state.report_counts[disposition] > _MAX_REPORTS_PER_DISPOSITION:
        channel.dropped_count += 1
        return
    free_resources = resources.read_at_error(error)
    for hook in state.before_report:
        guarded(hook)(disposition)
    capture = state.capture_failure_context
    failure_context = guarded(capture)(error) if capture and not isinstance(error, KeyboardInterrupt) else None
    chain = [describe_exception(chained_error) for chained_error in errors]
    channel.send(
        "exception",
        fate=disposition,
        thread=lifecycle.get_thread_name(),
        chain=chain,
        stacks=get_other_stacks(),
        scene=failure_context,
        resources=free_resources,
    )


def get_exception_chain(error: BaseException) -> list[BaseException]:
    """Returns `error`, followed by its causes and contexts."""
    errors = [error]
    while len(errors) < _MAX_CHAIN_LENGTH:
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None:
            break
        errors.append(error := cause)
    return errors


def describe_exception(error: BaseException) -> dict[str, object]:
    entries = list_traceback_entries(error.__traceback__)[-frames.MAX_DEPTH :]
    traceback_frames = [
        [entry.tb_frame.f_code.co_filename, entry.tb_lineno, entry.tb_frame.f_code.co_name] for entry in entries
    ]
    callers = frames.extract_stack(entries[0].tb_frame.f_back if entries else sys._getframe())
    return {
        "type": type(error).__name__,
        "message": get_message(error)[:_MAX_MESSAGE_LENGTH],
        "frames": [*callers, *frames.remove_hook_frames(traceback_frames)][-frames.MAX_DEPTH :],
        "explicit": error.__cause__ is not None,
    }


def get_running_frames() -> list[FrameType]:
    """This thread's frames, outermost first."""
    running, frame = [], sys._getframe(1).f_back
    while frame is not None:
        if frames.get_owner(frame.f_code.co_filename) != frames.GPUMON:
            running.append(frame)
        frame = frame.f_back
    return running[::-1]


def get_other_stacks() -> list[dict[str, object]]:
    """The other threads' stacks."""
    threads = getattr(sys.modules.get("threading"), "_active", {})
    other_frames = [(ident, frame) for ident, frame in sys._current_frames().items() if ident != _thread.get_ident()]
    return [
        {"thread": str(getattr(threads.get(ident), "name", hex(ident))), "frames": stack[-20:]}
        for ident, frame in other_frames[:_MAX_THREADS]
        if (stack := frames.extract_stack(frame))
    ]


def offer_stacks() -> None:
    """SIGKILL cannot be caught, so the last stacks sent here are the only ones known after it."""
    current_stack = {"thread": lifecycle.get_thread_name(), "frames": frames.extract_stack(sys._getframe())[-20:]}
    channel.offer("stacks", threads=[current_stack, *get_other_stacks()])


def _wrap_excepthook() -> None:
    original = sys.excepthook

    def excepthook(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        # Interactive prompts and libraries also call the hook, for errors that end nothing.
        if error is getattr(sys, "last_value", None) and not hasattr(sys, "ps1"):
            report_exception(error, events.ENDED_PROCESS)
            traceback = error.__traceback__
        original(error_type, error, traceback)

    patches.replace_attribute(sys, "excepthook", copy_metadata(excepthook, original))


def _report_unseen_last_error() -> None:
    """The job may have replaced sys.excepthook. Python still leaves the exception in sys.last_value."""
    if events.ENDED_PROCESS not in state.report_counts:
        report_exception(getattr(sys, "last_value", None), events.HANDLED_AT_EXIT)


def _wrap_sys_exit() -> None:
    """Frameworks catch the exception, print it and exit."""
    original = sys.exit

    def exit(*status: str | int | None) -> None:
        try:
            original(*status)
        except SystemExit as exit_error:
            if exit_error.code is not None and exit_error.code != 0 and events.ENDED_PROCESS not in state.report_counts:
                handled = exit_error.__context__
                report_exception(*((handled, events.HANDLED_AT_EXIT) if handled else (exit_error, events.EXITED)))
            raise

    patches.replace_attribute(sys, "exit", BuiltinWrapper(exit, original, "sys"))


def _patch_threads(threading: ModuleType) -> None:
    """Reports the exception before threading.excepthook runs, since the job may replace that hook."""
    original = threading._make_invoke_excepthook

    def add_reporting(invoke: Callable[[object], None]) -> Callable[[object], None]:
        def invoke_excepthook(thread: object) -> None:
            report_exception(sys.exc_info()[1], events.ENDED_THREAD)
            invoke(thread)

        return invoke_excepthook

    patches.replace_attribute(threading, "_make_invoke_excepthook", lambda: add_reporting(original()))
    for thread in threading.enumerate() if config.is_late_install else ():
        patches.replace_attribute(thread, "_invoke_excepthook", add_reporting(thread._invoke_excepthook))


def _patch_processes(module: ModuleType) -> None:
    original = module.BaseProcess._bootstrap

    def _bootstrap(process: Any, *args: object, **kwargs: object) -> object:
        run = process.run

        def run_and_report() -> None:
            del process.run
            try:
                run()
            except BaseException as error:
                report_exception(error, events.ENDED_PROCESS)
                strip_hook_frames(error)
                raise

        process.run = run_and_report
        return original(process, *args, **kwargs)

    patches.replace_attribute(module.BaseProcess, "_bootstrap", copy_metadata(_bootstrap, original))
    if config.is_late_install and module.parent_process() is not None:
        call_on_import("traceback", lambda traceback: _patch_print_exc(traceback, module))


def _patch_child_startup(spawn: ModuleType) -> None:
    """The fork server catches and prints an exception that its child raises before `_bootstrap`."""
    original = spawn._main

    def _main(*args: object, **kwargs: object) -> object:
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            if sys._getframe(1).f_globals is not vars(spawn):  # Under spawn, sys.excepthook reports it.
                report_exception(error, events.ENDED_PROCESS)
            strip_hook_frames(error)
            raise

    patches.replace_attribute(spawn, "_main", copy_metadata(_main, original))


def _patch_print_exc(traceback: ModuleType, processes: ModuleType) -> None:
    """In a worker that started before the hooks, `_bootstrap` exposes its exception only by calling `print_exc`."""
    original, pid = traceback.print_exc, processes.current_process().pid

    def print_exc(*args: object, **kwargs: object) -> None:
        if sys._getframe(1).f_globals is vars(processes) and processes.current_process().pid == pid:
            report_exception(sys.exc_info()[1], events.ENDED_PROCESS)
        original(*args, **kwargs)

    patches.replace_attribute(traceback, "print_exc", copy_metadata(print_exc, original))


def _patch_notebook_shell(shell: Any) -> None:
    """A notebook catches every error. Only one that a torch call of a training step raised is a failure."""
    original = shell.showtraceback

    def showtraceback(*args: object, **kwargs: object) -> object:
        error, is_step_error = sys.exc_info()[1], state.is_step_error
        if error is not None and is_step_error is not None and guarded(is_step_error)(error):
            report_exception(error, events.ENDED_BLOCK)
        return original(*args, **kwargs)

    patches.replace_attribute(shell, "showtraceback", copy_metadata(showtraceback, original))


def _patch_queue_feeder(queue: Any) -> None:
    original = queue._on_queue_feeder_error

    def _on_queue_feeder_error(error: BaseException, message: object) -> None:
        report_exception(error, events.LOST_MESSAGE)
        original(error, message)

    patches.replace_attribute(queue, "_on_queue_feeder_error", staticmethod(_on_queue_feeder_error))


def patch_exception_wrapper(wrapper_class: Any) -> None:
    """Pools and data loaders catch a worker's exception, and wrap it for the parent to raise."""
    original = wrapper_class.__init__

    def __init__(self: object, *args: object, **kwargs: object) -> None:
        report_exception(sys.exc_info()[1], events.FORWARDED)
        original(self, *args, **kwargs)

    patches.replace_attribute(wrapper_class, "__init__", copy_metadata(__init__, original))
