"""Restores the job's devices, numerical settings and random generators in this process."""

from __future__ import annotations

import contextlib
import importlib
import random
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpumon_hooks.formats.tape_records import NumericsSettings
from gpumon_hooks.training.cuda import properties
from gpumon_hooks.training.tape import rng

_DEVICE_NAME = re.compile(r"(cpu|cuda)(:\d+)?")


class Devices(TorchFunctionMode):
    """Maps each recorded device to a local one. As a mode, it also remaps the device arguments in the job's code."""

    def __init__(self, recorded: set[str], requested: str | None) -> None:
        super().__init__()
        accelerators = sorted(recorded - {"cpu"})
        self._recorded_device = torch.device(accelerators[0] if accelerators else "cpu")
        self._keeps_recorded_devices = requested is None and all(map(_is_available, accelerators))
        if requested is not None and not _is_available(requested):
            raise LookupError(f"torch {torch.__version__} finds no device {requested} on this machine")
        fallback = self._recorded_device.type if _is_available(self._recorded_device.type) else "cpu"
        self.main = self._recorded_device if self._keeps_recorded_devices else torch.device(requested or fallback)
        if self.main.type == "cuda":
            self.main = torch.device("cuda", self.main.index or 0)
            torch.cuda.set_device(self.main)
        self.is_remapped = not self._keeps_recorded_devices and (
            self.main != self._recorded_device or len(accelerators) > 1
        )
        self.changes_type = self.main.type != self._recorded_device.type

    def map_device(self, recorded: str | torch.device) -> torch.device:
        device = torch.device(recorded)
        return self.main if self.is_remapped and device.type == self._recorded_device.type else device

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func is torch.Tensor.cuda or (func is torch.Tensor.cpu and self._recorded_device.type == "cpu"):
            return args[0].to(self.main)
        kwargs = {
            name: self._remap_argument(value) if name == "device" else value for name, value in (kwargs or {}).items()
        }
        return func(*(map(self._remap_argument, args) if func is torch.Tensor.to else args), **kwargs)

    def _remap_argument(self, value: object) -> object:
        if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE_NAME.fullmatch(value)):
            return self.map_device(value)
        return value


def _is_available(name: str) -> bool:
    try:
        device = torch.device(name)
        if device.type == "cuda":
            return torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()
        return torch.empty(0, device=device).device.type != "meta"
    except (RuntimeError, AssertionError, ImportError):
        return False


def restore_numerics(numerics: NumericsSettings, devices: Devices) -> None:
    torch.set_default_dtype(getattr(torch, numerics["default_dtype"]))
    if numerics["default_device"]:
        torch.set_default_device(devices.map_device(numerics["default_device"]))
    torch.set_num_threads(numerics["threads"])
    if numerics["deterministic"]:  # The call is skipped otherwise, because it imports Inductor.
        torch.use_deterministic_algorithms(True, warn_only=True)
    torch.distributions.Distribution.set_default_validate_args(numerics["validate_distributions"])
    # These two overwrite the per-backend settings, so they are set first. Bundles of gpumon 0.1.0 have neither.
    if precision := numerics.get("matmul_precision"):
        torch.set_float32_matmul_precision(precision)
    if (allow_tf32 := numerics.get("cudnn_tf32")) is not None:
        torch._C._set_cudnn_allow_tf32(allow_tf32)
    # A setting may be unknown to this version of torch.
    for path, value in numerics["backends"].items():
        with contextlib.suppress(AttributeError, RuntimeError):
            backend, name = properties.resolve_backend_setting(path)
            if value is not None and getattr(backend, name) != value:
                setattr(backend, name, value)
    for kernel, enabled in numerics["attention"].items():
        if enabled is not None and (set_enabled := getattr(torch.backends.cuda, f"enable_{kernel}_sdp", None)):
            set_enabled(enabled)


def restore_generator(name: str, state: torch.Tensor, devices: Devices) -> None:
    if name == "python":
        position, *words = rng.PYTHON_STATE.unpack(bytes(state.tolist()))
        random.setstate((3, (*words, position), None))
    elif name == "numpy":
        *words, position = rng.NUMPY_STATE.unpack(bytes(state.tolist()))
        with contextlib.suppress(ImportError):
            importlib.import_module("numpy.random").set_state(("MT19937", words, position))
    elif name == "cpu":
        torch.set_rng_state(state)
    elif (device := devices.map_device(name)).type == "cuda" and _is_available(str(device)):
        torch.cuda.set_rng_state(state, device)
