"""Rules for CUDA errors without an assertion message. They are usually raised on a later line than their cause."""

from __future__ import annotations

import re

from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext

_ILLEGAL_ACCESS_PATTERN = (
    r"illegal memory access|misaligned address|illegal instruction(?= was)|invalid address space|ILLEGAL_ADDRESS"
)
_STICKY_ERROR_PATTERN = (
    r"unspecified launch failure|CUDA error: unknown error|launch timed out|CUDA_ERROR_LAUNCH_FAILED"
)
_LIBRARY_ERROR_PATTERN = r"CU(?:BLAS|DNN|SOLVER|SPARSE|FFT)_(?:STATUS_[A-Z_]+|[A-Z]+_(?:ERROR|FAILED))"


def _check_assertion_without_text(context: RuleContext) -> RuleMatch | None:
    return RuleMatch(["its text was not seen"], is_asynchronous=True) if context.is_device_lost else None


def _check_illegal_access(context: RuleContext) -> RuleMatch | None:
    match = re.search(_ILLEGAL_ACCESS_PATTERN, context.text) if context.is_device_lost else None
    return RuleMatch(summary=f"a GPU kernel failed: {match[0]}", is_asynchronous=True) if match else None


def _check_lost_context(context: RuleContext) -> RuleMatch | None:
    is_context_lost = (
        re.search(_STICKY_ERROR_PATTERN, context.text)
        if context.is_from_log
        else context.failure_context.get("device_lost")
    )
    return RuleMatch(is_asynchronous=True) if is_context_lost else None


def _check_original_error(context: RuleContext) -> RuleMatch | None:
    return RuleMatch() if context.is_original_error else None


RULES = (
    Rule(
        "assert-without-text",
        "device-assert",
        '"Device-side assert triggered", without the lines that the kernel printed.',
        "None known.",
        "keep standard error, where the kernel names its check",
        r"device-side assert triggered",
        _check_assertion_without_text,
        summary="an assertion failed in a GPU kernel",
        likely="an index or a class label was out of range, or a probability was NaN",
        unseen="the op, the value and the sample",
    ),
    Rule(
        "illegal-access",
        "cuda-illegal-access",
        "CUDA reports an illegal or misaligned access, or an illegal instruction.",
        "A failing GPU causes the same error: look for an Xid other than 13, 31 and 43.",
        "check the sizes and indices given to custom kernels; compute-sanitizer finds the access itself",
        check=_check_illegal_access,
        unseen="the kernel at fault",
    ),
    Rule(
        "dead-context",
        "cuda-error",
        "The device is unusable, and no cause is reported.",
        "None known.",
        "look for an Xid in the kernel's log",
        check=_check_lost_context,
        summary="a GPU kernel failed, and the device cannot be used any more",
        unseen="the kernel at fault",
    ),
    Rule(
        "library-cannot-start",
        "cuda-library",
        "cuBLAS or cuDNN is not initialised or cannot allocate, and no kernel's assert was seen.",
        "An index assert gives the same error, and its text is lost if standard error was not kept.",
        "the library may have found no free GPU memory to start in: free some, and retry",
        r"CU[A-Z]+_(?:STATUS_)?(?:ALLOC_FAILED|NOT_INITIALIZED)|Failed to get convolution algorithm"
        r"|DNN library initialization failed",
        _check_original_error,
        unseen="whether a kernel had failed before it",
    ),
    Rule(
        "library-error",
        "cuda-library",
        "Any other error of cuBLAS, cuDNN, cuSOLVER, cuSPARSE or cuFFT.",
        "It may only be the first call after a kernel failed.",
        "check that this build of torch and its CUDA are not older than the card, and that the card has free memory",
        rf"{_LIBRARY_ERROR_PATTERN}"
        r"|Unable to find a valid cuDNN algorithm|unable to find an engine|cublas runtime error"
        r"|(?i:cu(?:blas|dnn|solver|sparse|fft) (?:internal error|launch failure|failed))",
        _check_original_error,
        unseen="the card, the build's architectures and the free memory",
    ),
)
