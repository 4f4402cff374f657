"""Redirects writes to copies in a shadow directory, from which the step also reads them back."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
from collections.abc import Callable
from typing import Any

from gpumon_hooks.process.import_hooks import call_on_import
from gpumon_replay.sandbox.patching import patch_function, patch_method
from gpumon_replay.sandbox.policy import WRITE_FLAGS, PathOrDescriptor, Policy, resolve_path

# A larger file's shadow copy starts empty.
_MAX_COPY_BYTES = 16 << 20
# Functions of `os` that change a path, each with its verb in the verdict.
_ENTRY_FUNCTIONS = {"mkdir": "create", "mkfifo": "create", "remove": "remove", "unlink": "remove", "rmdir": "remove"}
_CONTENT_FUNCTIONS = {"truncate": "truncate", "chmod": "chmod", "chown": "chown", "utime": "touch"}

type Function = Callable[..., object]


def redirect_writes(policy: Policy, shadow_directory: str) -> None:
    shadow = _Shadow(policy, shadow_directory)
    for module in (io, builtins):
        patch_function(module, "open", shadow.open_file)
    patch_function(os, "open", shadow.open_descriptor)
    for name in ("stat", "access", "listdir", "scandir"):
        patch_function(os, name, shadow.read_path)
    for name, verb in (_ENTRY_FUNCTIONS | _CONTENT_FUNCTIONS).items():
        patch_function(os, name, functools.partial(shadow.change_path, verb, name in _CONTENT_FUNCTIONS))
    for name in ("rename", "replace", "link", "symlink"):
        patch_function(os, name, shadow.link_path)

    # These open files in native code.
    def write_second_argument(
        original: Function, first: object, path: object, *args: object, **kwargs: object
    ) -> object:
        return original(first, shadow.redirect_path(path, "write"), *args, **kwargs)

    def connect_database(original: Function, database: object, *args: object, **kwargs: object) -> object:
        return original(shadow.redirect_path(database, "write", keep_content=True), *args, **kwargs)

    call_on_import("torch", lambda torch: patch_method(torch._C.PyTorchFileWriter, "__init__", write_second_argument))
    call_on_import("safetensors", lambda module: patch_function(module, "serialize_file", write_second_argument))
    call_on_import("_sqlite3", lambda module: patch_function(module, "connect", connect_database))


class _Shadow:
    def __init__(self, policy: Policy, directory: str) -> None:
        self._policy, self._directory = policy, directory
        # The resolved paths that the step has changed or removed.
        self._changed: set[str] = set()

    def redirect_path[P](
        self, path: P, verb: str, dir_fd: int | None = None, follow_symlinks: bool = True, keep_content: bool = False
    ) -> P | str:
        """Returns the path to change instead, or `path` itself if it is writable, a descriptor or a file object."""
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        resolved = resolve_path(path, dir_fd, follow_symlinks)
        if self._policy.allows_write(resolved):
            if dir_fd is None and not os.path.isabs(path):  # The working directory lacks the job's subdirectories.
                os.makedirs(os.path.dirname(resolved), exist_ok=True)
            return path
        if verb:
            self._policy.record_withheld(f"{verb} {resolved}")
        copy = self._directory + resolved
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if keep_content and resolved not in self._changed and os.path.isfile(resolved):
            with open(resolved, "rb") as source, open(copy, "wb") as target:
                if os.path.getsize(resolved) <= _MAX_COPY_BYTES:
                    shutil.copyfileobj(source, target)
        if verb == "remove" or not os.path.isdir(resolved):  # An existing directory's entries stay readable.
            self._changed.add(resolved)
        return copy

    def _redirect_read[P](self, path: P, dir_fd: int | None = None) -> P | str:
        if not self._changed or not isinstance(path, str | bytes | os.PathLike):
            return path
        resolved = resolve_path(path, dir_fd)
        return self._directory + resolved if resolved in self._changed else path

    def open_file(
        self, original: Function, file: PathOrDescriptor, mode: str = "r", *args: object, **kwargs: object
    ) -> object:
        if not set(mode) & set("wax+"):
            return original(self._redirect_read(file), mode, *args, **kwargs)
        if not os.path.isdir(file):  # tempfile passes a directory, with an opener that calls os.open.
            file = self.redirect_path(
                file, "append to" if "a" in mode else "write", keep_content=not set(mode) & set("wx")
            )
        return original(file, mode, *args, **kwargs)

    def open_descriptor(
        self, original: Function, path: object, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> object:
        if flags & WRITE_FLAGS:
            verb = "append to" if flags & os.O_APPEND else "write"
            path = self.redirect_path(path, verb, dir_fd, keep_content=not flags & os.O_EXCL)
        else:
            path = self._redirect_read(path, dir_fd)
        return original(path, flags, mode, dir_fd=dir_fd)

    def read_path(self, original: Function, path: object = ".", *args: object, **kwargs: Any) -> object:
        return original(self._redirect_read(path, kwargs.get("dir_fd")), *args, **kwargs)

    def change_path(
        self, verb: str, changes_content: bool, original: Function, path: object, *args: object, **kwargs: Any
    ) -> None:
        target = self.redirect_path(path, verb, kwargs.get("dir_fd"), changes_content, keep_content=changes_content)
        # The job has run this step already, so what it removes may be gone and what it creates may exist.
        with contextlib.suppress(*([] if target is path else [OSError])):
            original(target, *args, **kwargs)

    def link_path(self, original: Function, src: str, dst: str, *args: object, **kwargs: Any) -> None:
        source = src
        if original.__name__ != "symlink":
            verb = "" if original.__name__ == "link" else "move"
            source = self.redirect_path(src, verb, kwargs.get("src_dir_fd"), follow_symlinks=False, keep_content=True)
        target = self.redirect_path(dst, "write", kwargs.get("dst_dir_fd", kwargs.get("dir_fd")), follow_symlinks=False)
        try:
            original(source, target, *args, **kwargs)
        except OSError as error:
            if error.errno == errno.EXDEV:  # Landlock ABI 1 denies any move between directories, as in Triton's cache.
                shutil.copy(source, target)
            elif source is src and target is dst:
                raise
