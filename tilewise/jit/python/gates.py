"""Gates: quick looks at whether some statements have an array that is large enough for a kernel.

A gate only saves the time of trying a region. It runs none of the user's code. Each statement has one, and so
has each section: a run of statements in which small arrays stay small.
"""

from __future__ import annotations

import ast
import builtins
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .source import SCOPES, own_nodes
from .steps import FOREVER, Statement, changed

WORK = 1 << 16  # elements times operations, which NumPy does in about the time that a region takes to start
FEWEST = 1 << 10  # elements
_OPERATIONS_OF_A_HELPER = 8  # and of a function whose name starts as one of these does
_SLOW = ("exp", "log", "sin", "cos", "tan", "arc", "erf", "pow", "hypot", "interp", "where", "std", "var")
_SPREADING = {"newaxis", "outer", "meshgrid", "repeat", "tile"}
_NOT_ENLARGING = {
    *("abs", "all", "any", "asarray", "astype", "bool", "clip", "copy", "float", "int", "len", "max"),
    *("mean", "min", "norm", "ravel", "reshape", "roll", "round", "std", "sum", "var", "where"),
    *("append", "argmax", "argmin", "diff", "enumerate", "isinstance", "nanmean", "nansum", "range", "zip"),
    *(name for name, value in vars(np).items() if isinstance(value, np.ufunc) and not value.signature),
    *vars(math),
}
_NUMERICAL = {"numpy", "cupy", "scipy", "math"}


class Path(NamedTuple):
    """The way to a value. In `names`, which are those of attributes and keys, None stands for any item."""

    variable: str
    names: tuple[str | None, ...] = ()
    key: str = ""  # the source of a constant key, if only that part of an array matters


class Gate(NamedTuple):
    elements: int
    paths: list[Path]
    spreads: bool = False  # the statement may broadcast one vector against another


class Section(NamedTuple):
    """Some statements, each with its gate or None. None of those passes unless the section's own does."""

    gate: Gate
    statements: list[tuple[Statement, Gate | None]]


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


def _name_of(callee: ast.expr) -> str:
    return getattr(callee, "attr", getattr(callee, "id", ""))


def _operations(node: ast.AST, names: Mapping[str, Any]) -> int:
    if isinstance(node, ast.Call) and _name_of(node.func).startswith(_SLOW):
        return _OPERATIONS_OF_A_HELPER
    if isinstance(node, ast.Call):
        return 2 if is_library_function(node.func, names) else _OPERATIONS_OF_A_HELPER
    return isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp | ast.AugAssign)


def _path(node: ast.AST) -> Path | None:
    match node:
        case ast.Name(id=name):
            return Path(name)
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            owner = _path(node.value)
            return owner and Path(owner.variable, (*owner.names, name))
        case ast.Subscript():
            owner = _path(node.value)
            return owner and Path(owner.variable, (*owner.names, None))
    return None


def _paths(node: ast.AST, names: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the ways in which an expression or a statement reaches a value."""
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, SCOPES) or (isinstance(node, ast.expr) and is_library_function(node, names)):
        return
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return
    if isinstance(node, ast.AugAssign):
        parts = [changed(node.target, ctx=ast.Load()), node.value]
    elif isinstance(node, ast.Call):
        parts = [*node.args, *node.keywords]
        if isinstance(node.func, ast.Attribute):
            parts.append(node.func.value)
    elif path := _path(node):
        while path.names[-1:] == (None,):
            path = Path(path.variable, path.names[:-1])
        if not isinstance(node, ast.Attribute) or node.attr not in ("shape", "ndim", "size", "dtype"):
            yield path
        parts = [node.slice] if isinstance(node, ast.Subscript) else []
    for part in parts:
        yield from _paths(part, names)


def _constant_part(target: ast.expr) -> Path | None:
    """Return the part of an array that a target names, if its key is such as `[0, 1:]`."""
    if not isinstance(target, ast.Subscript):
        return None
    items = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
    constant = (ast.Tuple, ast.Slice, ast.Constant, ast.UnaryOp, ast.USub, ast.Load)
    is_constant = all(isinstance(node, constant) for node in ast.walk(target.slice))
    has_index = any(ast.unparse(item).lstrip("-").isdigit() for item in items)
    path = _path(target.value)
    return (
        path._replace(key=", ".join(map(ast.unparse, items))) if path and is_constant and has_index else None
    )


def _written_part(statement: ast.stmt) -> Path | None:
    """Return the first part that a statement assigns, if it has no calls and assigns only constant parts."""
    if not isinstance(statement, ast.Assign | ast.AugAssign):
        return None
    if any(isinstance(node, ast.Call | ast.MatMult) for node in ast.walk(statement)):
        return None
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    parts = list(map(_constant_part, targets))
    return parts[0] if all(parts) else None


def _spreads(node: ast.AST) -> bool:
    """Return whether a node may make a large array from small ones."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
        return any(isinstance(item, ast.Constant) and item.value is None for item in node.slice.elts)
    return isinstance(node, ast.Attribute) and node.attr in _SPREADING


def _enlarges(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.MatMult | ast.Yield | ast.YieldFrom | ast.Await)
    name = _name_of(node.func)
    is_alike = name.endswith("_like") and all(each.arg == "dtype" for each in node.keywords)
    return not (is_alike or name in _NOT_ENLARGING)


def _may_enlarge(tree: ast.AST) -> bool:
    """Return whether some code may bring a large array from elsewhere, as `np.zeros` or a helper may."""
    return any(map(_enlarges, (tree, *own_nodes(tree))))


def stays_small(loop: ast.For) -> bool:
    """Return whether a loop can have no large array that its gate does not see, as one from a generator."""
    return isinstance(loop.iter, ast.Call) and _name_of(loop.iter.func) == "range" and not _may_enlarge(loop)


def _gate(statement: Statement, operations: int, names: Mapping[str, Any]) -> Gate | None:
    """Return the gate of a statement, which is followed in its block by so many operations, with its own."""
    written = statement.node.test if isinstance(statement.node, ast.If) else statement.node
    nodes = [written, *own_nodes(written)]
    loops = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    unbound = {FOREVER, *(each.id for loop in loops for each in ast.walk(loop) if isinstance(each, ast.Name))}
    bound = statement.steps[0].live - unbound
    paths = [path for path in dict.fromkeys(_paths(written, names)) if path.variable in bound]
    is_endless = _path(getattr(statement.node, "iter", written)) == Path(FOREVER)
    if is_endless or not paths or not any(step.is_operation for step in statement.steps):
        return None
    elements = max(WORK // max(operations, 1), FEWEST)
    if target := _written_part(statement.node):
        is_computed = any(_operations(node, names) for node in nodes if not isinstance(node, ast.UnaryOp))
        return Gate(elements, [target]) if is_computed else None
    return Gate(elements, paths, any(map(_spreads, nodes)))


def _named(statement: ast.stmt, names: Mapping[str, Any]) -> Iterator[Path]:
    """Yield what a statement with no gate gives new names to, as `u = self.u` does."""
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value and not _written_part(statement):
        yield from _paths(statement.value, names)


def _section(members: list[tuple[Statement, Gate | None]], names: Mapping[str, Any]) -> Section:
    """The gate of a section looks at what its statements find, but not at what they compute."""
    found: dict[Path, None] = {}
    unassigned = members[0][0].steps[0].live
    for statement, gate in members:
        paths = gate.paths if gate else _named(statement.node, names)
        found |= dict.fromkeys(path for path in paths if path.variable in unassigned)
        stored = (node for node in own_nodes(statement.node) if isinstance(node, ast.Name))
        unassigned -= {node.id for node in stored if isinstance(node.ctx, ast.Store)}
    gates = [gate for _, gate in members if gate]
    elements, spreads = min((gate.elements for gate in gates), default=0), any(gate.spreads for gate in gates)
    return Section(Gate(elements, list(found) if gates else [], spreads), members)


def _ends_section(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(body=[ast.Raise()], orelse=[]) | ast.Assert():
            return _may_enlarge(statement.test)
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Expr():
            return _may_enlarge(statement)
    return True


def sections(statements: Sequence[Statement], names: Mapping[str, Any]) -> list[Section]:
    """Return the statements of a block in sections. `names` are the globals.

    The more operations follow in the block, the smaller an array is worth a try.
    """
    operations = [
        sum(_operations(node, names) for node in (each.node, *own_nodes(each.node))) for each in statements
    ]
    found, members = [], []
    for place, statement in enumerate(statements):
        members.append((statement, _gate(statement, sum(operations[place:]), names)))
        if _ends_section(statement.node) or statement is statements[-1]:
            found.append(_section(members, names))
            members = []
    return found
