"""Secrets throughout a real job reach no member of its bundle, whether run, attach, snapshot or recovery writes it."""

import hashlib
import json
import os
import shlex
import signal
import stat
import sys
import zipfile
from pathlib import Path

import psutil

from gpumon.redaction.fingerprints import Fingerprints
from support.harness import TORCH, wait_until

LOCATIONS = "environment dotenv argument url source attribute twin keyword local long_local header"
SECRETS = {location: hashlib.sha256(location.encode()).hexdigest()[:40] for location in LOCATIONS.split()}
SECRETS["long_local"] *= 4
JOB = f"""
import json, os, sys, time
from os import environ
planted = json.load(open("planted.json"))
os.environ["LOADED_TOKEN"] = planted["dotenv"]
API_KEY = "{SECRETS["source"]}"

class Net(nn.Linear):
    def forward(self, x, api_key):
        assert API_KEY and environ
        return super().forward(x) / self.training

def train(access_token, headers, copy, note):
    model, data = Net(2, 2), torch.ones(2)
    model.api_key, model.inner = planted["attribute"], nn.Identity()
    model.inner.api_key, model.copied = planted["twin"], [environ["LOADED_TOKEN"], sys.argv[2]]
    optimizer = torch.optim.SGD(model.parameters())
    print(copy, environ["LOADED_TOKEN"], sys.argv[2], API_KEY, environ["DATABASE_URL"], headers, flush=True)
    while (loss := model(data / (not os.path.exists("fail")), api_key=planted["keyword"]).sum()).isfinite():
        loss.backward()
        optimizer.step()
        time.sleep(0.02)
    loss.backward()
    optimizer.step()
    raise ValueError("x" * 270 + copy)

headers = {{"Authorization": "Bearer " + planted["header"]}}
train(planted["local"], headers, environ["SERVICE_TOKEN"], planted["long_local"])
"""


def build_command(workspace):
    """Only the job has the secrets in its environment, and neither the monitor nor any later command."""
    workspace.write_file(json.dumps(SECRETS), "planted.json")
    variables = {
        "SERVICE_TOKEN": SECRETS["environment"],
        "OTHER_KEY": SECRETS["long_local"],
        "DATABASE_URL": f"postgres://ada:{SECRETS['url']}@db/runs",
        "DB_PASSWORD": "training",
        "NCCL_DEBUG": "the job's own",
    }
    exports = "".join(f'export {name}="{value}"\n' for name, value in variables.items())
    script = workspace.write_file(TORCH + JOB)
    return "sh", workspace.write_file(
        f"{exports}exec {sys.executable} {script} --hub-token {SECRETS['argument']}", "go.sh"
    )


def read_members_without_leaks(bundle):
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    leaks = [
        (location, name)
        for location, secret in SECRETS.items()
        for name, data in members.items()
        if secret[:12].encode() in data
    ]
    assert leaks == []
    assert json.loads(members["environment.json"])["variables"]["NCCL_DEBUG"] == "the job's own"
    assert b"postgres://ada:****" in members["output.txt"]
    return members


def test_run_and_snapshot_leak_no_secret_and_all_files_are_private(workspace):
    monitor = workspace.start_gpumon("run", "--", *build_command(workspace), umask=0)
    assert SECRETS["environment"] in monitor.stdout.readline()
    workspace.wait_for_event("tape_start")
    snapshot = read_members_without_leaks(workspace.path / workspace.run_gpumon("snapshot", umask=0).stdout.strip())
    assert b'"access_token": "***"' in snapshot["stacks.json"] and b'"note":' in snapshot["events.json"]

    job = psutil.Process(workspace.wait_for_event("job_start")["pid"])
    (socket,) = (Path(value) for value in job.environ().values() if value.endswith("/socket"))
    files = [
        path for directory in (workspace.path / ".gpumon", socket.parent) for path in (directory, *directory.rglob("*"))
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o700, 0o600}

    workspace.write_file("", "fail")
    errors = monitor.communicate()[1]
    (bundle,) = workspace.path.glob(".gpumon/*/crash.zip")
    assert "objects/0.pickle" in read_members_without_leaks(bundle) and "replay reproduced" in errors
    fingerprint_path = bundle.with_name("fingerprints")
    run_text = bundle.with_name("output.log").read_text() + bundle.with_name("events.jsonl").read_text()
    assert len([*Fingerprints(fingerprint_path).find_secrets(run_text)]) == len(
        fingerprint_path.read_text().splitlines()
    )


def test_attach_leaks_no_secret(workspace):
    with (workspace.path / "log").open("w") as log:
        job = workspace.start_process(*build_command(workspace), stdout=log, stderr=log)
    wait_until(lambda: "postgres" in (workspace.path / "log").read_text())
    monitor = workspace.start_gpumon("attach", job.pid)
    workspace.wait_for_event("tape_start")
    workspace.write_file("", "fail")
    monitor.communicate(timeout=60)
    assert "objects/0.pickle" in read_members_without_leaks(workspace.read_outcome().bundles[0])


def test_recovery_leaks_no_secret(workspace):
    monitor = workspace.start_gpumon("run", "--", *build_command(workspace))
    monitor.stdout.readline()
    workspace.wait_for_event("tape_start")
    os.kill(monitor.pid, signal.SIGKILL)
    workspace.write_file("", "fail")
    monitor.communicate()
    stored_data = b"".join(
        path.read_bytes()
        for path in workspace.path.glob(".gpumon/*/*")
        if path.suffix in (".jsonl", ".json") or path.name == "fingerprints"
    )
    assert SECRETS["environment"].encode() not in stored_data
    bundle = wait_until(lambda: json.loads(workspace.run_gpumon("list", "--json").stdout)[0]["bundle"])
    assert "objects/0.pickle" in read_members_without_leaks(workspace.path / bundle)


def test_the_events_file_lacks_a_secret_that_the_job_set_itself(workspace):
    job = """
        import os
        os.environ["SERVICE_TOKEN"] = "emases-nepo-esaelp"[::-1]
        raise ValueError(os.environ["SERVICE_TOKEN"])
        """
    workspace.run_script(job, "--events", "events.jsonl")
    logged = (workspace.path / "events.jsonl").read_text()
    assert ("ValueError" in logged, "please-open-sesame" in logged) == (True, False)


def test_the_report_of_a_run_without_a_bundle_leaks_no_secret(workspace):
    printed, unused = SECRETS["environment"], SECRETS["dotenv"]
    job = [sys.executable, "-c", "import os; print('using', os.environ['SERVICE_TOKEN'])"]
    script = f"SERVICE_TOKEN={printed} OTHER_TOKEN={unused} exec {shlex.join(job)}"
    assert printed in workspace.run_monitored("sh", workspace.write_file(script, "go.sh")).stdout
    for option in ("--markdown", "--html"):
        report = workspace.run_gpumon("show", option, "-").stdout
        assert "using ****" in report and printed[:12] not in report
    (fingerprint_path,) = workspace.path.glob(".gpumon/*/fingerprints")
    assert [json.loads(line)[0] for line in fingerprint_path.read_text().splitlines()] == [printed[:2]]
