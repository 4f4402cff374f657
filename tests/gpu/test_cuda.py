"""Small CUDA jobs, on a GPU or on the emulator."""

import pickle
import signal
import sys
import textwrap

import pytest
import torch

SETUP = """
import os, time
import torch.nn.functional as F
model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8)).cuda()
optimizer = torch.optim.Adam(model.parameters())
def train(loss, steps=6):
    for step in range(steps):
        optimizer.zero_grad()
        value = loss(model(torch.randn(4, 8, device="cuda")), step)
        value.backward()
        optimizer.step()
    return value.item()
def index(step):
    return torch.tensor([1, 2, 77 if step == 4 else 3, 0], device="cuda")
"""


def run_cuda_job(workspace, source, *flags):
    return workspace.run_training(SETUP + textwrap.dedent(source), *flags)


def assert_reproduced(outcome, kind, line):
    replay = outcome.verdict["replay"]
    assert (replay["outcome"], replay["device"]) == ("reproduced", "cuda:0"), outcome.stderr[-2000:]
    assert (outcome.cause["kind"], outcome.cause["step"], line in outcome.blamed_line) == (kind, 4, True), outcome.cause


@pytest.mark.parametrize(
    ("kind", "expression"),
    [
        ("index-range", "F.embedding(index(step), y)"),
        ("index-range", "y.gather(1, index(step)[:, None])"),
        ("index-range", "F.cross_entropy(y, index(step))"),
        ("index-range", "y[:, index(step)]"),
        ("value-range", "F.binary_cross_entropy(y.sigmoid() + (step == 4), torch.ones_like(y))"),
        ("value-range", "y.sum() + torch.multinomial(y.detach().softmax(1) - float(step == 4), 1)"),
    ],
)
def test_each_assert_is_traced_to_its_line(workspace, kind, expression):
    outcome = run_cuda_job(workspace, f"train(lambda y, step: ({expression}).sum())")
    assert_reproduced(outcome, kind, expression)
    assert any(line.startswith("the kernel asserted") for line in outcome.cause["evidence"])


@pytest.mark.needs_gpu
def test_an_assert_in_a_compiled_kernel(workspace):
    outcome = run_cuda_job(
        workspace,
        """
        @torch.compile
        def look_up(rows, table):
            return F.embedding(rows, table).sin()
        train(lambda y, step: look_up(index(step), y).sum())
        """,
    )
    assert_reproduced(outcome, "index-range", "F.embedding")


def test_payload_and_ticket_survive_an_assert_and_an_abort(workspace):
    outcome = run_cuda_job(
        workspace,
        """
        try:
            train(lambda y, step: F.embedding(index(step), y).sum())
        except RuntimeError:
            os.abort()
        """,
    )
    assert outcome.status == -signal.SIGABRT
    assert outcome.get_events("notice") == []
    assert_reproduced(outcome, "index-range", "F.embedding")
    assert "77" in outcome.cause["summary"]
    assert workspace.replay_bundle(outcome.bundles[0], "--device", "cpu")[0] == 0


def test_an_illegal_access(workspace):
    outcome = run_cuda_job(
        workspace,
        """
        class Wild(nn.Module):
            def forward(self, y, far):
                if far:
                    storage = torch._C._construct_storage_from_data_pointer(1 << 40, y.device, 4096)
                    torch.empty(0, device=y.device).set_(storage).add_(1)
                return y.sum()
        wild = Wild()
        train(lambda y, step: wild(y, step == 4))
        """,
    )
    assert outcome.cause["kind"] == "cuda-illegal-access"
    assert (outcome.verdict["replay"]["outcome"], "add_(1)" in outcome.blamed_line) == ("reproduced", True)


def test_out_of_memory_by_growth(workspace):
    outcome = run_cuda_job(
        workspace,
        """
        kept, share = [], torch.cuda.get_device_properties(0).total_memory // 200
        torch.cuda.set_per_process_memory_fraction(0.1)
        def loss(y, step):
            time.sleep(0.06)
            kept.append(torch.empty(share, dtype=torch.uint8, device="cuda"))
            return y.sum()
        train(loss, 100)
        """,
    )
    assert (outcome.cause["kind"], "grows by" in outcome.cause["summary"]) == ("gpu-oom", True), outcome.cause
    snapshot = pickle.loads(outcome.read_member("memory_snapshot.pickle"))
    assert "total_allocated" in torch.cuda._memory_viz.segsum(snapshot) and snapshot["segments"]


def test_a_retried_allocation_is_only_a_warning(workspace):
    outcome = run_cuda_job(
        workspace,
        """
        try:
            torch.empty(1 << 42, device="cuda")
        except torch.cuda.OutOfMemoryError:
            train(lambda y, step: y.sum())
        """,
    )
    assert (outcome.bundles, [warning["kind"] for warning in outcome.verdict["warnings"]]) == ([], ["gpu-oom"])


FORK_JOB = """
import multiprocessing as mp
child = mp.get_context("fork").Process(target=lambda: torch.ones(1, device="cuda"))
child.start()
child.join()
assert child.exitcode == 0
"""


def test_a_fork_after_cuda_names_both_lines(workspace):
    cause = run_cuda_job(workspace, FORK_JOB).cause
    assert (cause["kind"], sum("train.py:" in line for line in cause["evidence"])) == ("cuda-fork", 2)


def test_monitoring_a_cpu_step_does_not_break_a_later_fork(workspace):
    # Forward only: backward and the optimizer initialize the driver themselves, with or without gpumon.
    outcome = workspace.run_training("nn.Linear(2, 2)(torch.ones(2)).sum()\n" + FORK_JOB)
    assert (outcome.status, outcome.bundles) == (0, [])


@pytest.mark.parametrize(("flags", "max_synchronisations"), [((), 10), (("--light",), 0)])
def test_no_hidden_synchronisation(workspace, flags, max_synchronisations):
    source = """
        import warnings
        x = torch.ones(4, 8, device="cuda")
        def forward_and_backward():
            optimizer.zero_grad()
            torch.distributions.Normal(model(x * 2), x, validate_args=False).rsample().sum().backward()
        for _ in range(8):
            forward_and_backward()
            optimizer.step()
        torch.cuda._sleep(2_000_000_000)
        behind = torch.cuda.current_stream().record_event()
        forward_and_backward()
        waited = behind.query()
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(10):
                forward_and_backward()
                optimizer.step()
        print(int(waited), sum("synchronizing" in str(warning.message) for warning in caught))
        """
    waited, synchronisations = map(int, run_cuda_job(workspace, source, *flags).stdout.split())
    assert (waited, synchronisations <= max_synchronisations) == (0, True), synchronisations


@pytest.mark.parametrize("precision", ["enabled=False", "torch.bfloat16"])
def test_replay_is_bit_exact_with_dropout_tf32_and_autocast(workspace, precision):
    outcome = run_cuda_job(
        workspace,
        f"""
        torch.set_float32_matmul_precision("high")
        model.extra = nn.Parameter(torch.ones(3, device="cuda"))
        optimizer.add_param_group({{"params": [model.extra]}})
        def loss(y, step):
            with torch.autocast("cuda", {precision}):
                y = model(y)
            return y.float().square().sum() + (model.extra.square() * (step != 4)).sqrt().sum()
        train(loss)
        """,
    )
    assert_reproduced(outcome, "nonfinite-backward", ".sqrt()")
    assert outcome.verdict["replay"]["exact"] is True


def test_both_devices_agree_on_a_fault_in_the_code(workspace):
    bundle = run_cuda_job(workspace, "train(lambda y, step: y.sum() / (step != 4))", "--no-replay").bundles[0]
    assert workspace.replay_bundle(bundle, "--device", "both")[1]["replay"]["comparison"].startswith("fails on both")


def test_a_cpu_bundle_replays_on_the_gpu(workspace):
    source = "model = nn.Linear(2, 2)\n(model(torch.ones(2)).sum() / 0).backward()\n"
    bundle = workspace.run_training(source + "torch.optim.Adam(model.parameters()).step()", "--no-replay").bundles[0]
    status, verdict = workspace.replay_bundle(bundle, "--device", "cuda")
    assert (status, verdict["replay"]["device"]) == (0, "cuda:0")


@pytest.mark.needs_gpu
def test_cuda_graphs_give_the_same_numbers(workspace):
    outcome = run_cuda_job(
        workspace,
        """
        x, optimizer = torch.ones(4, 8, device="cuda"), torch.optim.Adam(model.parameters(), capturable=True)
        def step():
            optimizer.zero_grad()
            (model(x) * 2).square().sum().backward()
            optimizer.step()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for _ in range(5):
            graph.replay()
        print(model[0].weight.sum().item())
        """,
    )
    assert (outcome.status, outcome.stdout) == (0, workspace.run_command(sys.executable, "train.py").stdout)


def test_the_hooks_take_little_device_memory(workspace):
    source = """
        wide = torch.ones(4096, 8192, device="cuda").T
        print(train(lambda y, step: y.sum() + wide.amax()), torch.cuda.max_memory_allocated())
        """
    hooked, baseline = (
        run_cuda_job(workspace, source).stdout.split(),
        workspace.run_command(sys.executable, "train.py").stdout.split(),
    )
    assert (hooked[0], int(hooked[1]) - int(baseline[1]) <= 64 << 20) == (baseline[0], True)


@pytest.mark.needs_gpu
def test_live_nvml_and_cuda_state_are_in_the_bundle(workspace):
    cuda = run_cuda_job(workspace, "train(lambda y, step: y.sum())\ntime.sleep(2)\n1 / 0", "--no-replay").read_member(
        "cuda.json"
    )
    torch_device = cuda["torch"]["devices"][0]
    nvml_device = next(device for device in cuda["nvml"]["devices"] if device["uuid"] == torch_device["uuid"])
    assert (nvml_device["state"], nvml_device["memory_used"] > 0, torch_device["allocator"]["allocated_bytes"] > 0) == (
        "ok",
        True,
        True,
    )
    assert cuda["nvml"]["driver"] and cuda["torch"]["cudnn"] and cuda["cards_without_kernels"] == []
