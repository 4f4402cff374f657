"""Replays a bundle, and returns its verdict with what the replay found."""

from __future__ import annotations

import dataclasses
import errno
import functools
import os
import re
import shutil
import sys
import threading
from pathlib import Path

from gpumon.diagnosis import catalogue
from gpumon.diagnosis.updates import NONFINITE_SCAN_PREFIX
from gpumon.errors import BadInput
from gpumon.forensics.sources import quote_finding
from gpumon.probes import crash_dump
from gpumon.redaction.masker import Masker
from gpumon.replay import child
from gpumon.replay.differences import list_differences
from gpumon.state.verdict import Finding, Replay, Verdict
from gpumon.storage.bundle.reader import Bundle
from gpumon.util import units
from gpumon_hooks.formats import bundle as members
from gpumon_hooks.formats import frames
from gpumon_hooks.formats.replay_protocol import (
    MachineInfo,
    ReplayFinding,
    ReplayOptions,
    ReplayResult,
    SourceEdit,
    TaskOptions,
)
from gpumon_hooks.formats.tape_records import TapeFault

_EARLIER_PREFIX = "earlier, "
# For each Python version that is no longer supported, the last gpumon release that runs on it.
_LAST_RELEASE_BY_PYTHON = {"3.10": "0.1.0", "3.11": "0.1.0"}
_NO_TAPE_REASONS = {"shared": "this is a shared copy, without batches or weights", "light": "the job ran with --light"}
# The errors with which the kernel denies an operation of native code in the sandbox.
_DENIAL_PATTERN = re.compile("|".join(map(os.strerror, (errno.EROFS, errno.EACCES, errno.ENETUNREACH))))
_COMPARISONS = {
    (members.REPRODUCED, members.REPRODUCED): "fails on both: the fault is in the code or the data",
    (
        members.REPRODUCED,
        members.CLEAN,
    ): "fails only on the GPU: suspect a kernel, a library, precision or the hardware",
    (members.CLEAN, members.REPRODUCED): "fails only on the CPU: the fault depends on the device's arithmetic",
    (members.CLEAN, members.CLEAN): "fails on neither: suspect a race, the hardware, or something outside the step",
}


@dataclasses.dataclass(frozen=True)
class ReplaySettings:
    device: str | None = None
    python: str | None = None
    trust: bool = False
    weights: Path | None = None
    # Whether this process has just written the bundle, which is then trusted without verifying its digests.
    is_just_written: bool = False
    timeout: float | None = None
    cancel: threading.Event = dataclasses.field(default_factory=threading.Event)


class Replayer:
    def __init__(self, path: Path, request: ReplaySettings) -> None:
        self.bundle, self._request = Bundle(path), request
        with self.bundle.guard_decoding():
            self.environment = dict(self.bundle.read_json(members.ENVIRONMENT))
        # The result of the last replay.
        self.result: ReplayResult | None = None

    @functools.cached_property
    def python(self) -> str:
        """Raises BadInput unless the bundle's code may be run."""
        path, request = self.bundle.path, self._request
        distrust_reason = None if request.is_just_written else self.bundle.get_distrust_reason()
        if distrust_reason and not request.trust:
            raise BadInput(
                f"{path} {distrust_reason}, and replay runs the code in it; add --trust if you trust its author"
            )
        return _select_python(request.python, None if distrust_reason else self.environment.get("python"))

    @functools.cached_property
    def _fault(self) -> TapeFault:
        with self.bundle.guard_decoding():
            fault: TapeFault = self.bundle.read_json(members.TAPE)["fault"]
            return {**fault}  # Raises here if the stored value is not an object.

    @property
    def _python_version(self) -> str:
        """The major and minor version of the Python that recorded the tape."""
        return str(self._fault.get("python_version")).rpartition(".")[0]

    def run_task(self, task_options: TaskOptions) -> child.ProcessResult:
        request = self._request
        options: ReplayOptions = {
            **task_options,
            "device": request.device,
            "weights": str(request.weights.absolute()) if request.weights else None,
            "python_version": self._python_version,
        }
        # Recovery removes a scratch directory inside the run directory if the monitor is killed.
        scratch_parent = self.bundle.path.parent if request.is_just_written else None
        process_result = child.run_child(
            self.bundle.path, self.python, options, request.timeout, request.cancel, scratch_parent
        )
        if process_result.result and "bad_input" in process_result.result:
            raise BadInput(process_result.result["bad_input"])
        return process_result

    def replay(self, edited: dict[str, SourceEdit] | None = None) -> Verdict:
        bundle, environment, verdict = self.bundle, self.environment, self.bundle.read_verdict()
        if environment.get("light") or members.TAPE not in bundle:
            reasons = (reason for flag, reason in _NO_TAPE_REASONS.items() if environment.get(flag))
            reason = next(reasons, "no torch call of the failing step was recorded")
            verdict.replay = Replay(members.UNAVAILABLE, reason)
            return verdict
        if release := _LAST_RELEASE_BY_PYTHON.get(self._python_version):
            reason = (
                f"it was recorded on Python {self._python_version}: gpumon {release} is the release that replays it"
            )
            verdict.replay = Replay(members.UNAVAILABLE, reason)
            return verdict
        bundle.verify_members(members.TAPE, members.SOURCES)  # The child reads them without the monitor's size limits.
        process_result = self.run_task({"source": edited})
        with bundle.guard_decoding():
            result = self.result = _resolve_result(process_result, self._fault, environment["stdlib"], self._request)
            assert result["outcome"] is not None
            verdict.replay = Replay(
                result["outcome"], result["reason"], result.get("exact"), result.get("weights"), result.get("device")
            )
            _add_withheld(verdict.replay, process_result.withheld, result.get("error_type"), is_edited=bool(edited))
            if "machine" in result:
                recorded_machine = MachineInfo(
                    versions=environment["versions"], cuda=bundle.read_json(members.CUDA)["torch"] or {}
                )
                verdict.replay.differences = list_differences(recorded_machine, result["machine"])
            if (replay_finding := result.get("cause")) and verdict.cause is not None:
                sources = bundle.read_json(members.SOURCES) | {
                    edit["path"]: edit["text"] for edit in (edited or {}).values()
                }
                _merge_finding(verdict, verdict.cause, replay_finding, environment["stdlib"], sources)
        return Masker().mask_verdict(verdict)


def replay_bundle(path: Path, request: ReplaySettings) -> Verdict:
    return Replayer(path, request).replay()


def replay_on_both_devices(path: Path, request: ReplaySettings) -> Verdict:
    """Replays on both devices. Returns the GPU's verdict, or the CPU's if only the CPU reproduces the fault."""
    verdict, cpu_verdict = (
        replay_bundle(path, dataclasses.replace(request, device=device)) for device in ("cuda", "cpu")
    )
    assert verdict.replay is not None and cpu_verdict.replay is not None
    gpu, cpu = verdict.replay, cpu_verdict.replay
    if members.REPRODUCED == cpu.outcome != gpu.outcome:
        verdict = cpu_verdict
    assert verdict.replay is not None
    verdict.replay.comparison = compare_outcomes(gpu, cpu)
    return verdict


def compare_outcomes(gpu: Replay, cpu: Replay) -> str:
    outcomes_text = "; ".join(
        f"on the {name}, {replay.outcome}" + (f" ({replay.reason})" if replay.reason else "")
        for name, replay in (("GPU", gpu), ("CPU", cpu))
    )
    return _COMPARISONS.get((gpu.outcome, cpu.outcome), f"no conclusion: {outcomes_text}")


def _select_python(requested_python: str | None, job_python: str | None) -> str:
    if requested_python is None:
        return job_python if job_python and os.access(job_python, os.X_OK) else sys.executable
    if (executable := shutil.which(requested_python)) is None:
        raise BadInput(f"cannot run {requested_python}: no such command")
    return os.path.abspath(executable)


def _resolve_result(
    process_result: child.ProcessResult, fault: TapeFault, stdlib: str, request: ReplaySettings
) -> ReplayResult:
    """Returns the child's result, with an outcome derived from its exit status if it did not save one."""
    result: ReplayResult = {"outcome": None, "reason": None}
    if process_result.result and "outcome" in process_result.result:
        result = process_result.result
    if result["outcome"]:
        return result
    if process_result.status is None:
        reason = (
            "it was interrupted"
            if request.cancel.is_set()
            else f"it took over {request.timeout:g} s: run gpumon replay"
        )
        return {**result, "outcome": members.UNAVAILABLE, "reason": reason}
    if process_result.status >= 0:
        last_line = next(reversed(process_result.output.strip().splitlines()), "no output")
        return {**result, "outcome": members.UNAVAILABLE, "reason": f"the replay could not run: {last_line[:300]}"}
    thread = crash_dump.get_crashed_thread(crash_dump.parse_dump(process_result.crash_text))
    blamed_frame = frames.find_blamed(thread["frames"], stdlib) if thread else None
    # A crash inside torch itself has no line here: the job's own line is on the tape, not on the stack.
    if (
        -process_result.status == fault.get("signal")
        and process_result.result
        and (blamed_frame is None or fault["line"] in (None, blamed_frame[1]))
    ):
        return {**result, "outcome": members.REPRODUCED}
    return {
        **result,
        "outcome": members.DIVERGED,
        "reason": f"the replay was {units.describe_exit_status(process_result.status)}",
    }


def _add_withheld(replay: Replay, withheld: list[str], error_type: str | None, is_edited: bool) -> None:
    """An outcome that differs from the job's may be caused by the sandbox, unless an edit explains a clean step."""
    replay.withheld = list(withheld)
    reason = replay.reason or "the step did not fail"
    if replay.outcome == members.DIVERGED and error_type != "OperationWithheld":
        replay.withheld += [f"an operation in native code ({denial})" for denial in _DENIAL_PATTERN.findall(reason)[:1]]
    if replay.withheld and (replay.outcome == members.DIVERGED or (replay.outcome == members.CLEAN and not is_edited)):
        replay.outcome, replay.reason = members.UNAVAILABLE, f"with its side effects withheld, {reason}"


def _merge_finding(
    verdict: Verdict, job_finding: Finding, replay_finding: ReplayFinding, stdlib: str, sources: dict[str, str]
) -> None:
    """Merges `replay_finding` into `verdict`, whose cause as reported by the job is `job_finding`."""
    if replay_finding["kind"] == "exception":
        job_finding.op, job_finding.module = replay_finding["op"], replay_finding["module"]
        job_finding.evidence += [line for line in replay_finding["evidence"] if line not in job_finding.evidence]
        if job_finding.file is None:  # An asynchronous device error reached the job too late to identify the line.
            _set_location(job_finding, replay_finding, stdlib, sources)
        return
    cause = Finding(
        replay_finding["kind"],
        replay_finding["summary"] or job_finding.summary,
        replay_finding["evidence"],
        replay_finding["advice"],
        op=replay_finding["op"],
        module=replay_finding["module"],
        sample=replay_finding["sample"],
        rule=replay_finding["kind"] if replay_finding["kind"] in catalogue.RULES else None,
        step=job_finding.step,
        pid=job_finding.pid,
        rank=job_finding.rank,
        thread=job_finding.thread,
    )
    _set_location(cause, replay_finding, stdlib, sources)
    cause.evidence += [line for line in job_finding.evidence if line.startswith(("the same in ", "the kernel "))]
    if cause.kind == "nonfinite-data":
        _add_data_evidence(verdict, job_finding, cause)
    # The job's exception is kept as a consequence. A finding of an earlier replay or of the finite check is dropped.
    if job_finding.kind == "exception" or re.match(r"\w*(?:Error|Exception)\b", job_finding.summary):
        verdict.consequences.insert(0, dataclasses.replace(job_finding, kind="exception"))
    verdict.cause = cause


def _add_data_evidence(verdict: Verdict, job_finding: Finding, cause: Finding) -> None:
    """The data is the cause, so the job's earlier warnings about non-finite data become evidence."""
    data_warnings = [warning for warning in verdict.warnings if warning.kind == "nonfinite-data"]
    verdict.warnings = [warning for warning in verdict.warnings if warning not in data_warnings]
    cause.evidence += [f"{_EARLIER_PREFIX}{warning.summary}" for warning in data_warnings]
    cause.evidence += [
        line for line in job_finding.evidence if line.startswith((_EARLIER_PREFIX, NONFINITE_SCAN_PREFIX))
    ]
    if any(line.startswith(_EARLIER_PREFIX) for line in cause.evidence):
        cause.advice = "fix what the environment returns, or check it before it goes into the buffer"


def _set_location(finding: Finding, replay_finding: ReplayFinding, stdlib: str, sources: dict[str, str]) -> None:
    finding.set_location(replay_finding["frames"], stdlib)
    quote_finding(finding, sources.get(finding.file or ""))
