"""Records the bundle that the snapshots show: PYTHONPATH=tests python tests/support/record_bundle.py"""

import sys
import tempfile
from pathlib import Path

from support.harness import Workspace, rewrite_bundle
from support.screens import RECORDED_BUNDLE, start_watched_job


def replace_install_prefixes(name, data):
    for prefix, replacement in ((sys.prefix, b"/opt/venv"), (sys.base_prefix, b"/usr")):
        data = data.replace(prefix.encode(), replacement) if name.endswith((".json", ".txt")) else data
    return data


with tempfile.TemporaryDirectory() as directory:
    workspace = Workspace(Path(directory))
    monitor = start_watched_job(workspace)
    monitor.stdout.readline()
    (workspace.path / "xid").write_text("13")
    monitor.communicate("\n")
    rewrite_bundle(workspace.read_outcome().bundles[0], RECORDED_BUNDLE, replace_install_prefixes)
