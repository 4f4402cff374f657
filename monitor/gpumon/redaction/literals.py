"""Classifies the string literals of a source file by the names that the syntax tree binds them to, and by entropy."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator

from gpumon.redaction import credentials, entropy
from gpumon_hooks.formats.sources import MAX_FILE_BYTES

_DEFAULT_KEYWORDS = ("default", "default_factory", "const", "fallback", "value")
# The last of two or more values under such a name is a password: `auth=(user, password)`, `login(user, password)`.
_AUTHENTICATION = re.compile(r"(?i)(?:auth|authenticate|login|credentials?|creds)$")
_QUOTED_PART = re.compile(r"""(["'])([^"'\n]+)\1""")


@dataclasses.dataclass
class Literals:
    named_secrets: set[str] = dataclasses.field(default_factory=set)
    random_secrets: set[str] = dataclasses.field(default_factory=set)
    # Identifiers, and the literals that contain no secret.
    non_secrets: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True)
class _Context:
    # The variable, parameter, key or option whose value the expression is.
    names: tuple[str, ...] = ()
    # Names that are only near the expression: those of the enclosing container, the callee and the other operands.
    hints: tuple[str, ...] = ()
    # Whether the expression is a tuple with one item for each of `names`.
    is_unpacked: bool = False

    def bind(self, *names: str) -> _Context:
        return _Context(names, (*self.hints, *self.names))


def parse_source(text: str) -> ast.Module | None:
    """Returns None for invalid syntax, including that of a newer Python than the monitor's."""
    if len(text) > MAX_FILE_BYTES:  # Only a foreign bundle has such a file.
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def find_identifiers(tree: ast.AST) -> set[str]:
    nodes = (node for node in ast.walk(tree) if not isinstance(node, ast.Constant))
    fields = (value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, str))
    return {part for value in fields for part in value.split(".")}


def classify_literals(texts: Iterable[str]) -> Literals:
    literals = Literals()
    for text in texts:
        if (tree := parse_source(text)) is None:
            continue
        literals.non_secrets |= find_identifiers(tree)
        lines = text.encode(errors="surrogatepass").split(b"\n")
        pending: list[tuple[ast.AST, _Context]] = [(tree, _Context())]
        while pending:
            node, context = pending.pop()
            if isinstance(node, ast.expr) and (value := _get_string(node)) is not None:
                _classify_literal(value, context, _get_quoted_parts(node, lines), literals)
            else:
                bound = dict(_bind_children(node, context))
                pending += [(child, bound.get(child, context.bind())) for child in ast.iter_child_nodes(node)]
    return literals


def _classify_literal(value: str, context: _Context, parts: Iterator[str], literals: Literals) -> None:
    is_setting = len(value) >= credentials.MIN_SECRET_LENGTH and any(
        name[:1] == "-" or name.isupper() for name in context.names
    )
    is_named = any(credentials.is_credential(name, value, is_setting) for name in context.names)
    is_hinted = credentials.is_password_like(value) and any(
        credentials.is_credential_name(name) or _AUTHENTICATION.search(name) for name in context.hints
    )
    is_public = any(map(entropy.is_public_name, context.names))
    if is_named or (is_hinted and not is_public):
        literals.named_secrets |= {value, *parts}
        return
    for token in (value[start:end] for start, end in entropy.find_random_spans(value)):
        if is_public or (entropy.is_hex(token) and any(map(entropy.is_hash_name, context.hints))):
            literals.non_secrets.add(token)
        else:
            literals.random_secrets |= {token, *(part for part in parts if part in token)}
    if value.rstrip("=") not in literals.random_secrets:
        literals.non_secrets.add(value)


def _bind_children(node: ast.AST, context: _Context) -> Iterator[tuple[ast.AST | None, _Context]]:
    """Yields the children that have a context of their own. For the others, the names of `context` become hints."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values) as value):
            yield value, _Context(tuple(map(_get_name, targets)), is_unpacked=len(targets) == len(values))
        case ast.Tuple(elts=items) if context.is_unpacked:
            yield from ((item, _Context((name,))) for item, name in zip(items, context.names, strict=True))
        case ast.Assign(targets=targets, value=value):
            yield value, _Context(tuple(map(_get_name, targets)))
        case (
            ast.AnnAssign(target=target, value=value)
            | ast.AugAssign(target=target, value=value)
            | ast.NamedExpr(target=target, value=value)
        ):
            yield value, _Context((_get_name(target),))
        case ast.arguments():
            positional = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
            for parameter, default in (*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)):
                yield default, _Context((parameter.arg,))
        case ast.Dict(keys=keys, values=values):
            # Masking would make random keys of equal length collide.
            is_table = sum(entropy.is_random(_get_name(key)) for key in keys) > 1
            for key, value in zip(keys, values, strict=True):
                yield key, _Context(("id",) if is_table else ())
                yield value, context.bind(_get_name(key))
        case ast.Call():
            yield from _bind_arguments(node, context)
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            yield from ((item, context.bind(*filter(entropy.is_public_name, context.names))) for item in items)
            for previous, item in itertools.pairwise(items):
                if (option := _get_string(previous) or "").startswith("--") and _is_option_value(item):
                    yield item, context.bind(option)
            if len(items) == 2 and any(map(_AUTHENTICATION.search, context.names)):
                yield from zip(items, (_Context(), _Context(("password",))), strict=True)
        case ast.Compare(left=left, comparators=[right]):
            yield from (
                (operand, _Context((), (_get_name(other),))) for operand, other in ((left, right), (right, left))
            )
        case ast.Subscript(slice=index):
            yield index, _Context()
        case ast.BoolOp(values=values):
            yield from ((value, context) for value in values)
        case ast.IfExp(body=body, orelse=alternative):
            yield from ((body, context), (alternative, context))
        case ast.Lambda(body=value) | ast.keyword(value=value):
            yield value, context


def _bind_arguments(call: ast.Call, context: _Context) -> Iterator[tuple[ast.AST, _Context]]:
    callee, strings = _get_name(call.func), [_get_string(argument) for argument in call.args]
    # A public name of the result says nothing about the arguments: `model = connect("...")`.
    secret_names = [name for name in (*context.names, *context.hints) if credentials.is_credential_name(name)]
    operands = [_get_name(argument) for argument in call.args if not isinstance(argument, ast.Constant)]
    hints = (callee, *secret_names, *filter(entropy.is_hash_name, operands))
    for index, argument in enumerate(call.args):
        previous = strings[index - 1] if index else None
        if index and index == len(call.args) - 1 and _AUTHENTICATION.search(callee):
            yield argument, _Context(("password",), hints)
        elif previous and previous.isidentifier() and _is_option_value(argument):  # `get(name, default)`
            yield argument, _Context((previous, *context.names), hints)
        else:
            yield argument, _Context((), hints)
    for keyword in call.keywords:
        is_default = keyword.arg in _DEFAULT_KEYWORDS
        names = (*filter(None, strings), *context.names) if is_default else (keyword.arg or "",)
        yield keyword, _Context(names, (callee,))


def _is_option_value(node: ast.expr) -> bool:
    """False for a literal that is the next option or name in a list of them."""
    value = _get_string(node) or ""
    return not value.startswith("-") and not (
        credentials.is_plain_words(value) and credentials.is_credential_name(value)
    )


def _get_name(node: ast.expr | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return ""


def _get_string(node: ast.expr) -> str | None:
    """The value of a literal, or of a sum of literals, which the compiler folds into one constant."""
    operands = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and isinstance(node.right, ast.Constant):
        operands.append(node.right.value)
        node = node.left
    values = [node.value if isinstance(node, ast.Constant) else None, *reversed(operands)]
    strings = [
        value.decode("latin-1") if isinstance(value, bytes) else value
        for value in values
        if isinstance(value, str | bytes)
    ]
    return "".join(strings) if len(strings) == len(values) else None


def _get_quoted_parts(node: ast.expr, lines: list[bytes]) -> Iterator[str]:
    """Yields the literal's source text, which differs from its value if it has escapes or is concatenated."""
    segment = lines[node.lineno - 1 : node.end_lineno]
    if segment:
        segment[-1] = segment[-1][: node.end_col_offset]
        text = b"\n".join(segment)[node.col_offset :].decode(errors="replace")
        yield from (match[2] for match in _QUOTED_PART.finditer(text))
