"""Simulates the monitor of a job that has run for hours, so that every history is full. The values are synthetic.

It has 2,000 modules, a process for each pid in $FAKE_PIDS_FILE and a million steps. Events keep arriving, with layers
sampled at the maximum rate of the hooks.
"""

import itertools
import os
import random
import socket
import sys
import threading
import time
from pathlib import Path

from gpumon.probes.gpus import GpuPoller
from gpumon.state.run import RunState
from gpumon.storage.journal import JournalWriter
from gpumon.storage.run_directory import RunDirectory

STEPS, STEPS_PER_SECOND = 1_000_000, 100
# A sample covers half of the modules, in three roles, and the hooks leave 2 ms for each row.
MODULES, SAMPLE_SECONDS = [f"blocks.{block}.{part}" for block in range(500) for part in ("a", "b", "c", "d")], 6
PIDS = list(map(int, Path(os.environ["FAKE_PIDS_FILE"]).read_text().split()))
COMMAND = ["python", "train.py"]


def generate_step_events(first_step, count, now):
    def build_row(step):
        loss, norm = 1 / (1 + step / 1e5) + random.random() / 10, random.random()
        return [step, now, 0.01, loss, norm, 1e-3, 0.001, 0.003, 0.004, 0.001, 1e-4, None]

    yield {
        "type": "steps",
        "process": "0",
        "optimizer": "Adam 1",
        "rows": [*map(build_row, range(first_step, first_step + count))],
    }


def generate_layer_events(step, sample_index):
    rows = [
        [name, "Linear", role, "float32", 4096, 0, 0, -random.random(), random.random(), 50 * random.random() + 1, None]
        for name in MODULES[sample_index % 2 * 1000 :][:1000]
        for role in ("activation", "gradient", "weight")
    ]
    for start in range(0, len(rows), 200):
        yield {"type": "layers", "process": "0", "model": "Net", "step": step, "rows": rows[start : start + 200]}


def generate_machine_events(gpus: GpuPoller, step, now):
    metrics = {"memory": 1 << 30, "descriptors": 40, "threads": 3, "state": "sleeping", "phase": "forward"}
    processes = [{"pid": pid, "cpu": random.random(), "step": step, "heartbeat": now, **metrics} for pid in PIDS]
    host = {"cpu": 100 * random.random(), "memory_used": 1 << 36, "memory": 1 << 38}
    yield {"type": "machine", "host": host, "gpus": gpus.get_latest_reading(), "processes": processes}


def generate_history(gpus, now):
    start = now - STEPS / STEPS_PER_SECOND
    job = {"command": COMMAND, "pid": PIDS[0], "host": socket.gethostname(), "light": False}
    yield {"type": "job_start", "time": start, **job}
    python = {"command": COMMAND, "python": "python", "python_version": "3", "stdlib": "/lib", "folder": "/"}
    for index, pid in enumerate(PIDS):
        identity = {
            "process": str(index),
            "pid": pid,
            "parent_pid": PIDS[0] if index else 1,
            "rank": index if index < 8 else None,
        }
        yield {"type": "process_start", "time": start, **identity, **python}
    for sample_index, step in enumerate(range(0, STEPS, 25_000)):
        timestamp = start + step / STEPS_PER_SECOND
        yield from (
            {"time": timestamp, **event}
            for event in (*generate_step_events(step, 25_000, timestamp), *generate_layer_events(step, sample_index))
        )
    for timestamp in range(int(now) - 300, int(now)):
        yield from ({"time": timestamp, **event} for event in generate_machine_events(gpus, STEPS, timestamp))


def main():
    gpus = GpuPoller(1.0, threading.Event(), lambda uuid, xid: None)
    while not gpus.has_responded():
        time.sleep(0.1)
    run, state = RunDirectory.create(Path(sys.argv[1]), COMMAND), RunState(generate_history(gpus, time.time()))
    journal = JournalWriter(run.journal_path, state)
    for event in state.to_events():
        journal.append(event)
    run.output_path.write_text("".join(f"step {step} loss {random.random()}\n" for step in range(100_000)))
    run.update_metadata(command=COMMAND, pid=PIDS[0], started=time.time())
    print("ready", flush=True)
    for second in itertools.count():
        step, now = STEPS + second * STEPS_PER_SECOND, time.time()
        sample = () if second % SAMPLE_SECONDS else generate_layer_events(step, second // SAMPLE_SECONDS)
        for event in (
            *generate_step_events(step, STEPS_PER_SECOND, now),
            *sample,
            *generate_machine_events(gpus, step, now),
        ):
            state.apply_event(event := {"time": now, **event})
            journal.append(event)
        with run.output_path.open("a") as output:
            print(f"step {step}", file=output)
        time.sleep(1)


main()
