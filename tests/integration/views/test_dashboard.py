"""The dashboard beside real jobs, through Textual's pilot."""

import json
import os
import re
import signal
import sys

from gpumon.storage.run_directory import RunDirectory, list_runs
from support.harness import wait_until
from support.screens import MARKUP, open_bundles, run_dashboard, start_watched_job

SECRET = "hunter2hunter2"


def wait_for_run(workspace) -> RunDirectory:
    return wait_until(lambda: list_runs(workspace.path / ".gpumon"))[0]


def test_every_view_follows_a_live_job_until_the_verdict_opens(workspace):
    monitor = start_watched_job(workspace, "--api-key", SECRET)

    async def script(screen):
        await screen.wait_for_text(
            "● no failure seen", "step 41", "running", "loss 0.", "learning rate 0.03", "step time"
        )
        await screen.wait_for_text("data wait", "backward", "gpumon's hooks:", "this monitor:", "GPU 1", MARKUP)

        await screen.press("2")
        await screen.wait_for_text(
            "Simulated GPU", "▲ thermal", "41.0 GiB allocated, 52.0 GiB reserved", "tensor cores"
        )
        await screen.wait_until(
            lambda: re.search(r"41.0 GiB +52.0 GiB .* 41 +python watched.py --api-key \*", screen.text)
        )

        (gpu_process,) = json.loads(workspace.run_gpumon("top", "--json").stdout)["processes"]
        assert (gpu_process["step"], gpu_process["reserved"]) == (41, 52 << 30)

        await screen.press("3")
        await screen.wait_for_text("Sequential", "activation map", "Linear", "activation RMS")
        await screen.press("4")
        await screen.wait_for_text("Categorical", "watched.py:", "entropy", "logits")

        await screen.press("5")
        await screen.wait_for_text("DataLoader worker 0", "watchman", "--api-key ***")
        assert SECRET not in screen.text
        await screen.press("/", *"watchman", "enter", "enter")
        await screen.wait_for_text(
            "thread watchman", "in keep_watch", "threading.Event().wait()", "api_token = ***", "native frames"
        )
        assert "MainThread" not in screen.text

        await screen.press("6", "space")
        (workspace.path / "xid").write_text("31")
        wait_until(lambda: workspace.read_outcome().get_events("gpu_event"))
        await screen.press("a", "a")
        assert ("PAUSED" in screen.text, "Xid" in screen.text, SECRET in screen.text) == (True, False, False)
        await screen.press("space")
        await screen.wait_for_text("Xid 31 on GPU 0: a kernel touched an illegal address")

        await screen.press("b")
        await screen.wait_for_text("saved ")
        (snapshot,) = workspace.read_outcome().bundles
        assert open_bundles(snapshot)[0].cause is None

        monitor.stdin.write("\n")
        monitor.stdin.flush()
        await screen.wait_for_text(
            "✗ FAILED", "[8 Verdict]", "363 of the dataset", "● reproduced", "exited with status 1"
        )
        await screen.press("1")
        await screen.wait_for_text("loss ✗ NaN")

    run_dashboard(wait_for_run(workspace), script, (170, 44))
    assert monitor.wait() == 1


def test_a_job_that_never_trains_shows_no_steps(workspace):
    monitor = workspace.start_gpumon("run", "--", sys.executable, workspace.write_file("input()"), stdin=-1)

    async def script(screen):
        await screen.wait_for_text("no optimizer step yet", "no failure seen")
        for key, expected_text in (
            ("3", "No layer has been sampled"),
            ("4", "No torch.dist"),
            ("7", "has printed nothing"),
        ):
            await screen.press(key)
            assert expected_text in screen.text
        await screen.press("q")
        assert not screen.app.is_running

    run_dashboard(wait_for_run(workspace), script)
    assert (monitor.communicate("\n"), monitor.returncode) == (("", ""), 0)


def test_a_hang_is_shown_with_its_stack_and_cleared_when_the_job_resumes(workspace):
    source = """
        import os, signal, threading, torch
        weight, gate = torch.nn.Parameter(torch.ones(1)), threading.Lock()
        optimizer = torch.optim.SGD([weight])
        gate.acquire()
        signal.signal(signal.SIGUSR1, lambda *_: gate.release())
        def train(answer=42):
            for step in range(8):
                weight.sum().backward()
                if step == 5:
                    gate.acquire()
                optimizer.step()
        train()
    """
    monitor = workspace.start_gpumon("run", "--hang-after", "2", "--", sys.executable, workspace.write_file(source))

    async def script(screen):
        await screen.wait_until(lambda: "FAILED" in screen.lines[0] and "gate.acquire()" in screen.text)
        await screen.press("l", "l")
        await screen.wait_for_text("answer = 42", "native frames")
        os.kill(wait_for_run(workspace).read_metadata()["pid"], signal.SIGUSR1)
        await screen.wait_for_text("● no failure seen", "exited with status 0", "No stack was recorded")

    run_dashboard(wait_for_run(workspace), script, (120, 50))
    assert monitor.wait() == 0


def test_a_job_that_was_attached_to_has_no_output_and_no_status(workspace):
    job = workspace.start_process(sys.executable, "-c", "print(flush=True); input()", stdin=-1)
    job.stdout.readline()
    monitor = workspace.start_gpumon("attach", job.pid)

    async def script(screen):
        await screen.press("7")
        await screen.wait_for_text("running", "gpumon did not start this job")
        monitor.terminate()
        await screen.wait_until(lambda: "detached" in screen.lines[0])

    run_dashboard(wait_for_run(workspace), script)
    assert job.poll() is None


def test_a_probe_that_fails_is_no_alert(workspace):
    workspace.run_script("import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'import absent'])")

    async def script(screen):
        assert "no failure seen" in screen.text and "▲" not in screen.text
        await screen.press("6")
        assert "ModuleNotFoundError" in screen.text and "▲" not in screen.text

    run_dashboard(wait_for_run(workspace), script)


def test_an_invalid_parameter_is_marked_and_an_earlier_error_is_no_part_of_the_failure(workspace):
    source = """
        import threading
        (thread := threading.Thread(target=lambda: {}["key"])).start()
        thread.join()
        scale = nn.Parameter(torch.tensor([[1.0, 1.0], [0.25, 1.0]]))
        optimizer = torch.optim.SGD([scale], 0.125)
        while True:
            optimizer.zero_grad()
            torch.distributions.Normal(0, scale, validate_args=False).sample()
            scale.sum().backward()
            optimizer.step()
    """

    async def script(screen):
        await screen.press("l")
        assert "▲ KeyError" in screen.text and "+0.000 s" in screen.find_line("✗ step 3: RuntimeError")
        await screen.click("Parameters")
        assert "✗ Normal.scale is invalid, at [1, 0]" in screen.text and "»-0.125«" in screen.text

    run_dashboard(open_bundles(*workspace.run_training(source).bundles), script, (100, 30))


def test_one_key_replays_and_marks_the_index_that_was_out_of_range(workspace, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", workspace.env["XDG_STATE_HOME"])
    source = """
        tokens = torch.randint(50, (32, 5))
        tokens[21, 2] = 77
        model = nn.Embedding(50, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(tokens, 8):
            model(batch).sum().backward()
            optimizer.step()
    """
    outcome = workspace.run_training(source, "--no-replay")

    async def script(screen):
        await screen.wait_for_text("not run yet: press r")
        await screen.press("r")
        await screen.wait_for_text("replaying in a fresh process")
        await screen.wait_for_text("● reproduced", "21 of the dataset")
        await screen.click("Batches")
        assert re.search(r"▶ 21 .*»77«", screen.text)

    run_dashboard(open_bundles(*outcome.bundles), script)
