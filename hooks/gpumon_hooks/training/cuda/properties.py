"""Versions, CUDA state and the settings that change results. Reading them never initialises CUDA."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from gpumon_hooks.training import torch_private
from gpumon_hooks.training.cuda import cuda_backend

_LIBRARIES = (
    "numpy", "triton", "torchvision", "transformers", "accelerate", "lightning", "pytorch_lightning", "deepspeed",
    "stable_baselines3", "gymnasium", "ray",
)  # fmt: skip
_ALLOCATOR_COUNTS = ("num_alloc_retries", "num_ooms")
_ALLOCATOR_BYTES = ("allocated_bytes", "reserved_bytes", "inactive_split_bytes")

# The attribute of torch.backends behind each setting. Setting a precision also sets those below it, so order matters.
BACKEND_SETTINGS = (
    "fp32_precision",
    "cudnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.enabled",
)
ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def get_versions() -> dict[str, str]:
    by_package = {
        name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__") for name in ("torch", *_LIBRARIES)
    }
    return {name: str(version) for name, version in by_package.items() if version}


def get_cuda_state() -> dict[str, Any]:
    """Reads only state on the host, so that it also works after the context has failed."""
    is_initialised = torch.cuda.is_initialized()
    return {
        "runtime": torch.version.cuda,
        "initialised": is_initialised,
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "architectures": _call_or_none(lambda: torch._C._cuda_getArchFlags().split()),  # type: ignore[union-attr]
        "cudnn": _call_or_none(torch.backends.cudnn.version) if is_initialised else None,
        "nccl": _call_or_none(lambda: ".".join(map(str, torch.cuda.nccl.version()))) if is_initialised else None,
        "devices": (_call_or_none(_describe_devices) or []) if is_initialised else [],
    }


def get_numerics_settings() -> dict[str, object]:
    default_device = torch_private.get_default_device_mode()
    return {
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "default_device": str(default_device.device) if default_device else None,
        "current_device": _call_or_none(torch.cuda.current_device) if torch.cuda.is_initialized() else None,
        # These two raise once the job has set the precision of a single backend, and are then not needed.
        "matmul_precision": _call_or_none(torch.get_float32_matmul_precision),
        "cudnn_tf32": _call_or_none(torch._C._get_cudnn_allow_tf32),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "validate_distributions": torch.distributions.Distribution._validate_args,
        "backends": {path: _call_or_none(getattr, *resolve_backend_setting(path)) for path in BACKEND_SETTINGS},
        "attention": {name: _call_or_none(_is_attention_enabled, name) for name in ATTENTION_KERNELS},
    }


def resolve_backend_setting(path: str) -> tuple[object, str]:
    *parents, name = path.split(".")
    holder: object = torch.backends
    for parent in parents:
        holder = getattr(holder, parent)
    return holder, name


def _is_attention_enabled(kernel: str) -> bool:
    return bool(getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")())


def _describe_devices() -> list[dict[str, object]]:
    devices = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        uuid = getattr(properties, "uuid", None)
        devices.append(
            {
                "index": index,
                "name": properties.name,
                "uuid": f"GPU-{uuid}" if uuid else None,
                "capability": f"{properties.major}.{properties.minor}",
                "memory": properties.total_memory,
                "in_use": index in cuda_backend.get_active_devices(),
                "allocator": _call_or_none(get_allocator_state, index),
            }
        )
    return devices


def get_allocator_state(index: int) -> dict[str, int]:
    statistics = torch.cuda.memory_stats_as_nested_dict(index)
    state = {name: statistics[name] for name in _ALLOCATOR_COUNTS}
    for name in _ALLOCATOR_BYTES:
        state[name], state[f"peak_{name}"] = statistics[name]["all"]["current"], statistics[name]["all"]["peak"]
    return state


def _call_or_none[R](function: Callable[..., R], *args: object) -> R | None:
    """Returns None where this torch build, this version or a failed context cannot supply the value."""
    with contextlib.suppress(AttributeError, AssertionError, KeyError, RuntimeError):
        return function(*args)
    return None
