"""The location of a run's socket and mmap logs, and the registry in which other commands find a run under any DIR."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from gpumon.errors import BadInput
from gpumon.storage.disk_guard import DiskGuard
from gpumon.storage.overflow import OverflowFile
from gpumon.storage.run_directory import RunDirectory

_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "fuse",
    "9p",
    "wekafs",
    "panfs",
    "afs",
)
# TMPDIR is not used, because other commands search these for runs, and a socket path has a length limit.
_PARENT_DIRECTORIES = (Path("/tmp"), Path("/var/tmp"), Path("/dev/shm"))
_DIRECTORY_PREFIX, _RUN_LINK_NAME = "gpumon-", "run"
_MAX_SOCKET_PATH_BYTES = 107


class Workspace:
    def __init__(self, run: RunDirectory, directory: Path) -> None:
        self.directory, self.socket_path = directory, directory / "socket"
        self.mmap_log_directory = (
            directory / "flight" if _is_on_network(run.path) else run.mmap_log_directory.absolute()
        )
        self._guard: DiskGuard | None = None

    @classmethod
    def create(cls, run: RunDirectory) -> Workspace:
        workspace = cls(run, _create_directory(run))
        if len(bytes(workspace.socket_path)) > _MAX_SOCKET_PATH_BYTES:
            workspace.socket_path = Path(f"/proc/{os.getpid()}/fd/{os.open(workspace.directory, os.O_PATH)}/socket")
        workspace.mmap_log_directory.mkdir(mode=0o700)
        OverflowFile(run.journal_path).allocate()
        workspace._guard = DiskGuard(run, workspace.mmap_log_directory)
        return workspace

    @classmethod
    def find_existing(cls, run: RunDirectory) -> Workspace:
        matches = (
            directory for directory, other_run in _list_workspaces() if other_run.path.resolve() == run.path.resolve()
        )
        return cls(
            run, next(itertools.chain(matches, run.path.glob(f"{_DIRECTORY_PREFIX}*")), run.path / "no workspace")
        )

    def stop_guard(self) -> None:
        if self._guard is not None:
            self._guard.stop()

    def remove(self) -> None:
        self.stop_guard()
        for directory in (self.mmap_log_directory, self.directory):
            shutil.rmtree(directory, ignore_errors=True)


def _create_directory(run: RunDirectory) -> Path:
    """Falls back to the run directory if no temporary directory is writable."""
    for parent in (*_PARENT_DIRECTORIES, run.path.absolute()):
        with contextlib.suppress(OSError):
            directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=parent))
            (directory / _RUN_LINK_NAME).symlink_to(run.path.absolute())
            return directory
    raise BadInput(f"cannot write to {run.path}, or to any of {', '.join(map(str, _PARENT_DIRECTORIES))}")


def list_registered_runs() -> list[RunDirectory]:
    """Returns this user's live runs on this machine, under any DIR."""
    return [run for _, run in _list_workspaces() if run.is_live() and run.read_metadata()]


def _list_workspaces() -> Iterator[tuple[Path, RunDirectory]]:
    for directory in (
        directory for parent in _PARENT_DIRECTORIES for directory in parent.glob(f"{_DIRECTORY_PREFIX}*")
    ):
        with contextlib.suppress(OSError):
            if directory.lstat().st_uid == os.geteuid():
                yield directory, RunDirectory((directory / _RUN_LINK_NAME).readlink())


def _is_on_network(path: Path) -> bool:
    """A mapped file on network storage can stall the job, or kill it with SIGBUS."""
    resolved = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS)
