"""Opens a bundle. Nothing in it is executed or unpickled here."""

from __future__ import annotations

import contextlib
import hashlib
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from gpumon.errors import DECODING_ERRORS, VALUE_ERRORS, BadInput
from gpumon.state.verdict import Verdict
from gpumon.storage.bundle import signing, tensor_sizes
from gpumon.storage.bundle.archive import Archive
from gpumon.storage.bundle.documents import CudaDocument, EnvironmentDocument, StackSnapshot
from gpumon_hooks.formats import bundle

if TYPE_CHECKING:
    from gpumon.state.events import Event


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self.guard_decoding():
            if path.exists() and not path.is_file():
                raise BadInput(f"{path} is not a gpumon bundle: it is not a regular file")
            self._archive = Archive(path)
            self.manifest: dict[str, Any] = self.read_json(bundle.MANIFEST)
            # The format number is checked before the layout, because a newer format may have other layout rules.
            if type(format_number := self.manifest["format"]) is not int or format_number < 1:
                raise ValueError("not the number of a format")
            if format_number > bundle.FORMAT:
                raise BadInput(f"{path} has format {format_number}, which needs a newer gpumon: please upgrade")
            self._archive.check_layout()
            if missing := self.manifest["members"].keys() - self.get_member_sizes().keys():
                raise BadInput(f"{path} is damaged: it has lost {min(missing)[:100]}")

    def __contains__(self, name: str) -> bool:
        return name in self.get_member_sizes()

    def read_json(self, name: str) -> Any:
        """Returns the member without validation. Use the result only inside `guard_decoding`."""
        with self.guard_decoding():
            document: Any = self._archive.read_document(name)
            if name == bundle.TAPE:
                tensor_sizes.check_tensor_sizes(document, self.get_member_sizes())
            return document

    def read_text(self, name: str, max_bytes: int) -> str:
        """Returns the first `max_bytes` bytes of member `name` as text."""
        data = b""
        for chunk in self.read_chunks(name):
            if len(data := data + chunk) >= max_bytes:
                break
        return data[:max_bytes].decode(errors="replace")

    def read_chunks(self, name: str) -> Iterator[bytes]:
        with self.guard_decoding():
            yield from self._archive.read_chunks(name)

    def verify_members(self, *names: str) -> None:
        """Verifies members that other code will read directly from the file. Absent members are skipped."""
        with self.guard_decoding():
            for name in filter(self.__contains__, names):
                self.read_json(name) if name.endswith(".json") else self._archive.verify_member(name)

    def read_verdict(self) -> Verdict:
        with self.guard_decoding():
            return Verdict.from_json(self.read_json(bundle.VERDICT))

    def read_events(self) -> list[Event]:
        from gpumon.state import validation  # Imported lazily, because `gpumon show --json` reads no events.

        return list(validation.parse_stored_events(self._read_document(bundle.EVENTS, list[object])))

    def read_stacks(self) -> list[StackSnapshot]:
        return self._read_document(bundle.STACKS, list[StackSnapshot]) if bundle.STACKS in self else []

    def read_sources(self) -> dict[str, str]:
        return self._read_document(bundle.SOURCES, dict[str, str]) if bundle.SOURCES in self else {}

    def read_environment(self) -> EnvironmentDocument:
        return self._read_document(bundle.ENVIRONMENT, EnvironmentDocument) if bundle.ENVIRONMENT in self else {}

    def read_cuda(self) -> CudaDocument:
        return self._read_document(bundle.CUDA, CudaDocument) if bundle.CUDA in self else {}

    def _read_document[T](self, name: str, schema: type[T]) -> T:
        """Raises BadInput unless member `name` matches `schema`. Unknown fields are preserved."""
        document: T = self.read_json(name)
        try:
            msgspec.convert(document, schema)
        except msgspec.ValidationError as error:
            raise BadInput(f"{self.path} is not a gpumon bundle, or is damaged: {name}: {error!s:.200}") from error
        return document

    def is_shared(self) -> bool:
        """Whether `gpumon share` created the bundle."""
        return self.read_environment().get("shared", False)

    def get_member_sizes(self) -> dict[str, int]:
        return self._archive.member_sizes

    def get_distrust_reason(self) -> str | None:
        """Returns why the bundle's code is untrusted, or None. It reads every member, so it detects any damage."""
        digests = {name: self._compute_digest(name) for name in self.get_member_sizes() if name != bundle.MANIFEST}
        if not signing.has_valid_signature(self.manifest):
            return "was not made by you on this machine, or its manifest has been altered"
        return None if digests == self.manifest["members"] else "has been altered since you made it"

    def guard_decoding(self) -> contextlib.AbstractContextManager[None]:
        """Encloses the decoding of unvalidated content, and raises BadInput for any error that damage can cause."""
        return self._report_damage((*DECODING_ERRORS, struct.error, zlib.error))

    def guard_values(self) -> contextlib.AbstractContextManager[None]:
        """Encloses the use of validated content, and raises BadInput if one of its values is out of range."""
        return self._report_damage((*VALUE_ERRORS, struct.error))

    @contextlib.contextmanager
    def _report_damage(self, error_types: tuple[type[Exception], ...]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInput(f"cannot read {self.path}: {error.strerror}") from error
        except zipfile.BadZipFile as error:
            raise BadInput(f"{self.path} is not a gpumon bundle, or is cut short or damaged") from error
        except MemoryError as error:
            raise BadInput(f"{self.path} is too large to open in the memory that is left") from error
        except error_types as error:
            raise BadInput(f"{self.path} is not a gpumon bundle, or is damaged") from error

    def _compute_digest(self, name: str) -> str:
        digest = hashlib.sha256()
        for chunk in self.read_chunks(name):
            digest.update(chunk)
        return digest.hexdigest()
