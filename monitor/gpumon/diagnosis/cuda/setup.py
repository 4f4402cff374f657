"""Rules for CUDA initialisation failures: after a fork, on a GPU that the build lacks, or with an old driver."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext
from gpumon.state.process import Process
from gpumon.state.records import Frame, TorchDevice
from gpumon_hooks.formats import frames

_FORK_ERROR_TEXT = "Cannot re-initialize CUDA in forked"
_ARCHITECTURE_PATTERN = r"(sm|compute)_(\d+)(\d)([a-z]?)"
_OLD_DRIVER_PATTERN = r"driver on your system is too old|driver version is insufficient|CUDA_ERROR_INSUFFICIENT_DRIVER"
_NO_GPU_PATTERN = (
    r"Found no NVIDIA driver|No CUDA GPUs are available|no CUDA-capable device|CUDA_ERROR_NO_DEVICE|no GPUs found"
    r"|torch\.cuda\.is_available\(\) is False|No supported gpu backend found|Unable to initialize backend 'cuda'"
)


def list_unsupported_gpus(architectures: Sequence[str] | None, devices: Sequence[TorchDevice]) -> list[str]:
    build_targets = [match for name in architectures or () if (match := re.fullmatch(_ARCHITECTURE_PATTERN, name))]
    return [
        f"{device['name']} (sm_{device['capability'].replace('.', '')})"
        for device in devices
        if build_targets and not any(_is_compatible(match, device["capability"]) for match in build_targets)
    ]


def _is_compatible(architecture: re.Match[str], capability: str) -> bool:
    """Machine code runs on later GPUs of its major version, PTX on any later GPU, and an "a" build on only one."""
    code_type, suffix = architecture[1], architecture[4]
    build_version, device_version = (int(architecture[2]), int(architecture[3])), tuple(map(int, capability.split(".")))
    if suffix == "a":
        return build_version == device_version
    return build_version <= device_version and (
        build_version[0] == device_version[0] or (code_type == "compute" and not suffix)
    )


def _format_location(stack: list[Frame], process: Process) -> str:
    frame = frames.find_blamed(stack, process.start["stdlib"])
    return f"{Path(frame[0]).name}:{frame[1]}" if frame else "a line inside torch"


def _check_cuda_after_fork(context: RuleContext) -> RuleMatch | None:
    if context.process and (fork := context.failure_context.get("cuda_fork")):
        use_location, fork_location = (
            _format_location(fork["used"], context.process),
            _format_location(fork["forked"], context.process),
        )
        first_use = f"CUDA was {fork['how']} at {use_location}"
        if context.process.start_method == "forkserver":
            advice = 'move that line under `if __name__ == "__main__":`, or start workers with "spawn"'
            return RuleMatch(
                [first_use, "the fork server ran that line while importing, and then forked"], advice=advice
            )
        return RuleMatch([first_use, f"the process forked after that, at {fork_location}"])
    if not context.is_from_log or context.get_hints("old-driver"):
        return None
    if _FORK_ERROR_TEXT in context.text:
        return RuleMatch()
    is_child = (
        context.process and context.process.role and context.process.start["rank"] is None
    ) or context.find_frame(r"multiprocessing/(?:popen_fork|process)\.py|data/_utils/worker\.py")
    # In a child that trains on the CPU, autograd's threads make the first CUDA call, and an error there aborts.
    if (is_child or context.incident.original_kind == "abort") and not context.find_frame(r"multiprocessing/spawn\.py"):
        return RuleMatch(likely="the process was forked from one that had already used CUDA")
    return None


def _check_unsupported_gpu(context: RuleContext) -> RuleMatch | None:
    architectures = (context.cuda["architectures"] if context.cuda else None) or []
    if unsupported_gpus := list_unsupported_gpus(architectures, context.cuda_devices):
        return RuleMatch([f"this torch has kernels for {' '.join(architectures)}, but not for {unsupported_gpus[0]}"])
    if evidence := context.quote_hint("unsupported-card"):
        return RuleMatch(evidence)
    is_explicit = context.is_original_error and re.search("no kernel image|NO_BINARY_FOR_GPU", context.text)
    return (
        RuleMatch(likely="torch, or an extension, was built without this card's architecture") if is_explicit else None
    )


def _check_versions(context: RuleContext) -> RuleMatch | None:
    if context.is_from_log or not context.failure_context:
        return RuleMatch() if context.is_from_log else None
    gpus = context.state.machine_samples[-1]["gpus"] if context.state.machine_samples else None
    build = f"CUDA {context.cuda['runtime']}" if context.cuda and context.cuda["runtime"] else "the CPU only"
    driver = (
        f"driver {gpus['driver']} supports CUDA {gpus['cuda_driver']}"
        if gpus and gpus["driver"]
        else "no driver answers"
    )
    return RuleMatch([f"this torch is built for {build}; {driver}"])


def _check_old_driver(context: RuleContext) -> RuleMatch | None:
    if re.search(_OLD_DRIVER_PATTERN, context.text):
        return _check_versions(context)
    if not (evidence := context.quote_hint("old-driver")):
        return None
    return RuleMatch(evidence, "the NVIDIA driver is too old for this build, so no GPU was found")


RULES = (
    Rule(
        "cuda-after-fork",
        "cuda-fork",
        "torch refuses to start CUDA in a forked process, or CUDA's initialisation fails in a worker or aborts one.",
        "A broken driver gives the same initialisation error, in the parent too.",
        'start workers with "spawn", or fork before the first use of CUDA and keep it out of them',
        rf"{_FORK_ERROR_TEXT}|CUDA (?:driver )?(?:error: )?initialization (?:error|failed)|\(3\) : initialization error"
        r"|CUDA_ERROR_NOT_INITIALIZED",
        _check_cuda_after_fork,
        unseen="the line that started CUDA before the fork",
    ),
    Rule(
        "build-predates-card",
        "cuda-setup",
        '"No kernel image", or a cuDNN or cuBLAS failure where the build\'s architectures exclude the GPU.',
        "One extension may lack an architecture that torch has. The GPU may also be too old for the build.",
        "install a build of torch that supports this card",
        r"no kernel image is available|NO_BINARY_FOR_GPU|invalid device function"
        r"|CU(?:DNN|BLAS)_STATUS_(?:EXECUTION_FAILED|ARCH_MISMATCH|MAPPING_ERROR)",
        _check_unsupported_gpu,
    ),
    Rule(
        "driver-too-old",
        "cuda-setup",
        "CUDA says that the driver is too old, in the error or in a warning before an error that finds no GPU.",
        "A container started without its GPUs has no driver, which CUDA also calls insufficient.",
        "update the driver, or install a build of torch for the CUDA version that nvidia-smi shows",
        rf"{_OLD_DRIVER_PATTERN}|{_NO_GPU_PATTERN}"
        r"|(?i:(?:cuda|gpu)s? (?:is |are )?(?:not |un)available|no (?:cuda|gpu))",
        _check_old_driver,
    ),
    Rule(
        "driver-mismatch",
        "cuda-setup",
        "CUDA error 802, 803 or 804, or NVML's version mismatch.",
        "None known.",
        "reboot after a driver update; in a container, drop its own libcuda; with NVSwitch, start the fabric manager",
        r"Driver/library version mismatch|Error 80[234]: |forward compatibility was attempted"
        r"|unsupported display driver",
    ),
    Rule(
        "cpu-only-build",
        "cuda-setup",
        "torch says that it was not compiled with CUDA.",
        "None known.",
        "install a CUDA build of torch, or run on the CPU",
        r"Torch not compiled with CUDA enabled",
        _check_versions,
    ),
    Rule(
        "no-gpu-visible",
        "cuda-setup",
        "CUDA finds no driver or no device.",
        "The driver may only be too old, if torch's warning about it was not kept.",
        "check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the job or its container was given a GPU",
        _NO_GPU_PATTERN,
        _check_versions,
    ),
    Rule(
        "wrong-device-number",
        "cuda-setup",
        "An invalid device ordinal, or NCCL finds two ranks on one GPU.",
        "None known.",
        "start no more ranks on a node than it has visible GPUs, and choose the device by LOCAL_RANK",
        r"invalid device ordinal|Duplicate GPU detected",
    ),
    Rule(
        "gpu-busy",
        "cuda-setup",
        "CUDA says that the devices are busy or unavailable.",
        "A GPU in a bad state gives the same error.",
        "look in nvidia-smi for another process on a card in exclusive mode",
        r"CUDA-capable devices?(?:\(s\))? (?:is/)?are busy or unavailable",
    ),
    Rule(
        "cuda-library-missing",
        "cuda-setup",
        "A CUDA, cuDNN or NCCL library cannot be loaded, or lacks a symbol.",
        "None known.",
        "reinstall torch with its own nvidia packages, and take other CUDA versions out of LD_LIBRARY_PATH",
        r"lib(?:cu|nccl|nv)[\w.-]{1,40}: (?:cannot open shared object|undefined symbol)|cuDNN version incompatibility"
        r"|undefined symbol: _{0,2}(?:nccl|cuda|nvJit)",
    ),
)
