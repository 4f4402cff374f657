"""Attaches to busy jobs repeatedly, and checks that they keep running without errors.

python benchmarks/attach.py [ATTACHES [KILLS]]
"""

import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAINING_JOB = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(20000, 32), 16, shuffle=True, num_workers=2)
beat = os.open("beat", os.O_WRONLY | os.O_CREAT)
while not os.path.exists("stop"):
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        os.pwrite(beat, os.urandom(8), 0)
"""
ALLOCATING_JOB = """
import os, threading
def churn(beats):
    beat = os.open("beat", os.O_WRONLY | os.O_CREAT)
    while not os.path.exists("stop"):
        blocks = [bytearray(600 + size * 37) for size in range(300)]
        assert sum(size * 0.5 for size in map(len, blocks)) == 919725.0
        if beats:
            os.pwrite(beat, os.urandom(8), 0)
for _ in range(THREADS):
    threading.Thread(target=churn, args=[False]).start()
churn(True)
"""
# Each value is the job's source and the event type that counts as its first data.
JOBS = {
    "torch with workers": (TRAINING_JOB, "steps"),
    "allocating, 3 threads": (ALLOCATING_JOB.replace("THREADS", "2"), "process_start"),
    "allocating, 1 thread": (ALLOCATING_JOB.replace("THREADS", "0"), "process_start"),
}


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


def has_heartbeat(directory):
    before = (directory / "beat").read_bytes()
    return wait_until(lambda: (directory / "beat").read_bytes() != before, 10)


def read_events(runs, event_type):
    lines = [line for journal in runs.glob("*/events.jsonl") for line in journal.read_text().split("\n")[:-1]]
    return [event for event in map(json.loads, lines) if event["type"] == event_type and event.get("hooked", True)]


def run_trial(job, directory, first_event_type, kill_after):
    """Returns the durations for which the job was paused, and the seconds until `first_event_type` arrived."""
    runs, start = directory / "runs", time.time()
    command = [sys.executable, "-m", "gpumon", "attach", str(job.pid), "--dir", str(runs)]
    monitor = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
    if kill_after is not None:
        time.sleep(kill_after)
        os.killpg(monitor.pid, signal.SIGKILL)
        monitor.wait()
        return [], None
    first_events = wait_until(lambda: read_events(runs, first_event_type))
    monitor.terminate()
    monitor.wait()
    assert first_events and not read_events(runs, "internal_error"), (
        read_events(runs, "internal_error") or "no event arrived before the timeout"
    )
    pauses = [event["pause"] for event in read_events(runs, "injection") if event["pause"]]
    shutil.rmtree(runs)
    return pauses, first_events[0]["time"] - start


def main(attach_count=200, kill_count=100):
    generator = random.Random(0)
    print("| Job | Attaches | Attacher killed | Harmed | Pause, median (worst) | First data, median (worst) |")
    print("|---|---|---|---|---|---|")
    for index, (name, (source, first_event_type)) in enumerate(JOBS.items()):
        counts = [len(range(index, total, len(JOBS))) for total in (attach_count, kill_count)]
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, environment = Path(temporary_directory), os.environ | {"OMP_NUM_THREADS": "1"}
            job = subprocess.Popen(
                [sys.executable, "-c", source], cwd=directory, env=environment, stderr=subprocess.PIPE
            )
            try:
                wait_until((directory / "beat").exists, 120)
                pauses, latencies, failure_count = [], [], 0
                for number in range(sum(counts)):
                    kill_after = (
                        generator.uniform(0.2, 1.1) * statistics.median(latencies) if number >= counts[0] else None
                    )
                    trial_pauses, latency = run_trial(job, directory, first_event_type, kill_after)
                    pauses, latencies = pauses + trial_pauses, latencies + [latency] * (latency is not None)
                    failure_count += not has_heartbeat(directory)
                (directory / "stop").touch()
                failure_count += job.communicate(timeout=60)[1] != b"" or job.returncode != 0
            finally:
                job.kill()
                subprocess.run(
                    [sys.executable, "-m", "gpumon", "list", "--dir", directory / "runs"], capture_output=True
                )
        pause_cell = f"{statistics.median(pauses) * 1000:.1f} ms ({max(pauses) * 1000:.1f})"
        latency_cell = f"{statistics.median(latencies):.2f} s ({max(latencies):.2f})"
        print(f"| {name} | {counts[0]} | {counts[1]} | {failure_count} | {pause_cell} | {latency_cell} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
