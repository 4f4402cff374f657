"""Hang detection: which process is blamed, and which long waits are not hangs."""

import json
import signal
import subprocess
import sys
import textwrap
import zipfile

import pytest

from support.harness import TORCH, wait_until

KILL_ON_HANG = ("--hang-after", "2", "--kill-on-hang")
TRAINING_PRELUDE = """
import multiprocessing, os, queue, re, subprocess, sys, threading, time
multiprocessing.set_start_method("fork")  # test_start_methods.py covers the others.
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def train(batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
train(torch.ones(3, 4))
"""
LOADER_JOB = """
LOCK = threading.Lock()
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        if index == 45:
            STUCK
        return torch.ones(4)
with LOCK:
    train(torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context="fork"))
"""


def add_prelude(text):
    return TRAINING_PRELUDE + textwrap.dedent(text)


@pytest.mark.parametrize(
    ("blocking_call", "expected_text"),
    [
        ("LOCK.acquire()", "held when this process was forked"),
        ("re.match('(a+)+b', 'a' * 99)", "it holds the GIL"),
        ("os.read(os.pipe()[0], 1)", "is blocked"),
    ],
)
def test_the_stuck_worker_is_named_and_not_the_trainer_that_waits(workspace, blocking_call, expected_text):
    outcome = workspace.run_training(add_prelude(LOADER_JOB.replace("STUCK", blocking_call)), *KILL_ON_HANG)
    assert (outcome.status, outcome.cause["kind"], outcome.cause["sample"]) == (-signal.SIGTERM, "hang", 45), (
        outcome.stderr
    )
    assert (blocking_call in outcome.blamed_line, expected_text in outcome.stderr) == (True, True), outcome.stderr
    assert "waits for a batch" in outcome.verdict["consequences"][0]["summary"]
    blamed_dump = next(
        stack_dump for stack_dump in outcome.read_member("stacks.json") if stack_dump["pid"] == outcome.cause["pid"]
    )
    assert {"index": "45"}.items() <= next(
        frame_locals for frame_locals in blamed_dump["threads"][0]["locals"][::-1] if "index" in frame_locals
    ).items()
    assert blamed_dump["threads"][0]["native"]


@pytest.mark.parametrize(
    "producer", ["threading.Thread, queue.Queue()", "multiprocessing.Process, multiprocessing.Queue()"]
)
def test_a_dead_producer_is_the_cause_and_the_hang_follows(workspace, producer):
    job = f"""
        Worker, batches = {producer}
        def produce():
            for number in range(9):
                batches.put(1 / (5 - number))
        def beat():
            while True:
                time.sleep(0.2)
        Worker(target=produce).start()
        threading.Thread(target=beat, daemon=True).start()
        train(torch.full((4,), batches.get()) for _ in range(9))
        """
    outcome = workspace.run_training(add_prelude(job), *KILL_ON_HANG)
    assert (outcome.cause["kind"], "5 - number" in outcome.blamed_line) == ("exception", True), outcome.stderr
    assert [finding["kind"] for finding in outcome.verdict["consequences"]] == ["hang"]


def test_a_stuck_pool_worker_is_named(workspace):
    job = """
        def work(number):
            while number == 3:
                time.sleep(0.1)
        multiprocessing.get_context("fork").Pool(2).map(work, range(6), 1)
        """
    outcome = workspace.run_training(add_prelude(job), *KILL_ON_HANG)
    assert ("PoolWorker" in outcome.cause["summary"], outcome.cause["function"]) == (True, "work")


def test_both_sides_of_a_deadlock_are_named(workspace):
    job = """
        first, second, both_hold_one = threading.Lock(), threading.Lock(), threading.Barrier(2)
        def take(one, other):
            with one:
                both_hold_one.wait()
                with other:
                    pass
        threading.Thread(target=take, args=(second, first), name="logger").start()
        take(first, second)
        """
    outcome = workspace.run_training(add_prelude(job), *KILL_ON_HANG)
    assert ("with other" in outcome.blamed_line, "thread logger waits for a lock too" in outcome.stderr) == (True, True)


def test_long_work_and_a_prompt_are_not_hangs(workspace):
    job = """
        def lasting():
            end = time.monotonic() + 3
            return iter(lambda: time.monotonic() < end, False)
        with torch.no_grad():
            for _ in lasting():
                model(torch.ones(4))
                time.sleep(0.1)
        for _ in lasting():
            sorted(map(str, range(1000)))
        for _ in lasting():
            torch.save(torch.ones(1 << 20), "checkpoint.pt")
        subprocess.run(["sh", "-c", "timeout 3 yes > /dev/null"])
        train(torch.ones(3, 4))
        print("prompt", flush=True)
        breakpoint()
        train(torch.ones(3, 4))
        """
    script = workspace.write_file(TORCH + add_prelude(job))
    monitor = workspace.start_gpumon(
        "run", "--hang-after", 1.5, "--kill-on-hang", "--", sys.executable, script, stdin=subprocess.PIPE
    )
    assert monitor.stdout.readline() == "prompt\n", monitor.stderr.read()
    with pytest.raises(subprocess.TimeoutExpired):
        monitor.wait(4)
    assert (monitor.communicate("continue\n")[1], monitor.returncode, workspace.read_outcome().bundles) == ("", 0, [])


WAITING_JOB = """
    while not os.path.exists("go"):
        time.sleep(0.1)
    train(torch.ones(3, 4))
    """


def test_a_stall_that_ends_is_withdrawn_and_nothing_is_killed(workspace):
    monitor = workspace.start_gpumon(
        "run", "--hang-after", 1, "--", sys.executable, workspace.write_file(TORCH + add_prelude(WAITING_JOB))
    )
    workspace.wait_for_event("hang")
    wait_until(lambda: workspace.read_outcome().bundles)
    (workspace.path / "go").touch()
    assert (monitor.wait(), workspace.read_outcome().bundles, workspace.read_outcome().cause) == (0, [], None)


def test_ctrl_c_after_a_hang_keeps_the_bundle(workspace):
    monitor = workspace.start_gpumon(
        "run", "--hang-after", 1, "--", sys.executable, workspace.write_file(TORCH + add_prelude(WAITING_JOB))
    )
    workspace.wait_for_event("hang")
    monitor.send_signal(signal.SIGINT)
    assert (monitor.wait(), workspace.read_outcome().cause["kind"], len(workspace.read_outcome().bundles)) == (
        -signal.SIGINT,
        "hang",
        1,
    )


def run_with_short_default_timeout(workspace, job):
    """Like `gpumon run` without --hang-after, whose default of 30 s would make the tests slow."""
    launcher = "import sys; from gpumon.diagnosis.hangs import timeouts; timeouts.SHORTEST_SECONDS = 2.0\n"
    launcher += "from gpumon.cli import main; sys.exit(main())"
    result = workspace.run_command(
        sys.executable, "-c", launcher, "run", "--", sys.executable, workspace.write_file(TORCH + add_prelude(job))
    )
    return workspace.read_outcome(result.returncode, result.stdout, result.stderr)


def test_a_job_that_sleeps_after_training_is_not_hung(workspace):
    job = """
        import glob
        while not any('"stall"' in open(path).read() for path in glob.glob(".gpumon/*/events.jsonl")):
            time.sleep(1)
        time.sleep(5)
        """
    outcome = run_with_short_default_timeout(workspace, job)
    assert (outcome.status, outcome.stderr, outcome.get_events("hang")) == (0, "", [])


TWO_TRAINERS = """
    import glob
    receiver, sender = multiprocessing.Pipe()
    if not (pid := os.fork()):
        train(torch.ones(3, 4))
        lock = threading.Lock()
        {}
        os._exit(0)
    deadline = time.monotonic() + {}
    while time.monotonic() < deadline and not glob.glob(".gpumon/*/crash.zip"):
        train(torch.ones(1, 4))
        time.sleep(0.1)
    os.kill(pid, 9)
    """


def test_a_deadlocked_trainer_is_found_while_another_process_trains(workspace):
    outcome = workspace.run_training(
        add_prelude(TWO_TRAINERS.format("lock.acquire(); lock.acquire()", 120)), "--hang-after", "2"
    )
    assert (outcome.cause["kind"], "lock.acquire()" in outcome.blamed_line) == ("hang", True), outcome.stderr


def test_a_trainer_that_waits_for_a_working_process_is_not_hung(workspace):
    outcome = workspace.run_training(add_prelude(TWO_TRAINERS.format("receiver.recv()", 8)), "--hang-after", "2")
    assert (outcome.status, outcome.get_events("hang")) == (0, [])


def test_attach_names_the_culprit_of_a_job_that_has_hung_already(workspace):
    job = workspace.start_process(
        sys.executable,
        workspace.write_file(TORCH + add_prelude(LOADER_JOB.replace("STUCK", "print(flush=True); LOCK.acquire()"))),
    )
    job.stdout.readline()
    workspace.run_gpumon("attach", job.pid, *KILL_ON_HANG)
    assert (job.wait(), "LOCK.acquire()" in workspace.read_outcome().blamed_line) == (-signal.SIGTERM, True)


def test_a_snapshot_holds_every_stack_and_no_secret(workspace):
    job = """
        def wait(api_key="sesame-open", url="https://me:hunter2hunter2@host/", rows=7):
            print(flush=True)
            input()
        wait(*(text[::-1] for text in ("nepo-emases", "/tsoh@2retnuh2retnuh:em//:sptth")))
        """
    monitor = workspace.start_gpumon(
        "run", "--", sys.executable, workspace.write_file(TORCH + add_prelude(job)), stdin=subprocess.PIPE
    )
    monitor.stdout.readline()
    path = workspace.path / workspace.run_gpumon("snapshot").stdout.strip()
    with zipfile.ZipFile(path) as snapshot:
        variables = json.loads(snapshot.read("stacks.json"))[0]["threads"][0]["locals"][-1]
    assert variables == {"api_key": "***", "url": '"https://me:**************@host/"', "rows": "7"}
    assert "snapshot of a running job" in workspace.run_gpumon("show", path).stdout
    monitor.communicate("\n")
    assert (monitor.returncode, workspace.read_outcome().bundles) == (0, [path])
