"""The classes and functions that a bundle's pickles refer to by name. Moving or renaming one breaks stored bundles."""

from __future__ import annotations

import contextvars
import functools
import importlib.util
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAliasType

from gpumon_hooks.formats import frames

CLOUDPICKLE = "gpumon_hooks.cloudpickle"


class NotStored(BaseException):
    """Replay used an object that the bundle lacks. As a BaseException, it bypasses the job's `except Exception`."""

    def __init__(self, description: str, is_failed_result: bool = False) -> None:
        super().__init__(description)
        # Whether the object is the result of a replayed call that failed, and so was never meant to be stored.
        self.is_failed_result = is_failed_result


class StandIn:
    """A proxy for an object that was not stored. It keeps the attributes in `numbers`; other uses raise NotStored."""

    _is_failed_result = False

    def __init__(self, description: str, numbers: Mapping[str, object] | None = None) -> None:
        vars(self).update(numbers or {}, _description=description)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._raise_not_stored()

    def _raise_not_stored(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise NotStored(self._description, self._is_failed_result)

    __call__ = __getitem__ = __iter__ = __next__ = __len__ = __enter__ = __exit__ = _raise_not_stored

    def __bool__(self) -> bool:
        return True

    @classmethod
    def __torch_function__(
        cls, _function: object, _types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> NoReturn:
        for argument in (*args, *(kwargs or {}).values()):
            for item in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(item, cls):
                    item._raise_not_stored()
        raise NotStored("an argument")


def make_failed_result() -> StandIn:
    """Returns the proxy for an output of a replayed call that failed."""
    return StandIn("the result of a call that failed", {"_is_failed_result": True})


def itself[T](value: T) -> T:
    return value


def code_in_file(fields: tuple[Any, ...], file: str) -> types.CodeType:
    return types.CodeType(*fields).replace(co_filename=file)


def context_variable(name: str, *default: object) -> contextvars.ContextVar[object]:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)


def make_generator(torch: types.ModuleType, device: str, state: bytes) -> object:
    """`torch` is a parameter because the monitor imports this package."""
    if device != "cpu" and not torch.cuda.is_available():
        return torch.Generator()
    return torch.Generator(device).set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


def make_cached_function(function: Callable[..., object], cache_parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**cache_parameters)(function)


def make_type_alias(name: str, type_params: tuple[Any, ...]) -> object:
    return TypeAliasType(name, StandIn(f"the value of the type alias {name}"), type_params=type_params)


@functools.cache
def get_sentinel(kind: type, name: str, _identity: int) -> object:
    """Cached, so that all pickles of a bundle share one object for each of the job's sentinels."""
    return kind(name)


def make_lazy_import(module: str, attribute: str) -> object:
    """Returns an unresolved proxy, since the step may not need `module`. The user's own modules are never imported."""
    if not is_library(module.partition(".")[0]):
        return StandIn(f"the module {module}, which the job had not yet imported")
    namespace: dict[str, object] = {}
    exec(f"lazy from {module} import {attribute}" if attribute else f"lazy import {module}", namespace)
    return namespace[attribute or module.partition(".")[0]]


def is_library(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and (not spec.has_location or frames.get_owner(spec.origin or "") != frames.USER)


def set_attributes(target: Any, attributes: dict[str, object]) -> None:
    vars(target).update(attributes)
    if hasattr(type(target), "_patch_step_function"):
        target._patch_step_function()  # Optimizer.__init__ calls this to enable the step hooks.


def list_submodules(root: Any) -> list[Any]:
    """Returns `root` and its descendant modules, in the order that an "attributes" record indexes them."""
    modules, visited_ids = [root], {id(root)}
    for module in modules:
        for child in vars(module)["_modules"].values():
            if hasattr(child, "_modules") and id(child) not in visited_ids:
                visited_ids.add(id(child))
                modules.append(child)
    return modules
