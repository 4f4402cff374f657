"""The records that are nested in events. `events.py` describes the conventions."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

# JSON has no NaN or infinity, so the hooks send them as text. `float()` accepts both forms.
JsonFloat = float | Literal["nan", "inf", "-inf"]

# File, line number and function. A stack lists the outermost frame first.
Frame = tuple[str, int | None, str]
# Source file or shared library, line number and symbol.
NativeFrame = tuple[str | None, int | None, str]


class ThreadDetails(TypedDict, total=False):
    """The fields of a thread that only a crash dump, a core file or an external stack read provides."""

    # The kernel's thread id, and `threading.get_ident()`.
    tid: int
    ident: int
    # Whether this thread crashed.
    current: bool
    holds_gil: bool
    is_autograd: bool
    is_in_hooks: bool
    native: Sequence[NativeFrame]
    # For each Python frame, the masked text of its variables.
    locals: list[dict[str, str]]


class ThreadStack(ThreadDetails):
    thread: str
    frames: list[Frame]


class DumpedThread(TypedDict):
    """A thread in a faulthandler dump."""

    ident: int
    current: bool
    frames: list[Frame]
    native: NotRequired[list[Frame]]


class CrashDump(TypedDict):
    signal: int
    threads: list[DumpedThread]
    # The C stack, which faulthandler prints from Python 3.14.
    native: NotRequired[list[Frame]]
    # Absent if the dump was parsed from the job's output.
    time: NotRequired[float]


class ChainLink(TypedDict):
    """One exception of a chain."""

    type: str
    message: str
    frames: list[Frame]
    # Whether the next link is its `__cause__`, as opposed to its `__context__`.
    explicit: bool
    log_line: NotRequired[int]


class CudaFork(TypedDict, total=False):
    """How CUDA was first used, and the stacks of that use and of the later fork. Empty in a shared copy."""

    how: str
    used: list[Frame]
    forked: list[Frame]


class FailureContext(TypedDict, total=False):
    """The training state at a failure. It identifies the failing step on the tape."""

    step: int | None
    # Whether the failing thread has trained.
    trained: bool
    # The dataset index that was being fetched.
    sample: int | None
    device_lost: bool
    cuda_fork: CudaFork | None
    # Whether the job updates its weights without an optimizer.
    by_hand: bool
    # The file name of the CUDA allocator's snapshot.
    memory_snapshot: str | None
    # The results of the non-finite scan.
    data: list[str] | None
    # The tape's name, the segment's serial number and the index of the call that raised.
    tape: str | None
    serial: int | None
    call: int | None
    # Only replay reads these: objects that changed after they were recorded, and results that contain NaN.
    outdated: object
    suspects: object


class NonfiniteCount(TypedDict):
    """`bad` of `of` tensors are non-finite. `kind` is "NaN" or "infinite"."""

    bad: int
    of: int
    kind: str


class UpdateFacts(TypedDict):
    optimizer: str
    losses: list[JsonFloat]
    # None if the tensors could no longer be read.
    gradients: NotRequired[NonfiniteCount | None]
    weights: NotRequired[NonfiniteCount | None]
    # Of the gradients' bits. Replay compares it with its own.
    checksum: NotRequired[int]
    # `--on-nan stop` ended the job before the update.
    stopped: NotRequired[bool]
    # The update ran in a CUDA graph.
    captured: NotRequired[bool]
    # The number of consecutive steps that GradScaler skipped, and its last scale.
    skips: NotRequired[int]
    scale: NotRequired[float]


class DescriptorUsage(TypedDict):
    open: int
    limit: int


class DiskSpace(TypedDict):
    path: str
    free: int
    total: int


class MemoryUsage(TypedDict):
    used: int
    limit: int


class Resources(TypedDict, total=False):
    """The machine's resources at a failure."""

    descriptors: DescriptorUsage | None
    shared_memory: DiskSpace | None
    disks: list[DiskSpace] | None
    memory: MemoryUsage | None
    # The kernel's out-of-memory kills around the end of the process.
    oom_kills: int | None


class Progress(TypedDict):
    """The contents of a process's progress file."""

    step: int
    phase: str
    sample: int | None
    beats: int


class Statistics(TypedDict):
    min: JsonFloat
    mean: JsonFloat
    max: JsonFloat


# `series.py` names the columns. The phase durations are measured on the host.
StepRow = tuple[
    int,  # Step.
    float,  # Time.
    float | None,  # Seconds since the previous step.
    JsonFloat | None,  # Loss.
    JsonFloat | None,  # Gradient norm.
    float | None,  # Learning rate.
    float | None,  # Seconds in data loading.
    float | None,  # Seconds in the forward pass.
    float | None,  # Seconds in the backward pass.
    float | None,  # Seconds in the update.
    float | None,  # Seconds in gpumon's hooks.
    float | None,  # Loss scale.
]
# The columns are the fields of `layers.Reading`.
LayerRow = tuple[str, str, str, str, int, int, int, float, float, float, float | None]
# Process group, sequence number, op and input shapes.
Collective = tuple[str, int, str, list[list[int]]]


class TorchDevice(TypedDict):
    index: int
    name: str
    uuid: str | None
    capability: str
    memory: int
    in_use: bool
    # The caching allocator's counters, by their names in `torch.cuda.memory_stats`.
    allocator: dict[str, int] | None


class CudaState(TypedDict):
    """CUDA as the job's torch reports it."""

    runtime: str | None
    initialised: bool
    visible_devices: str | None
    architectures: list[str] | None
    cudnn: int | None
    nccl: str | None
    devices: list[TorchDevice]


class GpuProcess(TypedDict):
    pid: int
    # "C" for compute, "G" for graphics, or "C+G".
    kind: NotRequired[str]
    memory: int | None
    utilisation: int | None
    bandwidth: NotRequired[int | None]
    encoder: NotRequired[int | None]
    decoder: NotRequired[int | None]


class NvlinkReading(TypedDict):
    links: int
    active: int
    total_sent: int | None
    total_received: int | None


class MigInstance(TypedDict):
    uuid: str | None
    name: NotRequired[str | None]
    memory_used: int | None
    memory: int | None


class GpuProperties(TypedDict, total=False):
    """The values that are read once for each GPU. None means that NVML does not report the value."""

    name: str | None
    uuid: str | None
    capability: str | None
    bus: str | None
    max_sm_clock: int | None
    max_memory_clock: int | None
    slowdown_temperature: int | None
    max_pcie_generation: int | None
    max_pcie_width: int | None
    persistence: int | bool | None
    display: int | bool | None
    compute_mode: str | None


class GpuMetrics(TypedDict, total=False):
    """Percentages, bytes, MHz, watts and degrees Celsius. They are absent until the GPU has answered."""

    utilisation: float | None
    bandwidth: float | None
    encoder: float | None
    decoder: float | None
    tensor_activity: float | None
    memory_used: int | None
    memory: int | None
    sm_clock: int | None
    memory_clock: int | None
    power: float | None
    power_limit: float | None
    temperature: float | None
    fan: float | None
    performance_state: int | None
    throttled: list[str] | None
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    remapping_failed: bool | None
    pcie_generation: int | None
    pcie_width: int | None
    pcie_sent: float | None
    pcie_received: float | None
    nvlink: NvlinkReading | None
    mig: list[MigInstance] | None
    processes: list[GpuProcess] | None


class GpuReading(GpuProperties, GpuMetrics):
    index: int
    # "ok", "starting", "lost", "not answering", or the text of an NVML error.
    state: str


class DriverVersions(TypedDict):
    driver: str | None
    cuda_driver: str | None


class NvmlReading(DriverVersions):
    # The reason why `devices` is empty.
    absent: str | None
    devices: list[GpuReading]


class HostReading(TypedDict):
    cpu: float
    memory_used: int
    memory: int


class ProcessSample(TypedDict):
    pid: int
    cpu: float | None
    memory: int
    descriptors: NotRequired[int | None]
    threads: NotRequired[int | None]
    state: NotRequired[str | None]
    step: NotRequired[int]
    phase: NotRequired[str]
    # The time of the process's last progress.
    heartbeat: NotRequired[float]


class SlurmJob(TypedDict):
    job: str
    step: str | None
    node: str | None
    # The time limit.
    seconds: int | None


class LogHint(TypedDict):
    """A log line that helps to explain a failure, such as a warning or the name of the GPU."""

    subject: str
    text: str
    log_line: int


class LoggedAssertion(TypedDict):
    text: str
    threads: int
    log_line: int
