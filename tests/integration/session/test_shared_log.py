"""A run's evidence has nothing that another process wrote to the job's log file."""

import subprocess
import sys
import zipfile

import pytest

from support.harness import wait_until

FOREIGN_TEXT = "foreign-text Indexing.cu:1553: block: [0,0,0], thread: [0,0,0] Assertion `srcIndex < size` failed."
# Prints each line of its input, and fails at the end of it.
ECHO_JOB = """
    import os, sys
    while line := sys.stdin.readline():
        print(line, end="", flush=True)
    os._exit(3)
    """


def send_line(workspace, process, text):
    process.stdin.write(text + "\n")
    process.stdin.flush()
    wait_until(lambda: text in (workspace.path / "shared.log").read_text())


def read_run_log(workspace):
    return "".join(path.read_text() for path in workspace.path.glob(".gpumon/*/output.log"))


def start_job(workspace, command, log):
    """Return the process whose input the job reads, and the monitor."""
    script, streams = workspace.write_file(ECHO_JOB), {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
    if command == "run":
        job = monitor = workspace.start_gpumon("run", "--", sys.executable, script, **streams)
    else:
        job = workspace.start_process(sys.executable, script, **streams)
        send_line(workspace, job, "before attach")
        monitor = workspace.start_gpumon("attach", job.pid)
    workspace.wait_for_event("process_start")
    return job, monitor


def finish_job(workspace, job, monitor):
    job.stdin.close()
    monitor.wait()
    with zipfile.ZipFile(workspace.read_outcome().bundles[0]) as bundle:
        return b"".join(map(bundle.read, bundle.namelist())).decode(errors="replace")


@pytest.mark.parametrize("command", ["run", "attach"])
@pytest.mark.parametrize("writer", ["own descriptor", "inherited descriptor", "transient"])
def test_another_writers_output_is_omitted(workspace, command, writer):
    (workspace.path / "shared.log").write_text(f"earlier {FOREIGN_TEXT}\n")
    with (workspace.path / "shared.log").open("a") as log:
        job, monitor = start_job(workspace, command, log)
        if writer == "inherited descriptor":
            other_writer = workspace.start_process("cat", stdin=subprocess.PIPE, stdout=log)
    if writer == "own descriptor":
        other_writer = workspace.start_process("tee", "-a", "shared.log", stdin=subprocess.PIPE)
    if writer == "transient":
        workspace.run_command("sh", "-c", 'echo "$0" >> shared.log', FOREIGN_TEXT)
    else:
        send_line(workspace, other_writer, "later " + FOREIGN_TEXT)
    evidence = finish_job(workspace, job, monitor) + read_run_log(workspace)
    assert "foreign-text" not in evidence and "srcIndex" not in evidence
    assert "another process writes there too" in workspace.read_outcome().verdict["unchecked"][0]


@pytest.mark.parametrize("command", ["run", "attach"])
def test_an_idle_writer_and_a_reader_cause_no_output_loss(workspace, command):
    with (workspace.path / "shared.log").open("w") as log:
        workspace.start_process("sleep", 600, stdout=log)
        job, monitor = start_job(workspace, command, log)
    # The interval in which this process closes the log counts as shared.
    wait_until(lambda: send_line(workspace, job, "first output") or "first output" in read_run_log(workspace))
    workspace.run_command("cat", "shared.log")
    send_line(workspace, job, "last output")
    assert "last output" in finish_job(workspace, job, monitor)


def test_attach_keeps_the_earlier_output_of_an_unshared_log(workspace):
    with (workspace.path / "shared.log").open("w") as log:
        job = workspace.start_process(
            sys.executable, workspace.write_file(ECHO_JOB), stdin=subprocess.PIPE, stdout=log, stderr=log
        )
    send_line(workspace, job, "before attach")
    monitor = workspace.start_gpumon("attach", job.pid)
    workspace.wait_for_event("process_start")
    send_line(workspace, job, "after attach")
    assert "before attach\nafter attach\n" in finish_job(workspace, job, monitor)
    assert workspace.read_outcome().verdict["unchecked"] == []
