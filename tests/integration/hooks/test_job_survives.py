"""After any fault in gpumon or its environment, the job's weights, output and status match an unmonitored run."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support.harness import GPUMON, TORCH, Workspace
from support.paths import JOBS

pytestmark = pytest.mark.xdist_group("survives")

JOB = """
import os, sys
model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(2):
    for batch in torch.utils.data.DataLoader(torch.randn(1200 * (epoch + 1), 4), 8 << 3 * epoch, shuffle=True):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    print("epoch", epoch, flush=True)
    if epoch == 0:
        exec(input())
print([weight.sum().item() for weight in model.parameters()])
print("last words", file=sys.stderr)
"""
CAN_MOUNT = subprocess.run("unshare -m mount -t tmpfs none /tmp", shell=True, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def baseline_stdout(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("baseline"))
    result = workspace.run_command(sys.executable, workspace.write_file(TORCH + JOB), input="\n")
    assert (result.returncode, result.stderr) == (0, "last words\n")
    return result.stdout


def start_job(workspace, *flags, wrapper_command=()):
    script = workspace.write_file(TORCH + JOB)
    monitor = workspace.start_process(
        *wrapper_command, *GPUMON, "run", *flags, "--", sys.executable, script, stdin=subprocess.PIPE
    )
    assert monitor.stdout.readline() == "epoch 0\n"
    return monitor


def assert_job_unaffected(monitor, baseline_stdout, statement="", status=0):
    stdout, stderr = monitor.communicate(statement + "\n", timeout=120)
    job_stderr_lines = [
        line for line in stderr.splitlines() if not line.startswith(("gpumon: warning: ", "gpumon: not checked: "))
    ]
    assert ("epoch 0\n" + stdout, job_stderr_lines, monitor.returncode) == (baseline_stdout, ["last words"], status)
    return stderr


def test_an_exception_in_functions_of_the_hooks(workspace):
    script = JOBS / "faulty_hooks.py"
    hooked = workspace.run_gpumon("run", "--no-replay", "--", sys.executable, script, 8)
    reached_count, _, mismatches = hooked.stdout.splitlines()[1].partition(" ")
    assert (int(reached_count) > 10, mismatches) == (True, "{}")
    assert (hooked.stdout.split()[0], hooked.returncode) == (
        workspace.run_command(sys.executable, script, 8).stdout.split()[0],
        0,
    )
    assert any("injected fault" in finding["summary"] for finding in workspace.read_outcome().verdict["warnings"])


def test_a_killed_monitor(workspace, baseline_stdout):
    monitor = start_job(workspace)
    monitor.kill()
    assert_job_unaffected(monitor, baseline_stdout, status=-signal.SIGKILL)


def test_a_stopped_monitor(workspace, baseline_stdout):
    monitor = start_job(workspace)
    monitor.send_signal(signal.SIGSTOP)
    flood = "import threading; [threading.Thread(target=int).start() for _ in range(3000)]"
    monitor.stdin.write(flood + "\n")
    monitor.stdin.flush()
    remaining_stdout = monitor.stdout.readline() + monitor.stdout.readline()
    monitor.send_signal(signal.SIGCONT)
    assert ("epoch 0\n" + remaining_stdout, monitor.wait()) == (baseline_stdout, 0)


def test_a_deleted_run_directory(workspace, baseline_stdout):
    monitor = start_job(workspace)
    shutil.rmtree(workspace.path / ".gpumon")
    assert_job_unaffected(monitor, baseline_stdout)


@pytest.mark.skipif(not CAN_MOUNT, reason="needs a mount namespace")
@pytest.mark.parametrize(
    "statement",
    [
        "os.system('cat /dev/zero > small/filler 2> /dev/null; cat /dev/zero > /dev/shm/filler 2> /dev/null')",
        "os.system('mount --bind -o ro small/runs small/runs')",
    ],
    ids=["full disk and shared memory", "read-only"],
)
def test_a_run_directory_that_becomes_unwritable(workspace, baseline_stdout, statement):
    mounts = 'mkdir small; for at in small /dev/shm; do mount -t tmpfs -o size=4m none $at; done; exec "$@"'
    assert_job_unaffected(
        start_job(workspace, "--dir", "small/runs", wrapper_command=("unshare", "-m", "sh", "-c", mounts, "sh")),
        baseline_stdout,
        statement,
    )


def test_long_paths_a_users_modules_and_two_jobs_at_once(workspace, baseline_stdout):
    deep_directory = workspace.path.joinpath(*["directory with a long name"] * 8)
    deep_directory.mkdir(parents=True)
    workspace.env["TMPDIR"] = str(deep_directory)
    for name in ("hooks", "monitor"):
        workspace.write_file(f"WHOSE = {name!r}", f"{name}.py")
    for monitor in [start_job(workspace, "--dir", deep_directory), start_job(workspace, "--dir", deep_directory)]:
        check = "import hooks, monitor; assert (hooks.WHOSE, monitor.WHOSE) == ('hooks', 'monitor')"
        assert assert_job_unaffected(monitor, baseline_stdout, check) == "last words\n"
    assert len(list(deep_directory.glob("*/run.json"))) == 2


def test_gpumon_inside_gpumon(workspace, baseline_stdout):
    assert (
        assert_job_unaffected(
            start_job(workspace, wrapper_command=(*GPUMON, "run", "--dir", "outer", "--")), baseline_stdout
        )
        == "last words\n"
    )
    assert not list(workspace.path.rglob("*.zip"))


def test_a_thousand_children_and_floods_of_output_and_exceptions(workspace):
    outcome = workspace.run_script(
        """
        import os, sys, threading
        for _ in range(1000):
            os.waitpid(os.fork() or os._exit(0), 0)
        threading.excepthook = lambda _: None
        for _ in range(2000):
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start()
            thread.join()
        for number in range(400_000):
            print(number, "x" * 60)
        """
    )
    assert outcome.stdout == "".join(f"{number} {'x' * 60}\n" for number in range(400_000))
    assert (outcome.status, outcome.bundles, len(outcome.stderr.splitlines())) == (0, [], 1)
    assert sum(file.stat().st_size for file in workspace.path.glob(".gpumon/*/*")) < 32 << 20


def test_the_jobs_own_excepthook_signal_handlers_and_faulthandler(workspace):
    script = workspace.write_file(
        TORCH
        + """
import faulthandler, signal, sys
faulthandler.enable()
sys.excepthook = lambda kind, error, _: print("own hook", kind.__name__)
class Alarm(Exception):
    pass
def ring(*_):
    raise Alarm
signal.signal(signal.SIGALRM, ring)
model = nn.Linear(4, 1)
optimizer, heard = torch.optim.SGD(model.parameters()), 0
for number in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-3 + number * 2e-5)
        for _ in range(500):
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
    except Alarm:
        heard += 1
        torch.set_grad_enabled(True)  # The optimizer's own clean-up may have been cut short.
print(heard > 90, faulthandler.is_enabled(), signal.getsignal(signal.SIGALRM) is ring)
for divisor in (1, 1, 0):
    optimizer.zero_grad()
    (model(torch.ones(4)) / divisor).sum().backward()
    optimizer.step()
raise KeyError
"""
    )
    hooked = workspace.run_gpumon("run", "--", sys.executable, script)
    assert (hooked.stdout, hooked.returncode) == ("True True True\nown hook KeyError\n", 1)
    assert "/ divisor" in workspace.read_outcome().blamed_line


def test_a_torch_that_lacks_a_private_name_falls_back_with_a_notice(workspace, baseline_stdout):
    patch = "from gpumon_hooks.process import import_hooks\n"
    patch += (
        "import_hooks._waiting.get('torch', []).insert(0, lambda torch: delattr(torch._C, '_current_graph_task_id'))\n"
    )
    workspace.write_file(patch, "site/sitecustomize.py")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    assert "not checked: losses, gradients, weights" in assert_job_unaffected(start_job(workspace), baseline_stdout)


@pytest.mark.parametrize("python", [*filter(None, os.environ.get("GPUMON_TEST_TORCHES", "").split(":"))])
def test_other_versions_of_python_and_torch(workspace, python):
    """GPUMON_TEST_TORCHES lists interpreters that have their own torch installation."""
    script = JOBS / "unchanged.py"
    assert workspace.run_monitored(python, script).stdout == workspace.run_command(python, script).stdout
    job = TORCH + JOB.replace("exec(input())", "model[1].register_forward_hook(lambda _, __, out: out.log())")
    outcome = workspace.run_monitored(python, workspace.write_file(job))
    assert (outcome.cause["op"], outcome.verdict["replay"]["exact"]) == ("aten.log", True)
