"""gpumon top"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import click

from gpumon.cli import common_options, terminal
from gpumon.errors import BadInput
from gpumon.util.files import to_json
from gpumon.views.content import gpu_users, gpus, host
from gpumon.views.content.blocks import Block, make_note
from gpumon.views.drawing import document
from gpumon.views.sources.machine import MachineSource
from gpumon.views.styled import get_plain_text


@click.command("top", epilog="Example: gpumon top")
@common_options.root_option
@common_options.json_option
@click.option("--once", is_flag=True, help="Print one reading. Implied without a terminal.")
def main(root: Path, as_json: bool, once: bool) -> int:
    """Watch this machine's GPUs and their processes, with no job."""
    if root.exists() and not root.is_dir():
        raise BadInput(f"{root} is not a directory")
    source = MachineSource(root)
    if not (as_json or once) and terminal.can_show_dashboard():
        from gpumon.views.dashboard.app import Dashboard

        dashboard = Dashboard([source])
        dashboard.run()
        return dashboard.return_code or 0
    source.ready.wait()
    source.catch_up()
    source.close()
    users = list(gpu_users.iter_process_rows(source))
    reading, devices = source.state.machine_samples[-1], gpus.get_devices(source.state)
    if as_json:
        payload = {"host": reading["host"], "gpus": reading["gpus"], "processes": [user._asdict() for user in users]}
        sys.stdout.buffer.write(to_json(payload, indent=True))
        return 0
    blocks: list[Block] = (
        [make_note(gpus.format_driver_versions(source.state)), gpus.build_table(devices)]
        if devices
        else [make_note(gpus.describe_missing_gpus(source.state))]
    )
    blocks += [*([gpu_users.build_table(users)] if users else []), make_note(host.format_summary(source.state))]
    lines = document.render_blocks(blocks, shutil.get_terminal_size((140, 24)).columns)
    sys.stdout.buffer.write("".join(f"{get_plain_text(line).rstrip()}\n" for line in lines).encode())
    return 0
