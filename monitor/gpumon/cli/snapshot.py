"""gpumon snapshot"""

from __future__ import annotations

from pathlib import Path

import click

from gpumon.cli import common_options
from gpumon.cli.attach import find_live_run, get_running_process
from gpumon.errors import BadInput
from gpumon.storage import snapshot_requests
from gpumon.storage.run_discovery import list_live_runs
from gpumon.util.console import escape_controls


@click.command("snapshot", epilog="Example: gpumon snapshot 4112")
@common_options.root_option
@click.argument("pid", type=int, required=False)
def main(pid: int | None, root: Path) -> int:
    """Save the stacks and history of a watched job, which goes on. By default, of each job under DIR."""
    runs = list_live_runs(root) if pid is None else [*filter(None, [find_live_run(get_running_process(pid))])]
    if not runs:
        subject = f"no job is being watched under {root}" if pid is None else f"process {pid} is not being watched"
        raise BadInput(f"{subject}; start with: gpumon attach {pid or 'PID'}")
    for node in [node for run in runs for node in run.list_nodes() or [run] if node.is_live()]:
        print(escape_controls(str(snapshot_requests.request_snapshot(node))))
    return 0
