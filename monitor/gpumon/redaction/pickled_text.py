"""Finds the strings in a pickle by parsing its opcodes, without executing them."""

from __future__ import annotations

import dataclasses
import pickletools

# By opcode, the number of bytes that precede the string's data.
_HEADER_BYTES = {
    "SHORT_BINUNICODE": 2, "BINUNICODE": 5, "BINUNICODE8": 9, "SHORT_BINBYTES": 2, "BINBYTES": 5, "BINBYTES8": 9,
    "BYTEARRAY8": 9,
}  # fmt: skip


@dataclasses.dataclass
class PickledString:
    start: int
    # Decoded as Latin-1, so that an index into `content` is a byte offset from `start`.
    content: str
    is_bytes: bool
    # The dict keys whose value is this string. Attributes and globals are stored as dicts.
    names: list[str] = dataclasses.field(default_factory=list)
    # Whether the string is a dict key, or the name of a module or a class.
    is_name: bool = False
    # Whether the string is a direct argument of a reducer, such as the id by which cloudpickle distinguishes classes.
    is_argument: bool = False

    def decode(self) -> str:
        return self.content.encode("latin-1").decode(errors="replace")


def find_strings(data: bytes) -> list[PickledString]:
    """Raises ValueError or LookupError if the pickle `data` is corrupted."""
    strings: list[PickledString] = []
    stack: list[PickledString | None] = []
    marks: list[int] = []
    memo: dict[object, PickledString | None] = {}
    tuple_items: list[PickledString | None] = []
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name in _HEADER_BYTES:
            is_bytes = not isinstance(argument, str)
            raw = argument.encode(errors="surrogatepass") if isinstance(argument, str) else argument or b""
            strings.append(PickledString((position or 0) + _HEADER_BYTES[opcode.name], raw.decode("latin-1"), is_bytes))
            stack.append(strings[-1])
        elif opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif opcode.name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        else:
            stack_before = opcode.stack_before
            is_marked = pickletools.markobject in stack_before
            start = (
                marks.pop() - stack_before.index(pickletools.markobject)
                if is_marked
                else len(stack) - len(stack_before)
            )
            _mark_roles(opcode.name, tuple_items if opcode.name == "REDUCE" else stack[start:])
            tuple_items = stack[start:] if opcode.name.startswith("TUPLE") else []
            stack[start:] = [None] * len(opcode.stack_after)
    return strings


def _mark_roles(opcode: str, operands: list[PickledString | None]) -> None:
    if opcode == "STACK_GLOBAL":
        for text in filter(None, operands):
            text.is_name = True
    elif opcode == "REDUCE":
        for text in filter(None, operands):
            text.is_argument = True
    elif opcode in ("SETITEM", "SETITEMS"):
        for key, value in zip(operands[1::2], operands[2::2], strict=True):
            if key is not None:
                key.is_name = True
                if value is not None:
                    value.names.append(key.content)
