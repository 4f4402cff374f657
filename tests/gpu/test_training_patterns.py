"""Training patterns that behave differently on CUDA than on the CPU."""

import sys
import textwrap

import pytest

from support.harness import TORCH

KILL_ON_HANG = "--hang-after", "3", "--kill-on-hang"
MODEL = "model = nn.Linear(8, 1).cuda()\noptimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
BAD_GRADIENT = """
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(8):
    optimizer.zero_grad()
    (model(torch.ones(4, 8, device="cuda")).square() * (step != 4)).sqrt().sum().backward()
    optimizer.step()
"""


def assert_reproduced(outcome, kind, line):
    assert outcome.verdict["replay"]["outcome"] == "reproduced", outcome.stderr[-1500:]
    assert (outcome.cause["kind"], line in outcome.blamed_line) == (kind, True), outcome.stderr[-1500:]


@pytest.mark.parametrize("unscale", ["pass", "scaler.unscale_(optimizer)"])
def test_a_fused_optimizer_that_grad_scaler_skips_on_every_step(workspace, unscale):
    source = f"""
        model, scaler = nn.Linear(8, 1).cuda(), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in range(50):
            optimizer.zero_grad()
            loss = (model(torch.ones(4, 8, device="cuda")).square().mean() - 100 * (step >= 5)).sqrt()
            scaler.scale(loss).backward()
            {unscale}
            scaler.step(optimizer)
            scaler.update()
        """
    assert_reproduced(workspace.run_training(source), "nonfinite-forward", ".sqrt()")


@pytest.mark.needs_emulator
def test_dropout_on_the_second_device(workspace):
    source = """
        model = nn.Sequential(nn.Linear(8, 6), nn.Dropout(0.5)).to("cuda:1")
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step in range(300):
            optimizer.zero_grad()
            outputs = model(torch.ones(1, 8, device="cuda:1"))
            (outputs / outputs.norm()).sum().backward()
            optimizer.step()
        print([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
        """
    outcome = workspace.run_training(source)
    assert_reproduced(outcome, "nonfinite-forward", "outputs.norm()")
    assert outcome.stdout == workspace.run_command(sys.executable, "train.py").stdout


def test_an_optimizer_that_steps_inside_backward(workspace):
    source = """
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).cuda()
        optimizers = {weight: torch.optim.Adam([weight], foreach=False) for weight in model.parameters()}
        def step_weight(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(step_weight)
        for step in range(8):
            (model(torch.randn(4, 8, device="cuda")).square().mean() / (step != 4)).backward()
        """
    assert_reproduced(workspace.run_training(source), "nonfinite-forward", "/ (step != 4)")


def test_a_default_device(workspace):
    outcome = workspace.run_training('torch.set_default_device("cuda")\nmodel = nn.Linear(8, 1)' + BAD_GRADIENT)
    assert_reproduced(outcome, "nonfinite-backward", ".sqrt()")
    assert outcome.verdict["replay"]["exact"] is True


def test_a_module_with_its_own_generator_replays_on_both_devices(workspace):
    source = """
        class Noisy(nn.Linear):
            def forward(self, inputs):
                return super().forward(inputs + torch.randn(inputs.shape, generator=self.noise, device=inputs.device))
        model = Noisy(8, 1).cuda()
        model.noise = torch.Generator("cuda").manual_seed(1)
        """
    outcome = workspace.run_training(textwrap.dedent(source) + BAD_GRADIENT)
    assert_reproduced(outcome, "nonfinite-backward", ".sqrt()")
    assert workspace.replay_bundle(outcome.bundles[0], "--device", "both")[1]["replay"]["comparison"].startswith(
        "fails on both"
    )


def test_a_cuda_bundle_replays_on_a_machine_without_a_gpu(workspace):
    source = """
        class Scaled(nn.Linear):
            def forward(self, inputs):
                return super().forward(inputs) / torch.zeros(4, device=self.device).to("cuda")
        model = Scaled(4, 4).cuda()
        model.device = torch.device("cuda")
        with torch.autocast("cuda", torch.bfloat16):
            model(torch.randn(4).cuda()).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        """
    bundle = workspace.run_training(source, "--no-replay").bundles[0]
    workspace.env["CUDA_VISIBLE_DEVICES"] = ""
    status, verdict = workspace.replay_bundle(bundle)
    assert (status, verdict["replay"]["device"], verdict["cause"]["op"]) == (0, "cpu", "aten.div"), verdict
    assert any(line.endswith("none here") for line in verdict["replay"]["differences"])


def test_a_gpu_only_fault_is_distinguished_from_a_fault_in_the_code(workspace):
    source = """
        class DeviceSpecific(nn.Linear):
            def forward(self, inputs):
                return super().forward(inputs) / (not inputs.is_cuda)
        model = DeviceSpecific(8, 1).cuda()
        model(torch.ones(8).cuda()).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        """
    verdict = workspace.replay_bundle(workspace.run_training(source, "--no-replay").bundles[0], "--device", "both")[1]
    assert verdict["replay"]["comparison"].startswith("fails only on the GPU")


def test_a_hang_on_the_autograd_thread(workspace):
    source = """
        import time
        for step in range(8):
            outputs = model(torch.ones(4, 8, device="cuda"))
            outputs.register_hook(lambda gradient: time.sleep(600) if step == 4 else None)
            outputs.sum().backward()
            optimizer.step()
        """
    outcome = workspace.run_training(MODEL + textwrap.dedent(source), *KILL_ON_HANG)
    assert (outcome.cause["kind"], "time.sleep(600)" in outcome.blamed_line) == ("hang", True), outcome.stderr


@pytest.mark.parametrize("wait", ["pass", "loss.item()", "torch.cuda.synchronize()"])
def test_a_stuck_kernel(workspace, wait):
    source = f"""
        for step in range(8):
            loss = model(torch.ones(4, 8, device="cuda")).sum()
            if step == 4:
                torch.cuda._sleep(10**11)
            {wait}
            loss.backward()
            optimizer.step()
        """
    outcome = workspace.run_training(MODEL + textwrap.dedent(source), *KILL_ON_HANG)
    assert outcome.cause["summary"] == "the job hangs: the process waits for the GPU", outcome.stderr
    assert outcome.cause["file"].endswith("train.py")


def test_a_cpu_child_that_is_forked_after_cuda_has_started(workspace):
    source = """
        import multiprocessing
        model(torch.ones(8, device="cuda")).sum().backward()
        optimizer.step()
        def evaluate():
            module = nn.Linear(2, 2)
            print([module(torch.ones(2)).sum().item() for _ in range(3)][0], flush=True)
        child = multiprocessing.get_context("fork").Process(target=evaluate)
        child.start()
        child.join()
        """
    outcome = workspace.run_training(MODEL + textwrap.dedent(source))
    assert (any(outcome.verdict.values()), outcome.stdout) == (
        False,
        workspace.run_command(sys.executable, "train.py").stdout,
    )


@pytest.mark.parametrize(("flags", "replay"), [((), "reproduced"), (("--light",), "unavailable")])
def test_a_nan_gets_its_step_although_the_check_is_asynchronous(workspace, flags, replay):
    outcome = workspace.run_training("model = nn.Linear(8, 1).cuda()" + BAD_GRADIENT, *flags)
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("nonfinite-backward", 4)
    assert outcome.verdict["replay"]["outcome"] == replay


@pytest.mark.parametrize("step_count", [1, 3])
def test_a_nonfinite_update_is_caught_one_step_later_or_at_exit(workspace, step_count):
    source = f"""
        model = nn.Embedding(9, 2).to("cuda", torch.half)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range({step_count}):
            model(torch.tensor([1], device="cuda")).sum().backward()
            optimizer.step()
        """
    outcome = workspace.run_training(source)
    assert (outcome.cause["kind"], outcome.cause["step"]) == ("nonfinite-update", 0)
    assert outcome.verdict["replay"]["outcome"] == "reproduced"


@pytest.mark.needs_emulator
@pytest.mark.parametrize(("flags", "expected"), [((), 50), (("--light",), 0)])
def test_the_hooks_wait_once_a_step_and_never_with_light(workspace, flags, expected):
    source = """
        import cuda_emulator
        inputs = torch.ones(4, 8, device="cuda")
        for step in range(60):
            if step == 10:
                before = cuda_emulator.counts()
            optimizer.zero_grad()
            torch.distributions.Normal(model(inputs), inputs[:, :1], validate_args=False).rsample().sum().backward()
            optimizer.step()
        print(cuda_emulator.counts().since(before).blocking)
        """
    outcome = workspace.run_training(MODEL + textwrap.dedent(source), *flags)
    assert (int(outcome.stdout), sum(len(event["rows"]) for event in outcome.get_events("steps"))) == (expected, 60)


@pytest.mark.needs_emulator
def test_a_nan_inside_a_replayed_graph_gets_its_step(workspace):
    """The emulator has no graphs, so this job replaces the native methods. test_full_size.py has a real graph."""
    source = """
        class NativeGraph(torch._C._CUDAGraph):
            def capture_begin(self, *args, **kwargs):
                torch.cuda.is_current_stream_capturing = lambda: True
            def capture_end(self):
                torch.cuda.is_current_stream_capturing = lambda: False
            capture_end_pre = capture_end_post = instantiate = capture_end
            def replay(self):
                with torch.no_grad():
                    loss.fill_(next(values))
                    model.weight.mul_(loss)
        class Graph(torch.cuda.CUDAGraph, NativeGraph):
            _has_graph_exec = True
            _get_rng_state_buffers = _post_instantiate = lambda self: None
        values, graph = iter([1.0, 1.0, 1.0, float("nan"), 1.0]), Graph()
        graph.capture_begin()
        (loss := model(torch.ones(8, device="cuda")).sum()).backward()
        optimizer.step()
        graph.capture_end()
        for _ in range(5):
            graph.replay()
        """
    outcome = workspace.run_monitored(sys.executable, workspace.write_file(TORCH + MODEL + textwrap.dedent(source)))
    assert (outcome.cause["kind"], outcome.cause["step"], outcome.cause["line"]) == ("nonfinite-forward", 3, None)
    assert "CUDA graph" in outcome.cause["evidence"][-1]
