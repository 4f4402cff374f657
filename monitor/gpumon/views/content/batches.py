"""The input tensors of the last steps, with invalid elements highlighted."""

from __future__ import annotations

import cmath
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumon.state.verdict import Finding
from gpumon.storage.bundle.tensor_values import StoredTensor
from gpumon.views.content import formatting
from gpumon.views.content.blocks import Block, Cell, Column, Heading, Listing, Table, make_note
from gpumon.views.sources.source import Source
from gpumon.views.styled import BOLD, DIM, FAULT, WARN, Line, join_parts, make_line, make_span, make_status_span

_MAX_TENSORS, _MAX_GRIDS = 12, 4
_GRID_ROWS, _GRID_COLUMNS, _CONTEXT_CELLS = 6, 12, 2
# Larger tensors are still checked for NaN, but computing their minimum and maximum would be too slow.
_MAX_SCANNED_ELEMENTS = 1 << 17
# These match replay's messages for an invalid index or probability, and for an invalid distribution parameter.
_REJECTED_VALUE_PATTERN = re.compile(r"was given (?:the \w+ )?(\S+) at element \[([\d, ]+)\] of (\d+(?: x \d+)*)")
_INVALID_PARAMETER_PATTERN = re.compile(r"(\S+) is .*?(?: at element \[([\d, ]+)\] of [\d x]+)?; it must satisfy")


class _Highlight(NamedTuple):
    """An element to highlight. `flat_index` is in row-major order."""

    flat_index: int
    tone: str
    description: str


def build_blocks(source: Source, role: str, empty_message: str) -> Iterator[Block]:
    """Yields the tensors that have `role`: the failing step in detail, then a summary of each earlier step."""
    stored = [tensor for tensor in source.get_evidence().load_tensors() if tensor.role == role]
    if not stored:
        yield make_note(empty_message)
    newest_first = sorted(stored, key=lambda tensor: (not tensor.is_in_failing_step, -tensor.step))
    for (step, is_failing), group in itertools.groupby(newest_first, lambda item: (item.step, item.is_in_failing_step)):
        highlighted = [(tensor, _find_highlight(tensor, source.cause)) for tensor in _deduplicate_tensors(group)]
        highlighted.sort(key=lambda pair: _get_priority(pair[0], pair[1], source.cause), reverse=True)
        yield Heading(f"Step {step:,}", "the failing step" if is_failing and source.cause else "")
        grids = highlighted[:_MAX_GRIDS] if is_failing else [pair for pair in highlighted[:1] if pair[1]]
        for tensor, highlight in grids:
            yield Listing(
                [
                    _format_title(tensor),
                    join_parts(
                        [
                            _format_value_range(tensor),
                            highlight and make_status_span(highlight.tone, highlight.description),
                        ]
                    ),
                ]
            )
            yield from [_build_grid(tensor, highlight, source.cause)] if tensor.element_count > 1 else []
        if remaining := highlighted[len(grids) : _MAX_TENSORS]:
            rows = [
                [
                    _format_title(tensor),
                    make_status_span(highlight.tone, highlight.description)
                    if highlight
                    else _format_value_range(tensor),
                ]
                for tensor, highlight in remaining
            ]
            yield Table([Column("", 30, flexible=True), Column("", 16, flexible=True)], rows)
        if len(highlighted) > _MAX_TENSORS:
            yield make_note(f"and {len(highlighted) - _MAX_TENSORS} more")


def _get_priority(tensor: StoredTensor, highlight: _Highlight | None, cause: Finding | None) -> tuple[bool, ...]:
    has_blamed_sample = cause is not None and cause.sample in _get_sample_indices(tensor)
    return (
        highlight is not None and highlight.tone == FAULT,
        highlight is not None,
        has_blamed_sample,
        tensor.name is not None,
    )


def _deduplicate_tensors(tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
    """Removes duplicates, because the tape stores one copy of a tensor for each use."""
    unique: dict[tuple[object, ...], StoredTensor] = {}
    for tensor in tensors:
        unique.setdefault((tensor.name, tensor.spec.dtype, *tensor.spec.shape, tensor.checksum), tensor)
    return list(unique.values())


def _format_title(tensor: StoredTensor) -> Line:
    location = formatting.format_call_site(tensor.frames)
    name = tensor.name or (f"input at {location}" if location else "input")
    description = f"  {tensor.spec.dtype} {list(tensor.spec.shape)}" + (
        f"  {location}" if tensor.name and location else ""
    )
    return make_line(make_span(name, BOLD), make_span(description, DIM))


def _format_value_range(tensor: StoredTensor) -> str:
    if tensor.element_count <= 1:
        return "".join(map(_format_value, tensor.read_values(0, 1))) or "empty"
    nonfinite_count = tensor.nonfinite.total
    if (
        tensor.element_count > _MAX_SCANNED_ELEMENTS
        or tensor.spec.dtype == "complex64"
        or nonfinite_count == tensor.element_count
    ):
        return "" if nonfinite_count else "all finite"
    values = tensor.read_values(0, tensor.element_count)
    finite = list(filter(math.isfinite, values)) if nonfinite_count else values
    return f"{_format_value(min(finite))} to {_format_value(max(finite))}"


def _find_highlight(tensor: StoredTensor, cause: Finding | None) -> _Highlight | None:
    shape, (nonfinite_count, first_index) = tensor.spec.shape, tensor.nonfinite
    if cause and tensor.is_in_failing_step and (flat_index := _find_rejected_element(tensor, cause)) is not None:
        return _Highlight(
            flat_index, FAULT, cause.summary + (f", at {_format_index(flat_index, shape)}" if shape else "")
        )
    if first_index is None:
        return None
    samples = _get_sample_indices(tensor)
    if cause and cause.sample in samples:  # Prefer the row of the blamed sample to other non-finite rows.
        row_length = tensor.element_count // len(samples)
        start = samples.index(cause.sample) * row_length
        nonfinite_indices = (
            index
            for index, value in enumerate(tensor.read_values(start, row_length), start)
            if not cmath.isfinite(value)
        )
        first_index = next(nonfinite_indices, first_index)
    value = tensor.read_values(first_index, 1)[0]
    may_be_mask = value == -math.inf and not (cause and cause.kind == "nonfinite-data")
    description = (
        f"{nonfinite_count:,} of {tensor.element_count:,} not finite: "
        f"{_format_value(value)} at {_format_index(first_index, shape)}"
    )
    return (
        _Highlight(first_index, WARN, f"{description}, perhaps a mask")
        if may_be_mask
        else _Highlight(first_index, FAULT, description)
    )


def _find_rejected_element(tensor: StoredTensor, cause: Finding) -> int | None:
    """Returns the flat index of the value that an op rejected, or None if `tensor` does not hold it.

    The value must be at the reported element or in the row of the blamed sample.
    """
    parameter_match = next(filter(None, map(_INVALID_PARAMETER_PATTERN.match, cause.evidence)), None)
    if parameter_match and parameter_match[1] == tensor.name:
        flat_index = _ravel_index(_parse_integers(parameter_match[2] or ""), tensor.spec.shape)
        return flat_index if flat_index < tensor.element_count else None
    value_match = next(filter(None, map(_REJECTED_VALUE_PATTERN.search, cause.evidence)), None)
    if value_match is None or not tensor.element_count:
        return None
    element, shape = map(_parse_integers, value_match.group(2, 3))
    start, count = 0, 0
    if math.prod(shape) == tensor.element_count:
        start, count = _ravel_index(element, shape), 1
    elif cause.sample in (samples := _get_sample_indices(tensor)):
        count = tensor.element_count // len(samples)
        start = samples.index(cause.sample) * count
    values = enumerate(tensor.read_values(start, min(count, _MAX_SCANNED_ELEMENTS)), start)
    return next(
        (
            index
            for index, value in values
            if value_match[1] == (f"{value:.6g}" if type(value) is float else str(value))
        ),
        None,
    )


def _parse_integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _ravel_index(element: Sequence[int], shape: Sequence[int]) -> int:
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(element))


def _get_sample_indices(tensor: StoredTensor) -> Sequence[int | None]:
    """Returns the dataset index of each row, or an empty list if the rows do not map one-to-one to samples."""
    shape = tensor.spec.shape
    return tensor.samples if tensor.samples and shape and shape[0] == len(tensor.samples) else []


def _build_grid(tensor: StoredTensor, highlight: _Highlight | None, cause: Finding | None) -> Table:
    """Builds a table of the elements around `highlight`. Rows are dimension 0; the other dimensions are flattened."""
    shape, samples = tensor.spec.shape, _get_sample_indices(tensor)
    height = shape[0] if len(shape) > 1 or samples else 1
    row_shape = shape[1:] if len(shape) > 1 or samples else shape
    width = math.prod(row_shape)
    blamed_row = (
        samples.index(cause.sample) if cause and cause.sample in samples and tensor.is_in_failing_step else None
    )
    row, column = divmod(highlight.flat_index, width) if highlight else (blamed_row or 0, 0)
    top, left = (
        max(0, min(row - _CONTEXT_CELLS, height - _GRID_ROWS)),
        max(0, min(column - _CONTEXT_CELLS, width - _GRID_COLUMNS // 2)),
    )
    column_range = range(left, min(width, left + _GRID_COLUMNS))
    columns = [
        Column("", align_right=True),
        *([Column("sample", align_right=True)] if samples else []),
        *(
            Column(_format_index(index, row_shape), align_right=True, drop=max(0, index - column))
            for index in column_range
        ),
    ]
    rows: list[list[Cell]] = []
    for index in range(top, min(height, top + _GRID_ROWS)):
        cells: list[Cell] = [make_span(f"[{index}]" if row_shape is not shape else "", DIM)]
        if samples:
            cells.append(
                make_span(f"▶ {samples[index]}", f"{FAULT} {BOLD}")
                if index == blamed_row
                else make_span(str(samples[index]), DIM)
            )
        for flat_index, value in enumerate(
            tensor.read_values(index * width + left, len(column_range)), index * width + left
        ):
            is_highlighted = highlight is not None and (flat_index == highlight.flat_index or not cmath.isfinite(value))
            cells.append(
                make_span(f"»{_format_value(value)}«", f"{highlight.tone} {BOLD} marked")
                if highlight and is_highlighted
                else _format_value(value)
            )
        rows.append(cells)
    return Table(columns, rows)


def _format_index(flat_index: int, shape: Sequence[int]) -> str:
    return (
        str([flat_index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)])
        if shape
        else "value"
    )


def _format_value(value: object) -> str:
    return (
        formatting.format_number(value)
        if isinstance(value, float)
        else f"{value:.3g}"
        if isinstance(value, complex)
        else str(value)
    )
