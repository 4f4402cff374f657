"""Samples over time, in bounded memory."""

from __future__ import annotations


def downsample_history[T](samples: list[T], limit: int) -> None:
    """Keeps the newest `limit // 2` samples and decimates the older ones, so that the first sample remains."""
    while len(samples) > max(limit, 2):
        older_count = max(2, len(samples) - limit // 2)
        samples[:older_count] = samples[:older_count:2]
