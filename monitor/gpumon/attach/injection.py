"""Injects the hooks into a running Python process, which loads them when its main thread next runs bytecode."""

from __future__ import annotations

import errno
import os
import platform
import re
import struct
import subprocess
import sys
from pathlib import Path

import orjson

from gpumon.attach import symbols
from gpumon.probes import process_tree, ptrace
from gpumon_hooks import settings

OLDEST_VERSION, NEWEST_VERSION = (3, 12), (3, 15)

_BOOT_PATH = Path(settings.BOOT_DIRECTORY, "sitecustomize.py")
_TRACER_PATH = Path(__file__).with_name("tracer.py")
_SYMBOLS = ("Py_AddPendingCall", "PyRun_SimpleString", "mmap", "_PyRuntime", "Py_Version")
# The offset of `initialized` in _PyRuntimeState. From 3.13 it is 8 bytes before `_finalizing`, whose offset is
# published in the debug offsets.
_INITIALIZED_OFFSETS = {(3, 12): 16}
_FINALIZING_OFFSET = 32
_TRACER_TIMEOUT_SECONDS = 5.0
_FUTEX_SYSCALL_PREFIX = "202 "  # The prefix of /proc/PID/syscall during a futex call on x86-64.

_LOADER_TEMPLATE = """
try:
    with open({boot!r}, "rb") as file:
        exec(compile(file.read(), {boot!r}, "exec"), boot := {{"__name__": "gpumon", "__file__": {boot!r}}})
    boot["join"]({environment!r})
except BaseException:
    pass
finally:
    loading.pop().release()
"""
# A fork waits for the loader thread. An idle fork server runs this code only when it wakes to fork a worker.
_THREAD_START_TEMPLATE = """
import _thread, os

def wait_for_hooks():
    for lock in loading[:]:
        if lock.acquire(timeout=5):
            lock.release()

lock = _thread.allocate_lock()
lock.acquire()
loading = [lock]
arguments = {code!r}, {{"loading": loading}}
try:
    _thread.start_new_thread(exec, arguments)
except RuntimeError:  # Before 3.12.3, no thread can start once the script has returned. This one is then idle.
    exec(*arguments)
os.register_at_fork(before=wait_for_hooks, after_in_child=loading.clear)
"""
# The payload runs in __main__, where it must bind no name and raise no exception.
_PAYLOAD_TEMPLATE = """
try:
    __import__("builtins").exec({code!r}, {{}})
except __import__("builtins").Exception:
    pass
"""


class InjectionError(Exception):
    """The hooks cannot be injected. The message gives the reason."""


class TransientInjectionError(InjectionError):
    """The injection failed, but a retry may succeed."""


class ProcessStoppedError(TransientInjectionError):
    """The target process is stopped."""


def build_payload(environment: dict[str, str]) -> str:
    loader_code = _LOADER_TEMPLATE.format(boot=str(_BOOT_PATH), environment=environment)
    return _PAYLOAD_TEMPLATE.format(code=_THREAD_START_TEMPLATE.format(code=loader_code))


def inject_hooks(pid: int, script_path: Path) -> float | None:
    """Return the seconds for which `pid` was paused, if known.

    `script_path` contains the payload, and must exist until the target has read it.
    """
    if (obstacle := ptrace.find_trace_error(pid)) is not None:
        raise InjectionError(obstacle)
    try:
        if not all(_is_file_visible(pid, path) for path in (_BOOT_PATH, script_path)):
            raise InjectionError("it cannot see gpumon's files, as from a container; run gpumon attach inside it")
        addresses = symbols.find_addresses(pid, _SYMBOLS)
        version = _read_python_version(pid, addresses)
        if not OLDEST_VERSION <= version <= NEWEST_VERSION:
            raise InjectionError(
                "it runs Python {}.{}, and attach knows {}.{} to {}.{}".format(
                    *version, *OLDEST_VERSION, *NEWEST_VERSION
                )
            )
        if ptrace.read_process_status(pid)["State"][0] in "Tt":
            raise ProcessStoppedError("it is stopped")
        initialized_address = addresses["_PyRuntime"] + (
            _INITIALIZED_OFFSETS.get(version) or _read_word(pid, addresses["_PyRuntime"] + _FINALIZING_OFFSET) - 8
        )
        executable = Path(f"/proc/{pid}/exe")
        # Under sudo, the job's own interpreter is not given the right to trace.
        if version >= (3, 14) and executable.readlink().name.startswith("python") and not ptrace.has_dropped_root():
            try:
                _call_remote_exec(pid, executable.readlink(), script_path)
                # `sys.remote_exec` does not wake a main thread that is blocked on another thread, such as a training
                # thread.
                if not Path(f"/proc/{pid}/syscall").read_text().startswith(_FUTEX_SYSCALL_PREFIX):
                    return None
            except InjectionError:
                # `sys.remote_exec` fails once the script has returned and only other threads run. The tracer still
                # works then.
                if platform.machine() != "x86_64":
                    raise
        return _run_tracer(pid, script_path.read_text(), addresses, initialized_address)
    except KeyError as error:
        raise InjectionError("it is not a CPython that exports its symbols") from error
    except (OSError, struct.error, StopIteration) as error:
        raise TransientInjectionError("it ended or changed while it was being read") from error


def _is_file_visible(pid: int, path: Path) -> bool:
    target_path = Path(f"/proc/{pid}/root{path.absolute()}")
    return target_path.exists() and target_path.samefile(path)


def _read_python_version(pid: int, addresses: dict[str, int]) -> tuple[int, int]:
    if "Py_Version" in addresses:  # Exported from Python 3.11.
        packed = _read_word(pid, addresses["Py_Version"])
        return packed >> 24 & 0xFF, packed >> 16 & 0xFF
    version_match = re.search(r"python([23])\.(\d+)", process_tree.read_memory_maps(pid))
    if version_match is None:
        raise InjectionError("its version of Python could not be determined")
    return int(version_match[1]), int(version_match[2])


def _read_word(pid: int, address: int) -> int:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return int.from_bytes(os.pread(memory.fileno(), 8, address), "little")


def _call_remote_exec(pid: int, python: Path, script_path: Path) -> None:
    """Call `sys.remote_exec` in `python`, since the caller must have the same Python version as `pid`."""
    code = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"
    caller = ptrace.start_tracer(
        [str(python), "-I", "-S", "-c", code, str(pid), str(script_path.absolute())], stderr=subprocess.PIPE
    )
    error_lines = _wait_for_output(caller, None)[1].decode(errors="replace").splitlines()
    if caller.returncode:
        raise InjectionError(f"sys.remote_exec failed ({''.join(error_lines[-1:])}); {ptrace.IN_PROCESS_ADVICE}")


def _run_tracer(pid: int, code: str, addresses: dict[str, int], initialized_address: int) -> float:
    if platform.machine() != "x86_64":
        raise InjectionError(f"on {platform.machine()}, attach needs Python 3.14 or later; {ptrace.IN_PROCESS_ADVICE}")
    if tracer_pid := int(ptrace.read_process_status(pid)["TracerPid"]):
        raise TransientInjectionError(f"process {tracer_pid}, perhaps a debugger, is tracing it")
    request = {
        "pid": pid,
        "code": code,
        "initialized_address": initialized_address,
        "symbols": {name: addresses[name] for name in _SYMBOLS[:3]},
    }
    tracer = ptrace.start_tracer(
        [sys.executable, "-I", "-S", str(_TRACER_PATH)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    reply = orjson.loads(_wait_for_output(tracer, orjson.dumps(request))[0] or b'{"error": "the tracer was killed"}')
    if reply.get("errno") in (errno.EPERM, errno.EACCES, errno.ENOSYS) and not int(
        ptrace.read_process_status(pid)["TracerPid"]
    ):
        raise InjectionError(
            "ptrace is forbidden, by a seccomp filter or by Yama; start the container with --cap-add SYS_PTRACE, "
            f"use sudo, or {ptrace.IN_PROCESS_ADVICE}"
        )
    if "pause" not in reply:
        raise TransientInjectionError(reply.get("error") or os.strerror(reply["errno"]))
    return float(reply["pause"])


def _wait_for_output(process: subprocess.Popen[bytes], request: bytes | None) -> tuple[bytes, bytes]:
    try:
        return process.communicate(request, timeout=_TRACER_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:  # The tracer is not killed, so that it can finish.
        raise TransientInjectionError("it is in a wait that nothing can interrupt") from error
