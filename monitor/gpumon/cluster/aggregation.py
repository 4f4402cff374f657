"""Merges the nodes' bundles into the job's bundle. Any node may run the merge, as may a later `gpumon show`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import IO, TypedDict

from gpumon.cluster import merging
from gpumon.errors import BadInput
from gpumon.forensics import bundle_writer, recovery
from gpumon.forensics.examiner import Report
from gpumon.forensics.sources import Sources
from gpumon.redaction.masker import Masker
from gpumon.state.events import Event
from gpumon.state.run import RunState
from gpumon.state.verdict import Verdict
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.journal import JournalWriter, read_last_verdict
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.run_directory import RunDirectory, prune_healthy_runs
from gpumon_hooks.formats import bundle as members

_LOCK_TIMEOUT_SECONDS, _POLL_SECONDS = 30.0, 0.1
# The merge regenerates these members instead of copying them from a node's bundle.
_JOB_LEVEL_MEMBERS = (
    members.MANIFEST,
    members.VERDICT,
    members.EVENTS,
    members.STACKS,
    members.OUTPUT,
    members.SOURCES,
)


class _MergeProgress(TypedDict):
    # Maps each node's name to the modification time of its bundle.
    parts: dict[str, int]
    ended: list[str]
    is_over: bool


def aggregate_nodes(job_directory: RunDirectory, masker: Masker | None = None) -> Report | None:
    """Return the job's report for the nodes' current records. Concurrent callers share a single merge."""
    with contextlib.suppress(OSError, BadInput), _acquire_lock(job_directory):
        for node in job_directory.list_nodes():
            if node.is_unfinished() and not node.is_live():
                recovery.recover_run(node)
        while (progress := _read_merge_progress(job_directory)) != job_directory.read_metadata().get("gathered"):
            _merge_nodes(
                job_directory, progress, (masker or Masker()).load_fingerprints(job_directory.get_fingerprint_paths())
            )
    if (event := read_last_verdict(job_directory.journal_path)) is None:
        return None
    return Report(Verdict.from_json(event["verdict"]), job_directory.bundle_path if event["bundle"] else None)


def _acquire_lock(job_directory: RunDirectory) -> IO[bytes]:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return job_directory.acquire_lock()
        time.sleep(_POLL_SECONDS)
    return job_directory.acquire_lock()


def _read_merge_progress(job_directory: RunDirectory) -> _MergeProgress:
    """Return the inputs of a merge. The nodes of a healthy job are merged only once, after the last has ended."""
    nodes = {
        node.path.name: (node, metadata) for node in job_directory.list_nodes() if (metadata := node.read_metadata())
    }
    bundle_times = {
        name: node.bundle_path.stat().st_mtime_ns for name, (node, _) in nodes.items() if node.bundle_path.exists()
    }
    ended_nodes = [name for name, (_, metadata) in nodes.items() if "ended" in metadata]
    is_over = len(ended_nodes) == len(nodes)
    return {"parts": bundle_times, "ended": ended_nodes if bundle_times or is_over else [], "is_over": is_over}


def _merge_nodes(job_directory: RunDirectory, progress: _MergeProgress, masker: Masker) -> None:
    node_bundles = {
        node.path.name: Bundle(node.bundle_path)
        for node in job_directory.list_nodes()
        if node.path.name in progress["parts"]
    }
    report, state = Report(Verdict()), RunState()
    if node_bundles or progress["is_over"]:
        merged = merging.merge_node_events(
            _read_node_events(job_directory, node_bundles, progress["ended"]), list(node_bundles.values())
        )
        report, state = _save_merged_bundle(job_directory, merged, node_bundles.values(), masker), merged.state
    if report.bundle is None and any(job_directory.read_metadata().get("gathered", {}).get("parts", ())):
        job_directory.bundle_path.unlink(missing_ok=True)  # A hang has been withdrawn.
    with contextlib.closing(JournalWriter(job_directory.journal_path, RunState())) as journal:
        journal.append(report.to_event(final=progress["is_over"]))
    if not progress["is_over"]:
        job_directory.update_metadata(gathered=progress)
        return
    cause = report.verdict.cause
    job_metadata = {"status": state.job_status, "healthy": cause is None, "cause": cause and cause.summary}
    obsolete_bundles = node_bundles if report.bundle else {}  # Each node's bundle holds a copy of the weights.
    retained_times = {
        name: modification_time for name, modification_time in progress["parts"].items() if name not in obsolete_bundles
    }
    job_directory.update_metadata(
        gathered=progress | {"parts": retained_times}, ended=state.end and state.end["time"], **job_metadata
    )
    for node_bundle in obsolete_bundles.values():
        node_bundle.path.unlink(missing_ok=True)
    prune_healthy_runs(job_directory.path.parent)


def _read_node_events(
    job_directory: RunDirectory, node_bundles: dict[str, Bundle], ended_nodes: list[str]
) -> dict[str, list[Event]]:
    """Prefer an ended node's bundle to its journal, since its monitor masked it with that node's secrets."""
    nodes: dict[str, list[Event]] = {}
    for node in job_directory.list_nodes():
        name = node.path.name
        nodes |= merging.group_events_by_node(
            merging.read_events(node_bundles[name] if name in node_bundles and name in ended_nodes else node), name
        )
    return nodes


def _save_merged_bundle(
    job_directory: RunDirectory, merged: merging.MergedRun, node_bundles: Iterable[Bundle], masker: Masker
) -> Report:
    if merged.cause is None:
        return Report(masker.mask_verdict(merged.verdict))
    sources, principal = Sources([]), merged.principal_bundle
    sources.texts |= merged.sources
    verdict = masker.mask_verdict(sources.quote_findings(merged.verdict))
    evidence = bundle_writer.Evidence(
        merged.state, verdict, merged.cause, MmapLogs(job_directory.mmap_log_directory), sources, merged.output, 0
    )
    is_trusted = principal is None or principal.get_distrust_reason() is None
    bundle_writer.save_merged_bundle(
        job_directory.bundle_path, evidence, masker, dict(_iterate_copied_members(principal, node_bundles)), is_trusted
    )
    return Report(verdict, job_directory.bundle_path)


def _iterate_copied_members(
    principal: Bundle | None, node_bundles: Iterable[Bundle]
) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield the bundle members to copy: the tape and weights of `principal`, and every rank's inputs."""
    for node_bundle in node_bundles:
        for name in node_bundle.get_member_sizes():
            if name.startswith(members.RANKS) or (node_bundle is principal and name not in _JOB_LEVEL_MEMBERS):
                yield name, node_bundle.read_chunks(name)
