"""Chooses the gates of a function from its source.

A *gate* is a quick test, made before a statement, of whether the statement has an array that is large enough
for a kernel. It only saves the time of trying a region, so a wrong guess never changes what the function
means. It runs none of the user's code.

A *section* is a run of statements in which small arrays stay small. It has a gate too, and when that fails,
the gates of its statements are skipped.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .callees import Namespace, names_library_member
from .paths import AccessPath, path_of, paths_read, subarray_written
from .source import nodes_in_scope
from .steps import FOREVER, Statement

ENTRY_WORK = 1 << 16  # elements times operations, which NumPy does in about the time to enter a region
MIN_THRESHOLD = 1 << 10  # elements

# How many operations a call counts as. A helper is costly, and so is a function with one of these prefixes.
_CHEAP_CALL = 2
_COSTLY_CALL = 8
_COSTLY_PREFIXES = tuple("exp log sin cos tan arc erf pow hypot interp where std var".split())
_COSTLY_NAMES = {"at", "histogram", "isin", "sliding_window_view"}

_BROADCASTING_NAMES = {"newaxis", "outer", "meshgrid", "repeat", "tile"}
_NON_ENLARGING_FUNCTIONS = {
    *("abs", "all", "any", "asarray", "astype", "bool", "clip", "copy", "float", "int", "len", "max"),
    *("mean", "min", "norm", "ravel", "reshape", "roll", "round", "std", "sum", "var", "where"),
    *("append", "argmax", "argmin", "diff", "enumerate", "isinstance", "nanmean", "nansum", "range", "zip"),
    *("accumulate", "at", "cumprod", "cumsum", "isin"),
    *(name for name, value in vars(np).items() if isinstance(value, np.ufunc) and not value.signature),
    *vars(math),
}


class Gate(NamedTuple):
    """A gate passes if one of its paths leads to an array of at least `threshold` elements."""

    threshold: int
    paths: list[AccessPath]
    may_broadcast: bool = False  # The statement may broadcast one vector against another.


GatedStatement = tuple[Statement, Gate | None]  # With no gate, a statement never starts a region.


class Section(NamedTuple):
    """A section is a run of statements, none of whose gates passes unless the section's gate does."""

    gate: Gate
    statements: list[GatedStatement]


def _called_name(call: ast.Call) -> str:
    """Return the last name in a call's callee, as "exp" for `np.exp(x)`, or "" if it has none."""
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return call.func.id if isinstance(call.func, ast.Name) else ""


def _operation_count(node: ast.AST, namespace: Namespace) -> int:
    """Return how many operations a node counts as, without its children."""
    if isinstance(node, ast.Call):
        name = _called_name(node)
        is_slow = name.startswith(_COSTLY_PREFIXES) or name in _COSTLY_NAMES
        return _COSTLY_CALL if is_slow or not names_library_member(node.func, namespace) else _CHEAP_CALL
    return 1 if isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp | ast.AugAssign) else 0


def _suggests_broadcast(node: ast.AST) -> bool:
    """Return whether a node may make a large array from small ones, as `x[:, None]` and `np.outer` may."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
        return any(isinstance(item, ast.Constant) and item.value is None for item in node.slice.elts)
    return isinstance(node, ast.Attribute) and node.attr in _BROADCASTING_NAMES


def _is_enlarging(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.MatMult | ast.Yield | ast.YieldFrom | ast.Await)
    name = _called_name(node)
    keeps_shape = name.endswith("_like") and all(keyword.arg == "dtype" for keyword in node.keywords)
    return not (keeps_shape or name in _NON_ENLARGING_FUNCTIONS)


def _may_enlarge(tree: ast.AST) -> bool:
    """Return whether some code may bring a large array from elsewhere, as `np.zeros` or a helper may."""
    return any(map(_is_enlarging, (tree, *nodes_in_scope(tree))))


def stays_small(loop: ast.For) -> bool:
    """Return whether a loop can have no large array that its gate does not see, as one from a generator."""
    return isinstance(loop.iter, ast.Call) and _called_name(loop.iter) == "range" and not _may_enlarge(loop)


def _comprehension_variables(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.comprehension):
            yield from (name.id for name in ast.walk(node.target) if isinstance(name, ast.Name))


def _statement_gate(statement: Statement, operations_ahead: int, namespace: Namespace) -> Gate | None:
    """Return the gate of a statement, or None if no region is worth starting in it.

    `operations_ahead` counts the operations from the start of the statement to the end of its block.
    """
    node = statement.node
    is_while_loop = isinstance(node, ast.For) and path_of(node.iter) == AccessPath(FOREVER)
    if is_while_loop or not any(step.is_operation for step in statement.steps):
        return None
    examined = node.test if isinstance(node, ast.If) else node
    nodes = [examined, *nodes_in_scope(examined)]
    readable = statement.steps[0].live - {FOREVER, *_comprehension_variables(nodes)}
    paths = [path for path in dict.fromkeys(paths_read(examined, namespace)) if path.variable in readable]
    if not paths:
        return None
    threshold = max(ENTRY_WORK // max(operations_ahead, 1), MIN_THRESHOLD)
    if target := subarray_written(node):
        # A unary operator is most likely the sign of an index.
        computes = any(_operation_count(n, namespace) for n in nodes if not isinstance(n, ast.UnaryOp))
        return Gate(threshold, [target]) if computes else None
    return Gate(threshold, paths, may_broadcast=any(map(_suggests_broadcast, nodes)))


def _paths_aliased(statement: ast.stmt, namespace: Namespace) -> Iterator[AccessPath]:
    """Yield the paths that a statement with no gate gives new names to, as `u = self.u` does."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return
    if statement.value and not subarray_written(statement):
        yield from paths_read(statement.value, namespace)


def _section_of(members: list[GatedStatement], namespace: Namespace) -> Section:
    """Return a section whose gate looks at the arrays that exist before it, not at those that it computes."""
    gates = [gate for _, gate in members if gate]
    if not gates:
        return Section(Gate(0, []), members)
    paths: dict[AccessPath, None] = {}  # an ordered set
    first_statement, _ = members[0]
    unassigned = first_statement.steps[0].live
    for statement, gate in members:
        for path in gate.paths if gate else _paths_aliased(statement.node, namespace):
            if path.variable in unassigned:
                paths[path] = None
        names = (node for node in nodes_in_scope(statement.node) if isinstance(node, ast.Name))
        unassigned -= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    threshold = min(gate.threshold for gate in gates)
    return Section(Gate(threshold, list(paths), any(gate.may_broadcast for gate in gates)), members)


def _ends_section(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(body=[ast.Raise()], orelse=[]) | ast.Assert():
            return _may_enlarge(statement.test)
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Expr():
            return _may_enlarge(statement)
    return True


def split_into_sections(statements: Sequence[Statement], namespace: Namespace) -> list[Section]:
    """Return the statements of a block in sections, with all their gates.

    The more operations follow in the block, the smaller an array is worth a try.
    """
    operation_counts = []
    for statement in statements:
        nodes = (statement.node, *nodes_in_scope(statement.node))
        operation_counts.append(sum(_operation_count(node, namespace) for node in nodes))
    sections = []
    members: list[GatedStatement] = []
    for index, statement in enumerate(statements):
        members.append((statement, _statement_gate(statement, sum(operation_counts[index:]), namespace)))
        if _ends_section(statement.node) or statement is statements[-1]:
            sections.append(_section_of(members, namespace))
            members = []
    return sections
