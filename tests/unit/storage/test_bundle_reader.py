"""The bundle reader rejects a damaged bundle, or reads its original contents."""

import json
import random

import pytest

from gpumon.errors import BadInput
from gpumon.storage.bundle.reader import Bundle
from support.harness import rewrite_bundle
from support.screens import RECORDED_BUNDLE


def test_a_bundle_with_random_damage_is_refused_or_reads_as_before(tmp_path):
    generator, original, path, outcomes = random.Random(0), RECORDED_BUNDLE.read_bytes(), tmp_path / "bad.zip", set()

    def read_contents(bundle: Bundle):
        return [bundle.read_verdict(), *(b"".join(bundle.read_chunks(name)) for name in bundle.manifest["members"])]

    expected = read_contents(Bundle(RECORDED_BUNDLE))
    for _ in range(600):
        # Half of the offsets are in the last 1200 bytes, which hold the zip's central directory.
        data, offset = (
            bytearray(original),
            generator.randrange(generator.choice([0, len(original) - 1200]), len(original)),
        )
        data[offset : offset + 4] = generator.choice([generator.randbytes(4), b"\xff" * 4, bytes(4), b""])
        path.write_bytes(data)
        try:
            assert read_contents(Bundle(path)) == expected
            outcomes.add("intact")
        except BadInput:
            outcomes.add("refused")
    assert outcomes == {"intact", "refused"}


def test_a_tape_that_repeats_the_same_tensors_is_rejected(tmp_path):
    def repeat_segments(name, data):
        if name != "tape.json":
            return data
        tape = json.loads(data)
        return json.dumps(tape | {"segments": tape["segments"] * 10})

    with pytest.raises(BadInput, match="damaged"):
        Bundle(rewrite_bundle(RECORDED_BUNDLE, tmp_path / "bad.zip", repeat_segments)).verify_members("tape.json")
