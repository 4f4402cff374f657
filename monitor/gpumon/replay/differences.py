"""What differs between the machine that recorded a step and the one that replayed it."""

from __future__ import annotations

from gpumon_hooks.formats.replay_protocol import MachineInfo


def list_differences(recorded_machine: MachineInfo, replay_machine: MachineInfo) -> list[str]:
    recorded, current = _get_properties(recorded_machine), _get_properties(replay_machine)
    # A library that the replay never loaded cannot have affected the result.
    names = [name for name in recorded if name in current and recorded[name] != current[name]]
    return [f"{name}: {recorded[name] or 'none'} in the job, {current[name] or 'none'} here" for name in names]


def _get_properties(machine: MachineInfo) -> dict[str, object]:
    cuda = machine["cuda"]
    devices = cuda.get("devices")
    gpu_names = ", ".join(sorted({device["name"] for device in devices})) if isinstance(devices, list) else ""
    cuda_versions = {"CUDA": cuda["runtime"], "cuDNN": cuda["cudnn"]} if gpu_names else {}
    return {**machine["versions"], "GPU": gpu_names, **cuda_versions}
