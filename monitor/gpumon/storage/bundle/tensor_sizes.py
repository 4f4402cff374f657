"""Validates the tensor sizes that a tape declares, before they are used to allocate or read."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from gpumon_hooks.formats import bundle, tensors

_MAX_DIMENSIONS = 64


def get_tensor_bytes(fields: Sequence[Any]) -> int:
    """Returns the size in bytes of the tensor whose `tensors.Spec` has these `fields`."""
    spec = tensors.Spec(*fields)
    if len(spec.shape) > _MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < 1 << 63 for size in spec.shape):
        raise ValueError("a shape is impossible")
    return spec.nbytes


def check_tensor_sizes(tape: Mapping[str, Any], member_sizes: Mapping[str, int]) -> None:
    """A tape that refers to the same bytes many times would need far more memory than its file size."""
    declared_bytes = collections.Counter[str]()
    for container in filter(None, (*tape["segments"], tape["snapshot"])):
        for record in container["records"]:
            if record["record"] == "tensors":
                stored_specs = (
                    spec for spec, name in zip(record["specs"], record["names"], strict=True) if name is not None
                )
                declared_bytes[bundle.get_tensors_member(record["role"])] += sum(map(get_tensor_bytes, stored_specs))
    if any(nbytes > member_sizes.get(name, 0) for name, nbytes in declared_bytes.items()):
        raise ValueError("the tape claims more bytes than the bundle holds")
