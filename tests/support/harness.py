"""Runs real jobs under the real command, in a scratch folder."""

import contextlib
import json
import linecache
import os
import signal
import subprocess
import sys
import textwrap
import time
import zipfile
from dataclasses import dataclass

GPUMON = [sys.executable, "-m", "gpumon"]
TORCH = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\n"
# An expression for a job's first process: its parent is the sentinel, whose parent is the monitor.
MONITOR_PID = "__import__('psutil').Process().parent().ppid()"


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    events: list
    bundles: list

    @property
    def verdict(self):
        return [event for event in self.events if event["type"] == "verdict"][-1]["verdict"]

    @property
    def cause(self):
        return self.verdict["cause"]

    @property
    def blamed_line(self):
        linecache.checkcache(self.cause["file"])  # pytest may reuse the path of a directory that it has removed.
        return linecache.getline(self.cause["file"], self.cause["line"])

    def get_events(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def read_member(self, name):
        with zipfile.ZipFile(self.bundles[0]) as bundle:
            data = bundle.read(name)
        return json.loads(data) if name.endswith(".json") else data


class Workspace:
    def __init__(self, path):
        self.path = path
        # Importing readline, as pytest does, puts the first two into the environment of its workers.
        excluded = "COLUMNS", "LINES", "PYTHONDONTWRITEBYTECODE"  # The last would make every job compile the hooks.
        inherited = {name: value for name, value in os.environ.items() if name not in excluded}
        self.env = {**inherited, "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": str(path / "state")}
        self._started = []

    def write_file(self, source, name="train.py"):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def run_command(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, **options} if "input" not in options else options
        return subprocess.run(
            [str(word) for word in command],
            cwd=self.path,
            env=self.env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=300,
            **options,
        )

    def run_gpumon(self, *arguments, **options):
        return self.run_command(*GPUMON, *arguments, **options)

    def start_gpumon(self, *arguments, **options):
        return self.start_process(*GPUMON, *arguments, **options)

    def start_process(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = list(map(str, command))
        process = subprocess.Popen(command, cwd=self.path, env=self.env, text=True, start_new_session=True, **options)
        self._started.append(process)
        return process

    def run_monitored(self, *command, flags=(), **options):
        """Fails on a fault in the hooks, which the job itself would never show."""
        result = self.run_gpumon("run", *flags, "--", *command, **options)
        outcome = self.read_outcome(result.returncode, result.stdout, result.stderr)
        assert outcome.get_events("internal_error") == []
        assert [event for event in outcome.get_events("unchecked") if not event.get("is_optional")] == []
        return outcome

    def run_script(self, source, *flags):
        return self.run_monitored(sys.executable, self.write_file(source), flags=flags)

    def run_training(self, source, *flags):
        return self.run_script(TORCH + textwrap.dedent(source), *flags)

    def read_outcome(self, status=None, stdout="", stderr=""):
        journal = max(self.path.glob(".gpumon/*/events.jsonl"), key=os.path.getmtime)
        events = [json.loads(line) for line in journal.read_text().split("\n")[:-1]]
        return Outcome(status, stdout, stderr, events, sorted(journal.parent.rglob("*.zip")))

    def wait_for_event(self, kind, condition=lambda event: True):
        """In the newest run."""
        wait_until(lambda: any(self.path.glob(".gpumon/*/run.json")))
        return wait_until(lambda: [event for event in self.read_outcome().get_events(kind) if condition(event)])[0]

    def replay_bundle(self, bundle, *flags):
        result = self.run_gpumon("replay", bundle, "--json", *flags)
        return result.returncode, json.loads(result.stdout)

    def close(self):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with process:
                process.wait()


def rewrite_bundle(bundle, path, change):
    with zipfile.ZipFile(bundle) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return path


def wait_until(condition, seconds=45):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(0.05)
    return result


LOOP = """
optimizer = torch.optim.Adam(model.parameters())
for step in range(8):
    optimizer.zero_grad()
    loss(step).backward()
    optimizer.step()
"""


def assert_reproduced(outcome, kind, line, exact=True):
    assert outcome.verdict["replay"]["outcome"] == "reproduced", outcome.stderr
    assert (outcome.cause["kind"], line in outcome.blamed_line) == (kind, True), outcome.stderr
    assert outcome.verdict["replay"]["exact"] is exact
