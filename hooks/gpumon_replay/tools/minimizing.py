"""Finds the fewest rows of the batch that still fail in the same way."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator

import torch

from gpumon_hooks.formats import bundle, tape, tensors
from gpumon_hooks.formats.replay_protocol import MinimizeResult, ReplayFinding, TaskFailure
from gpumon_hooks.formats.tape_records import CallSite, TapeRecord
from gpumon_replay.analysis.observer import Observer
from gpumon_replay.bundle.recording import Recording
from gpumon_replay.engine.trial import ReplayContext, Trial
from gpumon_replay.engine.variation import Invoke, Variation

MAX_TRIALS = 200
# Rows run along the first dimension, or along the second where time comes first.
_ROW_DIMENSIONS = 2
_RESHAPING_CALLS = ("view", "reshape")
_CALLS_WITH_SIZES = (
    "expand",
    "arange",
    "zeros",
    "ones",
    "full",
    "empty",
    "eye",
    "new_zeros",
    "new_ones",
    "new_full",
    "repeat",
)


class RowSubset(Variation):
    """Keeps only `rows` of every input that has `size` rows."""

    def __init__(self, size: int, rows: list[int]) -> None:
        self._size, self._rows = size, rows

    def transform_input(self, values: torch.Tensor) -> torch.Tensor:
        leading_sizes = values.shape[:_ROW_DIMENSIONS]
        if self._size not in leading_sizes:
            return values
        return values.index_select(leading_sizes.index(self._size), torch.tensor(self._rows, device="cpu"))

    def transform_samples(self, samples: list[int]) -> list[int]:
        return [samples[row] for row in self._rows] if len(samples) == self._size else samples

    def run_call(self, site: CallSite, args: list[object], kwargs: dict[str, object], invoke: Invoke) -> object:
        """Rewrites size arguments, since the tape holds a batch size that the job read from a shape as a constant."""
        name = site["target"].rpartition(":")[2]
        if name in _RESHAPING_CALLS and args and isinstance(args[0], torch.Tensor):
            shape = list(args[1]) if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
            sizes = [size for size in shape if type(size) is int]
            if len(sizes) == len(shape):
                args = [args[0], self._rescale_shape(sizes, args[0].numel())]
        elif name in _CALLS_WITH_SIZES:
            args = [self._replace_batch_size(value) for value in args]
        return invoke(args, kwargs)

    def _rescale_shape(self, shape: list[int], element_count: int) -> list[int]:
        multiple_indices = [index for index, size in enumerate(shape) if size > 0 and size % self._size == 0]
        is_valid = math.prod(shape) == element_count or (-1 in shape and shape[0] != self._size)
        if is_valid or not multiple_indices:
            return shape
        index = shape.index(self._size) if self._size in shape else multiple_indices[0]
        return [*shape[:index], shape[index] // self._size * len(self._rows), *shape[index + 1 :]]

    def _replace_batch_size(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return [self._replace_batch_size(item) for item in value]
        return len(self._rows) if type(value) is int and value == self._size else value


class _HostCheckObserver(Observer):
    launches_invalid_ops = False


def minimize_batch(context: ReplayContext) -> MinimizeResult | TaskFailure:
    size = _infer_batch_size(context.recording)
    if size is None:
        return {"reason": "the step's inputs have no rows to drop"}
    baseline = Trial(context, _HostCheckObserver(), Variation()).run()
    if baseline["outcome"] != bundle.REPRODUCED or not (baseline_cause := baseline.get("cause")):
        return {"reason": "the fault did not come again"}
    trial_count, last_cause, expected_signature = 0, baseline_cause, _get_signature(baseline_cause)

    def is_failing(rows: list[int]) -> bool:
        nonlocal trial_count, last_cause
        trial_count += 1
        result = Trial(context, _HostCheckObserver(), RowSubset(size, rows)).run()
        cause = result.get("cause")
        if result["outcome"] != bundle.REPRODUCED or not cause or _get_signature(cause) != expected_signature:
            return False
        last_cause = cause
        return True

    rows = _reduce_rows(list(range(size)), lambda rows: trial_count < MAX_TRIALS and is_failing(rows))
    batches = set(map(tuple, _get_sample_lists(context.recording)))
    # With several micro-batches, a row is a different sample in each.
    samples = RowSubset(size, rows).transform_samples(list(*batches)) if len(batches) == 1 else None
    samples = [last_cause["sample"]] if len(rows) == 1 and last_cause["sample"] is not None else samples
    return {
        "size": size,
        "rows": rows,
        "samples": samples,
        "trials": trial_count,
        "complete": trial_count < MAX_TRIALS,
        "cause": last_cause,
    }


def _reduce_rows(rows: list[int], is_failing: Callable[[list[int]], bool]) -> list[int]:
    """Delta debugging: no single row can be dropped from the result."""
    chunk_count = 2
    while len(rows) > 1:
        chunks = [
            rows[index * len(rows) // chunk_count : (index + 1) * len(rows) // chunk_count]
            for index in range(chunk_count)
        ]
        complements = [
            [row for other in chunks if other is not chunk for row in other] for chunk in chunks if chunk_count > 2
        ]
        if chunk := next(filter(is_failing, chunks), None):
            rows, chunk_count = chunk, 2
        elif complement := next(filter(is_failing, complements), None):
            rows, chunk_count = complement, chunk_count - 1
        elif chunk_count < len(rows):
            chunk_count = min(2 * chunk_count, len(rows))
        else:
            break
    return rows


def _get_signature(cause: ReplayFinding) -> tuple[object, ...]:
    """Identifies a fault, because a single row can fail differently, as in a standard deviation or a batch norm."""
    return cause["kind"], cause["op"], cause["module"], cause["frames"]


def _infer_batch_size(recording: Recording) -> int | None:
    """Returns the DataLoader's batch size, or else the most common leading size of the inputs."""
    sizes = [len(samples) for samples in _get_sample_lists(recording)]
    inputs = [
        record
        for record in _iterate_step_records(recording)
        if record["record"] == "tensors" and record["role"] == tape.INPUT
    ]
    shapes = [tensors.Spec(*spec).shape for record in inputs for spec in record["specs"]]
    leading_sizes = [
        shape[index]
        for index in range(_ROW_DIMENSIONS)
        for shape in shapes
        if len(shape) > index and shape[index] not in shape[:index]
    ]
    counts = collections.Counter(size for size in sizes or leading_sizes if size > 1)
    return max(counts, key=counts.__getitem__, default=None)


def _get_sample_lists(recording: Recording) -> list[list[int]]:
    records = _iterate_step_records(recording)
    return [record["samples"] for record in records if record["record"] == "batch" and record["samples"]]


def _iterate_step_records(recording: Recording) -> Iterator[TapeRecord]:
    return (record for segment in recording.plan_replay().step_segments for record in segment["records"])
