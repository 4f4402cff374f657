"""A source that reads a bundle. It executes no code from the bundle and opens no path that the bundle names."""

from __future__ import annotations

import contextlib
import functools

from gpumon.state.run import RunState
from gpumon.storage.bundle import tensor_values
from gpumon.storage.bundle.reader import Bundle
from gpumon.views.sources.source import Evidence, Source, drop_samples_after_end
from gpumon_hooks.formats import bundle as members

_MAX_OUTPUT_BYTES = 4 << 20


class BundleSource(Source):
    def __init__(self, bundle: Bundle) -> None:
        self._bundle_reader = bundle
        with self.guard_invalid_values():
            super().__init__(RunState(bundle.read_events()), bundle.read_verdict(), _read_output(bundle))
            drop_samples_after_end(self.state)
            self._evidence = read_evidence(bundle)
        self.bundle_path = bundle.path

    def guard_invalid_values(self) -> contextlib.AbstractContextManager[None]:
        return self._bundle_reader.guard_values()


def read_evidence(bundle: Bundle) -> Evidence:
    @functools.cache
    def load_tensors() -> list[tensor_values.StoredTensor]:
        with bundle.guard_decoding():
            return (
                tensor_values.list_stored_tensors(bundle.path, bundle.read_json(members.TAPE))
                if members.TAPE in bundle
                else []
            )

    return Evidence(
        bundle.read_stacks(), bundle.read_sources(), bundle.read_cuda(), bundle.read_environment(), load_tensors
    )


def _read_output(bundle: Bundle) -> str | None:
    return bundle.read_text(members.OUTPUT, _MAX_OUTPUT_BYTES) if members.OUTPUT in bundle else None
