"""Seeded fuzzing of the decoder of event packets. ROUNDS=50 fuzzes for longer."""

import marshal
import random
import tracemalloc

import pytest

from gpumon.state import series, validation
from gpumon.util import unmarshal
from gpumon_hooks.formats import events
from support.fuzzing import HUGE_LENGTH, ROUNDS, corrupt_bytes, corrupt_value


def test_values_are_read_as_marshal_wrote_them():
    generator, value = random.Random(0), [0.5, -(1 << 200), (1 << 31, False), {"é\udc80": [b""], 3: None}]
    for _ in range(300):
        value = (
            [corrupt_value(value, generator), generator.getrandbits(100), *value[:2]] if len(repr(value)) < 500 else [1]
        )
        data = marshal.dumps(value, 2)
        assert repr(unmarshal.read_value(b"x" + data + b"y", 1)) == repr((value, len(data) + 1))


@pytest.mark.parametrize(
    "packet",
    [
        *(code + HUGE_LENGTH for code in (b"(", b"[", b"u", b"s", b"l")),
        b"[\1\0\0\0" * 20_000,
        marshal.dumps(corrupt_bytes.__code__),
    ],
    ids=range(7),
)
def test_a_packet_cannot_take_much_more_memory_than_its_size(packet):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError):
            validation.decode_packet(packet)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_fast_path_for_step_events_agrees_with_the_general_decoder():
    generator, row = random.Random(0), (7, 1.8e9, *[0.5] * (series.COLUMN_COUNT - 3), None)
    valid_packet = events.encode(
        {"type": "steps", "time": 1.8e9, "process": "1-a", "optimizer": "SGD 1", "rows": [row, row]}
    )
    accepted_count = 0
    for packet in (valid_packet, *(corrupt_bytes(valid_packet, generator) for _ in range(3000 * ROUNDS))):
        try:
            event = validation.decode_packet(packet)
        except ValueError:
            continue
        accepted_count += 1
        assert repr(event) == repr(unmarshal.read_value(packet, 0)[0])
    assert accepted_count > 100
