"""gpumon explain"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from gpumon.cli import common_options, terminal
from gpumon.errors import BadInput
from gpumon.logs import reading, sources
from gpumon.redaction.masker import Masker
from gpumon.util.console import escape_controls, write_stderr

_PROGRESS_BAR_MIN_BYTES = 32 << 20
_NO_FAILURE_MESSAGE = "gpumon: no failure in {lines:,} line{plural} of {logs}\n"
_UNLOGGED_FAILURE_HINT = "  a hang or a SIGKILL may leave no trace in a log; to see those: gpumon run -- COMMAND\n"


@click.command("explain", epilog="Example: gpumon explain slurm-4112.out")
@click.option("-f", "--follow", is_flag=True, help="Keep reading as the logs grow, until they show a failure.")
@common_options.json_option
@click.argument("logs", nargs=-1, type=click.Path(path_type=Path, allow_dash=True))
def main(logs: Sequence[Path], follow: bool, as_json: bool) -> int:
    """Diagnose the text log of a job that ran without gpumon.

    LOGS are the files of one job, plain or gzipped, or directories of them. Without any, or with -, it reads
    standard input.
    """
    explicit_paths = logs or [sources.STDIN]
    paths = sources.find_logs(explicit_paths)
    log_label = escape_controls(sources.get_display_name(paths[0])) if len(paths) == 1 else f"{len(paths)} logs"
    if follow:
        notice = f"gpumon: following {log_label} until a failure shows; Ctrl-C stops\n" if os.isatty(2) else ""
        scanners = reading.follow_logs(paths, on_start=lambda: write_stderr(notice))
    else:
        with _show_progress_bar(paths) as advance:
            scanners = [reading.scan_log(path, advance, is_explicit=path in explicit_paths) for path in paths]
    line_count = sum(scanner.result.line_count for scanner in scanners)
    if not line_count and not follow:
        raise BadInput(f"there is nothing to read in {log_label}")
    verdict = Masker().mask_verdict(reading.build_verdict(scanners))
    if verdict.cause is None and not as_json:
        message = _NO_FAILURE_MESSAGE.format(lines=line_count, plural="s" * (line_count != 1), logs=log_label)
        sys.stdout.buffer.write((message + _UNLOGGED_FAILURE_HINT).encode())
    terminal.print_verdict(verdict, None, as_json)
    return 0


@contextlib.contextmanager
def _show_progress_bar(paths: list[Path]) -> Iterator[Callable[[int], None]]:
    total = sum(path.stat().st_size for path in paths if os.path.isfile(path))
    if total < _PROGRESS_BAR_MIN_BYTES or not os.isatty(2):
        yield lambda count: None
        return
    with click.progressbar(length=total, label="reading", file=sys.stderr, update_min_steps=total // 200) as bar:
        yield bar.update
