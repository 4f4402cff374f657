"""Prompts the user to select the running job to attach to."""

from __future__ import annotations

from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Label, OptionList

from gpumon.probes.training_processes import TrainingProcess
from gpumon.util.console import escape_controls
from gpumon.views import text


class JobPicker(App[int]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("q,escape,ctrl+c", "quit", "Quit", key_display="q")]

    def __init__(self, jobs: list[TrainingProcess]) -> None:
        super().__init__()
        self._jobs = jobs

    def compose(self) -> ComposeResult:
        yield Label(" Which job? Enter attaches to it.")
        yield OptionList(
            *(Text(escape_controls(f"pid {job.pid}  {text.shorten_command(job.command)}")) for job in self._jobs)
        )
        yield Footer()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.exit(self._jobs[event.option_index].pid)
