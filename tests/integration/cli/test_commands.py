"""The command line: each command's main use, and bad input."""

import json
import os
import re
import stat
import sys
import zipfile

import pytest

from support.harness import GPUMON, TORCH, rewrite_bundle, wait_until

NAN_JOB = """
model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
(model(torch.ones(2)).sum() / 0).backward()
optimizer.step()
"""


def rewrite_member(bundle, path, name, change):
    rewrite_bundle(bundle, path, lambda member, data: change(data) if member == name else data)


def assert_refused(result, expected_text):
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1), result.stderr
    assert expected_text in result.stderr


def test_the_demo_names_its_cause_and_its_replay_command_works(workspace):
    result = workspace.run_gpumon("demo")
    assert result.returncode == 0
    assert re.search(r"0 / 0 at element \[5\] of 64.*probability tensor", result.stderr, re.DOTALL)
    replayed = workspace.run_command("sh", "-c", result.stderr.strip().splitlines()[-1])
    assert (replayed.returncode, "reproduced" in replayed.stdout) == (0, True)


def test_show_and_list(workspace):
    assert "no runs" in workspace.run_gpumon("list").stdout
    workspace.run_script("print('fine')")
    failed = workspace.run_script("raise ValueError('\\x1b[2J[bold]boom\\udc80')")

    output = workspace.run_gpumon("show").stdout
    assert "ValueError: \\x1b[2J[bold]boom" in output and "train.py:1" in output and "\x1b" not in output
    assert json.loads(workspace.run_gpumon("show", failed.bundles[0], "--json").stdout) == failed.verdict
    runs = json.loads(workspace.run_gpumon("list", "--json").stdout)
    assert [(run["state"], bool(run["bundle"])) for run in runs] == [("finished", False), ("failed", True)]
    assert "crash.zip" in workspace.run_gpumon("list").stdout


def test_headless_attach_notices_a_job_that_starts_later_and_ends_with_it(workspace):
    follower = workspace.start_gpumon("attach", "--headless")
    assert "waiting" in follower.stderr.readline()
    workspace.run_script("raise ValueError('seen from outside')")
    assert "ValueError: seen from outside" in follower.communicate(timeout=30)[1]


def test_attach_finds_a_job_by_pid_and_leaving_does_not_end_it(workspace):
    script = workspace.write_file("import os\nprint(os.getpid(), flush=True)\ninput()")
    monitors = [workspace.start_gpumon("run", "--", sys.executable, script, stdin=-1) for _ in range(2)]
    pids = [monitor.stdout.readline().strip() for monitor in monitors]
    wait_until(lambda: len(list(workspace.path.glob(".gpumon/*/run.json"))) == 2)
    assert_refused(workspace.run_gpumon("attach"), "2 jobs are running")
    follower = workspace.start_gpumon("attach", pids[0])
    assert "following" in follower.stderr.readline()
    follower.kill()
    for monitor in monitors:
        monitor.communicate("\n")
        assert monitor.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["run"], "no command"),
        (["run", "--", "no-such-program"], "cannot run no-such-program"),
        (["run", "train.py"], "python train.py"),
        (["run", "--dir", "train.py", "--", "true"], "cannot write to train.py"),
        (["run", "--dir", "train.py/inside", "--", "true"], "cannot write to"),
        (["run", "--max-weights", "lots", "--", "true"], "not a size"),
        (["show"], "no bundle in"),
        (["show", "absent.zip"], "No such file"),
        (["show", "train.py"], "not a gpumon bundle"),
        (["replay", "train.py"], "not a gpumon bundle"),
        (["replay", "other.zip"], "not a gpumon bundle"),
        (["replay", "other.zip", "--device", "tpu"], "not a device"),
        (["attach", "99999999"], "no process"),
        (["doctor", "--python", "/bin/true"], "/bin/true is not a working Python"),
        (["doctor", "--python", "/bin/echo"], "/bin/echo is not a working Python"),
        (["nonsense"], "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(workspace, arguments, expected_text):
    workspace.write_file("print('not run')")
    with zipfile.ZipFile(workspace.path / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    assert_refused(workspace.run_gpumon(*arguments), expected_text)
    assert not list(workspace.path.glob(".gpumon/*/run.json"))


@pytest.mark.parametrize("redirection", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_stream_stays_closed_for_the_job(workspace, redirection):
    script = workspace.write_file(
        """
        import sys
        closed = [stream is None for stream in (sys.stdin, sys.stdout, sys.stderr)]
        raise ValueError(closed)
        """
    )
    result = workspace.run_command(
        "sh", "-c", f'"$@" {redirection}', "sh", *GPUMON, "run", "--", sys.executable, script
    )
    expected = [word in redirection.split() for word in ("<&-", ">&-", "2>&-")]
    assert (result.returncode, workspace.read_outcome().cause["summary"]) == (1, f"ValueError: {expected}")


def test_the_job_inherits_the_descriptors_of_a_bare_job(workspace):
    prefix, command = ("sh", "-c", '"$@" 7< /dev/null', "sh"), ("ls", "/proc/self/fd")
    assert (
        workspace.run_command(*prefix, *GPUMON, "run", "--", *command).stdout
        == workspace.run_command(*prefix, *command).stdout
    )


def test_a_step_replays_in_a_directory_whose_name_is_not_utf_8(workspace):
    workspace.path /= os.fsdecode(b"donn\xe9es")
    outcome = workspace.run_training(NAN_JOB)
    assert (outcome.verdict["replay"]["outcome"], outcome.cause["line"]) == ("reproduced", 7), outcome.stderr


def test_a_file_that_cannot_be_executed_is_refused(workspace):
    workspace.write_file("not a program", "program").chmod(0o700)
    assert_refused(workspace.run_gpumon("run", "--", "./program"), "cannot run ./program: Exec format error")


def test_damaged_newer_altered_and_untrusted_bundles(workspace):
    bundle, path = workspace.run_training(NAN_JOB, "--no-replay").bundles[0], workspace.path / "copy.zip"
    path.write_bytes(bundle.read_bytes()[:-100])
    assert_refused(workspace.run_gpumon("show", path), "cut short")
    rewrite_member(bundle, path, "verdict.json", lambda data: data.replace(b'"line": null', b'"line": []'))
    assert_refused(workspace.run_gpumon("show", path), "damaged")
    rewrite_member(bundle, path, "manifest.json", lambda data: data.replace(b'"format": 1', b'"format": 2'))
    assert_refused(workspace.run_gpumon("show", path), "upgrade")
    rewrite_member(bundle, path, "objects/0.pickle", lambda data: data + b".")
    assert_refused(workspace.run_gpumon("replay", path), "altered")

    workspace.env["XDG_STATE_HOME"] = str(workspace.path / "someone-else")
    assert_refused(workspace.run_gpumon("replay", bundle), "--trust")
    assert workspace.run_gpumon("show", bundle).returncode == 0
    assert workspace.replay_bundle(bundle, "--trust")[0] == 0


def test_no_secret_reaches_a_bundle_and_its_files_are_private(workspace):
    secrets = ["from-the-environment-1", "on-the-command-line", "hf_" + "a1" * 17, "in-a-url-99", "an-attribute-42"]
    workspace.env["MY_SERVICE_TOKEN"] = secrets[0]
    source = f"""
import os, sys
print(os.environ["MY_SERVICE_TOKEN"], sys.argv, "https://user:{secrets[3]}@example.org")
class Net(nn.Linear):
    def forward(self, x):
        login = "{secrets[2]}"
        return super().forward(x) / 0
model = Net(2, 2)
model.api_key, model.copied = "{secrets[4]}", os.environ["MY_SERVICE_TOKEN"]
model(torch.ones(2)).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""
    outcome = workspace.run_monitored(sys.executable, workspace.write_file(TORCH + source), "--password", secrets[1])
    with zipfile.ZipFile(outcome.bundles[0]) as bundle:
        contents = b"".join(map(bundle.read, bundle.namelist()))
    assert [secret for secret in secrets if secret.encode() in contents] == []
    assert secrets[0] in outcome.stdout
    assert outcome.verdict["replay"]["outcome"] == "reproduced"
    root = workspace.path / ".gpumon"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))} == {0o700, 0o600}


def test_a_secret_given_to_a_wrapper_script_is_masked_in_the_output(workspace):
    wrapper = workspace.write_file('echo "logging in with $2"; exit 1', "go.sh")
    outcome = workspace.run_monitored("sh", wrapper, "--password", "only-the-shell-saw-this")
    assert outcome.read_member("output.txt") == b"logging in with " + b"*" * 23 + b"\n"
