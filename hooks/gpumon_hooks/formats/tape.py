"""The tape: the records of a training step, and the values in them.

In the mmap logs a record is a tuple of its kind and its fields; in a bundle it is a JSON object with `record` and
the same fields by name. `tape_records` has the types of the JSON form.

A value is None, a bool, an int, a finite float, a string, or a tagged sequence:

    out, serial, call, position    an output of an earlier call
    tensor, key                    an input or a weight, from a "tensors" record
    linked, value, copy            an autograd output of an earlier segment or of a module's interior, and a copy
    node, serial, call, offset, n  output n of the autograd node that a call created at that offset
    object, key                    a module, optimizer, class or function, from an "object" record
    method, value, name            a bound method
    instance, class, fields, items any other object: its attributes, and its items if it is a tuple or a dict
    array, value                   a NumPy array with a tensor's contents
    tuple | list | size, *items
    dict, *keys and values
    slice, start, stop, step
    float | int | complex, text
    torch, name                    a dtype, layout or memory format
    device, name
    generator, device, state
    placeholder, dtype, device, *sizes   a tensor whose values were not copied
    ellipsis
    missing, description[, numbers] an object that could not be stored, with its numeric attributes by name

The mmap logs have short forms, so that a record can have the same bytes in every step: an `out` whose serial is None
refers to its own segment, a negative key is relative to its own segment, and `bytes` hold a marshalled value. A bundle
has no short forms.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

RECORDS = {
    # A segment holds the calls from one optimizer step to the next. `first` is the earliest segment whose
    # gradient work was still pending when it began.
    "segment": ("serial", "step", "first"),
    "call": ("site", "flags", "args", "kwargs"),
    "raised": ("error",),
    # The hooks failed here, and the rest of the step is missing.
    "gap": (),
    "tensors": ("role", "specs", "place"),
    "object": ("key", "pickle", "tensors"),
    "attributes": ("key", "changes"),
    "batch": ("key", "field", "samples"),
    "distribution": ("name", "site", "parameters"),
    # A snapshot of weights too large to copy in every segment.
    "snapshot": ("serial", "step"),
    # The remaining kinds are in the catalogue, which all segments share.
    "site": ("id", "target", "frames"),
    "pickle": ("id", "name", "data", "names"),
    "source": ("file", "text"),
    "numerics": ("settings",),
}

# The roles of a "tensors" record.
INPUT, WEIGHTS, OPTIMIZER_STATE, RNG, DISTRIBUTION = "input", "weights", "optimizer", "rng", "distribution"

# The `place` field of a "tensors" record is INLINE if the bytes follow the record; [name, offset, ticket] if they are
# in shared memory, where they are valid only once the device has written the ticket after them; LARGE if a snapshot
# stores them; or None if they are not needed.
INLINE, LARGE = "inline", "large"

# A site's target is one of these, "method:NAME", "get:NAME", "set:NAME", "op:NAME" or "MODULE:FUNCTION".
CALL, BACKWARD, STEP, UNSCALE, BUILD_DISTRIBUTION = "call", "backward", "step", "unscale", "distribution"

# A call's flags are NO_GRAD, GRAD, or [grad, {device type: autocast dtype}].
NO_GRAD, GRAD = False, True

MAX_NESTING = 8
_KEYS_PER_SEGMENT = 1 << 22


def expand_key[Key](key: Key, serial: int) -> Key | int:
    """Converts a `key` that is relative to the segment `serial` into a key that is unique on the tape."""
    return key - (serial + 1) * _KEYS_PER_SEGMENT if isinstance(key, int) and -_KEYS_PER_SEGMENT < key < 0 else key


def expand_reference(reference: tuple[Any, ...], serial: int) -> tuple[Any, ...]:
    """Expands the short form of an `out` or `tensor` reference in the segment `serial`."""
    if reference[:2] == ("out", None):
        return "out", serial, *reference[2:]
    return ("tensor", expand_key(reference[1], serial)) if reference[0] == "tensor" else reference


def iterate_leaves(
    value: object, kinds: type | tuple[type, ...], path: str = "", depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Yields the instances of `kinds` in a nested `value`, with their paths. The order indexes a call's outputs."""
    if isinstance(value, kinds):
        yield path, value
    elif depth < MAX_NESTING:
        for name, item in _get_children(value):
            yield from iterate_leaves(item, kinds, f"{path}[{name!r}]", depth + 1)


def _get_children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, tuple | list):
        # A long list of numbers or strings is assumed to hold no tensors.
        return () if len(value) > 64 and isinstance(value[0], int | float | str) else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return getattr(value, "__dict__", {}).items()
    return ()
