"""Runs the statements of a region on stand-ins. A branch is taken under a guard, and a loop is unrolled."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Sequence

import numpy as np

from ...primitives.graph import views
from ...primitives.graph.dataflow import live_nodes
from ...primitives.graph.joins import Join, Pad
from ...primitives.graph.node import Node
from ...primitives.graph.reductions import Reduce
from ..python.source import FunctionNode, body_of
from . import objects
from .encoded_ufuncs import power_operator_call
from .expressions import OPERATOR_OF_NODE, UFUNC_OF_OPERATOR, Evaluator, PythonOperator
from .gains import is_work
from .scopes import UNBOUND, check_not_private
from .values import ARRAY_STAND_INS, Opaque, Traced, TracedArray, class_of, decline, is_number

_MAX_UNROLLED_NODES = 320  # of one loop, each of which takes time to compile
_READING_OTHER_ELEMENTS = (views.Roll, views.SlidingWindows, Pad, Join, Reduce)


class Return(Exception):
    """Carries the value of a traced `return` out of the statements around it."""

    def __init__(self, value: Traced) -> None:
        self.value = value


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


def _reads_other_elements(node: Node) -> bool:
    """Return whether a node reads other elements than the one that it gives, as a stencil's slice does."""
    if isinstance(node, views.Slice):
        return any(item not in (None, ..., views.SliceItem()) and type(item) is not int for item in node.key)
    return isinstance(node, _READING_OTHER_ELEMENTS)


def _is_errstate(callee: object) -> bool:
    return callee is np.errstate


class Interpreter(Evaluator):
    """An interpreter traces statements in one scope."""

    _loop_depth = 0  # of the loops that are being unrolled

    def run_body(self, definition: FunctionNode) -> Traced:
        try:
            self._execute_all(body_of(definition))
        except Return as returned:
            return returned.value
        return None

    def _execute_all(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            self.execute(node)

    def execute(self, node: ast.stmt) -> None:
        """Trace a statement, or decline it. A `return` raises `Return`."""
        self.tracer.lines[self.scope.code, node.lineno] = None
        match node:
            case ast.Pass():
                pass
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign(value=ast.expr()):
                self.assign(node.target, self.evaluate(node.value))
            case ast.AugAssign():
                self._augmented_assignment(node)
            case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                for target in node.targets:
                    self.evaluate(target)  # which declines a name that has no value
                    self.assign(target, UNBOUND)
            case ast.If():
                self._execute_all(node.body if self.truth(node.test) else node.orelse)
            case ast.Assert() if not __debug__ or self.truth(node.test):
                pass
            case ast.For():
                self._unroll(node)
            case ast.With(items=[ast.withitem(context_expr=ast.Call() as manager, optional_vars=None)]):
                self._check_errstate(manager)
                self._execute_all(node.body)
            case ast.Return():
                raise Return(self.evaluate(node.value))
            case ast.Break() if self._loop_depth:
                raise _Break
            case ast.Continue() if self._loop_depth:
                raise _Continue
            case _:
                decline("Python runs this kind of statement")

    def _augmented_assignment(self, node: ast.AugAssign) -> None:
        target, python = node.target, OPERATOR_OF_NODE[type(node.op)]

        def updated(current: Traced) -> Traced:
            return self._operate_in_place(python, current, self.evaluate(node.value))

        if isinstance(target, ast.Name):
            self.assign(target, updated(self.scope.load(target.id)))
        elif isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            self.set_item(owner, key, updated(objects.item(self.tracer, owner, key)))
        else:
            owner, name = self.evaluate(target.value), check_not_private(target.attr)
            self.set_attribute(owner, name, updated(self.attribute(owner, name)))

    def _operate_in_place(self, python: PythonOperator, current: Traced, value: Traced) -> Traced:
        """Return the result of an operator such as `+=`, which changes an array but no number or tuple."""
        is_computed_scalar = type(current) is TracedArray and current.is_scalar
        if is_number(current) or class_of(current) is tuple or is_computed_scalar:
            return self.operate(python, current, value)
        ufunc = UFUNC_OF_OPERATOR[python]
        if type(current) not in ARRAY_STAND_INS or ufunc is np.matmul:
            decline("it changes an object in place")
        if ufunc is np.power and current.dtype == bool:
            decline("NumPy has a shortcut of its own for this power")
        value = objects.resolve_opaque(self.tracer, value)
        if ufunc is np.power:
            return self.tracer.call(*power_operator_call(self.tracer, current, value), out=current)
        return self.tracer.call(ufunc, current, value, out=current)

    def _check_errstate(self, manager: ast.Call) -> None:
        """Decline any context but one that only silences the warnings that kernels do not give."""
        callee = self.evaluate(manager.func)
        if type(callee) is not Opaque or not self.tracer.prologue.guard(_is_errstate, callee.term):
            decline("Python runs this kind of statement")
        options = objects.resolve_opaque(self.tracer, self.evaluate_keywords(manager))
        is_quiet = all(type(mode) is str and mode in ("ignore", "warn") for mode in options.values())
        if manager.args or not is_quiet or not options.keys() <= {"all", *np.geterr()}:
            decline("np.errstate asks for more than a warning")

    def _unroll(self, loop: ast.For) -> None:
        flow = self.tracer.trace.flow
        items = objects.iterate(self.tracer, self.evaluate(loop.iter))
        first_node = len(flow.nodes)
        self._loop_depth += 1
        try:
            for item in items:
                earlier_nodes = range(first_node, len(flow.nodes))
                self.assign(loop.target, item)
                with contextlib.suppress(_Continue):
                    self._execute_all(loop.body)
                self._check_iteration(earlier_nodes)
        except _Break:
            return
        finally:
            self._loop_depth -= 1
        self._execute_all(loop.orelse)

    def _check_iteration(self, earlier_nodes: range) -> None:
        """Decline a loop that is better run one iteration at a time, with the same kernels for each.

        Time steps are such a loop: each reads the neighbours of what the one before has computed.
        `earlier_nodes` are those of the iterations before the one that has just been traced.
        """
        flow = self.tracer.trace.flow
        if len(flow.nodes) - earlier_nodes.start > _MAX_UNROLLED_NODES:
            decline("the loop is too long to unroll")
        read_elsewhere: list[int] = []
        for number in range(earlier_nodes.stop, len(flow.nodes)):
            if _reads_other_elements(flow.nodes[number]):
                read_elsewhere += flow.sources[number]
        if any(
            number in earlier_nodes and is_work(flow, number) for number in live_nodes(flow, read_elsewhere)
        ):
            decline("each round of the loop needs all of the round before")
