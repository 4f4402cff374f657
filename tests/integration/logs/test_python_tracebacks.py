"""Parsing the tracebacks that the running Python version prints."""

import sys

import pytest

from support.log_reading import (
    explain_logs,
)

PYTHON_JOBS = {
    "chained": "try:\n    1 / 0  # here\nexcept Exception as error:\n    raise RuntimeError('failed') from error",
    "grouped": "try:\n    1 / 0  # here\nexcept Exception as e:\n    kept = e\nraise ExceptionGroup('g', [kept])",
    "thread": "import threading\ndef work():\n    1 / 0  # here\nthreading.Thread(target=work).start()",
    "process": "import multiprocessing as m\ndef work():\n    1 / 0  # here\n"
    "p = m.get_context('fork').Process(target=work)\np.start()\np.join()\n[][0]",
    "pool": "import multiprocessing as m\ndef work():\n    1 / 0  # here\nm.get_context('fork').Pool(1).apply(work)",
    "own class": "class Diverged(Exception): pass\nraise Diverged('too far')  # here",
    "syntax": "x = (  # here",
    "segfault": "import ctypes, faulthandler\nfaulthandler.enable()\nctypes.string_at(0)  # here",
}


@pytest.mark.parametrize("name", PYTHON_JOBS)
def test_a_traceback_from_this_python_version_gives_the_failing_line(workspace, name):
    script = workspace.write_file(PYTHON_JOBS[name])
    cause = explain_logs(workspace.run_command(sys.executable, script).stderr).cause
    assert (cause.file, "# here" in script.read_text().splitlines()[cause.line - 1]) == (str(script), True)
