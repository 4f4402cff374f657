"""gpumon share"""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from gpumon.cli import common_options
from gpumon.errors import BadInput
from gpumon.forensics import bundle_writer, sharing
from gpumon.session.run_lookup import find_bundle
from gpumon.storage.bundle.reader import Bundle
from gpumon.util import units
from gpumon.util.console import escape_controls
from gpumon_hooks.formats.bundle import OUTPUT


@click.command("share", epilog="Example: gpumon share crash.zip --output for-the-forum.zip")
@common_options.root_option
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Where to write the copy. By default beside BUNDLE, as NAME-shared.zip.",
)
@click.option("--with-log", is_flag=True, help="Keep the job's output, which may quote data and source.")
@click.argument("bundle", type=click.Path(path_type=Path), required=False)
def main(bundle: Path | None, root: Path, output: Path | None, with_log: bool) -> int:
    """Copy BUNDLE, by default the newest, without its data, weights or source, and list what is left."""
    original = Bundle(find_bundle(bundle, root))
    path = output or original.path.with_name(f"{original.path.stem}-shared.zip")
    members = sharing.build_shared_members(original, with_log)
    try:
        if path.exists() and not _is_shared_copy(path):
            raise BadInput(f"{path} exists already: choose another name with --output")
        bundle_writer.write_archive(path, [(name, [data]) for name, data in members.items()], is_trusted=False)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
    print(
        escape_controls(
            f"gpumon: wrote {shlex.quote(str(path))} ({units.format_size(path.stat().st_size)}), which holds"
        )
    )
    for name, data in members.items():
        print(f"  {name:<18}{units.format_size(len(data)):>9}  {sharing.MEMBER_DESCRIPTIONS[name]}")
    log_note = "" if OUTPUT in members else ", the job's output"
    print(f"left out: batches, weights, optimizer state, the tape, pickled objects, locals{log_note} and source")
    return 0


def _is_shared_copy(path: Path) -> bool:
    """Only a shared copy may be overwritten, because it can be regenerated from the original bundle."""
    try:
        return Bundle(path).is_shared()
    except BadInput:
        return False
