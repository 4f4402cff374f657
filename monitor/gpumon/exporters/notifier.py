"""--on-failure: runs the user's command once for a failure, with the bundle's path."""

from __future__ import annotations

import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from gpumon.util import units
from gpumon.util.console import escape_controls, write_stderr

_COMMAND_TIMEOUT_SECONDS = 60.0


class Notifier:
    def __init__(self, command: Sequence[str] | None) -> None:
        self._command, self._threads = command, list[threading.Thread]()

    def notify_failure(self, bundle: Path | None) -> None:
        """Run the command for `bundle`. In a multi-node job, only the node that creates the marker file runs it."""
        if self._command is None or bundle is None:
            return
        try:
            _get_marker_path(bundle).touch(0o600, exist_ok=False)
        except OSError:
            return
        self._threads.append(threading.Thread(target=_run_command, args=([*self._command, str(bundle.absolute())],)))
        self._threads[-1].start()

    def wait_for_commands(self) -> None:
        for thread in self._threads:
            thread.join()


def reset_notification(bundle: Path) -> None:
    """Remove the marker of a withdrawn hang, so that a later failure runs the command again."""
    _get_marker_path(bundle).unlink(missing_ok=True)


def _get_marker_path(bundle: Path) -> Path:
    return bundle.with_name("notified")


def _run_command(command: list[str]) -> None:
    try:
        # Standard output is reserved for the job.
        status = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__, timeout=_COMMAND_TIMEOUT_SECONDS
        ).returncode
        error_message = units.describe_exit_status(status) if status else None
    except subprocess.TimeoutExpired:
        error_message = f"killed after {_COMMAND_TIMEOUT_SECONDS:g} s"
    except OSError as error:
        error_message = error.strerror
    if error_message:
        write_stderr(escape_controls(f"gpumon: --on-failure {command[0]}: {error_message}") + "\n")
