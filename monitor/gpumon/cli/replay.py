"""gpumon replay"""

from __future__ import annotations

import re
import sys
from pathlib import Path

import click

from gpumon.cli import common_options, terminal
from gpumon.errors import BadInput
from gpumon.redaction.masker import Masker
from gpumon.replay import report, runner, workbench
from gpumon.session.run_lookup import find_bundle
from gpumon.state.verdict import Json, Verdict
from gpumon.util.console import escape_controls, write_stderr
from gpumon.util.files import to_json
from gpumon_hooks.formats.bundle import EXIT_STATUS, UNAVAILABLE


@click.command("replay", epilog="Example: gpumon replay crash.zip --device cpu")
@common_options.root_option
@common_options.json_option
@click.option("--device", metavar="DEVICE", help="cpu, cuda, cuda:N or both. By default the job's, or else the CPU.")
@click.option("--python", metavar="PATH", help="The Python to replay under. By default the job's, or else gpumon's.")
@click.option(
    "--weights",
    type=click.Path(exists=True, path_type=Path),
    metavar="CHECKPOINT",
    help="A file from torch.save, or safetensors, for weights that the bundle lacks.",
)
@click.option("--pdb", is_flag=True, help="Stop in the debugger at the faulting op, with its operands.")
@click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Replay against the edited code in DIR.",
)
@click.option("--minimize", is_flag=True, help="Find the fewest rows of the batch that still fail.")
@click.option(
    "--export",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write a script and tensors that fail without gpumon.",
)
@click.option("--trust", is_flag=True, help="Run the code in a bundle that you did not make.")
@click.argument("bundle", type=click.Path(path_type=Path), required=False)
def main(
    bundle: Path | None,
    root: Path,
    as_json: bool,
    device: str | None,
    python: str | None,
    weights: Path | None,
    trust: bool,
    pdb: bool,
    source: Path | None,
    minimize: bool,
    export: Path | None,
) -> int:
    """Run the failing step of BUNDLE, by default the newest, again.

    Exits with 0 if it is reproduced, 1 if it is clean, 3 if it diverged and 4 if it is unavailable.
    """
    if device is not None and not re.fullmatch(r"both|cpu|cuda(:\d{1,3})?", device):
        raise BadInput(f"{device!r} is not a device: use cpu, cuda, cuda:N or both")
    if device == "both" and (pdb or source or minimize or export):
        raise BadInput("--pdb, --source, --minimize and --export work on one device, not on both")
    if (source and minimize) or (pdb and as_json):
        raise BadInput(
            "--minimize does not go with --source" if source and minimize else "--pdb does not go with --json"
        )
    if export is not None:
        workbench.check_export_directory(export)
    path, settings = find_bundle(bundle, root), runner.ReplaySettings(device, python, trust, weights)
    if device == "both":
        with terminal.show_progress("replaying the failing step on both devices"):
            verdict = runner.replay_on_both_devices(path, settings)
        return _print_result(verdict, path, {}, as_json)
    with terminal.show_progress("replaying the failing step in a fresh process"):
        tools = workbench.ReplayTools(runner.Replayer(path, settings), source)
    findings = {"source": tools.evaluate_edits()} if source else {}
    if minimize:
        with terminal.show_progress("looking for the fewest rows that still fail"):
            findings["minimized"] = tools.minimize_batch()
    if export is not None:
        with terminal.show_progress("writing the script, and trying it"):
            findings["exported"] = tools.export_script(export)
    status = _print_result(tools.verdict, path, Masker().mask_json(findings), as_json)
    if pdb and (reason := tools.run_debugger()):
        write_stderr(f"gpumon: there is nowhere to stop: {escape_controls(reason)}\n")
    return status


def _print_result(verdict: Verdict, path: Path, findings: Json, as_json: bool) -> int:
    if as_json:
        sys.stdout.buffer.write(to_json(verdict.to_json() | findings, indent=True))
    else:
        terminal.print_verdict(verdict, path, as_json)
        for label, text in report.format_results(findings):
            print(f"  {label:<7}{escape_controls(text)}")
    sys.stdout.flush()
    return EXIT_STATUS[verdict.replay.outcome if verdict.replay else UNAVAILABLE]
