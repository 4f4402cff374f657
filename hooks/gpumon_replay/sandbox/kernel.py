"""The kernel's enforcement, which also binds native code and child processes.

Namespaces are often disabled in containers, and Landlock does not cover file metadata, so both are applied.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import signal
import struct
from collections.abc import Sequence
from pathlib import Path

# Glob patterns. GPU drivers open their devices read-write.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/nvidia*", "/dev/dxg", "/dev/kfd", "/dev/dri")
# The CUDA driver, MPS and POSIX semaphores create files here.
_SHARED_MEMORY = "/dev/shm"

# These system calls have the same numbers on x86-64, arm64 and ppc64.
_MOUNT_SETATTR, _LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 442, 444, 445, 446
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1
_MS_BIND, _MS_REC, _MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
_PR_SET_NO_NEW_PRIVS = 38

_CREATE_RULESET_VERSION = _RULE_PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14
_TCP, _UDP, _SCOPE_SIGNAL = 0b0011, 0b1100, 1 << 1
# The fields of struct landlock_ruleset_attr, each with its bits by the ABI version that introduced them.
_RULESET_FIELDS = (
    {1: _WRITE_FILE | _REMOVE_AND_MAKE, 2: _REFER, 3: _TRUNCATE},
    {4: _TCP, 10: _UDP},
    {6: _SCOPE_SIGNAL},
)

_libc = ctypes.CDLL(None, use_errno=True)


def enter_namespaces(writable_directories: Sequence[str]) -> bool:
    """Enters an empty network namespace, and returns whether the file systems are now read-only too."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # os.waitpid fails if the parent left it ignored.
    # Root does without a user namespace, in which it could not read other users' files.
    for flags in (os.CLONE_NEWNET | os.CLONE_NEWNS, os.CLONE_NEWNET):
        for candidate in (flags, flags | os.CLONE_NEWUSER):
            if _can_unshare(candidate, writable_directories):
                _unshare(candidate, writable_directories)
                return bool(candidate & os.CLONE_NEWNS)
    return False


def _can_unshare(flags: int, writable_directories: Sequence[str]) -> bool:
    """Tries it in a child, because AppArmor can allow unshare(2) and then deny the setup, which cannot be undone."""
    if (pid := os.fork()) == 0:
        try:
            _unshare(flags, writable_directories)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _unshare(flags: int, writable_directories: Sequence[str]) -> None:
    uid, gid = os.geteuid(), os.getegid()
    _call_libc("unshare", flags)
    if flags & os.CLONE_NEWUSER:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    if flags & os.CLONE_NEWNS:
        _call_libc("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)  # Or the mounts would propagate to the host.
        candidates = (*writable_directories, _SHARED_MEMORY, "/proc")
        writable = [os.fsencode(path) for path in candidates if os.path.isdir(path) and not _is_read_only(path)]
        for path in writable:
            _call_libc("mount", path, path, None, _MS_BIND | _MS_REC, None)
        _set_mount_attributes(b"/", _AT_RECURSIVE, added=_MOUNT_ATTR_RDONLY)
        for path in writable:
            _set_mount_attributes(path, 0, cleared=_MOUNT_ATTR_RDONLY)
        os.chdir(os.getcwd())  # The working directory still refers to the read-only mount.


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _set_mount_attributes(path: bytes, flags: int, added: int = 0, cleared: int = 0) -> None:
    attributes = struct.pack("=4Q", added, cleared, 0, 0)
    _call_libc("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, flags, attributes, len(attributes))


def get_landlock_abi() -> int:
    """0 without Landlock."""
    try:
        return _call_libc("syscall", _LANDLOCK_CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0


def apply_landlock(writable_directories: Sequence[str]) -> bool:
    """Returns False without Landlock. Reading and device ioctls stay unrestricted."""
    if not (abi := get_landlock_abi()):
        return False
    handled = [sum(bits for version, bits in field.items() if version <= abi) for field in _RULESET_FIELDS]
    attributes = struct.pack("=3Q", *handled)
    ruleset = _call_libc("syscall", _LANDLOCK_CREATE_RULESET, attributes, len(attributes), 0)
    # cuInit fails unless it can name its threads in /proc/self/task/*/comm.
    files = ["/proc/self/task", *(path for pattern in DEVICES for path in glob.glob(pattern))]
    rules = dict.fromkeys(files, _WRITE_FILE | _TRUNCATE) | dict.fromkeys([*writable_directories, _SHARED_MEMORY], -1)
    for path, access in rules.items():
        with contextlib.suppress(FileNotFoundError):
            # Left open: a rule is bound to an inode, and procfs replaces an inode that nothing references.
            rule = struct.pack("=Qi", access & handled[0], os.open(path, os.O_PATH))
            _call_libc("syscall", _LANDLOCK_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call_libc("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return True


def _call_libc(name: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(_libc, name)(
        *(ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
