"""A share of the job's time, for work that need not happen on every step."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class TimeBudget:
    def __init__(self, share: float, advance: float) -> None:
        """`share` is the fraction of elapsed time that may be spent.

        `advance` is the seconds available at the start.
        """
        self._share, self._spent_seconds, self._start = share, -advance, time.monotonic()

    def can_afford(self, seconds: float = 0.0) -> bool:
        return self._spent_seconds + seconds <= (time.monotonic() - self._start) * self._share

    def charge(self, seconds: float) -> None:
        self._spent_seconds += seconds

    @contextmanager
    def measure_cost(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.charge(time.monotonic() - start)
