"""Runs a hook just after the job imports a module, so that the hooks never import that module themselves."""

from __future__ import annotations

import sys

from gpumon_hooks.process.guard import guarded, strip_hook_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType
    from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def call_on_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        guarded(__import__)(name)  # Waits for another thread that is still importing it.
        guarded(hook)(sys.modules[name])
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(name, []).append(hook)


def cancel_pending_hooks() -> None:
    """`_Finder` stays in sys.meta_path: removing it would make a concurrent import skip the next finder."""
    _waiting.clear()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> Any:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)
                return spec
        return None


class _Loader:
    def __init__(self, spec: Any) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            strip_hook_frames(error)
            raise
        for hook in _waiting.pop(self._spec.name, ()):
            guarded(hook)(module)
