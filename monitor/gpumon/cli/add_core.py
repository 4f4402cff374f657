"""gpumon add-core"""

from __future__ import annotations

from pathlib import Path

import click

from gpumon.cli import common_options
from gpumon.errors import BadInput
from gpumon.forensics import bundle_writer
from gpumon.probes import stacks
from gpumon.redaction.masker import Masker
from gpumon.session.run_lookup import find_bundle
from gpumon.storage.bundle.reader import Bundle
from gpumon.util.console import escape_controls, write_stderr
from gpumon.util.files import to_json
from gpumon_hooks.formats import bundle as members


@click.command("add-core", epilog="Example: gpumon add-core core.4112 crash.zip")
@common_options.root_option
@click.option("--python", type=click.Path(exists=True, path_type=Path), help="The crashed executable, if it has moved.")
@click.argument("core", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("bundle", type=click.Path(path_type=Path), required=False)
def main(core: Path, bundle: Path | None, python: Path | None, root: Path) -> int:
    """Add a core file's native frames and locals to a bundle.

    BUNDLE is by default the newest.
    """
    # The core file is not copied into the bundle: it contains all of the process's memory, including secrets.
    reader, masker = Bundle(find_bundle(bundle, root)), Masker()
    # Verify the bundle first, because reading the core file is slow.
    reader.verify_members(members.VERDICT)
    events, snapshots = reader.read_events(), reader.read_stacks()
    try:
        pid, threads = stacks.read_core_stacks(core, python, masker)
    except stacks.StackReadError as error:
        raise BadInput(f"cannot read {core} as a core of Python: {error}") from error
    if pid not in {event["pid"] for event in events if event["type"] == "process_start"}:
        raise BadInput(f"{core} is of process {pid}, which is not in {reader.path}")
    retained_snapshots = [snapshot for snapshot in snapshots if snapshot["pid"] != pid or not snapshot.get("core")]
    core_snapshot = {"pid": pid, "time": core.stat().st_mtime, "threads": threads, "core": True}
    content = {name: reader.read_chunks(name) for name in reader.get_member_sizes() if name != members.MANIFEST}
    content[members.STACKS] = iter([to_json([*retained_snapshots, core_snapshot], indent=True)])
    try:
        bundle_writer.write_archive(reader.path, content.items(), is_trusted=reader.get_distrust_reason() is None)
    except OSError as error:
        raise BadInput(f"cannot write {reader.path}: {error.strerror}") from error
    write_stderr(
        escape_controls(f"gpumon: added the native frames and locals of process {pid} to {reader.path}") + "\n"
    )
    return 0
