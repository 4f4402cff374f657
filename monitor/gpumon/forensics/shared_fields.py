"""The allow-list of `gpumon share`. A field or an event type that is not listed here is not copied."""

from __future__ import annotations

import re
from collections.abc import Callable

from gpumon_hooks.formats import bundle

Filter = Callable[[object], object]

_INLINE_CODE_OPTION = re.compile(r"-[A-Za-z]*c")
_OMITTED = "..."


def _copy_plain(value: object) -> object:
    """Copies a scalar or nested lists of scalars. An object is emptied, since it needs a filter of its own."""
    if isinstance(value, list):
        return [_copy_plain(item) for item in value]
    return {} if isinstance(value, dict) else value


def _select_fields(plain_names: str, **filters: Filter) -> Filter:
    """Returns a filter for an object, or a list of objects, with the space-separated `plain_names` and `filters`."""
    allowed = dict.fromkeys(plain_names.split(), _copy_plain) | filters

    def select(value: object) -> object:
        if isinstance(value, list):
            return [select(item) for item in value]
        if not isinstance(value, dict):
            return None
        return {name: allowed[name](item) for name, item in value.items() if name in allowed}

    return select


def _map_values(value_filter: Filter) -> Filter:
    """Returns a filter for an object whose keys are data, such as the names of libraries."""
    return lambda value: {name: value_filter(item) for name, item in value.items()} if isinstance(value, dict) else None


def _copy_frames(frames: object) -> object:
    """Copies the file, line and function of each frame, without the source line that a frame from a log has."""
    return [_copy_plain(frame[:3]) for frame in frames if isinstance(frame, list)] if isinstance(frames, list) else None


def _copy_command(arguments: object) -> object:
    """Copies a command without the program text of `python -c` or `sh -c`."""
    if not isinstance(arguments, list):
        return None
    return [
        _OMITTED if _INLINE_CODE_OPTION.fullmatch(previous) and re.search(r"[\s(;]", argument) else argument
        for previous, argument in zip(["", *arguments], arguments, strict=False)
    ]


_FINDING = _select_fields(
    "kind summary evidence advice file line function op module step sample pid rank thread rule log log_line",
    source=lambda _: None,
)
_VERDICT = _select_fields(
    "unchecked",
    cause=_FINDING,
    consequences=_FINDING,
    warnings=_FINDING,
    replay=_select_fields("outcome reason exact weights device differences comparison"),
    job=_select_fields("node nodes world_size restarts slurm_job slurm_step time_limit ranks notes"),
)
_THREADS = _select_fields("thread tid ident current holds_gil", frames=_copy_frames, native=_copy_frames)
_CRASH = _select_fields("signal time", threads=_THREADS, native=_copy_frames)
_FAILURE_CONTEXT = _select_fields("step trained sample device_lost cuda_fork by_hand tape serial call")
_DISK = _select_fields("path free total")
_RESOURCES = _select_fields(
    "oom_kills",
    descriptors=_select_fields("open limit"),
    memory=_select_fields("used limit"),
    shared_memory=_DISK,
    disks=_DISK,
)
_NONFINITE_COUNTS = _select_fields("bad of kind")
_STATISTICS = _select_fields("min mean max")
_TORCH_CUDA = _select_fields(
    "runtime initialised visible_devices architectures cudnn nccl",
    devices=_select_fields("index name uuid capability memory in_use", allocator=_map_values(_copy_plain)),
)
_DEVICES = _select_fields(
    "index name uuid capability bus state compute_mode persistence display utilisation bandwidth encoder decoder "
    "tensor_activity memory_used memory sm_clock max_sm_clock memory_clock max_memory_clock power power_limit "
    "temperature slowdown_temperature fan performance_state throttled ecc_corrected ecc_uncorrected remapping_failed "
    "pcie_generation max_pcie_generation pcie_width max_pcie_width pcie_sent pcie_received",
    nvlink=_select_fields("links active total_sent total_received"),
    mig=_select_fields("uuid name memory_used memory"),
    processes=_select_fields("pid kind memory utilisation bandwidth encoder decoder"),
)
_GPUS = _select_fields("driver cuda_driver absent", devices=_DEVICES)


def _select_event_fields(plain_names: str = "", **filters: Filter) -> Filter:
    return _select_fields(f"type time process node {plain_names}", **filters)


EVENT_FILTERS = {
    "job_start": _select_event_fields(
        "pid host light attached hosted deadline skew",
        command=_copy_command,
        variables=_map_values(_copy_plain),
        slurm=_select_fields("job step node seconds"),
    ),
    "job_end": _select_event_fields("status recovered detached"),
    "job_signal": _select_event_fields("signal by_gpumon"),
    "process_start": _select_event_fields(
        "pid parent_pid python python_version stdlib folder rank hooked start_method supersedes", command=_copy_command
    ),
    "process_role": _select_event_fields("role start_method parent_pid"),
    "process_exit": _select_event_fields("dropped detached"),
    "process_end": _select_event_fields(
        "status replaced stacks_age",
        crash=_CRASH,
        logged_crash=_CRASH,
        stacks=_THREADS,
        progress=_select_fields("step phase sample beats"),
        resources=_RESOURCES,
    ),
    "rank": _select_event_fields("rank size world backend restarts is_late"),
    "position": _select_event_fields(
        "occasion step phase recent paces", frames=_copy_frames, counts=_map_values(_copy_plain)
    ),
    "crash_log": _select_event_fields("path offset"),
    "child_reaped": _select_event_fields("pid status"),
    "signal_sent": _select_event_fields("pid signal"),
    "thread_start": _select_event_fields("thread ident tid"),
    "thread_end": _select_event_fields("thread ident"),
    "stacks": _select_event_fields("is_evidence", threads=_THREADS),
    "environment": _select_event_fields("name", variables=_map_values(_copy_plain)),
    "torch": _select_event_fields(versions=_map_values(_copy_plain), cuda=_TORCH_CUDA),
    "tape_start": _select_event_fields("tape thread ident"),
    "steps": _select_event_fields("optimizer rows"),
    "layers": _select_event_fields("model step rows"),
    "distribution": _select_event_fields(
        "name step", frames=_copy_frames, parameters=_map_values(_STATISTICS), entropy=_STATISTICS
    ),
    "exception": _select_event_fields(
        "fate thread",
        chain=_select_fields("type message explicit", frames=_copy_frames),
        stacks=_THREADS,
        scene=_FAILURE_CONTEXT,
        resources=_RESOURCES,
    ),
    "nonfinite": _select_event_fields(
        "stage applied thread",
        frames=_copy_frames,
        stacks=_THREADS,
        scene=_FAILURE_CONTEXT,
        facts=_select_fields(
            "optimizer losses checksum stopped captured skips scale",
            gradients=_NONFINITE_COUNTS,
            weights=_NONFINITE_COUNTS,
        ),
    ),
    "bad_environment": _select_event_fields("name step field value", frames=_copy_frames),
    "gpu_oom": _select_event_fields("device requested limit free allocated reserved history step", frames=_copy_frames),
    "notice": _select_event_fields("text"),
    "unchecked": _select_event_fields("text is_optional"),
    "internal_error": _select_event_fields("text is_refusal"),
    "machine": _select_event_fields(
        host=_select_fields("cpu memory_used memory"),
        gpus=_GPUS,
        processes=_select_fields("pid cpu memory descriptors threads state step phase heartbeat"),
    ),
    "injection": _select_event_fields("pid pause"),
    "gpu_event": _select_event_fields("uuid xid"),
    "alert": _select_event_fields("key withdrawn", finding=_FINDING),
    "hang": _select_event_fields("after", finding=_FINDING, followers=_FINDING),
    "replayed_alone": _select_event_fields("fails"),
}


def _copy_events(events: object) -> object:
    if not isinstance(events, list):
        return None
    return [EVENT_FILTERS[event["type"]](event) for event in events if event["type"] in EVENT_FILTERS]


MEMBER_FILTERS: dict[str, Filter] = {
    bundle.VERDICT: _VERDICT,
    bundle.EVENTS: _copy_events,
    bundle.STACKS: _select_fields("pid process time core", threads=_THREADS),
    bundle.ENVIRONMENT: _select_fields(
        "host light python python_version stdlib folder subject platform",
        command=_copy_command,
        versions=_map_values(_copy_plain),
        variables=_map_values(_copy_plain),
    ),
    bundle.CUDA: _select_fields(
        "cards_without_kernels",
        torch=_TORCH_CUDA,
        nvml=_GPUS,
        history=_select_fields("time", devices=_DEVICES),
        xid=_select_fields("time uuid xid"),
    ),
}
