"""Replaces the code of a bundle's classes and functions with the edited code."""

from __future__ import annotations

import ast
import contextlib
import types
from collections.abc import Iterable

from gpumon_hooks.formats.objects import is_library
from gpumon_replay.tools.editing.source import EditedFile, Scope, SourceVersion, get_names_read, iterate_code_objects


def swap_code(function: types.FunctionType, file: EditedFile) -> Scope | None:
    """Returns the scope of `function` if its code was replaced, and otherwise None."""
    scope = file.old.find_scope(function.__code__.co_name, function.__code__.co_firstlineno)
    code = file.find_new_code(scope) if scope else None
    if scope is None or code is None or code.co_freevars != function.__code__.co_freevars:
        return None
    old_node, new_node = file.old.definitions[scope], file.new.definitions[scope]
    if isinstance(old_node, ast.ClassDef) or isinstance(new_node, ast.ClassDef):
        return None
    define_globals(
        {name for inner_code in iterate_code_objects(code) for name in inner_code.co_names}
        | get_names_read(new_node.args),
        file,
        function.__globals__,
    )
    if file.old.get_statement_key(old_node, 0) != file.new.get_statement_key(new_node, 0):
        lambda_node = ast.Expression(ast.Lambda(_strip_annotations(new_node.args), ast.Constant(None)))
        signature = eval(compile(ast.fix_missing_locations(lambda_node), file.new.file, "eval"), function.__globals__)
        function.__defaults__, function.__kwdefaults__ = signature.__defaults__, signature.__kwdefaults__
    function.__code__ = code
    return scope


def add_methods(target_class: type, file: EditedFile, namespace: dict[str, object]) -> None:
    scope = tuple(part for part in target_class.__qualname__.split(".") if part != "<locals>")
    for method_scope, node in file.new.definitions.items():
        if method_scope[:-1] == scope and method_scope not in file.old.definitions:
            define_globals(get_names_read(node), file, namespace)
            definitions: dict[str, object] = {}
            _execute_statement(node, file.new, namespace, definitions)
            setattr(target_class, node.name, definitions[node.name])


def define_globals(names: Iterable[str], file: EditedFile, namespace: dict[str, object]) -> None:
    """Defines `names` in `namespace` from the top-level imports, constants and functions. No other statement runs."""
    for name in names:
        if (constant := file.new.constants.get(name)) is not None:
            old_constant = file.old.constants.get(name)
            # An unedited constant keeps its stored value, which the job may have reassigned.
            if name not in namespace or old_constant is None or ast.dump(old_constant) != ast.dump(constant):
                _execute_statement(constant, file.new, namespace)
        elif name in namespace:
            continue
        elif isinstance(node := file.new.definitions.get((name,)), ast.FunctionDef):
            namespace[name] = None  # Ends the recursion if the function refers to itself.
            define_globals(get_names_read(node), file, namespace)
            _execute_statement(node, file.new, namespace)
        else:
            _import_name(name, file.new, namespace)


def _import_name(name: str, version: SourceVersion, namespace: dict[str, object]) -> None:
    for statement in version.tree.body:
        for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
            module = getattr(statement, "module", None) or alias.name
            if (alias.asname or alias.name.partition(".")[0]) == name and is_library(module.partition(".")[0]):
                with contextlib.suppress(ImportError):
                    _execute_statement(statement, version, namespace)


def _execute_statement(
    statement: ast.stmt,
    version: SourceVersion,
    namespace: dict[str, object],
    local_namespace: dict[str, object] | None = None,
) -> None:
    # Inherits this file's postponed annotations, which could name what the bundle lacks.
    exec(compile(ast.Module([statement], []), version.file, "exec"), namespace, local_namespace)


def _strip_annotations(arguments: ast.arguments) -> ast.arguments:
    def copy_names(names: list[ast.arg]) -> list[ast.arg]:
        return [ast.arg(name.arg) for name in names]

    positional = copy_names([*arguments.posonlyargs, *arguments.args])
    return ast.arguments(
        [], positional, None, copy_names(arguments.kwonlyargs), arguments.kw_defaults, None, arguments.defaults
    )
