"""The source text in a bundle, and the lines that a verdict quotes."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

from gpumon.errors import DECODING_ERRORS
from gpumon.forensics import pruning
from gpumon.forensics.tape_export import ExportedTape
from gpumon.redaction import pickled_text
from gpumon.redaction.masker import Masker
from gpumon.state.process import Process
from gpumon.state.run import RunState
from gpumon.state.source_files import read_source, read_stored_sources
from gpumon.state.verdict import UNSEEN_PREFIX, Finding, Verdict
from gpumon.storage.bundle.documents import StackSnapshot
from gpumon.storage.mmap_logs import Record
from gpumon_hooks.formats import frames
from gpumon_hooks.formats.sources import CHANGED

if TYPE_CHECKING:
    from gpumon.storage.bundle.reader import Bundle

_MAX_QUOTE_LENGTH = 300
# The most lines that a view shows on each side of the cause's line.
_CONTEXT_LINES = 7
# The limit for scanning imported files that are not in the bundle, but whose literals the job may have printed or
# stored.
_MAX_SCANNED_BYTES = 1 << 20


class Sources:
    def __init__(self, catalogue: Iterable[Record]) -> None:
        # By path, the text as the failing process loaded it, or CHANGED.
        self.texts: dict[str, str] = {item["file"]: item["text"] for item in catalogue if item["record"] == "source"}

    def quote_findings(self, verdict: Verdict) -> Verdict:
        """Quotes from `texts` alone. `load_files` adds the files that are not on the tape."""
        for finding in verdict.get_findings():
            if text := self.texts.get(finding.file or ""):
                quote_finding(finding, text)
        return verdict

    def load_files(self, verdict: Verdict, state: RunState, default_process: Process | None, masker: Masker) -> None:
        """Quotes each finding as its own process loaded the file, and passes the user's source to `masker`."""
        processes = {process.pid: process for process in state.processes.values()}
        processes |= {default_process.pid: default_process} if default_process else {}
        texts: list[tuple[Finding, str | None]] = []
        for finding in verdict.get_findings():
            process = processes.get(finding.pid or 0, default_process)
            if process is None or not finding.file or not finding.line:
                continue
            text = self.texts.get(finding.file) if process is default_process else None
            texts.append((finding, text := read_source(process, finding.file) if text is None else text))
            if text is not None and frames.get_owner(finding.file, process.start["stdlib"]) == frames.USER:
                # Two processes may have loaded different versions. The views show the cause's.
                is_cause = finding is verdict.cause
                self.texts[finding.file] = text if is_cause else self.texts.get(finding.file, text)
        directories = {process.start.get("source_directory") for process in state.processes.values()}
        stored = (text for path in filter(None, directories) for text in read_stored_sources(path, _MAX_SCANNED_BYTES))
        masker.learn_sources({*self.texts.values(), *stored})
        for finding, text in texts:
            quote_finding(finding, text)

    def mark_other_versions(self, stacks: list[StackSnapshot], state: RunState, process_id: str | None) -> None:
        """Sets `changed_files` in the snapshots of other processes to the files that differ from `texts`.

        `texts` has the versions that `process_id` loaded.
        """
        for snapshot in stacks:
            if snapshot["process"] != process_id:
                process = state.processes[snapshot["process"]]
                files = {
                    frame[0] for thread in snapshot["threads"] for frame in thread["frames"] or ()
                } & self.texts.keys()
                if changed_files := sorted(file for file in files if read_source(process, file) != self.texts[file]):
                    snapshot["changed_files"] = changed_files

    def prune_texts(self, verdict: Verdict, stacks: list[StackSnapshot], tape: ExportedTape | None) -> dict[str, str]:
        """Returns `texts` with only the files and statements that the verdict, the stacks or the tape refer to."""
        line_numbers: dict[str, set[int]] = collections.defaultdict(set)
        for file, line_number in _find_references(verdict, stacks, tape):
            line_numbers[file].add(line_number)
        # A pickled code object contains its file's path and its qualified name.
        names: dict[str, set[str]] = collections.defaultdict(set)
        for data in tape.pickles.values() if tape else ():
            with contextlib.suppress(LookupError, ValueError):
                strings = {text.decode() for text in pickled_text.find_strings(data) if not text.is_bytes}
                for file in strings & self.texts.keys():
                    names[file] |= strings
        return {
            file: pruning.prune_source(text, line_numbers[file], names[file])
            for file, text in self.texts.items()
            if file in line_numbers or file in names
        }


def merge_sources(bundles: Iterable[Bundle]) -> dict[str, str]:
    """Each node's bundle has its own statements of a file. Where the versions differ, the first bundle's is kept."""
    texts: dict[str, str] = {}
    for bundle in bundles:
        for file, text in bundle.read_sources().items():
            texts[file] = pruning.merge_pruned(texts.get(file, text), text)
    return texts


def quote_finding(finding: Finding, text: str | None) -> None:
    """Sets `finding.source` from the `text` of its file, or adds evidence that the file has changed."""
    if not finding.file or not finding.line:
        return
    finding.source = quote_line(text.split("\n"), finding.line) if text else None
    note = (
        f"{UNSEEN_PREFIX}the source line, because {PurePath(finding.file).name} has changed since the process started"
    )
    if text == CHANGED and note not in finding.evidence:
        finding.evidence.append(note)


def quote_line(lines: list[str], line_number: int) -> str | None:
    line = lines[line_number - 1].strip() if 0 < line_number <= len(lines) else ""
    return line[:_MAX_QUOTE_LENGTH] if line and not pruning.PLACEHOLDER.match(line) else None


def _find_references(
    verdict: Verdict, stacks: list[StackSnapshot], tape: ExportedTape | None
) -> Iterator[tuple[str, int]]:
    for finding in verdict.get_findings():
        if finding.file and finding.line:
            margin = _CONTEXT_LINES if finding is verdict.cause else 0
            yield from ((finding.file, finding.line + offset) for offset in range(-margin, margin + 1))
    threads = [thread for snapshot in stacks for thread in snapshot["threads"]]
    yield from ((frame[0], frame[1] or 0) for thread in threads for frame in thread["frames"] or ())
    for site in tape.content["sites"] if tape else ():
        with contextlib.suppress(*DECODING_ERRORS):  # Native code can corrupt the tape.
            yield from ((str(frame[0]), int(frame[1] or 0)) for frame in site["frames"])
