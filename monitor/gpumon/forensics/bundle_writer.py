"""Builds a bundle from a run's state and its mmap logs, without the help of the process that failed."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import platform
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gpumon.diagnosis.cuda import asserts, setup
from gpumon.diagnosis.incident import Incident
from gpumon.diagnosis.ranks.rank_group import Rank, RankGroup
from gpumon.errors import DECODING_ERRORS
from gpumon.forensics import tape_export
from gpumon.forensics.sources import Sources
from gpumon.redaction.masker import Masker
from gpumon.state.events import EnvironmentEvent, Event, NonfiniteEvent, StacksEvent, TorchEvent, get_process_id
from gpumon.state.process import Process
from gpumon.state.records import DumpedThread, FailureContext, ThreadStack
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding, Verdict
from gpumon.storage.bundle import signing
from gpumon.storage.bundle.documents import CudaDocument, EnvironmentDocument, StackSnapshot
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.util import units
from gpumon.util.files import to_json, to_json_compatible, write_atomically
from gpumon.util.version import __version__
from gpumon_hooks.formats import bundle, events, tape

_GPU_HISTORY_SAMPLES = 60
_MAX_FULL_HISTORIES, _TRUNCATED_STEP_COUNT = 16, 50
_MAX_RANK_INPUT_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class Evidence:
    state: RunState
    verdict: Verdict
    cause: Incident
    mmap_logs: MmapLogs
    sources: Sources
    output: str
    max_weights: int
    is_trusted: bool = True


def save_bundle(path: Path, evidence: Evidence, masker: Masker) -> Verdict:
    """Writes the bundle to `path`. Returns the stored verdict, which has warnings about what the bundle lacks."""
    cause, verdict, exported = evidence.cause, evidence.verdict, None
    warnings = []
    if cause.process is not None and cause.fault is not None:
        fault = cause.fault | {"python_version": cause.process.start["python_version"]}
        try:
            exported = tape_export.export_tape(evidence.mmap_logs, cause.process.id, fault)
        except DECODING_ERRORS:  # Native code that corrupts the job's memory can corrupt the mmap logs too.
            warnings.append(Finding("gpumon", "the tape was damaged, so the bundle holds no batches or weights"))
    evidence.sources.load_files(verdict, evidence.state, cause.process, masker)
    verdict.warnings += [
        warning
        for warning in (*warnings, *_find_weight_warnings(exported, evidence))
        if warning not in verdict.warnings
    ]
    stacks = collect_stack_snapshots(evidence.state)
    evidence.sources.mark_other_versions(stacks, evidence.state, cause.process.id if cause.process else None)
    members = _build_members(
        evidence, exported, stacks, evidence.sources.prune_texts(verdict, stacks, exported), masker
    )
    write_archive(path, itertools.chain(members, _export_rank_inputs(evidence)), evidence.is_trusted)
    return masker.mask_verdict(verdict)


def save_merged_bundle(
    path: Path, evidence: Evidence, masker: Masker, node_members: Mapping[str, Iterable[bytes]], is_trusted: bool
) -> None:
    """Writes the bundle of a multi-node job. `node_members` are copied from the bundles of the nodes."""
    members = _build_members(evidence, None, collect_stack_snapshots(evidence.state), evidence.sources.texts, masker)
    generated = ((name, chunks) for name, chunks in members if name not in node_members)
    write_archive(path, itertools.chain(generated, node_members.items()), is_trusted)


def get_incident_key(cause: Incident) -> list[str | int | None] | None:
    """Returns a key that is equal for two bundles that were saved for the same incident."""
    return [cause.process.id, cause.event_type, cause.finding.step] if cause.process else None


def write_archive(path: Path, members: Iterable[tuple[str, Iterable[bytes]]], is_trusted: bool) -> None:
    """Writes `members` to the archive `path`.

    It is signed only if `is_trusted`, which means that its code is the current user's.
    """
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        digests = {name: _write_member(archive, name, chunks) for name, chunks in members}
        manifest = {"format": bundle.FORMAT, "gpumon": __version__, "created": time.time(), "members": digests}
        signature = signing.sign_manifest(manifest) if is_trusted else None
        _write_member(archive, bundle.MANIFEST, [to_json(manifest | {"signature": signature}, indent=True)])


def _build_members(
    evidence: Evidence,
    exported: tape_export.ExportedTape | None,
    stacks: list[StackSnapshot],
    source_texts: dict[str, str],
    masker: Masker,
) -> Iterator[tuple[str, Iterable[bytes]]]:
    documents = {
        bundle.EVENTS: list(_select_events(evidence)),
        bundle.VERDICT: evidence.verdict.to_json(),
        bundle.STACKS: stacks,
        bundle.ENVIRONMENT: _build_environment(evidence),
        bundle.CUDA: _build_cuda_document(evidence),
        **({bundle.TAPE: exported.content} if exported else {}),
    }
    pickles = exported.pickles if exported else {}
    masker.learn_sources(source_texts.values())
    masker.learn_secrets([documents, pickles, evidence.output])
    for pickle_id, data in pickles.items():
        yield bundle.get_pickle_member(pickle_id), [masker.mask_pickle(data)]
    for name, document in documents.items():
        yield name, [to_json(masker.mask_json(document), indent=name not in (bundle.EVENTS, bundle.TAPE))]
    masked_texts = {masker.mask_text(file): masker.mask_source(text) for file, text in source_texts.items()}
    yield bundle.SOURCES, [to_json(masked_texts, indent=True)]
    yield (
        bundle.OUTPUT,
        [to_json_compatible(masker.mask_text(asserts.collapse_repeated_assertions(evidence.output))).encode()],
    )
    if snapshot := evidence.mmap_logs.read_file(
        evidence.cause.fault.get("memory_snapshot") if evidence.cause.fault else None
    ):
        yield bundle.MEMORY_SNAPSHOT, [snapshot]
    if exported is not None:
        yield from tape_export.build_members(exported)


def _select_events(evidence: Evidence) -> Iterator[Event]:
    """Yields the events to store. In a large job, only the failing rank and the first few keep their full history."""
    rank_processes = [process for process in evidence.state.processes.values() if process.membership]
    rank_processes.sort(key=lambda process: (process is not evidence.cause.process, process.rank))
    truncated_ids = {process.id for process in rank_processes[_MAX_FULL_HISTORIES:]}
    for event in evidence.state.to_events():
        if get_process_id(event) not in truncated_ids:
            yield from [event] if event["type"] != "verdict" else []
        elif event["type"] == "steps":
            yield event | {"rows": event["rows"][-_TRUNCATED_STEP_COUNT:]}
        elif event["type"] not in ("layers", "distribution", "stacks"):
            yield event


def _export_rank_inputs(evidence: Evidence) -> Iterator[tuple[str, Iterable[bytes]]]:
    """Yields the input tensors of each rank that had non-finite values, up to `_MAX_RANK_INPUT_BYTES` in total."""
    bytes_left = _MAX_RANK_INPUT_BYTES
    for rank in RankGroup.from_state(evidence.state, evidence.cause.process, evidence.cause.time).ranks:
        failure_contexts = (event["scene"] for event in rank.process.get_incidents(NonfiniteEvent) if event["applied"])
        exported = None
        with contextlib.suppress(*DECODING_ERRORS):
            exported = tape_export.export_tape(
                evidence.mmap_logs, rank.process.id, next(failure_contexts, FailureContext())
            )
        if exported is not None and tape.INPUT in exported.tensors:
            bytes_left -= sum(extent.nbytes for _, _, extent in exported.tensors[tape.INPUT])
            if bytes_left >= 0:
                yield bundle.get_rank_member(rank.number), exported.iter_safetensors(tape.INPUT)


def _write_member(archive: zipfile.ZipFile, name: str, chunks: Iterable[bytes]) -> str:
    member = zipfile.ZipInfo(name, time.localtime()[:6])
    # Tensors compress poorly, and replay memory-maps them from the archive.
    member.compress_type = zipfile.ZIP_STORED if name.endswith(".safetensors") else zipfile.ZIP_DEFLATED
    digest = hashlib.sha256()
    with archive.open(member, "w", force_zip64=True) as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _find_weight_warnings(exported: tape_export.ExportedTape | None, evidence: Evidence) -> Iterator[Finding]:
    if exported is not None and (missing_bytes := exported.missing_weight_bytes):
        limit = evidence.max_weights
        reason = f"are over --max-weights ({units.format_size(limit)})" if missing_bytes > limit else "were not copied"
        yield Finding(
            "gpumon",
            f"{units.format_size(missing_bytes)} of weights {reason}, so replay uses placeholders, or --weights",
        )
    elif exported is not None and exported.stale_step is not None:
        yield Finding(
            "gpumon", f"the large weights in the bundle are stale: they are those of step {exported.stale_step}"
        )


def collect_stack_snapshots(state: RunState) -> list[StackSnapshot]:
    """Returns the stacks of every thread of each process, at the time of each incident in that process."""
    snapshots: list[StackSnapshot] = [
        {"pid": process.pid, "process": process.id, "time": timestamp, "threads": [{**thread} for thread in threads]}
        for process in state.processes.values()
        for timestamp, threads in _collect_stacks(process)
    ]
    return sorted(snapshots, key=lambda snapshot: snapshot["time"])


def _collect_stacks(process: Process) -> Iterator[tuple[float, list[ThreadStack]]]:
    for event in process.incidents:
        if (event["type"] == "exception" or event["type"] == "nonfinite") and "stacks" in event:
            stack = event["chain"][0]["frames"] if event["type"] == "exception" else event["frames"]
            yield event["time"], [{"thread": event["thread"] or "MainThread", "frames": stack}, *event["stacks"]]
    end, latest = process.end, process.get_latest_event(StacksEvent)
    if latest and (latest.get("is_evidence") or (end and end.get("stacks") and not end["crash"])):
        yield latest["time"], latest["threads"]
    if end and (crash := end["crash"]):
        yield crash.get("time", end["time"]), list(map(_convert_dumped_thread, crash["threads"]))
    if process.membership and (position := Rank(process).position) and position["occasion"] != events.RAISED:
        yield position["time"], [{"thread": "MainThread", "frames": position["frames"]}]


def _convert_dumped_thread(thread: DumpedThread) -> ThreadStack:
    return {
        "thread": hex(thread["ident"]),
        "ident": thread["ident"],
        "current": thread["current"],
        "frames": thread["frames"],
        "native": thread.get("native", []),
    }


def _build_environment(evidence: Evidence) -> EnvironmentDocument:
    process = evidence.cause.process
    node = evidence.state.nodes.get(process.node) if process else None
    job = node.start if node else evidence.state.start
    start, torch = (process.start, process.get_latest_event(TorchEvent)) if process else (None, None)
    variables = dict(job.get("variables", {})) if job else {}
    for event in sorted(process.get_events(EnvironmentEvent) if process else [], key=lambda event: event["time"]):
        variables |= event["variables"]
    return {
        "command": job.get("command") if job else None,
        "host": job.get("host") if job else None,
        "light": job.get("light") if job else None,
        "python": start.get("python") if start else None,
        "python_version": start.get("python_version") if start else None,
        "stdlib": start["stdlib"] if start else None,
        "folder": start["folder"] if start else None,
        "subject": get_incident_key(evidence.cause),
        "platform": platform.platform(),
        "versions": torch["versions"] if torch else {},
        "variables": variables,
    }


def _build_cuda_document(evidence: Evidence) -> CudaDocument:
    state, process = evidence.state, evidence.cause.process
    torch = process.get_latest_event(TorchEvent) if process else None
    samples = [event for event in state.machine_samples if event["time"] <= evidence.cause.time + 5] or list(
        state.machine_samples
    )
    return {
        "torch": torch["cuda"] if torch else None,
        "cards_without_kernels": setup.list_unsupported_gpus(torch["cuda"]["architectures"], torch["cuda"]["devices"])
        if torch
        else [],
        "nvml": samples[-1]["gpus"] if samples else None,
        "history": [
            {"time": event["time"], "devices": event["gpus"]["devices"]} for event in samples[-_GPU_HISTORY_SAMPLES:]
        ],
        "xid": [{"time": event["time"], "uuid": event["uuid"], "xid": event["xid"]} for event in state.gpu_events],
    }
