"""The Textual application: passes key, mouse and timer events to the controller, and displays its frames."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.screen import Screen
from textual.theme import Theme

from gpumon.errors import BadInput
from gpumon.storage.run_directory import RunDirectory
from gpumon.views import palette
from gpumon.views.dashboard.canvas import Canvas
from gpumon.views.dashboard.controller import Controller
from gpumon.views.sources.run import RunSource
from gpumon.views.sources.source import Source

_REFRESH_INTERVAL_SECONDS, _BUSY_INTERVAL_SECONDS = 1.0, 0.15
_WHEEL_ROWS = 3
_DARK_THEME, _LIGHT_THEME = "gpumon-dark", "gpumon-light"
_PALETTES = {_DARK_THEME: palette.DARK, _LIGHT_THEME: palette.LIGHT}


class Dashboard(App[None]):
    TITLE = "gpumon"
    CSS = "Canvas { width: 100%; height: 100%; }"
    ALLOW_SELECT = False

    def __init__(
        self,
        run: RunDirectory | Sequence[Source],
        interrupt: Callable[[], None] | None = None,
        should_close: Callable[[], bool] = bool,
    ) -> None:
        """`interrupt` stops the job. Only the command that started the job passes it."""
        super().__init__(ansi_color="NO_COLOR" in os.environ or None)
        self._sources = [RunSource(run)] if isinstance(run, RunDirectory) else run
        with self._sources[0].guard_invalid_values():
            self.controller = Controller(self._sources, self, interrupt)
        # The error that closed the dashboard, if a bundle was found to be corrupted.
        self.bundle_error: BadInput | None = None
        self._canvas, self._should_close = Canvas(), should_close
        for name, colors in _PALETTES.items():
            self.register_theme(_build_theme(name, colors))
        self._apply_theme(_LIGHT_THEME if _is_light_theme_preferred() else _DARK_THEME)

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        gc.freeze()  # A GC pass over a long run's acyclic history would delay key handling.
        self._redraw()
        self._schedule_refresh()

    def on_unmount(self) -> None:
        if self.controller.replay_task is not None:
            self.controller.replay_task.stop()
        for source in self._sources:
            source.close()

    def on_resize(self, event: events.Resize) -> None:
        self._redraw(size=event.size)

    def on_key(self, event: events.Key) -> None:
        if len(self.screen_stack) == 1:  # Otherwise the command palette is open and handles the key.
            event.prevent_default()
            key_name = event.character if event.character and event.is_printable and event.key != "space" else event.key
            self._redraw(update=functools.partial(self.controller.press_key, key_name))

    def on_paste(self, event: events.Paste) -> None:
        self._redraw(update=functools.partial(self.controller.paste_text, event.text))

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._canvas and (action := self._canvas.get_click_action(event.screen_x, event.screen_y)):
            self._redraw(update=functools.partial(self.controller.dispatch_action, action))

    def on_mouse_scroll_down(self) -> None:
        self._redraw(update=functools.partial(self.controller.dispatch_action, ("move_rows", _WHEEL_ROWS)))

    def on_mouse_scroll_up(self) -> None:
        self._redraw(update=functools.partial(self.controller.dispatch_action, ("move_rows", -_WHEEL_ROWS)))

    async def action_quit(self) -> None:
        self._redraw(update=self.controller.request_exit)

    def get_system_commands(self, screen: Screen[object]) -> Iterator[SystemCommand]:
        for description, key_label, action in self.controller.list_commands():
            callback = functools.partial(
                self._redraw, update=functools.partial(self.controller.dispatch_action, action)
            )
            yield SystemCommand(description, f"key: {key_label}".replace("[", "\\["), callback)

    def close(self) -> None:
        self.exit()

    def toggle_theme(self) -> None:
        self._apply_theme(_LIGHT_THEME if self.theme == _DARK_THEME else _DARK_THEME)

    def open_palette(self) -> None:
        self.action_command_palette()

    def run_in_background[Result](self, task: Callable[[], Result], on_done: Callable[[Result], None]) -> None:
        """Run `task` on a daemon thread, because a Textual worker would block the exit."""

        def run_task() -> None:
            result = task()
            with contextlib.suppress(RuntimeError):  # The dashboard closed while `task` was running.
                self.call_later(self._redraw, functools.partial(on_done, result))

        threading.Thread(target=run_task, name="dashboard task", daemon=True).start()
        self._timer.stop()
        self._schedule_refresh()

    def _apply_theme(self, theme: str) -> None:
        self.theme = theme
        self._canvas.set_colors(None if self.no_color else _PALETTES[theme])

    def _schedule_refresh(self) -> None:
        is_busy = self.controller.replay_task is not None or (
            self.controller.source.is_live and not self.controller.source.state.machine_samples
        )
        self._timer = self.set_timer(
            _BUSY_INTERVAL_SECONDS if is_busy else _REFRESH_INTERVAL_SECONDS, self._handle_timer
        )

    def _handle_timer(self) -> None:
        if self.controller.needs_refresh:
            self._redraw(update=self.controller.refresh_state)
        if self.controller.has_job_succeeded() or self._should_close():
            self.exit()
        self._timer.stop()
        self._schedule_refresh()

    def _redraw(self, update: Callable[[], None] = lambda: None, size: tuple[int, int] | None = None) -> None:
        try:
            with self.controller.source.guard_invalid_values():
                update()
            with self.controller.source.guard_invalid_values():
                self._canvas.set_lines(self.controller.render_frame(*(size or self.size)))
        except BadInput as error:
            self.bundle_error = error
            self.exit()


def _is_light_theme_preferred() -> bool:
    theme_name = os.environ.get("GPUMON_THEME")
    # Some terminals report their background in COLORFGBG, as an ANSI color number.
    return theme_name == "light" if theme_name else os.environ.get("COLORFGBG", "").endswith((";7", ";15"))


def _build_theme(name: str, colors: dict[str, str]) -> Theme:
    """Build the theme for the command palette, which Textual renders itself."""
    return Theme(
        name,
        primary=colors["accent"],
        accent=colors["accent"],
        foreground=colors["text"],
        background=colors["page"],
        surface=colors["bar"],
        panel=colors["bar"],
        dark=name == _DARK_THEME,
    )
