"""Matches a recorded call with its expression in the source, to recover the values of that line's variables."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from gpumon_hooks.formats import tape

Expression = ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript | ast.Attribute | ast.AugAssign


def find_expression(statement: ast.stmt, span: Sequence[int]) -> Expression | None:
    """The `span` of a multi-line method call starts at the method's name, so only its end identifies the call."""
    first_line, last_line, start_column, end_column = span
    same_end = [
        node
        for node in ast.walk(statement)
        if isinstance(node, Expression) and (node.end_lineno, node.end_col_offset) == (last_line, end_column)
    ]
    same_span = [node for node in same_end if (node.lineno, node.col_offset) == (first_line, start_column)]
    return next(iter(same_span or [node for node in same_end if isinstance(node, ast.Call)][-1:]), None)


def match_operands(
    node: Expression, target: str, args: list[object], known_values: dict[str, object]
) -> list[tuple[ast.expr, int]]:
    """Returns the sub-expressions of `node` whose values are in `args`, each with its index in `args`."""
    if isinstance(node, ast.Call):
        return _match_call_operands(node, target, args)
    if isinstance(node, ast.BinOp | ast.Compare | ast.AugAssign):
        left = node.target if isinstance(node, ast.AugAssign) else node.left
        right = (
            node.value
            if isinstance(node, ast.AugAssign)
            else node.right
            if isinstance(node, ast.BinOp)
            else node.comparators[0]
        )
        return _match_operator_operands(left, right, args, known_values) if len(args) == 2 else []
    if isinstance(node, ast.Subscript):
        return [(node.value, 0), (node.slice, 1)][: len(args)]
    return [(node.operand if isinstance(node, ast.UnaryOp) else node.value, 0)][: len(args)]


def _match_call_operands(node: ast.Call, target: str, args: list[object]) -> list[tuple[ast.expr, int]]:
    name = target.rpartition(":")[2]
    source_name = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", None)
    argument_nodes: list[ast.expr | None] = [*node.args]
    if any(isinstance(item, ast.Starred) for item in argument_nodes):
        return []
    if (
        target == tape.CALL
        and args
        and (isinstance(args[0], torch.nn.Module) or getattr(args[0], "__name__", "") == source_name)
    ):
        argument_nodes.insert(0, node.func)
    elif target.startswith("method:") and isinstance(node.func, ast.Attribute) and name == source_name:
        argument_nodes.insert(0, node.func.value)
    elif name != source_name:
        return []  # One of several calls that torch's own Python code made for this expression.
    return [(item, index) for index, item in enumerate(argument_nodes[: len(args)]) if item is not None]


def _match_operator_operands(
    left: ast.expr, right: ast.expr, args: list[object], known_values: dict[str, object]
) -> list[tuple[ast.expr, int]]:
    """torch passes the tensor as the first argument, whichever side of the operator it is on."""
    if (
        isinstance(args[1], torch.Tensor)
        or isinstance(right, ast.Constant)
        or known_values.get(ast.unparse(left)) is args[0]
    ):
        return [(left, 0), (right, 1)]
    if isinstance(left, ast.Constant) or known_values.get(ast.unparse(right)) is args[0]:
        return [(left, 1), (right, 0)]
    return []
