"""Each view of a recorded run: what the keys and the mouse do, and how it looks.

After a change that is meant to alter a snapshot, run with --snapshot-update.
"""

import re
import shutil
import time
from pathlib import Path

import pytest

from gpumon.state.verdict import Job
from gpumon.storage.bundle.reader import Bundle
from gpumon.views.dashboard.app import Dashboard
from gpumon.views.sources.saved import BundleSource
from gpumon.views.styled import get_line_width, get_plain_text
from support.paths import BUNDLES
from support.screens import MARKUP, RECORDED_BUNDLE, open_bundles, run_dashboard

# The key presses that open each view.
VIEW_KEYS = {
    "overview": "1", "gpus": "2", "tensors": "3", "distributions": "4", "workers": "5", "events": "6", "output": "7",
    "cause": "8", "timeline": "8l", "stacks": "8ll", "batches": "8lll", "parameters": "8hhh", "cuda": "8hh",
    "help": "2?",
}  # fmt: skip


@pytest.fixture
def recorded_sources(monkeypatch):
    """Opens the recorded bundle with a fixed path, time zone and theme, so that it renders the same everywhere."""
    with monkeypatch.context() as patch:
        patch.chdir(RECORDED_BUNDLE.parent)
        patch.setenv("TZ", "UTC")
        for name in ("NO_COLOR", "GPUMON_THEME", "COLORFGBG"):
            patch.delenv(name, raising=False)
        time.tzset()
        yield open_bundles(RECORDED_BUNDLE.relative_to(RECORDED_BUNDLE.parent))
    time.tzset()


@pytest.mark.parametrize("view", VIEW_KEYS)
def test_the_look_of(view, recorded_sources, snap_compare):
    assert snap_compare(Dashboard(recorded_sources), press=VIEW_KEYS[view])


def test_the_look_of_a_large_light_terminal(recorded_sources, snap_compare, monkeypatch):
    monkeypatch.setenv("GPUMON_THEME", "light")
    assert snap_compare(Dashboard(recorded_sources), terminal_size=(160, 40))


@pytest.mark.parametrize("size", [(1, 1), (20, 5), (47, 30), (48, 16), (80, 24), (113, 31), (141, 17), (320, 90)])
def test_every_view_fills_a_terminal_exactly_with_printable_text(recorded_sources, size):
    for keys in (*VIEW_KEYS.values(), "8h", ["2", "enter"], ["5", "enter"], ["6", "enter"], "3/z", "2/z", "7/z"):
        session = Dashboard(recorded_sources).controller
        for key in keys:
            session.press_key(key)
            frame = session.render_frame(*size)
        assert [get_line_width(line) for line in frame] == [size[0]] * size[1], keys
        assert all(get_plain_text(line).isprintable() for line in frame), keys


def test_tab_digits_the_mouse_and_the_palette_change_the_view(recorded_sources):
    async def script(screen):
        assert "[8 Verdict]" in screen.text
        for keys, tab in ((["tab"], "[1 Over"), (["tab", "tab", "shift+tab"], "[2 GPUs"), (["5", "9"], "[5 Workers")):
            await screen.press(*keys)
            assert tab in screen.text
        await screen.click("Events")
        assert "[6 Events]" in screen.text
        await screen.press("ctrl+p", *"to tens")
        await screen.wait_until(lambda: "Go to Tensors" in screen.text and "Go to Overview" not in screen.text)
        await screen.press("enter")
        await screen.wait_for_text("[3 Tensors]")

    run_dashboard(recorded_sources, script)


def test_help_lists_the_keys_of_the_view_and_escape_closes_it(recorded_sources):
    async def script(screen):
        await screen.press("3", "?")
        assert "Fold or unfold the module" in screen.text and "The command palette" in screen.text
        await screen.press("escape")
        assert "worst first" in screen.text
        await screen.press("t")
        assert not screen.app.current_theme.dark

    run_dashboard(recorded_sources, script)


def test_the_overview_marks_the_fault_and_can_switch_to_a_log_scale(recorded_sources):
    async def script(screen):
        await screen.press("1")
        assert "loss ✗ NaN" in screen.text and screen.lines[3].count("✗") == 2
        assert re.search(r"2 GPUs .* ▲ \d+°C \d+ W", screen.text)
        await screen.press("y")
        assert " log " in screen.find_line("loss ✗")

    run_dashboard(recorded_sources, script)


def test_the_gpu_view_shows_each_device_and_sends_no_signal_from_a_bundle(recorded_sources):
    async def script(screen):
        await screen.press("2")
        assert "41.0 GiB allocated, 52.0 GiB reserved" in screen.text
        assert "a kernel raised an exception" in screen.find_line("Xid")
        await screen.press("right", "enter")
        assert "throttled: thermal (driver)" in screen.text and "gen 5 x8 (of gen 5 x16)" in screen.text
        await screen.press("escape", "K")
        assert "no signal" in screen.lines[-1]

    run_dashboard(recorded_sources, script, (100, 30))


def test_the_tensor_view_starts_on_the_worst_module_and_folds_and_searches(recorded_sources):
    async def script(screen):
        await screen.press("3")
        assert "✗ non-finite gradients" in screen.find_line("▸") and "gradient map" in screen.text
        await screen.press("l")
        assert "weight map" in screen.text
        await screen.press("g", "enter")
        assert re.search(r"Sequential \+2 .* ✗ non-finite", screen.find_line("▸"))
        await screen.press("/", *"relu", "enter")
        assert "0.1" in screen.find_line("▸") and "non-finite gradients" not in screen.text

    run_dashboard(recorded_sources, script)


def test_the_distribution_view_reports_a_search_without_matches(recorded_sources):
    async def script(screen):
        await screen.press("4")
        assert re.search(r"Categorical +watched.py:\d+ .* logits", screen.find_line("▸"))
        await screen.press("/", *"q[b]")
        assert "Nothing matches 'q[b]'" in screen.text
        await screen.press("escape")
        assert "Categorical" in screen.text

    run_dashboard(recorded_sources, script)


def test_the_worker_view_hides_successful_exits_and_opens_a_saved_stack(recorded_sources):
    async def script(screen):
        await screen.press("5")
        await screen.click("DataLoader worker 0")
        assert "exited" in screen.find_line("▸")
        await screen.press("a")
        assert "✗ raised ValueError" in screen.find_line("▸") and "DataLoader" not in screen.text
        await screen.press("enter")
        assert "optimizer.step()" in screen.text

    run_dashboard(recorded_sources, script)


def test_events_are_filtered_and_the_jobs_markup_stays_text(recorded_sources):
    async def script(screen):
        await screen.press("6", "a")
        assert "watching" not in screen.text and "Xid 13 on GPU 0" in screen.text
        await screen.press("/", *"valueerror", "enter", "enter")
        assert f"{MARKUP} \\x1b[2J" in screen.text and "Xid" not in screen.text

    run_dashboard(recorded_sources, script)


def test_output_is_folded_and_searched_and_escape_codes_are_not_interpreted(recorded_sources):
    async def script(screen):
        await screen.press("7")
        assert all(text in screen.text for text in (f"{MARKUP} \\x07", "again  x5", "100%"))
        assert "10%" not in screen.text
        await screen.press("f", "/", *"AGAIN")
        assert (screen.text.count("again"), "5 lines found" in screen.text) == (5, True)

    run_dashboard(recorded_sources, script)


def test_the_cause_and_the_last_error_fit_a_small_terminal_together(recorded_sources):
    async def script(screen):
        assert "model(batch" in screen.find_line("▶") and "ValueError" in screen.find_line("last  ")
        await screen.press("l", "l", "/", *"keep_watch", "enter")
        assert "in keep_watch" in screen.text
        await screen.press("escape", "l")
        assert "»NaN«" in screen.find_line("▶ 363")

    run_dashboard(recorded_sources, script)


def test_the_cause_shows_the_position_of_each_rank(recorded_sources: list[BundleSource]):
    recorded_sources[0].verdict.job = Job(slurm_job="77", ranks=["0-2: step 45, waiting"])

    async def script(screen):
        assert "0-2: step 45, waiting" in screen.find_line("ranks") and "SLURM job 77" in screen.text

    run_dashboard(recorded_sources, script)


def test_an_untrusted_bundle_is_not_replayed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    # The message starts with the bundle's path, so an absolute path would make its line breaks depend on the checkout.
    monkeypatch.chdir(BUNDLES)

    async def script(screen):
        await screen.press("r")
        await screen.wait_for_text("not replayed", "was not made by you")

    run_dashboard([BundleSource(Bundle(Path("format-1-python-3.12.zip")))], script)


def test_a_key_switches_between_several_bundles(tmp_path):
    async def script(screen):
        assert "bundle 1 of 2" in screen.text
        await screen.press("]")
        assert "bundle 2 of 2" in screen.text

    shutil.copy(RECORDED_BUNDLE, tmp_path / "other.zip")
    run_dashboard(open_bundles(RECORDED_BUNDLE, tmp_path / "other.zip"), script, (120, 30))
