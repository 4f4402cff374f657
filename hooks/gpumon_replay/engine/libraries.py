"""Restores global state that a library sets in a model's `__init__`, which unpickling does not run."""

from __future__ import annotations

import sys

import torch

from gpumon_hooks.formats import objects


def register_model(root: torch.nn.Module) -> None:
    """transformers looks up, by class name, which submodules produce hidden states and attentions."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if isinstance(registry, dict):
        for module in objects.list_submodules(root):
            if hasattr(type(module), "_can_record_outputs"):
                # Some releases subclass dict, and derive the same key from the model.
                dict.__setitem__(registry, str(type(module)), module._can_record_outputs)
