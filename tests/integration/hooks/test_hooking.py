"""Which processes get the hooks, and what they report."""

import os
import signal
import sys
import venv

import pytest

from support.harness import wait_until


def get_roles(outcome):
    return {event["role"] for event in outcome.get_events("process_role")}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_childs_exception_is_the_cause_of_its_parents(workspace, method):
    source = f"""
        import multiprocessing as mp
        def work():
            raise ValueError("first")
        if __name__ == "__main__":
            child = mp.get_context("{method}").Process(target=work, name="worker")
            child.start()
            child.join()
            [][0]
        """
    outcome = workspace.run_script(source)
    assert (outcome.status, outcome.cause["summary"], get_roles(outcome)) == (1, "ValueError: first", {"worker"})
    assert outcome.verdict["consequences"][0]["summary"].startswith("IndexError")
    assert (
        outcome.stderr.partition("gpumon:")[0]
        == workspace.run_command(sys.executable, workspace.path / "train.py").stderr
    )


def test_a_shell_wrapper_and_another_environment_without_torch(workspace):
    venv.create(workspace.path / "other")
    workspace.write_file("import sys, importlib.util as u\nprint(u.find_spec('orjson'), sys.path)\n1 / 0\n")
    wrapper = workspace.write_file(
        "other/bin/python -c 'import missing' 2>&-\nother/bin/python train.py\nexit $?\n", "go.sh"
    )
    outcome = workspace.run_monitored("sh", wrapper)
    assert (outcome.status, outcome.cause["line"]) == (1, 3)
    assert outcome.stdout == workspace.run_command("sh", wrapper).stdout


def test_the_users_own_sitecustomize_still_runs(workspace):
    workspace.write_file("MARK = 'mine'\n", "extra/sitecustomize.py")
    workspace.env["PYTHONPATH"] = str(workspace.path / "extra")
    outcome = workspace.run_script("import sitecustomize\nprint(sitecustomize.MARK)")
    assert (outcome.stdout, len(outcome.get_events("process_start"))) == ("mine\n", 1)


def test_a_job_that_disables_the_hooks_gets_a_notice(workspace):
    outcome = workspace.run_monitored(sys.executable, "-I", "-c", "raise SystemExit(3)")
    assert (outcome.status, outcome.cause["kind"]) == (3, "exit")
    assert "no Python process was hooked" in outcome.stderr


def test_steps_distributions_threads_and_the_machine_are_streamed(workspace):
    outcome = workspace.run_training(
        """
        import threading
        def train():
            model = nn.Linear(4, 2)
            optimizer = torch.optim.SGD(model.parameters(), 0.25)
            for step in range(5):
                optimizer.zero_grad()
                loss = torch.distributions.Normal(model(torch.ones(4)), 3.0).rsample().sum()
                loss.backward()
                print(loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1e9).item())
                optimizer.step()
        threading.Thread(target=train, name="learner").start()
        """
    )
    rows = [row for event in outcome.get_events("steps") for row in event["rows"]]
    printed_values = [float(number) for number in outcome.stdout.split()]
    assert [number for row in rows for number in row[3:5]] == pytest.approx(printed_values)
    assert [(row[0], row[5]) for row in rows] == [(step, 0.25) for step in range(5)]
    assert outcome.get_events("distribution")[0]["parameters"]["scale"] == {"min": 3.0, "mean": 3.0, "max": 3.0}
    assert [event["thread"] for kind in ("thread_start", "thread_end") for event in outcome.get_events(kind)] == [
        "learner"
    ] * 2
    assert outcome.get_events("machine")[-1]["host"]["memory"] > 0
    assert (outcome.stderr, outcome.bundles) == ("", [])


def test_a_training_thread_that_dies_is_a_failure_and_another_thread_is_a_warning(workspace):
    outcome = workspace.run_training(
        """
        import threading
        threading.excepthook = lambda args: None
        def train():
            nn.Linear(2, 2)(torch.ones(2)).sum().backward()
            raise OSError("learner")
        for name, target in (("logger", lambda: 1 / 0), ("learner", train)):
            thread = threading.Thread(target=target, name=name)
            thread.start()
            thread.join()
        """
    )
    assert (outcome.status, outcome.cause["thread"]) == (0, "learner")
    assert [warning["thread"] for warning in outcome.verdict["warnings"]] == ["logger"]


def test_a_feeder_error_is_a_warning_beside_a_segfault(workspace):
    outcome = workspace.run_script(
        """
        import ctypes, multiprocessing as mp, threading
        queue = mp.Queue()
        queue.put(threading.Lock())
        queue.close()
        queue.join_thread()
        ctypes.string_at(8)
        """
    )
    assert (outcome.status, outcome.cause["kind"], "string_at" in outcome.blamed_line) == (-11, "segfault", True)
    assert "cannot pickle" in outcome.verdict["warnings"][0]["summary"]


def test_a_grandchilds_abort_outranks_the_errors_after_it(workspace):
    outcome = workspace.run_script(
        """
        import multiprocessing as mp, os
        def start(target, *args):
            child = mp.get_context("fork").Process(target=target, args=args)
            child.start()
            child.join()
            assert child.exitcode == 0
        def session():
            os.abort()
        start(start, session)
        """
    )
    assert (outcome.cause["kind"], "os.abort" in outcome.blamed_line, len(outcome.bundles)) == ("abort", True, 1)


def test_identical_failures_in_several_workers_are_one_finding(workspace):
    outcome = workspace.run_script(
        """
        import multiprocessing as mp
        workers = [mp.get_context("fork").Process(target=lambda: {}["key"]) for _ in range(3)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        raise RuntimeError("no results")
        """
    )
    assert any(line.startswith("the same in 3 processes") for line in outcome.cause["evidence"])
    assert [finding["summary"] for finding in outcome.verdict["consequences"]] == ["RuntimeError: no results"]


def test_a_pool_workers_exception_is_blamed_where_it_was_raised(workspace):
    source = """
        import multiprocessing as mp
        def work(n):
            return 1 / n
        with mp.get_context("fork").Pool(2) as pool:
            {}
        """
    assert "1 / n" in workspace.run_script(source.format("pool.map(work, [1, 0])")).blamed_line
    assert workspace.run_script(source.format("pool.apply_async(work, [0]).wait()")).bundles == []


def test_a_loader_workers_segfault_names_the_sample(workspace):
    outcome = workspace.run_training(
        """
        import ctypes
        class Images(torch.utils.data.Dataset):
            def __len__(self): return 64
            def __getitem__(self, index): return len(ctypes.string_at(8)) if index == 43 else 0
        list(torch.utils.data.DataLoader(Images(), 8, shuffle=True, num_workers=2, multiprocessing_context="fork"))
        """
    )
    assert (outcome.cause["kind"], outcome.cause["sample"]) == ("segfault", 43)
    assert "Unexpected segmentation fault encountered in worker" in outcome.stderr


def test_a_failed_probe_is_not_blamed_for_a_later_error(workspace):
    outcome = workspace.run_script(
        """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import missing"], capture_output=True)
        raise ValueError("unrelated")
        """
    )
    assert outcome.cause["summary"] == "ValueError: unrelated"


@pytest.mark.parametrize(
    "ending", ["try: fail()\nexcept ValueError: sys.exit(4)", "sys.excepthook = lambda *a: print('mine')\nfail()"]
)
def test_an_exception_is_recorded_however_the_job_reports_it(workspace, ending):
    outcome = workspace.run_script(f"import sys\ndef fail():\n    raise ValueError('real')\n{ending}")
    assert (outcome.cause["summary"], outcome.cause["line"]) == ("ValueError: real", 3)


def test_an_error_in_a_cleanup_does_not_hide_the_first(workspace):
    outcome = workspace.run_script("try:\n    raise OSError('first')\nfinally:\n    None.close()")
    assert outcome.cause["summary"] == "OSError: first"


def test_the_jobs_own_faulthandler_keeps_working(workspace):
    outcome = workspace.run_script(
        "import ctypes, faulthandler as f\nassert not f.is_enabled()\nf.enable()\nctypes.string_at(8)"
    )
    assert "Fatal Python error: Segmentation fault" in outcome.stderr
    assert outcome.cause["line"] == 4


@pytest.mark.parametrize("thread_count", [99, 150])
def test_a_segfault_among_many_threads_keeps_its_line(workspace, thread_count):
    outcome = workspace.run_script(
        f"""
        import ctypes, threading, time
        for _ in range({thread_count}):
            threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
        ctypes.string_at(8)
        """
    )
    assert ("string_at" in outcome.blamed_line, outcome.cause["thread"]) == (True, "MainThread")


def test_input_output_and_status_pass_through(workspace):
    script = workspace.write_file("import sys\nprint(input()[::-1])\nprint('aside', file=sys.stderr)\nsys.exit(7)")
    outcome = workspace.run_monitored(sys.executable, script, input="abc\n")
    assert (outcome.status, outcome.stdout, outcome.stderr.splitlines()[0]) == (7, "cba\n", "aside")
    assert b"aside" in outcome.read_member("output.txt")


def test_output_to_a_file_stays_a_file_and_is_still_in_the_bundle(workspace):
    script = workspace.write_file("import os\nprint('kept', flush=True)\nos.fsync(1)\n1 / 0")
    with (workspace.path / "log").open("w") as log:
        workspace.start_gpumon("run", "--", sys.executable, script, stdout=log).communicate()
    assert (workspace.path / "log").read_text() == "kept\n"
    assert workspace.read_outcome().cause["line"] == 4
    assert b"kept" in workspace.read_outcome().read_member("output.txt")


SIGNAL_COUNTING_JOB = """
    import signal, sys, time
    seen = []
    signal.signal({number}, lambda *_: seen.append(1))
    print("ready", flush=True)
    while not seen: time.sleep(0.01)
    time.sleep(0.5)
    print(len(seen))
    """


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_job_exactly_once(workspace, send_signal, number):
    monitor = workspace.start_gpumon(
        "run", "--", sys.executable, workspace.write_file(SIGNAL_COUNTING_JOB.format(number=int(number)))
    )
    monitor.stdout.readline()
    wait_until(lambda: list(workspace.path.glob(".gpumon/*/run.json")))
    send_signal(monitor.pid, number)
    assert (monitor.communicate()[0], monitor.returncode) == ("1\n", 0)


def test_ctrl_c_leaves_no_bundle(workspace):
    monitor = workspace.start_gpumon(
        "run", "--", sys.executable, workspace.write_file("import time\nprint(flush=True)\ntime.sleep(60)")
    )
    monitor.stdout.readline()
    wait_until(lambda: list(workspace.path.glob(".gpumon/*/run.json")))
    os.killpg(monitor.pid, signal.SIGINT)
    assert (monitor.wait(), workspace.read_outcome().bundles) == (-signal.SIGINT, [])


def test_the_job_and_its_output_outlive_the_monitor(workspace):
    source = """
        import torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(300):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            print(input() if step == 5 else step, flush=True)
        """
    monitor = workspace.start_gpumon("run", "--", sys.executable, workspace.write_file(source), stdin=-1)
    assert [monitor.stdout.readline() for _ in range(5)][-1] == "4\n"
    monitor.kill()
    output, stderr = monitor.communicate("go\n")
    assert (len(output.split()), stderr) == (295, "")


def test_a_bundle_is_saved_while_the_job_is_still_running(workspace):
    source = """
        import torch
        model = torch.nn.Linear(2, 2)
        (model(torch.ones(2)).sum() / 0).backward()
        torch.optim.SGD(model.parameters()).step()
        input()
        """
    monitor = workspace.start_gpumon("run", "--no-replay", "--", sys.executable, workspace.write_file(source), stdin=-1)
    assert "non-finite" in monitor.stderr.readline()
    assert (len(workspace.read_outcome().bundles), monitor.poll()) == (1, None)
    monitor.communicate("\n")
    assert monitor.returncode == 0


def test_a_corrupted_tape_still_produces_a_bundle(workspace):
    outcome = workspace.run_training(
        """
        import glob, os
        nn.Linear(2, 2)(torch.ones(2))
        with open(glob.glob(os.environ["GPUMON_FLIGHT"] + "/*.segment0")[0], "r+b") as tape:
            tape.seek(12)
            tape.write(b"\\xff" * 200)
        os.abort()
        """
    )
    assert (outcome.cause["kind"], len(outcome.bundles)) == ("abort", 1)
    assert [warning["summary"][:20] for warning in outcome.verdict["warnings"]] == ["the tape was damaged"]
