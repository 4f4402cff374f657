"""Finds exported symbols in a process's memory, which also works when its files are deleted or in a container."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence
from typing import BinaryIO

from gpumon.probes import process_tree

_LOAD, _DYNAMIC = 1, 2
_STRTAB, _SYMTAB, _GNU_HASH = 5, 6, 0x6FFFFEF5
_SYMBOL_BYTES = 24
_ELF_MAGIC = b"\x7fELF\x02\x01"
# Matches the line of /proc/PID/maps that maps the first page of a file.
_FIRST_PAGE_MAPPING = re.compile(r"^([0-9a-f]+)-\S+ r\S+ 0+ \S+ \d+ +(/.*)$", re.M)
_LIBRARY_PATH = re.compile(r"/(?:libpython[^/]*|libc[.-][^/]*so[^/]*|ld-musl[^/]*)$")


def find_addresses(pid: int, names: Sequence[str]) -> dict[str, int]:
    """Return the address of each of `names` that the executable, libpython or the C library defines in `pid`."""
    addresses: dict[str, int] = {}
    mappings = _FIRST_PAGE_MAPPING.findall(process_tree.read_memory_maps(pid))
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for index, (start, path) in enumerate(mappings):
            if index == 0 or _LIBRARY_PATH.search(path):
                image = _ElfImage(memory, int(start, 16))
                addresses = {name: address for name in names if (address := image.find_address(name))} | addresses
    return addresses


class _ElfImage:
    """A 64-bit, little-endian ELF file, as loaded."""

    def __init__(self, memory: BinaryIO, start: int) -> None:
        self._memory, self._bias, self._tables = memory, 0, dict[int, int]()
        header_offset, header_count = self._read_integers("32xQ16xH", start)
        if self._read_bytes(start, len(_ELF_MAGIC)) != _ELF_MAGIC:
            return
        segments = [
            self._read_integers("I4xQQ8xQ", start + header_offset + 56 * index) for index in range(header_count)
        ]
        self._bias = start - next(
            address - offset for segment_type, offset, address, _ in segments if segment_type == _LOAD
        )
        for _, _, address, size in (segment for segment in segments if segment[0] == _DYNAMIC):
            entries = self._read_integers(f"{size // 8}Q", self._bias + address)
            # glibc has relocated these entries, and musl has not.
            self._tables = {
                tag: value if value >= start else value + self._bias
                for tag, value in zip(entries[::2], entries[1::2], strict=False)
            }

    def find_address(self, name: str) -> int | None:
        if (table := self._tables.get(_GNU_HASH)) is None:
            return None
        encoded_name = name.encode() + b"\0"
        name_hash = functools.reduce(lambda total, byte: (total * 33 + byte) & 0xFFFFFFFF, encoded_name[:-1], 5381)
        bucket_count, first_symbol_index, bloom_word_count = self._read_integers("3I", table)
        buckets_address = table + 16 + 8 * bloom_word_count
        (index,) = self._read_integers("I", buckets_address + 4 * (name_hash % bucket_count))
        while index >= max(first_symbol_index, 1):
            name_offset, section, value = self._read_integers("I2xHQ", self._tables[_SYMTAB] + _SYMBOL_BYTES * index)
            if section and self._read_bytes(self._tables[_STRTAB] + name_offset, len(encoded_name)) == encoded_name:
                return self._bias + value
            is_last = self._read_integers("I", buckets_address + 4 * (bucket_count + index - first_symbol_index))[0] & 1
            index = 0 if is_last else index + 1
        return None

    def _read_integers(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self._read_bytes(address, struct.calcsize(f"<{layout}")))

    def _read_bytes(self, address: int, size: int) -> bytes:
        self._memory.seek(address)
        return self._memory.read(size)
