"""Memory and hardware faults, on the emulator's 4 GiB device and a fake NVML."""

import sys
import textwrap

import pytest

from support.harness import TORCH

pytestmark = pytest.mark.needs_emulator

SETUP = """
import os, time
model = nn.Linear(4, 4).cuda()
optimizer = torch.optim.Adam(model.parameters())
def allocate(mebibytes):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
model(torch.ones(4, device="cuda")).sum().backward()
optimizer.step()
"""
REPORT_XID = """
os.system("echo 79 > xid")
while os.path.exists("xid"): time.sleep(0.05)
time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("kept = allocate(3000)\nallocate(2000)", "needs more than the card has"),
        ("torch.cuda.set_per_process_memory_fraction(0.1)\nallocate(1000)", "per_process_memory_fraction"),
        (
            "allocate(3900)\nblocks = [allocate(300) for _ in range(13)]\ndel blocks[::2]\nallocate(500)",
            "fragmentation",
        ),
        (
            """
            import ctypes
            ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(3500 << 20))
            time.sleep(1.5)
            allocate(1000)
            """,
            "another process holds 3.4 GiB",
        ),
    ],
)
def test_running_out_of_memory_is_explained(workspace, fake_nvml, source, reason):
    # Only the monitor loads the fake NVML, which lacks functions that torch's own error message needs.
    script = workspace.write_file(TORCH + SETUP + textwrap.dedent(source))
    outcome = workspace.run_monitored("env", "-u", "LD_LIBRARY_PATH", sys.executable, script)
    assert (outcome.cause["kind"], reason in outcome.cause["summary"]) == ("gpu-oom", True), outcome.cause
    assert (outcome.verdict["replay"], outcome.verdict["warnings"]) == (None, [])


def test_a_gpu_that_is_newer_than_the_torch_build(workspace):
    source = (
        "torch._C._cuda_getArchFlags = lambda: 'sm_80'\nraise RuntimeError('CUDA error: no kernel image is available')"
    )
    outcome = workspace.run_training(SETUP + source, "--no-replay")
    assert (outcome.cause["kind"], "not for Emulated GPU (sm_90)" in outcome.cause["evidence"][0]) == (
        "cuda-setup",
        True,
    )


def test_a_hardware_xid_outranks_the_error_that_follows_it(workspace, fake_nvml):
    outcome = workspace.run_training(f"{SETUP}{REPORT_XID}raise RuntimeError('CUDA error: unspecified launch failure')")
    assert (outcome.cause["kind"], outcome.cause["summary"]) == ("gpu-hardware", "Xid 79: the card fell off the bus")
    assert (outcome.read_member("cuda.json")["xid"][0]["xid"], outcome.verdict["replay"]) == (79, None)


def test_an_xid_is_not_blamed_for_an_error_unrelated_to_the_gpu(workspace, fake_nvml):
    outcome = workspace.run_training(f"{SETUP}{REPORT_XID}1 / 0", "--no-replay")
    assert (outcome.cause["kind"], outcome.verdict["warnings"][0]["kind"]) == ("exception", "gpu-hardware")
