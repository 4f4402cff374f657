"""The dashboard's start-up time, key latency and idle CPU use. All GPU figures are simulated.

Each command runs in a pseudo-terminal. Results give wall time and CPU time, which system load distorts less.
"""

import argparse
import compileall
import contextlib
import os
import pty
import re
import select
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import psutil

BENCHMARKS = Path(__file__).absolute().parent
GPUMON = [sys.executable, "-m", "gpumon"]
LINES, COLUMNS = 45, 160
VIEWS = ("Overview", "GPUs", "Tensors", "Distributions", "Workers", "Events", "Output", "Verdict")
# Each pair is a key and the text that appears once the dashboard has handled it.
HELP_KEYS = [("?", "Everywhere"), ("?", "╭")]
SEARCH_KEYS = [("/", "Enter keeps"), ("1", "/1"), ("\x7f", "/▏"), ("\r", "quit")]


class Terminal:
    def __init__(self, arguments, environment, first_text):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (LINES, COLUMNS))
        start = time.perf_counter()
        self._process = subprocess.Popen(
            ["setsid", "--ctty", *GPUMON, *arguments], stdin=slave, stdout=slave, stderr=slave, env=environment
        )
        os.close(slave)
        self.wait_for_text(first_text)
        self.first_frame = time.perf_counter() - start, self.get_cpu_seconds()

    def wait_for_text(self, text):
        output = b""
        while text.encode() not in re.sub(rb"\x1b\[[0-9;]*m", b"", output):
            if not select.select([self._master], [], [], 120)[0]:
                raise TimeoutError(f"{text!r} never appeared")
            output += os.read(self._master, 1 << 20)

    def press(self, key, text):
        self.measure_cpu_share(0.15)
        start, start_cpu = time.perf_counter(), self.get_cpu_seconds()
        os.write(self._master, key.encode())
        self.wait_for_text(text)
        return time.perf_counter() - start, self.get_cpu_seconds() - start_cpu

    def measure_cpu_share(self, seconds):
        """Reads the output for `seconds`, and returns the fraction of a core that the process used."""
        end, start_cpu = time.monotonic() + seconds, self.get_cpu_seconds()
        while (remaining := end - time.monotonic()) > 0:
            if select.select([self._master], [], [], remaining)[0]:
                os.read(self._master, 1 << 20)
        return (self.get_cpu_seconds() - start_cpu) / seconds

    def get_cpu_seconds(self):
        # This is the clock id from clock_getcpuclockid(3) on Linux. /proc has a resolution of only 10 ms.
        return time.clock_gettime(~self._process.pid << 3 | 2)

    def get_peak_bytes(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) * 1024

    def close(self):
        """A job outlives a monitor that is killed, so it is stopped as a user would stop it."""
        monitor = psutil.Process(self._process.pid)
        process_tree, deadline = [monitor, *monitor.children(recursive=True)], time.monotonic() + 30
        with contextlib.suppress(OSError):  # The terminal has closed.
            os.write(self._master, b"qs")
            while self._process.poll() is None and time.monotonic() < deadline:
                self.measure_cpu_share(0.1)
        for process in psutil.wait_procs(process_tree, timeout=5)[1]:
            process.kill()
        os.close(self._master)


def measure_command(name, arguments, environment, first_text, views, options, ready_text=None, seconds=6):
    starts = []
    for _ in range(options.starts):
        with contextlib.closing(Terminal(arguments, environment, first_text)) as terminal:
            starts.append(terminal.first_frame)
    with contextlib.closing(Terminal(arguments, environment, first_text)) as terminal:
        if ready_text:
            terminal.wait_for_text(ready_text)
        # From the second view on, because a key that changes nothing draws nothing.
        view_switches = [
            (str(index % len(views) + 1), f"[{index % len(views) + 1} ") for index in range(1, len(views) + 1)
        ]
        terminal.press("?", "Everywhere")
        key_latencies, shares = [], {}
        for view, (key, text) in zip([*views[1:], views[0]], view_switches, strict=True):
            key_latencies.append(terminal.press(key, text))
            shares[view] = terminal.measure_cpu_share(options.seconds or seconds)
            searches = SEARCH_KEYS if view in ("GPUs", "Tensors", "Workers", "Output") else []
            key_latencies += [terminal.press(*pair) for pair in (*HELP_KEYS, *searches)]
        key_latencies += [terminal.press(*pair) for pair in view_switches * 3]
        peak = terminal.get_peak_bytes()
    (start, start_cpu), (clock, cpu) = zip(*starts, strict=True), zip(*key_latencies, strict=True)
    costliest_view = max(shares, key=shares.get)
    cells = [
        f"{statistics.median(start):.2f} s ({statistics.median(start_cpu):.2f})",
        f"{statistics.median(clock) * 1000:.0f} ms ({statistics.median(cpu) * 1000:.0f})",
        f"{max(clock) * 1000:.0f} ms ({max(cpu) * 1000:.0f})",
        f"{statistics.median(shares.values()):.1%}",
        f"{shares[costliest_view]:.1%} ({costliest_view})",
        f"{peak / 1e6:.0f} MB",
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


@contextlib.contextmanager
def start_process(command, environment):
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def start_gpu_processes(environment):
    """Starts 100 processes for the simulated GPUs to list. They load the driver, as processes on a GPU do."""
    with contextlib.ExitStack() as stack:
        loaded = environment | {"LD_PRELOAD": "libnvidia-ml.so.1"}
        pids = [stack.enter_context(start_process(["sleep", "3600"], loaded)).pid for _ in range(100)]
        Path(environment["FAKE_PIDS_FILE"]).write_text(" ".join(map(str, pids)))
        yield


def measure_run(environment, options):
    job = ["run", "--", sys.executable, BENCHMARKS / "workloads.py", "cnn"]
    measure_command(
        "`run`: a CNN, 1 GPU", job, environment | {"FAKE_CARDS": "1"}, "Overview", VIEWS, options, "steps/s"
    )


def measure_large(environment, options):
    job = ["run", "--", sys.executable, BENCHMARKS / "large_job.py"]
    name = "`run`: 8 GPUs, 2,000 modules, 100 processes"
    # Long enough for the five minutes of machine readings to fill.
    measure_command(name, job, environment, "Overview", VIEWS, options, "steps/s", seconds=40)


def measure_long(environment, options):
    with (
        start_gpu_processes(environment),
        start_process([sys.executable, BENCHMARKS / "long_run.py", "long"], environment) as monitor,
    ):
        monitor.stdout.readline()
        name = "`attach`: the same, after a million steps"
        # Long enough for the journal to be rewritten, and read again.
        measure_command(name, ["attach", "--dir", "long"], environment, "steps/s", VIEWS, options, seconds=12)


def measure_top(environment, options):
    with start_gpu_processes(environment):
        measure_command("`top`: 8 GPUs, 100 processes", ["top"], environment, "sleep 3600", ("GPUs", "Events"), options)


def measure_show(environment, options):
    subprocess.run([*GPUMON, "demo", "--headless", "--dir", "demo"], env=environment, capture_output=True)
    measure_command("`show`: the demo's bundle", ["show", "--dir", "demo"], environment, "FAILED", VIEWS, options)


def main():
    cases = {"run": measure_run, "large": measure_large, "long": measure_long, "top": measure_top, "show": measure_show}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--seconds", type=float, help="how long to watch each view, for a quicker run")
    parser.add_argument("--starts", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    for package in ("hooks", "monitor"):  # pip also compiles on installation.
        compileall.compile_dir(BENCHMARKS.parent / package, quiet=2)
    print("| Command | First frame | Median key | Slowest key | Median view | Dearest view | Peak memory |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        driver = BENCHMARKS.parent / "tests" / "support" / "fake_nvml" / "nvml_healthy.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", driver], check=True)
        simulation = {"LD_LIBRARY_PATH": directory, "FAKE_CARDS": "8", "FAKE_PIDS_FILE": f"{directory}/pids"}
        environment = os.environ | simulation | {"OMP_NUM_THREADS": "1", "TERM": "xterm-256color"}
        for name in options.cases:
            cases[name](environment, options)


main()
