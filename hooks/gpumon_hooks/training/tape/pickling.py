"""Pickles the structure of a module, optimizer, class or function, with its tensors left out.

The user's own classes and functions go in by value, because importing their module would run the script. Whatever
cannot or should not be stored becomes a `StandIn`, so that it matters only if replay really needs it.
"""

from __future__ import annotations

import contextvars
import copyreg
import functools
import importlib.util
import io
import logging
import sys
import threading
import types
import weakref
from collections.abc import Buffer, Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from gpumon_hooks.formats import frames, objects
from gpumon_hooks.process.guard import reraise_signal_error
from gpumon_hooks.settings import config
from gpumon_hooks.training.tape import lazy_objects

MAX_BYTES = 32 << 20
_MAX_ITEMS = 50_000
_MAX_ARRAY_BYTES = 8 << 20

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_CONTAINERS = (list, dict, tuple, set)
_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_NEVER_STORED = (torch.utils.data.Dataset, torch.utils.data.DataLoader, threading.Thread, logging.Handler, io.IOBase)
# Instances of these refer to the entire job, its files and its network connections.
_TRAINER_CLASS_NAMES = ("Trainer", "Accelerator", "Fabric")
_SERVICE_PACKAGES = ("wandb", "mlflow", "ray", "tensorboard", "multiprocessing", "socket", "subprocess")
_TRAINER_COUNTERS = ("global_step", "current_epoch")
# Replay has one thread, so new locks and thread-locals can replace the job's.
_THREADING_FACTORIES: dict[type, Callable[[], object]] = {
    type(factory()): factory for factory in (threading.Lock, threading.RLock, threading.local)
}


class Pickled(NamedTuple):
    data: bytes
    # Indexed by the pickle's persistent ids.
    tensors: list[torch.Tensor]
    source_files: set[str]
    # The targets of its lazy imports that the job has not yet imported.
    unresolved_modules: set[str]


def dumps(root: object) -> Pickled:
    buffer = _LimitedBuffer()
    pickler = _get_pickler_class()(buffer, root)
    pickler.dump(root)
    return Pickled(buffer.getvalue(), pickler.tensors, pickler.files, pickler.unresolved_modules)


@functools.cache
def load_cloudpickle(path: str) -> ModuleType:
    """Loads a private copy: the job may have no cloudpickle, and its own must not get the hooks' settings."""
    spec: Any = importlib.util.spec_from_file_location(objects.CLOUDPICKLE, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _ModuleGlobals:
    """Unpickles as the namespace of `module`."""

    def __init__(self, module: types.ModuleType | None) -> None:
        self._module = module

    def __reduce_ex__(self, _protocol: object) -> tuple[object, ...]:
        return vars, (self._module,)


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Buffer) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise OverflowError(f"its structure takes more than {MAX_BYTES >> 20} MiB")
        return super().write(data)


@functools.cache
def _get_pickler_class() -> Any:
    cloudpickle = load_cloudpickle(config.cloudpickle_path)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc, name-defined]
        def __init__(self, file: io.BytesIO, root: object) -> None:
            super().__init__(file, protocol=5)
            self.root = root
            self.tensors: list[torch.Tensor] = []
            self.files: set[str] = set()
            self.unresolved_modules: set[str] = set()
            self._tensor_indices: dict[int, int] = {}

        def persistent_id(self, value: Any) -> object:
            value_type = type(value)
            if value_type in _ATOMS:
                return None
            if issubclass(value_type, torch.Tensor):
                if id(value) not in self._tensor_indices:
                    self._tensor_indices[id(value)] = len(self.tensors)
                    self.tensors.append(value)
                return self._tensor_indices[id(value)]
            if value_type in _CONTAINERS and len(value) > _MAX_ITEMS:
                return f"a {value_type.__name__} of {len(value)} items"
            return None

        def reducer_override(self, value: Any) -> object:
            value_type = type(value)
            if value_type is lazy_objects.LAZY_IMPORT_TYPE:
                return lazy_objects.reduce_lazy_import(value, self.unresolved_modules)
            if value_type is types.CodeType:
                self.files.add(value.co_filename)
                # cloudpickle leaves the file's name out, and the verdict needs it.
                return objects.code_in_file, (self.dispatch_table[value_type](value)[1], value.co_filename)
            if value_type is types.FunctionType and "_torchdynamo_orig_callable" in vars(value):
                return objects.itself, (value._torchdynamo_orig_callable,)
            if issubclass(value_type, type | types.FunctionType | types.ModuleType):
                module = value if issubclass(value_type, types.ModuleType) else sys.modules.get(value.__module__)
                if module is not None and _is_user_module(module):
                    cloudpickle.register_pickle_by_value(module)
                elif (
                    value_type is not types.ModuleType
                    and sys.modules.get(name := getattr(value, "__name__", "")) is value
                ):
                    return importlib.import_module, (name,)  # A module subclass, as in torch.backends.
                return super().reducer_override(value)
            if (reduced := lazy_objects.reduce_typing_object(value)) and not _is_library_global(value):
                return reduced
            return NotImplemented if value_type in self.dispatch_table else _reduce_object(value, value is self.root)

        def _dynamic_function_reduce(self, function: types.FunctionType) -> object:
            reduced = super()._dynamic_function_reduce(lazy_objects.drop_deferred_annotations(function))
            module = sys.modules.get(function.__globals__.get("__name__", ""))
            if getattr(module, "__dict__", None) is not function.__globals__ or not _is_library(module):
                return reduced
            # A library's closure must share the globals of the library's other functions, which replay imports.
            make_function, (code, _, *arguments), (attributes, slots), *rest = reduced
            state = attributes, slots | {"__globals__": {}}
            return make_function, (code, _ModuleGlobals(module), *arguments), state, *rest

    return Pickler


def _reduce_object(value: Any, is_root: bool) -> object:
    value_type: Any = type(value)
    if value_type is weakref.ref:
        target = value()
        return (
            (weakref.ref, (target,))
            if isinstance(target, torch.Tensor | torch.nn.Module)
            else _reduce_to_stand_in(value)
        )
    if value_type in _THREADING_FACTORIES:
        return _THREADING_FACTORIES[value_type], ()
    if value_type is torch.Generator:  # Its own reducer makes a temporary tensor, which the tape cannot follow.
        return objects.make_generator, (torch, str(value.device), bytes(value.get_state().tolist()))
    if value_type is contextvars.ContextVar:
        return objects.context_variable, (value.name, *_get_default(value))
    if value_type in weakref.ProxyTypes or issubclass(value_type, torch.jit.ScriptModule):
        return _reduce_to_stand_in(value)
    if issubclass(value_type, torch.nn.Module):
        inner = unwrap_module(value)
        return (objects.itself, (inner,)) if inner is not value else _reduce_by_attributes(value, "_compiled_call_impl")
    if issubclass(value_type, torch.optim.Optimizer):
        # A scheduler wraps `step`. The state of a stepping optimizer is written with each step.
        return _reduce_by_attributes(value, "step", *(["state"] if is_root else []))
    if is_excluded(value):
        return _reduce_to_stand_in(value)
    is_plain = is_plain_python(value_type)
    if (
        is_plain
        and _is_user_module(sys.modules.get(value_type.__module__))
        and value_type.__reduce_ex__ is object.__reduce_ex__
    ):
        return _reduce_by_attributes(value)  # The user's __getstate__ may refuse, or have effects.
    try:
        reduced = value.__reduce_ex__(4)
    except Exception as error:
        reraise_signal_error(error)
        return _reduce_by_attributes(value) if is_plain else _reduce_to_stand_in(value)
    if isinstance(reduced, str) and _is_user_module(sys.modules.get(getattr(value, "__module__", ""))):
        # Loading a global by name would import the user's script. NewType and functools.cache reduce this way.
        if hasattr(value, "cache_parameters"):
            return objects.make_cached_function, (value.__wrapped__, value.cache_parameters())
        return _reduce_by_attributes(value) if is_plain else _reduce_to_stand_in(value)
    return reduced


def unwrap_module(module: torch.nn.Module) -> Any:
    """Removes data-parallel and torch.compile wrappers: replay is eager, with one process and one device."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return module.module
    return vars(module)["_modules"]["_orig_mod"] if type(module).__name__ == "OptimizedModule" else module


def _reduce_by_attributes(value: object, *excluded_names: str) -> tuple[object, ...]:
    attributes = {name: item for name, item in vars(value).items() if name not in excluded_names}
    return copyreg.__newobj__, (type(value),), attributes, None, None, objects.set_attributes  # type: ignore[attr-defined]


def is_excluded(value: Any) -> bool:
    value_type = type(value)
    return (
        issubclass(value_type, _NEVER_STORED)
        or hasattr(value_type, "__del__")  # A copy would close or delete something that it does not own.
        or is_trainer_class(value_type)
        or str(value_type.__module__).partition(".")[0] in _SERVICE_PACKAGES
        or (value_type.__name__ == "ndarray" and value.nbytes > _MAX_ARRAY_BYTES)
    )


def is_trainer_class(value_type: type) -> bool:
    return any(
        base.__name__ in _TRAINER_CLASS_NAMES and not _is_user_module(sys.modules.get(base.__module__))
        for base in value_type.__mro__
    )


def _reduce_to_stand_in(value: object) -> tuple[object, ...]:
    return objects.StandIn, (f"a {type(value).__name__}", get_plain_numbers(value))


def get_plain_numbers(value: object) -> dict[str, object]:
    """Returns the attributes of `value` that its `StandIn` keeps."""
    value_type = type(value)
    attributes = {} if value_type in weakref.ProxyTypes else getattr(value, "__dict__", {})
    numbers = {name: item for name, item in attributes.items() if type(item) in (int, float, bool)}
    counters = {
        name: getattr(value, name)
        for name in _TRAINER_COUNTERS
        if is_trainer_class(value_type) and hasattr(value_type, name)
    }
    return numbers | {name: item for name, item in counters.items() if type(item) is int}


def _get_default(variable: contextvars.ContextVar[object]) -> list[object]:
    try:
        return [contextvars.Context().run(variable.get)]
    except LookupError:
        return []


def is_plain_python(value_type: type) -> bool:
    """Whether `__dict__` holds the entire state of an instance."""
    return value_type.__dictoffset__ != 0 and all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and not vars(base).get("__slots__")
        and base.__name__ != "pybind11_object"
        for base in value_type.__mro__[:-1]
    )


def _is_library(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return (
        isinstance(file, str)
        and frames.get_owner(file) not in (frames.USER, frames.GPUMON)
        and not _is_user_module(module)
    )


def _is_library_global(value: object) -> bool:
    module = sys.modules.get(getattr(value, "__module__", ""))
    return getattr(module, "__dict__", {}).get(getattr(value, "__name__", "")) is value and not _is_user_module(module)


def _is_user_module(module: types.ModuleType | None) -> bool:
    namespace = getattr(module, "__dict__", {})
    file = namespace.get("__file__")
    if namespace.get("__name__") in ("__main__", "__mp_main__"):
        return True
    return isinstance(file, str) and file.endswith(".py") and frames.get_owner(file) == frames.USER
