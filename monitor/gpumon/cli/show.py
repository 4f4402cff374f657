"""gpumon show"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpumon.cli import common_options, terminal
from gpumon.errors import BadInput
from gpumon.session.run_lookup import find_bundle
from gpumon.state.verdict import Verdict
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.overflow import OverflowFile
from gpumon.storage.run_directory import RunDirectory, list_runs
from gpumon.util import units
from gpumon.util.console import escape_controls, write_stderr
from gpumon.util.files import write_atomically
from gpumon_hooks.formats import tape
from gpumon_hooks.formats.bundle import get_tensors_member

if TYPE_CHECKING:
    from gpumon.views.sources.source import Source

Record = Bundle | RunDirectory

_ROLE_LABELS = {
    tape.INPUT: "batches",
    tape.DISTRIBUTION: "distribution parameters",
    tape.WEIGHTS: "weights",
    tape.OPTIMIZER_STATE: "optimizer state",
}
_STDOUT_TARGET = "-"


@click.command("show", epilog="Example: gpumon show crash.zip --html report.html")
@common_options.root_option
@common_options.json_option
@click.option("--text", "as_text", is_flag=True, help="Print the verdict. Implied without a terminal.")
@click.option(
    "--html",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Write one self-contained page, by default beside the bundle. - prints it.",
)
@click.option(
    "--markdown", is_flag=False, flag_value="-", metavar="[FILE]", help="Print a bug report, or write it to FILE."
)
@click.argument("bundles", nargs=-1, type=click.Path(path_type=Path))
def main(
    bundles: Sequence[Path], root: Path, as_json: bool, as_text: bool, html: str | None, markdown: str | None
) -> int:
    """Open the post-mortem of each bundle or run directory, by default the newest bundle. Runs nothing.

    Those of one job's nodes are merged into one verdict.
    """
    targets = {option: target for option, target in (("--html", html), ("--markdown", markdown)) if target is not None}
    stdout_options = [
        name
        for name, value in {**targets, "--json": as_json, "--text": as_text}.items()
        if value in (True, _STDOUT_TARGET)
    ]
    if len(stdout_options) > 1:
        raise BadInput(f"{' and '.join(stdout_options)} would both print: choose one")
    for option, target in targets.items():
        _check_target(option, target)
    records = [_open_record(path, root) for path in bundles] or [_open_record(None, root)]
    if len(records) > 1 and (merged := _merge_records(records)) is not None:
        return _show_merged(merged, records, targets, stdout_options)
    if len(records) > 1 and (as_json or targets):
        message = "--json prints one verdict: give one bundle" if as_json else "a report is of one bundle: give one"
        raise BadInput(f"{message}, or those of one job's nodes")
    if targets:
        _export_reports(_create_source(records[0]), records, targets)
    elif (
        not stdout_options
        and terminal.can_show_dashboard()
        and (status := _run_dashboard(list(map(_create_source, records))))
    ):
        return status
    if as_json or as_text or not targets:
        for record, verdict in [(record, _read_verdict(record)) for record in records]:
            _print_record(record, verdict, as_json)
    return 0


def _open_record(path: Path | None, root: Path) -> Record:
    """Open the bundle at `path`, or the run directory if the run has no bundle."""
    try:
        bundle_path = find_bundle(path, root)
    except BadInput:
        directory = path or root
        runs = [RunDirectory(directory)] if RunDirectory(directory).journal_path.is_file() else list_runs(directory)
        if not runs:
            raise
        return runs[-1]
    latest_run = next(reversed(list_runs(root)), None) if path is None else None
    if (
        latest_run is not None
        and latest_run.bundle_path != bundle_path
        and OverflowFile(latest_run.journal_path).is_used()
    ):
        return latest_run  # The disk is still full, so `bundle_path` belongs to an older run.
    return Bundle(bundle_path)


def _create_source(record: Record) -> Source:
    from gpumon.views.sources.run import RunSource
    from gpumon.views.sources.saved import BundleSource

    return BundleSource(record) if isinstance(record, Bundle) else RunSource(record)


def _read_verdict(record: Record) -> Verdict:
    return record.read_verdict() if isinstance(record, Bundle) else _create_source(record).verdict or Verdict()


def _merge_records(records: list[Record]) -> Source | None:
    from gpumon.cluster import merging
    from gpumon.views.sources.merged import MergedSource

    merged = merging.merge_records(records)
    return None if merged is None else MergedSource(merged)


def _show_merged(source: Source, records: list[Record], targets: dict[str, str], stdout_options: list[str]) -> int:
    if targets:
        _export_reports(source, records, targets)
    elif not stdout_options and terminal.can_show_dashboard() and (status := _run_dashboard([source])):
        return status
    if "--json" in stdout_options:
        terminal.print_verdict(source.verdict or Verdict(), records[0].path, as_json=True)
    elif "--text" in stdout_options or not targets:
        _write_stdout(
            terminal.render_verdict(source.verdict or Verdict(), source.bundle_path) or "gpumon: no failure seen\n"
        )
    return 0


def _run_dashboard(sources: list[Source]) -> int:
    from gpumon.views.dashboard.app import Dashboard

    dashboard = Dashboard(sources)
    dashboard.run()
    if dashboard.bundle_error is not None:
        raise dashboard.bundle_error
    return dashboard.return_code or 0


def _print_record(record: Record, verdict: Verdict, as_json: bool) -> None:
    if verdict.cause is None and not as_json:
        from gpumon.views.content import health

        with (source := _create_source(record)).guard_invalid_values():
            facts = ", ".join(health.assess_health(source).facts)
        _write_stdout(
            escape_controls(f"gpumon: no failure seen: {facts}" if facts else "gpumon: nothing was recorded") + "\n"
        )
    if as_json:
        terminal.print_verdict(verdict, record.path, as_json)
        return
    _write_stdout(
        terminal.render_verdict(verdict, record.path if isinstance(record, Bundle) and verdict.cause else None)
    )
    sizes = record.get_member_sizes() if isinstance(record, Bundle) else {}
    content_sizes = [
        f"{label} {units.format_size(size)}"
        for role, label in _ROLE_LABELS.items()
        if (size := sizes.get(get_tensors_member(role)))
    ]
    if content_sizes:
        _write_stdout(f"  holds  {', '.join(content_sizes)}\n")


def _check_target(option: str, target: str) -> None:
    """Reject a `target` such as the one in `show --html crash.zip`, which would overwrite the bundle."""
    path = Path(target)
    if target not in ("", _STDOUT_TARGET) and (path.suffix == ".zip" or (path.exists() and not path.is_file())):
        raise BadInput(
            f"{option} would write to {target}; give the bundle first, as in: gpumon show BUNDLE {option} FILE"
        )


def _export_reports(source: Source, records: list[Record], targets: dict[str, str]) -> None:
    from gpumon.redaction.masker import Masker
    from gpumon.views.export import html, markdown
    from gpumon.views.sources.masked import MaskedSource

    runs = [record for record in records if isinstance(record, RunDirectory)]
    record, masker = (
        records[0],
        Masker().load_fingerprints(path for run in runs for path in run.get_fingerprint_paths()),
    )
    for option, target in targets.items():
        render, suffix = (html.render_report, ".html") if option == "--html" else (markdown.render_report, ".md")
        with source.guard_invalid_values():
            report = render(MaskedSource(source, masker))
        if target == _STDOUT_TARGET:
            _write_stdout(report)
            continue
        path = (
            Path(target)
            if target
            else (record.path if isinstance(record, Bundle) else record.path / "run").with_suffix(suffix)
        )
        try:
            if path.exists() and path.samefile(record.path):
                raise BadInput(f"{option} would write over the bundle")
            with write_atomically(path) as file:
                file.write(report.encode())
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}") from error
        write_stderr(escape_controls(f"gpumon: wrote {path}") + "\n")


def _write_stdout(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
