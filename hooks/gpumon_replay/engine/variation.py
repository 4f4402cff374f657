"""The hooks through which --source and --minimize modify the replayed step."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gpumon_hooks.formats.tape_records import CallSite

type Invoke = Callable[[list[object], dict[str, object]], object]


class Variation:
    """The base class replays the step as it was recorded."""

    def transform_input(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def transform_samples(self, samples: list[int]) -> list[int]:
        return samples

    def on_unpickled(self, definition: object) -> None:
        """Called after a class or function of the job has been unpickled."""

    def run_call(self, site: CallSite, args: list[object], kwargs: dict[str, object], invoke: Invoke) -> object:
        return invoke(args, kwargs)
