"""A bundle's zip file, and the limits that make a malicious one cheap to reject."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import orjson

from gpumon.errors import BadInput
from gpumon_hooks.formats import bundle

MAX_DIRECTORY_BYTES = 4 << 20
# The total uncompressed size is limited to MAX_GROWTH_BYTES plus MAX_GROWTH_FACTOR times the file size.
MAX_GROWTH_BYTES, MAX_GROWTH_FACTOR = 384 << 20, 20
# Each limit is (bytes, values). An empty list takes three bytes in the file, and about ninety in memory.
_LARGE_DOCUMENT_LIMITS, _SMALL_DOCUMENT_LIMITS = (128 << 20, 8_000_000), (16 << 20, 500_000)
_SMALL_DOCUMENTS = (bundle.MANIFEST, bundle.VERDICT, bundle.ENVIRONMENT)
# orjson cannot write deeper nesting, so no bundle from gpumon has it.
MAX_NESTING = 254
# Members up to this total size are checked against their CRC on opening, and the others when they are used.
_CHECKED_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 20
_ENCRYPTED_FLAG = 1


class _BoundedReader(io.BufferedReader):
    """zipfile reads the central directory in one call and creates an object per entry. Its other reads are small."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise BadInput(f"{self.name} is too large to open: its directory is over {MAX_DIRECTORY_BYTES >> 20} MiB")
        return super().read(size)


class Archive:
    """Raises BadInput if a limit is exceeded, and passes on zipfile's errors for a corrupt file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._zip = zipfile.ZipFile(_BoundedReader(io.FileIO(str(path))))
        self._verified_members: set[str] = set()
        self.member_sizes = {
            member.filename: member.file_size for member in self._zip.infolist() if not member.is_dir()
        }

    def check_layout(self) -> None:
        members, file_size = self._zip.infolist(), self._path.stat().st_size
        for name in self._zip.NameToInfo:
            if name.startswith("/") or "\\" in name or ".." in name.split("/"):
                raise BadInput(f"{self._path} is not safe to open: the member {name[:100]} leads out of its directory")
        if len(members) > len(self._zip.NameToInfo) or sum(member.compress_size for member in members) > file_size:
            raise BadInput(f"{self._path} is damaged: some of its members share a name, or their bytes")
        if (uncompressed_bytes := sum(self.member_sizes.values())) > MAX_GROWTH_BYTES + MAX_GROWTH_FACTOR * file_size:
            raise BadInput(
                f"{self._path} is too large to open: its {file_size} bytes unpack to {uncompressed_bytes >> 20} MiB"
            )
        remaining_bytes = _CHECKED_BYTES
        for name in sorted(self.member_sizes, key=self.member_sizes.__getitem__):
            if (remaining_bytes := remaining_bytes - self.member_sizes[name]) >= 0:
                self.verify_member(name)

    def verify_member(self, name: str) -> None:
        if name not in self._verified_members and sum(map(len, self.read_chunks(name))) != self.member_sizes[name]:
            raise EOFError
        self._verified_members.add(name)

    def read_chunks(self, name: str) -> Iterator[bytes]:
        if name not in self.member_sizes:
            raise BadInput(f"{self._path} is not a gpumon bundle: it has no {name}")
        member_info = self._zip.getinfo(name)
        # For the other compression methods, zipfile does not limit the output of one call.
        if (
            member_info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            or member_info.flag_bits & _ENCRYPTED_FLAG
        ):
            raise BadInput(f"{self._path} is not a gpumon bundle: it is encrypted, or not packed with deflate")
        with self._zip.open(member_info) as member:
            while chunk := member.read(_CHUNK_BYTES):
                yield chunk

    def read_document(self, name: str) -> object:
        max_bytes, max_values = _SMALL_DOCUMENT_LIMITS if name in _SMALL_DOCUMENTS else _LARGE_DOCUMENT_LIMITS
        if self.member_sizes.get(name, 0) > max_bytes:
            raise BadInput(f"{self._path} is too large to open: {name} is over {max_bytes >> 20} MiB")
        text, value_count = bytearray(), 0
        for chunk in self.read_chunks(name):
            text += chunk
            if (value_count := value_count + sum(map(chunk.count, b",:[{"))) > max_values:
                raise BadInput(f"{self._path} is too large to open: {name} has over {max_values:,} values")
        document = orjson.loads(text)
        try:
            orjson.dumps(document)
        except orjson.JSONEncodeError as error:
            raise BadInput(f"{self._path} is damaged: {name} is nested over {MAX_NESTING} deep") from error
        return document
