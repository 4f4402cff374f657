"""Formats the results of --source, --minimize and --export as labelled lines under the verdict."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpumon_hooks.formats.replay_protocol import EditStatus, ExportResult, MinimizeResult, SourceResult, ToolResult

_MAX_LISTED = 16


def format_results(results: Mapping[str, ToolResult]) -> Iterator[tuple[str, str]]:
    """`results` is keyed as in the output of `--json`: "source", "minimized" and "exported"."""
    for name, result in results.items():
        if "edits" in result:
            yield from (("source", text) for text in _format_source_result(result))
        elif "rows" in result:
            yield "fewest", _format_minimize_result(result)
        elif "script" in result:
            yield "export", _format_export_result(result)
        elif name == "minimized":
            yield "fewest", f"not found: {result['reason']}"
        else:
            yield "export", f"nothing was written: {result['reason']}"


def _format_source_result(source: SourceResult) -> Iterator[str]:
    applied = [format_edit_location(edit) for edit in source["edits"] if not edit["obstacle"]]
    if source["fault_gone"] is not None and applied:
        outcome = "the fault is gone" if source["fault_gone"] else "the step still fails"
        yield f"{outcome} with the edit{'s' * (len(applied) > 1)} at {_format_list(applied)}"
    elif not source["edits"]:
        yield "no edit to the step's code was found"
    skipped = [edit for edit in source["edits"] if edit["obstacle"]]
    yield from (f"{format_edit_location(edit)} was not applied: {edit['obstacle']}" for edit in skipped[:_MAX_LISTED])


def _format_minimize_result(result: MinimizeResult) -> str:
    rows, plural = result["rows"], "s" * (len(result["rows"]) > 1)
    samples = f" (sample{plural} {_format_list(result['samples'])} of the dataset)" if result["samples"] else ""
    limit = "" if result["complete"] else f"; the search stopped after {result['trials']} trials"
    count_text = f"{len(rows)} of {result['size']} rows still fail{'s' * (not plural)}"
    return f"{count_text}: row{plural} {_format_list(rows)}{samples}{limit}"


def _format_export_result(result: ExportResult) -> str:
    outcome = f"ends with {result['error']}" if result["error"] else "did not fail when it was tried"
    return f"{shlex.quote(result['script'])} runs {result['ops']} op{'s' * (result['ops'] > 1)} and {outcome}"


def format_edit_location(edit: EditStatus) -> str:
    return f"{Path(edit['file']).name}:{edit['line']}"


def _format_list(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:_MAX_LISTED])) + ", ..." * (len(items) > _MAX_LISTED)
