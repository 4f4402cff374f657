"""Python and native stacks, with local variables where they were captured."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from gpumon.forensics import pruning
from gpumon.state.events import ExceptionEvent, NonfiniteEvent, is_event
from gpumon.state.process import Process
from gpumon.state.records import NativeFrame, ThreadStack
from gpumon.state.source_files import get_line
from gpumon.storage.bundle.documents import SavedThread, StackSnapshot
from gpumon.views.content import code, formatting, workers
from gpumon.views.content.blocks import Block, Heading, Listing, make_note
from gpumon.views.sources.source import Source
from gpumon.views.styled import BOLD, DIM, Line, make_line, make_span
from gpumon_hooks.formats import frames, sources

Thread = ThreadStack | SavedThread
# Returns the text of a source file, sources.CHANGED, or None.
TextGetter = Callable[[str], str | None]

_MAX_SNAPSHOTS, _MAX_THREADS, _MAX_LOCALS, _MAX_NATIVE_FRAMES = 16, 12, 24, 40
_MAX_VALUE_LENGTH = 200


def build_blocks(source: Source) -> Iterator[Block]:
    """Yields the stack snapshots, starting with those of the blamed process."""
    evidence, blamed_pid = source.get_evidence(), source.cause.pid if source.cause else None
    snapshots = sorted(evidence.stacks, key=lambda snapshot: (snapshot["pid"] != blamed_pid, snapshot["time"]))
    if not snapshots:
        yield make_note("No stack was recorded.")
    for snapshot in snapshots[:_MAX_SNAPSHOTS]:
        yield from build_snapshot_blocks(snapshot, source)
    if len(snapshots) > _MAX_SNAPSHOTS:
        yield make_note(f"and {len(snapshots) - _MAX_SNAPSHOTS} more, in the bundle's stacks.json")


def is_process_snapshot(snapshot: StackSnapshot, process: Process) -> bool:
    """Compares process ids, because pids repeat across nodes. Older bundles store only the pid."""
    return bool(snapshot["process"] == process.id if "process" in snapshot else snapshot["pid"] == process.pid)


def build_snapshot_blocks(snapshot: StackSnapshot, source: Source) -> Iterator[Block]:
    evidence = source.get_evidence()
    process = next(
        (candidate for candidate in source.state.processes.values() if is_process_snapshot(snapshot, candidate)), None
    )
    incidents = process.incidents if process else []
    incident = next((event for event in incidents if event["time"] == snapshot["time"]), None)
    trigger = "the bad update" if is_event(incident, NonfiniteEvent) else None
    if is_event(incident, ExceptionEvent):
        trigger = incident["chain"][0]["type"]
    yield Heading(
        f"{workers.get_process_title(process)}, pid {snapshot['pid']}" if process else f"pid {snapshot['pid']}",
        f"at {formatting.format_clock_time(snapshot['time'])}" + (f", on {trigger}" if trigger else ""),
    )
    texts = evidence.files | dict.fromkeys(snapshot.get("changed_files", ()), sources.CHANGED)
    yield from build_thread_blocks(snapshot["threads"], texts.get, process.start["stdlib"] if process else None)


def build_thread_blocks(threads: Sequence[Thread], get_text: TextGetter, stdlib: str | None) -> Iterator[Block]:
    """Yields a listing for each group of threads that have identical frames and locals."""
    groups: dict[str, list[Thread]] = {}
    for thread in sorted(threads, key=lambda thread: not thread.get("current")):
        groups.setdefault(repr([thread.get(part) for part in ("frames", "native", "locals")]), []).append(thread)
    for first, *rest in list(groups.values())[:_MAX_THREADS]:
        flags = {
            "crashed": first.get("current"),
            "holds the GIL": first.get("holds_gil"),
            f"and {len(rest)} like it": rest,
        }
        annotation = ", ".join(["innermost last", *(flag for flag, applies in flags.items() if applies)])
        title = make_line(
            make_span(f"thread {first['thread'].removeprefix('thread ')}", BOLD), make_span(f"  {annotation}", DIM)
        )
        yield Listing(
            [
                title,
                *_format_python_stack(first, get_text, stdlib or frames.STDLIB),
                *_format_native_stack(first.get("native") or []),
            ]
        )
    if len(groups) > _MAX_THREADS:
        yield make_note(f"and {len(groups) - _MAX_THREADS} more threads")


def _format_python_stack(thread: Thread, get_text: TextGetter, stdlib: str) -> Iterator[Line]:
    stack = thread.get("frames") or []
    if not stack:
        yield [make_span("  no Python frame", DIM)]
    pairs = zip(stack, itertools.chain(thread.get("locals") or (), itertools.repeat(None)), strict=False)
    for (file, line_number, function), repeats in itertools.groupby(
        pairs, key=lambda pair: (pair[0][0], pair[0][1], pair[0][2])
    ):
        *outer_repeats, (_, variables) = repeats
        is_user_code = frames.get_owner(file, stdlib) == frames.USER
        short_path = (
            formatting.format_location(file, None)
            if is_user_code
            else file.rpartition("-packages/")[2].removeprefix(f"{stdlib}/")
        )
        repeat_suffix = f"  x{len(outer_repeats) + 1}" if outer_repeats else ""
        yield make_line(
            make_span(f"  {short_path}:{line_number}", BOLD if is_user_code else DIM),
            make_span(f" in {function}{repeat_suffix}", "" if is_user_code else DIM),
        )
        text = get_text(file) if is_user_code else None
        if text == sources.CHANGED:
            yield [make_span("      the file has changed during the run", DIM)]
        elif (source_line := get_line(text, line_number).strip()[:_MAX_VALUE_LENGTH]) and not pruning.PLACEHOLDER.match(
            source_line
        ):
            yield make_line("      ", code.highlight_source(source_line)[0])
        yield from _format_locals(variables or {})


def _format_locals(variables: dict[str, str]) -> Iterator[Line]:
    for name, value in list(variables.items())[:_MAX_LOCALS]:
        yield make_line(
            make_span("      │ ", "rule"),
            make_span(name, "sand"),
            make_span(" = ", DIM),
            " ".join(value[:_MAX_VALUE_LENGTH].split()),
        )
    if len(variables) > _MAX_LOCALS:
        yield make_line(make_span("      │ ", "rule"), make_span(f"and {len(variables) - _MAX_LOCALS} more", DIM))


def _format_native_stack(stack: Sequence[NativeFrame]) -> Iterator[Line]:
    if stack:
        truncation_note = (
            f", the innermost {_MAX_NATIVE_FRAMES} of {len(stack)}" if len(stack) > _MAX_NATIVE_FRAMES else ""
        )
        yield [make_span(f"  native frames{truncation_note}", BOLD)]
    for file, line_number, symbol in stack[-_MAX_NATIVE_FRAMES:]:
        yield make_line(
            f"    {symbol[:_MAX_VALUE_LENGTH]}",
            make_span(f"  {formatting.format_location(file, line_number or None)}" if file else "", DIM),
        )
