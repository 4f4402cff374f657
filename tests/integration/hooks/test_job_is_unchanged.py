"""Each case of jobs/unchanged.py runs with and without the hooks, and must return the same result."""

import json
import re
import sys

import pytest

from support.harness import Workspace
from support.paths import JOBS

SCRIPT = JOBS / "unchanged.py"
CASES = re.findall(r"^@case\ndef (\w+)", SCRIPT.read_text(), re.MULTILINE)

pytestmark = pytest.mark.xdist_group("unchanged")


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    result = Workspace(tmp_path_factory.mktemp("baseline")).run_command(sys.executable, SCRIPT)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module", params=[(), ("--light",)], ids=["default", "light"])
def hooked(request, tmp_path_factory):
    outcome = Workspace(tmp_path_factory.mktemp("hooked")).run_monitored(sys.executable, SCRIPT, flags=request.param)
    assert outcome.status == 0, outcome.stderr
    return outcome


@pytest.mark.parametrize("name", CASES)
def test_each_case_matches_the_baseline(name, baseline, hooked):
    assert json.loads(hooked.stdout)[name] == json.loads(baseline.stdout)[name]


def test_the_job_was_monitored_and_has_no_findings(baseline, hooked):
    assert sum(len(event["rows"]) for event in hooked.get_events("steps")) > 50
    assert not any(hooked.verdict.values())
    # Dynamo no longer traces the optimizer's wrapper, so it does not log that it ignores the profiler there.
    actual, expected = (re.sub(r"pid=\d+", "pid", result.stderr).splitlines() for result in (hooked, baseline))
    assert actual == [line for line in expected if "Profiler record" not in line]
