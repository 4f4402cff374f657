"""The command line. Each command's module is imported on demand, to keep start-up fast."""

from __future__ import annotations

import importlib
import os
import signal
import sys

import click

from gpumon.errors import BadInput
from gpumon.util.console import escape_controls
from gpumon.util.version import __version__

_EXIT_USAGE_ERROR, _EXIT_INTERRUPTED = 2, 130


# Maps each command to the module in this package that defines its `main`, and its summary in `gpumon --help`.
_COMMANDS = {
    "run": ("run", "Start a command with hooks in every Python process under it."),
    "attach": ("attach", "Watch a running job, injecting the hooks if it has none."),
    "show": ("show", "Open the post-mortem of a bundle or run."),
    "replay": ("replay", "Run the failing step of a bundle again."),
    "explain": ("explain", "Diagnose the text log of a job that ran without gpumon."),
    "list": ("list_runs", "List runs and their bundles."),
    "snapshot": ("snapshot", "Save the stacks and history of a watched job."),
    "share": ("share", "Copy a bundle without its data, weights or source."),
    "add-core": ("add_core", "Add a core file's native frames and locals to a bundle."),
    "top": ("top", "Watch this machine's GPUs and their processes, with no job."),
    "doctor": ("doctor", "Check that this machine can be monitored."),
    "demo": ("demo", "Train a small policy that crashes, and name the cause."),
}


class _LazyGroup(click.Group):
    """Imports only the command that is invoked."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name][0]}").main
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="gpumon")
def gpumon() -> None:
    """Watch a PyTorch job, name the cause of its first failure, and replay it."""


def _reserve_closed_streams() -> None:
    """Open /dev/null on each closed descriptor from 0 to 2, so that no file of gpumon's gets that descriptor.

    The placeholders are not inheritable, so the descriptors are still closed in the job.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        name = ("stdin", "stdout", "stderr")[descriptor]
        setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115
    os.close(descriptor)


def main() -> None:
    _reserve_closed_streams()
    try:
        sys.exit(
            gpumon.main(prog_name="gpumon", standalone_mode=False)
            if sys.argv[1:]
            else gpumon.main(["--help"], "gpumon")
        )
    except (BadInput, click.ClickException) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"gpumon: {escape_controls(message)}", err=True)
        sys.exit(_EXIT_USAGE_ERROR)
    except click.Abort:  # A shell aborts its script only if SIGINT terminates the command.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        sys.exit(_EXIT_INTERRUPTED)
