"""Finds the syntax tree of a function, and compiles a tree as if it stood where that function does."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import threading
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ...memory import system

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
AstNode = TypeVar("AstNode", bound=ast.AST)

_parsing = threading.RLock()
system.at_fork(before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release)


class NoSource(Exception):
    """The source of a function cannot be found, or is not what the function was compiled from."""


def parse(text: str) -> ast.Module:
    """Return the tree of some source. Some releases of CPython raise if two threads build trees at once."""
    with _parsing:
        return ast.parse(text)


def nodes_in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the descendants of a node, but not those inside a nested function or class."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, SCOPES):
            yield from nodes_in_scope(child)


def with_fields(node: AstNode, **fields: object) -> AstNode:
    """Return a shallow copy of a node with some fields replaced."""
    duplicate = copy.copy(node)
    for name, value in fields.items():
        setattr(duplicate, name, value)
    return duplicate


def body_of(function: FunctionNode) -> list[ast.stmt]:
    """Return the statements of a function, without its docstring."""
    if isinstance(function, ast.Lambda):
        return [ast.copy_location(ast.Return(function.body), function.body)]
    first = 0 if ast.get_docstring(function) is None else 1
    return function.body[first:]


class _ParsedFile:
    """A parsed file knows the functions that start on each line, and the names that it imports."""

    def __init__(self, text: str) -> None:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it compiled the file.
            tree = parse(text)
        self.functions_by_line: dict[int, list[FunctionNode]] = {}
        for node in ast.walk(tree):
            if isinstance(node, FunctionNode):
                decorators = getattr(node, "decorator_list", ())
                line = decorators[0].lineno if decorators else node.lineno
                self.functions_by_line.setdefault(line, []).append(node)
        aliases = (node for node in nodes_in_scope(tree) if isinstance(node, ast.alias))
        self.imported = [alias.asname or alias.name.partition(".")[0] for alias in aliases]


_parse_file = functools.lru_cache(maxsize=16)(_ParsedFile)


def definition_of(function: types.FunctionType) -> FunctionNode:
    """Return the tree that compiles to exactly the function's code, or raise `NoSource`.

    The tree is compiled and compared, since the file may have been edited after the function was defined.
    """
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    definition = _definition_or_reason(code, code.co_filename)
    if isinstance(definition, str):
        raise NoSource(definition)
    return definition


@functools.lru_cache(maxsize=1024)
def _definition_or_reason(code: types.CodeType, filename: str) -> FunctionNode | str:
    """Return the definition of some code, or why it has none. Equal code may come from two files."""
    for _ in range(2):
        lines = linecache.getlines(filename)
        with contextlib.suppress(SyntaxError):
            definition = _find_definition(code, _parse_file("".join(lines)))
            if definition is not None:
                return definition
        linecache.checkcache(filename)  # The module may have been edited and loaded again.
    return "its source has changed since it was defined" if lines else "its source cannot be found"


def _find_definition(code: types.CodeType, file: _ParsedFile) -> FunctionNode | None:
    for candidate in file.functions_by_line.get(code.co_firstlineno, ()):
        # A call through an imported name compiles differently, and a notebook compiles imports apart.
        for imported in (file.imported, ()):
            if _is_same_code(compile_like(code, candidate, imported=imported), code):
                return candidate
    return None


def _is_same_code(compiled: types.CodeType, original: types.CodeType) -> bool:
    if "@pytest_ar" in original.co_names:  # pytest has expanded its asserts.
        return compiled.co_name == original.co_name and set(compiled.co_names) <= set(original.co_names)
    # `compile_like` always nests the function, so that flag is taken from the original.
    flags = (compiled.co_flags & ~inspect.CO_NESTED) | (original.co_flags & inspect.CO_NESTED)
    return compiled.replace(co_flags=flags) == original


def _parse_statement(text: str, **fields: object) -> Any:
    """Return a parsed statement with some fields replaced, so that the rest are as this Python wants them."""
    (node,) = parse(text).body
    return with_fields(node, **fields)


def with_body(function: FunctionNode, name: str, body: list[ast.stmt]) -> FunctionNode:
    """Return a function that takes the same parameters, but has another name and body."""
    text = "async def f(): pass" if isinstance(function, ast.AsyncFunctionDef) else "def f(): pass"
    return ast.copy_location(_parse_statement(text, name=name, args=function.args, body=body), function)


def _without_outer_expressions(function: FunctionNode) -> ast.stmt:
    """Return a definition with no defaults, annotations or decorators, which could hold other code."""
    parameters = copy.deepcopy(function.args)
    parameters.defaults = []
    parameters.kw_defaults = [None] * len(parameters.kwonlyargs)
    for parameter in ast.walk(parameters):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    if isinstance(function, ast.Lambda):
        return ast.copy_location(ast.Expr(with_fields(function, args=parameters)), function)
    # Each decorator leaves a placeholder, since the code's first line is that of its first decorator.
    placeholders = [ast.copy_location(ast.Constant(None), node) for node in function.decorator_list]
    return with_fields(function, args=parameters, decorator_list=placeholders, returns=None, type_params=[])


def compile_like(
    code: types.CodeType,
    function: FunctionNode,
    extra_free_variables: Sequence[str] = (),
    imported: Sequence[str] = (),
) -> types.CodeType:
    """Compile a function inside scopes like those around `code`, and return the function's code.

    The scopes give it the free variables and the qualified name of `code`, and the same class to mangle
    private names with. For `make.<locals>.Model.run`, with the free variable `rate`, this compiles:

        def scaffold(rate):
            global make  # which keeps `scaffold` out of the qualified name
            def make():
                class Model:
                    def run(self): ...
    """
    path = code.co_qualname.replace(".<locals>", "()").split(".")  # ["make()", "Model", "run"]
    statement = _without_outer_expressions(function)
    for name in reversed(path[:-1]):
        text = "def f(): pass" if name.endswith("()") else "class C: pass"
        statement = _parse_statement(text, name=name.removesuffix("()"), body=[statement])
    outermost = path[0].removesuffix("()")
    declarations = [] if outermost in code.co_freevars else [ast.Global([outermost])]
    scaffold = _parse_statement("def scaffold(): pass", body=[*declarations, statement])
    scaffold.args.args = [ast.arg(name) for name in (*code.co_freevars, *extra_free_variables)]
    imports = [ast.Import([ast.alias(name)]) for name in imported]
    module = ast.fix_missing_locations(ast.Module([*imports, scaffold], []))

    flags = code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(1 + len(path)):  # Descend through the scaffold and each scope.
        nested = [constant for constant in compiled.co_consts if isinstance(constant, types.CodeType)]
        compiled = nested[-1]
    return compiled
