"""Start-up times, the job's memory, and the times from a crash to its bundle and through a replay."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpumon
import gpumon_hooks
import gpumon_replay

GPUMON, RUN = [sys.executable, "-m", "gpumon"], [sys.executable, "-m", "gpumon", "run", "--headless"]
CHILD_STARTUP_JOB = """
import os, statistics, subprocess, sys, time
bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
def took(environment):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", ""], env=environment)
    return time.perf_counter() - start
print(statistics.median(took(os.environ) - took(bare) for _ in range(60)) * 1000)
"""
TRAINING_JOB = """
import resource, sys, time, torch
width, depth, steps, ending = *map(int, sys.argv[1:4]), sys.argv[4]
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
optimizer, inputs, peaks = torch.optim.SGD(model.parameters(), 1e-6), torch.randn(64, width), []
for step in range(1, steps + 1):
    start = time.time()
    optimizer.zero_grad()
    loss = model(inputs).mean()
    (loss / 0 if ending == "nan" and step == steps else loss).backward()
    crash = time.time()
    optimizer.step()
    took = time.time() - start if step < steps else took
    if step in (steps // 10, steps):
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
print([crash, took, *peaks], flush=True)
if ending == "nan":
    time.sleep(600)
"""


def measure_seconds(command, repeats=9):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def read_json_output(command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def build_job_command(*arguments):
    return [sys.executable, "train.py", *map(str, arguments)]


def measure_crash(width, depth):
    """The job keeps running after its NaN, so that the measured time excludes its exit."""
    directory, megabytes = Path(f"crash{width}"), 4e-6 * width * width * depth
    command = [*RUN, "--no-replay", "--dir", directory, "--", *build_job_command(width, depth, 10, "nan")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as monitor:
        crash_time, step, *_ = json.loads(monitor.stdout.readline())
        while not any(directory.glob("*/crash.zip")):
            time.sleep(0.005)
        elapsed = time.time() - crash_time
        monitor.terminate()
    yield (
        f"From the crash to the bundle, {megabytes:.1f} MB of weights",
        f"{1 + megabytes / 500:.2f} s",
        f"{elapsed:.2f} s",
    )
    target = measure_seconds([sys.executable, "-c", "import torch"], 3) + 1 + 3 * step
    yield "Its replay", f"{target:.2f} s", f"{measure_seconds([*GPUMON, 'replay', '--dir', directory], 3):.2f} s"


def measure_memory(name, *size):
    bare, monitored = (
        read_json_output([*prefix, *build_job_command(*size, "exit")])[2:] for prefix in ([], [*RUN, "--"])
    )
    measured = f"+{monitored[1] - bare[1]:.0f} MB on {bare[1]:.0f}; +{monitored[0] - bare[0]:.0f} MB a tenth of the way"
    yield f"The job's peak memory, {name}", f"+{0.02 * bare[1] + 64:.0f} MB", measured


def generate_rows(steps):
    yield (
        "Start of a Python child without torch",
        "+3 ms",
        f"+{read_json_output([*RUN, '--', sys.executable, '-c', CHILD_STARTUP_JOB]):.1f} ms",
    )
    yield from measure_crash(64, 4)
    yield from measure_crash(4096, 8)
    for arguments in (["run", "--", "true"], ["--help"], ["list"], ["show", "--json", "--dir", "crash64"]):
        yield (
            f"`gpumon {' '.join(arguments[: 3 if arguments[0] == 'run' else 2])}`",
            "0.25 s",
            f"{measure_seconds([*GPUMON, *arguments]):.2f} s",
        )
    yield from measure_memory("34 MB of weights", 1024, 8, 50)
    yield from measure_memory("537 MB of weights", 4096, 8, 10)
    yield from measure_memory(f"{steps:,} steps", 4, 1, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="for the long run")
    options = parser.parse_args()
    for package in (gpumon, gpumon_hooks, gpumon_replay):  # pip also compiles on installation.
        compileall.compile_dir(package.__path__[0], quiet=1)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        Path("train.py").write_text(TRAINING_JOB)
        print("| | Target | Measured |\n|---|---|---|")
        for row in generate_rows(options.steps):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
