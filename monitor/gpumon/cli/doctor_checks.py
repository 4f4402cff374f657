"""The checks of `gpumon doctor`. Each reports whether a feature works on this machine, and how to fix it if not."""

from __future__ import annotations

import os
import re
import resource
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

import orjson

from gpumon.attach import injection
from gpumon.diagnosis.cuda.setup import list_unsupported_gpus
from gpumon.errors import BadInput
from gpumon.probes import memory, ptrace, stacks
from gpumon.probes.gpus import NO_GPU, GpuPoller
from gpumon.state.records import NvmlReading, TorchDevice
from gpumon.util import units
from gpumon_hooks.process import resources

OK, NOTE, FAIL = "ok", "note", "FAIL"

_MIN_TORCH_VERSION = (2, 11)
_MIN_FREE_BYTES, _MIN_DESCRIPTOR_LIMIT = 1 << 30, 4096
_NVML_TIMEOUT_SECONDS, _START_TIMEOUT_SECONDS, _TORCH_TIMEOUT_SECONDS = 5.0, 30.0, 120.0
_TORCH_PROBE_SOURCE = """
import json, sys, torch
arch_flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
properties = map(torch.cuda.get_device_properties, range(count))
devices = [{"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}"} for gpu in properties]
build = {"torch": torch.__version__, "runtime": torch.version.cuda, "architectures": (arch_flags or "").split()}
print("\\ntorch build:", json.dumps(build | {"devices": devices}))
"""


class TorchBuild(TypedDict):
    """The output of `_TORCH_PROBE_SOURCE`. Each device has only the keys `name` and `capability`."""

    torch: str
    runtime: str | None
    architectures: list[str]
    devices: list[TorchDevice]


class CheckResult(NamedTuple):
    name: str
    state: str
    finding: str
    remedy: str | None = None


def run_checks(root: Path, python: str) -> Iterator[CheckResult]:
    python = _resolve_python(python)
    yield from _check_tracing(python)
    gpus = _read_gpus()
    yield _check_nvml(gpus)
    yield from _check_free_space(root)
    yield from _check_limits()
    yield _check_torch(python, gpus)


def _resolve_python(python: str) -> str:
    """Return the absolute path of `python`. Raises BadInput unless it runs Python code."""
    if (path := shutil.which(python)) is None:
        raise BadInput(f"cannot run {python}: no such command")
    command = [os.path.abspath(path), "-c", "print(6 * 7)"]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_START_TIMEOUT_SECONDS)
    except OSError as error:
        raise BadInput(f"cannot run {python}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise BadInput(
            f"--python {python} did not run a Python statement within {_START_TIMEOUT_SECONDS:g} s"
        ) from error
    if b"42" not in result.stdout.split():
        raise BadInput(f"--python {python} is not a working Python interpreter")
    return command[0]


def _check_tracing(python: str) -> Iterator[CheckResult]:
    """Test injection and stack reading on a probe process. As with a job, the tracer is not the probe's ancestor."""
    probe_source = "import select, sys\nprint(flush=True)\nwhile not select.select([0], [], [], 0.02)[0]: pass"
    with (
        tempfile.NamedTemporaryFile("w", suffix=".py") as script,
        subprocess.Popen([python, "-I", "-c", probe_source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as probe,
    ):
        assert probe.stdout is not None
        probe.stdout.readline()
        script.write("pass")
        script.flush()
        try:
            injection.inject_hooks(probe.pid, Path(script.name))
            yield CheckResult("attach", OK, "the hooks can be injected into a running Python")
        except injection.InjectionError as error:
            yama_scope = ptrace.read_yama_scope()
            reason = (
                ptrace.describe_denial("PID", yama_scope, is_same_user=True)
                if yama_scope and os.getuid()
                else str(error)
            )
            yield CheckResult("attach", NOTE, *reason.split("; ", 1))
        try:
            stacks.read_process_stacks(probe.pid)
            yield CheckResult("stacks", OK, "stacks can be read from outside, for hangs and snapshots")
        except stacks.StackReadError as error:
            if ptrace.read_yama_scope() == 1:
                yield CheckResult("stacks", OK, "stacks can be read from hooked processes only, because of Yama")
            else:
                yield CheckResult("stacks", NOTE, f"a hang will have no culprit: {error}")


def _read_gpus() -> NvmlReading:
    stop_event, deadline = threading.Event(), time.monotonic() + _NVML_TIMEOUT_SECONDS
    gpus = GpuPoller(_NVML_TIMEOUT_SECONDS, stop_event, lambda *_: None)
    while time.monotonic() < deadline and not gpus.has_responded():
        time.sleep(0.02)
    stop_event.set()
    return gpus.get_latest_reading()


def _check_nvml(gpus: NvmlReading) -> CheckResult:
    if gpus["absent"]:
        remedy = "if there is a card: install NVIDIA's driver, or start the container with --gpus all"
        return CheckResult("NVML", NOTE if gpus["absent"] == NO_GPU else FAIL, gpus["absent"], remedy)
    if unresponsive_devices := [device for device in gpus["devices"] if not device.get("name")]:
        return CheckResult(
            "NVML", FAIL, f"GPU {unresponsive_devices[0]['index']} does not answer", "look for Xid lines in dmesg"
        )
    names = ", ".join(sorted({device["name"] or "" for device in gpus["devices"]}))
    return CheckResult(
        "NVML", OK, f"{len(gpus['devices'])} x {names}; driver {gpus['driver']}, for CUDA {gpus['cuda_driver']}"
    )


def _check_free_space(root: Path) -> Iterator[CheckResult]:
    shm_usage = resources.read_disk_usage("/dev/shm") or {"free": 0, "total": 0}
    remedy = "DataLoader workers and NCCL need more: docker run --shm-size=8g, or --ipc=host"
    yield _build_result(
        "shared memory",
        shm_usage["free"] >= _MIN_FREE_BYTES,
        f"/dev/shm has {units.format_size(shm_usage['free'])} free",
        remedy,
    )
    directory = next(directory for directory in (root, *root.absolute().parents) if directory.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        yield CheckResult("disk", FAIL, f"{root} cannot be written", "choose another directory with --dir")
        return
    free_bytes = shutil.disk_usage(directory).free
    remedy = "a bundle may hold 2 GiB of weights: free space, or use --dir or --max-weights"
    yield _build_result(
        "disk", free_bytes >= 4 * _MIN_FREE_BYTES, f"{root} has {units.format_size(free_bytes)} free", remedy
    )


def _check_limits() -> Iterator[CheckResult]:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    remedy = f"each tensor from a worker holds one: ulimit -n {hard_limit}"
    yield _build_result("open files", soft_limit >= _MIN_DESCRIPTOR_LIMIT, f"the limit is {soft_limit}", remedy)
    memory_usage = memory.read_memory_usage(os.getpid())
    yield CheckResult(
        "memory", OK, f"{units.format_size(memory_usage['used'])} of {units.format_size(memory_usage['limit'])} in use"
    )
    has_core_dumps = resource.getrlimit(resource.RLIMIT_CORE)[0] != 0
    yield _build_result(
        "core files",
        has_core_dumps,
        "on" if has_core_dumps else "off",
        "for native frames after a segfault: ulimit -c unlimited",
    )


def _check_torch(python: str, gpus: NvmlReading) -> CheckResult:
    try:
        probe = subprocess.run(
            [python, "-c", _TORCH_PROBE_SOURCE], capture_output=True, timeout=_TORCH_TIMEOUT_SECONDS, cwd="/"
        )
    except subprocess.TimeoutExpired:
        return CheckResult("torch", FAIL, "it did not start within two minutes", "check that nvidia-smi answers")
    if probe.returncode or not (match := re.search(rb"^torch build: (.*)", probe.stdout, re.MULTILINE)):
        last_error_line = "".join(probe.stderr.decode(errors="replace").splitlines()[-1:])
        return CheckResult(
            "torch", FAIL, f"it does not load: {last_error_line}", "give your training Python with --python"
        )
    return check_torch_build(orjson.loads(match[1]), gpus)


def check_torch_build(build: TorchBuild, gpus: NvmlReading) -> CheckResult:
    name = f"{build['torch']}, built for {'CUDA ' + build['runtime'] if build['runtime'] else 'the CPU only'}"
    if tuple(map(int, build["torch"].split(".")[:2])) < _MIN_TORCH_VERSION:
        return CheckResult("torch", FAIL, name, "gpumon needs torch {}.{} or later".format(*_MIN_TORCH_VERSION))
    if unsupported_gpus := list_unsupported_gpus(build.get("architectures"), build["devices"]):
        return CheckResult(
            "torch",
            FAIL,
            f"{name}, has no kernels for {unsupported_gpus[0]}",
            "install a build that supports this card",
        )
    if gpus["devices"] and not build["devices"]:
        remedy = f"install a build for CUDA {gpus['cuda_driver']} or earlier, and check CUDA_VISIBLE_DEVICES"
        return CheckResult("torch", FAIL, f"{name}, cannot use the cards", remedy)
    return CheckResult("torch", OK, name)


def _build_result(name: str, has_passed: bool, finding: str, remedy: str) -> CheckResult:
    return CheckResult(name, OK, finding) if has_passed else CheckResult(name, NOTE, finding, remedy)
