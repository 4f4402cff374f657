"""The metrics of one optimizer's steps, in bounded memory."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Final, cast, get_args

from gpumon.state.records import StepRow

Row = StepRow

MAX_ROWS, EXACT_ROWS = 3000, 1000
_BUCKET_COUNT = 300
# The column indices of a `StepRow`.
STEP: Final = 0
TIME: Final = 1
SECONDS: Final = 2
LOSS: Final = 3
GRADIENT_NORM: Final = 4
LEARNING_RATE: Final = 5
DATA_SECONDS: Final = 6
FORWARD_SECONDS: Final = 7
BACKWARD_SECONDS: Final = 8
UPDATE_SECONDS: Final = 9
OVERHEAD_SECONDS: Final = 10
LOSS_SCALE: Final = 11
COLUMN_COUNT = len(get_args(StepRow))


class StepSeries:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    def extend(self, rows: Sequence[Row]) -> None:
        # Older bundles have fewer columns.
        padding = [None] * (COLUMN_COUNT - len(rows[0])) if rows else []
        self.rows += [cast(Row, [*row, *padding]) for row in rows] if padding else rows
        if len(self.rows) > MAX_ROWS:
            self.rows[:-EXACT_ROWS] = _downsample_rows(self.rows[:-EXACT_ROWS], _BUCKET_COUNT)

    def get_column(self, index: int) -> list[float]:
        return get_column_points(self.rows, index)[1]


def get_column_points(rows: Sequence[Row], index: int) -> tuple[list[int], list[float]]:
    """Returns the steps that have a value in column `index`, and those values."""
    present_rows = [row for row in rows if row[index] is not None]
    return [row[STEP] for row in present_rows], [
        float(value) for row in present_rows if (value := row[index]) is not None
    ]


def _downsample_rows(rows: list[Row], bucket_count: int) -> list[Row]:
    """Keeps the rows with the extreme values in each of `bucket_count` equal step ranges, to preserve spikes."""
    steps = [row[STEP] for row in rows]
    losses, norms, seconds = (_get_comparable_values(rows, column) for column in (LOSS, GRADIENT_NORM, SECONDS))
    bucket_width, kept_indices, start = max(steps[-1] - steps[0] + 1, 1) / bucket_count, {0}, 0
    for bucket in range(1, bucket_count + 1):
        stop = (
            len(rows) if bucket == bucket_count else bisect.bisect_left(steps, steps[0] + bucket * bucket_width, start)
        )
        if stop > start:
            for values, extreme in ((losses, max), (losses, min), (norms, max), (seconds, max)):
                kept_indices.add(values.index(extreme(values[start:stop]), start, stop))
        start = stop
    return [rows[index] for index in sorted(kept_indices)]


def _get_comparable_values(rows: list[Row], column: int) -> list[float]:
    values = [float(row[column] or 0) for row in rows]
    return [value if value == value else math.inf for value in values]
