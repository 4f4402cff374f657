"""Diagnoses of CUDA and NCCL that need no device: the libraries' error messages."""

import pytest

from gpumon.diagnosis.cuda import asserts, setup
from support.log_reading import explain_logs, format_traceback

ABORTED = "failed (exitcode: -6) local_rank: 0 (pid: 4001) of binary: /usr/bin/python\n"
NCCL_PREFIX = "[E106 06:10:01.000000000 WorkNCCL.cpp:290] [TC][rank=2][name=0] "
LOST_PEER = f"{NCCL_PREFIX}nccl hit async error on rank 2: remote process exited\n"


@pytest.mark.parametrize(
    ("architecture", "capability", "is_supported"),
    [("sm_80", "8.9", True), ("sm_86", "8.0", False), ("compute_90", "12.0", True), ("sm_90a", "9.0", True)],
)
def test_which_builds_run_on_which_gpus(architecture, capability, is_supported):
    devices = [{"name": "GPU", "capability": capability}]
    assert (not setup.list_unsupported_gpus([architecture], devices)) is is_supported


@pytest.mark.parametrize(
    ("condition", "kind", "expected_text"),
    [
        ("probability tensor contains either `inf`, `nan` or element < 0", "bad-distribution", "multinomial"),
        ('ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"', "index-range", "embedding"),
        ('idx_dim >= 0 && idx_dim < index_size && "index out of bounds"', "index-range", "gather or scatter"),
        ("t >= 0 && t < n_classes", "index-range", "label"),
        ("input_val >= zero && input_val <= one", "value-range", "cross-entropy"),
        ('-sizes[i] <= index && index < sizes[i] && "index out of bounds"', "index-range", "tensor[index]"),
        ("index out of bounds: 0 <= tmp4 < 1000", "index-range", "compiled"),
        ("0 <= p4 && p4 <= 1", "value-range", "bernoulli"),
        ("!(val < zero)", "bad-distribution", "multinomial"),
        ('idx >= -size && idx < size && "index_select(): index out of bounds"', "index-range", "index_select"),
        ('!has_invalid_index && "Invalid input index in EmbeddingBag: index out of range"', "index-range", "embedding"),
        ('ind >= 0 && ind < self_dim_size && "tma scatter index out of bounds"', "index-range", "scatter"),
        ('idx >= 0 && idx < self_dim_size && "index_copy_(): index out of bounds"', "index-range", "index_copy"),
        ("dstIndex < dstAddDimSize", "index-range", "index_add"),
        ('target_k >= 0 && target_k < dim && "target index is out of bounds"', "index-range", "label"),
        ("!isnan(data[offset])", "device-assert", "assertion"),
        ("my_own_check", "device-assert", "assertion"),
    ],
)
def test_each_kernel_assert_message_is_classified(condition, kind, expected_text):
    line = f"[rank0]: a.cu:9: kernel: block: [3,0,0], thread: [95,0,0] Assertion `{condition}` failed.\r\n"
    failed_assert = asserts.find_first_assertion(f"loss 1.2\n{line * 3}done")
    assert (failed_assert.thread_count, failed_assert.rule.kind, expected_text in failed_assert.rule.summary) == (
        3,
        kind,
        True,
    )


@pytest.mark.parametrize(
    ("log", "rule", "rank"),
    [
        (f"{NCCL_PREFIX}Operation timed out after 600060 ms\n{ABORTED}", "collective-timeout", 2),
        (f"{NCCL_PREFIX}Aborting process on rank 2 due to timeout - watchdog\n{ABORTED}", "collective-timeout", 2),
        (LOST_PEER, "peer-closed", 2),
        (f"{LOST_PEER}{ABORTED.replace('rank: 0', 'rank: 2')}", "peer-closed", 2),
        (f"{LOST_PEER}{ABORTED}", "abort", None),
        (format_traceback("RuntimeError: NCCL operation timed out"), "collective-timeout", None),
    ],
)
def test_messages_of_the_new_nccl_backend_are_classified(log, rule, rank):
    cause = explain_logs(log).cause
    assert (cause.rule, cause.rank) == (rule, rank)


@pytest.mark.parametrize("xid", [79, 109, 140, 143])
def test_an_xid_that_needs_a_reset_is_the_cause(xid):
    error = format_traceback("torch.AcceleratorError: CUDA error: unspecified launch failure")
    cause = explain_logs(f"NVRM: Xid (PCI:0000:c6:00): {xid}, pid=4001, name=python\n{error}").cause
    assert (cause.kind, cause.summary.startswith(f"Xid {xid}:")) == ("gpu-hardware", True)


def test_expandable_segments_are_not_advised_when_they_are_on():
    error = (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.10"
        " GiB of which 1.00 GiB is free. Of the allocated memory 60.00 GiB is allocated by PyTorch, and 17.40 GiB is"
        " reserved by PyTorch but unallocated."
    )
    assert "expandable_segments:True" in explain_logs(format_traceback(error)).cause.advice
    assert (
        "expandable_segments:True"
        not in explain_logs(format_traceback(f"{error} expandable_segments is enabled.")).cause.advice
    )
