"""The dashboard's UI state and key handling. It is independent of Textual, which app.py wraps."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from gpumon.state.verdict import Verdict
from gpumon.views.content.blocks import Block, Facts, Heading, make_note
from gpumon.views.dashboard import chrome, keys, tasks
from gpumon.views.dashboard.chrome import Dialog, DialogOption
from gpumon.views.dashboard.pages.distributions import DistributionsPage
from gpumon.views.dashboard.pages.events import EventsPage
from gpumon.views.dashboard.pages.gpus import GpusPage
from gpumon.views.dashboard.pages.output import OutputPage
from gpumon.views.dashboard.pages.overview import OverviewPage
from gpumon.views.dashboard.pages.page import DocumentPage, Page
from gpumon.views.dashboard.pages.tensors import TensorsPage
from gpumon.views.dashboard.pages.verdict import VerdictPage
from gpumon.views.dashboard.pages.workers import WorkersPage
from gpumon.views.drawing import boxes
from gpumon.views.sources.run import RunSource
from gpumon.views.sources.source import Source
from gpumon.views.styled import ACCENT, BOLD, ClickAction, Line, fit_line, make_line, make_span

_JOB_PAGES: list[type[Page]] = [
    OverviewPage,
    GpusPage,
    TensorsPage,
    DistributionsPage,
    WorkersPage,
    EventsPage,
    OutputPage,
    VerdictPage,
]
_MACHINE_PAGES: list[type[Page]] = [GpusPage, EventsPage]
_MIN_WIDTH, _MIN_HEIGHT = 48, 16
_NOTICE_SECONDS = 8.0
_HELP_TITLE = "help"


class ControllerHost(Protocol):
    """The operations that the controller needs from the application."""

    def close(self) -> None: ...
    def toggle_theme(self) -> None: ...
    def open_palette(self) -> None: ...
    def run_in_background[Result](self, task: Callable[[], Result], on_done: Callable[[Result], None]) -> None: ...


class Controller:
    def __init__(self, sources: Sequence[Source], host: ControllerHost, interrupt: Callable[[], None] | None) -> None:
        self._sources, self._host, self._interrupt = sources, host, interrupt
        self.toggle_theme, self.open_palette = host.toggle_theme, host.open_palette
        self.is_paused = self._is_editing_query = False
        self.replay_task: tasks.ReplayTask | None = None
        self._dialog: Dialog | None = None
        self._notice, self._notice_deadline = "", 0.0
        self._set_source(sources[0])

    def _set_source(self, source: Source) -> None:
        self.source, self._has_failed = source, False
        self.pages = [page_class(self) for page_class in (_JOB_PAGES if source.has_job else _MACHINE_PAGES)]
        self.show_page(0)
        self._show_verdict_on_failure()

    @property
    def page(self) -> Page:
        return self._overlay or self.pages[self._page_index]

    @property
    def needs_refresh(self) -> bool:
        return (self.source.is_live and not self.is_paused) or self.replay_task is not None or bool(self._notice)

    def refresh_state(self) -> None:
        if self.source.is_live and not self.is_paused:
            self.source.catch_up()
        self._show_verdict_on_failure()
        self._notice = self._notice if time.monotonic() < self._notice_deadline else ""

    def _show_verdict_on_failure(self) -> None:
        # `_has_failed` can revert to False, because a hang verdict is withdrawn if the job resumes.
        had_failed, self._has_failed = self._has_failed, self.source.cause is not None
        if self._has_failed and not had_failed:
            self.show_page(len(self.pages) - 1)

    def has_job_succeeded(self) -> bool:
        """Whether a job that gpumon started has ended without a failure. The dashboard then releases the terminal."""
        is_final = self.source.state.verdict is not None and self.source.state.verdict["final"]
        return self._interrupt is not None and is_final and not self._has_failed

    def render_frame(self, width: int, height: int) -> list[Line]:
        if width < _MIN_WIDTH or height < _MIN_HEIGHT:
            lines = boxes.fit_to_height(chrome.render_summary(self.source, width), height)
        else:
            titles = [(page.title, page.short_title) for page in self.pages]
            bundle_label = (
                f"bundle {self._sources.index(self.source) + 1} of {len(self._sources)}" if self._sources[1:] else ""
            )
            lines = [
                chrome.render_status_line(self.source, self.is_paused, width),
                chrome.render_tabs(titles, self._page_index, bundle_label, width),
                *boxes.fit_to_height(self.page.draw(width, height - 3), height - 3),
                self._render_bottom_line(width),
            ]
        lines = [fit_line(text, width) for text in lines]
        return chrome.overlay_dialog(lines, self._dialog, width) if self._dialog else lines

    def _render_bottom_line(self, width: int) -> Line:
        query = make_line(make_span("/", f"{ACCENT} {BOLD}"), self.page.query[-(width // 2) :])
        if self._is_editing_query:
            return chrome.render_bottom_bar(
                make_line(query, make_span("▏", ACCENT)), "Enter keeps it, Esc clears it", width
            )
        if self._notice:
            return chrome.render_bottom_bar(make_line(self._notice), "", width)
        if self.replay_task is not None:
            return chrome.render_bottom_bar(self.replay_task.render_progress(), "Esc stops it", width)
        if self.page.query:
            return chrome.render_bottom_bar(query, "Esc clears it", width)
        global_keys = self._get_global_keys()
        replay_keys = [key for key in global_keys if key is keys.REPLAY and isinstance(self.page, VerdictPage)]
        return chrome.render_hints(
            [*replay_keys, *self.page.KEYS], [key for key in global_keys if key is not keys.REPLAY], width
        )

    def _get_global_keys(self) -> list[keys.KeyBinding]:
        source = self.source
        conditional_keys = [
            (keys.REPLAY, source.bundle_path is not None and source.cause is not None),
            (keys.BUNDLES, len(self._sources) > 1),
            (keys.PAUSE, source.is_live),
            (keys.SNAPSHOT, source.has_job and source.is_local),
        ]
        return [*(key for key, is_enabled in conditional_keys if is_enabled), *keys.ALWAYS_ENABLED]

    def list_commands(self) -> list[tuple[str, str, ClickAction]]:
        """Return the description, key label and action of each entry in the command palette."""
        page_commands = [
            (f"Go to {page.title}", str(index + 1), ("show_page", index)) for index, page in enumerate(self.pages)
        ]
        command_keys = [key for key in (*self.page.KEYS, *self._get_global_keys()) if "ctrl+p" not in key.actions]
        return [*page_commands, *((key.help, key.label, [*key.actions.values()][-1]) for key in command_keys)]

    def press_key(self, key_name: str) -> None:
        """`key_name` is a printable character, or Textual's name for any other key."""
        self._notice = ""
        if self._dialog is not None:
            self.answer_dialog(key_name)
        elif not (self._is_editing_query and self._edit_query(key_name)):
            bindings = (*self.page.KEYS, *keys.MOVEMENT, *keys.NAVIGATION, *self._get_global_keys())
            if action := next((key.actions[key_name] for key in bindings if key_name in key.actions), None):
                self.dispatch_action(action)

    def answer_dialog(self, key_name: str) -> None:
        """Select the dialog option that is bound to `key_name`, or close the dialog if it is a cancel key."""
        self._notice = ""
        options = self._dialog.options if self._dialog is not None else []
        option = next((option for option in options if key_name in option.keys), None)
        if option is not None or key_name in ("escape", "n", "q", "ctrl+c", "enter"):
            self._dialog = None
        if option is not None:
            option.callback()

    def dispatch_action(self, action: ClickAction) -> None:
        """Call the method that `action` names, on the page if it has one and otherwise on the controller."""
        method_name, *arguments = action
        if self._dialog is None or method_name == "answer_dialog":
            getattr(self.page if hasattr(self.page, method_name) else self, method_name)(*arguments)

    def paste_text(self, text: str) -> None:
        """Append the first line of `text` to the search query. Pasted text is never interpreted as key presses."""
        if self._is_editing_query:
            self.page.set_query(self.page.query + text.partition("\n")[0].strip())

    def _edit_query(self, key_name: str) -> bool:
        """Apply `key_name` to the search query, and return whether the key was consumed."""
        query_by_key = {
            "backspace": self.page.query[:-1],
            "ctrl+u": "",
            "space": f"{self.page.query} ",
            "escape": "",
            "ctrl+c": "",
        }
        if len(key_name) == 1 or key_name in query_by_key:
            self.page.set_query(query_by_key.get(key_name, self.page.query + key_name))
        self._is_editing_query = key_name not in ("enter", "escape", "ctrl+c")
        return len(key_name) == 1 or key_name in (*query_by_key, "enter")

    def show_notice(self, notice: str) -> None:
        self._notice, self._notice_deadline = notice, time.monotonic() + _NOTICE_SECONDS

    def open_dialog(self, dialog: Dialog) -> None:
        self._dialog = dialog

    def open_overlay(self, overlay: DocumentPage) -> None:
        self._overlay: DocumentPage | None = overlay

    def run_in_background[Result](self, task: Callable[[], Result], on_done: Callable[[Result], None]) -> None:
        self._host.run_in_background(task, on_done)

    def show_page(self, index: int) -> None:
        if index < len(self.pages):
            self._page_index, self._overlay, self._is_editing_query = index, None, False

    def cycle_page(self, offset: int) -> None:
        self.show_page((self._page_index + offset) % len(self.pages))

    def switch_source(self, offset: int) -> None:
        self._set_source(self._sources[(self._sources.index(self.source) + offset) % len(self._sources)])

    def start_search(self) -> None:
        self._is_editing_query = True

    def go_back(self) -> None:
        if self.page.query:
            self.page.set_query("")
        elif self._overlay is not None:
            self._overlay = None
        elif self.replay_task is not None:
            self.replay_task.cancel_event.set()

    def toggle_pause(self) -> None:
        self.is_paused = not self.is_paused
        self.refresh_state()

    def toggle_help(self) -> None:
        page, was_open = self.pages[self._page_index], self.page.title == _HELP_TITLE
        blocks: list[Block] = []
        for title, bindings in (
            (page.title, page.KEYS),
            ("Everywhere", [*keys.NAVIGATION, *keys.MOVEMENT, *self._get_global_keys()]),
        ):
            blocks += [Heading(title), Facts([(key.label.ljust(9), key.help) for key in bindings])]
        self._overlay = None if was_open else DocumentPage(self, _HELP_TITLE, blocks)

    def is_replayed_by_monitor(self) -> bool:
        state = self.source.state
        return bool(self.source.is_live and state.end and state.verdict and not state.verdict["final"])

    def start_replay(self) -> None:
        source = self.source
        if self.replay_task is not None or self.is_replayed_by_monitor() or source.bundle_path is None:
            self.show_notice("a replay is under way")
            return
        replay = self.replay_task = tasks.ReplayTask(source.bundle_path)

        def handle_result(result: Verdict | str) -> None:
            self.replay_task = None
            if replay.cancel_event.is_set():
                self.show_notice("the replay was stopped")
            elif isinstance(result, str):
                self.open_overlay(
                    DocumentPage(
                        self,
                        "not replayed",
                        [make_note(result), make_note("gpumon replay takes that and other options.")],
                    )
                )
            else:
                source.verdict = result
                self.show_notice(f"replay finished: {result.replay and result.replay.outcome}")

        self.run_in_background(replay.run, handle_result)

    def save_snapshot(self) -> None:
        if isinstance(source := self.source, RunSource):
            self.show_notice("saving a bundle…")
            self.run_in_background(lambda: tasks.save_snapshot(source.run), self.show_notice)

    def request_exit(self) -> None:
        self.is_paused = False
        self.refresh_state()  # The job may have ended during the pause.
        if (interrupt := self._interrupt) is None or self.source.state.end is not None:
            self._host.close()
            return

        def stop_job() -> None:
            interrupt()
            self._host.close()

        options = [
            DialogOption(("q", "enter"), "close the dashboard and leave it running here", self._host.close),
            DialogOption(("s", "ctrl+c"), "stop it, as Ctrl-C would", stop_job),
        ]
        self.open_dialog(Dialog("The job is still running", "", options))
