"""Runs edited lines that lie between modules, where the tape holds single calls and not code.

The old calls are played first, which shows the values of the variables. The new lines then run on those values, and
the values that they assign replace the old results for the rest of the step.
"""

from __future__ import annotations

import ast
import contextlib
import copy
from typing import Any

import torch

from gpumon_hooks.formats import tape
from gpumon_hooks.formats.objects import NotStored
from gpumon_hooks.formats.tape_records import CallSite
from gpumon_replay.engine.variation import Invoke
from gpumon_replay.tools.editing import functions, operands
from gpumon_replay.tools.editing.source import EditedFile, Hunk, Scope, get_names_read, has_block

_RETURN_VARIABLE = "_returned"
# Running these targets twice would accumulate gradients or update weights twice.
_NON_IDEMPOTENT_TARGETS = (tape.BACKWARD, tape.STEP, tape.UNSCALE)


class Replacements:
    """The values that edited lines have superseded."""

    def __init__(self) -> None:
        self._by_identity: dict[int, tuple[object, object]] = {}

    def add(self, old: object, new: object) -> None:
        if old is not new and isinstance(old, torch.Tensor | torch.distributions.Distribution):
            self._by_identity = {
                key: (original, new if replacement is old else replacement)
                for key, (original, replacement) in self._by_identity.items()
            }
            self._by_identity[id(old)] = old, new

    def apply(self, value: object) -> object:
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self.apply, value))
        if type(value) is dict:
            return {name: self.apply(item) for name, item in value.items()}
        return self._by_identity[id(value)][1] if id(value) in self._by_identity else value


class RecordedScope:
    """A function, or a script's top level, whose calls are on the tape."""

    def __init__(self, file: EditedFile, scope: Scope, replacements: Replacements) -> None:
        self._file, self._replacements = file, replacements
        self._hunks = [hunk for hunk in file.hunks if hunk.scope == scope]
        # By source text: the value that a variable, attribute or item was last seen to have.
        self._known_values: dict[str, object] = {}
        # While a hunk's old calls play: the values that it started from, and the names that it has assigned.
        self._initial_values: dict[str, object] = {}
        self._assigned_values: dict[str, object] = {}
        # An input from the host is a new tensor at each use, so it is recognised by its name and values.
        self._rebound: dict[str, tuple[object, object]] = {}

    def run_call(
        self,
        statement: ast.stmt,
        site: CallSite,
        is_last: bool,
        args: list[object],
        kwargs: dict[str, object],
        invoke: Invoke,
    ) -> object:
        """`is_last` is True if the hunk that contains `statement` makes no further call."""
        hunk = next((hunk for hunk in self._hunks if statement in hunk.old), None)
        span = site["frames"][0][3]
        node = operands.find_expression(statement, span) if span and len(site["frames"]) == 1 else None
        if node is not None:
            self._record_operands(node, site["target"], args, kwargs, hunk is not None)
        if hunk is not None and (obstacle := _find_obstacle(hunk, site)):
            hunk.obstacle, hunk = obstacle, None
        if hunk is not None and _is_in_place(site["target"]) and isinstance(args[0], torch.Tensor):
            args = [args[0].clone(), *args[1:]]
        try:
            result = invoke(args, kwargs)
        except Exception as error:
            if hunk is None or not is_last:
                raise
            return self._run_hunk(hunk, statement, error)  # The edit may prevent this error.
        self._record_result(statement, node, result, hunk is not None)
        return self._run_hunk(hunk, statement, result) if hunk is not None and is_last else result

    def _record_operands(
        self, node: operands.Expression, target: str, args: list[object], kwargs: dict[str, object], in_hunk: bool
    ) -> None:
        operand_values = {}
        for operand, index in operands.match_operands(node, target, args, self._known_values):
            text = ast.unparse(operand)
            if text in self._rebound and _has_equal_values(self._rebound[text][0], args[index]) and not in_hunk:
                args[index] = self._rebound[text][1]
            if _is_variable(operand):
                operand_values[text] = args[index]
        for keyword in getattr(node, "keywords", ()):
            if keyword.arg in kwargs and _is_variable(keyword.value):
                operand_values[ast.unparse(keyword.value)] = kwargs[keyword.arg]
        if target == tape.BUILD_DISTRIBUTION and isinstance(node, ast.Call):
            operand_values = _match_distribution_arguments(node, args[0])
        self._known_values |= operand_values
        self._initial_values |= {
            text: value for text, value in operand_values.items() if in_hunk and text not in self._assigned_values
        }

    def _record_result(
        self, statement: ast.stmt, node: operands.Expression | None, result: object, in_hunk: bool
    ) -> None:
        if node is None or node not in (statement, getattr(statement, "value", None)):
            return
        for name, value in _match_assignments(statement, result):
            (self._assigned_values if in_hunk else self._known_values)[name] = value

    def _run_hunk(self, hunk: Hunk, statement: ast.stmt, old_result: object) -> object:
        inputs = {
            text: value for text, value in self._known_values.items() if text not in self._assigned_values
        } | self._initial_values
        assigned, self._initial_values, self._assigned_values = self._assigned_values, {}, {}
        namespace = {_make_identifier(text): value for text, value in inputs.items()}
        body = [_Rewriter(set(inputs) | set(assigned)).visit(copy.deepcopy(item)) for item in hunk.new]
        module = ast.fix_missing_locations(ast.Module(body, []))
        try:
            functions.define_globals(get_names_read(module) - set(namespace), self._file, namespace)
            exec(compile(module, self._file.new.file, "exec"), namespace)
        except (NameError, NotStored) as error:
            hunk.obstacle = f"it needs {getattr(error, 'name', None) or error}, which is not on the tape"
            if isinstance(old_result, Exception):
                raise old_result from None
            return old_result
        except Exception:
            hunk.is_applied = True
            raise
        hunk.is_applied = True
        for text, old in (inputs | assigned).items():
            if (new := namespace.get(_make_identifier(text), old)) is not old:
                self._replacements.add(old, new)
                self._known_values[text], self._rebound[text] = new, (old, new)
        if not isinstance(old_result, Exception):
            return old_result
        results = [namespace.get(_make_identifier(name)) for name, _ in _match_assignments(statement, None)]
        return results[0] if results else None


class _Rewriter(ast.NodeTransformer):
    """Rewrites `self.eps` and `batch["mask"]` as plain names, since the tape does not hold `self` or `batch`."""

    def __init__(self, known: set[str]) -> None:
        self._known_values = known

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute | ast.Subscript) and (text := ast.unparse(node)) in self._known_values:
            return ast.copy_location(ast.Name(_make_identifier(text), node.ctx), node)
        if isinstance(node, ast.Return):
            value = self.visit(node.value) if node.value else ast.Constant(None)
            targets: ast.expr = ast.Name(_RETURN_VARIABLE, ast.Store())
            return ast.copy_location(ast.Assign([targets], value), node)
        return self.generic_visit(node)


def _find_obstacle(hunk: Hunk, site: CallSite) -> str | None:
    if any(map(has_block, [*hunk.old, *hunk.new])):
        return "it changes a branch or a loop between modules, which the tape holds as they ran"
    if site["frames"][0][3] is None:
        return "the job's code had no column information, as under python -X no_debug_ranges"
    if site["target"] in _NON_IDEMPOTENT_TARGETS or len(site["frames"]) > 1:
        return "it is on a line that calls backward, an optimizer or a library's own loop"
    return None


def _match_assignments(statement: ast.stmt, result: Any) -> list[tuple[str, object]]:
    if isinstance(statement, ast.Return):
        return [(_RETURN_VARIABLE, result)]
    targets = getattr(statement, "targets", None) or [*filter(None, [getattr(statement, "target", None)])]
    pairs: list[tuple[str, object]] = []
    for target in targets:
        if isinstance(target, ast.Tuple):
            with contextlib.suppress(TypeError):
                pairs += zip(map(ast.unparse, target.elts), result, strict=False)
        else:
            pairs.append((ast.unparse(target), result))
    return pairs


def _match_distribution_arguments(node: ast.Call, distribution: object) -> dict[str, object]:
    """Returns the arguments of `distribution` after broadcasting, keyed by their source text in `node`."""
    names = getattr(type(distribution).__init__, "__code__").co_varnames[1:]  # noqa: B009
    argument_nodes = [
        *zip(names, node.args, strict=False),
        *((keyword.arg, keyword.value) for keyword in node.keywords),
    ]
    attributes = vars(distribution)
    return {
        ast.unparse(item): attributes[name]
        for name, item in argument_nodes
        if name in attributes and _is_variable(item)
    } | {ast.unparse(node.func): type(distribution)}


def _is_variable(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return _is_variable(node.value) and (isinstance(node, ast.Attribute) or isinstance(node.slice, ast.Constant))
    return isinstance(node, ast.Name)


def _make_identifier(text: str) -> str:
    return text if text.isidentifier() else f"_{text.encode().hex()}"


def _is_in_place(target: str) -> bool:
    name = target.rpartition(":")[2]
    return name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")


def _has_equal_values(old: object, value: object) -> bool:
    if not (isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor)) or old.grad_fn or value.grad_fn:
        return False
    return (old.shape, old.dtype) == (value.shape, value.dtype) and bool(torch.isclose(old, value, 0, 0, True).all())
