"""Cuts statements into three-address form, in Python's order of evaluation.

A *step* is a numbered statement of one operation, whose operands are constants and *temporaries*. The name of
a temporary starts with `~`, which no user's name does.

>>> for step in cut_into_steps(ast.parse("y = fft(a * 2) + b").body).steps:
...     print(step.number, ast.unparse(step.node))
0 ~0 = fft
1 ~1 = a
2 ~2 = ~1 * 2
3 ~3 = ~0(~2)
4 ~4 = b
5 ~5 = ~3 + ~4
6 y = ~5

One region can then end before the call, and another start after it. An expression that evaluates its operands
only under a condition, as `or` and a comprehension do, is one step. So is a compound statement, after the
steps of its header.
"""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from .source import SCOPES, nodes_in_scope, with_fields

NameSet = frozenset[str]

FOREVER = "<forever>"  # the name of the endless iterable that a `while` loop is rewritten to run over
_UNCUTTABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)  # A statement with one is a single step.


def is_temporary(name: str) -> bool:
    return name.startswith("~")


@dataclasses.dataclass(eq=False)
class Step:
    """A step is a statement of one operation. Steps are numbered through the whole function."""

    number: int
    node: ast.stmt
    live: NameSet = frozenset()  # the names that may be read from here on, before they are assigned

    @property
    def is_operation(self) -> bool:
        """Whether the step does more than to load or store a name, so that a region may start at it."""
        if isinstance(self.node, ast.Assign):
            is_load = isinstance(self.node.value, ast.Name | ast.Attribute | ast.Constant)
            return not is_load or isinstance(self.node.targets[0], ast.Subscript)
        return isinstance(self.node, ast.AugAssign | ast.If | ast.For | ast.With)


@dataclasses.dataclass(eq=False)
class Statement:
    """A statement holds the node that the user wrote, and the steps that do the same."""

    node: ast.stmt
    steps: list[Step]
    blocks: list[Block]  # of a compound statement, in the order of `body_fields`


@dataclasses.dataclass(eq=False)
class Block:
    """A block is a list of statements, such as the body of a loop. A region lies within one block."""

    statements: list[Statement]
    end: int  # a number above those of all its steps, and no higher than that of any later step
    live_at_end: NameSet = frozenset()
    live_at_return: NameSet = frozenset()  # the names that may still be read after a `return` in the block

    @property
    def steps(self) -> list[Step]:
        """The steps of the block's statements, without those of nested blocks."""
        return [step for statement in self.statements for step in statement.steps]

    def walk(self) -> Iterator[Block]:
        """Yield this block and all that are nested in it."""
        yield self
        for statement in self.statements:
            for block in statement.blocks:
                yield from block.walk()


def body_fields(node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """Yield the owner and the field name of each list of statements in a compound statement."""
    if isinstance(node, SCOPES):
        return
    for field, value in ast.iter_fields(node):
        if field in ("handlers", "cases"):
            yield from ((clause, "body") for clause in value)
        elif field in ("body", "orelse", "finalbody"):
            yield node, field


def header_field(node: ast.If | ast.For) -> str:
    """Return the name of the field that holds the expression in a statement's header."""
    return "test" if isinstance(node, ast.If) else "iter"


def _as_for_loop(loop: ast.While) -> list[ast.stmt]:
    """Return a `while` loop as a `for` loop with the test in its body, where that is cut like any other.

    The loop then always ends by `break`, so an `else` clause runs under a flag.
    """
    flag = f"<ended {loop.lineno}>"

    def set_flag(value: bool) -> list[ast.stmt]:
        return [ast.Assign([ast.Name(flag, ast.Store())], ast.Constant(value))] if loop.orelse else []

    test = ast.If(loop.test, [ast.Pass()], [*set_flag(True), ast.Break()])
    endless = ast.For(ast.Name("<round>", ast.Store()), ast.Name(FOREVER, ast.Load()), [test, *loop.body], [])
    statements = [*set_flag(False), endless]
    if loop.orelse:
        statements.append(ast.If(ast.Name(flag, ast.Load()), loop.orelse, []))
    return [ast.fix_missing_locations(ast.copy_location(statement, loop)) for statement in statements]


class _StepCutter:
    """A cutter numbers the steps and the temporaries of one function."""

    def __init__(self) -> None:
        self._step_count = 0
        self._steps: list[Step] = []  # of the statement that is being cut
        self._temporary_numbers = itertools.count()

    def cut_block(self, nodes: Sequence[ast.stmt]) -> Block:
        statements: list[Statement] = []
        for node in nodes:
            if isinstance(node, ast.While):
                statements += map(self._cut_statement, _as_for_loop(node))
            else:
                statements.append(self._cut_statement(node))
        return Block(statements, self._step_count)

    def _cut_statement(self, node: ast.stmt) -> Statement:
        steps = self._steps = list[Step]()
        self._add_steps(node)
        blocks = [self.cut_block(getattr(owner, field)) for owner, field in body_fields(node)]
        return Statement(node, steps, blocks)

    def _add_step(self, node: ast.stmt, location: ast.AST) -> None:
        node = ast.fix_missing_locations(ast.copy_location(node, location))
        self._steps.append(Step(self._step_count, node))
        self._step_count += 1

    def _add_steps(self, node: ast.stmt) -> None:
        if isinstance(node, ast.If | ast.For):
            field = header_field(node)
            header = getattr(node, field)
            last = with_fields(node, **{field: self._operand(header)}) if _can_cut(header) else node
            self._add_step(last, node)
        elif not _can_cut(node):
            self._add_step(node, node)
        elif isinstance(node, ast.Assign):
            self._add_assignment(node.targets, node.value)
        elif isinstance(node, ast.AnnAssign) and node.value:
            self._add_assignment([node.target], node.value)
        elif isinstance(node, ast.AugAssign):
            self._add_augmented_assignment(node)
        elif isinstance(node, ast.Expr | ast.Return) and node.value:
            self._add_step(with_fields(node, value=self._operand(node.value)), node)
        else:
            self._add_step(node, node)

    def _add_assignment(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        # Several targets must get one object, so then even a tuple goes into a temporary.
        operand = self._operand(value) if len(targets) == 1 else self._temporary(self._operation(value))
        for target in targets:
            self._add_step(ast.Assign([self._target(target)], operand), target)

    def _add_augmented_assignment(self, node: ast.AugAssign) -> None:
        """Add `x[i] += y` as a load of `x[i]` into a temporary, an update of that, and a store."""
        target = self._target(node.target)
        current = self._temporary(with_fields(target, ctx=ast.Load()))
        update = ast.AugAssign(with_fields(current, ctx=ast.Store()), node.op, self._operand(node.value))
        self._add_step(update, node)
        self._add_step(ast.Assign([target], current), target)

    def _target(self, node: ast.expr) -> ast.expr:
        """Add the steps of a target's owner and key, and return the target in terms of those."""
        return self._operation(node) if isinstance(node, ast.Attribute | ast.Subscript) else node

    def _temporary(self, value: ast.expr) -> ast.Name:
        """Add a step that assigns a new temporary, and return the temporary."""
        name = f"~{next(self._temporary_numbers)}"
        self._add_step(ast.Assign([ast.Name(name, ast.Store())], value), value)
        return ast.copy_location(ast.Name(name, ast.Load()), value)

    def _operand(self, node: ast.expr) -> ast.expr:
        """Add the steps of an expression. Return a temporary, a constant, or a tuple or a slice of those."""
        if _is_constant(node):
            return node
        if isinstance(node, ast.Slice):
            bounds = {field: self._operand(bound) for field, bound in ast.iter_fields(node) if bound}
            return with_fields(node, **bounds)
        if isinstance(node, ast.Tuple) and not _has_unpacking(node):
            return with_fields(node, elts=list(map(self._operand, node.elts)))
        return self._temporary(self._operation(node))

    def _operation(self, node: ast.expr) -> ast.expr:
        """Add the steps of an expression's operands, and return its last operation."""
        if _has_unpacking(node):
            return node
        operand = self._operand
        match node:
            case ast.BinOp():
                return with_fields(node, left=operand(node.left), right=operand(node.right))
            case ast.UnaryOp():
                return with_fields(node, operand=operand(node.operand))
            case ast.Compare(comparators=[right]):
                return with_fields(node, left=operand(node.left), comparators=[operand(right)])
            case ast.Attribute():
                return with_fields(node, value=operand(node.value))
            case ast.Subscript():
                return with_fields(node, value=operand(node.value), slice=operand(node.slice))
            case ast.List():
                return with_fields(node, elts=list(map(operand, node.elts)))
            case ast.Dict():
                keys, values = [], []
                for key, value in zip(node.keys, node.values, strict=True):
                    assert key is not None  # which would stand for `**`
                    keys.append(operand(key))
                    values.append(operand(value))
                return with_fields(node, keys=keys, values=values)
            case ast.Call():
                callee = operand(node.func)
                args = list(map(operand, node.args))
                keywords = [with_fields(keyword, value=operand(keyword.value)) for keyword in node.keywords]
                return with_fields(node, func=callee, args=args, keywords=keywords)
        return node


def _is_constant(node: ast.expr) -> bool:
    """Return whether an expression is a literal, which may be a negative number."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return isinstance(node.operand, ast.Constant) and type(node.operand.value) in (int, float)
    return isinstance(node, ast.Constant)


def _has_unpacking(node: ast.expr) -> bool:
    """Return whether an operand has a `*` or a `**`, which runs an iterator between the other operands."""
    if isinstance(node, ast.Dict):
        return None in node.keys
    return any(
        isinstance(child, ast.Starred) or (isinstance(child, ast.keyword) and not child.arg)
        for child in ast.iter_child_nodes(node)
    )


def _can_cut(tree: ast.AST) -> bool:
    return not any(isinstance(node, _UNCUTTABLE) for node in (tree, *nodes_in_scope(tree)))


def cut_into_steps(body: Sequence[ast.stmt]) -> Block:
    """Return the body of a function as a block of steps."""
    return _StepCutter().cut_block(body)
