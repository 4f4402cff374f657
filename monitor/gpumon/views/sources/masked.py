"""A copy of a source with its secrets masked, for sharing."""

from __future__ import annotations

import dataclasses
import re

from gpumon.redaction.masker import Masker
from gpumon.state.run import RunState
from gpumon.views.sources.source import Source

_MAX_OUTPUT_BYTES = 256 << 10
# These types hold only numbers and module names. They are most of a run's events, so they are not scanned.
_SECRET_FREE_EVENT_TYPES = ("steps", "layers", "machine")


class MaskedSource(Source):
    """Masks the data before layout, because highlighting and wrapping can split a secret across spans."""

    def __init__(self, source: Source, masker: Masker) -> None:
        mask, output, events = masker.mask_json, source.read_output(_MAX_OUTPUT_BYTES), list(source.state.to_events())
        if output is not None and len(output.encode(errors="replace")) >= _MAX_OUTPUT_BYTES:
            output = re.sub(r"^\S{1,4096}", "", output)  # The suffix of a truncated secret cannot be recognised.
        evidence = source.get_evidence()
        masker.learn_sources(evidence.files.values())
        masker.learn_secrets([output, *(event for event in events if event["type"] not in _SECRET_FREE_EVENT_TYPES)])
        events = [event if event["type"] in _SECRET_FREE_EVENT_TYPES else mask(event) for event in events]
        verdict = source.verdict and masker.mask_verdict(source.verdict)
        super().__init__(RunState(events), verdict, mask(output))
        self._evidence = dataclasses.replace(
            evidence,
            stacks=mask(evidence.stacks),
            cuda=mask(evidence.cuda),
            environment=mask(evidence.environment),
            files={file: masker.mask_source(text) for file, text in evidence.files.items()},
        )
        self.is_live, self.now = source.is_live, source.now
