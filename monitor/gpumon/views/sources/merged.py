"""A source that merges the records of all nodes of one job."""

from __future__ import annotations

import dataclasses

from gpumon.cluster.merging import MergedRun
from gpumon.forensics import bundle_writer
from gpumon.redaction.masker import Masker
from gpumon.views.sources import saved
from gpumon.views.sources.source import Source, drop_samples_after_end


class MergedSource(Source):
    def __init__(self, merged: MergedRun) -> None:
        # The verdict is masked here because a run directory, unlike a bundle, is stored unmasked.
        super().__init__(merged.state, Masker().mask_verdict(merged.verdict), merged.output)
        drop_samples_after_end(self.state)
        if merged.principal_bundle is not None:
            self.bundle_path, self._evidence = (
                merged.principal_bundle.path,
                saved.read_evidence(merged.principal_bundle),
            )
        self._evidence = dataclasses.replace(
            self._evidence, stacks=bundle_writer.collect_stack_snapshots(self.state), files=merged.sources
        )
