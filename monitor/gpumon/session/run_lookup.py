"""Finds the bundle that a command refers to, after recovering the runs whose monitor was killed."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.storage.run_directory import RunDirectory, list_runs


def find_bundle(path: Path | None, root: Path) -> Path:
    """Return the bundle for `path`, which is a bundle, a run directory, or None for the newest under `root`."""
    if path is not None and not path.is_dir():
        return path
    runs = [*list_runs(path or root), *([RunDirectory(path)] if path else [])]
    recover_abandoned_runs(runs)
    newest_bundle = next((run.bundle_path for run in reversed(runs) if run.bundle_path.exists()), None)
    if newest_bundle is None:
        raise BadInput(f"no bundle in {path or root}")
    return newest_bundle


def recover_abandoned_runs(runs: Iterable[RunDirectory]) -> None:
    """Finalize each of `runs` whose monitor was killed and whose job has ended, and merge multi-node runs."""
    for run in filter(RunDirectory.is_unfinished, runs):
        # Imported lazily: these load most of the monitor, and are seldom needed.
        if run.list_nodes():
            from gpumon.cluster import aggregation

            aggregation.aggregate_nodes(run)
        elif not run.is_live():
            from gpumon.forensics import recovery

            recovery.recover_run(run)
