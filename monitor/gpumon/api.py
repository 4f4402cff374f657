"""The Python API, for notebooks. torch is imported only when a property that holds tensors is read."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gpumon.session.run_lookup import find_bundle
from gpumon.storage.bundle.reader import Bundle
from gpumon.views import text
from gpumon_hooks.formats import bundle, tape

if TYPE_CHECKING:
    import torch

    from gpumon_replay.bundle.contents import Distribution, Input
    from gpumon_replay.bundle.recording import Recording


class Crash:
    """An open bundle. Reading it executes no code from the bundle."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._bundle = Bundle(find_bundle(None if path is None else Path(path), Path(".gpumon")))
        self.path = self._bundle.path
        self.verdict = self._bundle.read_verdict()

    def __repr__(self) -> str:
        return text.render_verdict(self.verdict, self.path).rstrip()

    @functools.cached_property
    def batches(self) -> list[Input]:
        """The inputs of the last steps, oldest first."""
        from gpumon_replay.bundle import contents

        return list(self._read_recording(tape.INPUT, lambda recording: list(contents.read_inputs(recording))))

    @functools.cached_property
    def distributions(self) -> list[Distribution]:
        from gpumon_replay.bundle import contents

        return list(
            self._read_recording(tape.DISTRIBUTION, lambda recording: list(contents.read_distributions(recording)))
        )

    @functools.cached_property
    def weights(self) -> dict[str, dict[str, torch.Tensor]]:
        """The state dict of each module that the failing step called, keyed by class name."""
        from gpumon_replay.bundle import contents

        return dict(self._read_recording(tape.WEIGHTS, contents.read_weights))

    def _read_recording[Result](self, role: str, extract: Callable[[Recording], Result]) -> Result | tuple[()]:
        """Verify the tensors of `role` and return `extract(recording)`, or () if the bundle has no tape."""
        from gpumon_replay.bundle.recording import Recording

        if bundle.TAPE not in self._bundle:
            return ()
        with self._bundle.guard_decoding():
            self._bundle.verify_members(bundle.TAPE, bundle.SOURCES, bundle.get_tensors_member(role))
            return extract(Recording(str(self.path)))
