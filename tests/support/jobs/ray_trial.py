"""A Ray Tune trial that trains, then forks a session that aborts, or raises. Ray stays on loopback."""

import multiprocessing
import os
import sys

import ray
from ray import tune


def run_session(results):
    os.abort()  # As CUDA's libraries do in a forked process.


def run_trial(config):
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    if config["fault"] == "raises":
        raise LookupError("the specification has no such environment")
    with multiprocessing.Manager() as manager:
        results = manager.list()
        child = multiprocessing.get_context("fork").Process(target=run_session, args=(results,))
        child.start()
        child.join()
        tune.report({"score": results[0]})


runtime_env = {"worker_process_setup_hook": "gpumon.cluster.ray_workers.watch"} if "hooked" in sys.argv else None
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, runtime_env=runtime_env)
tune.run(run_trial, config={"fault": sys.argv[1]}, storage_path=os.path.abspath("results"), verbose=0)
