"""Executes one recorded call."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpumon_hooks.formats import tape
from gpumon_hooks.formats.objects import StandIn
from gpumon_hooks.formats.tape_records import CallFlags
from gpumon_replay.engine.environment import Devices


def invoke_target(target: str, args: list[Any], kwargs: dict[str, object]) -> object:
    if target in _SPECIAL_TARGETS:
        return _SPECIAL_TARGETS[target](*args, **kwargs)
    prefix, _, name = target.partition(":")
    if prefix == "method":
        return getattr(args[0], name)(*args[1:], **kwargs)
    if prefix == "get":
        return getattr(args[0], name)
    if prefix == "set":
        setattr(args[0], name, args[1])
        return None
    if prefix == "op":
        return _resolve_attribute(torch.ops, name)(*args, **kwargs)
    package, _, submodule = prefix.partition(".")
    return _resolve_attribute(importlib.import_module(package), f"{submodule}.{name}" if submodule else name)(
        *args, **kwargs
    )


def _resolve_attribute(root: object, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), root)


def _run_backward(*args: Any, **kwargs: Any) -> None:
    torch.autograd.backward(*args, **kwargs)  # Looked up on each call, because the inspector patches torch.


def _run_optimizer_step(
    optimizer: Any,
    groups: list[dict[str, object]],
    state: list[tuple[torch.Tensor, str, object]],
    **scaler_attributes: object,
) -> None:
    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        group.update(settings)
    optimizer.state = defaultdict(dict)
    for weight, name, value in state:
        optimizer.state[weight][name] = value
    vars(optimizer).update(scaler_attributes)
    # The closure's work is earlier on the tape. An optimizer that needs to call it again cannot be replayed.
    optimizer.step(*([_NO_CLOSURE] if isinstance(optimizer, torch.optim.LBFGS) else []))


def _unscale_gradients(optimizer: torch.optim.Optimizer, inverse_scale: torch.Tensor) -> None:
    with torch.no_grad():
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad.mul_(inverse_scale.to(weight.grad.device).reshape(()))


def _build_distribution(
    distribution: torch.distributions.Distribution, batch_shape: torch.Size, event_shape: torch.Size, validate: bool
) -> torch.distributions.Distribution:
    torch.distributions.Distribution.__init__(distribution, batch_shape, event_shape, validate)
    return distribution


_NO_CLOSURE = StandIn("the optimizer's closure")
_SPECIAL_TARGETS: dict[str, Callable[..., object]] = {
    tape.CALL: lambda function, /, *args, **kwargs: function(*args, **kwargs),
    tape.BACKWARD: _run_backward,
    tape.STEP: _run_optimizer_step,
    tape.UNSCALE: _unscale_gradients,
    tape.BUILD_DISTRIBUTION: _build_distribution,
}


class AutogradState:
    """Keeps one autocast region open across calls, as the job did: its cache of cast weights affects the graph."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._regions = contextlib.ExitStack()
        self._autocast: dict[str, str] = {}

    def apply(self, flags: CallFlags) -> None:
        is_grad_enabled, autocast = flags if isinstance(flags, Sequence) else (flags, {})
        torch.set_grad_enabled(is_grad_enabled)
        if autocast != self._autocast:
            self._regions.close()
            self._autocast = autocast
            for device, dtype in autocast.items():
                self._regions.enter_context(
                    torch.autocast(self._devices.map_device(device).type, getattr(torch, dtype))
                )
