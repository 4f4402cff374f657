"""The event schema: one TypedDict for each event type. `validation.py` checks untrusted events against it.

To add an event, define it here, add it to `HookEvent` or `MonitorEvent`, and list its fields in
`forensics/shared_fields.py`. `Process` keeps the latest event of any type that it does not handle specially.

Events stay JSON values, so a tuple type describes a fixed-length array that may be a list at run time. A field is
`NotRequired` if some senders, older bundles or shared copies lack it. Unknown fields are preserved.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, NotRequired, TypedDict, TypeGuard, cast, get_args

from msgspec import Meta

from gpumon.state.records import (
    ChainLink,
    Collective,
    CrashDump,
    CudaState,
    FailureContext,
    Frame,
    HostReading,
    LayerRow,
    LoggedAssertion,
    LogHint,
    NvmlReading,
    ProcessSample,
    Progress,
    Resources,
    SlurmJob,
    Statistics,
    StepRow,
    ThreadStack,
    UpdateFacts,
)

# Bundles store these values. `gpumon_hooks.formats.events` has a constant for each one that the hooks send.
Disposition = Literal[
    "ended its process",
    "ended its thread",
    "ended a notebook cell, or a `with gpumon.watch()` block",
    "was being handled when the process exited",
    "is a call of sys.exit with a failing status",
    "was passed to another process",
    "made a queue drop a message",
    "was printed",
]
Occasion = Literal["stalled", "called", "raised", "left"]

# A `Finding` or a `Verdict` as JSON. Their `from_json` methods parse it.
JsonObject = dict[str, object]


class BaseEvent(TypedDict):
    time: float
    # Set when the events of several nodes are merged.
    node: NotRequired[str]


class ProcessEvent(BaseEvent):
    # The id of the process, which is unique in the run.
    process: str


class LogFields(TypedDict, total=False):
    """The extra fields of an event that `gpumon explain` has parsed from a text log."""

    log: str
    log_line: int
    stream: str
    # Whether the job continued after the error.
    went_on: bool
    evidence: list[str]
    assertion: LoggedAssertion


# Sent by the hooks.


class HelloEvent(ProcessEvent):
    """Tests the connection. It is not stored."""

    type: Literal["hello"]


class OnCallEvent(ProcessEvent):
    """The monitor sends a byte on this connection whenever a process fails. It is not stored."""

    type: Literal["on_call"]


class SharedMemoryEvent(ProcessEvent):
    """Carries the descriptor of a staging buffer. It is not stored."""

    type: Literal["shared_memory"]
    name: str


class UnsupportedPythonEvent(ProcessEvent):
    """The only event of an interpreter that is too old for the hooks. It is stored as an `UncheckedEvent`."""

    type: Literal["unsupported_python"]
    version: str
    has_torch: bool


class ProcessStartEvent(ProcessEvent):
    type: Literal["process_start"]
    # 0 if a text log does not show it.
    pid: int
    parent_pid: int | None
    command: list[str]
    python: NotRequired[str | None]
    python_version: str | None
    stdlib: str
    # The working directory.
    folder: str
    rank: int | None
    # False if the process is observed only from outside.
    hooked: NotRequired[bool]
    start_method: NotRequired[str | None]
    # The id that the process had before its hooks loaded.
    supersedes: NotRequired[str | None]
    # `gpumon_hooks.formats.sources` describes these two.
    interpreter_start: NotRequired[float | None]
    source_directory: NotRequired[str | None]


class ProcessRoleEvent(ProcessEvent):
    type: Literal["process_role"]
    role: str
    start_method: NotRequired[str | None]
    parent_pid: NotRequired[int | None]
    # Only from a text log, if a launcher names the process by its local rank.
    local_rank: NotRequired[int | None]


class ProcessExitEvent(ProcessEvent):
    type: Literal["process_exit"]
    # The number of events that the hooks could not send.
    dropped: int
    # True if the hooks were uninstalled and the process continues.
    detached: NotRequired[bool]


class RankEvent(ProcessEvent):
    """The process has joined a process group."""

    type: Literal["rank"]
    rank: int
    size: int
    # The store's port or file, which distinguishes the groups of one job.
    world: str
    backend: str
    restarts: int
    # True if it joined before the hooks loaded, so that its step numbers differ from those of its peers.
    is_late: NotRequired[bool]


class PositionEvent(ProcessEvent):
    """The progress of a rank."""

    type: Literal["position"]
    occasion: Occasion
    step: int
    phase: str
    frames: list[Frame]
    # By process group, the number of collectives started.
    counts: dict[str, int]
    recent: list[Collective]
    # Each item is a step, and the number of batches drawn per step from that step on.
    paces: list[tuple[int, int]]


class CrashLogEvent(ProcessEvent):
    """The file that the job's own faulthandler writes to, and its size at that time."""

    type: Literal["crash_log"]
    path: str
    offset: int


class ChildReapedEvent(ProcessEvent):
    type: Literal["child_reaped"]
    pid: int
    status: int


class SignalSentEvent(ProcessEvent):
    type: Literal["signal_sent"]
    pid: int
    signal: int


class ThreadStartEvent(ProcessEvent):
    type: Literal["thread_start"]
    thread: str
    ident: int
    tid: NotRequired[int | None]


class ThreadEndEvent(ProcessEvent):
    type: Literal["thread_end"]
    thread: str
    ident: int


class StacksEvent(ProcessEvent):
    type: Literal["stacks"]
    threads: list[ThreadStack]
    # True if the monitor read them for a hang, a snapshot or a core file.
    is_evidence: NotRequired[bool]


class EnvironmentEvent(ProcessEvent):
    """Replaces the earlier event with the same `name`. The monitor keeps only the variables that a bundle may hold."""

    type: Literal["environment"]
    name: str
    variables: dict[str, str]


class TorchEvent(ProcessEvent):
    type: Literal["torch"]
    versions: dict[str, str]
    cuda: CudaState


class TapeStartEvent(ProcessEvent):
    type: Literal["tape_start"]
    tape: str
    thread: str
    ident: int


class StepsEvent(ProcessEvent):
    type: Literal["steps"]
    optimizer: str
    rows: Annotated[list[StepRow], Meta(min_length=1)]


class LayersEvent(ProcessEvent):
    type: Literal["layers"]
    model: str
    step: int
    rows: list[LayerRow]


class DistributionEvent(ProcessEvent):
    type: Literal["distribution"]
    name: str
    frames: list[Frame]
    step: int
    parameters: dict[str, Statistics]
    entropy: NotRequired[Statistics | None]


class ExceptionEvent(ProcessEvent, LogFields):
    type: Literal["exception"]
    fate: Disposition
    # None if a text log does not show it.
    thread: str | None
    # The last exception raised comes first.
    chain: Annotated[list[ChainLink], Meta(min_length=1)]
    # The other threads.
    stacks: list[ThreadStack]
    scene: FailureContext | None
    resources: NotRequired[Resources | None]


class NonfiniteEvent(ProcessEvent):
    type: Literal["nonfinite"]
    stage: Literal["forward", "backward", "update"]
    # False if the optimizer skipped the update.
    applied: bool
    thread: str
    frames: list[Frame]
    stacks: list[ThreadStack]
    scene: FailureContext
    facts: UpdateFacts


class BadEnvironmentEvent(ProcessEvent):
    """A Gymnasium environment returned a non-finite reward or observation."""

    type: Literal["bad_environment"]
    name: str
    step: int
    field: str
    value: str
    frames: list[Frame]


class AllocationFailure(TypedDict):
    """The allocator's state at a failed allocation, from the hooks or the error's text. Sizes are in bytes."""

    time: float
    device: int
    requested: int
    limit: int
    free: int
    allocated: int
    reserved: int
    # Each item is a step, and the memory allocated at its end.
    history: list[tuple[int, int]]


class GpuOomEvent(ProcessEvent, AllocationFailure):
    """An allocation failed, whether or not the job catches the error."""

    type: Literal["gpu_oom"]
    step: int
    frames: list[Frame]


class NoticeEvent(ProcessEvent):
    type: Literal["notice"]
    text: str


class UncheckedEvent(BaseEvent):
    """A fallback: what gpumon does not check in this run, and why."""

    type: Literal["unchecked"]
    process: NotRequired[str]
    text: str
    # True if it may concern only a helper process.
    is_optional: NotRequired[bool]


class InternalErrorEvent(ProcessEvent):
    type: Literal["internal_error"]
    text: str
    # True if the monitor rejected a packet from this process.
    is_refusal: NotRequired[bool]


# Created by the monitor.


class JobStartEvent(BaseEvent):
    type: Literal["job_start"]
    command: list[str]
    pid: int
    host: str
    light: NotRequired[bool]
    attached: NotRequired[bool]
    # True if a worker of the job started the monitor.
    hosted: NotRequired[bool]
    variables: NotRequired[dict[str, str]]
    # The time at which the scheduler will end the job.
    deadline: NotRequired[float | None]
    slurm: NotRequired[SlurmJob | None]
    # The seconds that were subtracted from this node's times when the nodes were merged.
    skew: NotRequired[float]
    # Only from text logs: True, their hints, and every rank that they mention.
    log: NotRequired[bool]
    hints: NotRequired[list[LogHint]]
    ranks: NotRequired[list[int]]


class JobEndEvent(BaseEvent):
    type: Literal["job_end"]
    # Negative for a signal, and None if it is unknown.
    status: int | None
    # True if a later command closed the run, because its monitor was killed.
    recovered: NotRequired[bool]
    detached: NotRequired[bool]


class JobSignalEvent(BaseEvent):
    type: Literal["job_signal"]
    signal: int
    by_gpumon: NotRequired[bool]


class ProcessEndEvent(ProcessEvent):
    type: Literal["process_end"]
    status: int | None
    crash: CrashDump | None
    progress: Progress | None
    # True if it called exec.
    replaced: NotRequired[bool]
    # The last stacks that it sent, and their age in seconds.
    stacks: NotRequired[list[ThreadStack]]
    stacks_age: NotRequired[float | None]
    # The last dump in the file of its `CrashLogEvent`.
    logged_crash: NotRequired[CrashDump | None]
    resources: NotRequired[Resources | None]


class MachineEvent(BaseEvent):
    type: Literal["machine"]
    host: HostReading
    gpus: NvmlReading
    processes: list[ProcessSample]


class InjectionEvent(BaseEvent):
    """`gpumon attach` stopped process `pid` for `pause` seconds to load the hooks."""

    type: Literal["injection"]
    pid: int
    pause: float | None


class XidEvent(BaseEvent, LogFields):
    type: Literal["gpu_event"]
    uuid: str | None
    xid: int


class AlertEvent(BaseEvent):
    """An early warning or a stall. If `withdrawn`, it has no finding, and ends the earlier alert with its `key`."""

    type: Literal["alert"]
    key: str
    finding: JsonObject | None
    withdrawn: bool


class HangEvent(ProcessEvent):
    """The stacks precede it, as `StacksEvent`s."""

    type: Literal["hang"]
    finding: JsonObject
    followers: list[JsonObject]
    # The time of the death that left the job waiting.
    after: float | None


class HangEndEvent(ProcessEvent):
    type: Literal["hang_end"]


class ReplayedAloneEvent(ProcessEvent):
    type: Literal["replayed_alone"]
    # Whether this rank's own step produces the non-finite gradients that all ranks share.
    fails: bool


class VerdictEvent(BaseEvent):
    type: Literal["verdict"]
    verdict: JsonObject
    bundle: str | None
    final: bool


class ReportEvent(ProcessEvent, LogFields):
    """A line of a text log that is not a traceback: an exit status, or a message of a kernel or a scheduler."""

    type: Literal["report"]
    text: str
    status: int | None
    frames: list[Frame]


HookEvent = (
    HelloEvent
    | OnCallEvent
    | SharedMemoryEvent
    | UnsupportedPythonEvent
    | ProcessStartEvent
    | ProcessRoleEvent
    | ProcessExitEvent
    | RankEvent
    | PositionEvent
    | CrashLogEvent
    | ChildReapedEvent
    | SignalSentEvent
    | ThreadStartEvent
    | ThreadEndEvent
    | StacksEvent
    | EnvironmentEvent
    | TorchEvent
    | TapeStartEvent
    | StepsEvent
    | LayersEvent
    | DistributionEvent
    | ExceptionEvent
    | NonfiniteEvent
    | BadEnvironmentEvent
    | GpuOomEvent
    | NoticeEvent
    | UncheckedEvent
    | InternalErrorEvent
)
MonitorEvent = (
    JobStartEvent
    | JobEndEvent
    | JobSignalEvent
    | ProcessEndEvent
    | MachineEvent
    | InjectionEvent
    | XidEvent
    | AlertEvent
    | HangEvent
    | HangEndEvent
    | ReplayedAloneEvent
    | VerdictEvent
    | ReportEvent
)
Event = HookEvent | MonitorEvent
# `Process.incidents` keeps every event of these types.
IncidentEvent = (
    ExceptionEvent | NonfiniteEvent | HangEvent | GpuOomEvent | BadEnvironmentEvent | NoticeEvent | InternalErrorEvent
)

# By record class, the value of its `type` field.
TYPE_NAMES: dict[type, str] = {record: get_args(record.__annotations__["type"])[0] for record in get_args(Event)}
_INCIDENT_TYPE_NAMES = frozenset(TYPE_NAMES[record] for record in get_args(IncidentEvent))


def is_event[E: Event](event: Event | None, record: type[E]) -> TypeGuard[E]:
    return event is not None and event["type"] == TYPE_NAMES[record]


def is_incident(event: Event) -> TypeGuard[IncidentEvent]:
    return event["type"] in _INCIDENT_TYPE_NAMES


def get_process_id(event: Event) -> str:
    """Returns an empty string if `event` is not about a process."""
    return str(event.get("process", ""))


def merge_fields[R: Mapping[str, object]](record: R, fields: Mapping[str, object]) -> R:
    """Returns `record | fields`. mypy rejects that expression if `fields` is a TypedDict with only some of the keys."""
    return cast(R, {**record, **fields})
