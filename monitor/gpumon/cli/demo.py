"""gpumon demo"""

from __future__ import annotations

import importlib.util
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from gpumon import demo
from gpumon.cli import common_options
from gpumon.cli.run import propagate_status, supervise_command
from gpumon.errors import BadInput
from gpumon.session.monitor import MonitorOptions
from gpumon.util.console import escape_controls, write_stderr


@click.command("demo", epilog="Example: gpumon demo")
@common_options.root_option
@common_options.headless_option
def main(root: Path, headless: bool) -> int:
    """Train a small recurrent policy that crashes, and name the cause."""
    # The crash is expected, so the exit status is 0 if a bundle was saved.
    if importlib.util.find_spec("torch") is None:
        raise BadInput("the demo needs torch in gpumon's own environment")
    with tempfile.TemporaryDirectory(prefix="gpumon-demo-") as script_directory:
        # A copy outside site-packages is classified as user code. It is deleted before the user runs the replay.
        script = shutil.copy(Path(demo.__file__).with_name("recurrent_policy.py"), script_directory)
        supervisor = supervise_command([sys.executable, script], MonitorOptions(root), headless)
    if supervisor.status == -signal.SIGINT:
        return propagate_status(supervisor.status)
    if (report := supervisor.monitor.report) is None or report.bundle is None:
        return 1
    command = shlex.join([*_get_gpumon_command(), "replay", str(report.bundle)])
    write_stderr("\nThe last error came one update after its cause. Run the step that caused it again:\n\n")
    write_stderr(f"  {escape_controls(command)}\n")
    return 0


def _get_gpumon_command() -> list[str]:
    if Path(sys.argv[0]).name != "gpumon":
        return [sys.executable, "-m", "gpumon"]
    return ["gpumon" if shutil.which("gpumon") == sys.argv[0] else sys.argv[0]]
