"""Runs the replay child: under the job's Python, without hooks, sandboxed in a temporary directory."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import resource
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import orjson

import gpumon_hooks
from gpumon.errors import BadInput
from gpumon.util.files import TEMPORARY_SUFFIX, find_cloudpickle_file
from gpumon_hooks import settings
from gpumon_hooks.formats import disk_budget
from gpumon_hooks.formats.replay_protocol import ChildResult, ReplayOptions, ReplayRequest

_POLL_SECONDS = 0.02
# These caches are redirected, because the sandbox makes their default directories read-only.
_CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
)


@dataclasses.dataclass(frozen=True)
class ProcessResult:
    # None if the child was cancelled or timed out.
    status: int | None
    # None if the child saved no result.
    result: ChildResult | None
    # The faulthandler output, which is empty unless the child crashed.
    crash_text: str
    output: str
    withheld: list[str]


def create_scratch_directory(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    """With no `parent`, tempfile tries TMPDIR, the system's directories and the working directory."""
    try:
        return tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".gpumon-replay-", parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise BadInput(f"cannot create a temporary directory: {error.strerror}") from error


def run_child(
    bundle: Path,
    python: str,
    options: ReplayOptions,
    timeout: float | None,
    cancel: threading.Event,
    scratch_parent: Path | None,
) -> ProcessResult:
    is_interactive = options.get("task") == "debug"
    with create_scratch_directory(scratch_parent) as directory_name:
        directory = Path(directory_name).absolute()
        # Only these two packages are linked, so that the job's Python cannot import the monitor's dependencies.
        for package in ("gpumon_hooks", "gpumon_replay"):
            (directory / package).symlink_to(Path(gpumon_hooks.__file__).parent.with_name(package))
        result_path, crash_path, log_path = directory / "result.json", directory / "crash.txt", directory / "output.txt"
        withheld_path = directory / "withheld.txt"
        request: ReplayRequest = {
            **options,
            "bundle": str(bundle.absolute()),
            "cloudpickle": find_cloudpickle_file(),
            "result": str(result_path),
            "crash": str(crash_path),
            "withheld": str(withheld_path),
        }
        try:
            # Unlike `to_json`, this keeps the surrogate escapes of a path that is not UTF-8.
            (directory / "request.json").write_text(json.dumps(request))
            crash_path.touch()
            withheld_path.touch()
        except OSError as error:
            raise BadInput(f"cannot write to {directory.parent}: {error.strerror}") from error
        with log_path.open("wb") as output:
            try:
                child = subprocess.Popen(
                    [python, "-m", "gpumon_replay", "request.json"],
                    cwd=directory,
                    env=_prepare_environment(directory),
                    stdin=None if is_interactive else subprocess.DEVNULL,
                    stdout=None if is_interactive else output,
                    stderr=None if is_interactive else output,
                    start_new_session=not is_interactive,
                )
            except OSError as error:
                raise BadInput(f"cannot run {python}: {error.strerror}") from error
        status = _wait_for_debugger(child) if is_interactive else _wait_for_exit(child, timeout, cancel, str(directory))
        saved_result = orjson.loads(result_path.read_bytes() or b"null") if result_path.exists() else None
        crash_text = crash_path.read_text(errors="replace")
        return ProcessResult(
            status,
            saved_result,
            crash_text,
            log_path.read_text(errors="replace"),
            withheld_path.read_text(errors="replace").splitlines(),
        )


def _wait_for_exit(
    child: subprocess.Popen[bytes], timeout: float | None, cancel: threading.Event, scratch_directory: str
) -> int | None:
    start_time, initial_free_bytes = time.monotonic(), disk_budget.get_free_bytes(scratch_directory)
    try:
        with contextlib.suppress(OSError):
            resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))  # Reproducing a crash must not write a core file.
        while child.poll() is None:
            if cancel.wait(_POLL_SECONDS) or (timeout is not None and time.monotonic() - start_time > timeout):
                return None
            free_bytes = disk_budget.get_free_bytes(scratch_directory)
            if free_bytes < initial_free_bytes / 2 and not disk_budget.has_room(scratch_directory):
                raise BadInput(
                    f"the replay was stopped, because it was filling the disk of {Path(scratch_directory).parent}"
                )
        return child.returncode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # Also kills the processes that the step has left running.
        child.wait()


def _wait_for_debugger(child: subprocess.Popen[bytes]) -> int:
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # The debugger handles Ctrl-C.
            return child.wait()


def _prepare_environment(directory: Path) -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = [
        str(directory),
        *(os.path.abspath(entry) for entry in inherited if entry and entry != settings.BOOT_DIRECTORY),
    ]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GPUMON_")}
    for name in ("TMPDIR", *_CACHE_VARIABLES):
        (directory / name.lower()).mkdir()
        variables[name] = str(directory / name.lower())
    return variables | {"PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": "1"}
