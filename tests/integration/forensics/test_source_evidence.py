"""A verdict quotes the source that ran, or says that the file has changed. A bundle has only the source it needs."""

import json
import sys

import pytest

from support.harness import TORCH, wait_until

EDIT = """
def edit(file):
    with open(file, "r+") as source:
        text = source.read()
        source.seek(0)
        source.write("wrong = 'line'\\n" * 30 + text)
"""
MODULE = "def fail():\n    raise ValueError('as imported')\n"


def assert_reported_as_changed(finding):
    assert finding["source"] is None
    assert any("has changed since the process started" in line for line in finding["evidence"])


@pytest.mark.parametrize("statement", ["raise ValueError('as it ran')", "ctypes.string_at(0)"])
def test_an_edited_script_without_torch_is_quoted_as_it_ran(workspace, statement):
    outcome = workspace.run_script(f"import ctypes{EDIT}edit(__file__)\n{statement}\n")
    assert outcome.cause["source"] == statement
    report = workspace.run_gpumon("show", outcome.bundles[0], "--markdown", "-").stdout
    assert (
        "edit(__file__)" in report
        and "wrong = 'line'\n" not in outcome.read_member("sources.json")[outcome.cause["file"]]
    )


@pytest.mark.parametrize("change", ["edit(helper.__file__)", "os.unlink(helper.__file__)"])
def test_a_module_is_quoted_as_it_was_imported_from_a_pyc_file(workspace, change):
    workspace.env.pop("PYTHONDONTWRITEBYTECODE", None)
    workspace.write_file(MODULE, "helper.py")
    workspace.run_command(sys.executable, "-c", "import helper", check=True)
    outcome = workspace.run_script(f"import helper, os{EDIT}{change}\nhelper.fail()\n")
    assert outcome.cause["source"] == "raise ValueError('as imported')"


def test_a_module_that_is_edited_before_its_import_is_quoted_as_edited(workspace):
    workspace.write_file(MODULE, "helper.py")
    outcome = workspace.run_script(f"{EDIT}edit('helper.py')\nimport helper\nhelper.fail()\n")
    assert (outcome.cause["line"], outcome.cause["source"]) == (32, "raise ValueError('as imported')")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_process_is_quoted_from_its_own_version(workspace, method):
    script = f"""
import multiprocessing, sys{EDIT}
def work():
    raise ValueError('in the worker')
if __name__ == "__main__":
    edit(__file__)
    worker = multiprocessing.get_context("{method}").Process(target=work)
    worker.start()
    worker.join()
    raise RuntimeError('in the parent')
"""
    outcome = workspace.run_script(script)
    verdict, report = outcome.verdict, workspace.run_gpumon("show", outcome.bundles[0], "--markdown", "-").stdout
    assert ("the file has changed" in report) == (method == "spawn")
    quotes = [finding["source"] for finding in (verdict["cause"], *verdict["consequences"])]
    assert quotes == ["raise ValueError('in the worker')", "raise RuntimeError('in the parent')"]


def test_a_module_that_was_reloaded_after_an_edit_is_reported_as_changed(workspace):
    workspace.write_file(MODULE, "helper.py")
    script = (
        f"import helper, importlib{EDIT}fail = helper.fail\nedit(helper.__file__)\nimportlib.reload(helper)\nfail()"
    )
    outcome = workspace.run_script(script)
    assert_reported_as_changed(outcome.cause)
    assert "the file has changed" in workspace.run_gpumon("show", outcome.bundles[0], "--markdown", "-").stdout


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_library_file_is_quoted_only_if_it_is_unchanged(workspace, is_edited):
    library = workspace.write_file(
        f"{EDIT}if {is_edited}: edit(__file__)\nraise ValueError('x')\n", "site-packages/tool.py"
    )
    cause = workspace.run_monitored(sys.executable, library).cause
    if is_edited:
        assert_reported_as_changed(cause)
    else:
        assert cause["source"] == "raise ValueError('x')"


def test_a_file_that_was_edited_before_an_attach_is_reported_as_changed(workspace):
    script = f"import os, time{EDIT}time.sleep(0.05)\nedit(__file__)\nopen('ready', 'w')\n"
    script += "while not os.path.exists('fail'): time.sleep(0.02)\nraise ValueError('x')\n"
    job = workspace.start_process(sys.executable, workspace.write_file(script))
    wait_until((workspace.path / "ready").exists)
    monitor = workspace.start_gpumon("attach", job.pid)
    workspace.wait_for_event("injection")
    workspace.wait_for_event("process_start", lambda event: event.get("hooked", True))
    workspace.write_file("", "fail")
    monitor.communicate(timeout=60)
    assert_reported_as_changed(workspace.read_outcome().cause)


def test_a_script_on_a_pipe_is_not_consumed(workspace):
    assert workspace.run_monitored(sys.executable, "/dev/stdin", input="print('ran')").stdout == "ran\n"


def test_a_deadlock_in_an_edited_file_is_classified_and_quoted_as_it_ran(workspace):
    script = f"import threading{EDIT}edit(__file__)\nlock = threading.Lock()\nlock.acquire()\nlock.acquire(True)\n"
    cause = workspace.run_script(script, "--hang-after", "1", "--kill-on-hang").cause
    assert (cause["kind"], cause["source"]) == ("hang", "lock.acquire(True)")
    assert "a lock" in json.dumps(cause)


def test_replay_quotes_a_file_that_was_edited_between_its_import_and_its_first_use(workspace):
    workspace.write_file(
        "def divide(top, bottom):\n    return top / bottom\n" + "\n" * 9 + "UNUSED = ['private']\n", "helper.py"
    )
    script = f"""{TORCH}import helper{EDIT}edit(helper.__file__)
model = nn.Linear(2, 2)
helper.divide(model(torch.ones(2)), torch.zeros(2)).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""
    outcome = workspace.run_script(script)
    assert outcome.cause["source"] == "return top / bottom"
    assert outcome.cause["evidence"][0].endswith("bottom is 0 there")
    assert "private" not in json.dumps(outcome.read_member("sources.json"))
