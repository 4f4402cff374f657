"""Run with: python emulate.py pytest self_test.py"""

import copy
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import pytest
import torch
from cuda_emulator import counts
from torch import nn

HALF_A_SECOND = 1_000_000_000


def run(source: str, **settings: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", f"import os, torch\n{source}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)), (2, 2, 8, 8)),
        (lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), nn.RMSNorm(8)), (3, 2, 8)),
        (lambda: nn.LSTM(4, 5), (3, 2, 4)),
        (lambda: nn.GRU(4, 5), (3, 2, 4)),
    ],
)
def test_gradients_match_the_cpu(make: Callable[[], nn.Module], shape: tuple[int, ...]) -> None:
    model, x = make().double(), torch.randn(shape).double()
    moved = copy.deepcopy(model).cuda()
    for module, data in ((model, x), (moved, x.cuda())):
        module(data)[0].sin().sum().backward()
    torch.testing.assert_close(
        [p.grad for p in moved.parameters()], [p.grad for p in model.parameters()], check_device=False
    )


@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_trains_with_backward_on_its_own_thread(fused: bool) -> None:
    model, scaler, threads, losses = nn.Linear(4, 3, device="cuda:1"), torch.amp.GradScaler(), set(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=fused or None)
    model.weight.register_hook(lambda _: threads.add(threading.get_ident()))
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            y = model(torch.eye(4, device="cuda:1"))
            loss = -y.log_softmax(1)[:, 0].mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert (y.dtype, loss.dtype, losses[-1] < losses[0] / 2) == (torch.half, torch.float, True)
    assert threads and threading.get_ident() not in threads


def test_devices_do_not_mix() -> None:
    x = torch.ones(2, device="cuda")
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2, device=other)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    assert (x + torch.tensor(1))[torch.tensor([0])].to("cuda:1").tolist() == [2]


def test_random_ops_follow_the_cuda_generator_alone() -> None:
    def draw() -> list[float]:
        return nn.functional.dropout(torch.randn(16, device="cuda")).tolist()

    cpu, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = draw(), draw()
    torch.cuda.set_rng_state(state)
    assert (draw(), first != second, cpu.equal(torch.get_rng_state())) == (first, True, True)


def test_copies_land_late_and_only_waits_are_counted() -> None:
    x, target = torch.ones(2, device="cuda"), torch.zeros(2, pin_memory=True)
    before = counts()
    torch.cuda._sleep(HALF_A_SECOND)
    target.copy_(x, non_blocking=True)
    x.add_(1)
    assert (target.tolist(), torch.cuda.current_stream().query()) == ([0, 0], False)
    time.sleep(0.7)
    assert (target.tolist(), x.cpu().tolist(), x[0].item()) == ([1, 1], [2, 2], 2)
    assert counts().since(before).blocking == 2


def test_an_assert_is_late_sticky_and_stops_later_copies() -> None:
    source = """
x, far, early, late = torch.ones(2).cuda(), torch.tensor([7]).cuda(), *torch.zeros(2, 2).pin_memory()
early.copy_(x, non_blocking=True)
x[far]
late.copy_(x, non_blocking=True)
for call in (torch.cuda.synchronize, x.sum):
    try: call()
    except RuntimeError as error: print(str(error).splitlines()[0], early.sum().item(), late.sum().item())
"""
    result = run(source, CUDA_EMULATOR_LAG_MS="5000")
    assert result.stdout == "CUDA error: device-side assert triggered 2.0 0.0\n" * 2
    assert 'index out of bounds"` failed.' in result.stderr


def test_the_allocator_runs_out() -> None:
    with pytest.raises(torch.cuda.OutOfMemoryError, match="GPU 0 has a total capacity"):
        torch.empty(1 << 40, device="cuda")


def test_a_fork_cannot_use_cuda_and_the_host_cannot_read_it() -> None:
    source = """
torch.cuda.is_available()
if not os.fork(): torch.ones(1, device="cuda")
os.wait()
__import__("ctypes").string_at(torch.ones(1, device="cuda").data_ptr(), 4)
"""
    result = run(source)
    assert ("Cannot re-initialize CUDA" in result.stderr, result.returncode) == (True, -signal.SIGSEGV)
