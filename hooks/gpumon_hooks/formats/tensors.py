"""The tensor encoding: little-endian, row-major bytes, described by a spec. Needs neither torch nor NumPy."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple, TypedDict


class Encoding(NamedTuple):
    safetensors: str
    itemsize: int


class _HeaderEntry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


DTYPES = {
    "bool": Encoding("BOOL", 1),
    "uint8": Encoding("U8", 1),
    "uint16": Encoding("U16", 2),
    "uint32": Encoding("U32", 4),
    "uint64": Encoding("U64", 8),
    "int8": Encoding("I8", 1),
    "int16": Encoding("I16", 2),
    "int32": Encoding("I32", 4),
    "int64": Encoding("I64", 8),
    "float8_e4m3fn": Encoding("F8_E4M3", 1),
    "float8_e5m2": Encoding("F8_E5M2", 1),
    "float16": Encoding("F16", 2),
    "bfloat16": Encoding("BF16", 2),
    "float32": Encoding("F32", 4),
    "float64": Encoding("F64", 8),
    "complex64": Encoding("C64", 8),
}
MAX_FINITE_VALUES = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
}
_HEADER_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100 << 20


class Spec(NamedTuple):
    """The metadata of a tensor in the job. The hooks write it as a plain tuple."""

    key: int | str
    dtype: str
    shape: Sequence[int]
    stride: Sequence[int]
    device: str
    requires_grad: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def build_safetensors_header(tensors: Iterable[tuple[str, Spec]]) -> bytes:
    """Returns the header of a safetensors file whose data is the bytes of `tensors`, in order."""
    header, offset = {}, 0
    for name, spec in tensors:
        span = [offset, offset := offset + spec.nbytes]
        header[name] = {"dtype": DTYPES[spec.dtype].safetensors, "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return _HEADER_LENGTH.pack(len(text)) + text


def read_safetensors_entries(file: IO[bytes]) -> dict[str, tuple[int, str, list[int]]]:
    """Returns the file offset, the safetensors dtype name and the shape of each tensor in `file`."""
    (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
    header: dict[str, _HeaderEntry] = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    start = _HEADER_LENGTH.size + length
    return {name: (start + entry["data_offsets"][0], entry["dtype"], entry["shape"]) for name, entry in header.items()}


def read_safetensors_offsets(file: IO[bytes]) -> dict[str, int]:
    return {name: entry[0] for name, entry in read_safetensors_entries(file).items()}
