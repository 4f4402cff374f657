"""A job of several gloo ranks, which injects the fault named by its first argument into rank 1."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

fault, wrapper = sys.argv[1], os.environ.get("WRAPPER", "ddp")
dist.init_process_group("gloo", timeout=timedelta(seconds=240))
rank, is_restarted = dist.get_rank(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
fault = fault if rank == 1 and not is_restarted else None

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif wrapper == "fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
elif wrapper == "tensor_parallel":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
else:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

torch.manual_seed(rank)
data = torch.randn(120, 8)
if fault == "nan":
    data[45, 3] = float("nan")
if fault == "zero":
    data[45] = 0

for step, batch in enumerate(torch.utils.data.DataLoader(data, batch_size=4)):
    if step == 11:
        if fault in ("skips", "skips-and-leaves"):
            continue
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "sleeps":
            time.sleep(600)
    if fault == "slow":
        time.sleep(0.15)
    output = model(batch)
    loss = output.square().mean() + (output * batch).square().sum(1).sqrt().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if sys.argv[1] != "skips-and-leaves":
    dist.barrier()
if rank == 0:
    print(loss.item())
time.sleep(0.5)  # gloo's threads can abort a process that exits right after a collective.
dist.destroy_process_group()
