"""The JSON request that the monitor writes for the replay child, and the results that the child writes back.

The result types are final, so that a test for a key narrows their union. The hooks do not import this module.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict, final

if TYPE_CHECKING:
    from gpumon_hooks.formats.frames import Frame


class ReplayFinding(TypedDict):
    """The cause that a replay traced the fault to."""

    kind: str
    # None for the kind "exception", which keeps the monitor's summary.
    summary: str | None
    evidence: list[str]
    advice: str | None
    op: str | None
    module: str | None
    sample: int | None
    # The index of the op, invalid input or invalid distribution. It is the same in every replay of the step.
    event_index: int | None
    frames: list[Frame]


class SourceEdit(TypedDict):
    """The edited version of a recorded source file."""

    path: str
    text: str
    recorded_text: str


class RowSelection(TypedDict):
    """The indices of the rows to keep, in a batch of `size` rows."""

    size: int
    rows: list[int]


class TaskOptions(TypedDict, total=False):
    # Absent for a plain replay.
    task: Literal["minimize", "debug", "export", "run_script"]
    # By recorded file name.
    source: dict[str, SourceEdit] | None
    rows: RowSelection | None
    # For "debug" and "export".
    cause: ReplayFinding
    # For "export".
    output_directory: str
    # For "run_script".
    script: str


class ReplayOptions(TaskOptions):
    device: str | None
    # The path of a checkpoint.
    weights: str | None
    # The major and minor version of the Python that recorded the tape.
    python_version: str


class ReplayRequest(ReplayOptions):
    """Each of these fields is an absolute file path. The child writes to the last three."""

    bundle: str
    cloudpickle: str
    result: str
    crash: str
    withheld: str


class MachineInfo(TypedDict):
    versions: dict[str, str]
    # The result of `properties.get_cuda_state`.
    cuda: Mapping[str, object]


class EditStatus(TypedDict):
    file: str
    line: int
    # The reason that the edit was not applied, or None if it was applied.
    obstacle: str | None


@final
class ReplayResult(TypedDict):
    """The result of a plain replay. The optional fields are absent if the step could not be started."""

    # None in the provisional result that the child saves before a call that may kill it.
    outcome: str | None
    reason: str | None
    # The type name of the unexpected exception, if `reason` reports one.
    error_type: NotRequired[str | None]
    # Whether the losses and gradients equal the job's bit for bit.
    exact: NotRequired[bool | None]
    weights: NotRequired[str]
    device: NotRequired[str]
    machine: NotRequired[MachineInfo]
    cause: NotRequired[ReplayFinding | None]
    edits: NotRequired[list[EditStatus]]


@final
class BadInputResult(TypedDict):
    bad_input: str


@final
class TaskFailure(TypedDict):
    reason: str


@final
class DebugResult(TypedDict):
    stopped: bool


@final
class SourceResult(TypedDict):
    """The `source` object of `gpumon replay --json`."""

    # None if the replay is inconclusive.
    fault_gone: bool | None
    edits: list[EditStatus]


@final
class MinimizeResult(TypedDict):
    """The `minimized` object of `gpumon replay --json`."""

    size: int
    rows: list[int]
    samples: list[int] | None
    trials: int
    # False if the search reached its trial limit.
    complete: bool
    # The finding for `rows`. The monitor removes it before printing the result.
    cause: NotRequired[ReplayFinding]


@final
class ExportedFiles(TypedDict):
    """The number of ops in the exported script, and of tensors in the file beside it."""

    ops: int
    tensors: int


@final
class ExportResult(TypedDict):
    """The `exported` object of `gpumon replay --json`."""

    ops: int
    tensors: int
    script: str
    # The last error line that the script printed, or None if it exited with status 0.
    error: str | None


type ChildResult = ReplayResult | BadInputResult | TaskFailure | DebugResult | MinimizeResult | ExportedFiles
type ToolResult = SourceResult | MinimizeResult | ExportResult | TaskFailure
type SaveResult = Callable[[ReplayResult], None]
