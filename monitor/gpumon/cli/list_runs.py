"""gpumon list"""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any

import click

from gpumon.cli import common_options
from gpumon.errors import BadInput
from gpumon.session.run_lookup import recover_abandoned_runs
from gpumon.storage.run_directory import RunDirectory, list_runs
from gpumon.util import units
from gpumon.util.console import escape_controls
from gpumon.util.files import to_json
from gpumon.views.text import shorten_command

_COMMAND_WIDTH = 60
# The state by exit status. The status is None if gpumon detached first or could not observe the exit.
_STATE_BY_EXIT_STATUS = {0: "finished", None: "no failure"}


@click.command("list", epilog="Example: gpumon list")
@common_options.root_option
@common_options.json_option
def main(root: Path, as_json: bool) -> int:
    """List runs and their bundles."""
    if root.exists() and not root.is_dir():
        raise BadInput(f"{root} is not a directory")
    recover_abandoned_runs(list_runs(root))
    runs = [_summarize_run(run) for run in list_runs(root)]
    if as_json:
        sys.stdout.buffer.write(to_json(runs, indent=True))
    elif not runs:
        print(escape_controls(f"no runs under {root}; start one with: gpumon run -- python train.py"))
    else:
        print(f"{'STARTED':<18}{'STATE':<13}{'TOOK':<13}COMMAND")
        for run in runs:
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"]))
            duration = units.format_duration(run["ended"] - run["started"]) if run["ended"] else ""
            command = shorten_command(run["command"])
            print(escape_controls(f"{started:<18}{run['state']:<13}{duration:<13}{command[:_COMMAND_WIDTH]}"))
            for line in filter(None, (run["cause"], run["bundle"])):
                print(escape_controls(f"{'':<18}{line}"))
    return 0


def _summarize_run(run: RunDirectory) -> dict[str, Any]:
    metadata = run.read_metadata()
    if "status" in metadata:
        state = "failed" if not metadata["healthy"] else _STATE_BY_EXIT_STATUS.get(metadata["status"], "interrupted")
    else:
        state = "running" if run.is_live() else "unwatched"
    metadata_fields = {name: metadata.get(name) for name in ("command", "pid", "started", "ended", "status", "cause")}
    return {
        "folder": str(run.path),
        "state": state,
        **metadata_fields,
        "nodes": [node.path.name for node in run.list_nodes()] or None,
        "bundle": str(run.bundle_path) if run.bundle_path.exists() else None,
    }
