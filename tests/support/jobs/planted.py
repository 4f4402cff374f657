"""Random models and losses, each with one fault injected on a random line.

`planted.py train SEED...` runs them, and `planted.py replay BUNDLE...` replays their bundles. Each is a fork of this
process, so that torch is imported only once.
"""

import json
import os
import random
import runpy
import sys
from pathlib import Path

import torch
import torch._dynamo

# Statements without a fault. Some produce the infinities and NaNs that also occur in healthy code.
BENIGN_STATEMENTS = [
    "x = torch.tanh(x)",
    "x = x + torch.relu(x) * 0.5",
    "x = nn.functional.dropout(x, 0.2)",
    "x = nn.functional.layer_norm(x, (6,))",
    "x = x * x.masked_fill(torch.arange(6) > 3, float('-inf')).softmax(-1) + x",
    "x = x + (x @ x.T).sigmoid().mean()",
    "x = torch.cat(x.chunk(2, -1)[::-1], -1)",
    "metric = (x.detach() - 100).log().nanmean()",
    "x = x + torch.where(x > 1e9, (x.detach() - 1e9).sqrt(), x)",
    "x = x.clone().mul_(0.9)",
]
# `bad` is 1.0 on the failing step, and 0.0 before it.
FAULTS = [
    "x = x / (1 - bad)",
    "x = (x.abs() + 1 - 100 * bad).log()",
    "x = x + (x.square() * (1 - bad) + 1 - bad).sqrt()",
    "x = (x.abs() * bad * 1e4 + 200 * bad).exp() - x",
    "x = (x.tanh() * 0.5 + 2 * bad).acos()",
    "x = x + x.masked_fill(torch.full((6,), bad) > 0, float('-inf')).softmax(-1)",
    "x = x + x.flatten()[: 1 if bad else 9].std()",
    "x = x + x[torch.arange(5) >= 9 * bad].mean()",
    "x = x + x.gather(1, torch.full((5, 1), 9 * int(bad)))",
    "x = x + (x.square() * (1 - bad) + 1 - bad).pow(0.3)",
]


def generate_job_source(rng):
    bodies = [rng.choices(BENIGN_STATEMENTS, k=rng.randint(1, 4)) for _ in range(rng.randint(2, 5))]
    body = rng.choice(bodies)
    body.insert(rng.randint(0, len(body)), rng.choice(FAULTS) + "  # planted")
    *blocks, loss = bodies
    lines = ["import torch", "from torch import nn"]
    for index, block in enumerate(blocks):
        lines += [
            f"class Block{index}(nn.Linear):",
            "    def forward(self, x, bad):",
            "        x = super().forward(x)",
        ]
        lines += [f"        {line}" for line in (*block, "return x")]
    accumulation = rng.randint(1, 3)
    optimizer = rng.choice(["SGD", "Adam", "AdamW", "RMSprop"])
    lines += [
        f"blocks = nn.ModuleList([{', '.join(f'Block{index}(6, 6)' for index in range(len(blocks)))}])",
        f"optimizer = torch.optim.{optimizer}(blocks.parameters(), 1e-3)",
        f"for batch in range({accumulation * 4}):",
        f"    x, bad = torch.randn(5, 6), float(batch == {rng.randrange(accumulation * 4)})",
        "    for block in blocks:",
        "        x = block(x, bad)",
        *(f"    {line}" for line in loss),
        f"    {rng.choice(['x.square().mean()', 'x.sum()', 'x.logsumexp(-1).mean()'])}.backward()",
        f"    if batch % {accumulation} == {accumulation - 1}:",
        "        optimizer.step()",
        "        optimizer.zero_grad()",
    ]
    return "\n".join(lines) + "\n"


def run_job(seed):
    path = Path(f"job{seed}.py").absolute()
    path.write_text(generate_job_source(random.Random(seed)))
    torch.manual_seed(seed)
    runpy.run_path(str(path), run_name="__main__")


def run_in_fork(function, *args):
    if (pid := os.fork()) == 0:
        try:
            function(*args)
        except Exception:
            sys.last_value = sys.exc_info()[1]
            sys.excepthook(*sys.exc_info())
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.waitpid(pid, 0)


def replay_bundle(bundle):
    from gpumon.util.files import find_cloudpickle_file
    from gpumon_replay.tools.tasks import run_request

    request = {"bundle": bundle, "device": None, "weights": None, "cloudpickle": find_cloudpickle_file()}
    print(json.dumps([bundle, run_request(request, save=print)]))


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    for argument in arguments:
        run_in_fork(*((run_job, int(argument)) if command == "train" else (replay_bundle, argument)))
