"""Reductions that test whether tensors are finite. Replay uses the same functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

import torch

from gpumon_hooks.training import torch_private

_HALF_TYPES = (torch.float16, torch.bfloat16)
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_get_traits = operator.attrgetter("dtype", "layout", "is_meta", "is_nested")
_DENSE_FLOAT_TRAITS = frozenset(
    (dtype, torch.strided, False, False) for dtype in (*_HALF_TYPES, torch.float32, torch.float64)
)
_get_device_and_dtype, _HOST_FLOATS = operator.attrgetter("is_cpu", "dtype"), frozenset({(True, torch.float32)})
_SAME_WIDTH_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# On the CPU each tensor costs one call, so tensors of up to this size are cheaper to concatenate first.
MAX_GATHER_BYTES = 32 << 10
_MAX_GATHER_COUNT = 256
_CHUNK_ELEMENTS = 1 << 20


def get_weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    weights: list[torch.Tensor] = []
    for group in optimizer.param_groups:
        weights += group["params"]
    return weights


def get_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [gradient for weight in get_weights(optimizer) if (gradient := weight.grad) is not None]


def get_dense_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the floating-point values of `tensor` that this process holds, without starting a collective."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) not in PLAIN_TENSORS or tensor.is_meta or tensor.is_nested:
        return None
    if tensor.layout is not torch.strided:
        return get_dense_part(tensor._values()) if tensor.is_sparse else None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    is_readable = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()
    return tensor if is_readable and not torch._C._functorch.is_functorch_wrapped_tensor(tensor) else None


def get_dense_parts(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    tensors = list(tensors)
    # Fast path: the usual case is checked without running Python bytecode for each tensor.
    if PLAIN_TENSORS.issuperset(map(type, tensors)) and _DENSE_FLOAT_TRAITS.issuperset(map(_get_traits, tensors)):
        try:
            if all(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))):
                return list(filter(torch.Tensor.numel, tensors))
        except RuntimeError:  # A tensor has leaked from a functorch transform.
            pass
    return [part for part in map(get_dense_part, tensors) if part is not None and part.untyped_storage().nbytes()]


def compute_norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns L2 norms that together cover `tensors`.

    A finite norm proves finite values; an infinite one may be overflow.
    """
    if not (parts := get_dense_parts(tensors)):
        return []
    with torch_private.no_autograd():
        if _HOST_FLOATS.issuperset(map(_get_device_and_dtype, parts)):
            return _compute_host_norms(parts)
        results = []
        for (_, dtype), ((group,), _) in torch_private.group_by_device_and_dtype([parts]).items():
            dtype_options = {"dtype": torch.float32} if dtype in _HALF_TYPES else {}
            results.append(torch.linalg.vector_norm(torch.stack(torch_private.foreach_norm(group, 2, **dtype_options))))
        return results


def _compute_host_norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    small = [tensor for tensor in tensors if tensor.nbytes <= MAX_GATHER_BYTES]
    large = [tensor for tensor in tensors if tensor.nbytes > MAX_GATHER_BYTES] if len(small) < len(tensors) else []
    results = list(map(torch.linalg.vector_norm, large))
    for start in range(0, len(small), _MAX_GATHER_COUNT):
        results.append(torch.linalg.vector_norm(torch_private.flatten(small[start : start + _MAX_GATHER_COUNT])))
    return [torch.linalg.vector_norm(torch.stack(results))] if len(results) > 4 else results


def compute_max_magnitudes(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        return list(torch_private.foreach_norm(tensors, math.inf)) if tensors else []


def find_nonfinite(tensor: torch.Tensor) -> str | None:
    """Returns "NaN", "infinite" or None. The result is exact, needs no temporary, and synchronizes with the device."""
    part = get_dense_part(tensor)
    if part is None or not part.untyped_storage().nbytes():
        return None
    lowest, highest = torch.stack(torch.aminmax(part.detach())).tolist()
    if math.isnan(highest) or math.isnan(lowest):
        return "NaN"
    return "infinite" if math.isinf(lowest) or math.isinf(highest) else None


def compute_checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Returns a sum of bit patterns, with all NaNs equal, which shows whether a replay produced identical values."""
    total = 0
    for part in get_dense_parts(tensors):
        for chunk in part.detach().reshape(-1).split(_CHUNK_ELEMENTS):
            bits = chunk.nan_to_num(nan=1234.0).view(_SAME_WIDTH_INTEGER[chunk.itemsize])
            total = (total * 31 + int(bits.sum())) % (1 << 52)
    return total
