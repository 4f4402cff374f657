"""Secrets in source literals, arguments, the environment and output reach no bundle, report or shared copy."""

import json
import random
import sys
import zipfile

import pytest

from support.secret_jobs import generate_job


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {f"{path.name}:{name}": archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("seed", range(2))
def test_random_secrets_reach_no_bundle_report_or_shared_copy_and_the_step_replays(workspace, seed):
    source, arguments, environment, printed, secrets = generate_job(random.Random(seed))
    workspace.write_file(printed, "input.txt")
    variables = [f"{name}={value}" for name, value in environment.items()]
    # Only the job has the variables, and neither the monitor nor a later command.
    launcher = workspace.write_file(
        f'exec env {" ".join(variables)} {sys.executable} {workspace.write_file(source)} "$@"', "job.sh"
    )
    outcome = workspace.run_monitored("sh", launcher, *arguments)
    assert (outcome.verdict["replay"]["outcome"], outcome.verdict["replay"]["exact"]) == ("reproduced", True)
    assert outcome.cause["source"].startswith("return super().forward(x) / (x * ALPHABET")

    (bundle,) = outcome.bundles
    workspace.run_gpumon("share", bundle, "--with-log", "-o", "shared.zip", check=True)
    workspace.run_gpumon("show", bundle, "--html=bundle.html", "--markdown=bundle.md", check=True)
    workspace.run_gpumon("show", bundle.parent, "--html=run.html", check=True)
    outputs = read_members(bundle) | read_members(workspace.path / "shared.zip")
    outputs |= {name: (workspace.path / name).read_bytes() for name in ("bundle.html", "bundle.md", "run.html")}
    outputs["verdict"] = json.dumps(outcome.verdict).encode()
    parts = [part.encode() for secret in secrets for part in (secret[:12], secret[-12:])]
    assert [(name, part) for name, data in outputs.items() for part in parts if part in data] == []
