"""Nodes that share a run directory, and the exporters. These jobs do not need torch."""

import json
import os
import signal
import socket
import sys

import pytest

from support.harness import wait_until

WAITING_JOB = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n"


def list_runs(workspace):
    return json.loads(workspace.run_gpumon("list", "--json").stdout)


def start_nodes(workspace, *sources):
    scripts = [workspace.write_file(source, f"node{index}.py") for index, source in enumerate(sources)]
    nodes = [workspace.start_gpumon("run", "--job", "shared-job", "--", sys.executable, script) for script in scripts]
    wait_until(
        lambda: sum("process_start" in path.read_text() for path in workspace.path.rglob("events.jsonl")) == len(nodes)
    )
    return nodes


def test_attach_follows_all_the_nodes_and_the_same_job_again_is_another_run(workspace):
    nodes = start_nodes(workspace, WAITING_JOB, WAITING_JOB + "raise ValueError('on the second node')")
    follower = workspace.start_gpumon("attach")
    assert "following" in follower.stderr.readline()
    workspace.write_file("", "go")
    assert "ValueError: on the second node" in follower.stderr.read()
    assert [node.wait() for node in nodes] == [0, 1]
    workspace.run_gpumon("run", "--job", "shared-job", "--", "true")
    assert [(run["state"], len(run["nodes"])) for run in list_runs(workspace)] == [("failed", 2), ("finished", 1)]
    assert len(list(workspace.path.rglob("*.zip"))) == 1


def test_a_node_that_is_killed_with_its_monitor_is_detected_afterwards(workspace):
    surviving_node, killed_node = start_nodes(
        workspace, WAITING_JOB + "raise OSError('Connection closed by peer')", WAITING_JOB
    )
    os.killpg(killed_node.pid, signal.SIGKILL)
    killed_node.wait()
    workspace.write_file("", "go")
    surviving_node.wait()
    assert json.loads(workspace.run_gpumon("show", "--json").stdout)["cause"]["rule"] == "node-vanished"


def test_events_are_appended_as_masked_lines_of_json(workspace):
    workspace.env["HUB_TOKEN"] = "a-very-secret-value"
    workspace.run_script("import os\nraise ValueError(os.environ['HUB_TOKEN'])", "--events", "exported.jsonl")
    text = (workspace.path / "exported.jsonl").read_text()
    event_types = [json.loads(line)["type"] for line in text.splitlines()]
    assert (event_types[0], event_types[-1], "exception" in event_types, "very-secret" in text) == (
        "job_start",
        "verdict",
        True,
        False,
    )


def test_the_command_on_failure_gets_no_shell_and_changes_neither_output_nor_status(workspace):
    hook = workspace.write_file("import sys\nprint(sys.argv[1:])\nsys.exit(9)", "hook.py")
    flags = ["--on-failure", f"{sys.executable} {hook} '$HOME; two words'"]
    failed = workspace.run_script("raise SystemExit(3)", *flags)
    assert (failed.status, failed.stdout) == (3, "")
    assert str(["$HOME; two words", str(failed.bundles[0])]) in failed.stderr
    assert "exited with status 9" in failed.stderr
    assert workspace.run_script("pass", *flags).stderr == ""


@pytest.mark.parametrize(
    ("option", "value", "expected_error"),
    [
        ("--metrics", "http", "not a port"),
        ("--metrics", "PORT_IN_USE", "cannot serve metrics on 127.0.0.1"),
        ("--events", "missing/events.jsonl", "cannot write events"),
        ("--on-failure", "no-such-program", "cannot run no-such-program"),
        ("--on-failure", "echo 'open", "quotation"),
    ],
)
def test_a_bad_option_is_refused_before_the_job_starts(workspace, option, value, expected_error):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = workspace.run_gpumon(
            "run", option, value.replace("PORT_IN_USE", str(server.getsockname()[1])), "--", "touch", "ran"
        )
    assert (result.returncode, expected_error in result.stderr, list(workspace.path.iterdir())) == (2, True, [])


def test_the_time_limit_is_queried_from_squeue_on_older_slurm(workspace):
    workspace.write_file("#!/bin/sh\necho 1-02:30:00 0:05", "bin/squeue").chmod(0o700)
    workspace.env |= {
        "PATH": f"{workspace.path}/bin:{workspace.env['PATH']}",
        "SLURM_JOB_ID": "77",
        "SLURMD_NODENAME": "gpu7",
    }
    outcome = workspace.run_script("import os\nos.kill(os.getpid(), 15)")
    assert outcome.cause["kind"] == "time-limit"
    assert "SLURM job 77; node gpu7; time limit 26 h 30 min" in outcome.stderr
