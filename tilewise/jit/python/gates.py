"""The gate of a statement: a quick look at whether it has an array that is large enough for a kernel.

A gate only saves the time of trying a region. It runs none of the user's code.
"""

from __future__ import annotations

import ast
import builtins
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .attributes import stored_attribute
from .source import SCOPES, own_nodes
from .steps import FOREVER, Statement

_WORK = 1 << 15  # elements times operations, which NumPy does in about the time that a region takes to start
_FEWEST = 1 << 10  # elements
_OPERATIONS_OF_A_HELPER = 8
_SPREADING = {"newaxis", "outer", "meshgrid", "repeat", "tile"}
_SCALARS = {int, float, bool, str, types.NoneType, np.float64, np.float32, np.int64}
_NUMERICAL = {"numpy", "cupy", "scipy", "math"}

Path = tuple[str | None, ...]  # a variable, and then attributes and keys; None is any item


class Gate(NamedTuple):
    elements: int
    paths: list[Path]


def is_library_function(callee: ast.expr, names: Mapping[str, Any]) -> bool:
    """Return whether a callee is spelled as a builtin or as part of a numerical module, as `np.exp` is."""
    root = callee
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name):
        return False
    if root.id not in names:
        return root is callee and hasattr(builtins, root.id)
    module = names[root.id]
    return type(module) is types.ModuleType and module.__name__.partition(".")[0] in _NUMERICAL


def _operations(node: ast.AST, names: Mapping[str, Any]) -> int:
    if isinstance(node, ast.Call):
        return 2 if is_library_function(node.func, names) else _OPERATIONS_OF_A_HELPER
    return isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp | ast.AugAssign)


def _path(node: ast.AST) -> Path:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            owner = _path(node.value)
            return owner and (*owner, name)
        case ast.Subscript():
            owner = _path(node.value)
            return owner and (*owner, None)
    return ()


def _paths(node: ast.AST, names: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the ways in which an expression or a statement reaches a value."""
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, SCOPES) or (isinstance(node, ast.expr) and is_library_function(node, names)):
        return
    if isinstance(node, ast.Call):
        parts = [*node.args, *node.keywords]
        if isinstance(node.func, ast.Attribute):
            parts.append(node.func.value)
    elif path := _path(node):
        while path[-1] is None:
            path = path[:-1]
        if not isinstance(node, ast.Attribute) or node.attr not in ("shape", "ndim", "size", "dtype"):
            yield path
        parts = [node.slice] if isinstance(node, ast.Subscript) else []
    for part in parts:
        yield from _paths(part, names)


def _spreads(node: ast.AST) -> bool:
    """Return whether a node may make a large array from small ones."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
        return any(isinstance(item, ast.Constant) and item.value is None for item in node.slice.elts)
    return isinstance(node, ast.Attribute) and node.attr in _SPREADING


def gates(statements: Sequence[Statement], names: Mapping[str, Any]) -> list[Gate | None]:
    """Return the gate of each statement of a block, or None where no region can start.

    The more operations follow in the block, the smaller an array is worth a try. `names` are the globals.
    """
    found: list[Gate | None] = []
    operations = 0
    for statement in reversed(statements):
        written = statement.node.test if isinstance(statement.node, ast.If) else statement.node
        operations += sum(_operations(node, names) for node in (statement.node, *own_nodes(statement.node)))
        nodes = [written, *own_nodes(written)]
        loops = (node.target for node in nodes if isinstance(node, ast.comprehension))
        unbound = {FOREVER, *(name for loop in loops for name, *_ in _paths(loop, {}))}
        bound = statement.steps[0].live - unbound
        paths = [path for path in dict.fromkeys(_paths(written, names)) if path[0] in bound]
        elements = max(_WORK // max(operations, 1), _FEWEST)
        if any(map(_spreads, nodes)):
            elements = 2 * math.isqrt(elements)
        is_endless = _path(getattr(statement.node, "iter", written)) == (FOREVER,)
        may_start = paths and not is_endless and any(step.is_operation for step in statement.steps)
        found.append(Gate(elements, paths) if may_start else None)
    return found[::-1]


def peek(value: Any, *path: str | None) -> Any:
    """Return what lies at the end of a path, or the first array on it, or None if that takes code to find."""
    for name in path:
        kind = type(value)
        if kind is np.ndarray or hasattr(kind, "__cuda_array_interface__"):
            break
        if name is None:
            value = _first(value)
        else:
            value = value.get(name) if kind is dict else stored_attribute(value, name, None)
    return value


def _first(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return next(iter(value.values()), None)
    return value[0] if (kind is list or kind is tuple) and value else None


def any_is_large(elements: int, *values: Any) -> bool:
    """Return whether a value is an array of so many elements, or may be broadcast to one, or is on a GPU."""
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            continue
        if kind is list or kind is tuple or kind is dict:
            kind = type(value := _first(value))
        if kind is np.ndarray:
            size = value.size
            if size >= elements or (size * size >= 4 * elements and 1 in value.shape):
                return True
        elif hasattr(kind, "__cuda_array_interface__"):
            return True
    return False
