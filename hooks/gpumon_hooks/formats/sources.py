"""The source store: a copy of each of the user's files as it was imported. All processes of a run share it.

    DIGEST                 the bytes of one version of a file
    PATH_DIGEST            a symlink to the first version of that path that any process imported
    PATH_DIGEST.PROCESS    a symlink to the version that this process imported, if that is not the first

A file that is not in the store, such as a library's, is read from disk if its ctime precedes the interpreter's start.
"""

from __future__ import annotations

import _imp
import os
import stat
import time

MAX_FILE_BYTES = 1 << 20
# The text of a file that has changed since it may have been loaded, and of which there is no copy.
CHANGED = ""
# The symlink target for a process that has imported two versions of a file, and may run code of either.
AMBIGUOUS = "ambiguous"


def compute_digest(data: bytes) -> str:
    """The hash function of hash-based .pyc files. Unlike hashlib, it is already loaded."""
    return _imp.source_hash(0, data).hex()


def get_link_path(directory: str, file: str) -> str:
    return f"{directory}/{compute_digest(os.fsencode(os.path.abspath(file)))}"


def read_file(file: str) -> bytes:
    """Raises OSError unless `file` is a regular file: reading a pipe would consume the job's input."""
    status = os.stat(file)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
        raise OSError(f"{file} is not a regular file of at most {MAX_FILE_BYTES} bytes")
    with open(file, "rb") as source:
        return source.read()


def read_loaded_source(file: str, process: str, directory: str | None, interpreter_start: float) -> str | None:
    """Returns the text of `file` as `process` loaded it, CHANGED, or None if it cannot be read."""
    from importlib.util import decode_source

    try:
        first_link = directory and get_link_path(directory, file)
        links = (f"{first_link}.{process}", first_link) if first_link else ()
        # A link dangles if it is AMBIGUOUS, or if the disk was full.
        if (link := next(filter(os.path.islink, links), None)) and os.path.exists(link):
            return decode_source(read_file(link))
        data = read_file(file)
        # Not mtime, which `rsync -a`, `tar` and `mv` preserve.
        return decode_source(data) if os.stat(file).st_ctime < interpreter_start else CHANGED
    except (OSError, SyntaxError, ValueError):
        return None


def read_interpreter_start(pid: int) -> float:
    """When `pid` started or, if it is a fork, the ancestor whose modules it has inherited. Raises OSError."""
    fields = _read_proc_file(pid, "stat").rpartition(b")")[2].split()
    parent_pid, start_ticks = int(fields[1]), int(fields[19])
    try:
        if _read_proc_file(parent_pid, "cmdline") == _read_proc_file(pid, "cmdline"):
            return read_interpreter_start(parent_pid)
    except OSError:
        pass  # The parent is in another pid namespace, or is hidden from this user.
    boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return boot_time + (start_ticks + 1) / os.sysconf("SC_CLK_TCK")  # The kernel rounds down.


def _read_proc_file(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
