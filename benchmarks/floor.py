"""The minimum cost of a tape and a finite check on the `ppo` step: a mode that records nothing, and two reductions.

The mode is entered explicitly, so the result excludes the cost of detecting module calls.
"""

import contextlib
import statistics
import time

import torch
import workloads
from torch import nn
from torch.distributions import Categorical


class PassThroughMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def compute_norm(tensors):
    with torch.no_grad():
        return torch.linalg.vector_norm(torch._C._nn.flatten_dense_tensors(tensors)).item()


def run_step(mode, check):
    policy, values = Categorical(logits=model["actor"](observations)), model["critic"](observations)
    likelihood, entropy = policy.log_prob(actions), policy.entropy()
    with mode:
        loss = workloads.compute_ppo_loss(likelihood, entropy, values, *targets)
    loss.backward()
    nn.utils.clip_grad_norm_(weights, 1.0)
    check([weight.grad for weight in weights])
    optimizer.step()
    check(weights)
    optimizer.zero_grad()


def measure_steps(*variant):
    start = time.perf_counter()
    for _ in range(50):
        run_step(*variant)
    return time.perf_counter() - start


torch.set_num_threads(1)
model, observations, actions, targets = workloads.build_ppo_inputs()
weights = list(model.parameters())
optimizer = torch.optim.Adam(weights, 1e-4)
BARE = contextlib.nullcontext(), len
VARIANTS = {
    "An empty mode": (PassThroughMode(), len),
    "Two reductions": (BARE[0], compute_norm),
    "Both": (PassThroughMode(), compute_norm),
}
rounds = [[measure_steps(*variant) for variant in (BARE, *VARIANTS.values())] for _ in range(80)]
for index, name in enumerate(VARIANTS, 1):
    print(f"{name}: {statistics.median(times[index] / times[0] - 1 for times in rounds):+.1%}")
