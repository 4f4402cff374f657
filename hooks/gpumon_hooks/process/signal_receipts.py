"""Tells the monitor which signals the job's first process handles, so that it does not forward them a second time."""

from __future__ import annotations

import _socket
import os
import sys

from gpumon_hooks.process import lifecycle, patches
from gpumon_hooks.process.guard import BuiltinWrapper
from gpumon_hooks.settings import config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_signal: ModuleType = sys.modules["_signal"]
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class _ReportingHandler:
    # Cleared once the hooks are uninstalled, and in forked children.
    sends_receipts = True

    def __init__(self, number: int, handler: object) -> None:
        self.number, self.handler = number, handler

    @property
    def __call__(self) -> object:
        """A property returns before the job's handler is called, so the handler's stack has no frame of the hooks."""
        if self.sends_receipts:
            _send_receipt(self.number)
        return self.handler


def install() -> None:
    """The monitor names its socket after the job's parent, so only the job's first process finds it."""
    if not os.path.exists(_get_socket_path()):
        return
    patches.replace_attribute(_signal, "signal", BuiltinWrapper(_set_reporting_handler, _set_handler, "_signal"))
    patches.replace_attribute(
        _signal,
        "getsignal",
        BuiltinWrapper(lambda number: _unwrap_handler(_get_handler(number)), _get_handler, "_signal"),
    )
    for number in range(1, _signal.NSIG):
        if callable(handler := _get_handler(number)):
            _set_reporting_handler(number, handler)
    lifecycle.state.after_fork.append(_disable_receipts)
    lifecycle.state.before_detach.append(_uninstall)


def _set_reporting_handler(number: int, handler: object, /) -> object:
    return _unwrap_handler(_set_handler(number, _ReportingHandler(number, handler) if callable(handler) else handler))


def _unwrap_handler(handler: object) -> object:
    return handler.handler if type(handler) is _ReportingHandler else handler


def _disable_receipts() -> None:
    _ReportingHandler.sends_receipts = False


def _uninstall() -> None:
    _disable_receipts()
    for number in range(1, _signal.NSIG):
        if type(handler := _get_handler(number)) is _ReportingHandler:
            try:
                _set_handler(number, handler.handler)
            except ValueError:  # Only the main thread can set a handler.
                return


def _get_socket_path() -> str:
    return f"{os.path.dirname(config.socket_path)}/signals-{os.getppid()}"


def _send_receipt(number: int) -> None:
    try:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            connection.setblocking(False)
            connection.sendto(bytes([number]), _get_socket_path())
        finally:
            connection.close()
    except OSError:
        pass
