"""A verdict about workers is the same under fork, forkserver and spawn."""

import json
import os
import re
import signal
import sys
import textwrap

import pytest

from support.harness import TORCH, wait_until

for_each_method = pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
KILL_ON_HANG = "--hang-after", "2", "--kill-on-hang"


def write_job(workspace, method, definitions, main):
    header = f"import ctypes, multiprocessing, os, sys, time\ncontext = multiprocessing.get_context({method!r})\n"
    body = textwrap.indent(textwrap.dedent(main), "    ")
    return workspace.write_file(f"{header}{textwrap.dedent(definitions)}\nif __name__ == '__main__':\n{body}")


@for_each_method
def test_a_dead_producer_is_the_cause_of_its_consumers_hang(workspace, method):
    definitions = "def produce(queue):\n    raise ValueError('corrupt record')"
    main = "queue = context.Queue()\ncontext.Process(target=produce, args=(queue,)).start()\nqueue.get()"
    outcome = workspace.run_monitored(
        sys.executable, write_job(workspace, method, definitions, main), flags=KILL_ON_HANG
    )
    assert outcome.cause["summary"] == "ValueError: corrupt record"
    assert [finding["kind"] for finding in outcome.verdict["consequences"]] == ["hang"]


@for_each_method
def test_a_parents_error_names_the_worker_that_died(workspace, method):
    main = """
        parent_end, child_end = context.Pipe()
        context.Process(target=crash, args=(child_end,), name="reader").start()
        child_end.close()
        parent_end.recv()
        """
    outcome = workspace.run_monitored(
        sys.executable, write_job(workspace, method, "def crash(_):\n    ctypes.string_at(8)", main)
    )
    assert outcome.cause["kind"] == "segfault"
    assert outcome.verdict["consequences"][0]["evidence"][-1].startswith("raised after the failure of reader")


@for_each_method
def test_a_loader_worker_that_exits_is_the_cause_with_its_sample(workspace, method):
    definitions = """
        import torch
        class Samples(torch.utils.data.Dataset):
            def __len__(self): return 16
            def __getitem__(self, index): return os._exit(3) if index == 9 else torch.ones(4)
        """
    main = "list(torch.utils.data.DataLoader(Samples(), 4, num_workers=1, multiprocessing_context=context))"
    outcome = workspace.run_monitored(
        sys.executable, write_job(workspace, method, definitions, main), flags=["--no-replay"]
    )
    assert (outcome.cause["summary"], outcome.cause["sample"]) == ("DataLoader worker 0 exited with status 3", 9)


@for_each_method
def test_a_ranks_idle_helper_is_not_the_culprit(workspace, method):
    definitions = """
        def poll_metrics():
            time.sleep(100)
        def read_shard():
            os.read(os.pipe()[0], 1)
        """
    main = """
        if (rank := int(os.environ["RANK"])) == 0:
            context.Process(target=poll_metrics, daemon=True).start()
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        torch.optim.SGD([torch.zeros(1)]).step()
        dist.barrier()
        if rank == 1:
            read_shard()
        dist.barrier()
        """
    workspace.env["GLOO_SOCKET_IFNAME"] = "lo"
    command = f"{sys.executable} {write_job(workspace, method, definitions, main)}"
    flags = "--hang-after", "8", "--kill-on-hang"
    outcome = workspace.run_monitored("sh", "-c", f"RANK=0 {command} & RANK=1 {command}; wait", flags=flags)
    assert (outcome.cause["rank"], outcome.cause["function"]) == (1, "read_shard")


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_missing_main_guard_is_diagnosed_live_and_from_the_log(workspace, method):
    loader = f"torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context={method!r})"
    outcome = workspace.run_script(f"{TORCH}list({loader})", "--no-replay")
    assert (outcome.cause["rule"], "DataLoader" in outcome.blamed_line) == ("missing-main-guard", True)
    workspace.write_file(outcome.read_member("output.txt").decode(), "job.log")
    assert (
        json.loads(workspace.run_gpumon("explain", "job.log", "--json").stdout)["cause"]["rule"] == "missing-main-guard"
    )


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_pool_without_a_main_guard_is_reported_while_it_replaces_its_workers(workspace, method):
    script = workspace.write_file(
        f"import multiprocessing\nmultiprocessing.get_context({method!r}).Pool(1).map(abs, [1])"
    )
    with (workspace.path / "errors").open("w") as stderr_file:
        monitor = workspace.start_gpumon("run", "--", sys.executable, script, stderr=stderr_file)
    assert workspace.wait_for_event("verdict")["verdict"]["cause"]["rule"] == "missing-main-guard"
    os.killpg(monitor.pid, signal.SIGINT)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_an_error_while_a_child_unpickles_its_target_is_the_cause(workspace, method):
    definitions = """
        def fail():
            raise ValueError("cannot restore")
        class Argument:
            def __reduce__(self): return fail, ()
        """
    main = """
        child = context.Process(target=print, args=(Argument(),))
        child.start()
        child.join()
        sys.exit(child.exitcode)
        """
    script = write_job(workspace, method, definitions, main)
    outcome = workspace.run_monitored(sys.executable, script)
    assert outcome.cause["summary"] == "ValueError: cannot restore"
    hooked, baseline = outcome.stderr.partition("gpumon:")[0], workspace.run_command(sys.executable, script).stderr
    # The command line of a spawned child contains file descriptor numbers, which differ between runs.
    assert re.sub(r"=\d+", "", hooked) == re.sub(r"=\d+", "", baseline)


@for_each_method
def test_a_worker_that_starts_after_attach_has_the_hooks(workspace, method):
    main = """
        for target in (int, fail):
            worker = context.Process(target=target)
            worker.start()
            worker.join()
            print(flush=True)
            while not os.path.exists("go"):
                time.sleep(0.05)
        sys.exit(worker.exitcode)
        """
    job = workspace.start_process(
        sys.executable, write_job(workspace, method, "def fail():\n    raise ValueError('at once')", main)
    )
    job.stdout.readline()
    monitor = workspace.start_gpumon("attach", job.pid)
    workspace.wait_for_event("process_start", lambda event: event.get("hooked", True))
    process_count = {"fork": 1, "spawn": 2, "forkserver": 3}[method]  # With the resource tracker and the fork server.
    wait_until(lambda: len(workspace.read_outcome().get_events("injection")) == process_count)
    (workspace.path / "go").touch()
    monitor.communicate(timeout=60)
    assert workspace.read_outcome().cause["summary"] == "ValueError: at once"
