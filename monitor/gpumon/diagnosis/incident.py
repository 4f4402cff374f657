"""An error in a run, before it is classified as the cause, a consequence or a warning."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import TypedDict, Unpack, cast

from gpumon.state.events import Disposition, Event, ExceptionEvent, LogFields, ReportEvent, is_event
from gpumon.state.process import Process
from gpumon.state.records import FailureContext, Frame, JsonFloat
from gpumon.state.verdict import Finding


class Severity(enum.Enum):
    FAILURE = enum.auto()
    # A failure if it caused the job to fail, and otherwise a warning.
    SUSPECT = enum.auto()
    WARNING = enum.auto()


class Fault(FailureContext, total=False):
    """The failure that replay should reproduce. It is stored in tape.json."""

    kind: str
    python_version: str | None
    # For an exception: the types in its chain, and the rule that matched an asynchronous CUDA error.
    exceptions: list[str]
    rule: str
    # For a signal.
    signal: int | None
    line: int | None
    # For a non-finite update.
    losses: list[JsonFloat]
    checksum: int | None
    is_skipped: bool


def create_fault(kind: str, context: FailureContext) -> Fault:
    return cast(Fault, {**context, "kind": kind})


class FindingFields(TypedDict, total=False):
    """The keyword arguments of `create_finding`."""

    evidence: list[str]
    advice: str | None
    module: str | None
    step: int | None
    sample: int | None
    thread: str | None
    rule: str | None
    log_line: int | None


@dataclasses.dataclass
class Incident:
    time: float
    severity: Severity
    finding: Finding
    process: Process | None = None
    event: Event | None = None
    # The failure that replay should reproduce, and its tape. None if nothing was recorded.
    fault: Fault | None = None
    # The immediate consequences in the same process.
    consequences: list[Finding] = dataclasses.field(default_factory=list)
    # The inputs of the rules: the error's type and message, its stack, and the signal that ended the process.
    text: str = ""
    stack: Sequence[Frame] = ()
    signal: int | None = None
    # The value of `finding.kind` before any rule was applied.
    original_kind: str = dataclasses.field(init=False)
    # The original error, if a rule has replaced `finding` with the underlying cause.
    symptom: Finding | None = None

    def __post_init__(self) -> None:
        self.original_kind = self.finding.kind

    @property
    def event_type(self) -> str | None:
        return self.event["type"] if self.event else None

    @property
    def exception(self) -> ExceptionEvent | None:
        return self.event if is_event(self.event, ExceptionEvent) else None

    @property
    def disposition(self) -> Disposition | None:
        return self.exception["fate"] if self.exception else None

    @property
    def log_fields(self) -> LogFields:
        """The fields are absent unless the incident was parsed from a text log."""
        return self.event if is_event(self.event, ReportEvent) else self.exception or LogFields()


def create_finding(
    process: Process, kind: str, summary: str, stack: Sequence[Frame] = (), **fields: Unpack[FindingFields]
) -> Finding:
    finding = Finding(kind, summary, pid=process.pid or None, rank=process.rank, **fields)
    finding.set_location(stack, process.start["stdlib"])
    return finding
