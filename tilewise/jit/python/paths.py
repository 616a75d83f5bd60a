"""Finds, from its source, where a statement may get its arrays from. A gate looks at those places.

>>> for path in paths_read(ast.parse("y = self.layers[i].w * x[1:] + x.size"), {}):
...     print(path.variable, path.names)
self ('layers', None, 'w')
x ()
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from .callees import Namespace, names_library_member
from .source import SCOPES, with_fields

_METADATA = ("shape", "ndim", "size", "dtype")  # attributes whose use is no work on the array
_NODES_OF_A_CONSTANT_KEY = (ast.Tuple, ast.Slice, ast.Constant, ast.UnaryOp, ast.USub, ast.Load)


class AccessPath(NamedTuple):
    """An access path leads from a variable, through attributes and items, to a value."""

    variable: str
    names: tuple[str | None, ...] = ()  # of attributes and string keys; None stands for any other item
    key: str = ""  # the source text of a constant key, if only that subarray matters


def path_of(node: ast.AST) -> AccessPath | None:
    """Return the path that an expression spells, or None if it is more than attributes and subscripts."""
    match node:
        case ast.Name(id=variable):
            return AccessPath(variable)
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return _extended(path_of(node.value), name)
        case ast.Subscript():
            return _extended(path_of(node.value), None)
    return None


def _extended(path: AccessPath | None, name: str | None) -> AccessPath | None:
    return None if path is None else AccessPath(path.variable, (*path.names, name))


def _array_of_grid(call: ast.Call) -> ast.expr | None:
    """Return `x` if a call is `np.indices(x.shape)`, whose result is larger than `x`."""
    match call:
        case ast.Call(func=ast.Attribute(attr="indices"), args=[ast.Attribute(attr="shape") as shape, *_]):
            return shape.value
    return None


def paths_read(node: ast.AST, namespace: Namespace) -> Iterator[AccessPath]:
    """Yield the paths by which an expression or a statement reaches values that may be arrays."""
    if isinstance(node, SCOPES) or (isinstance(node, ast.expr) and names_library_member(node, namespace)):
        return
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return
    children: list[ast.AST]
    if isinstance(node, ast.AugAssign):
        children = [with_fields(node.target, ctx=ast.Load()), node.value]
    elif isinstance(node, ast.Call):
        children = [*node.args, *node.keywords]
        if isinstance(node.func, ast.Attribute):
            children.append(node.func.value)
        if shaped := _array_of_grid(node):
            children.append(shaped)
    elif path := path_of(node):
        while path.names[-1:] == (None,):  # `x[i]` is judged by `x`.
            path = AccessPath(path.variable, path.names[:-1])
        if not (isinstance(node, ast.Attribute) and node.attr in _METADATA):
            yield path
        children = [node.slice] if isinstance(node, ast.Subscript) else []
    else:
        children = list(ast.iter_child_nodes(node))
    for child in children:
        yield from paths_read(child, namespace)


def _constant_subarray(target: ast.expr) -> AccessPath | None:
    """Return the path of a target whose key is constant and has an integer, as `u[0, 1:]` does, or None."""
    if not isinstance(target, ast.Subscript):
        return None
    path = path_of(target.value)
    if path is None or not all(isinstance(node, _NODES_OF_A_CONSTANT_KEY) for node in ast.walk(target.slice)):
        return None
    items = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
    texts = [ast.unparse(item) for item in items]
    has_integer = any(text.lstrip("-").isdigit() for text in texts)
    return path._replace(key=", ".join(texts)) if has_integer else None


def subarray_written(statement: ast.stmt) -> AccessPath | None:
    """Return a statement's first target, if it has no calls and assigns only to constant subarrays.

    Such a statement, as `u[0] = 2 * u[1]`, does only as much work as that subarray has elements.
    """
    if not isinstance(statement, ast.Assign | ast.AugAssign):
        return None
    if any(isinstance(node, ast.Call | ast.MatMult) for node in ast.walk(statement)):
        return None
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    subarrays = list(map(_constant_subarray, targets))
    return None if None in subarrays else subarrays[0]
