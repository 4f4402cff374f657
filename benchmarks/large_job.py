"""A real job with 2,000 modules and 100 processes, which the simulated GPUs all list."""

import multiprocessing
import os
from pathlib import Path

import torch
from torch import nn


def wait_for_parent():
    multiprocessing.parent_process().join()


children = [multiprocessing.get_context("fork").Process(target=wait_for_parent, daemon=True) for _ in range(99)]
for child in children:
    child.start()
Path(os.environ["FAKE_PIDS_FILE"]).write_text(" ".join(map(str, [os.getpid(), *(child.pid for child in children)])))

blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.LayerNorm(8)) for _ in range(500)]
model = nn.Sequential(*blocks)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
while True:
    optimizer.zero_grad()
    model(torch.randn(16, 8)).square().mean().backward()
    optimizer.step()
