"""One op as the dispatcher saw it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch


class Op(NamedTuple):
    overload: Any
    args: Sequence[Any]
    kwargs: dict[str, object]

    @property
    def label(self) -> str:
        return str(self.overload.overloadpacket)

    @property
    def name(self) -> str:
        """The same for an op's in-place, private and list forms."""
        return str(self.overload.overloadpacket.__name__).strip("_").removeprefix("foreach_")

    @property
    def is_foreach(self) -> bool:
        return str(self.overload.overloadpacket.__name__).startswith(("_foreach", "_fused"))

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self.overload.tags or (self.is_foreach and self.name not in ("norm", "max"))

    def get_argument(self, name: str) -> Any:
        for index, parameter in enumerate(self.overload._schema.arguments):
            if parameter.name == name:
                return self.args[index] if index < len(self.args) else self.kwargs.get(name, parameter.default_value)
        return None

    def get_written_tensors(self) -> list[torch.Tensor]:
        parameters = self.overload._schema.arguments
        return list(
            iterate_tensors([self.get_argument(parameter.name) for parameter in parameters if _is_written(parameter)])
        )

    def get_inputs(self) -> list[torch.Tensor]:
        """Returns the tensors whose values the op reads."""
        overwritten_count = 1 if self.name in ("copy", "fill", "zero") else 0
        keyword_values = [value for name, value in self.kwargs.items() if name != "out"]
        return list(iterate_tensors([*self.args[overwritten_count:], *keyword_values]))

    def get_nonfinite_literals(self) -> list[float]:
        """Returns the non-finite scalar arguments that can appear in the result."""
        values = (*self.args, *self.kwargs.values())
        # A norm's order, or a bound to clamp to, is not a value in the result.
        is_setting = self.name.endswith(("norm", "dist")) or self.name.startswith("clamp")
        return (
            [] if is_setting else [value for value in values if isinstance(value, float) and not math.isfinite(value)]
        )

    def select_list_item(self, index: int) -> Op:
        """Returns the part of a foreach op that works on the tensor at `index` of each list."""
        args = [value[index] if isinstance(value, list) and index < len(value) else value for value in self.args]
        return self._replace(args=args)

    def snapshot_operands(self, written_tensors: list[torch.Tensor]) -> Op:
        """Returns a copy of the op with clones of `written_tensors`, which keep their values after the op runs."""
        copies = {id(tensor): tensor.clone() for tensor in written_tensors if tensor.is_floating_point()}

        def substitute_copies(value: object) -> object:
            return (
                [substitute_copies(item) for item in value] if isinstance(value, list) else copies.get(id(value), value)
            )

        return self._replace(args=[substitute_copies(value) for value in self.args])


def iterate_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_tensors(item)


def get_value_at(operand: object, shape: Sequence[int], element: Sequence[int]) -> Any:
    """Returns the value of a pointwise op's `operand` at `element` of the result, or None if it has none."""
    if not isinstance(operand, torch.Tensor):
        return operand if isinstance(operand, int | float) else None
    try:
        return operand.broadcast_to(shape)[tuple(element)].item()
    except RuntimeError:
        return None


def _is_written(parameter: torch.Argument) -> bool:
    return parameter.alias_info is not None and parameter.alias_info.is_write
