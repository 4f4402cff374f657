"""Jobs that use what recent releases of Python and torch have added."""

import inspect
import os
import sys
import textwrap

import pytest
import torch

from gpumon.probes import c_stack, exits
from support.harness import assert_reproduced

needs_3_14 = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

TRAINING_LOOP = """
model = Model(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(FAILING_STEP + 1):
    optimizer.zero_grad()
    (model(torch.ones(2, 4), *ARGUMENTS).sum() / (FAILING_STEP - step)).backward()
    optimizer.step()
"""
EVALUATION_TRACKER = "def evaluate():\n    print('evaluated')\n    return int\n"


def assert_replays_without_evaluation(workspace, source, arguments="()", failing_step=0):
    loop = TRAINING_LOOP.replace("ARGUMENTS", arguments).replace("FAILING_STEP", str(failing_step))
    outcome = workspace.run_training(EVALUATION_TRACKER + textwrap.dedent(source) + loop)
    assert_reproduced(outcome, "nonfinite-forward", ".sum() /")
    assert outcome.stdout == ""


def test_type_aliases_type_parameters_and_cached_functions(workspace):
    assert_replays_without_evaluation(
        workspace,
        """
        import functools, typing
        type Batch[T: evaluate()] = tuple[T, evaluate(), Undefined]
        Scale = typing.NewType("Scale", float)
        @functools.cache
        def get_scale():
            return Scale(2.0)
        class Model[T: evaluate(), **P, *Ts](nn.Linear):
            input_type = Batch[int] | None
            def forward[U: Undefined](self, inputs: Batch[U]):
                return super().forward(typing.cast(Batch, inputs)) * get_scale()
        """,
    )


@needs_3_14
def test_deferred_annotations(workspace):
    assert_replays_without_evaluation(
        workspace,
        """
        import dataclasses, typing
        if typing.TYPE_CHECKING:
            from torch import Tensor
        @dataclasses.dataclass
        class Config:
            parent: Config | None = None
            scale: Tensor = 2.0
        class Output(typing.NamedTuple):
            value: Tensor
        class Model(nn.Linear):
            cache: evaluate()
            def forward(self, inputs: Tensor, config: evaluate(), *, default=Config()) -> Tensor:
                return Output(super().forward(inputs)).value * config.scale * default.scale
        """,
        arguments="[Config()]",
    )


@needs_3_15
def test_a_sentinel_keeps_its_identity(workspace):
    source = """
        MISSING = sentinel("MISSING")
        class Model(nn.Linear):
            def forward(self, inputs, mask, scale=MISSING):
                assert mask is MISSING and scale is MISSING
                return super().forward(inputs)
        """
    assert_replays_without_evaluation(workspace, source, arguments="[MISSING]")


@needs_3_15
@pytest.mark.parametrize("failing_step", [0, 2])
def test_lazy_imports(workspace, failing_step):
    workspace.write_file("def double(value):\n    return value * 2\n", "helper.py")
    workspace.write_file("print('imported')\n", "unused.py")
    source = """
        lazy import torch.nn.functional as F
        lazy import xml.dom, helper, unused, not_installed, this
        lazy from colorsys import rgb_to_hls
        lazy from helper import double
        class Model(nn.Linear):
            def forward(self, inputs):
                if not len(inputs):
                    print(unused, not_installed, this)
                hidden = F.silu(super().forward(inputs)) * rgb_to_hls(0.5, 0.5, 0.5)[1] * xml.dom.INDEX_SIZE_ERR
                return helper.double(double(hidden))
        """
    assert_replays_without_evaluation(workspace, source, failing_step=failing_step)


@needs_3_15
def test_an_error_in_a_lazily_imported_module_is_the_cause(workspace):
    workspace.write_file("RATE = 1 / 0\n", "helper.py")
    outcome = workspace.run_script("lazy import helper\nprint(helper.RATE)\n")
    workspace.write_file(outcome.stderr.partition("gpumon:")[0], "job.log")
    assert (outcome.cause["summary"], outcome.blamed_line) == ("ZeroDivisionError: division by zero", "RATE = 1 / 0\n")
    assert workspace.run_gpumon("explain", "job.log").stdout.startswith("gpumon: ZeroDivisionError")


@pytest.mark.parametrize(
    ("setting", "check"),
    [
        ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision() == 'medium'"),
        ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
        ("torch.backends.cudnn.allow_tf32 = False", "not torch.backends.cudnn.allow_tf32"),
        ("torch.backends.fp32_precision = 'tf32'", "torch.backends.cuda.matmul.fp32_precision == 'tf32'"),
    ],
)
def test_replay_restores_matmul_precision(workspace, setting, check):
    source = f"""
        {setting}
        class Model(nn.Linear):
            def forward(self, inputs):
                assert {check}
                return super().forward(inputs)
        """
    assert_replays_without_evaluation(workspace, source)


@pytest.mark.skipif(
    "disallow_implicit_grad_accumulation" not in inspect.signature(torch.autograd.backward).parameters,
    reason="needs torch 2.16",
)
def test_replay_forwards_every_keyword_of_backward(workspace):
    outcome = workspace.run_training(
        """
        hidden = nn.Linear(4, 4)(torch.ones(2, 4))
        (hidden.sin() + hidden.cos()).sum().backward(disallow_implicit_grad_accumulation=True)
        """
    )
    assert_reproduced(outcome, "exception", "disallow_implicit", exact=None)


def test_a_transformers_model_with_hidden_states_replays(workspace):
    outcome = workspace.run_training(
        """
        from transformers import LlamaConfig, LlamaModel
        sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
        model = LlamaModel(LlamaConfig(**sizes))
        optimizer = torch.optim.AdamW(model.parameters())
        for count in (2, 1, 0):
            hidden = model(input_ids=torch.randint(16, (4, 3)), output_hidden_states=True).hidden_states[-2]
            (hidden.sum() / count).backward()
            optimizer.step()
            optimizer.zero_grad()
        """
    )
    assert_reproduced(outcome, "nonfinite-forward", "/ count")


@needs_3_14
def test_the_c_stack_of_a_segfault_is_evidence(workspace):
    outcome = workspace.run_script("import ctypes\nctypes.string_at(8)")
    workspace.write_file(workspace.run_command(sys.executable, "-X", "faulthandler", "train.py").stderr, "job.log")
    (line,) = [line for line in outcome.cause["evidence"] if line.startswith("C stack")]
    assert line.startswith("C stack, innermost first: libc.so.6 < _ctypes") and "ffi_call" in line
    assert line in workspace.run_gpumon("explain", "job.log").stdout
    assert "ffi_call" in workspace.run_gpumon("show", "--markdown", "-").stdout.partition("native frames")[2]


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        ("_ZN2at6native9embeddingERKNS_6TensorES3_lbb", "at::native::embedding"),
        ("_Z4mainv", "main"),
        ("abort", "abort"),
    ],
)
def test_c_symbols_are_demangled(symbol, expected):
    assert c_stack.parse_frame(f'  Binary file "/lib/x.so", at {symbol}+0x4a [0x7f29]') == ("/lib/x.so", 0, expected)


def test_a_pidfd_is_opened_without_os_pidfd_open(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with open(exits.open_pidfd(os.getpid())) as pidfd, open(f"/proc/self/fdinfo/{pidfd.fileno()}") as info:
        assert f"Pid:\t{os.getpid()}\n" in info.read()
