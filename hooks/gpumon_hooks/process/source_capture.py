"""Copies each of the user's files to the source store when it is imported, since files are edited while a job runs."""

from __future__ import annotations

import os
import sys
import time
from _frozen_importlib_external import SourceFileLoader

from gpumon_hooks.formats import frames, sources
from gpumon_hooks.process import patches
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import copy_metadata, guarded, reraise_signal_error, strip_hook_frames
from gpumon_hooks.process.import_hooks import call_on_import
from gpumon_hooks.settings import config

_MAX_BYTES_PER_PROCESS = 16 << 20
# The clock of file timestamps, which lags time.time() by up to a tick. The time module has no constant for it.
_CLOCK_REALTIME_COARSE = 5


class _CaptureState:
    """Lives as long as the process. A forked child inherits it, as it does the imported modules."""

    def __init__(self) -> None:
        # No source file was loaded before this time.
        self.interpreter_start = 0.0
        # The digest of the imported version of each file.
        self.digests: dict[str, str] = {}
        # The files whose version in this process is not the run's first.
        self.overridden_files: set[str] = set()
        self.captured_bytes = 0


state = _CaptureState()


def get_directory() -> str:
    return f"{config.log_directory}/sources"


def install() -> None:
    now = time.clock_gettime(_CLOCK_REALTIME_COARSE)
    state.interpreter_start = sources.read_interpreter_start(os.getpid()) if config.is_late_install else now
    state.digests.clear()
    state.overridden_files.clear()
    # The import system calls path_stats before it loads a module, from its source or from a .pyc file.
    _patch_loader(SourceFileLoader, "path_stats")
    # multiprocessing loads the main script of a spawned process with runpy.run_path.
    call_on_import("runpy", lambda runpy: _patch_loader(runpy, "_get_code_from_file"))
    if not config.is_late_install:
        _capture_file(sys.argv[0])


def inherit_versions() -> None:
    """Links the parent's versions to the id of a forked child."""
    for file in state.overridden_files:
        _link_version(file)


def _patch_loader(owner: object, name: str) -> None:
    """Wraps a function that takes the path of a source file, at a position that varies with the version of Python."""
    original = getattr(owner, name)

    def wrapper(*args: object, **kwargs: object) -> object:
        try:
            for argument in args:
                _capture_file(argument)
            return original(*args, **kwargs)
        except BaseException as error:
            strip_hook_frames(error)
            raise

    patches.replace_attribute(owner, name, copy_metadata(wrapper, original))


@guarded
def _capture_file(file: object) -> None:
    if (
        not isinstance(file, str)
        or frames.get_owner(file) != frames.USER
        or state.captured_bytes > _MAX_BYTES_PER_PROCESS
    ):
        return
    try:
        data, file = sources.read_file(file), os.path.abspath(file)
        state.captured_bytes += len(data)
        digest = sources.compute_digest(data)
        state.digests[file] = digest if state.digests.get(file, digest) == digest else sources.AMBIGUOUS
        if not os.path.exists(path := f"{get_directory()}/{digest}"):
            _write_version(path, data)
    except OSError as error:  # Not a source file, or the disk is full.
        reraise_signal_error(error)
    if file in state.digests:
        _link_version(file)


def _write_version(path: str, data: bytes) -> None:
    if not os.path.isdir(get_directory()):
        try:
            os.mkdir(get_directory(), 0o700)
        except FileExistsError:
            pass
    temporary_path = f"{path}.{channel.process}.part"
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
        copy.write(data)
    os.replace(temporary_path, path)


def _link_version(file: str) -> None:
    digest, first_link = state.digests[file], sources.get_link_path(get_directory(), file)
    try:
        try:
            os.symlink(digest, first_link)
        except FileExistsError:
            if os.readlink(first_link) != digest:
                state.overridden_files.add(file)
                os.symlink(digest, temporary_link := f"{first_link}.{channel.process}.part")
                os.replace(temporary_link, f"{first_link}.{channel.process}")
    except OSError as error:
        reraise_signal_error(error)
