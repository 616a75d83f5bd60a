"""Cuts statements into numbered steps, in Python's order of evaluation.

A step is a statement of one operation, whose operands are temporaries. `y = fft(a * 2) + b` becomes:

    ~0 = fft;  ~1 = a;  ~2 = ~1 * 2;  ~3 = ~0(~2);  ~4 = b;  ~5 = ~3 + ~4;  y = ~5

A region can then end before the call, and another start after it. What evaluates its operands only under a
condition, as `or` and a comprehension do, is one step. So is a compound statement, after its header.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from .source import SCOPES, own_nodes

FOREVER = "<forever>"  # the name of what a `while` loop counts its rounds with
_UNCUT = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)


def is_temporary(name: str) -> bool:
    return name.startswith("~")


@dataclasses.dataclass(eq=False)
class Step:
    number: int
    node: ast.stmt
    live: frozenset[str] = frozenset()  # the names that may be read from here on, before they are assigned

    @property
    def is_operation(self) -> bool:
        """Whether it does more than to load or to store, so that a region may start at it."""
        if isinstance(self.node, ast.Assign):
            loads = isinstance(self.node.value, ast.Name | ast.Attribute | ast.Constant)
            return not loads or isinstance(self.node.targets[0], ast.Subscript)
        return isinstance(self.node, ast.AugAssign | ast.If | ast.For | ast.With)


@dataclasses.dataclass(eq=False)
class Statement:
    """A statement as it was written, its steps, and the blocks of a compound one in the order of `bodies`."""

    node: ast.stmt
    steps: list[Step]
    blocks: list[Block]


@dataclasses.dataclass(eq=False)
class Block:
    """Statements that follow one another. A region lies within one block."""

    statements: list[Statement]
    end: int  # a number above those of all its steps, and no higher than that of any later one
    live_at_end: frozenset[str] = frozenset()
    live_at_return: frozenset[str] = frozenset()

    @property
    def steps(self) -> list[Step]:
        return [step for statement in self.statements for step in statement.steps]

    def walk(self) -> Iterator[Block]:
        yield self
        for statement in self.statements:
            for block in statement.blocks:
                yield from block.walk()


def bodies(node: ast.AST) -> Iterator[tuple[Any, str]]:
    """Yield the owner and the field of each list of statements in a compound statement."""
    if isinstance(node, SCOPES):
        return
    for field, value in ast.iter_fields(node):
        if field in ("handlers", "cases"):
            yield from ((clause, "body") for clause in value)
        elif field in ("body", "orelse", "finalbody"):
            yield node, field


def changed(node: Any, **fields: Any) -> Any:
    """Return a copy of a node with some fields replaced."""
    found = copy.copy(node)
    for name, value in fields.items():
        setattr(found, name, value)
    return found


def _as_for_loop(loop: ast.While) -> list[ast.stmt]:
    """Return a `while` loop with its test in its body, where that is cut into steps like any other."""
    flag = f"<ended {loop.lineno}>"

    def set_flag(value: bool) -> list[ast.stmt]:
        return [ast.Assign([ast.Name(flag, ast.Store())], ast.Constant(value))] if loop.orelse else []

    test = ast.If(loop.test, [ast.Pass()], [*set_flag(True), ast.Break()])
    rounds = ast.For(ast.Name("<round>", ast.Store()), ast.Name(FOREVER, ast.Load()), [test, *loop.body], [])
    found = [*set_flag(False), rounds]
    if loop.orelse:
        found.append(ast.If(ast.Name(flag, ast.Load()), loop.orelse, []))
    return [ast.fix_missing_locations(ast.copy_location(each, loop)) for each in found]


class _Cutter:
    def __init__(self) -> None:
        self._count = 0
        self._steps: list[Step] = []
        self._temporaries = itertools.count()

    def block(self, nodes: Sequence[ast.stmt]) -> Block:
        statements = []
        for written in nodes:
            for node in _as_for_loop(written) if isinstance(written, ast.While) else [written]:
                steps = self._steps = list[Step]()
                self._cut(node)
                blocks = [self.block(getattr(owner, field)) for owner, field in bodies(node)]
                statements.append(Statement(node, steps, blocks))
        return Block(statements, self._count)

    def _add(self, node: ast.stmt, place: ast.AST) -> None:
        self._steps.append(Step(self._count, ast.fix_missing_locations(ast.copy_location(node, place))))
        self._count += 1

    def _cut(self, node: ast.stmt) -> None:
        if isinstance(node, ast.If | ast.For):
            field = "test" if isinstance(node, ast.If) else "iter"
            header = getattr(node, field)
            self._add(changed(node, **{field: self._operand(header)}) if _can_cut(header) else node, node)
        elif not _can_cut(node):
            self._add(node, node)
        elif isinstance(node, ast.Assign):
            self._assign(node.targets, node.value)
        elif isinstance(node, ast.AnnAssign) and node.value:
            self._assign([node.target], node.value)
        elif isinstance(node, ast.AugAssign):
            self._update(node)
        elif isinstance(node, ast.Expr | ast.Return) and node.value:
            self._add(changed(node, value=self._operand(node.value)), node)
        else:
            self._add(node, node)

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        operand = self._operand(value) if len(targets) == 1 else self._temporary(self._operation(value))
        for target in targets:
            self._add(ast.Assign([self._target(target)], operand), target)

    def _update(self, node: ast.AugAssign) -> None:
        target = self._target(node.target)
        current = self._temporary(changed(target, ctx=ast.Load()))
        self._add(ast.AugAssign(changed(current, ctx=ast.Store()), node.op, self._operand(node.value)), node)
        self._add(ast.Assign([target], current), target)

    def _target(self, node: ast.expr) -> ast.expr:
        return self._operation(node) if isinstance(node, ast.Attribute | ast.Subscript) else node

    def _temporary(self, value: ast.expr) -> ast.Name:
        name = f"~{next(self._temporaries)}"
        self._add(ast.Assign([ast.Name(name, ast.Store())], value), value)
        return ast.copy_location(ast.Name(name, ast.Load()), value)

    def _operand(self, node: Any) -> Any:
        """Add the steps of an expression. Return a temporary, a constant, or a tuple or a slice of those."""
        if node is None or _is_constant(node):
            return node
        if isinstance(node, ast.Slice):
            return changed(node, **{end: self._operand(getattr(node, end)) for end in node._fields})
        if isinstance(node, ast.Tuple) and not _unpacks(node):
            return changed(node, elts=list(map(self._operand, node.elts)))
        return self._temporary(self._operation(node))

    def _operation(self, node: ast.expr) -> ast.expr:
        """Add the steps of an expression's operands, and return its last operation."""
        operand = self._operand
        match node:
            case _ if _unpacks(node):
                return node
            case ast.BinOp():
                return changed(node, left=operand(node.left), right=operand(node.right))
            case ast.UnaryOp():
                return changed(node, operand=operand(node.operand))
            case ast.Compare(comparators=[right]):
                return changed(node, left=operand(node.left), comparators=[operand(right)])
            case ast.Attribute():
                return changed(node, value=operand(node.value))
            case ast.Subscript():
                return changed(node, value=operand(node.value), slice=operand(node.slice))
            case ast.List():
                return changed(node, elts=list(map(operand, node.elts)))
            case ast.Dict():
                pairs = [
                    (operand(key), operand(value)) for key, value in zip(node.keys, node.values, strict=True)
                ]
                return changed(node, keys=[key for key, _ in pairs], values=[value for _, value in pairs])
            case ast.Call():
                callee, args = operand(node.func), list(map(operand, node.args))
                keywords = [changed(each, value=operand(each.value)) for each in node.keywords]
                return changed(node, func=callee, args=args, keywords=keywords)
        return node


def _is_constant(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return isinstance(node.operand, ast.Constant) and type(node.operand.value) in (int, float)
    return isinstance(node, ast.Constant)


def _unpacks(node: ast.expr) -> bool:
    """Return whether an operand has a `*` or a `**`, which runs an iterator between the other operands."""
    if isinstance(node, ast.Dict):
        return None in node.keys
    operands = list(ast.iter_child_nodes(node))
    keywords = (each for each in operands if isinstance(each, ast.keyword))
    return any(isinstance(each, ast.Starred) for each in operands) or any(not each.arg for each in keywords)


def _can_cut(node: ast.AST) -> bool:
    return not any(isinstance(each, _UNCUT) for each in (node, *own_nodes(node)))


def cut(body: Sequence[ast.stmt]) -> Block:
    """Return the body of a function as steps."""
    return _Cutter().block(body)
