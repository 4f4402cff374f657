"""gpumon show without a terminal: text, the HTML page and the bug report."""

import json
import os
import random
import re
import shutil
import sys
import zipfile

import pytest

from gpumon.errors import BadInput
from gpumon.redaction.masker import Masker
from gpumon.views.dashboard.app import Dashboard
from gpumon.views.export import html, markdown
from gpumon.views.sources.masked import MaskedSource
from support.harness import rewrite_bundle
from support.screens import MARKUP, RECORDED_BUNDLE, open_bundles

SECRET = "hunter2hunter2"


def test_show_imports_neither_torch_nor_numpy_and_unpickles_nothing(workspace):
    script = """
        import runpy, sys
        sys.addaudithook(lambda event, _: event == "pickle.find_class" and print("unpickled"))
        try:
            runpy.run_module("gpumon", run_name="__main__")
        finally:
            print("loaded:", sorted({"torch", "numpy"} & set(sys.modules)))
    """
    result = workspace.run_command(
        sys.executable, workspace.write_file(script), "show", RECORDED_BUNDLE, "--text", "--html=a", "--markdown=b"
    )
    assert (result.returncode, "unpickled" in result.stdout, result.stdout[-11:]) == (0, False, "loaded: []\n")
    assert "sample 363 of the dataset" in result.stdout and "\x1b" not in result.stdout


def test_the_bug_report_keeps_the_jobs_text_inside_code(workspace):
    report = workspace.run_gpumon("show", RECORDED_BUNDLE, "--markdown").stdout
    assert report.startswith("# FAILED: non-finite value in the step's input data")
    assert all(text in report for text in (MARKUP, "»NaN«", "## Environment", "<summary>Stacks"))
    prose = re.sub(r"(`+).*?\1", "", report, flags=re.DOTALL)
    assert set(re.findall(r"<(\w+)", prose)) == {"details", "summary"} and "[bold]" not in prose


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [1200, 400])
def test_the_page_draws_its_charts_in_a_browser_and_makes_no_requests(workspace, width):
    shutil.copy(RECORDED_BUNDLE, workspace.path / "crash.zip")
    assert workspace.run_gpumon("show", "crash.zip", "--html").stderr == "gpumon: wrote crash.html\n"
    # The report allows no script, so a second page loads it in an iframe and measures it.
    probe = f"""<iframe src="crash.html" width="{width}" onload="
        const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
        document.body.textContent = JSON.stringify({{
            drawn: all('figure').filter(chart => chart.querySelector('.trace')?.getBoundingClientRect().width > 100)
                .map(chart => chart.querySelector('figcaption').textContent),
            foreign: all('script, img, link, iframe, [src], [onerror], a:not([href^=\\'#\\'])').length,
            requests: this.contentWindow.performance.getEntriesByType('resource').length,
            deadLinks: all('nav a').filter(link => !page.querySelector(link.hash)).length,
            overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
            marked: all('td .marked').map(cell => cell.textContent),
            hasMarkup: page.body.innerText.includes('{MARKUP}'),
        }})"></iframe>"""
    flags = [
        *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"),
        *("--disable-component-update", "--allow-file-access-from-files", f"--user-data-dir={workspace.path}/profile"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    dom = workspace.run_command(
        "chromium", *flags, "--dump-dom", workspace.write_file(probe, "probe.html").as_uri()
    ).stdout
    measurements = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert {"loss ✗ NaN", "gradient norm ✗ NaN", "learning rate 0.03"} <= set(measurements.pop("drawn"))
    assert "»NaN«" in measurements.pop("marked")
    assert measurements == {"foreign": 0, "requests": 0, "deadLinks": 0, "overflows": False, "hasMarkup": True}


def test_a_healthy_run_is_shown_with_its_secrets_masked(workspace):
    script = workspace.write_file("import sys\nprint('logging in with', sys.argv[2])")
    workspace.run_monitored(sys.executable, script, "--password", SECRET)
    text, page, report = (workspace.run_gpumon("show", *flags) for flags in ([], ["--html=-"], ["--markdown"]))
    assert text.stdout.startswith("gpumon: no failure seen: exited with status 0")
    assert all("logging in with ****" in result.stdout for result in (page, report))
    assert not any(SECRET in result.stdout for result in (text, page, report))
    assert json.loads(workspace.run_gpumon("show", "--json").stdout)["cause"] is None


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--html", "crash.zip"], "give the bundle first"),
        (["crash.zip", "--html", "absent/page.html"], "cannot write absent/page.html"),
        (["crash.zip", "--json", "--markdown"], "would both print"),
        (["crash.zip", "crash.zip", "--html"], "of one bundle"),
    ],
)
def test_invalid_report_arguments_are_rejected_in_one_line(workspace, arguments, expected_error):
    bundle = workspace.path / "crash.zip"
    shutil.copy(RECORDED_BUNDLE, bundle)
    result = workspace.run_gpumon("show", *arguments)
    assert (result.returncode, expected_error in result.stderr, result.stderr.count("\n")) == (2, True, 1), (
        result.stderr
    )
    assert bundle.read_bytes() == RECORDED_BUNDLE.read_bytes()


def iter_json_slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_json_slots(value[key])


def render_all_views(path):
    (source,) = sources = open_bundles(path)
    session = Dashboard(sources).controller
    with source.guard_invalid_values():
        masked = MaskedSource(source, Masker())
        frames = [session.press_key(key) or session.render_frame(100, 30) for key in "12345678llllll"]
        return (
            html.render_report(masked)
            + markdown.render_report(masked)
            + "".join(s.text for f in frames for row in f for s in row)
        )


def test_a_damaged_bundle_is_shown_as_text_or_refused(tmp_path):
    generator, outcomes = random.Random(0), set()
    with zipfile.ZipFile(RECORDED_BUNDLE) as archive:
        documents = [name for name in archive.namelist() if name.endswith(".json") and name != "manifest.json"]

    for target_member in documents * 4:

        def corrupt_member(name, data, target_member=target_member):
            if name != target_member:
                return data
            slots = list(iter_json_slots(document := json.loads(data)))
            for container, key in generator.sample(slots, 1 + len(slots) // 500):
                container[key] = generator.choice([None, -1, 1e300, "<script>\x1b[2J", [], {}])
            return json.dumps(document)

        try:
            output = render_all_views(rewrite_bundle(RECORDED_BUNDLE, tmp_path / "damaged.zip", corrupt_member))
        except BadInput:
            outcomes.add("refused")
        else:
            outcomes.add("shown")
            assert "\x1b" not in output and "<script>" not in output.partition("</html>")[0]
    assert outcomes == {"refused", "shown"}
