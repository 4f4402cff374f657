"""Trains once for each function of the hooks, in a child where that function always raises.

faulty_hooks.py 1 tries them all, and faulty_hooks.py 10 every tenth.
"""

import functools
import gc
import hashlib
import os
import posix
import sys
import types
import warnings

import torch
from torch import nn

# These functions are the exception guards themselves, or only forward the job's own call.
EXCLUDED = {
    "instrumentation.py": ("_on_start", "_on_return", "_on_unwind", "_exit_call"),
    "guard.py": ("guard", "__call__"),
    "mode.py": ("__torch_function__",),
    "callers.py": ("call_function",),
    "loading.py": ("__iter__",),
    "import_hooks.py": ("find_spec",),
}


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(32, 4), 8, shuffle=True)):

        def compute_loss(batch=batch):
            choice = torch.distributions.Categorical(logits=model(batch))
            return -choice.log_prob(choice.sample()).mean() + model[0].weight.square().sum()

        optimizer.zero_grad()
        if step == 1:
            optimizer.step(lambda: compute_loss().backward())
            continue
        scaler.scale(compute_loss()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    with torch.no_grad():
        outputs = [model.eval()(batch) for _ in range(20)]
    optimizer.zero_grad()
    (model.train()(batch) / 0).sum().backward()
    weights = [weight.detach().clone() for weight in model.parameters()]
    optimizer.step()
    return hashlib.sha256(
        b"".join(part.numpy().tobytes() for part in [*weights, outputs[-1], torch.rand(2)])
    ).hexdigest()


def run_in_child(function):
    read_fd, write_fd = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(write_fd, function().encode())
        except Exception as error:
            os.write(write_fd, repr(error).encode())
        finally:
            posix._exit(0)
    os.close(write_fd)
    with open(read_fd) as pipe:
        result = pipe.read()
    os.waitpid(child, 0)
    return result


def get_hook_functions():
    """Trace functions do not run inside sys.monitoring callbacks, so faults are injected by replacing code objects."""
    functions = {}
    for function in gc.get_objects():
        if type(function) is types.FunctionType and "/gpumon_hooks/" in (code := function.__code__).co_filename:
            file_name = os.path.basename(code.co_filename)
            if not code.co_name.startswith("<") and code.co_qualname.rpartition(".")[2] not in EXCLUDED.get(
                file_name, ()
            ):
                functions.setdefault(f"{file_name}:{code.co_firstlineno}:{code.co_name}", []).append(function)
    return dict(sorted(functions.items()))


def raise_fault(*_args, **_kwargs):
    __import__("sys").is_fault_reached = True
    raise RuntimeError("injected fault")


def train_with_fault(functions):
    for function in functions:
        function.__code__ = raise_fault.__code__.replace(co_freevars=function.__code__.co_freevars)
    return train() + " reached" * hasattr(sys, "is_fault_reached")


warnings.filterwarnings("ignore", "Assigning a code object of non-matching type")
torch.optim.SGD([torch.zeros(1)]).step()  # Runs the optimizer's slow lazy imports once, before the forks.
expected = run_in_child(train)
targets = list(get_hook_functions().items())[:: int(sys.argv[1])]
results = {name: run_in_child(functools.partial(train_with_fault, functions)) for name, functions in targets}
mismatches = {name: result for name, result in results.items() if result.removesuffix(" reached") != expected}
print(expected)
print(sum(result.endswith(" reached") for result in results.values()), mismatches)
