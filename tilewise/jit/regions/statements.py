"""Runs the statements of a region on stand-ins."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...primitives.graph import views
from ...primitives.graph.dataflow import live_nodes
from ...primitives.graph.joins import Join, Pad
from ...primitives.graph.reductions import Reduce
from ..python.source import FunctionNode, body_of
from . import objects
from .expressions import OPERATORS, UFUNCS, Evaluator
from .gains import is_work
from .scopes import UNBOUND, check_name
from .values import Opaque, Selection, TracedArray, class_of, decline, is_number

_MOST_UNROLLED = 320  # nodes of one loop, each of which takes time to compile
_SHIFTING = (views.Roll, views.SlidingWindows, Pad, Join, Reduce)


class Return(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


def _is_shifting(node: Any) -> bool:
    """Return whether a node reads other elements than the one that it gives."""
    if isinstance(node, views.Slice):
        return any(item not in (None, ..., views.SliceItem()) and type(item) is not int for item in node.key)
    return isinstance(node, _SHIFTING)


class Interpreter(Evaluator):
    _loops = 0  # that are being unrolled

    def run_body(self, definition: FunctionNode) -> Any:
        try:
            self._block(body_of(definition))
        except Return as returned:
            return returned.value
        return None

    def _block(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            self.execute(node)

    def execute(self, node: ast.stmt) -> None:
        self.tracer.lines[self.scope.code, node.lineno] = None
        match node:
            case ast.Pass():
                pass
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.bind(target, value)
            case ast.AnnAssign(value=ast.expr()):
                self.bind(node.target, self.evaluate(node.value))
            case ast.AugAssign():
                self._update(node)
            case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                for target in node.targets:
                    self.evaluate(target)
                    self.bind(target, UNBOUND)
            case ast.If():
                self._block(node.body if self.truth(node.test) else node.orelse)
            case ast.Assert() if not __debug__ or self.truth(node.test):
                pass
            case ast.For():
                self._unroll(node)
            case ast.With(items=[ast.withitem(context_expr=ast.Call() as manager, optional_vars=None)]):
                self._check_errstate(manager)
                self._block(node.body)
            case ast.Return():
                raise Return(self.evaluate(node.value))
            case ast.Break() if self._loops:
                raise _Break
            case ast.Continue() if self._loops:
                raise _Continue
            case _:
                decline("Python runs this kind of statement")

    def _update(self, node: ast.AugAssign) -> None:
        target, python = node.target, OPERATORS[type(node.op)]
        if isinstance(target, ast.Name):
            self.bind(target, self._in_place(python, self.scope.load(target.id), self.evaluate(node.value)))
        elif isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            current = objects.item(self.tracer, owner, key)
            self.set_item(owner, key, self._in_place(python, current, self.evaluate(node.value)))
        else:
            owner, name = self.evaluate(target.value), check_name(target.attr)
            current = self.attribute(owner, name)
            self.set_attribute(owner, name, self._in_place(python, current, self.evaluate(node.value)))

    def _in_place(self, python: Any, current: Any, value: Any) -> Any:
        if (
            is_number(current)
            or class_of(current) is tuple
            or (type(current) is TracedArray and current.is_scalar)
        ):
            return self.operate(python, current, value)
        if type(current) not in (TracedArray, Selection) or UFUNCS[python] is np.matmul:
            decline("it changes an object in place")
        if UFUNCS[python] is np.power and current.dtype == bool:
            decline("NumPy has a shortcut of its own for this power")
        return self.tracer.call(UFUNCS[python], current, objects.plain(self.tracer, value), out=current)

    def _check_errstate(self, manager: ast.Call) -> None:
        """Decline any context but one that only silences the warnings that kernels do not give."""
        callee = self.evaluate(manager.func)
        if type(callee) is not Opaque or not self.tracer.host.check(_is_errstate, callee.register):
            decline("Python runs this kind of statement")
        options = objects.plain(self.tracer, self.keywords(manager))
        is_quiet = all(type(each) is str and each in ("ignore", "warn") for each in options.values())
        if manager.args or not is_quiet or not options.keys() <= {"all", *np.geterr()}:
            decline("np.errstate asks for more than a warning")

    def _unroll(self, loop: ast.For) -> None:
        flow = self.tracer.trace.flow
        items = objects.iterate(self.tracer, self.evaluate(loop.iter))
        start = len(flow.nodes)
        self._loops += 1
        try:
            for item in items:
                earlier = range(start, len(flow.nodes))
                self.bind(loop.target, item)
                with contextlib.suppress(_Continue):
                    self._block(loop.body)
                self._check_round(earlier)
        except _Break:
            return
        finally:
            self._loops -= 1
        self._block(loop.orelse)

    def _check_round(self, earlier: range) -> None:
        """Decline a loop that is better run round by round, each with the same kernels, as time steps are."""
        flow = self.tracer.trace.flow
        if len(flow.nodes) - earlier.start > _MOST_UNROLLED:
            decline("the loop is too long to unroll")
        latest = range(earlier.stop, len(flow.nodes))
        shifted = [
            each for number in latest if _is_shifting(flow.nodes[number]) for each in flow.sources[number]
        ]
        if any(number in earlier and is_work(flow, number) for number in live_nodes(flow, shifted)):
            decline("each round of the loop needs all of the round before")


def _is_errstate(callee: Any) -> bool:
    return callee is np.errstate
