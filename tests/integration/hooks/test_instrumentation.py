"""The sys.monitoring hooks beside other tools, and the fallbacks."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from support.harness import TORCH, assert_reproduced

JOB = (
    TORCH
    + """
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def compute_loss(batch, divisor):
    optimizer.zero_grad()
    loss = model(batch).sum() / divisor
    loss.backward()
    return loss
try:
    model(torch.ones(3))
except RuntimeError:
    pass
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(8, 4), 2)):
    BEFORE_STEP
    optimizer.step(lambda: compute_loss(batch, 3 - step))
"""
)


def write_job(workspace, prelude="", before_step="pass"):
    return workspace.write_file(textwrap.dedent(prelude) + JOB.replace("BEFORE_STEP", before_step))


def assert_nan_located(outcome):
    assert_reproduced(outcome, "nonfinite-forward", "/ divisor")
    assert outcome.cause["step"] == 3


@pytest.mark.parametrize("core", ["ctrace", "sysmon"])
def test_coverage_measures_the_same_lines(workspace, core):
    workspace.env["COVERAGE_CORE"] = core
    command = (
        sys.executable,
        "-m",
        "coverage",
        "run",
        "--include=train.py,*/torch/optim/optimizer.py",
        write_job(workspace),
    )

    def read_lines():
        files = json.loads(workspace.run_command(sys.executable, "-m", "coverage", "json", "-q", "-o", "-").stdout)[
            "files"
        ]
        return {name: file["executed_lines"] for name, file in files.items()}

    assert_nan_located(workspace.run_monitored(*command))
    hooked = read_lines()
    workspace.run_command(*command)
    assert (len(hooked), hooked) == (2, read_lines())


def test_cprofile_counts_the_instrumented_calls(workspace):
    prelude = (
        "import atexit, cProfile, torch._dynamo\nprofile = cProfile.Profile()\natexit.register(profile.print_stats)\n"
    )
    outcome = workspace.run_monitored(sys.executable, write_job(workspace, prelude, "step or profile.enable()"))
    assert_nan_located(outcome)
    assert [line.split()[0] for line in outcome.stdout.splitlines() if "(_wrapped_call_impl)" in line] == ["4"]


def test_pdb_stops_inside_an_instrumented_function(workspace):
    commands = "tbreak nn.Module._wrapped_call_impl\ncontinue\np type(self).__name__\nnext\nreturn\ncontinue\n"
    outcome = workspace.run_monitored(
        sys.executable, write_job(workspace, before_step="step == 1 and breakpoint()"), input=commands
    )
    assert_nan_located(outcome)
    assert "'Linear'" in outcome.stdout


def test_debugpy_traces_the_job(workspace):
    prelude = """
        import debugpy
        debugpy.listen(("127.0.0.1", 0))
        debugpy.debug_this_thread()
        import sys
        print(sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID))
        """
    workspace.env["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"
    outcome = workspace.run_monitored(sys.executable, write_job(workspace, prelude))
    assert_nan_located(outcome)
    assert outcome.stdout == "pydevd\n"


def test_the_job_can_claim_the_tool_id_that_gpumon_holds(workspace):
    before_step = "step == 1 and sys.monitoring.use_tool_id(4, 'job')"
    outcome = workspace.run_monitored(sys.executable, write_job(workspace, "import sys\n", before_step))
    assert_nan_located(outcome)


def test_a_recursion_error_keeps_its_type_and_line(workspace):
    outcome = workspace.run_training("def recurse(depth):\n    return recurse(depth + 1)\nrecurse(0)")
    assert (outcome.cause["summary"], outcome.cause["line"]) == ("RecursionError: maximum recursion depth exceeded", 5)


def test_torch_source_files_are_never_read(workspace):
    prelude = """
        import sys
        opened = []
        sys.addaudithook(lambda name, args: name == "open" and opened.append(str(args[0])))
        """
    script = write_job(workspace, prelude, "print([path for path in opened if path.endswith('/nn/modules/module.py')])")
    assert workspace.run_monitored(sys.executable, script).stdout == "[]\n" * 4


def run_with_fallback(workspace, prelude, before_step="pass"):
    result = workspace.run_gpumon("run", "--", sys.executable, write_job(workspace, prelude, before_step))
    assert result.returncode == 0
    return workspace.read_outcome(stderr=result.stderr)


@pytest.mark.parametrize(
    ("prelude", "before_step"),
    [("claim_ids()\n", "pass"), ("", "step == 1 and claim_ids()")],
    ids=["before torch", "while training"],
)
def test_without_a_free_tool_id_the_verdict_starts_with_what_is_not_checked(workspace, prelude, before_step):
    claim_source = (
        "import sys\ndef claim_ids():\n    for tool_id in (4, 3):\n        sys.monitoring.use_tool_id(tool_id, 'job')\n"
    )
    outcome = run_with_fallback(workspace, claim_source + prelude, before_step)
    assert outcome.stderr.startswith("gpumon: not checked: losses, gradients, weights")
    assert ("ids 3 and 4" in outcome.verdict["unchecked"][0], outcome.cause) == (True, None)


def test_a_changed_torch_function_disables_only_what_depends_on_it(workspace):
    prelude = """
        from gpumon_hooks.process import import_hooks
        import_hooks._waiting["torch"].insert(0, lambda torch: delattr(torch.amp.GradScaler, "_maybe_opt_step"))
        """
    outcome = run_with_fallback(workspace, prelude)
    scaler, replay = outcome.verdict["unchecked"]
    assert ("GradScaler" in scaler, "replay" in replay, outcome.cause["kind"]) == (True, True, "nonfinite-forward")
    assert workspace.run_gpumon("show", "--text").stdout.startswith(f"gpumon: not checked: {scaler}")
    assert "Not checked: the loss scale" in workspace.run_gpumon("show", "--markdown", "-").stdout


OLD_PYTHONS = [
    *(
        path
        for version in ("2.7", "3.8", "3.11")
        for path in Path.home().glob(f".pyenv/versions/{version}.*/bin/python")
    ),
    *filter(None, [shutil.which("python3.11", path="/usr/bin")]),
]


@pytest.mark.parametrize("python", OLD_PYTHONS, ids=str)
@pytest.mark.parametrize("launcher", [(), ("sh", "-c", '"$@"; exit $?', "sh")], ids=["direct", "under a shell"])
def test_a_job_on_an_older_python_runs_unhooked_with_a_one_line_warning(workspace, python, launcher):
    script = workspace.write_file(
        "import os, sys\nprint([os._exit, [name for name in sys.modules if 'gpumon' in name]])"
    )
    result = workspace.run_gpumon("run", "--", *launcher, python, script)
    assert (result.returncode, result.stdout) == (0, workspace.run_command(python, script).stdout)
    (line,) = result.stderr.splitlines()
    assert "gpumon needs Python 3.12 or later" in line


@pytest.mark.parametrize("python", OLD_PYTHONS[:1], ids=str)
def test_a_helper_on_an_older_python_causes_no_warning(workspace, python):
    assert workspace.run_script(f"import subprocess\nsubprocess.run([{str(python)!r}, '-c', 'pass'])").stderr == ""
