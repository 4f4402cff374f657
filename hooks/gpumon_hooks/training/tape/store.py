"""Writes tensors into a log: from host memory at once, from a device through shared memory."""

from __future__ import annotations

import ctypes
import marshal
import operator
import sys
from collections.abc import Iterator, Sequence

import torch

from gpumon_hooks.formats import mmap_log, tape, tensors
from gpumon_hooks.training import torch_private
from gpumon_hooks.training.cuda.staging import Staging
from gpumon_hooks.training.numerics import PLAIN_TENSORS

# A tensor's key, dtype, shape, stride, device and requires_grad, as in formats/tensors.py.
type Spec = tuple[int, str, tuple[int, ...], tuple[int, ...], str, bool]
# The addresses and byte sizes of some tensors.
type Layout = tuple[list[int], list[int]]

_get_nbytes = operator.attrgetter("nbytes")
_get_traits = operator.attrgetter("dtype", "shape", "device", "requires_grad")
_MAX_FORMS, _MAX_RECORDS = 1024, 64
_DTYPE_NAMES = {getattr(torch, name): name for name in tensors.DTYPES if hasattr(torch, name)}
# The entire address space except its first byte. Slicing it gives a tensor's bytes far faster than any torch call.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1)).cast("B")


def view_memory(address: int, nbytes: int) -> memoryview:
    return _MEMORY[address - 1 : address - 1 + nbytes]


def get_layout(sources: Sequence[torch.Tensor]) -> Layout:
    """Views of the memory of `sources` stay valid while the result stays the same."""
    return list(map(torch.Tensor.data_ptr, sources)), list(map(_get_nbytes, sources))


class TensorForm:
    """The metadata shared by tensors that differ only in their values."""

    __slots__ = ("_is_row_major", "_records", "min_storage_bytes", "nbytes", "on_device", "requires_grad", "spec")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.nbytes, self.requires_grad, self.on_device = tensor.nbytes, tensor.requires_grad, tensor.is_cuda
        self._is_row_major = is_row_major(tensor) and not self.on_device
        # The storage has at least this size, unless the job has resized it.
        self.min_storage_bytes = self.nbytes if tensor.is_contiguous() else min(self.nbytes, 1)
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        self.spec = _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), device, self.requires_grad
        self._records: dict[tuple[str, int], bytes] = {}

    def write(self, log: mmap_log.Log, staging: Staging, role: str, key: int, source: torch.Tensor) -> None:
        """Never waits for a GPU."""
        if self._is_row_major:
            record = self._records.get((role, key)) or self._encode_record(role, key)
            log.append_with_bytes(record, (view_memory(source.data_ptr(), self.nbytes),), self.nbytes)
        elif self.on_device:
            log.append(("tensors", role, ((key, *self.spec),), staging.put(source)))
        else:
            write_synchronously(log, role, ((key, *self.spec),), (source,))

    def _encode_record(self, role: str, key: int) -> bytes:
        record = marshal.dumps(("tensors", role, ((key, *self.spec),), tape.INLINE), 2)
        if len(self._records) < _MAX_RECORDS:
            self._records[role, key] = record
        return record


_forms: dict[object, TensorForm] = {}


def get_form(tensor: torch.Tensor) -> TensorForm | None:
    """None for a tensor whose bytes cannot be read safely."""
    if type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    try:
        storage_bytes = tensor.untyped_storage().nbytes()
    except RuntimeError:
        return None  # It leaked from a functorch transform.
    key = _get_traits(tensor), tensor.stride(), tensor.is_neg(), tensor.is_conj()
    if (form := _forms.get(key)) is None:
        if tensor.is_meta or tensor.dtype not in _DTYPE_NAMES:
            return None
        if len(_forms) >= _MAX_FORMS:
            _forms.clear()
        form = _forms[key] = TensorForm(tensor)
    return form if form.min_storage_bytes <= storage_bytes else None


def get_spec(key: int, tensor: torch.Tensor) -> Spec | None:
    form = get_form(tensor)
    return (key, *form.spec) if form else None


def is_row_major(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def iterate_host_bytes(sources: Sequence[torch.Tensor]) -> Iterator[memoryview]:
    """Each view is valid until the next one is requested. Synchronizes for tensors that are on a device."""
    for source in sources:
        if source.is_cuda or not is_row_major(source):
            source = source.detach().cpu().resolve_conj().resolve_neg().contiguous()
        yield view_memory(source.data_ptr(), source.nbytes)


def write_synchronously(
    log: mmap_log.Log, role: str, specs: Sequence[Spec], sources: Sequence[torch.Tensor], mapped: bool = True
) -> None:
    record = marshal.dumps(("tensors", role, list(specs), tape.INLINE), 2)
    append = log.append_with_bytes if mapped else log.append_unmapped
    append(record, iterate_host_bytes(sources), sum(source.nbytes for source in sources))


def write_flattened(
    log: mmap_log.Log, staging: Staging, role: str, specs: Sequence[Spec], sources: Sequence[torch.Tensor]
) -> None:
    """Tensors of one device and dtype, in one copy."""
    with torch.no_grad():
        log.append(("tensors", role, specs, staging.put(torch_private.flatten(sources))))
