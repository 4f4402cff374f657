"""Real ranks on gloo, under the real torchrun, on one node and on two."""

import json
import socket
import sys
import urllib.request
import zipfile

import pytest

from support.harness import wait_until
from support.paths import JOBS
from support.screens import simulate_gpus

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ONE_NODE = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
JOB = JOBS / "ranks.py"


@pytest.fixture(autouse=True)
def use_loopback(workspace):
    workspace.env["GLOO_SOCKET_IFNAME"] = "lo"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_two_nodes(workspace, fault, *flags, run_directories=(".gpumon", ".gpumon")):
    """Run one node for each of `run_directories`, and return the stderr of each node's monitor."""
    rendezvous_flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    nodes = [
        workspace.start_gpumon(
            "run",
            "--dir",
            run_directory,
            *flags,
            "--",
            *TORCHRUN,
            *rendezvous_flags,
            f"--node-rank={node_rank}",
            JOB,
            fault,
        )
        for node_rank, run_directory in enumerate(run_directories)
    ]
    return [node.communicate(timeout=300)[1] for node in nodes]


def read_verdict(workspace, *arguments):
    return json.loads(workspace.run_gpumon("show", "--json", *arguments).stdout)


def test_a_skipped_batch_is_found_while_both_nodes_still_wait(workspace):
    node_stderrs = run_two_nodes(workspace, "skips", "--hang-after", "4", "--kill-on-hang")
    cause = read_verdict(workspace)["cause"]
    assert (cause["kind"], cause["rank"], cause["source"]) == ("collective-mismatch", 1, "dist.barrier()"), node_stderrs
    assert "collective 35 is all_reduce of 81 elements on rank 0" in cause["evidence"]
    assert any("skipped a batch in step 11" in line for line in cause["evidence"])


def test_a_killed_rank_is_the_cause_though_a_restart_finishes_the_job(workspace):
    # With a shared store, gloo may read the addresses of the terminated ranks after the restart.
    workspace.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    outcome = workspace.run_monitored(*ONE_NODE, "--max-restarts=1", JOB, "killed", flags=["--no-replay"])
    assert (outcome.cause["kind"], outcome.cause["rank"], outcome.cause["step"]) == ("killed", 1, 11), outcome.stderr
    assert (outcome.status, len(outcome.bundles), outcome.verdict["job"]["restarts"]) == (0, 1, 1)
    assert "1: step 11, killed by SIGKILL" in outcome.verdict["job"]["ranks"]


def test_the_rank_that_is_behind_is_the_culprit_wherever_the_others_block(workspace):
    """As with NCCL, the collective is asynchronous. `send` and `recv` must not change its sequence number."""
    script = workspace.write_file(
        """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        dist.recv(torch.ones(1), 0) if dist.get_rank() else dist.send(torch.ones(1), 1)
        for step in range(10):
            if dist.get_rank() == 1 and step == 5:
                time.sleep(1000)
            model(torch.ones(4)).sum().backward()
            dist.all_reduce(model.weight.grad, async_op=True).wait()
            optimizer.step()
        """
    )
    outcome = workspace.run_monitored(*ONE_NODE, script, flags=["--hang-after", "6", "--kill-on-hang"])
    assert (outcome.cause["rank"], "time.sleep(1000)" in outcome.blamed_line) == (1, True), outcome.stderr
    assert (
        "rank 0 had started collective 6 (all_reduce of 16 elements), and rank 1 had not" in outcome.cause["evidence"]
    )


def test_a_straggler_is_a_warning_and_not_a_failure(workspace):
    simulate_gpus(workspace)
    port = find_free_port()
    monitor = workspace.start_gpumon("run", "--metrics", port, "--", *ONE_NODE, JOB, "slow")
    workspace.wait_for_event("job_start")

    def scrape_metrics():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as response:
            text = response.read().decode()
        return text if text.count("gpumon_loss{") == 2 else None

    metrics = wait_until(scrape_metrics, 240)
    assert ("gpumon_failed 0.0" in metrics, metrics.count("gpumon_gpu_memory_used_bytes{")) == (True, 2)
    monitor.communicate(timeout=300)
    outcome = workspace.read_outcome(monitor.returncode)
    assert (outcome.status, outcome.cause, outcome.bundles) == (0, None, [])
    assert [(warning["kind"], warning["rank"]) for warning in outcome.verdict["warnings"]] == [("straggler", 1)]


def test_replay_finds_the_rank_with_the_nonfinite_gradient_when_every_loss_is_finite(workspace):
    outcome = workspace.run_monitored(*ONE_NODE, JOB, "zero")
    assert [outcome.cause[field] for field in ("rank", "sample", "op")] == [1, 45, "aten.sqrt"], outcome.stderr
    assert outcome.verdict["replay"]["outcome"] == "reproduced"


@pytest.mark.parametrize(("wrapper", "collective_count"), [("fsdp", 61), ("fully_shard", 61), ("tensor_parallel", 35)])
def test_a_sharded_model_gets_a_verdict_and_its_batch_and_no_added_collective(workspace, wrapper, collective_count):
    workspace.env["WRAPPER"] = wrapper
    outcome = workspace.run_monitored(*ONE_NODE, JOB, "nan")
    assert (outcome.cause["rank"], outcome.cause["step"]) == (1, 11), outcome.stderr
    assert outcome.verdict["replay"]["outcome"] == "unavailable"
    assert "sharded" in outcome.verdict["replay"]["reason"]
    assert outcome.read_member("tensors/input.safetensors")
    # The count covers 30 steps, the final barrier and, for tensor parallelism, the scatter of four weights.
    exit_counts = [event["counts"] for event in outcome.get_events("position") if event["occasion"] == "left"]
    assert exit_counts == [{"0": collective_count}] * 2


def test_two_nodes_leave_one_bundle_that_replays_the_rank_whose_data_held_the_nan(workspace):
    hook = workspace.write_file("import sys\nprint(sys.argv[1], file=open('told', 'a'))", "hook.py")
    run_two_nodes(workspace, "nan", "--on-failure", f"{sys.executable} {hook}")
    (bundle,) = workspace.path.rglob("*.zip")
    assert (workspace.path / "told").read_text() == f"{bundle}\n"
    verdict = read_verdict(workspace)
    assert [verdict["cause"][field] for field in ("kind", "rank", "sample")] == ["nonfinite-data", 1, 45]
    assert (verdict["job"]["nodes"], verdict["job"]["world_size"]) == (2, 2)
    assert {"ranks/0/input.safetensors", "ranks/1/input.safetensors"} <= set(zipfile.ZipFile(bundle).namelist())
    assert (workspace.replay_bundle(bundle)[0], list(workspace.path.rglob("*.part"))) == (0, [])
    (run,) = json.loads(workspace.run_gpumon("list", "--json").stdout)
    assert (run["state"], len(run["nodes"])) == ("failed", 2)


def test_only_the_node_with_the_hung_rank_reports_the_hang(workspace):
    run_two_nodes(workspace, "sleeps", "--hang-after", "4", "--kill-on-hang")
    cause = read_verdict(workspace)["cause"]
    assert (cause["kind"], cause["rank"], cause["source"]) == ("hang", 1, "time.sleep(600)")
    assert sum('"type":"hang"' in journal.read_text() for journal in workspace.path.rglob("events.jsonl")) == 1


def test_show_merges_the_runs_of_nodes_without_a_shared_directory(workspace):
    node_stderrs = run_two_nodes(workspace, "skips-and-leaves", "--no-replay", run_directories=["a", "b"])
    assert "not seen: rank 1" in node_stderrs[0]
    verdict = read_verdict(workspace, *workspace.path.glob("a/*/crash.zip"), "b")
    assert (verdict["cause"]["rule"], verdict["cause"]["rank"]) == ("rank-left-early", 1)
