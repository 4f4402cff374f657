"""Behaviour that naive recording would change. Each case must return the same result with and without gpumon."""

import contextlib
import copy
import gc
import hashlib
import io
import json
import os
import pickle
import random
import resource
import subprocess
import sys
import threading
import traceback
import warnings
import weakref

import cloudpickle
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def hash_tensors(*tensors):
    return hashlib.sha256(b"".join(t.detach().float().numpy().tobytes() for t in tensors)).hexdigest()[:16]


def train_model(model=None, loss=lambda model: model(torch.randn(4, 4)).square().mean(), steps=2):
    """Train `model` for `steps` steps and return it. Tape recording is still active afterwards."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 4)) if model is None else model
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return model


class RecordingMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def capture_graphs():
    import torch._dynamo

    torch._dynamo.reset()
    captured_graphs = []

    def backend(graph, _inputs):
        captured_graphs.append(
            [(node.op, getattr(node.target, "__name__", str(node.target))) for node in graph.graph.nodes]
        )
        return graph.forward

    yield backend, captured_graphs


@case
def other_threads():
    model, results = train_model(), []
    x = torch.randn(4, 4)
    model.eval()
    threads = [
        threading.Thread(target=lambda: results.extend(hash_tensors(model(x) * 2) for _ in range(30))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    train_model(steps=20)
    for thread in threads:
        thread.join()
    return len(results), sorted(set(results))


@case
def the_jobs_own_function_mode():
    model = train_model()
    with RecordingMode() as mode:
        train_model(model)
    return mode.calls


@case
def the_jobs_own_dispatch_mode():
    class RecordingDispatchMode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(str(func))
            return func(*args, **(kwargs or {}))

    model, calls = train_model(), []
    with RecordingDispatchMode():
        train_model(model)
    return calls


@case
def device_block_ends():
    with torch.device("meta"):
        model = nn.Linear(4, 4)
        torch.optim.SGD(model.parameters())
        inside = model(torch.ones(4)).device.type, torch.ones(1).device.type
    return inside, torch.ones(1).device.type


@case
def default_device_is_set_and_reset():
    model, x = train_model(), torch.ones(4)
    torch.set_default_device("meta")
    during = model(x).device.type, torch.ones(1).device.type
    torch.set_default_device(None)
    return during, torch.ones(1).device.type


@case
def tracebacks():
    model, texts = train_model(), []
    for fail in (lambda: model(torch.ones(3)), lambda: torch.ones(2) @ torch.ones(3), lambda: Normal(0.0, -1.0)):
        try:
            fail()
        except (RuntimeError, ValueError):
            texts.append(traceback.format_exc())
    return texts


@case
def stack_inside_a_module():
    class StackRecordingLinear(nn.Linear):
        def forward(self, x):
            stacks.append([(frame.name, frame.lineno) for frame in traceback.extract_stack()])
            return super().forward(x)

    stacks = []
    train_model(StackRecordingLinear(4, 4))
    return stacks


@case
def compiled_module_graphs():
    with capture_graphs() as (backend, captured_graphs):
        return hash_tensors(
            *train_model(torch.compile(train_model(), backend=backend), steps=4).parameters()
        ), captured_graphs


@case
def fullgraph_function_between_modules():
    with capture_graphs() as (backend, captured_graphs):
        penalty = torch.compile(lambda y: (y.sin() * y).sum(), backend=backend, fullgraph=True)
        model = train_model(loss=lambda model: penalty(model(torch.randn(4, 4))), steps=12)
        return hash_tensors(*model.parameters()), captured_graphs


@case
def graph_breaks_around_modules_and_distributions():
    def loss(model):
        y = model(torch.randn(4, 4))
        torch._dynamo.graph_break()
        return -Normal(model(y), 1.0).log_prob(y).mean()

    with capture_graphs() as (backend, captured_graphs):
        return hash_tensors(
            *train_model(loss=torch.compile(loss, backend=backend), steps=4).parameters()
        ), captured_graphs


@case
def compiled_optimizer_step():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with capture_graphs() as (backend, captured_graphs):
        step = torch.compile(optimizer.step, backend=backend)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, 4)).square().mean().backward()
            step()
        return hash_tensors(*model.parameters()), captured_graphs


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@case
def custom_functions_eager_and_compiled():
    def loss(model):
        return Doubled.apply(model(torch.randn(4, 4))).sum()

    with capture_graphs() as (backend, captured_graphs), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = train_model(train_model(loss=loss), torch.compile(loss, backend=backend, fullgraph=True))
        return hash_tensors(*model.parameters()), captured_graphs


@case
def attention_fast_path():
    train_model()
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, padding = torch.randn(4, 6, 16), torch.tensor([[False] * 4 + [True] * 2] * 4)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layer = encoder.layers[0]
        attended = layer.self_attn.forward(x, x, x, need_weights=False)[0]
        return hash_tensors(encoder.forward(x, src_key_padding_mask=padding), layer.forward(x), attended)


@case
def script_trace_and_export():
    model, x = train_model().eval(), torch.randn(2, 4)
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    scripted = traced = None
    if hasattr(torch.jit, "script"):  # Removed in torch 2.16.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            traced = torch.jit.trace(lambda rows: rows.sin() + 1, x).code
            scripted = hash_tensors(torch.jit.script(layer)(x))
    exported = torch.export.export(model, (x,))
    return scripted, traced, str(exported.graph), torch.fx.symbolic_trace(model).code


@case
def warnings_keep_their_lines():
    model = train_model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            y = model(torch.randn(4, 4))
            F.mse_loss(y, torch.ones(4, 1))
            F.mse_loss(y, torch.ones(4, 1))
            F.softmax(y)
            y[0, :1].std()
            nn.utils.clip_grad_norm_((weight for weight in []), 1.0)
    return [(warning.filename, warning.lineno, str(warning.message)[:30]) for warning in caught]


class Rows(Dataset):
    def __init__(self):
        self.table, self.scale = torch.randn(64, 4), nn.Softplus()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.scale(self.table[index]), torch._C._len_torch_function_stack()


@case
def no_mode_while_loading():
    train_model()
    loaders = [DataLoader(Rows(), 8, shuffle=True, num_workers=workers) for workers in (0, 2)]
    return [(hash_tensors(rows), modes.tolist()) for loader in loaders for rows, modes in loader]


@case
def no_mode_after_fork():
    train_model()
    if (pid := os.fork()) == 0:
        os._exit(torch._C._len_torch_function_stack())
    return os.waitpid(pid, 0)[1]


@case
def tensor_subclasses_see_no_probes():
    class RecordingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(getattr(func, "__name__", ""))
            return super().__torch_function__(func, types, args, kwargs)

    calls = []
    model = train_model(loss=lambda model: (model(torch.randn(4, 4).as_subclass(RecordingTensor)) * 2).mean())
    return hash_tensors(*model.parameters()), calls


@case
def lazy_parameters():
    return hash_tensors(*train_model(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())).parameters())


@case
def storage_resized_to_zero():
    class Sharded(nn.Linear):
        def forward(self, x, resized):
            return super().forward(x)

    model, resized = Sharded(4, 4), torch.ones(1 << 22)[5:]
    model.register_buffer("shard", torch.ones(1000)[5:])
    model.spare = nn.Parameter(torch.ones(1000))
    train_model(model, lambda model: model(torch.ones(4), resized).sum())
    for tensor in (resized, model.shard, model.spare):
        tensor.untyped_storage().resize_(0)
    return hash_tensors(train_model(model, lambda model: model(torch.ones(4), resized).sum()).weight)


@case
def nothing_is_kept_alive():
    gc.disable()
    model = train_model()
    batch = torch.randn(4, 4)
    hidden = model(batch) * 2
    references = [weakref.ref(item) for item in (batch, hidden, model, model[0].weight)]
    with contextlib.suppress(RuntimeError):
        model(hidden[:, :3])
    del batch, hidden, model
    alive = [reference() is not None for reference in references]
    gc.enable()
    return alive


@case
def activations_do_not_accumulate():
    model = train_model()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    y = model(torch.randn(1, 4)).detach().expand(1 << 20, 4)
    for _ in range(40):
        y = y + 1
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000


@case
def swap_tensors():
    model = train_model()
    output, other = model(torch.ones(4)).detach() * 2, torch.zeros(4)
    torch.utils.swap_tensors(output, other)
    torch.__future__.set_swap_module_params_on_conversion(True)
    model.double()
    torch.__future__.set_swap_module_params_on_conversion(False)
    return hash_tensors(other, *train_model(model, lambda model: model(torch.ones(4).double()).sum()).parameters())


@case
def transforms_and_checkpoints():
    model = train_model().eval()
    x = torch.randn(3, 4, requires_grad=True)
    mapped = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
    for reentrant in (True, False):
        train_model(model, lambda model, r=reentrant: checkpoint(lambda v: model(v).sin(), x, use_reentrant=r).sum())
    with torch.inference_mode():
        inferred = model(x) + 1
    return hash_tensors(mapped, inferred, x.grad, *model.parameters())


@case
def sparse_complex_and_closures():
    table, phase = nn.Embedding(9, 2, sparse=True), nn.Linear(2, 2, dtype=torch.complex64)
    optimizer = torch.optim.SGD([*table.parameters(), *phase.parameters()], 0.1)
    phase(table(torch.tensor([1, 2])).to(torch.complex64).conj()).abs().sum().backward()
    optimizer.step()
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=5)

    def closure():
        lbfgs.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return hash_tensors(table.weight, phase.weight.abs(), lbfgs.step(closure), model.weight)


@case
def random_generators():
    train_model(loss=lambda model: Categorical(logits=model(torch.randn(4, 4))).entropy().sum() * random.random())
    return hash_tensors(torch.rand(3)), random.random(), np.random.rand()


class NoOpOptimizer(torch.optim.Optimizer):
    def step(self):
        return "stepped"


@case
def pickles_open_without_gpumon():
    model, saved = train_model(), io.BytesIO()
    torch.save(model, saved)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).step())"
    unhooked_env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    optimizer = cloudpickle.dumps(NoOpOptimizer(model.parameters(), {}))
    child_result = subprocess.run(
        [sys.executable, "-c", program], input=optimizer, env=unhooked_env, capture_output=True
    )
    builtins = pickle.loads(pickle.dumps([os._exit, os.kill, sys.exit])) == [os._exit, os.kill, sys.exit]
    return len(saved.getvalue()), sorted(vars(copy.deepcopy(model))), child_result.stdout.decode(), builtins


if __name__ == "__main__":
    results = {}
    for name, function in CASES.items():
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        results[name] = function()
    print(json.dumps(results))
