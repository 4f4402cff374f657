"""The command `gpumon explain`."""

import gzip
import json
import os
import pty
import signal
import zipfile

import pytest

from support.log_reading import LOGS, format_steps, format_traceback

OOM = "RuntimeError: CUDA error: out of memory"


def run_explain(workspace, *arguments, **options):
    result = workspace.run_gpumon("explain", "--json", *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_the_summary_gives_the_cause_its_line_and_what_followed(workspace):
    output = workspace.run_gpumon("explain", LOGS / "ranks_index.log").stdout
    assert output.startswith("gpumon: an index is out of range")
    assert all(
        expected_text in output
        for expected_text in ("ranks.py:23", "ranks_index.log:35", "line 46, rank 0", "gpumon run --")
    )


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_standard_input_is_read(workspace, arguments):
    assert run_explain(workspace, *arguments, input=format_traceback(OOM))["cause"]["log"] == "standard input"


def test_a_directory_gives_its_logs_plain_or_gzipped_and_their_ranks(workspace):
    workspace.write_file(format_traceback("RuntimeError: Connection closed by peer"), "out/rank0.log")
    workspace.write_file(format_traceback("KeyError: 'in a source file'"), "out/a.py")
    (workspace.path / "out/rank1.log.gz").write_bytes(gzip.compress(format_traceback(OOM).encode()))
    (workspace.path / "out/weights.out").write_bytes(bytes(range(256)))
    verdict = run_explain(workspace, "out")
    assert verdict["warnings"][0]["summary"].startswith("left out: out/weights.out is not text")
    assert [(finding["log"], finding["rank"]) for finding in (verdict["cause"], *verdict["consequences"])] == [
        ("out/rank1.log.gz", 1),
        ("out/rank0.log", 0),
    ]


def test_a_truncated_gzip_file_is_read_up_to_the_truncation(workspace):
    (workspace.path / "a.gz").write_bytes(gzip.compress((format_traceback(OOM) + "bye\n" * 9).encode())[:-6])
    verdict = run_explain(workspace, "a.gz")
    assert (verdict["cause"]["summary"], "cut short" in verdict["warnings"][0]["summary"]) == (OOM, True)


def test_the_summary_of_a_healthy_log_states_the_limits_of_logs(workspace):
    output = workspace.run_gpumon("explain", workspace.write_file(format_steps(9), "a.log").name).stdout
    assert output.startswith("gpumon: no failure in 9 lines of a.log\n  a hang or a SIGKILL may leave no trace")


def test_escape_codes_and_secrets_do_not_pass_through(workspace):
    log = format_traceback("ValueError: \x1b]0;title\x07\x1bc\x9b2J hf_" + "a" * 30)
    output = workspace.run_gpumon("explain", input=log).stdout
    assert ("ValueError" in output, {"\x1b", "\x9b", "\x07"} & set(output), "hf_a" in output) == (True, set(), False)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["missing.log"], "cannot read missing.log: No such file"),
        (["empty.log"], "nothing to read in empty.log"),
        (["weights.bin"], "is not text"),
        (["crash.zip"], "gpumon show"),
        (["code"], "no file named like a log"),
        (["--follow", "-"], "needs a file"),
        (["--follow", "missing.log"], "cannot read"),
    ],
)
def test_bad_input_gets_one_line(workspace, arguments, expected_text):
    workspace.write_file("", "empty.log")
    workspace.write_file("", "code/train.py")
    (workspace.path / "weights.bin").write_bytes(bytes(range(256)) * 9)
    with zipfile.ZipFile(workspace.path / "crash.zip", "w") as bundle:
        bundle.writestr("a", "b")
    result = workspace.run_gpumon("explain", *arguments)
    assert (result.returncode, expected_text in result.stderr, result.stderr.count("\n")) == (2, True, 1)


@pytest.fixture
def terminal():
    master_fd, slave_fd = pty.openpty()
    yield master_fd, slave_fd
    os.close(master_fd)
    os.close(slave_fd)


def start_follow(workspace, terminal, log):
    process = workspace.start_gpumon("explain", "--follow", "--json", log, stderr=terminal[1])
    assert b"following" in os.read(terminal[0], 1000)
    return process


def test_follow_waits_for_the_failure_even_in_a_log_that_is_written_again(workspace, terminal):
    log = workspace.write_file(format_steps(99) + format_traceback("OSError: caught", outermost="load"), "a.log")
    process = start_follow(workspace, terminal, log)
    log.write_text(format_traceback(OOM))
    assert json.loads(process.communicate(timeout=60)[0])["cause"]["summary"] == OOM


def test_ctrl_c_ends_follow_with_the_verdict_so_far(workspace, terminal):
    process = start_follow(workspace, terminal, workspace.write_file(format_steps(9), "a.log"))
    process.send_signal(signal.SIGINT)
    assert json.loads(process.communicate(timeout=60)[0])["cause"] is None


def test_a_large_log_has_a_progress_bar_on_a_terminal(workspace, terminal):
    (workspace.path / "a.log").write_text(format_steps(1000) * 2000)
    workspace.start_gpumon("explain", "a.log", stderr=terminal[1])
    output = b""
    while b"100%" not in output:
        output += os.read(terminal[0], 1 << 16)
    assert b"reading" in output
