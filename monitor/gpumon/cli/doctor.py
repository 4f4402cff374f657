"""gpumon doctor"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from gpumon.cli import common_options, doctor_checks
from gpumon.util.console import escape_controls
from gpumon.util.files import to_json


@click.command("doctor", epilog="Example: gpumon doctor --python .venv/bin/python")
@common_options.root_option
@common_options.json_option
@click.option("--python", metavar="PATH", help="The Python that you train with. By default gpumon's.")
def main(root: Path, python: str | None, as_json: bool) -> int:
    """Check tracing, NVML, shared memory, limits, and torch against the card. Exits with 1 if a check fails."""
    results = []
    for result in doctor_checks.run_checks(root, python or sys.executable):
        results.append(result)
        if not as_json:
            print(escape_controls(f"{result.state:<5} {result.name:<14} {result.finding}"), flush=True)
            if result.remedy:
                print(escape_controls(f"{'':<21}{result.remedy}"))
    if as_json:
        sys.stdout.buffer.write(to_json([result._asdict() for result in results], indent=True))
    return int(any(result.state == doctor_checks.FAIL for result in results))
