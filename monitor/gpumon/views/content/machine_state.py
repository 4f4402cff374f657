"""The CUDA state and the environment at the time when the run failed or ended."""

from __future__ import annotations

from collections.abc import Iterator

from gpumon.state.events import TorchEvent
from gpumon.state.records import CudaState
from gpumon.util import units
from gpumon.views.content import commands, formatting, gpu_users, gpus, training
from gpumon.views.content.blocks import Block, Column, Facts, Heading, Paragraph, Table, make_note
from gpumon.views.sources.source import Source
from gpumon.views.styled import WARN, make_status_span

_ALLOCATOR_BYTES = {
    "allocated": "allocated_bytes",
    "reserved": "reserved_bytes",
    "peak allocated": "peak_allocated_bytes",
    "in split blocks": "inactive_split_bytes",
}


def build_cuda_blocks(source: Source) -> Iterator[Block]:
    saved, state = source.get_evidence().cuda, source.state
    torch_event = _find_torch_event(source)
    torch = saved.get("torch") or (torch_event["cuda"] if torch_event else None)
    yield Heading("CUDA in the job")
    yield from _build_torch_blocks(torch) if torch else [make_note("The job's torch did not report.")]
    for name in saved.get("cards_without_kernels", ()):
        yield Paragraph([make_status_span(WARN, f"this build of torch has no kernels for {name}")])
    devices = nvml["devices"] if (nvml := saved.get("nvml")) else gpus.get_devices(state)
    yield Heading("Cards", gpus.format_driver_versions(state))
    yield (
        gpus.build_table(devices) if devices else make_note(f"The driver's view: {gpus.describe_missing_gpus(state)}.")
    )
    if process_rows := list(gpu_users.iter_process_rows(source)):
        yield gpu_users.build_table(process_rows)
    for gpu in devices:
        yield Heading(f"GPU {gpu['index']}", gpu.get("name") or "")
        yield gpus.build_facts(gpu, state, [state])
        yield from (chart for chart in gpus.build_charts(gpu, state)[:2] if chart.traces[0].ys)


def _build_torch_blocks(torch: CudaState) -> Iterator[Block]:
    if torch["runtime"] is None and not torch["devices"]:
        yield make_note("The job's torch was built without CUDA.")
        return
    rows = {
        "runtime": torch["runtime"],
        "initialised": "yes" if torch["initialised"] else "no",
        "cuDNN": torch["cudnn"],
        "NCCL": torch["nccl"],
        "built for": " ".join(torch["architectures"] or ()),
        "visible devices": torch["visible_devices"],
    }
    yield Facts([(name, str(value)) for name, value in rows.items() if value])
    if allocators := [
        (device["index"], device["allocator"])
        for device in torch["devices"]
        if device["allocator"] and device["in_use"]
    ]:
        titles = [*_ALLOCATOR_BYTES, "retries", "OOMs"]
        columns = [
            Column("device"),
            *(Column(title, align_right=True, drop=index) for index, title in enumerate(titles)),
        ]
        yield Table(columns, [_format_allocator_row(index, allocator) for index, allocator in allocators])


def _format_allocator_row(index: int, allocator: dict[str, int]) -> list[str]:
    sizes = [formatting.format_optional(allocator.get(name), units.format_size) for name in _ALLOCATOR_BYTES.values()]
    return [
        f"cuda:{index}",
        *sizes,
        *(formatting.format_optional(allocator.get(name)) for name in ("num_alloc_retries", "num_ooms")),
    ]


def build_environment_blocks(source: Source) -> Iterator[Block]:
    saved, start, torch_event = source.get_evidence().environment, source.state.start, _find_torch_event(source)
    first_process = next(iter(source.state.processes.values()), None)
    facts = {
        "command": commands.format_full(source.state.job_command),
        "folder": saved.get("folder") or (first_process and first_process.start["folder"]),
        "host": start and start["host"],
        "platform": saved.get("platform"),
        "Python": saved.get("python_version") or (first_process and first_process.start["python_version"]),
        **(saved.get("versions") or (torch_event["versions"] if torch_event else {})),
        "mode": start and start.get("light") and "--light",
    }
    yield Facts([(name, str(value)) for name, value in facts.items() if value])
    if variables := saved.get("variables"):
        yield Heading("Variables")
        yield Facts(list(variables.items()))


def _find_torch_event(source: Source) -> TorchEvent | None:
    processes = [*(trainer.process for trainer in training.list_trainers(source)), *source.state.processes.values()]
    return next(filter(None, (process.get_latest_event(TorchEvent) for process in processes)), None)
