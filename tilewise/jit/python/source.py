"""Finds the syntax tree of a function, and compiles a tree as if it stood where that function does."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class NoSource(Exception):
    """The source of a function cannot be found, or is not what the function was compiled from."""


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under one, but not those inside a nested function or class."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, SCOPES):
            yield from own_nodes(child)


def body_of(function: FunctionNode) -> list[ast.stmt]:
    """Return the statements of a function, without its docstring."""
    if isinstance(function, ast.Lambda):
        return [ast.copy_location(ast.Return(function.body), function.body)]
    return function.body[ast.get_docstring(function) is not None :]


class _File:
    """A parsed file, with its functions by their first line."""

    def __init__(self, text: str) -> None:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it compiled the file
            tree = ast.parse(text)
        self.functions: dict[int, list[FunctionNode]] = {}
        for node in ast.walk(tree):
            if isinstance(node, FunctionNode):
                first = [*getattr(node, "decorator_list", ()), node][0]
                self.functions.setdefault(first.lineno, []).append(node)
        aliases = (node for node in own_nodes(tree) if isinstance(node, ast.alias))
        self.imported = [alias.asname or alias.name.partition(".")[0] for alias in aliases]


_parsed = functools.lru_cache(maxsize=16)(_File)


def definition_of(function: types.FunctionType) -> FunctionNode:
    """Return the tree that compiles to just the function's code. Its file may have been edited since."""
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    found = _definition(code, code.co_filename)
    if isinstance(found, str):
        raise NoSource(found)
    return found


@functools.lru_cache(maxsize=1024)
def _definition(code: types.CodeType, filename: str) -> FunctionNode | str:
    for _ in range(2):
        lines = linecache.getlines(filename)
        with contextlib.suppress(SyntaxError):
            file = _parsed("".join(lines))
            for node in file.functions.get(code.co_firstlineno, ()):
                # A call through an imported name compiles differently, and a notebook compiles imports apart.
                if any(
                    _matches(compile_like(code, node, imported=each), code) for each in (file.imported, ())
                ):
                    return node
        linecache.checkcache(filename)  # the module may have been edited and loaded again
    return "its source has changed since it was defined" if lines else "its source cannot be found"


def _matches(compiled: types.CodeType, code: types.CodeType) -> bool:
    if "@pytest_ar" in code.co_names:  # pytest has expanded its asserts
        return compiled.co_name == code.co_name and set(compiled.co_names) <= set(code.co_names)
    flags = compiled.co_flags & ~inspect.CO_NESTED | code.co_flags & inspect.CO_NESTED
    return compiled.replace(co_flags=flags) == code


def _template(text: str, **fields: Any) -> Any:
    """Return a parsed statement with some fields replaced, so that the rest are as this Python wants them."""
    (node,) = ast.parse(text).body
    for name, value in fields.items():
        setattr(node, name, value)
    return node


def with_body(function: FunctionNode, name: str, body: list[ast.stmt]) -> FunctionNode:
    """Return a function that takes the same parameters."""
    text = "async def f(): pass" if isinstance(function, ast.AsyncFunctionDef) else "def f(): pass"
    return ast.copy_location(_template(text, name=name, args=function.args, body=body), function)


def _bare(function: FunctionNode) -> ast.stmt:
    """Return a definition without the expressions that are evaluated outside it, and may hold other code."""
    bare: Any = copy.copy(function)
    bare.args = copy.deepcopy(function.args)
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(bare.args.kwonlyargs)
    for parameter in ast.walk(bare.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    if isinstance(bare, ast.Lambda):
        return ast.copy_location(ast.Expr(bare), bare)
    bare.decorator_list = [ast.copy_location(ast.Constant(None), each) for each in bare.decorator_list]
    bare.returns, bare.type_params = None, []
    return bare


def compile_like(
    code: types.CodeType, function: FunctionNode, free: Sequence[str] = (), imported: Sequence[str] = ()
) -> types.CodeType:
    """Compile a function inside scopes like those around `code`, which give it that one's free variables.

    The scopes also give it the same qualified name, and the same class to mangle private names with.
    """
    *outer, _ = names = code.co_qualname.replace(".<locals>", "()").split(".")
    statement = _bare(function)
    for name in reversed(outer):
        text = "def f(): pass" if name.endswith("()") else "class C: pass"
        statement = _template(text, name=name.removesuffix("()"), body=[statement])
    top = names[0].removesuffix("()")
    declared = [] if top in code.co_freevars else [ast.Global([top])]
    scaffold = _template("def scaffold(): pass", body=[*declared, statement])
    scaffold.args.args = [ast.arg(name) for name in (*code.co_freevars, *free)]
    imports = [ast.Import([ast.alias(name)]) for name in imported]
    module = ast.fix_missing_locations(ast.Module([*imports, scaffold], []))
    flags = code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        found = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(len(names) + 1):
        *_, found = (each for each in found.co_consts if isinstance(each, types.CodeType))
    return found
