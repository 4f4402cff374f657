"""Reads what the hooks write with `marshal.dumps(value, 2)`.

`marshal.loads` trusts the lengths in its input, so five corrupt bytes can allocate 16 GiB. It also builds code objects.
"""

from __future__ import annotations

import mmap
import struct

MAX_NESTING = 64

_unpack_integer, _unpack_float = struct.Struct("<i").unpack_from, struct.Struct("<d").unpack_from
_CONSTANTS = {ord("N"): None, ord("T"): True, ord("F"): False}
_INT, _LONG, _DOUBLE, _TEXT, _BYTES, _TUPLE, _LIST, _DICT, _END = b"ilgus([{0"
# A long integer is stored as digits of 15 bits, each in two bytes.
_DIGIT_BITS, _MAX_DIGITS = 15, 512


def read_value(data: bytes | mmap.mmap, start: int) -> tuple[object, int]:
    """Returns the value at `start` and its end offset. Raises ValueError unless it is complete, plain data."""
    try:
        return _read_value(data, start, MAX_NESTING)
    except (IndexError, struct.error) as error:
        raise ValueError("it is cut short") from error


def _read_value(data: bytes | mmap.mmap, offset: int, remaining_depth: int) -> tuple[object, int]:
    type_code = data[offset]
    if type_code == _DOUBLE:
        return _unpack_float(data, offset + 1)[0], offset + 9
    if type_code in _CONSTANTS:
        return _CONSTANTS[type_code], offset + 1
    if not remaining_depth:
        raise ValueError("it is nested too deeply")
    if type_code == _DICT:
        return _read_dict(data, offset + 1, remaining_depth)
    (number,), offset = _unpack_integer(data, offset + 1), offset + 5
    if type_code == _INT:
        return number, offset
    if type_code == _LONG and abs(number) <= _MAX_DIGITS:
        digits = struct.unpack_from(f"<{abs(number)}H", data, offset)
        magnitude = sum(digit << _DIGIT_BITS * index for index, digit in enumerate(digits))
        return -magnitude if number < 0 else magnitude, offset + 2 * len(digits)
    if not 0 <= number <= len(data) - offset:
        raise ValueError("a length is impossible")
    if type_code == _TEXT:
        return data[offset : offset + number].decode(errors="surrogatepass"), offset + number
    if type_code == _BYTES:
        return data[offset : offset + number], offset + number
    if type_code not in (_TUPLE, _LIST):
        raise ValueError("it is not plain data")
    items = []
    for _ in range(number):
        item, offset = _read_value(data, offset, remaining_depth - 1)
        items.append(item)
    return tuple(items) if type_code == _TUPLE else items, offset


def _read_dict(data: bytes | mmap.mmap, offset: int, remaining_depth: int) -> tuple[dict[str | int, object], int]:
    items = {}
    while data[offset] != _END:
        key, offset = _read_value(data, offset, remaining_depth - 1)
        if not isinstance(key, str | int):
            raise ValueError("a key is neither text nor a whole number")
        items[key], offset = _read_value(data, offset, remaining_depth - 1)
    return items, offset + 1
