"""Names the torch functions that reach the mode, and assigns each a recording policy."""

from __future__ import annotations

import enum
from typing import Any

import torch

from gpumon_hooks.formats import tape


class OpPolicy(enum.Enum):
    RECORD = enum.auto()
    # Neither creates nor modifies a tensor.
    IGNORE = enum.auto()
    # Its arguments may then be modified outside torch or by other processes, so they are copied at their next use.
    FORGET = enum.auto()
    # Takes or sets part of a tensor. If that is a large table from outside the step, only the part is kept.
    SELECT = enum.auto()
    # Converts plain data to a tensor. Storing the result is cheaper than storing the data.
    CONVERT = enum.auto()
    # Draws random values. The result is stored, because another device would draw other values.
    DRAW = enum.auto()
    # Replaces a tensor's storage.
    REPLACE = enum.auto()


_IGNORED_NAMES = frozenset(
    """
    shape size dim ndim ndimension numel nelement dtype device layout requires_grad grad_fn names name stride
    storage_offset element_size itemsize nbytes data_ptr untyped_storage storage _typed_storage _version _base _cdata
    output_nr retains_grad get_device item tolist equal allclose has_names result_type record_stream share_memory_
    _backward_hooks _post_accumulate_grad_hooks _is_view _is_zerotensor _set_grad_enabled
    _has_compatible_shallow_copy_type _is_all_true _is_any_true sparse_dim dense_dim _nnz _parse_to grad_dtype
    __bool__ __int__ __float__ __index__ __complex__ __len__ __repr__ __format__ __hash__ __dir__ __contains__
    __reduce_ex__ __deepcopy__ __setstate__
    """.split()  # noqa: SIM905
)
_FORGET_NAMES = frozenset("numpy __array__ __dlpack__ __cuda_array_interface__ pin_memory".split())  # noqa: SIM905
_SELECT_NAMES = frozenset(
    """
    __getitem__ __setitem__ index_select gather take narrow select split chunk unbind copy_ index_copy_ index_put_
    view reshape flatten squeeze unsqueeze transpose permute detach data
    """.split()  # noqa: SIM905
)
_CONVERT_NAMES = frozenset("tensor as_tensor asarray new_tensor".split())  # noqa: SIM905
_DRAW_NAMES = frozenset("rand randn randint randperm rand_like randn_like randint_like".split())  # noqa: SIM905
_REPLACE_NAMES = frozenset("resize_ resize_as_ set_".split())  # noqa: SIM905
_NAMESPACES = {
    name: namespace
    for name, namespace in [
        ("torch", torch),
        ("torch._VF", torch._VF),
        *((f"torch._C.{part}", getattr(torch._C, part, None)) for part in ("_nn", "_linalg", "_special", "_fft")),
    ]
    if namespace is not None
}


def classify_function(function: Any) -> tuple[str, OpPolicy]:
    name = getattr(function, "__name__", "")
    module = getattr(function, "__module__", None) or ""
    if name in ("__get__", "__set__"):
        descriptor = function.__self__
        attribute = getattr(descriptor, "fget", descriptor).__name__
        setter_policy = OpPolicy.REPLACE if attribute == "data" else OpPolicy.RECORD
        policy = setter_policy if name == "__set__" else _get_policy(attribute)
        return f"{name.strip('_')}:{attribute}", OpPolicy.IGNORE if attribute.startswith("_") else policy
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        namespace = str(function).partition(".")[0]
        policy = OpPolicy.IGNORE if namespace == "profiler" else OpPolicy.RECORD
        return f"op:{function}", OpPolicy.FORGET if "c10d" in namespace else policy
    if module.startswith("torch.distributed"):
        return tape.CALL, OpPolicy.FORGET
    policy = _get_policy(name)
    if getattr(torch.Tensor, name, None) is function or getattr(function, "__objclass__", None) is torch._C.TensorBase:
        return f"method:{name}", policy
    for label, holder in _NAMESPACES.items():
        if name and getattr(holder, name, None) is function:
            return f"{label}:{name}", policy
    return tape.CALL, policy


def _get_policy(name: str) -> OpPolicy:
    if name in _IGNORED_NAMES or name.startswith("is_"):
        return OpPolicy.IGNORE
    if name in _FORGET_NAMES:
        return OpPolicy.FORGET
    if name in _REPLACE_NAMES:
        return OpPolicy.REPLACE
    if name in _DRAW_NAMES:
        return OpPolicy.DRAW
    if name in _CONVERT_NAMES:
        return OpPolicy.CONVERT
    return OpPolicy.SELECT if name in _SELECT_NAMES else OpPolicy.RECORD
