"""Keeps the hooks' exceptions and stack frames from reaching the job."""

from __future__ import annotations

import sys

from gpumon_hooks.formats import frames
from gpumon_hooks.process.channel import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, TracebackType

_MAX_REPORTS = 20
_reported_texts: set[str] = set()
# Called when a CUDA call of the hooks is the first to see a failed kernel. The job's next CUDA call raises the error
# again.
on_device_error: list[Callable[[], None]] = []


def guarded[**P, R](function: Callable[P, R]) -> Callable[P, R | None]:
    """Make a hook return None where it would have raised."""

    def guard(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            report_internal_error(error)
            return None

    return guard


def report_internal_error(error: Exception) -> None:
    """Report an exception that a hook raised, and suppress it."""
    reraise_signal_error(error)
    try:
        _send_internal_error(error)
    except Exception as second_error:
        reraise_signal_error(second_error)


def reraise_signal_error(error: Exception) -> None:
    """Re-raise `error` if one of the job's signal handlers raised it, since it then belongs to the job."""
    handlers = _get_signal_handler_codes()
    if any(entry.tb_frame.f_code in handlers for entry in list_traceback_entries(error.__traceback__)):
        raise error


def _send_internal_error(error: Exception) -> None:
    if is_device_error(error):
        for hook in on_device_error:
            hook()
        return
    entries = list_traceback_entries(error.__traceback__)
    hook_entries = [entry for entry in entries if frames.get_owner(entry.tb_frame.f_code.co_filename) == frames.GPUMON]
    location = (
        f" ({hook_entries[-1].tb_frame.f_code.co_filename.rpartition('/')[2]}:{hook_entries[-1].tb_lineno})"
        if hook_entries
        else ""
    )
    _report_once("internal_error", f"{type(error).__name__}: {get_message(error)[:300]}{location}")


def is_device_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and get_message(error).startswith("CUDA error")


def report_notice(text: str) -> None:
    """Report a limitation to the user, once for each `text`."""
    _report_once("notice", text)


def report_unchecked(subject: str, reason: str) -> None:
    """Report a fallback. The verdict starts with `subject`, which names what is no longer checked."""
    _report_once("unchecked", f"{subject} ({reason[:300]})")


def get_message(error: BaseException) -> str:
    try:
        return str.__str__(str(error))
    except Exception:
        return "<unprintable>"


def list_traceback_entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def strip_hook_frames(error: BaseException) -> None:
    """Leave the traceback as it would be without gpumon. A bare `raise` adds no frame back."""
    job_entries: list[TracebackType] = []
    for entry in list_traceback_entries(error.__traceback__):
        code = entry.tb_frame.f_code
        if code.co_name == frames.TRAMPOLINE or frames.get_owner(code.co_filename) == frames.GPUMON:
            continue
        # A torch function written in Python reaches the tape through handle_torch_function, then runs again.
        if len(job_entries) > 1 and job_entries[-1].tb_frame.f_code.co_name == "handle_torch_function":  # noqa: SIM102
            if job_entries[-2].tb_frame.f_code is code:
                del job_entries[-2:]
        job_entries.append(entry)
    next_entry = None
    for entry in reversed(job_entries):
        entry.tb_next, next_entry = next_entry, entry
    error.__traceback__ = next_entry


def copy_metadata[W](wrapper: W, original: object) -> W:
    """`functools.wraps`, without its import."""
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(wrapper, name, getattr(original, name))
    vars(wrapper)["__wrapped__"] = original
    return wrapper


class BuiltinWrapper:
    """Replaces a built-in function. Like one, it does not bind as a method, pickles by name and adds no frames."""

    def __init__(self, wrapper: Callable[..., object], original: Callable[..., object], module: str) -> None:
        copy_metadata(self, original)
        self.__module__, self._name, self._wrapper = module, str(original.__name__), wrapper

    def __call__(self, *args: object, **kwargs: object) -> object:
        try:
            return self._wrapper(*args, **kwargs)
        except BaseException as error:
            strip_hook_frames(error)
            raise

    def __reduce__(self) -> str:
        return self._name


def _report_once(event_type: str, text: str) -> None:
    if text not in _reported_texts and len(_reported_texts) < _MAX_REPORTS:
        _reported_texts.add(text)
        channel.send(event_type, text=text)


def _get_signal_handler_codes() -> list[CodeType | None]:
    signals = sys.modules["_signal"]
    handlers = [signals.getsignal(number) for number in range(1, signals.NSIG)]
    return [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
