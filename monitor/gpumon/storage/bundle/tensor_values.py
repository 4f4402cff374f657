"""Reads the values of a bundle's tensors, without torch or NumPy."""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpumon.state.records import Frame
from gpumon_hooks.formats import bundle, tape, tensors

_STRUCT_CODES = {
    "bool": "?", "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q", "int8": "b", "int16": "h", "int32": "i",
    "int64": "q", "float16": "e", "float32": "f", "float64": "d",
}  # fmt: skip
# The bits that are all set in NaN and infinity, from the highest byte down.
_EXPONENT_MASKS = {
    "float8_e4m3fn": (0x7F,),
    "float8_e5m2": (0x7C,),
    "float16": (0x7C,),
    "bfloat16": (0x7F, 0x80),
    "float32": (0x7F, 0x80),
    "float64": (0x7F, 0xF0),
}
# Each of these dtypes consists of the high bytes of the wider dtype that it maps to.
_TRUNCATED_DTYPES = {"bfloat16": "float32", "float8_e5m2": "float16"}
_CHUNK_ELEMENTS = 1 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")


class NonfiniteSummary(NamedTuple):
    total: int
    # The row-major index of the first non-finite element, or None if all are finite.
    first_index: int | None


@dataclasses.dataclass
class StoredTensor:
    path: Path
    offset: int
    spec: tensors.Spec
    role: str
    step: int
    is_in_failing_step: bool
    # A field of a batch, or a distribution's parameter.
    name: str | None = None
    # The dataset's index for each row.
    samples: list[int] | None = None
    # The stack of the tensor's first use, or of the construction of its distribution.
    frames: list[Frame] = dataclasses.field(default_factory=list)

    @property
    def element_count(self) -> int:
        return math.prod(self.spec.shape)

    def read_values(self, start: int, count: int) -> list[Any]:
        dtype, data = self.spec.dtype, self._read_bytes(start, count)
        if dtype == "float8_e4m3fn":
            return list(map(_decode_e4m3, data))
        if dtype == "complex64":
            return [complex(*pair) for pair in struct.iter_unpack("<ff", data)]
        if dtype in _TRUNCATED_DTYPES:
            item_size, widened = tensors.DTYPES[dtype].itemsize, bytearray(2 * len(data))
            for byte in range(item_size):
                widened[item_size + byte :: 2 * item_size] = data[byte::item_size]
            dtype, data = _TRUNCATED_DTYPES[dtype], bytes(widened)
        return list(struct.unpack(f"<{len(data) // tensors.DTYPES[dtype].itemsize}{_STRUCT_CODES[dtype]}", data))

    @functools.cached_property
    def nonfinite(self) -> NonfiniteSummary:
        """Uses bulk operations on bytes, because a loop over the elements of an image batch would take seconds."""
        is_complex = self.spec.dtype == "complex64"
        masks = _EXPONENT_MASKS.get("float32" if is_complex else self.spec.dtype)
        item_size, total, first_index = tensors.DTYPES[self.spec.dtype].itemsize, 0, None
        for start in range(0, self.element_count if masks else 0, _CHUNK_ELEMENTS):
            data, nonfinite_bits = self._read_bytes(start, _CHUNK_ELEMENTS), 0
            for high_byte in (item_size // 2 - 1, item_size - 1) if is_complex else (item_size - 1,):
                matches = -1
                for byte_index, mask in enumerate(masks or ()):
                    table = bytes(byte & mask == mask for byte in range(256))
                    matches &= int.from_bytes(data[high_byte - byte_index :: item_size].translate(table), "little")
                nonfinite_bits |= matches
            total += nonfinite_bits.bit_count()
            if nonfinite_bits and first_index is None:
                first_index = start + (nonfinite_bits & -nonfinite_bits).bit_length() // 8
        return NonfiniteSummary(total, first_index)

    @functools.cached_property
    def checksum(self) -> int:
        chunks = (self._read_bytes(start, _CHUNK_ELEMENTS) for start in range(0, self.element_count, _CHUNK_ELEMENTS))
        return functools.reduce(lambda total, chunk: zlib.crc32(chunk, total), chunks, 0)

    def _read_bytes(self, start: int, count: int) -> bytes:
        item_size = tensors.DTYPES[self.spec.dtype].itemsize
        expected_bytes = max(0, min(count, self.element_count - start)) * item_size
        with self.path.open("rb") as file:
            file.seek(self.offset + start * item_size)
            data = file.read(expected_bytes)
        if len(data) < expected_bytes:
            raise EOFError
        return data


def list_stored_tensors(path: Path, tape_document: dict[str, Any]) -> list[StoredTensor]:
    """Returns the inputs and distribution parameters of the steps on a bundle's tape, oldest first."""
    offsets = {role: _read_offsets(path, bundle.get_tensors_member(role)) for role in (tape.INPUT, tape.DISTRIBUTION)}
    sites = {site["id"]: [frame[:3] for frame in site["frames"]] for site in tape_document["sites"]}
    stored_tensors = []
    for segment in tape_document["segments"]:
        is_failing = segment["serial"] == tape_document["fault"]["serial"]
        tensors_by_key: dict[int | str, StoredTensor] = {}
        tensors_before_call: list[StoredTensor] = []
        for record in segment["records"]:
            if record["record"] == "tensors" and (role := record["role"]) in offsets:
                for fields, name in zip(record["specs"], record["names"], strict=True):
                    if name is not None:
                        spec = _validate_spec(tensors.Spec(*fields), path)
                        tensors_by_key[spec.key] = StoredTensor(
                            path, offsets[role][name], spec, role, segment["step"], is_failing
                        )
                        stored_tensors.append(tensors_by_key[spec.key])
                        tensors_before_call.append(tensors_by_key[spec.key])
            elif record["record"] == "batch" and record["key"] in tensors_by_key:
                tensors_by_key[record["key"]].name, tensors_by_key[record["key"]].samples = (
                    f"batch{record['field']}",
                    record["samples"],
                )
            elif record["record"] == "distribution":
                for parameter, key in record["parameters"].items():
                    if key in tensors_by_key:
                        tensors_by_key[key].name, tensors_by_key[key].frames = (
                            f"{record['name']}.{parameter}",
                            sites[record["site"]],
                        )
            elif record["record"] == "call":
                while tensors_before_call:
                    tensor = tensors_before_call.pop()
                    tensor.frames = tensor.frames or sites[record["site"]]
    for tensor in stored_tensors:  # The views use these values outside the caller's `Bundle.guard_decoding` block.
        msgspec.convert((tensor.step, tensor.samples, tensor.frames), tuple[int, list[int] | None, list[Frame]])
    return stored_tensors


def _validate_spec(spec: tensors.Spec, path: Path) -> tensors.Spec:
    if not all(type(size) is int and size >= 0 for size in spec.shape) or spec.nbytes > path.stat().st_size:
        raise ValueError("impossible shape")
    return spec


def _read_offsets(path: Path, name: str) -> dict[str, int]:
    """Returns the offset in the bundle file of each tensor in member `name`."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        if (member := archive.NameToInfo.get(name)) is None:
            return {}
        file.seek(member.header_offset)
        start = file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        if member.compress_type != zipfile.ZIP_STORED or int.from_bytes(file.read(8), "little") > member.file_size:
            raise ValueError("not a stored safetensors file")
        file.seek(start)
        return {tensor: start + offset for tensor, offset in tensors.read_safetensors_offsets(file).items()}


def _decode_e4m3(byte: int) -> float:
    exponent, fraction = byte >> 3 & 0xF, byte & 0x7
    magnitude = math.nan if byte & 0x7F == 0x7F else math.ldexp(fraction + 8 * bool(exponent), max(exponent, 1) - 10)
    return -magnitude if byte & 0x80 else magnitude
