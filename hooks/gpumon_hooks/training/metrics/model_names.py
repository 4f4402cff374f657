"""Names the job's models and the modules in them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gpumon_hooks.process import id_tables
from gpumon_hooks.training.tape import pickling

_MAX_ROOTS, _MAX_MODELS = 64, 16

# Modules on which the job has called `to` or `train`. Some frameworks call only a model's submodules, never its root.
_roots: dict[int, weakref.ref[torch.nn.Module]] = {}
# Keyed by the model's id: a weak reference to it, and its name.
_models: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
_name_counter = itertools.count(1)


class Layer(NamedTuple):
    model: str
    name: str
    kind: str


def register_root(module: torch.nn.Module) -> None:
    if id(module) not in _roots and len(_roots) < _MAX_ROOTS and vars(module).get("_modules"):
        _roots[id(module)] = id_tables.create_reference(module, _roots)


def register_model(called_module: torch.nn.Module) -> bool:
    """Registers the largest known module that contains `called_module` as a model.

    Returns False if that module is already registered or has no weights, like a loss module.
    """
    candidates = [
        [module for _, module in _iterate_modules(root)]
        for reference in [*_roots.values()]
        if (root := reference()) is not None
    ]
    candidates = [modules for modules in candidates if any(module is called_module for module in modules)]
    modules = max(candidates, key=len, default=None) or [module for _, module in _iterate_modules(called_module)]
    model = pickling.unwrap_module(modules[0])
    if id(model) in _models or len(_models) >= _MAX_MODELS or not any(map(get_own_weights, modules)):
        return False
    name = type(model).__name__
    is_taken = any(name == other for _, other in _models.values())
    _models[id(model)] = (
        id_tables.create_reference(model, _models),
        f"{name} {next(_name_counter) + 1}" if is_taken else name,
    )
    return True


def list_layers() -> list[tuple[torch.nn.Module, Layer]]:
    layers_by_id: dict[int, tuple[torch.nn.Module, Layer]] = {}
    for reference, model in [*_models.values()]:
        for name, module in _iterate_modules(root) if (root := reference()) is not None else ():
            layers_by_id.setdefault(id(module), (module, Layer(model, name, type(module).__name__)))
    return list(layers_by_id.values())


def get_own_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for _, weight in vars(module)["_parameters"].items() if weight is not None]


def _iterate_modules(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    modules: Iterator[tuple[str, torch.nn.Module]] = torch.nn.Module.named_modules(root)
    return modules
