"""The terminal output of `run` and `attach` while they monitor a job."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

from gpumon.cli import terminal
from gpumon.forensics.examiner import Report
from gpumon.storage.run_directory import RunDirectory
from gpumon.util.console import escape_controls, write_stderr


class Display:
    def __init__(self, headless: bool) -> None:
        self.has_dashboard = not headless and terminal.can_show_dashboard()

    def print_notice(self, text: str) -> None:
        if not self.has_dashboard:
            write_stderr(f"gpumon: {escape_controls(text)}\n")

    def print_report(self, report: Report) -> None:
        if self.has_dashboard:
            return
        if report.is_warning:
            write_stderr(terminal.render_verdict(report.verdict, None))
        elif report.verdict.cause is None:
            write_stderr("gpumon: the job is moving again, so that was no hang; its bundle is withdrawn\n")
        else:
            write_stderr(terminal.render_verdict(report.verdict, report.bundle) + "  the job is still running\n")

    def run_dashboard(
        self, run: RunDirectory, interrupt: Callable[[], None] | None = None, should_close: Callable[[], bool] = bool
    ) -> None:
        """Run the dashboard, if enabled, until it exits or the terminal hangs up."""
        if not self.has_dashboard:
            return
        try:
            from gpumon.views.dashboard.app import Dashboard

            dashboard = Dashboard(run, interrupt, should_close)
            signal.signal(signal.SIGHUP, lambda *_: _handle_hangup(dashboard.exit))
            dashboard.run()
        except Exception as error:
            write_stderr(f"gpumon: the dashboard failed, and the job goes on: {error!r}\n")
        self.has_dashboard = False

    def wait_for_verdict(self, finished: threading.Event, get_report: Callable[[], Report | None]) -> None:
        # Wait with a timeout. Otherwise a signal delivered to another thread is not handled until the job ends.
        while not finished.wait(0.1) and get_report() is None:
            pass
        if not finished.wait(0.2):
            with terminal.show_progress("gpumon: completing the verdict (Ctrl-C skips the replay)"):
                while not finished.wait(0.1):
                    pass
        if (final_report := get_report()) is not None:
            write_stderr(terminal.render_verdict(final_report.verdict, final_report.bundle))


def _handle_hangup(close_dashboard: Callable[[], None]) -> None:
    with open(os.devnull, "r+b") as null_device:
        for descriptor in (0, 1, 2):
            os.dup2(null_device.fileno(), descriptor)
    close_dashboard()
