"""The time that gpumon adds to a training step, beside its peers.

Every variant of a workload is a job of its own, with its monitor running. They take short turns, so that a drift in
the machine's speed affects them all equally.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import select
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gpu_workloads
import psutil
import workloads

HEADINGS = {
    "gpumon": "gpumon",
    "light": "`--light`",
    "isfinite": "`isfinite` hooks",
    "anomaly": "Anomaly mode",
    "overflow": "DebugUnderflowOverflow",
    "traceml": "traceml-ai",
    "wandb": "wandb.watch",
}
REQUIRED_MODULES = {"overflow": "transformers", "traceml": "traceml_ai", "wandb": "wandb"}
JOB_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
# By default, glibc returns large blocks to the kernel in only some processes, which outweighs any hook.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 32)}
WARM_UP_TURNS = 2


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def build_command(workload, variant, directory):
    script, arguments = Path(__file__).with_name("turns.py").resolve(), [workload, variant, directory]
    ranks = [
        "--nproc-per-node",
        2 if workload == "ddp" else 1,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        find_free_port(),
    ]
    if variant == "traceml":
        launcher = [Path(sys.executable).with_name("traceml"), "run", *ranks, "--aggregator-port", find_free_port()]
        return [*launcher, script, "--args", *arguments]
    job = [sys.executable, *(["-m", "torch.distributed.run", *ranks] if workload == "ddp" else []), script, *arguments]
    monitor_command = [sys.executable, "-m", "gpumon", "run", "--headless", "--hang-after", 3600, "--no-replay"]
    return {"gpumon": [*monitor_command, "--", *job], "light": [*monitor_command, "--light", "--", *job]}.get(
        variant, job
    )


class Job:
    def __init__(self, workload, variant, directory, device):
        self.times, self._directory = [], directory
        directory.mkdir()
        for name in ("took", "go"):
            os.mkfifo(directory / name)
        self._duration_fd = os.open(directory / "took", os.O_RDWR)
        with (directory / "log").open("w") as log:
            command, environment = map(str, build_command(workload, variant, directory)), os.environ | JOB_ENVIRONMENT
            environment |= {"BENCHMARK_DEVICE": device, **(STEADY_HEAP if workload in workloads.GROWTH else {})}
            self._process = psutil.Popen(
                [*command], cwd=directory, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait(self):
        while self._process.poll() is None:
            if select.select([self._duration_fd], [], [], 0.5)[0]:
                self.times.append(float(os.read(self._duration_fd, 100)))
                return

    def run_turn(self):
        if self._process.poll() is None:
            (self._directory / "go").write_text("")
            self.wait()

    def stop(self):
        if self._process.poll() is not None:
            print((self._directory / "log").read_text()[-400:], file=sys.stderr)
            return
        for process in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(5)  # Give the monitor time to remove its files.
        with contextlib.suppress(psutil.Error):
            self._process.kill()


def format_overhead(times, bare):
    """Returns the median and quartiles of the overhead of `times` over `bare`, paired by round."""
    if len(times) < len(bare):
        return "fails"
    overheads = [time / base - 1 for time, base in zip(times, bare, strict=True)]
    low, median, high = statistics.quantiles(overheads, n=4)
    return f"{median:+.1%} ({low:+.0%} to {high:+.0%})"


def measure_variants(workload, variants, options):
    """Returns, for each variant, the milliseconds per step in each turn after the warm-up."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        jobs = [Job(workload, variant, Path(directory, variant), options.device) for variant in variants]
        for job in jobs:
            stack.callback(job.stop)
        for job in jobs:
            job.wait()
        for number in range(WARM_UP_TURNS + options.rounds):
            for job in jobs[:: 1 if number % 2 else -1]:
                job.run_turn()
        return [job.times[1 + WARM_UP_TURNS :] for job in jobs]


def measure_row(workload, variants, options):
    # A process's memory layout changes its speed by a few percent, so each variant is launched several times.
    launches = [measure_variants(workload, ("bare", *variants), options) for _ in range(options.launches)]
    bare, *others = (list(itertools.chain(*times)) for times in zip(*launches, strict=True))
    return [workload, f"{statistics.median(bare):.3g} ms", *(format_overhead(times, bare) for times in others)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS), help="or 'growth' or 'gpu'")
    parser.add_argument("--variants", type=lambda text: text.split(","), default=list(HEADINGS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--launches", type=int, default=2)
    options = parser.parse_args()
    variants = [name for name in options.variants if importlib.util.find_spec(REQUIRED_MODULES.get(name, "torch"))]
    print(f"| Workload | Bare step | {' | '.join(map(HEADINGS.get, variants))} |\n|---|---|{'---|' * len(variants)}")
    groups = {"growth": workloads.GROWTH, "gpu": gpu_workloads.GPU_WORKLOADS}
    for workload in itertools.chain(*(groups.get(name, [name]) for name in options.workloads)):
        print(f"| {' | '.join(measure_row(workload, variants, options))} |", flush=True)


if __name__ == "__main__":
    main()
