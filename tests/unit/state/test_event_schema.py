"""Validation of events against gpumon.state.events."""

import json
import zipfile
from typing import get_args

import pytest

from gpumon.errors import BadInput
from gpumon.state import validation
from gpumon.state.events import Disposition, Occasion
from gpumon.state.run import RunState
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.mmap_logs import MmapLogs
from gpumon_hooks.formats import events
from support.paths import BUNDLES
from support.screens import RECORDED_BUNDLE

HEADER = {"time": 1.0, "process": "1-a"}
SIGNAL_SENT = {"type": "signal_sent", **HEADER, "pid": 2, "signal": 15}
STORED_BUNDLES = sorted(BUNDLES.glob("*.zip"))


@pytest.mark.parametrize(
    "event",
    [
        SIGNAL_SENT | {"future": {"a": [1]}, "time": 1},
        {"type": "environment", **HEADER, "name": "\udc80", "variables": {"\udc80": "\udc80"}},
        {"type": "stacks", **HEADER, "threads": [{"thread": "t", "frames": (("a.py", None, "f"),)}]},
        {"type": "steps", **HEADER, "optimizer": "é", "rows": [(0, 1.0, None, "nan", "inf", 0, *[None] * 5, 1e999)]},
    ],
    ids=["unknown field", "surrogates", "tuples", "non-finite"],
)
def test_decode_returns_a_valid_event_unchanged(event):
    assert validation.decode_packet(events.encode(event)) == event


@pytest.mark.parametrize(
    "change",
    [{"pid": "2"}, {"pid": 1 << 70}, {"time": float("nan")}, {"process": "../*"}, {"type": "hang_end"}, {"type": []}],
    ids=str,
)
def test_decode_rejects_an_invalid_event(change):
    with pytest.raises(ValueError):
        validation.decode_packet(events.encode(SIGNAL_SENT | change))


def test_the_schema_allows_every_disposition_and_occasion_that_the_hooks_send():
    values = {getattr(events, name) for name in events.__annotations__}
    assert values == {*get_args(Disposition), *get_args(Occasion)} - {"was printed"}


@pytest.mark.parametrize("path", STORED_BUNDLES, ids=lambda path: path.name)
def test_every_event_of_a_stored_bundle_is_valid(path):
    with zipfile.ZipFile(path) as archive:
        assert Bundle(path).read_events() == json.loads(archive.read("events.json"))


def test_an_invalid_stored_event_is_reported_and_an_unknown_type_is_skipped():
    state = RunState(validation.parse_stored_events([{"type": "future"}, SIGNAL_SENT | {"pid": None}]))
    (text,) = state.get_unchecked()
    assert "signal_sent" in text and "$.pid" in text


def test_an_invalid_spilled_event_is_reported(tmp_path):
    packet = events.encode(SIGNAL_SENT | {"pid": None})
    (tmp_path / "1-a.spill").write_bytes((len(packet).to_bytes(4, "little") + packet) * 2)
    (event,) = MmapLogs(tmp_path).drain_spilled_events()
    assert (event["type"], event["process"]) == ("internal_error", "1-a")


def test_a_programming_error_is_not_reported_as_damage():
    bundle = Bundle(RECORDED_BUNDLE)
    with pytest.raises(AttributeError), bundle.guard_values():
        raise AttributeError
    with pytest.raises(BadInput, match="damaged"), bundle.guard_values():
        raise OverflowError
