"""Gives every view something to show, waits for a line of input, and then trains on a sample that holds a NaN.

It tells the hooks that its torch holds memory on the first simulated card.
"""

import os
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributions import Categorical

from gpumon_hooks.training.cuda import properties
from gpumon_hooks.training.metrics.step_report import _FLUSH_SECONDS

GIB, BATCH, PAUSE_AT, BROKEN_SAMPLE = 1 << 30, 8, 40, 45 * 8 + 3
MARKUP = "[bold]<img src=x onerror=alert(1)>[/bold]"

allocator = {"allocated_bytes": 41 * GIB, "reserved_bytes": 52 * GIB}
card = {"index": 0, "name": "Simulated GPU", "uuid": "GPU-00000000-0000-0000-0000-000000000000", "capability": "9.0"}
cuda = properties.get_cuda_state() | {"devices": [card | {"memory": 80 * GIB, "in_use": True, "allocator": allocator}]}
properties.get_cuda_state = lambda: cuda


def keep_watch():
    api_token = "hf_" + "s3cret" * 5
    threading.Event().wait()
    return api_token


def train():
    torch.manual_seed(0)
    inputs = torch.randn(50 * BATCH, 6)
    samples = [{"x": row, "label": int(row[:3].argmax())} for row in inputs]
    inputs[BROKEN_SAMPLE, 4] = torch.nan
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 16), nn.ReLU()), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step, batch in enumerate(torch.utils.data.DataLoader(samples, BATCH, num_workers=1)):
        guess = Categorical(logits=model(batch["x"]), validate_args=False)
        optimizer.zero_grad()
        (-guess.log_prob(batch["label"]).mean()).backward()
        time.sleep(_FLUSH_SECONDS if step == PAUSE_AT else 0.02)  # So that the hooks send this step before the pause.
        optimizer.step()
        if step == PAUSE_AT:
            print(f"\x1b[31m{MARKUP}\x1b[0m \x1b[2J\x07\n" + "again\n" * 5 + "10%\r100%", flush=True)
            input()
        if guess.logits.isnan().any():
            raise ValueError(f"{MARKUP} \x1b[2J")


if __name__ == "__main__":
    Path("pids").write_text(str(os.getpid()))
    threading.Thread(target=keep_watch, name="watchman", daemon=True).start()
    train()
