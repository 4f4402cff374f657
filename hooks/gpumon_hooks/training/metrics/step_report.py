"""Sends each step's metrics to the monitor, batched into a few events per second."""

from __future__ import annotations

import itertools
import operator
import time
import weakref
from typing import Protocol

import torch

from gpumon_hooks.formats import events
from gpumon_hooks.process import exceptions
from gpumon_hooks.process.channel import channel
from gpumon_hooks.training.cuda import properties

# Each event wakes the monitor, often on the job's own core.
_FLUSH_SECONDS = 0.4
_MAX_ROWS = 500
_TORCH_STATE_SECONDS = 2.0

_series_counter = itertools.count(1)


class StepMetrics(Protocol):
    """The values of one optimizer step that go into a row of a "steps" event."""

    step: int
    time: float
    # The thread's cumulative seconds in each phase.
    seconds: list[float]
    losses: list[float]
    gradient_norm: float | None
    loss_scale: float | None


class _Series:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.name = f"{type(optimizer).__name__} {next(_series_counter)}"
        self.last_time: float | None = None
        self.last_totals: list[float] = []

    def build_row(self, update: StepMetrics, learning_rate: object) -> tuple[object, ...]:
        seconds, self.last_time = self.last_time and update.time - self.last_time, update.time
        cumulative, previous_totals = update.seconds, self.last_totals
        phases = map(operator.sub, cumulative, previous_totals) if previous_totals else [None] * len(cumulative)
        self.last_totals = cumulative
        loss = events.number(sum(update.losses)) if update.losses else None
        norm = events.number(update.gradient_norm or 0.0)
        # Reading a tensor would synchronize.
        learning_rate = float(learning_rate) if isinstance(learning_rate, (int, float)) else None
        return update.step, update.time, seconds, loss, norm, learning_rate, *phases, update.loss_scale


class StepReport:
    def __init__(self) -> None:
        self._series: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Series] = weakref.WeakKeyDictionary()
        self._rows: dict[str, list[tuple[object, ...]]] = {}
        self._flush_time = self._state_send_time = 0.0

    def add(self, optimizer: torch.optim.Optimizer, update: StepMetrics) -> None:
        series = self._series.get(optimizer) or self._series.setdefault(optimizer, _Series(optimizer))
        rows = self._rows.setdefault(series.name, [])
        rows.append(series.build_row(update, optimizer.param_groups[0].get("lr") if optimizer.param_groups else None))
        if update.time - self._flush_time >= _FLUSH_SECONDS or len(rows) >= _MAX_ROWS:
            self.flush()

    def flush(self) -> None:
        self._flush_time = time.time()
        rows, self._rows = self._rows, {}
        for name, batch in rows.items():
            channel.offer("steps", optimizer=name, rows=batch)
        if rows and self._flush_time - self._state_send_time >= _TORCH_STATE_SECONDS:
            self._state_send_time = self._flush_time
            channel.offer("torch", versions=properties.get_versions(), cuda=properties.get_cuda_state())
            exceptions.offer_stacks()


def send_torch_state() -> None:
    channel.send("torch", versions=properties.get_versions(), cuda=properties.get_cuda_state())
