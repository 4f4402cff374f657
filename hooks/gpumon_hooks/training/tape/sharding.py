"""Models whose weights are split among the ranks."""

from __future__ import annotations

import torch

NOT_STORED_REASON = "its weights are sharded among the ranks, and gpumon never gathers them"


def is_sharded(value: object) -> bool:
    """Tests attributes and names, since importing FSDP or DTensor would add a second to every job."""
    if isinstance(value, torch.optim.Optimizer):
        return any(_is_shard(weight) for group in value.param_groups for weight in group["params"])
    if not isinstance(value, torch.nn.Module):
        return False
    return any(
        hasattr(type(module), "_get_fsdp_state")
        or "_fsdp_wrapped_module" in module._modules
        or any(map(_is_shard, module._parameters.values()))
        for module in torch.nn.Module.modules(value)
    )


def _is_shard(weight: object) -> bool:
    return hasattr(weight, "_local_tensor") or hasattr(weight, "_is_flat_param") or hasattr(weight, "_fsdp_flattened")
