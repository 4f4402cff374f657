"""A run's directory under DIR."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import orjson

from gpumon.errors import BadInput
from gpumon.storage.pinned_files import get_readable_path
from gpumon.util.files import to_json, write_atomically

MAX_HEALTHY_BYTES = 256 << 20
METADATA_FILE = "run.json"
# In the directory of a multi-node job, this subdirectory holds one run directory for each node.
NODES_DIRECTORY = "nodes.d"
# A live monitor writes every second. On some shared file systems a lock is visible only on the machine that holds it.
_LIVENESS_TIMEOUT_SECONDS = 60.0


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal_path = path / "events.jsonl"
        self.output_path = path / "output.log"
        self.mmap_log_directory = path / "flight"
        # The job's directory, if this is a node's directory. The node's bundle is then a part of the job's bundle.
        self.job_directory = RunDirectory(path.parent.parent) if path.parent.name == NODES_DIRECTORY else None
        self.bundle_path = path / ("crash.part" if self.job_directory else "crash.zip")
        self.fingerprints_path = path / "fingerprints"
        self._lock_path = path / "lock"
        # The fields that this process has passed to `update_metadata`, whether or not they reached the disk.
        self.written_metadata: dict[str, object] = {}

    @classmethod
    def create(cls, root: Path, command: Sequence[str], node: tuple[str, str] | None = None) -> RunDirectory:
        """The run counts as live until this process ends. `node` is a job's key and this node's name in it."""
        script = next((argument for argument in command if argument.endswith((".py", ".sh"))), command[0])
        try:
            if not root.is_dir():
                root.parent.mkdir(parents=True, exist_ok=True)
                _create_private_directory(root, exist_ok=True)
            if node is None:
                run = cls._create_unique(root, time.strftime("%m%d-%H%M-") + _sanitise_name(Path(script).stem))
            else:
                run = cls._create_unique(
                    cls._open_job_directory(root, node[0]).path / NODES_DIRECTORY, _sanitise_name(node[1])
                )
            run._hold_lock()
        except OSError as error:
            reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise BadInput(f"cannot write to {root}: {reason}") from error
        return run

    def _hold_lock(self) -> None:
        fcntl.flock(os.open(self._lock_path, os.O_WRONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX)

    def restore(self) -> None:
        """Creates the directory again if it has been deleted, as far up as DIR. The journal restores itself."""
        if self.path.exists():
            return
        parents = (
            [self.job_directory.path.parent, self.job_directory.path, self.path.parent]
            if self.job_directory
            else [self.path.parent]
        )
        for directory in (*parents, self.path):
            if not directory.exists():
                _create_private_directory(directory, exist_ok=True)
        if self.job_directory:
            self.job_directory._lock_path.touch(0o600)
        self._hold_lock()
        self.update_metadata()
        if (fingerprints := get_readable_path(self.fingerprints_path)).exists():
            with write_atomically(self.fingerprints_path) as file:
                file.write(fingerprints.read_bytes())

    @classmethod
    def _create_unique(cls, parent: Path, name: str) -> RunDirectory:
        paths = _generate_numbered_paths(parent, name)
        while True:
            with contextlib.suppress(FileExistsError):
                _create_private_directory(path := next(paths))
                return cls(path)

    @classmethod
    def _open_job_directory(cls, root: Path, job_key: str) -> RunDirectory:
        """Returns the same directory on every node: the last one for `job_key`, or a new one if that job has ended."""
        path_pairs = itertools.pairwise(_generate_numbered_paths(root, f"job-{job_key}"))
        job_directory = next(
            cls(path) for path, next_path in path_pairs if not (next_path.exists() or cls(path)._has_job_ended())
        )
        _create_private_directory(job_directory.path, exist_ok=True)
        _create_private_directory(job_directory.path / NODES_DIRECTORY, exist_ok=True)
        job_directory._lock_path.touch(0o600)
        return job_directory

    def _has_job_ended(self) -> bool:
        """A node that was just killed still appears live from other machines, but not from its own."""
        nodes = [(node, metadata) for node in self.list_nodes() if (metadata := node.read_metadata())]
        ended_nodes = [metadata for node, metadata in nodes if "job_ended" in metadata or not node.is_live()]
        return bool(ended_nodes) and (
            len(ended_nodes) == len(nodes)
            or any(metadata.get("host") == socket.gethostname() for metadata in ended_nodes)
        )

    def list_nodes(self) -> list[RunDirectory]:
        """Returns the nodes' run directories. Empty unless this is the directory of a multi-node job."""
        return [RunDirectory(path) for path in sorted(self.path.glob(f"{NODES_DIRECTORY}/[!.]*"))]

    def read_metadata(self) -> dict[str, Any]:
        """Returns what `gpumon list` shows: command, pid, started, and after the end status and cause."""
        try:
            return dict(orjson.loads((self.path / METADATA_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def update_metadata(self, **fields: object) -> None:
        self.written_metadata |= fields
        metadata = self.written_metadata | self.read_metadata() | fields
        with write_atomically(self.path / METADATA_FILE) as file:
            file.write(to_json(metadata))

    def acquire_lock(self) -> IO[bytes]:
        """Makes the run live until the file is closed. Raises BlockingIOError if another process holds the lock."""
        lock = self._lock_path.open("rb+")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            lock.close()
            raise
        return lock

    def is_unfinished(self) -> bool:
        """Whether the run has started, and no monitor has recorded its end."""
        return bool(metadata := self.read_metadata()) and "ended" not in metadata

    def get_fingerprint_paths(self) -> list[Path]:
        """Returns the files with the fingerprints of the secrets of this run and its nodes."""
        return [run.fingerprints_path for run in (self, *self.list_nodes())]

    def is_live(self) -> bool:
        return self._is_locked() or self._is_live_on_other_host() or any(node.is_live() for node in self.list_nodes())

    def _is_live_on_other_host(self) -> bool:
        metadata = self.read_metadata()
        if "ended" in metadata or "monitor" not in metadata or metadata.get("host") == socket.gethostname():
            return False
        try:
            return time.time() - self.journal_path.stat().st_mtime < _LIVENESS_TIMEOUT_SECONDS
        except OSError:
            return False

    def _is_locked(self) -> bool:
        try:
            with self._lock_path.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def read_output_tail(self, nbytes: int) -> bytes:
        tail = b""
        for path in (get_readable_path(self.output_path), self.output_path.with_suffix(".log.1")):
            if len(tail) < nbytes and path.exists():
                with path.open("rb") as log:
                    log.seek(max(0, log.seek(0, os.SEEK_END) - (nbytes - len(tail))))
                    tail = log.read(nbytes) + tail
        return tail


def list_runs(root: Path) -> list[RunDirectory]:
    """Returns the runs under `root`, oldest first."""
    runs = [
        (RunDirectory(path.parent), RunDirectory(path.parent).read_metadata())
        for path in root.glob(f"*/{METADATA_FILE}")
    ]
    return [run for run, metadata in sorted(runs, key=lambda pair: pair[1].get("started", 0)) if "command" in metadata]


def prune_healthy_runs(root: Path) -> None:
    """Removes the oldest healthy runs beyond MAX_HEALTHY_BYTES in total. A run with a bundle is kept."""
    total_bytes = 0
    for run in reversed(list_runs(root)):
        if run.read_metadata().get("healthy") and not run.is_live() and not any(run.path.rglob("*.zip")):
            total_bytes += sum(file.lstat().st_size for file in run.path.rglob("*"))
            if total_bytes > MAX_HEALTHY_BYTES:
                shutil.rmtree(run.path, ignore_errors=True)


def _sanitise_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:40]


def _generate_numbered_paths(parent: Path, name: str) -> Iterator[Path]:
    return (parent / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))


def _create_private_directory(path: Path, exist_ok: bool = False) -> None:
    path.mkdir(mode=0o700, exist_ok=exist_ok)
    (path / ".gitignore").touch(0o600)
    (path / ".gitignore").write_text("*\n")
