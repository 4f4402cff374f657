"""Validates untrusted events against the schema in `events.py`: packets from the hooks, and stored JSON."""

from __future__ import annotations

import contextlib
import marshal
import re
import time
from collections.abc import Iterable, Iterator
from typing import TypeGuard, get_args

import msgspec

from gpumon.state import series
from gpumon.state.events import TYPE_NAMES, Event, HookEvent, InternalErrorEvent, StepsEvent
from gpumon.state.verdict import Finding, Verdict
from gpumon.util import unmarshal

_MAX_TIME = 1e11
# A process id is used in file names and in glob patterns.
_PROCESS_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_EVENT_TYPES = {name: event_type for event_type, name in TYPE_NAMES.items()}
_HOOK_TYPE_NAMES = frozenset(TYPE_NAMES[event_type] for event_type in get_args(HookEvent))


def decode_packet(packet: bytes) -> Event:
    """Raises ValueError unless `packet` is a complete, valid event of the hooks."""
    if _STEPS_PACKET.fullmatch(packet):
        with contextlib.suppress(EOFError, TypeError):  # The row count may still be wrong.
            steps: StepsEvent = marshal.loads(packet)
            if steps.keys() == StepsEvent.__required_keys__:
                return steps
    event: object = unmarshal.read_value(packet, 0)[0]
    _check_integers(event)
    if not _is_known_event(event) or event["type"] not in _HOOK_TYPE_NAMES:
        raise ValueError("the hooks send no event of this type")
    if not isinstance(process_id := event.get("process"), str) or not _PROCESS_ID.fullmatch(process_id):
        raise ValueError(f"{event['type']} event: `process` is not a process id")
    row_times = [row[series.TIME] for row in event["rows"]] if event["type"] == "steps" else []
    if not all(0 <= timestamp < _MAX_TIME for timestamp in (event["time"], *row_times)):
        raise ValueError(f"{event['type']} event: a time is out of range")
    return event


def create_rejection_event(process_id: str, error: Exception) -> InternalErrorEvent:
    text = f"a packet from the hooks was refused: {error!r:.200}"
    return {"type": "internal_error", "time": time.time(), "process": process_id, "text": text, "is_refusal": True}


def parse_stored_events(values: Iterable[object]) -> Iterator[Event]:
    """Yields the events among `values`, which come from a journal or a bundle.

    A type that only a newer gpumon knows is skipped. An invalid event is replaced by an "unchecked" event, so that
    the other evidence stays readable and the user sees the gap.
    """
    for value in values:
        try:
            if _is_known_event(value):
                _check_findings(value)
                yield value
        except ValueError as error:
            yield {"type": "unchecked", "time": 0.0, "text": f"a damaged record ({error!s:.200})"}


def _is_known_event(value: object) -> TypeGuard[Event]:
    """Returns False for an unknown type. Raises ValueError if `value` does not match the schema of its type."""
    if not isinstance(value, dict) or not isinstance(type_name := value.get("type"), str):
        raise ValueError("the value is not an event")
    if type_name not in _EVENT_TYPES:
        return False
    try:
        if type_name == "steps":  # Older bundles have fewer columns.
            rows = msgspec.convert(value.get("rows"), list[list[object]])
            value = value | {"rows": [row + [None] * (series.COLUMN_COUNT - len(row)) for row in rows]}
        # The converted copy is discarded, because it lacks the unknown fields.
        msgspec.convert(value, _EVENT_TYPES[type_name])
    except ValueError as error:
        raise ValueError(f"{type_name} event: {error}") from error
    return True


def _check_findings(event: Event) -> None:
    if event["type"] == "verdict":
        Verdict.from_json(event["verdict"])
    elif event["type"] == "alert" and (event["finding"] or not event["withdrawn"]):
        Finding.from_json(event["finding"])
    elif event["type"] == "hang":
        for finding in (event["finding"], *event["followers"]):
            Finding.from_json(finding)


def _check_integers(value: object) -> None:
    """The journal and the bundle cannot store an integer of more than 64 bits."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_integers(item)
    elif isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise ValueError("an integer has more than 64 bits")


def _compile_steps_pattern() -> re.Pattern[bytes]:
    """Nearly every packet is a "steps" event. A packet that matches has a valid structure, and is safe for marshal."""

    def build_string_pattern(characters: bytes) -> bytes:
        alternatives = (rb"\x%02x\0\0\0%s{%d}" % (length, characters, length) for length in range(1, 65))
        return b"u(?:%s)" % b"|".join(alternatives)

    def build_literal_pattern(*texts: str) -> bytes:
        return re.escape(b"".join(marshal.dumps(text, 2) for text in texts))

    timestamp = rb"g.{7}\x41"  # From 1970 to 2242.
    column_count = series.COLUMN_COUNT
    row = rb"[(\[]\x%02x\0\0\0i.{4}%s(?:g.{8}|N|i.{4}){%d}" % (column_count, timestamp, column_count - 2)
    fields = (
        build_literal_pattern("type", "steps", "time") + timestamp,
        build_literal_pattern("process") + build_string_pattern(rb"[\w-]"),
        build_literal_pattern("optimizer") + build_string_pattern(rb"[ -~]"),
        build_literal_pattern("rows") + rb"[(\[][^\0]\0\0\0(?:%s)+" % row,
    )
    return re.compile(rb"\{%s0" % b"".join(fields), re.DOTALL)


_STEPS_PACKET = _compile_steps_pattern()
