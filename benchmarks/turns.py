"""Runs one workload under one peer, a turn for each write to the FIFO `go`: turns.py WORKLOAD PEER FIFO_DIRECTORY."""

import contextlib
import os
import sys
import time
from pathlib import Path

import gpu_workloads
import torch
import workloads

WORKLOAD, PEER, FIFO_DIRECTORY = sys.argv[1], sys.argv[2], Path(sys.argv[3])


def install_isfinite_hooks(model):
    def check_finite(tensor):
        if isinstance(tensor, torch.Tensor) and not tensor.isfinite().all():
            raise FloatingPointError

    for module in model.modules():
        module.register_forward_hook(lambda _module, _inputs, output: check_finite(output))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.register_hook(check_finite)


def install_underflow_overflow(model):
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)


def install_wandb_watch(model):
    import wandb

    run = wandb.init(mode="offline")
    run.watch(model, log="all", log_freq=100)


def install_traceml(model):
    import traceml_ai

    traceml_ai.init(mode="auto")
    timer.around_step = lambda: traceml_ai.trace_step(model)


PEERS = {
    "isfinite": install_isfinite_hooks,
    "anomaly": lambda _model: torch.autograd.set_detect_anomaly(True),
    "overflow": install_underflow_overflow,
    "wandb": install_wandb_watch,
    "traceml": install_traceml,
}


class TurnTimer:
    def __init__(self, steps_per_turn):
        self.around_step, self._step = None, contextlib.ExitStack()
        self._steps_per_turn, self._step_count = steps_per_turn, 0
        self._start, self._wait_seconds = time.perf_counter(), 0.0
        self._is_rank_zero = os.environ.get("RANK", "0") == "0"  # The other ranks wait in their next collective.
        # Exclude the wait between turns from time.monotonic, or the hooks' time budgets would grow during it.
        monotonic = time.monotonic
        time.monotonic = lambda: monotonic() - self._wait_seconds

    def finish_step(self):
        self._step_count += 1
        if self.around_step:
            self._step.close()
        if self._step_count % self._steps_per_turn == 0:
            self._finish_turn()
        if self.around_step:
            self._step.enter_context(self.around_step())

    def _finish_turn(self):
        if workloads.ON_GPU:
            torch.cuda.synchronize()
        end = time.perf_counter()
        if self._is_rank_zero:
            (FIFO_DIRECTORY / "took").write_text(str((end - self._start) / self._steps_per_turn * 1000))
            (FIFO_DIRECTORY / "go").read_text()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        self._start = time.perf_counter()
        self._wait_seconds += self._start - end


torch.manual_seed(0)
loop, steps_per_turn = (workloads.WORKLOADS | workloads.GROWTH | gpu_workloads.GPU_WORKLOADS)[WORKLOAD]
timer = TurnTimer(steps_per_turn)
loop(PEERS.get(PEER, lambda _model: None), timer.finish_step)
