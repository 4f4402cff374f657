"""A job that moves to the background is monitored until it exits, and `gpumon run` returns when its command does."""

import contextlib
import http.client
import json
import socket
import sys

import pytest

from support.harness import TORCH, wait_until

WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
FAILING_JOB = WAIT_FOR_GO + "raise ValueError('late failure')\n"
DAEMONIZE = "import os\nos.fork() and os._exit(0)\nos.setsid()\nos.fork() and os._exit(0)\n"


@pytest.fixture(autouse=True)
def release_background_job(workspace):
    yield
    (workspace.path / "go").touch()


def get_run_state(workspace):
    return json.loads(workspace.run_gpumon("list", "--json").stdout)[0]["state"]


def finish_background_job(workspace):
    assert get_run_state(workspace) == "running"
    (workspace.path / "go").touch()
    return workspace.wait_for_event("verdict", lambda event: event["final"])["verdict"]


@pytest.mark.parametrize(
    ("launcher", "source"),
    [
        ('"$0" train.py > log 2>&1 &', FAILING_JOB),
        ('(sleep 1; setsid "$0" train.py &) > log 2>&1 &', FAILING_JOB),
        ('sleep 1 > log 2>&1 & "$0" train.py > log 2>&1 &', FAILING_JOB),
        ('exec "$0" train.py > log 2>&1', DAEMONIZE + FAILING_JOB),
    ],
    ids=["ampersand", "nested", "second of two", "double fork"],
)
def test_a_background_failure_is_reported_and_the_callers_pipes_close(workspace, launcher, source):
    workspace.write_file(source)
    result = workspace.run_gpumon("run", "--", "sh", "-c", launcher, sys.executable)
    assert (result.returncode, "continues in the background" in result.stderr) == (0, True)
    assert finish_background_job(workspace)["cause"]["summary"] == "ValueError: late failure"
    wait_until(lambda: get_run_state(workspace) == "failed")


def test_the_verdict_follows_the_output_of_a_job_that_keeps_its_streams(workspace):
    monitor = workspace.start_gpumon("run", "--", sys.executable, workspace.write_file(DAEMONIZE + FAILING_JOB))
    assert monitor.wait() == 0
    (workspace.path / "go").touch()
    assert "gpumon: ValueError: late failure" in monitor.stderr.read()
    assert b"ValueError: late failure" in workspace.read_outcome().read_member("output.txt")


def test_a_healthy_background_job_leaves_no_bundle(workspace):
    workspace.write_file(WAIT_FOR_GO)
    workspace.run_gpumon("run", "--", "sh", "-c", '"$0" train.py > log 2>&1 &', sys.executable)
    assert (finish_background_job(workspace)["cause"], workspace.read_outcome().bundles) == (None, [])
    wait_until(lambda: get_run_state(workspace) == "finished")


def test_metrics_are_served_for_a_background_job(workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    workspace.write_file(WAIT_FOR_GO)
    workspace.run_gpumon("run", "--metrics", port, "--", "sh", "-c", '"$0" train.py > log 2>&1 &', sys.executable)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=45)) as connection:
        connection.request("GET", "/metrics")
        assert b"gpumon_failed 0.0" in connection.getresponse().read()


def test_a_helper_that_outlives_training_is_not_a_background_job(workspace):
    workspace.write_file(FAILING_JOB, "helper.py")
    outcome = workspace.run_training(
        """
        import subprocess, sys
        subprocess.Popen([sys.executable, "helper.py"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        """
    )
    assert (outcome.stderr, get_run_state(workspace)) == ("", "finished")


def test_a_nan_in_a_background_job_is_replayed(workspace):
    training = "model = nn.Linear(2, 2)\n(model(torch.ones(2)).sum() / 0).backward()\n"
    workspace.write_file(WAIT_FOR_GO + TORCH + training + "torch.optim.SGD(model.parameters()).step()\n")
    monitor = workspace.start_gpumon("run", "--", "sh", "-c", '"$0" train.py &', sys.executable)
    assert monitor.wait() == 0
    (workspace.path / "go").touch()
    monitor.communicate()
    assert (workspace.read_outcome().cause["op"], workspace.read_outcome().verdict["replay"]["outcome"]) == (
        "aten.div",
        "reproduced",
    )
