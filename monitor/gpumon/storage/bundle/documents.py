"""The schemas of a bundle's stacks.json, environment.json and cuda.json."""

from typing import NotRequired, TypedDict

from gpumon.state.records import CudaState, Frame, NvmlReading, ThreadDetails


class SavedThread(ThreadDetails):
    thread: str
    # Older bundles have None for an empty stack.
    frames: list[Frame] | None


class StackSnapshot(TypedDict):
    """The threads of one process at one time. stacks.json is a list of these."""

    pid: int
    # Absent from older bundles, and if `core` is true.
    process: NotRequired[str]
    time: float
    threads: list[SavedThread]
    # True if `gpumon add-core` added it.
    core: NotRequired[bool]
    # The files of which this process loaded another version than the one in sources.json.
    changed_files: NotRequired[list[str]]


class EnvironmentDocument(TypedDict, total=False):
    command: list[str] | None
    host: str | None
    light: bool | None
    python: str | None
    python_version: str | None
    stdlib: str | None
    folder: str | None
    # The process id, event type and step of the incident that the bundle was saved for.
    subject: list[str | int | None] | None
    platform: str
    versions: dict[str, str]
    variables: dict[str, str]
    # True in a copy that `gpumon share` made.
    shared: bool


class CudaDocument(TypedDict, total=False):
    torch: CudaState | None
    cards_without_kernels: list[str]
    nvml: NvmlReading | None
    # gpumon does not read these back, because the events have the same readings.
    history: object
    xid: object
