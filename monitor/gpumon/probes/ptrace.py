"""Permission to trace a process: explains a denial, and drops all of sudo's privileges except CAP_SYS_PTRACE."""

from __future__ import annotations

import ctypes
import os
import pwd
import re
import shlex
import subprocess
import sys
from pathlib import Path

from gpumon.errors import BadInput

IN_PROCESS_ADVICE = "put `import gpumon; gpumon.watch()` in the script, or start it with gpumon run"

# From linux/prctl.h and linux/capability.h.
_PR_SET_KEEPCAPS, _PR_CAP_AMBIENT, _AMBIENT_RAISE, _AMBIENT_LOWER = 8, 47, 2, 3
_CAP_SYS_PTRACE, _CAPABILITY_VERSION_3 = 19, 0x20080522

_has_dropped_root = False


def find_trace_error(pid: int) -> str | None:
    """Returns why `pid` cannot be traced and the fix, or None. Opening its memory needs ptrace permission."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        return describe_denial(
            pid, read_yama_scope(), is_same_user=int(read_process_status(pid)["Uid"].split()[0]) == os.getuid()
        )
    except OSError:
        return f"process {pid} has ended"
    return None


def describe_denial(pid: int | str, scope: int, is_same_user: bool) -> str:
    sudo_command = f"sudo {shlex.quote(sys.executable)} -m gpumon attach {pid}"
    if scope >= 3:
        return f"Yama forbids all tracing until the next boot (kernel.yama.ptrace_scope is 3); {IN_PROCESS_ADVICE}"
    if os.getuid() == 0:
        return f"root lacks CAP_SYS_PTRACE here; start the container with --cap-add SYS_PTRACE, or {IN_PROCESS_ADVICE}"
    if not is_same_user:
        return f"the process belongs to another user; try: {sudo_command}"
    if scope:
        tracer = "an ancestor" if scope == 1 else "root"
        return (
            f"Yama lets only {tracer} trace a process (kernel.yama.ptrace_scope is {scope}); try: {sudo_command}"
            f"   or: sudo sysctl kernel.yama.ptrace_scope=0   or {IN_PROCESS_ADVICE}"
        )
    return f"the process is not dumpable, or a security module forbids tracing it; try: {sudo_command}"


def read_yama_scope() -> int:
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except OSError:
        return 0


def read_process_status(pid: int) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):[ \t]*(.*)$", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.M))


def switch_to_process_user(pid: int) -> None:
    """Under sudo, the run's files and socket must belong to the job's user. Call it before any thread starts."""
    global _has_left_root
    uid, gid, groups = ([*map(int, read_process_status(pid)[name].split())] for name in ("Uid", "Gid", "Groups"))
    if os.geteuid() != 0 or uid[1] == 0:
        return
    _call_prctl(_PR_SET_KEEPCAPS, 1)
    os.setgroups(groups)
    os.setresgid(gid[1], gid[1], gid[1])
    os.setresuid(uid[1], uid[1], uid[1])
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    for capabilities in (1 << _CAP_SYS_PTRACE, 0):  # Root in a container may not have it.
        if (
            ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)(capabilities, capabilities, capabilities, 0, 0, 0))
            == 0
        ):
            break
    _has_dropped_root = True
    if not all(os.access(path, os.R_OK) for path in (__file__, os.__file__)):
        raise BadInput(f"the user of process {pid} cannot read this gpumon or its Python; use one installed for them")
    home = next((user.pw_dir for user in pwd.getpwall() if user.pw_uid == uid[1]), None)
    os.environ["XDG_STATE_HOME"] = f"{home}/.local/state" if home else os.devnull  # Locates the signing key.


def has_dropped_root() -> bool:
    return _has_dropped_root


def start_tracer(
    command: list[str], *, stdin: int = subprocess.DEVNULL, stdout: int | None = None, stderr: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    """Uses a new session, so signals to the monitor do not interrupt it. No other child gets CAP_SYS_PTRACE."""
    if _has_dropped_root:
        _call_prctl(_PR_CAP_AMBIENT, _AMBIENT_RAISE, _CAP_SYS_PTRACE)
    try:
        return subprocess.Popen(command, start_new_session=True, stdin=stdin, stdout=stdout, stderr=stderr)
    finally:
        if _has_dropped_root:
            _call_prctl(_PR_CAP_AMBIENT, _AMBIENT_LOWER, _CAP_SYS_PTRACE)


def _call_prctl(option: int, first_argument: int, second_argument: int = 0) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (first_argument, second_argument, 0, 0)))
