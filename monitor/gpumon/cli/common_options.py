"""Options that several commands take."""

from __future__ import annotations

import math
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import click

from gpumon.util import units

root_option = click.option(
    "--dir", "root", type=click.Path(path_type=Path), default=".gpumon", show_default=True, help="Where runs are kept."
)
headless_option = click.option("--headless", is_flag=True, help="No dashboard. Implied without a terminal.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def parse_seconds(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return value


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ValueError(f"{text!r} is not a port, or HOST:PORT")
    return host.strip("[]") or "127.0.0.1", int(port)


def parse_command(text: str) -> list[str]:
    arguments = shlex.split(text)
    if not arguments or shutil.which(arguments[0]) is None:
        raise ValueError(f"cannot run {next(iter(arguments), 'an empty command')}: no such command, or not executable")
    return arguments


_WATCH_OPTIONS = (
    root_option,
    headless_option,
    click.option("--light", is_flag=True, help="Keep no tape and no weights, and never wait for the GPU. No replay."),
    click.option(
        "--max-weights",
        type=units.parse_size,
        default="2GiB",
        show_default=True,
        metavar="SIZE",
        help="Leave larger weights out of the bundle.",
    ),
    click.option(
        "--hang-after",
        type=parse_seconds,
        metavar="SECONDS",
        help="Look for a hang after this long without progress. By default 30 s, or more for a job that pauses.",
    ),
    click.option("--kill-on-hang", is_flag=True, help="End a job that has hung, once its stacks are taken."),
    click.option(
        "--job",
        metavar="NAME",
        help="Make one run of the nodes that share DIR and this name. Not needed with torchrun --nnodes or srun.",
    ),
    click.option(
        "--metrics", type=parse_address, metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback by default."
    ),
    click.option("--events", type=click.Path(path_type=Path), metavar="FILE", help="Append every event as JSON Lines."),
    click.option(
        "--on-failure", type=parse_command, metavar="CMD", help="Run this, without a shell, with the bundle's path."
    ),
)


class WatchOptions(TypedDict):
    """The parsed values of `_WATCH_OPTIONS`, except `headless`. Each key is a field of `Options`."""

    root: Path
    light: bool
    max_weights: int
    hang_after: float | None
    kill_on_hang: bool
    job: str | None
    metrics: tuple[str, int] | None
    events: Path | None
    on_failure: list[str] | None


def add_watch_options[**Parameters](command: Callable[Parameters, int]) -> Callable[Parameters, int]:
    """Add the options that `run` and `attach` share to `command`."""
    for option in reversed(_WATCH_OPTIONS):
        command = option(command)
    return command
