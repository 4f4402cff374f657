"""The recorded and edited versions of one file, and the hunks in which they differ."""

from __future__ import annotations

import ast
import copy
import dataclasses
import difflib
import linecache
import types
from collections.abc import Iterator

Scope = tuple[str, ...]
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


@dataclasses.dataclass(eq=False)
class Hunk:
    scope: Scope
    old: list[ast.stmt]
    new: list[ast.stmt]
    line: int
    is_applied: bool = False
    obstacle: str = "it is outside the recorded step"


class SourceVersion:
    def __init__(self, file: str, text: str) -> None:
        self.file, self.tree = file, ast.parse(text, file)
        self.definitions: dict[Scope, Definition] = {}
        # Each scope's statements in order, those in its blocks included, with their depths.
        self.statements: dict[Scope, list[tuple[ast.stmt, int]]] = {}
        self._index_statements((), self.tree.body, 0)
        self.constants = {
            statement.targets[0].id: statement
            for statement in self.tree.body
            if isinstance(statement, ast.Assign)
            and len(statement.targets) == 1
            and isinstance(statement.targets[0], ast.Name)
            and _is_literal(statement.value)
        }

    def find_scope(self, name: str, first_line: int) -> Scope | None:
        return next(
            (
                scope
                for scope, node in self.definitions.items()
                if (node.name, get_first_line(node)) == (name, first_line)
            ),
            None,
        )

    def get_statement_key(self, statement: ast.stmt, depth: int) -> str:
        """Returns a key that is equal for equivalent statements. Nested blocks have their own keys."""
        header = copy.copy(statement)
        for block in _BLOCKS:
            vars(header).pop(block, None)
        used_constants = [
            ast.dump(self.constants[name]) for name in sorted(get_names_read(header)) if name in self.constants
        ]
        return f"{depth} {ast.dump(header)} {used_constants}"

    def _index_statements(self, scope: Scope, body: list[ast.stmt], depth: int) -> None:
        statements = self.statements.setdefault(scope, [])
        for statement in body:
            if isinstance(statement, Definition):
                inner_scope = (*scope, statement.name)
                self.definitions[inner_scope] = statement
                self.statements[inner_scope] = [(statement, -1)]
                self._index_statements(inner_scope, statement.body, 0)
            elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                statements.append((statement, depth))
                for block in _BLOCKS:
                    self._index_statements(scope, getattr(statement, block, []), depth + 1)


class EditedFile:
    def __init__(self, recorded_file: str, old_text: str, path: str, new_text: str) -> None:
        self.old, self.new = SourceVersion(recorded_file, old_text), SourceVersion(path, new_text)
        self._code = compile(self.new.tree, path, "exec", dont_inherit=True)
        self.hunks = [hunk for scope in self.old.statements for hunk in self._compute_hunks(scope)]
        linecache.cache[path] = len(new_text), None, new_text.splitlines(keepends=True), path

    def find_new_code(self, scope: Scope) -> types.CodeType | None:
        node = self.new.definitions.get(scope)
        matches = (
            code
            for code in iterate_code_objects(self._code)
            if node and (code.co_name, code.co_firstlineno) == (node.name, get_first_line(node))
        )
        return next(matches, None)

    def _compute_hunks(self, scope: Scope) -> Iterator[Hunk]:
        """New imports, constants and definitions form no hunk: they take effect where they are used."""
        old, new = (
            [pair for pair in version.statements.get(scope, []) if scope or not _is_preamble(pair[0], version)]
            for version in (self.old, self.new)
        )
        old_keys, new_keys = [
            [version.get_statement_key(*pair) for pair in pairs]
            for version, pairs in ((self.old, old), (self.new, new))
        ]
        for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
            None, old_keys, new_keys, autojunk=False
        ).get_opcodes():
            if tag != "equal" and new:
                line = new[min(new_start, len(new) - 1)][0].lineno
                # Added lines take effect with the line that follows them.
                includes_next = tag == "insert" and old_end < len(old) and new[new_start][1] == new[new_end][1]
                old_pairs, new_pairs = (
                    old[old_start : old_end + includes_next],
                    new[new_start : new_end + includes_next],
                )
                yield Hunk(scope, [pair[0] for pair in old_pairs], [pair[0] for pair in new_pairs], line)


def get_first_line(node: Definition) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def iterate_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iterate_code_objects(constant)


def get_names_read(node: ast.AST) -> set[str]:
    return {item.id for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, ast.Load)}


def has_block(statement: ast.stmt) -> bool:
    return any(hasattr(statement, block) for block in _BLOCKS)


def _is_preamble(statement: ast.stmt, version: SourceVersion) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom) or statement in version.constants.values()


def _is_literal(node: ast.expr) -> bool:
    literal_types = ast.Constant | ast.BinOp | ast.UnaryOp | ast.Tuple | ast.operator | ast.unaryop | ast.expr_context
    return all(isinstance(item, literal_types) for item in ast.walk(node))
