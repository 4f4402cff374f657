"""Diagnoses a run, and saves its bundle if it has failed."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import re
import time
from pathlib import Path

from gpumon.diagnosis import diagnose
from gpumon.diagnosis.incident import Incident, Severity
from gpumon.errors import DECODING_ERRORS
from gpumon.forensics import bundle_writer
from gpumon.forensics.sources import Sources
from gpumon.redaction.masker import Masker
from gpumon.state.events import VerdictEvent
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding, Verdict
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.overflow import OverflowFile
from gpumon.storage.run_directory import RunDirectory, prune_healthy_runs
from gpumon.storage.workspace import Workspace
from gpumon_hooks.formats import disk_budget

OUTPUT_BYTES = 256 << 10
_DROPPED_EVIDENCE = {
    disk_budget.OUTPUT: "the start of the output log",
    disk_budget.WEIGHTS: "copies of the large weights and optimizer state",
    disk_budget.TAPE: "the recording of steps for replay",
    disk_budget.BUNDLE: "the bundle, until the job ended",
    disk_budget.TENSORS: "the bundle's batches and weights",
}


@dataclasses.dataclass(frozen=True)
class Report:
    verdict: Verdict
    bundle: Path | None = None
    cause: Incident | None = None
    is_warning: bool = False

    def to_event(self, final: bool) -> VerdictEvent:
        path = str(self.bundle) if self.bundle else None
        return {
            "type": "verdict",
            "time": time.time(),
            "verdict": self.verdict.to_json(),
            "bundle": path,
            "final": final,
        }


class Examiner:
    def __init__(
        self, run: RunDirectory, mmap_logs: MmapLogs, max_weights: int, masker: Masker, is_trusted: bool = True
    ) -> None:
        self._run, self._mmap_logs, self._max_weights = run, mmap_logs, max_weights
        self._masker, self._is_trusted, self._has_saved_hang = masker, is_trusted, False
        # Every warning that `_update_disk_warning` has added. A verdict that replay returns still contains one of them.
        self._disk_warnings: list[Finding] = []

    def examine_run(self, state: RunState) -> Report:
        verdict, cause = diagnose.build_verdict(state, self._read_output())
        if cause is None and self._has_saved_hang:
            self._run.bundle_path.unlink(missing_ok=True)  # The stall has ended.
        self._has_saved_hang = cause is not None and any(finding.kind == "hang" for finding in verdict.get_findings())
        return self.save_bundle(state, verdict, cause)

    def save_snapshot(self, state: RunState, path: Path) -> None:
        """Writes a bundle of a running job to `path`.

        The tape is omitted, because the job overwrites it faster than it can be read.
        """
        verdict, _ = diagnose.build_verdict(state, self._read_output())
        warning = Finding("gpumon", "this is a snapshot of a running job: it holds stacks and history, and no batches")
        verdict.warnings.append(warning)
        trainer = max(state.processes.values(), key=lambda process: process.step_count or 0, default=None)
        incident = Incident(time.time(), Severity.WARNING, warning, trainer)
        self._write_bundle(path, state, verdict, incident)

    def save_bundle(self, state: RunState, verdict: Verdict, cause: Incident | None) -> Report:
        self._update_disk_warning(verdict)
        if cause is None:
            return Report(self._masker.mask_verdict(verdict))
        try:
            self._run.restore()
            verdict = self._write_bundle(self._run.bundle_path, state, verdict, cause)
        except OSError as error:
            verdict.warnings.append(Finding("gpumon", f"the bundle could not be written: {error.strerror}"))
            return Report(
                self._masker.mask_verdict(verdict),
                self._run.bundle_path if self._run.bundle_path.exists() else None,
                cause,
            )
        return Report(verdict, self._run.bundle_path, cause)

    def _write_bundle(self, path: Path, state: RunState, verdict: Verdict, cause: Incident) -> Verdict:
        try:
            sources = Sources(self._mmap_logs.read_catalogue(cause.process.id) if cause.process else [])
        except DECODING_ERRORS:  # Native code can corrupt the mmap logs.
            sources = Sources([])
        verdict = self._masker.mask_verdict(sources.quote_findings(verdict))
        evidence = bundle_writer.Evidence(
            state, verdict, cause, self._mmap_logs, sources, self._read_output(), self._max_weights, self._is_trusted
        )
        return self._save_within_budget(path, evidence)

    def _save_within_budget(self, path: Path, evidence: bundle_writer.Evidence) -> Verdict:
        """Omits the weight snapshots, and then the tape, until the bundle fits on the disk. The mmap logs keep both."""
        tape = evidence.cause.fault.get("tape") if evidence.cause.fault else None
        alternatives = (
            (self._mmap_logs, None),
            (self._mmap_logs.exclude_files(".snapshot"), disk_budget.WEIGHTS),
            (self._mmap_logs.exclude_files(".snapshot", ".segment"), disk_budget.TENSORS),
        )
        for mmap_logs, omitted in alternatives:
            self._update_disk_warning(evidence.verdict, omitted)
            nbytes = mmap_logs.count_tape_bytes(tape) if tape else 0
            if nbytes and not self._ensure_free_space(path, nbytes, is_running=evidence.state.end is None):
                continue
            try:
                return bundle_writer.save_bundle(path, dataclasses.replace(evidence, mmap_logs=mmap_logs), self._masker)
            except OSError as error:  # ENOENT: the job deleted a snapshot to free disk space.
                if not nbytes or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
                    raise
        raise AssertionError("the last alternative has no tape bytes")

    def _ensure_free_space(self, path: Path, nbytes: int, is_running: bool) -> bool:
        """Returns whether `nbytes` fit at `path`.

        A job that has ended needs no reserve, and an earlier bundle may be deleted before its replacement is written.
        """
        directory = str(path.parent)
        if is_running:
            checkpoint_bytes = disk_budget.read_checkpoint_bytes(str(self._mmap_logs.directory))
            return disk_budget.has_room(directory, nbytes, checkpoint_bytes)
        free_bytes = disk_budget.get_free_bytes(directory)
        if path.exists() and free_bytes < nbytes <= free_bytes + path.stat().st_size:
            path.unlink()
        return nbytes <= disk_budget.get_free_bytes(directory)

    def _update_disk_warning(self, verdict: Verdict, omitted: str | None = None) -> None:
        """`omitted` is the kind of evidence that the bundle leaves out."""
        kinds = {omitted, *(path.suffix[1:] for path in self._mmap_logs.list_files("shed.*"))}
        verdict.warnings = [warning for warning in verdict.warnings if warning not in self._disk_warnings]
        if dropped := [text for kind, text in _DROPPED_EVIDENCE.items() if kind in kinds]:
            warning = Finding("gpumon", f"the disk is short of space, so gpumon dropped {'; '.join(dropped)}")
            self._disk_warnings.append(warning)
            verdict.warnings.append(warning)

    def _read_output(self) -> str:
        tail = self._run.read_output_tail(OUTPUT_BYTES)
        # Truncation may have split a secret, whose suffix cannot be recognised, so the first word is dropped.
        return (tail if len(tail) < OUTPUT_BYTES else re.sub(rb"^\S{1,4096}", b"", tail)).decode(errors="replace")


def close_run(run: RunDirectory, workspace: Workspace, state: RunState, report: Report, masker: Masker) -> None:
    """Finalises `run`. The mmap logs are kept if they are the only evidence, so that a later command can retry."""
    cause = report.verdict.cause
    workspace.stop_guard()
    if cause is not None and report.bundle is None:
        return
    workspace.remove()
    with contextlib.suppress(OSError):
        OverflowFile(run.journal_path).remove_reserve()
        ended = state.end["time"] if state.end else None
        run.update_metadata(ended=ended, status=state.job_status, healthy=cause is None, cause=cause and cause.summary)
        run_text = run.journal_path.read_bytes() + run.read_output_tail(OUTPUT_BYTES)
        masker.prune_fingerprints(run.fingerprints_path, run_text.decode(errors="replace"))
        if run.job_directory is None:
            prune_healthy_runs(run.path.parent)
