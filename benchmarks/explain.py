"""How long `gpumon explain` takes, and how much memory, on a usual log and on very large ones."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAILURE = (Path(__file__).parent.parent / "tests/data/logs/ranks_index.log").read_text()


def generate_steps(generator, count):
    return "".join(
        f"[2026-01-02 14:{step % 60:02}:07,{step % 1000:03}] [INFO] [train.py:88] epoch {step // 900} step {step}"
        f" loss {generator.random() * 3} lr {generator.random() / 1e3:.2e} grad_norm {generator.random():.3f}\n"
        for step in range(count)
    )


def generate_progress_bars(generator, count):
    return "".join(
        f"\r\x1b[32mEpoch 3\x1b[0m: {step % 100:3}%|{'█' * (step % 100 // 4):<25}| {step}/9000"
        f" [02:11<04:37, {generator.random() * 9:.2f}it/s, loss={generator.random():.3f}]"
        for step in range(count)
    )


def generate_prose(generator, count):
    """No two lines are alike, as when a job prints what its model generates."""
    words = Path(random.__file__).read_text().split()
    words = [word for word in words if word.isalpha() and "Error" not in word and "Exception" not in word]
    return "".join(" ".join(generator.choices(words, k=18)) + "\n" for _ in range(count))


def generate_caught_errors(generator, count):
    traceback = (
        'Traceback (most recent call last):\n  File "data.py", line 9, in load\n    read()\nOSError: bad image\n'
    )
    return (traceback + generate_steps(generator, 50)) * (count // 50)


def generate_single_line(generator, count):
    return " ".join(f"{generator.random():.6f}," for _ in range(count * 10))


def measure_explain(path):
    """Returns the wall seconds, CPU seconds and peak megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "gpumon", "explain", "--json", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        verdict = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    assert verdict["cause"]["kind"] == "index-range", verdict["cause"]
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    large_size = parser.parse_args().megabytes * 10**6
    cases = [
        ("A usual log: 2,000 lines", generate_steps, 2000, 1, 9),
        ("Training steps", generate_steps, 20_000, large_size, 1),
        ("Progress bars in colour", generate_progress_bars, 20_000, large_size, 1),
        ("A single line", generate_single_line, 20_000, large_size // 5, 1),
        ("Prose: no two lines alike", generate_prose, 20_000, large_size // 5, 1),
        ("A caught traceback every 50 steps", generate_caught_errors, 20_000, large_size // 20, 1),
    ]
    print("| Log | Size | Wall time | CPU time | By CPU time | Peak memory |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.log")
        for name, generate_log, count, size, rounds in cases:
            chunk = generate_log(random.Random(0), count).encode()
            with path.open("wb") as file:
                while file.tell() < size:
                    file.write(chunk)
                file.write(FAILURE.encode())
            wall, cpu, memory = map(
                statistics.median, zip(*(measure_explain(path) for _ in range(rounds)), strict=True)
            )
            megabytes = path.stat().st_size / 1e6
            cells = f"{megabytes:.1f} MB | {wall:.2f} s | {cpu:.2f} s | {megabytes / cpu:.0f} MB/s | {memory:.0f} MB"
            print(f"| {name} | {cells} |", flush=True)


main()
