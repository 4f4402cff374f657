"""Rules for exhaustion of host memory, shared memory, file descriptors or disk space."""

from __future__ import annotations

import signal

from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext
from gpumon.state.records import DiskSpace
from gpumon.util.units import format_size

OOM_KILL_PATTERN = (
    r"[Oo]ut of memory: Kill|oom[-_]kill event|OOMKilled(?!\W+false)|\d: Out Of Memory|TERM_MEMLIMIT"
    r"|Exceeded (?:job|step) memory limit"
)
_MEMORY_ADVICE = "ask for more memory, or use less: fewer DataLoader workers, and no lists that grow with each step"
_SHARED_MEMORY_ADVICE = "enlarge /dev/shm (docker run --shm-size=8g, or --ipc=host), or use fewer DataLoader workers"
_DESCRIPTOR_ADVICE = (
    "raise `ulimit -n`, close files, and copy batches that you keep: each shared tensor holds a descriptor"
)
_DISK_ADVICE = "free space or raise the quota, keep fewer checkpoints, and do not trust the file being written"
_SUFFICIENT_FREE_BYTES = 1 << 30
_DESCRIPTOR_MARGIN = 8


def _describe_memory(context: RuleContext) -> list[str]:
    if not (memory := context.resources.get("memory")) or not (memory["used"] and memory["limit"]):
        return []
    return [f"{format_size(memory['used'])} of {format_size(memory['limit'])} of memory was in use"]


def _check_sigkill(context: RuleContext) -> RuleMatch | None:
    if context.signal != signal.SIGKILL:
        return None
    if kill_count := context.resources.get("oom_kills"):
        kill_evidence = (
            f"the kernel counted {kill_count} out-of-memory kill{'s' * (kill_count > 1)} then, and names no pid"
        )
        return RuleMatch(
            [kill_evidence, *_describe_memory(context)], "killed by SIGKILL, probably by the out-of-memory killer"
        )
    likely = "the out-of-memory killer, when the host ran out of memory; dmesg or the scheduler's log would prove it"
    return RuleMatch(likely=likely) if context.is_from_log else None


def _describe_free_space(name: str, space: DiskSpace | None) -> list[str]:
    return [f"{name} had {format_size(space['free'])} free, of {format_size(space['total'])}"] if space else []


def _create_shared_memory_match(context: RuleContext) -> RuleMatch:
    return RuleMatch(_describe_free_space("/dev/shm", context.resources.get("shared_memory")))


def _check_bus_error(context: RuleContext) -> RuleMatch | None:
    shared_memory = context.resources.get("shared_memory")
    # The worker's segments were freed at its exit, so a small /dev/shm is treated like a full one.
    if context.signal != signal.SIGBUS or (shared_memory and shared_memory["free"] >= _SUFFICIENT_FREE_BYTES):
        return None
    is_worker = context.process is not None and context.process.role is not None
    return (
        _create_shared_memory_match(context)
        if is_worker or (shared_memory and shared_memory["free"] < shared_memory["total"] / 10)
        else None
    )


def _create_descriptor_match(context: RuleContext) -> RuleMatch:
    descriptors = context.resources.get("descriptors")
    return RuleMatch(
        [f"{descriptors['open']} descriptors were open, and the limit is {descriptors['limit']}"] if descriptors else []
    )


def _check_descriptor_limit(context: RuleContext) -> RuleMatch | None:
    descriptors = context.resources.get("descriptors")
    is_at_limit = (
        descriptors
        and descriptors["open"]
        and descriptors["limit"]
        and descriptors["open"] >= descriptors["limit"] - _DESCRIPTOR_MARGIN
    )
    return _create_descriptor_match(context) if is_at_limit or "ancdata" in context.text else None


def _sort_disks_by_free_space(context: RuleContext) -> list[DiskSpace]:
    return sorted(context.resources.get("disks") or (), key=lambda disk: disk["free"])


def _check_disk_full(context: RuleContext) -> RuleMatch | None:
    if "inotify" in context.text:  # inotify reports its watch limit with the same errno.
        return None
    return RuleMatch(
        [
            text
            for disk in _sort_disks_by_free_space(context)[:1]
            if disk["free"] < _SUFFICIENT_FREE_BYTES
            for text in _describe_free_space(disk["path"], disk)
        ]
    )


def _check_shared_memory_full(context: RuleContext) -> RuleMatch | None:
    is_other_filesystem = "No space left" in context.text and not any(
        marker in context.text for marker in ("shm", "/torch_")
    )
    is_shared = not is_other_filesystem or context.find_frame(r"multiprocessing/(?:synchronize|shared_memory)\.py")
    return _create_shared_memory_match(context) if is_shared and "Too many open files" not in context.text else None


def _check_failed_write(context: RuleContext) -> RuleMatch:
    fullest = next(iter(_sort_disks_by_free_space(context)), None)
    evidence = _describe_free_space(fullest["path"], fullest) if fullest else []
    if fullest is None or fullest["free"] < _SUFFICIENT_FREE_BYTES:
        return RuleMatch(
            evidence, likely="the disk is full, or its quota is used up: torch does not pass on the reason"
        )
    advice = "check the quota, the limit on a file's size, and the storage that the checkpoint goes to"
    return RuleMatch([f"no disk that gpumon saw was full: {evidence[0]}"], advice=advice, kind="exception")


RULES = (
    Rule(
        "out-of-memory-killer",
        "host-oom",
        "The kernel, SLURM, Kubernetes, LSF or Ray says that it killed a process for memory.",
        "A kernel log may hold the kill of another job: compare the pid and the time.",
        _MEMORY_ADVICE,
        rf"{OOM_KILL_PATTERN}|node (?:was )?running low on memory|RayOutOfMemoryError",
        summary="the host ran out of memory, and a process was killed for it",
    ),
    Rule(
        "probably-out-of-memory",
        "host-oom",
        "SIGKILL (exit -9 or 137). In a run, only if the kernel's count of out-of-memory kills rose.",
        "`kill -9`, or a scheduler that ends a job which ignored SIGTERM.",
        _MEMORY_ADVICE,
        check=_check_sigkill,
        unseen="who sent the signal, and how much memory was in use",
    ),
    Rule(
        "shared-memory-full",
        "shm-full",
        "torch, NCCL or multiprocessing cannot write or allocate shared memory.",
        "None known.",
        _SHARED_MEMORY_ADVICE,
        r"unable to (?:write to|resize) file </torch_|unable to allocate shared memory|No space left on device"
        r"|(?:creating|extend|attaching to) (?:shared memory segment )?(?:/dev/shm/nccl|nccl-shm)",
        _check_shared_memory_full,
    ),
    Rule(
        "bus-error-in-worker",
        "shm-full",
        "SIGBUS (exit -7) in a worker or rank, unless /dev/shm is seen to have 1 GiB free.",
        "A memory-mapped file that was truncated, or whose network storage became unavailable.",
        _SHARED_MEMORY_ADVICE,
        check=_check_bus_error,
        likely="shared memory (/dev/shm) ran out; Docker gives it 64 MB by default",
    ),
    Rule(
        "allocation-failed",
        "host-oom",
        "MemoryError, std::bad_alloc, ENOMEM, or torch's or TensorFlow's CPU allocator fails.",
        "One excessive size, from a wrong shape, fails on any machine. So does passing vm.max_map_count.",
        f"check the size asked for; {_MEMORY_ADVICE}",
        r"\b_?(?:Array)?MemoryError(?!: Error allocating \d+ bytes of device)|bad_alloc|[Cc]annot allocate memory"
        r"(?! in static TLS)"
        r"|DefaultCPUAllocator: (?:can't allocate|not enough)|OOM when allocating tensor.*device:CPU",
        lambda context: RuleMatch(_describe_memory(context)),
    ),
    Rule(
        "cannot-start-thread",
        "exception",
        "Python, C++ or OpenMP cannot start another thread.",
        "A limit on virtual memory gives the same error.",
        "raise `ulimit -u` or the container's limit on pids, or lower OMP_NUM_THREADS and the number of workers",
        r"can't start new thread|Thread creation failed|thread: Resource temporarily unavailable",
        likely="the job reached its limit on processes and threads",
    ),
    Rule(
        "too-many-open-files",
        "fd-limit",
        "Errno 24.",
        "None known.",
        _DESCRIPTOR_ADVICE,
        r"Too many open files",
        _create_descriptor_match,
    ),
    Rule(
        "descriptor-not-received",
        "fd-limit",
        '"Received 0 items of ancdata", or shared memory that cannot be opened with the descriptors at their limit.',
        "None known.",
        _DESCRIPTOR_ADVICE,
        r"received 0 items of ancdata|unable to open shared memory object",
        _check_descriptor_limit,
        likely="the process reached its limit on open files, so the kernel dropped the descriptor sent to it",
    ),
    Rule(
        "disk-full",
        "disk-full",
        "Errno 28 or 122, outside shared memory.",
        "The file system may be out of inodes instead: see `df -i`.",
        _DISK_ADVICE,
        r"No space left on device|Disk quota exceeded|[Nn]ot enough (?:free )?disk space|database or disk is full",
        _check_disk_full,
    ),
    Rule(
        "checkpoint-write",
        "disk-full",
        "torch.save fails to write, or reports an unexpected file position.",
        "Network storage that became unavailable, or a limit on a file's size.",
        _DISK_ADVICE,
        r"PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+|basic_ios::clear: iostream error",
        _check_failed_write,
        unseen="how much space the disk had",
    ),
)
