"""Replaces a function wherever the step's pickled code can look it up."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType

from gpumon_hooks.process.guard import BuiltinWrapper


def patch_function(module: ModuleType, name: str, wrapper: Callable[..., object]) -> None:
    """`wrapper` receives the original function as its first argument."""
    original = getattr(module, name)
    replacement = BuiltinWrapper(functools.partial(wrapper, original), original, module.__name__)
    # A pickle refers to os.remove as posix.remove, and to open as _io.open.
    for owner_module in (module, sys.modules.get(original.__module__)):
        if getattr(owner_module, name, None) is original:
            setattr(owner_module, name, replacement)
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in functions:
            functions.add(replacement)


def patch_method(cls: type, name: str, wrapper: Callable[..., object]) -> None:
    """`wrapper` receives the original method, then the instance."""
    original = getattr(cls, name)
    setattr(cls, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
