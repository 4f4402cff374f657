"""Pickles the objects that Python evaluates lazily, without evaluating them inside the job.

Evaluating an annotation, a `type` alias, a type parameter's bound or a lazy import can raise NameError, import a
module, or run the job's code.
"""

from __future__ import annotations

import gc
import sys
import types
import typing
from typing import Any

from gpumon_hooks.formats import objects

# None before Python 3.15.
LAZY_IMPORT_TYPE: type | None = getattr(types, "LazyImportType", None)

_TYPE_PARAMETERS = (typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple)
_MISSING = object()


def drop_deferred_annotations(function: types.FunctionType) -> types.FunctionType:
    """Returns a copy of `function` without annotations, if reading them would call its `__annotate__`."""
    if getattr(function, "__annotate__", None) is None:
        return function
    copy = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


def reduce_typing_object(value: Any) -> tuple[object, ...] | None:
    """Reduces a forward reference, type parameter, `type` alias or sentinel by value. None for any other object."""
    value_type = type(value)
    if value_type is typing.ForwardRef:  # It holds its module's entire namespace.
        return value_type, (value.__forward_arg__,)
    if value_type in _TYPE_PARAMETERS:
        return value_type, (value.__name__,)
    if value_type is typing.TypeAliasType:
        return objects.make_type_alias, (value.__name__, value.__type_params__)
    if (value_type.__module__, value_type.__name__) == ("builtins", "sentinel"):
        return objects.get_sentinel, (value_type, value.__name__, id(value))
    return None


def reduce_lazy_import(proxy: object, unresolved_modules: set[str]) -> tuple[object, ...]:
    """Reduces to the target of `proxy` if it is already imported. Otherwise adds its module to `unresolved_modules`."""
    # The proxy has no attributes. Its repr holds the dotted name, and a `from` import refers to its module's proxy.
    name = repr(proxy).split("'")[1]
    is_from_import = type(proxy) in map(type, gc.get_referents(proxy))
    module_name, _, attribute = name.rpartition(".") if is_from_import else (name, "", "")
    module = sys.modules.get(module_name)
    if module is None:
        unresolved_modules.add(module_name)
    elif not attribute:
        return objects.itself, (sys.modules[name.partition(".")[0]],)
    elif (target := vars(module).get(attribute, _MISSING)) is not _MISSING and target is not proxy:
        return objects.itself, (target,)
    elif name not in sys.modules:
        unresolved_modules.add(name)
    return objects.make_lazy_import, (module_name, attribute)
