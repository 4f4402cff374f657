"""The records that the segments of a process share, each written once: call sites, pickles, sources and settings."""

from __future__ import annotations

import hashlib
import threading
import time

from gpumon_hooks.formats import frames, mmap_log, sources
from gpumon_hooks.process import source_capture
from gpumon_hooks.process.channel import channel
from gpumon_hooks.training import process_state
from gpumon_hooks.training.cuda import properties

MAX_BYTES = 128 << 20
_NUMERICS_SECONDS = 1.0


class Catalogue:
    def __init__(self) -> None:
        self._log = mmap_log.Log(channel.get_log_path("catalogue"))
        self._lock = threading.RLock()
        self._pickles: dict[bytes, int] = {}
        self._sources: set[str] = set()
        self._numerics: dict[str, object] = {}
        self._numerics_read_time = 0.0

    def add(self, *record: object) -> None:
        with self._lock:
            if self._log.length > MAX_BYTES:
                raise OverflowError("the catalogue is full")
            self._log.append(record)

    def add_pickle(self, name: str, data: bytes, tensor_names: list[str | None], replaces: int | None) -> int:
        """Returns the pickle's id. Of several records with one id, readers take the last."""
        digest = hashlib.sha256(data).digest()
        with self._lock:
            if replaces is not None:
                self.add("pickle", replaces, name, data, tensor_names)
                return replaces
            if digest not in self._pickles:
                self.add("pickle", len(self._pickles), name, data, tensor_names)
                self._pickles[digest] = len(self._pickles)
            return self._pickles[digest]

    def has_pickle(self, pickle_id: int, data: bytes) -> bool:
        return self._pickles.get(hashlib.sha256(data).digest()) == pickle_id

    def add_source(self, file: str) -> None:
        """After an attach, the source store lacks the files that were imported earlier, so this is their only copy."""
        if file not in self._sources and frames.get_owner(file) == frames.USER:
            self._sources.add(file)
            directory, start = source_capture.get_directory(), source_capture.state.interpreter_start
            if (text := sources.read_loaded_source(file, channel.process, directory, start)) is not None:
                self.add("source", file, text)

    def refresh_numerics(self, urgent: bool = False) -> None:
        if urgent or time.monotonic() - self._numerics_read_time >= _NUMERICS_SECONDS:
            self._numerics_read_time = time.monotonic()
            if (numerics := properties.get_numerics_settings()) != self._numerics:
                self._numerics = numerics
                self.add("numerics", numerics)


class _CatalogueState(process_state.ProcessState):
    def reset(self) -> None:
        self.catalogue: Catalogue | None = None
        self.lock = threading.Lock()


_state = _CatalogueState()


def get_catalogue() -> Catalogue:
    if _state.catalogue is None:
        with _state.lock:
            _state.catalogue = _state.catalogue or Catalogue()
    return _state.catalogue
