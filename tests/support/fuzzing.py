"""Seeded corruption of bytes and of nested values. The variable ROUNDS multiplies the number of iterations."""

import os

ROUNDS = int(os.environ.get("ROUNDS", 1))
INVALID_VALUES = [
    None,
    True,
    -1,
    1 << 70,
    1e300,
    float("nan"),
    "",
    "../*",
    "\udc80",
    b"\xff",
    [],
    [[]],
    (),
    {},
    {"a": 1},
]
HUGE_LENGTH = (2**31 - 1).to_bytes(4, "little")


def corrupt_bytes(data, generator):
    index = generator.randrange(len(data.rstrip(b"\0")) or 1)
    replacement = generator.choice(
        [generator.randbytes(1), generator.randbytes(40), b"(" + HUGE_LENGTH, b"\xff" * 4, bytes(4), b"N", None]
    )
    return data[:index] if replacement is None else data[:index] + replacement + data[index + len(replacement) :]


def corrupt_value(value, generator):
    """Returns a copy of `value` with one nested element replaced by one of INVALID_VALUES."""
    if not isinstance(value, dict | list | tuple) or not value or generator.random() < 0.15:
        return generator.choice(INVALID_VALUES)
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = generator.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = corrupt_value(copy[key], generator)
    return copy
