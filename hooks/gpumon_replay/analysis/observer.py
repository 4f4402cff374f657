"""The callbacks through which --pdb, --minimize and --export observe a replay."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.distributions import Distribution

from gpumon_replay.analysis.locations import Location
from gpumon_replay.analysis.ops import Op


class Observer:
    """Receives each event that a finding can refer to. Identical replays assign identical event indices."""

    # If False, an op that violates a precondition raises on the host, since a device assert destroys the context.
    launches_invalid_ops = True

    def before_op(self, event_index: int, op: Op, get_location: Callable[[], Location], forward: Op | None) -> None:
        """`forward` is, in the backward pass, the op whose derivative this one is part of."""

    def after_op(self, op: Op, result: object) -> None: ...

    def on_invalid_value(self, event_index: int, value: torch.Tensor | Distribution, location: Location) -> None: ...

    def on_error(self, error: BaseException) -> None:
        """Called when the replay reproduces the job's exception."""
