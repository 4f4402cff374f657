"""How many events one collector receives, and how long a verdict over many ranks takes.

python benchmarks/cluster.py [--seconds 10] [--steps 1000]
"""

import argparse
import functools
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpumon.cluster import aggregation
from gpumon.diagnosis import diagnose
from gpumon.redaction.masker import Masker
from gpumon.session.collector import Collector
from gpumon.storage.journal import JournalFollower
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.run_directory import NODES_DIRECTORY, RunDirectory
from gpumon.util.files import to_json
from gpumon_hooks import settings

# The rate is 10% above the target of 50,000, because a sender can fall behind its rate but never exceeds it.
SENDER_COUNT, EVENTS_PER_SECOND = 64, 55_000
RANK_COUNT, RANKS_PER_NODE, STALLED_RANK = 1024, 8, 517

# A sender emits one step per event through the real hooks, and prints the number of dropped events.
SENDER = """
import os, sys, time
from gpumon_hooks.process.channel import channel

count, rate = int(sys.argv[1]), float(sys.argv[2])
os.nice(19)  # On a real node the ranks have cores of their own, and the collector is not one of 65 on two.
print(flush=True)
sys.stdin.read(1)
start = time.monotonic()
for step in range(count):
    if step % 16 == 0:
        time.sleep(max(0, start + step / rate - time.monotonic()))
    row = step, time.time(), 0.1, 1.0, 1.0, 0.1, 0.01, 0.03, 0.05, 0.01, 0.001, None
    channel.offer("steps", optimizer="SGD 1", rows=[row])
print(channel.dropped, flush=True)
"""


def measure_collector(directory, seconds):
    collector = Collector(directory / "socket", MmapLogs(directory), directory / "events.jsonl", Masker())
    arrivals = []
    collector.listeners.append(lambda event: event["type"] == "steps" and arrivals.append(None))
    collector.start()
    hooks = {
        "GPUMON_SOCKET": str(directory / "socket"),
        "GPUMON_FLIGHT": str(directory),
        **settings.build_python_path(),
    }
    rate = EVENTS_PER_SECOND / SENDER_COUNT
    command = [sys.executable, "-c", SENDER, str(count := round(rate * seconds)), str(rate)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    senders = [subprocess.Popen(command, env=os.environ | hooks, **pipes) for _ in range(SENDER_COUNT)]
    for sender in senders:
        sender.stdout.readline()
    wall, cpu = time.monotonic(), time.process_time()
    for sender in senders:
        sender.stdin.close()
    dropped = sum(int(sender.stdout.readline()) for sender in senders)
    wall = time.monotonic() - wall
    for sender in senders:
        sender.wait()
    collector.stop(5)
    cpu, total = time.process_time() - cpu, count * SENDER_COUNT
    print(f"{SENDER_COUNT} processes sent {total:,} events in {wall:.1f} s ({total / wall:,.0f} a second)")
    print(f"  taken {len(arrivals):,}, dropped {dropped:,}")
    print(f"  the collector used {cpu:.1f} s of CPU: {len(arrivals) / cpu:,.0f} events a CPU second")


def build_rank_events(rank, steps, skew):
    """Every rank times out in an all-reduce that STALLED_RANK has not started."""
    is_stalled, end = rank == STALLED_RANK, steps + 600
    frames = [["/job/train.py", 40 if is_stalled else 52, "<module>"]]
    frames += [] if is_stalled else [["/env/site-packages/torch/distributed/distributed_c10d.py", 3000, "all_reduce"]]
    rows = [[step, step + skew, 1.0, 1.0, 1.0, 0.1, 0.1, 0.3, 0.5, 0.1, 0.0, None] for step in range(steps)]
    count = steps + (not is_stalled)
    recent = [["0", number, "all_reduce", [[1000]]] for number in range(count - 63, count + 1)]
    position = {"step": steps, "phase": "between calls", "frames": frames, "counts": {"0": count}, "recent": recent}
    error = {
        "type": "RuntimeError",
        "message": "Timed out waiting 600000ms for recv",
        "frames": frames,
        "explicit": False,
    }
    exception = {"fate": "ended its process", "thread": "MainThread", "chain": [error], "stacks": [], "scene": None}
    start = {"pid": 100 + rank % RANKS_PER_NODE, "parent_pid": 1, "rank": rank, "command": ["python"], "stdlib": "/lib"}
    events = [
        (0, "process_start", start | {"folder": "/job", "python_version": "3.11.7"}),
        (0, "rank", {"rank": rank, "size": RANK_COUNT, "world": "29500", "backend": "gloo", "restarts": 0}),
        (steps, "steps", {"optimizer": "SGD 1", "rows": rows}),
        (end, "position", position | {"occasion": "stalled" if is_stalled else "raised", "paces": [[0, 1]]}),
        *([] if is_stalled else [(end, "exception", exception)]),
        *([] if is_stalled else [(end + 1, "process_end", {"status": 1, "crash": None, "progress": None})]),
    ]
    return [
        {"type": kind, "time": timestamp + skew, "process": f"{rank}-0", **fields} for timestamp, kind, fields in events
    ]


def write_nodes(job_directory: RunDirectory, steps):
    metadata = {"command": ["torchrun"], "pid": 1, "host": socket.gethostname()}
    for number in range(RANK_COUNT // RANKS_PER_NODE):
        node, skew = RunDirectory(job_directory.path / NODES_DIRECTORY / f"node{number:03}"), 3.0 * (number % 16 == 5)
        node.path.mkdir(parents=True)
        ranks = range(number * RANKS_PER_NODE, (number + 1) * RANKS_PER_NODE)
        events = [{"type": "job_start", "time": skew, **metadata}]
        events += [event for rank in ranks for event in build_rank_events(rank, steps, skew)]
        events += [{"type": "job_end", "time": steps + 602 + skew, "status": 1}]
        node.journal_path.write_bytes(b"".join(map(to_json, events)))
        node.update_metadata(**metadata, started=0, ended=steps + 602)
    job_directory.update_metadata(**metadata, started=0)
    (job_directory.path / "lock").touch()


def measure_call(label, function):
    wall, cpu = time.monotonic(), time.process_time()
    result = function()
    print(f"  {label}: {time.monotonic() - wall:.2f} s, {time.process_time() - cpu:.2f} s of CPU")
    return result


def measure_verdict(directory, steps):
    write_nodes(job_directory := RunDirectory(directory / "job"), steps)
    print(f"{RANK_COUNT:,} ranks on {RANK_COUNT // RANKS_PER_NODE} nodes, with {steps:,} steps each")
    state = measure_call("reading the journals", JournalFollower(job_directory.journal_path).read_state)
    verdict, _ = measure_call("the verdict", functools.partial(diagnose.build_verdict, state, ""))
    del state
    report = measure_call("all of it again, up to the saved bundle", lambda: aggregation.aggregate_nodes(job_directory))
    assert verdict.cause.rank == report.verdict.cause.rank == STALLED_RANK
    print(f"  {verdict.cause.summary}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        os.environ["XDG_STATE_HOME"] = temporary_directory
        measure_collector(Path(temporary_directory), options.seconds)
        measure_verdict(Path(temporary_directory), options.steps)
