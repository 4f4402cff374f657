"""Trains until the file "stop" exists and the hooks are uninstalled. The file "fail" names a fault to inject."""

import hashlib
import os
import sys
import threading
from pathlib import Path

import torch
from torch import nn


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        fault = Path("fail").read_text() if index % 1000 == 137 and os.path.exists("fail") else None
        if fault == "segfault":
            __import__("ctypes").string_at(0)
        return torch.full((4,), float("nan") if fault == "nan" else index / 4000)


def get_hookable_state():
    tools = [sys.monitoring.get_tool(tool_id) for tool_id in range(6)]
    return [*tools, os._exit, sys.exit, sys.excepthook, dict(os.environ), torch._C._len_torch_function_stack()]


def train(steps, workers):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters())
    context = os.environ.get("START_METHOD", "fork") if workers else None
    loader = torch.utils.data.DataLoader(Numbers(), 8, True, num_workers=workers, multiprocessing_context=context)
    step, unhooked_state = 0, get_hookable_state()
    is_done = False
    while not is_done:
        for batch in loader:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            step += 1
            if step == 5:
                print("training", flush=True)
            if is_done := step == steps or (os.path.exists("stop") and get_hookable_state() == unhooked_state):
                break
            if loss.isnan():
                print("nan at", step - 1, flush=True)
                return
    digest = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters()))
    print(step, digest.hexdigest())


if __name__ == "__main__":
    arguments = int(os.environ.get("STEPS", 10**9)), int(os.environ.get("WORKERS", 0))
    if "IN_THREAD" in os.environ:
        threading.Thread(target=train, args=arguments, name="trainer").start()
    else:
        train(*arguments)
