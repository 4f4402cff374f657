"""Reading logs: what real jobs print, however it was saved, and which error is the cause."""

import json
import random
import re

import pytest

from gpumon.logs.log_match import MAX_KEPT_MATCHES
from gpumon.state.verdict import Verdict
from gpumon.views import text
from support.log_reading import (
    LOGS,
    explain_logs,
    format_kernel_assert,
    format_nccl_timeout,
    format_steps,
    format_traceback,
    get_finding_text,
    read_log,
)
from support.rule_cases import RULE_CASES

EXPECTED_CAUSES = {
    "anomaly": ("nonfinite-backward", "/job/anomaly.py", 4, None),
    "loader_bus": ("shm-full", None, None, None),
    "loader_files": ("fd-limit", "/job/loader.py", 22, None),
    "loader_key": ("exception", "/job/loader.py", 10, None),
    "pretty": ("exception", "/job/pretty.py", 4, None),
    "ranks_hangup": ("killed", None, None, None),
    "ranks_index": ("index-range", "/job/ranks.py", 23, 1),
    "ranks_kill": ("host-oom", None, None, 1),
    "ranks_segv": ("segfault", None, None, 1),
    "ranks_stall": ("hang", None, None, None),
    "save": ("disk-full", "/job/save.py", 4, None),
    "spawned": ("bad-distribution", "/job/spawned.py", 4, None),
}
PROGRESS_BAR = "\r 40%|████      | 4/10 [00:01<00:02, 3.10it/s]"
OOM = "RuntimeError: CUDA error: out of memory"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:12487"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T14:12:01 DUE TO TIME LIMIT ***\n"


def map_lines(transform):
    return lambda log: "".join(f"{transform(line, number)}\n" for number, line in enumerate(log.splitlines()))


LOG_TRANSFORMS = {
    "as printed": lambda log: log,
    "CRLF and a byte-order mark": lambda log: "\ufeff" + log.replace("\n", "\r\n"),
    "by PowerShell": lambda log: log.replace("\n", "\r\n").encode("utf-16") if log.isascii() else log,
    "colours": map_lines(lambda line, _: re.sub(r"\w*Error|Traceback|line \d+", "\x1b[1;31m\\g<0>\x1b[0m", line)),
    "colours without escapes": map_lines(lambda line, _: f"[31m{line}[0m"),
    "stray bytes": lambda log: b"\xff\x00" + log.encode().replace(b"\n", b"\xfe\x07\n"),
    "no-break spaces": lambda log: log.replace(" ", "\xa0"),
    "no indentation": map_lines(lambda line, _: " ".join(line.split())),
    "double spacing": lambda log: log.replace("\n", "\n\n"),
    "quoted": map_lines(lambda line, _: f"> {line}"),
    "timestamps": map_lines(lambda line, number: f"2026-01-02T14:12:{number % 60:02}.123Z {line}"),
    "srun labels": map_lines(lambda line, _: f" 0: {line}"),
    "compose labels": map_lines(lambda line, _: f"trainer-1  | {line}"),
    "Ray labels": map_lines(lambda line, _: f"\x1b[36m(Worker pid=77, ip=10.0.0.2)\x1b[0m {line}"),
    "Docker's JSON": map_lines(lambda line, _: json.dumps({"log": f"{line}\n", "stream": "stderr"})),
    "after a progress bar": lambda log: PROGRESS_BAR * 3 + log,
}


def get_kind_and_location(cause):
    return cause.kind, cause.file, cause.line, cause.rank


@pytest.mark.parametrize("transform_name", LOG_TRANSFORMS)
@pytest.mark.parametrize("name", EXPECTED_CAUSES)
def test_a_real_log_reads_the_same_however_it_was_saved(name, transform_name):
    assert (
        get_kind_and_location(explain_logs(LOG_TRANSFORMS[transform_name](read_log(name))).cause)
        == EXPECTED_CAUSES[name]
    )


@pytest.mark.parametrize("name", ["loader_key", "ranks_index", "save", "spawned"])
def test_a_log_joined_into_one_line_reads_the_same(name):
    assert get_kind_and_location(explain_logs(" ".join(read_log(name).split())).cause) == EXPECTED_CAUSES[name]


@pytest.mark.parametrize("name", EXPECTED_CAUSES)
def test_the_verdict_does_not_depend_on_where_blocks_end(name):
    assert explain_logs(read_log(name), block_size=37) == explain_logs(read_log(name))


def test_a_notebooks_traceback_is_read():
    log = "KeyError   Traceback (most recent call last)\nCell In[3], line 2\n----> 2 a['b']\n\nKeyError: 'b'"
    cause = explain_logs(log).cause
    assert (cause.file, cause.line, cause.source) == ("Cell In[3]", 2, "a['b']")


def test_an_older_notebooks_traceback_is_read():
    log = "KeyError   Traceback (most recent call last)\n<ipython-input-3-ab> in <module>()\n----> 2 fit()\n\n"
    cause = explain_logs(log + "/job/net.py in fit(a)\n      8 b = {}\n----> 9 b[a]\n\nKeyError: 'b'").cause
    assert (cause.file, cause.line, cause.function, cause.source) == ("/job/net.py", 9, "fit", "b[a]")


@pytest.mark.parametrize("between", ["\n      return dense(x)\nNode: 'dense'\n", "\n\n"])
def test_tensorflows_graph_error_gives_the_ops_line_and_the_message_after_it(between):
    origin = "Detected at node 'dense' defined at (most recent call last):\n    File \"/job/net.py\", line 5, in call"
    log = (
        format_traceback("ResourceExhaustedError: Graph execution error:")
        + f"\n{origin}{between}OOM when allocating tensor\n"
    )
    cause = explain_logs(log).cause
    assert (*get_kind_and_location(cause), cause.evidence) == (
        "gpu-oom",
        "/job/net.py",
        5,
        None,
        ["OOM when allocating tensor"],
    )


def test_a_childs_signal_is_found_at_the_end_of_a_wrapped_command():
    log = format_traceback(
        "subprocess.CalledProcessError: Command '['python',\n" + "'--option',\n" * 30 + "'-x']' died with"
    )
    assert explain_logs(log + "<Signals.SIGKILL: 9>.\n").cause.kind == "host-oom"


def test_a_logger_prefix_is_inferred_from_the_frames():
    cause = explain_logs(
        format_traceback(OOM, "/job/net.py:forward", prefix="ERROR 01-02 14:12:01 [core.py:88] ")
    ).cause
    assert (cause.summary, cause.file, cause.source) == (OOM, "/job/net.py", "work()")


@pytest.mark.parametrize("prefixes", [("[rank0]: ", "[rank1]: "), ("r12i0n7:0: ", "r12i0n8:1: ")])
def test_interleaved_output_is_separated_by_rank(prefixes):
    logs = (
        format_traceback(PEER, "/job/a.py:wait", prefix=prefixes[0]),
        format_traceback(OOM, "/job/b.py:work", prefix=prefixes[1]),
    )
    interleaved = "".join(map("".join, zip(*(log.splitlines(keepends=True) for log in logs), strict=True)))
    verdict = explain_logs(interleaved)
    assert [(finding.rank, finding.file) for finding in verdict.get_findings()] == [(1, "/job/b.py"), (0, "/job/a.py")]


@pytest.mark.parametrize(("other", "file"), [(OOM, "/job/b.py"), (PEER, None)])
def test_interleaved_frames_are_trusted_only_if_the_errors_are_the_same(other, file):
    logs = format_traceback(other, "/job/b.py:work"), format_traceback(OOM, "/job/b.py:work")
    cause = explain_logs(
        "".join(map("".join, zip(*(log.splitlines(keepends=True) for log in logs), strict=True)))
    ).cause
    assert (cause.summary, cause.file) == (OOM, file)


def test_a_traceback_truncated_at_either_end_gives_a_partial_finding():
    lines = format_traceback(OOM, "/job/net.py:forward").splitlines(keepends=True)
    without_start, without_end = explain_logs("".join(lines[2:])).cause, explain_logs("".join(lines[:-1])).cause
    assert (without_start.summary, without_start.file) == (OOM, "/job/net.py")
    assert (without_end.summary, without_end.file) == ("a traceback without its last line", "/job/net.py")


def test_the_line_in_the_log_is_counted_as_an_editor_counts_it():
    assert (
        explain_logs(format_steps(30_000) + PROGRESS_BAR * 50 + "\n" + format_traceback(OOM)).cause.log_line == 30_005
    )


HEALTHY_LOGS = {
    "steps": format_steps(50),
    "metrics": "Test Error: 0.3\nRootMeanSquaredError: 0.5\nval_loss: nan\n" * 5,
    "NaN until the first value": format_steps(4, "nan") + format_steps(9),
    "a skipped step": format_steps(4) + format_steps(1, "inf") + format_steps(4),
    "one last NaN": format_steps(4) + format_steps(1, "nan"),
    "a caught error": format_steps(3) + format_traceback("OSError: bad image", outermost="load") + format_steps(3),
    "a caught error in the script": format_steps(3) + format_traceback(OOM) + format_steps(3),
    "a caught error at the end": format_traceback("OSError: no upload", outermost="upload") + "Training finished.\n",
    "a warning": "/job/a.py:3: UserWarning: RuntimeError: CUDA out of memory may follow\n  warn()\n" + OOM[14:],
    "an ignored error": "Exception ignored in: <function Loader.__del__>\n"
    + format_traceback("AssertionError", outermost="f"),
    "a logger's thread": "Exception in thread Sender:\n"
    + format_traceback("BrokenPipeError").replace("/job", "/x/site-packages"),
    "a printed stack": '  File "/job/train.py", line 7, in <module>\n    step()\n' + format_steps(20),
    "Ctrl-C": format_steps(3)
    + format_traceback("KeyboardInterrupt")
    + format_traceback("BrokenPipeError: [Errno 32] Broken pipe"),
    "prose": "Killed by the dragon, he fell.\nTerminated: true\nAborted episodes: 3\nException handling is hard\n",
    "a harmless Xid": "[ 812.100] NVRM: Xid (PCI:0000:3b:00): 63, pid=4112, Row Remapper\n",
}


@pytest.mark.parametrize("name", HEALTHY_LOGS)
def test_a_healthy_log_has_no_cause(name):
    assert explain_logs(HEALTHY_LOGS[name]).cause is None


def test_ctrl_c_reports_the_interrupted_location():
    (warning,) = explain_logs(format_traceback("KeyboardInterrupt", "/job/data.py:wait")).warnings
    assert (warning.kind, warning.file) == ("interrupted", "/job/data.py")


@pytest.mark.parametrize(
    "earlier_log",
    [
        format_traceback("ModuleNotFoundError: No module named 'apex'", outermost="probe"),
        format_traceback("OSError: bad image", outermost="load") + format_steps(1),
        format_traceback("KeyError: 'x'") + format_steps(30),
        TIME_LIMIT + format_steps(30),
    ],
)
def test_an_error_after_which_the_job_continued_is_only_a_warning(earlier_log):
    verdict = explain_logs(earlier_log + format_traceback(OOM))
    assert (verdict.cause.summary, len(verdict.warnings)) == (OOM, 1)


def test_an_ignored_warning_does_not_hide_the_error_after_it():
    log = "Exception ignored in: <_io.FileIO name='a'>\nResourceWarning: unclosed file\n" + format_traceback(OOM)
    assert explain_logs(log).cause.summary == OOM


def test_a_dead_worker_is_the_cause_however_long_the_other_processes_continue():
    log = (
        "Process Worker-2:\n"
        + format_traceback(OOM, outermost="_bootstrap")
        + format_steps(500)
        + format_traceback("IndexError: empty")
    )
    assert explain_logs(log).cause.summary == OOM


def test_a_persistent_nan_outranks_the_error_that_it_causes():
    verdict = explain_logs(
        format_steps(90_000) + format_steps(2, "nan") + format_traceback("ValueError: Input contains NaN.")
    )
    assert (verdict.cause.rule, verdict.cause.log_line, len(verdict.consequences)) == ("nan-loss", 90_001, 1)


def test_an_assert_is_folded_and_outranks_the_error_printed_before_it():
    error = format_traceback("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", prefix="[rank1]: ")
    cause = explain_logs(error + format_kernel_assert("t >= 0 && t < n_classes") * 64).cause
    assert (*get_kind_and_location(cause), cause.log_line) == ("index-range", None, None, 1, 5)
    assert "in 64 threads" in get_finding_text(cause)


def test_the_rank_that_did_not_time_out_is_the_suspect():
    assert (
        "rank 2 stayed silent"
        in explain_logs(format_nccl_timeout(0) + format_nccl_timeout(1) + format_nccl_timeout(3)).cause.summary
    )
    assert "silent" not in explain_logs(format_nccl_timeout(6)).cause.summary


@pytest.mark.parametrize(
    "consequence_log",
    [format_traceback(PEER), format_nccl_timeout(0), "Terminated\n", "a.py exits with return code = 1\n"],
)
def test_the_real_failure_is_found_in_whichever_file_it_is(consequence_log):
    assert [
        explain_logs(*logs).cause.summary
        for logs in ((consequence_log, format_traceback(OOM)), (format_traceback(OOM), consequence_log))
    ] == [OOM, OOM]


def test_the_kernel_log_confirms_a_suspected_oom_kill():
    kernel = "[ 812.100] Out of memory: Killed process 4112 (python) total-vm:9000kB\n"
    assert "likely: " in get_finding_text(explain_logs("Killed\n").cause)
    assert explain_logs("Killed\n", kernel).cause.rule == "out-of-memory-killer"


def test_four_messages_about_one_abort_give_one_finding():
    log = "terminate called after throwing an instance of 'std::runtime_error'\n  what():  no\n"
    assert len(explain_logs(f"{log}Fatal Python error: Aborted\nAborted (core dumped)\n").get_findings()) == 1


@pytest.mark.parametrize(
    "banner",
    [
        "[n1:4112] Signal: Segmentation fault (11)",
        "[n1:4112:0:4112] Caught signal 11 (Segmentation fault: address not mapped)",
        "(Worker pid=4112) *** SIGSEGV received at time=1767363121 on cpu 3 ***",
        "[ 812.100] python3[4112]: segfault at 0 ip 00007f sp 00007f error 4",
        "[1]    4112 segmentation fault  python train.py",
        "job.sh: line 9:  4112 Segmentation fault      (core dumped) python train.py",
    ],
)
def test_a_segfault_is_parsed_from_each_message_format(banner):
    cause = explain_logs(f"{banner}\n").cause
    assert (cause.kind, cause.pid) == ("segfault", 4112)


def test_an_error_that_a_child_logged_outranks_its_parents_report_however_late():
    log = (
        format_traceback(OOM, outermost="serve")
        + "shutting down\n" * 30
        + format_traceback("RuntimeError: failed. See root cause above.")
    )
    assert explain_logs(log).cause.summary == OOM


def test_a_compile_error_points_at_the_line_that_was_traced():
    logged = format_traceback("RuntimeError: a and b must have same reduction dim", outermost="dispatch")
    error = "TorchRuntimeError: when making a fake call\n  got RuntimeError('a and b must have same reduction dim')"
    cause = explain_logs(
        logged + format_traceback(error) + '\nfrom user code:\n   File "/job/net.py", line 3, in f\n'
    ).cause
    assert (cause.rule, cause.file) == ("shape-mismatch", "/job/net.py")


def test_two_logs_with_independent_failures_have_no_known_order():
    assert "which log's failure came first" in get_finding_text(
        explain_logs(format_traceback(OOM), format_traceback("KeyError: 'a'")).cause
    )
    assert "came first" not in get_finding_text(explain_logs(format_traceback(OOM), format_traceback(PEER)).cause)


def test_the_advice_quotes_the_command_from_the_log():
    log = "(env) me@box:~$ python train.py --lr 1 2>&1 | tee log\nKilled\n"
    assert explain_logs(log).cause.advice.endswith("gpumon run -- python train.py --lr 1")


def test_errors_past_the_limit_are_counted_and_the_last_is_still_found():
    caught = format_traceback("OSError: bad image", outermost="load") + format_steps(1)
    verdict = explain_logs(caught * (2 * MAX_KEPT_MATCHES + 5) + format_traceback(OOM))
    assert (verdict.cause.summary, "6 were left out" in verdict.warnings[-1].summary) == (OOM, True)


@pytest.mark.parametrize("filler", ["a", " ", "a.", "1", "[", 'File "', "Error: ", "\x1b[", "loss ", "(pid=1) ", "\r"])
def test_an_error_is_found_after_a_huge_line(filler):
    assert (
        explain_logs("Killed by " + filler * (600_000 // len(filler)) + "\n" + format_traceback(OOM)).cause.summary
        == OOM
    )


def corrupt_log(generator, logs):
    data = bytearray(generator.choice(logs))
    for _ in range(generator.randrange(1, 12)):
        offset, other = generator.randrange(len(data) + 1), generator.choice(logs)
        start = generator.randrange(len(other))
        pieces = [b"", generator.randbytes(4), other[start : start + generator.randrange(400)], b"9" * 30, b"\n"]
        data[offset : offset + generator.choice([0, 1, 20, 300])] = generator.choice(pieces) * generator.choice(
            [1, 1, 1, 20]
        )
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
def test_a_corrupted_log_gives_a_verdict_that_is_safe_to_print(seed):
    generator = random.Random(seed)
    logs = [*(path.read_bytes() for path in sorted(LOGS.iterdir())), *(log.encode() for log, _ in RULE_CASES.values())]
    for _ in range(150):
        verdict = explain_logs(*(corrupt_log(generator, logs) for _ in range(generator.choice([1, 1, 3]))))
        assert Verdict.from_json(verdict.to_json()) == verdict
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text.render_verdict(verdict, None))
