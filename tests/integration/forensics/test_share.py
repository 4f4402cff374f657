"""gpumon share"""

import json
import shutil
import stat
import sys
import zipfile

from gpumon.forensics.shared_fields import MEMBER_FILTERS
from support.harness import rewrite_bundle
from support.screens import RECORDED_BUNDLE


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_copy_has_the_verdict_and_no_data_weights_locals_or_source(workspace):
    def add_locals(name, data):
        if name != "stacks.json":
            return data
        stack_dumps = json.loads(data)
        thread = stack_dumps[0]["threads"][0]
        thread["locals"] = [{"sentence": "'a private sample'"} for _ in thread["frames"]]
        return json.dumps(stack_dumps)

    original = read_members(rewrite_bundle(RECORDED_BUNDLE, workspace.path / "crash.zip", add_locals))
    result, copy = workspace.run_gpumon("share", "crash.zip"), workspace.path / "crash-shared.zip"
    members = read_members(copy)
    assert members.keys() == {name for name in original if name.endswith(".json")} - {"sources.json", "tape.json"}
    assert all(name in result.stdout for name in members.keys() - {"manifest.json"})
    cause = json.loads(original["verdict.json"])["cause"]
    contents = b"".join(members.values()).decode()
    assert json.dumps(cause["source"]) not in contents and "a private sample" not in contents
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600

    evidence = [cause["evidence"][0], *(f"the job holds: an array[{row}, 4] is NaN" for row in (363, 3))]
    shared_cause = json.loads(workspace.run_gpumon("show", copy, "--json").stdout)["cause"]
    assert shared_cause == cause | {"source": None, "evidence": evidence}
    assert "shared copy" in workspace.run_gpumon("show", copy, "--markdown", "--html=page.html").stdout
    status, verdict = workspace.replay_bundle(copy)
    assert (status, "shared copy" in verdict["replay"]["reason"]) == (4, True)


def test_the_log_is_included_on_request_and_only_a_shared_copy_is_overwritten(workspace):
    bundle = shutil.copy(RECORDED_BUNDLE, workspace.path / "crash.zip")
    assert workspace.run_gpumon("share", bundle).returncode == 0
    assert "output.txt" in workspace.run_gpumon("share", bundle, "--with-log").stdout
    assert read_members(workspace.path / "crash-shared.zip")["output.txt"] == read_members(bundle)["output.txt"]
    for target, reason in ((bundle, "exists already"), ("absent/copy.zip", "cannot write")):
        result = workspace.run_gpumon("share", bundle, "--output", target)
        assert (result.returncode, reason in result.stderr) == (2, True)
    assert bundle.read_bytes() == RECORDED_BUNDLE.read_bytes()


def test_a_workers_traceback_and_inline_code_are_not_copied(workspace):
    job = """
import concurrent.futures, multiprocessing
def work(private_argument):
    return 1 / private_argument
if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(work, 0).result()
"""
    outcome = workspace.run_monitored("sh", "-c", f"private_variable=1; {sys.executable} {workspace.write_file(job)}")
    assert "private_argument" in json.dumps(outcome.read_member("events.json"))
    workspace.run_gpumon("share", outcome.bundles[0], "-o", "copy.zip", check=True)
    copied = b"".join(read_members(workspace.path / "copy.zip").values())
    assert b"private_" not in copied and b"line 4, in work" in copied and b"division by zero" in copied


def test_unknown_fields_and_events_are_not_copied_and_known_ones_are(workspace):
    def add_fields(value):
        if isinstance(value, list):
            return [add_fields(item) for item in value]
        if not isinstance(value, dict):
            return value
        keyed_by_data = ("variables", "versions", "parameters", "allocator")
        return {name: item if name in keyed_by_data else add_fields(item) for name, item in value.items()} | {
            "future": "private"
        }

    def add_unknown_fields(name, data):
        if name not in MEMBER_FILTERS:
            return data
        extra = [{"type": "future", "time": 0, "text": "private"}] if name == "events.json" else None
        return json.dumps(add_fields(json.loads(data)) + extra if extra else add_fields(json.loads(data)))

    workspace.run_gpumon(
        "share", rewrite_bundle(RECORDED_BUNDLE, workspace.path / "crash.zip", add_unknown_fields), check=True
    )
    copy, original = read_members(workspace.path / "crash-shared.zip"), read_members(RECORDED_BUNDLE)
    assert b"private" not in b"".join(copy.values())
    for name in ("events.json", "stacks.json", "cuda.json"):
        expected = json.loads(original[name])
        for event in expected if name == "events.json" else ():
            for field in ("data", "outdated", "suspects", "memory_snapshot"):
                (event.get("scene") or {}).pop(field, None)
        assert json.loads(copy[name]) == expected
