"""Rules for GPU out-of-memory errors: growth, another process, fragmentation or insufficient capacity."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable

from gpumon.diagnosis.incident import Incident, Severity, create_finding
from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext
from gpumon.state.events import AllocationFailure, EnvironmentEvent, ExceptionEvent, GpuOomEvent, is_event
from gpumon.state.process import Process
from gpumon.state.records import TorchDevice
from gpumon.state.run import RunState
from gpumon.util.units import format_size, parse_size

# The allowance for a process's CUDA context, kernels and libraries, which are outside torch's allocator.
_CONTEXT_BYTES = 1536 << 20
_MIN_SAMPLES = 5
_RISING_FRACTION, _GROWTH_FRACTION, _UNUSED_FRACTION, _CAPPED_FRACTION = 0.7, 0.1, 0.05, 0.99
_OOM_SUMMARY = "out of GPU memory"
_TOTAL_PATTERNS = ("total capaci?ty of #", "# total capacity")


def _is_oom_exception(event: ExceptionEvent) -> bool:
    return any(link["type"] == "OutOfMemoryError" for link in event["chain"])


def create_recovered_oom_incident(event: GpuOomEvent, process: Process, state: RunState) -> Incident | None:
    """Returns a warning for a failed allocation, or None if an exception event already reports it."""
    if any(
        _is_oom_exception(other) and _find_oom_event(other, process) is event
        for other in process.get_incidents(ExceptionEvent)
    ):
        return None
    finding = create_finding(
        process, "gpu-oom", "", event["frames"], evidence=[_describe_failure(event)], step=event["step"]
    )
    incident = Incident(event["time"], Severity.WARNING, finding, process, event, text="OutOfMemoryError")
    context = RuleContext(incident, state)
    finding.rule, rule_match = next((rule.name, rule_match) for rule in RULES if (rule_match := rule.match(context)))
    finding.summary = rule_match.summary or _get_headline(context)
    return incident


def _get_headline(context: RuleContext) -> str:
    """An incident has the allocator's report as its event only if the job survived the failure."""
    return f"{_OOM_SUMMARY}, and the job carried on" if context.incident.event_type == "gpu_oom" else _OOM_SUMMARY


def _get_failure(context: RuleContext) -> AllocationFailure | None:
    """Returns the allocator's statistics, from its event or else from the error text."""
    if is_event(context.event, GpuOomEvent):
        return context.event
    if context.is_from_log:
        return _parse_failure(context.text)
    exception = context.incident.exception
    return (
        _find_oom_event(exception, context.process)
        if exception and context.process and context.failure_context
        else None
    )


def _parse_byte_count(text: str, *patterns: str) -> int | None:
    """Returns the size at the `#` of the first of `patterns` that occurs in `text`."""
    match = re.search("|".join(patterns).replace("#", r"(\d{1,12}(?:\.\d{1,6})? (?:[KMG]iB|bytes))"), text)
    return parse_size(match[match.lastindex or 0].replace("bytes", "")) if match else None


def _parse_failure(text: str) -> AllocationFailure | None:
    parse_bytes = functools.partial(_parse_byte_count, text)
    total, free = parse_bytes(*_TOTAL_PATTERNS), parse_bytes("# (?:is )?free")
    requested, allocated = parse_bytes("Tried to allocate #"), parse_bytes("# is allocated by", "# already allocated")
    unused, reserved = parse_bytes("# is reserved by PyTorch but", "# cached"), parse_bytes("# reserved in total")
    device = re.search(r"GPU (\d{1,4})", text)
    if total is None or free is None or requested is None or allocated is None or device is None:
        return None
    return {
        "time": 0.0,
        "device": int(device[1]),
        "requested": requested,
        "limit": parse_bytes("# allowed") or total,
        "free": free,
        "allocated": allocated,
        "reserved": reserved or allocated + (unused or 0),
        "history": [],
    }


def _find_oom_event(exception: ExceptionEvent, process: Process) -> GpuOomEvent | None:
    """Returns the last allocator event before `exception`, unless the job has taken a step since."""
    earlier_events = [event for event in process.get_incidents(GpuOomEvent) if event["time"] <= exception["time"]]
    step = (exception["scene"] or {}).get("step") or 0
    return earlier_events[-1] if earlier_events and earlier_events[-1]["step"] == step else None


def _describe_failure(failure: AllocationFailure) -> str:
    return (
        f"asked GPU {failure['device']} for {format_size(failure['requested'])} with "
        f"{format_size(failure['allocated'])} allocated, {format_size(failure['reserved'])} reserved, "
        f"{format_size(failure['free'])} free, of {format_size(failure['limit'])}"
    )


def _create_check(
    detect_cause: Callable[[AllocationFailure, RuleContext], tuple[str, list[str]] | None],
) -> Callable[[RuleContext], RuleMatch | None]:
    def check(context: RuleContext) -> RuleMatch | None:
        if (failure := _get_failure(context)) is None or (cause := detect_cause(failure, context)) is None:
            return None
        return RuleMatch([_describe_failure(failure), *cause[1]], f"{_get_headline(context)}: {cause[0]}")

    return check


def _detect_growth(failure: AllocationFailure, context: RuleContext) -> tuple[str, list[str]] | None:
    history = failure["history"][1:]  # The first step allocates the optimizer's state.
    if len(history) < _MIN_SAMPLES or failure["requested"] > failure["limit"]:
        return None
    increase_count = sum(after > before for (_, before), (_, after) in itertools.pairwise(history))
    (first_step, first_bytes), (last_step, last_bytes) = history[0], history[-1]
    if (
        increase_count < _RISING_FRACTION * (len(history) - 1)
        or last_bytes - first_bytes < _GROWTH_FRACTION * failure["limit"]
    ):
        return None
    first, last = f"{format_size(first_bytes)} at step {first_step}", f"{format_size(last_bytes)} at step {last_step}"
    evidence = f"allocated memory rose from {first} to {last}"
    bytes_per_step = (last_bytes - first_bytes) / max(1, last_step - first_step)
    return f"memory grows by {format_size(bytes_per_step)} a step", [evidence]


def _detect_external_usage(failure: AllocationFailure, context: RuleContext) -> tuple[str, list[str]] | None:
    device = _get_device(failure, context)
    external_bytes = _get_total_bytes(failure, context) - failure["free"] - failure["reserved"]
    would_fit = failure["requested"] + failure["allocated"] <= failure["limit"] - _CONTEXT_BYTES
    if not would_fit or external_bytes - _CONTEXT_BYTES < max(1, failure["requested"] - failure["free"]):
        return None
    evidence = _describe_gpu_processes(device["uuid"] if device else None, failure["time"], context.state)
    if len(gpu_processes := re.findall(r"(?:Process \d+|this process) has [\d.]+ \w+", context.text)) > 1:
        evidence = evidence or [f"on the card: {', '.join(gpu_processes[:6])}"]
    holder = "another process" if evidence else "something outside this process's allocator"
    return f"{holder} holds {format_size(external_bytes)}", evidence


def _detect_fragmentation(failure: AllocationFailure, context: RuleContext) -> tuple[str, list[str]] | None:
    unused = failure["reserved"] - failure["allocated"]
    available_bytes = unused + min(failure["free"], failure["limit"] - failure["reserved"])
    if failure["requested"] > available_bytes or unused < _UNUSED_FRACTION * failure["limit"]:
        return None
    return "fragmentation", [f"{format_size(unused)} is reserved and unused, but not in one piece"]


def _describe_shortfall(failure: AllocationFailure, context: RuleContext) -> tuple[str, list[str]]:
    total = _get_total_bytes(failure, context)
    is_capped = failure["limit"] < _CAPPED_FRACTION * total
    return f"the step needs more than {'per_process_memory_fraction allows' if is_capped else 'the card has'}", []


def _get_device(failure: AllocationFailure, context: RuleContext) -> TorchDevice | None:
    return next((device for device in context.cuda_devices if device["index"] == failure["device"]), None)


def _get_total_bytes(failure: AllocationFailure, context: RuleContext) -> int:
    """The GPU's capacity, which exceeds `limit` under per_process_memory_fraction."""
    if device := _get_device(failure, context):
        return device["memory"] or failure["limit"]
    return (_parse_byte_count(context.text, *_TOTAL_PATTERNS) if context.is_from_log else None) or failure["limit"]


def _check_fragmentation(context: RuleContext) -> RuleMatch | None:
    rule_match = _create_check(_detect_fragmentation)(context)
    if rule_match is not None and _has_expandable_segments(context):
        return dataclasses.replace(
            rule_match, advice=f"expandable segments are already on: {_FIXED_SIZES_ADVICE}, or {_REDUCE_MEMORY_ADVICE}"
        )
    return rule_match


def _has_expandable_segments(context: RuleContext) -> bool:
    environments = (
        [event["variables"] for event in context.process.get_events(EnvironmentEvent)] if context.process else []
    )
    environments += [context.state.start.get("variables", {})] if context.state.start else []
    settings = [variables.get(name, "") for variables in environments for name in _ALLOCATOR_VARIABLES]
    return "expandable_segments is enabled" in context.text or "expandable_segments:True" in ",".join(settings)


def _check_request(context: RuleContext) -> RuleMatch | None:
    """The allocator rejects these requests without reporting its statistics."""
    if "more than 1EB" in context.text:
        advice = "check the sizes on this line: one is negative, has overflowed or is uninitialised"
        return RuleMatch(summary="a tensor of more than 1 EB was requested", advice=advice)
    if "preemptively rejected" in context.text:
        advice = f"raise per_process_memory_fraction, or {_REDUCE_MEMORY_ADVICE}"
        return RuleMatch(
            summary=f"{_OOM_SUMMARY}: the request exceeds this process's per_process_memory_fraction", advice=advice
        )
    return None


def _check_generic_oom(context: RuleContext) -> RuleMatch | None:
    # Outside a log, a process without a failure context or CUDA is a parent that re-raises its worker's error.
    return RuleMatch() if context.is_from_log or (context.failure_context and context.is_cuda_initialised) else None


def _describe_gpu_processes(uuid: str | None, time: float, state: RunState) -> list[str]:
    """In a container NVML reports host pids, so the only process on a GPU is assumed to be the failing one."""
    samples = [sample for sample in state.machine_samples if sample["time"] <= time + 1]
    devices = samples[-1]["gpus"]["devices"] if samples else []
    gpu_processes = [
        gpu_process
        for device in devices
        if uuid and device.get("uuid") == uuid
        for gpu_process in device.get("processes") or ()
    ]
    process_list = ", ".join(
        f"pid {gpu_process['pid']} ({format_size(gpu_process['memory']) if gpu_process['memory'] else 'unknown'})"
        for gpu_process in gpu_processes[:6]
    )
    return [f"on the card: {process_list}"] if len(gpu_processes) > 1 else []


_TORCH_OOM_PATTERN = r"OutOfMemoryError|(?:CUDA|HIP) out of memory"
_REDUCE_MEMORY_ADVICE = "use a smaller batch with gradient accumulation, mixed precision, or activation checkpointing"
_FIXED_SIZES_ADVICE = "pad batches to a few fixed sizes"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
RULES = (
    Rule(
        "gpu-request-rejected",
        "gpu-oom",
        "The allocator rejects a request of over 1 EB, or one over per_process_memory_fraction, without trying it.",
        "None known.",
        None,
        _TORCH_OOM_PATTERN,
        _check_request,
    ),
    Rule(
        "gpu-memory-growth",
        "gpu-oom",
        "Memory at the end of a step rose in 70% of at least five samples, by a tenth of the GPU's capacity in total.",
        "A schedule that lengthens the sequences. A log does not show growth.",
        "look for tensors kept from step to step, such as a loss added up without .item() or .detach()",
        _TORCH_OOM_PATTERN,
        _create_check(_detect_growth),
    ),
    Rule(
        "gpu-memory-taken",
        "gpu-oom",
        "The request would fit but for memory held outside torch's allocator, beyond 1.5 GiB for its context.",
        "NCCL, or another framework in the same process, may be the holder.",
        "free the card, or choose another with CUDA_VISIBLE_DEVICES",
        _TORCH_OOM_PATTERN,
        _create_check(_detect_external_usage),
    ),
    Rule(
        "gpu-memory-fragmented",
        "gpu-oom",
        "At least 5% of the GPU's memory is reserved and unused, and that and the free memory cover the request.",
        "The step may need more later, and fail again without fragmentation.",
        f"set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or {_FIXED_SIZES_ADVICE}",
        _TORCH_OOM_PATTERN,
        _check_fragmentation,
    ),
    Rule(
        "gpu-memory-too-small",
        "gpu-oom",
        "The allocator's statistics match none of the other causes.",
        "In a log, a slow leak looks the same.",
        _REDUCE_MEMORY_ADVICE,
        _TORCH_OOM_PATTERN,
        _create_check(_describe_shortfall),
        unseen="whether memory grew from step to step",
    ),
    Rule(
        "gpu-out-of-memory",
        "gpu-oom",
        "An out-of-memory error from CUDA, torch, TensorFlow, JAX or Theano, without torch's allocator statistics.",
        "JAX on a CPU reports host memory in the same words.",
        f"check nvidia-smi for other users of the card; {_REDUCE_MEMORY_ADVICE}",
        rf"{_TORCH_OOM_PATTERN}|CUDA error: out of memory|error \(2\) : out of memory|CUDA_ERROR_OUT_OF_MEMORY"
        r"|Cuda failure.{0,5}out of"
        r"|OOM when allocating tensor(?!.*device:CPU)|RESOURCE_EXHAUSTED: (?:Out of memory|Failed to allocate)"
        r"|Error allocating \d+ bytes of device memory|(?s:^ResourceExhaustedError.*failed to allocate memory)",
        _check_generic_oom,
    ),
)
