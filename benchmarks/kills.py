"""Kills a training job at random times, and checks that each kill gives a readable bundle with no torn tensor.

    python benchmarks/kills.py [KILLS [SEED]]

Every job is a fork of one process, which avoids importing torch for each. At step N, each element of a batch is N and
each weight is -N, so a tensor that was torn, or that belongs to another step, is detected.
"""

from __future__ import annotations

import collections
import io
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpumon.forensics.examiner import Examiner
from gpumon.redaction.masker import Masker
from gpumon.session.monitor import Monitor, MonitorOptions
from gpumon.state.run import RunState
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.mmap_logs import MmapLogs
from gpumon_hooks import settings
from gpumon_hooks.formats import bundle as members
from gpumon_hooks.formats import tape, tensors

# SIGKILL is sent at most MAX_KILL_DELAY_SECONDS after a random step begins. The first step can take longer than that.
MAX_KILL_DELAY_SECONDS, MAX_STEPS_BEFORE_KILL = 0.03, 10
JOB = """
import itertools, os, sys, torch, torch._dynamo

class Scale(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size))

    def forward(self, batch):
        return self.weight.sum() + batch[0]

def train(head_start):
    # The first is copied on every step, and the second into snapshots.
    small, large = Scale(50_000), Scale(200_000)
    optimizer = torch.optim.SGD([small.weight, large.weight], lr=1)
    batch = torch.empty(1 << 20)  # Copying it is most of a step, so most kills land in a write.
    for step in itertools.count():
        if step == head_start:
            print(os.getpid(), flush=True)
        batch.numpy().fill(step)
        optimizer.zero_grad()
        (small(batch) + large(batch)).backward()
        optimizer.step()

for line in sys.stdin:
    if (child := os.fork()) == 0:
        train(int(line))
    os.waitpid(child, 0)
"""


def run_trials(directory: Path, kill_count: int, seed: int) -> collections.Counter[str]:
    (directory / "train.py").write_text(JOB)
    command = [sys.executable, str(directory / "train.py")]
    monitor = Monitor(command, MonitorOptions(directory / "runs"), on_report=print)
    monitor.collector.start()
    environment = {
        **os.environ,
        **monitor.build_hook_environment(),
        **settings.build_python_path(),
        "OMP_NUM_THREADS": "1",
    }
    mmap_logs, generator, counts = (
        MmapLogs(monitor.workspace.mmap_log_directory),
        random.Random(seed),
        collections.Counter[str](),
    )
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as parent:
        for _ in range(kill_count):
            parent.stdin.write(b"%d\n" % generator.randrange(MAX_STEPS_BEFORE_KILL))
            pid = int(parent.stdout.readline())
            time.sleep(generator.uniform(0, MAX_KILL_DELAY_SECONDS))
            os.kill(pid, signal.SIGKILL)
            state = wait_for_final_state(monitor, pid)
            report = Examiner(monitor.run, mmap_logs, settings.DEFAULT_MAX_WEIGHTS, Masker()).examine_run(state)
            counts.update(["kills", *check_bundle(Bundle(report.bundle))])
            report.bundle.unlink()
            mmap_logs.remove_process_files(report.cause.process.id)
    monitor.collector.stop(timeout=0)
    monitor.discard_run()
    return counts


def wait_for_final_state(monitor: Monitor, pid: int) -> RunState:
    """Returns the state of the forked process `pid` after its end, as if it were a separate job."""
    while not (
        ended := [
            process for process in monitor.collector.snapshot().processes.values() if process.pid == pid and process.end
        ]
    ):
        time.sleep(0.01)
    start = {"type": "job_start", "time": ended[-1].start["time"], "pid": pid}
    end = {"type": "job_end", "time": time.time(), "status": -signal.SIGKILL}
    return RunState([start, *ended[-1].to_events(), end])


def check_bundle(bundle: Bundle) -> Iterator[str]:
    verdict = bundle.read_verdict()
    is_valid = bundle.get_distrust_reason() is None and verdict.cause.kind == "killed"
    is_valid = is_valid and not any("damaged" in warning.summary for warning in verdict.warnings)
    yield "readable bundles" if is_valid else "UNREADABLE BUNDLES"
    if members.get_tensors_member(tape.INPUT) not in bundle:
        yield "BUNDLES THAT LOST THEIR BATCHES" if verdict.cause.step else "kills before the first batch was whole"
    for role, sign, label in ((tape.INPUT, 1, "batches"), (tape.WEIGHTS, -1, "weights")):
        if (member := members.get_tensors_member(role)) in bundle:
            data = b"".join(bundle.read_chunks(member))
            for name, (start, _, (size,)) in tensors.read_safetensors_entries(io.BytesIO(data)).items():
                step = int(name.removeprefix("step").partition(".")[0])
                is_intact = data[start : start + 4 * size] == struct.pack("<f", sign * step) * size
                yield f"whole {label}" if is_intact else f"TORN {label.upper()}"


def main(kill_count: int = 200, seed: int = 0) -> int:
    with tempfile.TemporaryDirectory() as directory:
        counts = run_trials(Path(directory), kill_count, seed)
    for label, count in counts.items():
        print(f"{count:>6} {label}")
    return any(label.isupper() for label in counts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
