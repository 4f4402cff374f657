"""Flattens a tree into rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

_MAX_INDENT = 20


def walk_tree[Node](
    roots: Sequence[Node], get_children: Callable[[Node], Sequence[Node]]
) -> Iterator[tuple[str, Node]]:
    """Yields (branch, node) in depth-first order, where `branch` is the tree prefix drawn before the node."""
    stack = [("", "", node) for node in reversed(roots)]
    while stack:
        branch, indent, node = stack.pop()
        yield branch, node
        if child_nodes := get_children(node):
            indent = indent[-_MAX_INDENT:]
            stack.append((f"{indent}└ ", f"{indent}  ", child_nodes[-1]))
            stack += [(f"{indent}├ ", f"{indent}│ ", child) for child in reversed(child_nodes[:-1])]
