"""Slow operations that a key starts. Each runs on a background thread and returns a result to display."""

from __future__ import annotations

import dataclasses
import threading
import time
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.state.verdict import Verdict
from gpumon.storage import snapshot_requests
from gpumon.storage.run_directory import RunDirectory
from gpumon.views.styled import ACCENT, Line, make_glyph_span, make_line

_BAR_WIDTH, _INDICATOR_WIDTH = 16, 4
_STOP_TIMEOUT_SECONDS = 5.0


@dataclasses.dataclass
class ReplayTask:
    bundle: Path
    start_time: float = dataclasses.field(default_factory=time.monotonic)
    cancel_event: threading.Event = dataclasses.field(default_factory=threading.Event)
    _finished_event: threading.Event = dataclasses.field(default_factory=threading.Event)

    def run(self) -> Verdict | str:
        """Return the verdict with the replay's result, or an error message if the replay could not run."""
        from gpumon.replay import runner

        try:
            return runner.replay_bundle(self.bundle, runner.ReplaySettings(cancel=self.cancel_event))
        except (BadInput, OSError) as error:
            return str(error)
        finally:
            self._finished_event.set()

    def stop(self) -> None:
        """Cancel the replay and wait for it, so that its child process does not outlive the dashboard."""
        self.cancel_event.set()
        self._finished_event.wait(_STOP_TIMEOUT_SECONDS)

    def render_progress(self) -> Line:
        """Render an indeterminate progress bar, because the replay's duration is unknown."""
        elapsed = time.monotonic() - self.start_time
        start = abs(int(elapsed * 8) % (2 * (_BAR_WIDTH - _INDICATOR_WIDTH)) - (_BAR_WIDTH - _INDICATOR_WIDTH))
        bar = (
            make_glyph_span("─" * start, "rule"),
            make_glyph_span("━" * _INDICATOR_WIDTH, ACCENT),
            make_glyph_span("─" * (_BAR_WIDTH - _INDICATOR_WIDTH - start), "rule"),
        )
        return make_line("replaying in a fresh process ", *bar, f" {elapsed:.0f} s")


def save_snapshot(run: RunDirectory) -> str:
    try:
        return f"saved {snapshot_requests.request_snapshot(run)}"
    except (BadInput, OSError) as error:
        return f"no bundle was saved: {error}"
