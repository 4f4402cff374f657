"""Removes the statements that neither the verdict nor replay needs from a source file.

Line numbers and the syntax stay valid. An omitted statement becomes a placeholder with a digest of its syntax tree, by
which `replay --source` detects an edit. The digest ignores strings, so it cannot confirm a guessed secret.
"""

from __future__ import annotations

import ast
import collections
import itertools
import re
import zlib
from collections.abc import Collection, Iterator

from gpumon.redaction.literals import parse_source

PLACEHOLDER = re.compile(r"(\s*)\.\.\.  # omitted by gpumon: ([0-9a-f]{8})$")

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def prune_source(text: str, line_numbers: Collection[int], qualified_names: Collection[str]) -> str:
    """Keeps the statements on `line_numbers`, the functions in `qualified_names`, and the constants that they read.

    Imports and the headers of enclosing blocks are kept too. A file that cannot be parsed is returned unchanged.
    """
    if (tree := parse_source(text)) is None:
        return text
    lines, required_lines = text.split("\n"), set(line_numbers)
    for name, function in _find_functions(tree):
        if name in qualified_names:
            required_lines.update(_get_line_range(function))
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            required_lines.add(statement.lineno)
    names_read = set(re.findall(r"\w+", "\n".join(_omit_statements(tree, lines, required_lines))))
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in names_read and _is_constant(value):
                required_lines.add(statement.lineno)
    return "\n".join(_omit_statements(tree, lines, required_lines))


def restore_omitted(pruned_text: str, current_text: str) -> str:
    """Replaces each placeholder with the matching statement of `current_text`, or with `pass` if it was edited."""
    lines, current_lines = pruned_text.split("\n"), current_text.split("\n")
    if not any(map(PLACEHOLDER.match, lines)) or (tree := parse_source(current_text)) is None:
        return pruned_text
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    candidates: dict[str, collections.deque[range]] = collections.defaultdict(collections.deque)
    for statement in sorted(statements, key=lambda node: node.lineno):
        candidates[_compute_digest(statement)].append(_get_line_range(statement))
    for index, line in enumerate(pruned_text.split("\n")):
        if (placeholder := PLACEHOLDER.match(line)) is None:
            continue
        # Statements that differ only in their strings have one digest. Prefer the one at the same line.
        matches = candidates[placeholder[2]]
        while len(matches) > 1 and abs(matches[1].start - index - 1) <= abs(matches[0].start - index - 1):
            matches.popleft()
        restored = [current_lines[number - 1] for number in matches[0]] if matches else [f"{placeholder[1]}pass"]
        lines[index : index + len(restored)] = restored
    return "\n".join(lines)


def merge_pruned(first: str, second: str) -> str:
    """Returns the union of two prunings of one file, or `first` if they are of different versions."""
    merged = []
    for pair in itertools.zip_longest(first.split("\n"), second.split("\n")):
        code_lines = {line for line in pair if line and not PLACEHOLDER.match(line)}
        if None in pair or len(code_lines) > 1:
            return first
        merged.append(code_lines.pop() if code_lines else pair[0] or pair[1])
    return "\n".join(merged)


def _omit_statements(tree: ast.Module, lines: list[str], required_lines: set[int]) -> list[str]:
    # Comments are dropped first. A `#` that starts a line of a needed multi-line string is restored below.
    pruned = [
        "" if line.lstrip().startswith("#") and number not in required_lines else line
        for number, line in enumerate(lines, 1)
    ]
    pending: list[ast.AST] = [tree]
    while pending:
        for node in ast.iter_child_nodes(pending.pop()):
            if isinstance(node, ast.ExceptHandler | ast.match_case):
                pending.append(node)
            elif isinstance(node, ast.stmt):
                span = _get_line_range(node)
                if required_lines.isdisjoint(span) and _has_own_lines(node, lines):
                    indent = lines[node.lineno - 1][: node.col_offset]
                    placeholder = f"{indent}...  # omitted by gpumon: {_compute_digest(node)}"
                    pruned[span.start - 1 : span.stop - 1] = [placeholder, *[""] * (len(span) - 1)]
                elif hasattr(node, "body") or isinstance(node, ast.Match):
                    pending.append(node)
                else:
                    pruned[span.start - 1 : span.stop - 1] = lines[span.start - 1 : span.stop - 1]
    return pruned


def _has_own_lines(statement: ast.stmt, lines: list[str]) -> bool:
    """False in `if x: y` and `x; y`, where omitting the lines would remove another statement."""
    before = lines[statement.lineno - 1].encode()[: statement.col_offset]
    after = lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :]
    return not before.strip() and after.strip(b" \t;")[:1] in (b"", b"#")


def _find_functions(tree: ast.Module) -> Iterator[tuple[str, ast.stmt | ast.Lambda]]:
    """Yields each function and lambda with its `co_qualname`."""
    pending: list[tuple[ast.AST, str]] = [(tree, "")]
    while pending:
        node, prefix = pending.pop()
        if isinstance(node, ast.ClassDef):
            prefix = f"{prefix}{node.name}."
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            name = prefix + getattr(node, "name", "<lambda>")
            yield name, node
            prefix = f"{name}.<locals>."
        pending += [(child, prefix) for child in ast.iter_child_nodes(node)]


def _get_line_range(node: ast.stmt | ast.Lambda) -> range:
    decorators = node.decorator_list if isinstance(node, _Definition) else []
    return range(min(item.lineno for item in (node, *decorators)), (node.end_lineno or node.lineno) + 1)


def _is_constant(node: ast.expr) -> bool:
    """Whether `replay --source` can apply an edit to the expression `node`."""
    allowed = ast.Constant | ast.BinOp | ast.UnaryOp | ast.Tuple | ast.operator | ast.unaryop | ast.expr_context
    return all(isinstance(item, allowed) for item in ast.walk(node))


def _compute_digest(statement: ast.stmt) -> str:
    """Hashes a representation of `statement` that, unlike `ast.dump`, does not vary with the Python version."""
    parts: list[object] = [statement.col_offset, len(_get_line_range(statement))]
    for node in ast.walk(statement):
        types = (int, float) if isinstance(node, ast.Constant) else (str,)
        values = [value for _, value in ast.iter_fields(node) if isinstance(value, types)]
        parts += [type(node).__name__, *(hex(value) if isinstance(value, int) else value for value in values)]
    return f"{zlib.crc32(repr(parts).encode()):08x}"
