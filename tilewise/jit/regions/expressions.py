"""Evaluates the expressions of a region on stand-ins."""

from __future__ import annotations

import ast
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..python.attributes import MISSING, class_attribute, is_own_attribute
from ..python.callees import is_followed, unwrapped
from ..python.source import FunctionNode, definition_of
from . import calls, cupy, objects
from .host import Register
from .scopes import HelperScope, InnerScope, Scope, check_name
from .trees import leaves
from .values import Method, Opaque, RegionIterator, Selection, TracedArray, class_of, decline

_DEEPEST = 8  # helpers within helpers
_OPERATORS: dict[type, tuple[Callable[..., Any], np.ufunc]] = {
    ast.Add: (operator.add, np.add),
    ast.Sub: (operator.sub, np.subtract),
    ast.Mult: (operator.mul, np.multiply),
    ast.Div: (operator.truediv, np.true_divide),
    ast.FloorDiv: (operator.floordiv, np.floor_divide),
    ast.Mod: (operator.mod, np.remainder),
    ast.Pow: (operator.pow, np.power),
    ast.MatMult: (operator.matmul, np.matmul),
    ast.BitAnd: (operator.and_, np.bitwise_and),
    ast.BitOr: (operator.or_, np.bitwise_or),
    ast.BitXor: (operator.xor, np.bitwise_xor),
    ast.LShift: (operator.lshift, np.left_shift),
    ast.RShift: (operator.rshift, np.right_shift),
    ast.USub: (operator.neg, np.negative),
    ast.UAdd: (operator.pos, np.positive),
    ast.Invert: (operator.invert, np.invert),
    ast.Lt: (operator.lt, np.less),
    ast.LtE: (operator.le, np.less_equal),
    ast.Gt: (operator.gt, np.greater),
    ast.GtE: (operator.ge, np.greater_equal),
    ast.Eq: (operator.eq, np.equal),
    ast.NotEq: (operator.ne, np.not_equal),
}
OPERATORS = {node: python for node, (python, _) in _OPERATORS.items()}
UFUNCS: dict[Any, np.ufunc] = {operator.abs: np.absolute, **dict(_OPERATORS.values())}
_CODE = operator.attrgetter("__code__")


def _is_known(callee: Any) -> bool:
    return calls.known_function(callee) is not None


def _is_method_of_an_array(callee: Any) -> bool:
    return type(callee) is types.BuiltinMethodType and cupy.is_array(callee.__self__)


def _getter(owner: Any, name: str) -> Any:
    """Return the function of a plain property, or None."""
    found = class_attribute(type(owner), name)
    is_plain = class_attribute(type(owner), "__getattribute__") is object.__getattribute__
    return found.fget if is_plain and type(found) is property else None


class Evaluator:
    """Evaluates expressions in one scope. `statements.Interpreter` adds the statements."""

    def __init__(self, scope: Scope, package: str, depth: int = 0) -> None:
        self.scope, self.tracer = scope, scope.tracer
        self.package, self.depth = package, depth  # the jitted function's, whose helpers are taken in too

    def run_body(self, definition: FunctionNode) -> Any:
        raise NotImplementedError

    def _within(self, scope: Scope, depth: int) -> Any:
        return type(self)(scope, self.package, depth)

    def evaluate(self, node: ast.expr | None) -> Any:
        tracer = self.tracer
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.Name():
                return self.scope.load(node.id)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), check_name(node.attr))
            case ast.Subscript():
                return objects.item(tracer, self.evaluate(node.value), self.evaluate(node.slice))
            case ast.Slice():
                return slice(*map(self.evaluate, (node.lower, node.upper, node.step)))
            case ast.Tuple():
                return tuple(self._spread(node.elts))
            case ast.List():
                return list(self._spread(node.elts))
            case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
                return {
                    self.evaluate(key): self.evaluate(value)
                    for key, value in zip(node.keys, node.values, strict=True)
                }
            case ast.UnaryOp(op=ast.Not()):
                return not self.truth(node.operand)
            case ast.UnaryOp():
                return self.operate(OPERATORS[type(node.op)], self.evaluate(node.operand))
            case ast.BinOp():
                return self.operate(
                    OPERATORS[type(node.op)], self.evaluate(node.left), self.evaluate(node.right)
                )
            case ast.BoolOp():
                return self._first_decisive(node.values, isinstance(node.op, ast.Or))
            case ast.Compare():
                return self._compare(node)
            case ast.IfExp():
                return self.evaluate(node.body if self.truth(node.test) else node.orelse)
            case ast.Call():
                return self.call(self.evaluate(node.func), list(self._spread(node.args)), self.keywords(node))
            case ast.ListComp():
                return list(self._comprehension(node))
            case ast.GeneratorExp():
                return RegionIterator(self._comprehension(node))
        decline("Python evaluates this kind of expression")

    def truth(self, node: ast.expr) -> bool:
        return objects.truth(self.tracer, self.evaluate(node))

    def bind(self, target: ast.expr, value: Any) -> None:
        """Assign a value to a target."""
        match target:
            case ast.Name():
                self.scope.store(target.id, value)
            case ast.Tuple() | ast.List():
                items = list(objects.iterate(self.tracer, value))
                for each, item in zip(target.elts, items, strict=True):
                    self.bind(each, item)
            case ast.Subscript():
                self.set_item(self.evaluate(target.value), self.evaluate(target.slice), value)
            case ast.Attribute():
                self.set_attribute(self.evaluate(target.value), check_name(target.attr), value)
            case _:
                decline("it assigns to an object")

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Decline any assignment but one that changes nothing, as at the end of `self.u += v`."""
        is_plain = type(owner) is Opaque and self.tracer.host.check(is_own_attribute, owner.register, name)
        if not (is_plain and type(value) is TracedArray and value is self.attribute(owner, name)):
            decline("it assigns to an object")

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        key = objects.plain(self.tracer, key)
        if type(owner) is TracedArray:
            owner[key] = objects.plain(self.tracer, value)
        elif type(owner) in (list, dict) and type(key) in (int, str):
            owner[key] = value
        else:
            decline("it assigns to an object")

    def operate(self, python: Callable[..., Any], *operands: Any) -> Any:
        """Return the result of an operator."""
        kinds = set(map(class_of, operands))
        if python is operator.add and kinds in ({list}, {tuple}):
            return kinds.pop()(item for each in operands for item in objects.iterate(self.tracer, each))
        operands = objects.plain(self.tracer, operands)
        has_array = any(type(each) in (TracedArray, Selection) for each in operands)
        if has_array and any(each is None or type(each) in (str, bytes, type) for each in operands):
            decline("an operand is neither a number nor an array")
        if not has_array and (
            list in kinds or any(type(leaf) in (TracedArray, Selection) for leaf in leaves(operands))
        ):
            decline("Python applies this operator to a sequence")
        return self.tracer.operate(UFUNCS[python], python, operands)

    def _spread(self, nodes: Sequence[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from objects.iterate(self.tracer, self.evaluate(node.value))
            else:
                yield self.evaluate(node)

    def keywords(self, node: ast.Call) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            found = dict(
                **found, **({keyword.arg: value} if keyword.arg else objects.as_dict(self.tracer, value))
            )
        return found

    def _first_decisive(self, nodes: Sequence[ast.expr], decisive: bool) -> Any:
        for node in nodes[:-1]:
            value = self.evaluate(node)
            if objects.truth(self.tracer, value) == decisive:
                return value
        return self.evaluate(nodes[-1])

    def _compare(self, node: ast.Compare) -> Any:
        left, found = self.evaluate(node.left), True
        for comparison, comparator in zip(node.ops, node.comparators, strict=True):
            if not objects.truth(self.tracer, found):
                break
            right = self.evaluate(comparator)
            if isinstance(comparison, ast.Is | ast.IsNot):
                found = objects.is_same(self.tracer, left, right) == isinstance(comparison, ast.Is)
            elif isinstance(comparison, ast.In | ast.NotIn):
                found = self._contains(right, left) == isinstance(comparison, ast.In)
            else:
                found = self.operate(OPERATORS[type(comparison)], left, right)
            left = right
        return found

    def _contains(self, container: Any, value: Any) -> bool:
        if (found := objects.is_among_names(self.tracer, container, value)) is not None:
            return found
        if class_of(container) is dict:
            container = tuple(objects.as_dict(self.tracer, container))
        operands = objects.plain(self.tracer, (container, value))
        if any(type(leaf) in (TracedArray, Selection) for leaf in leaves(operands)):
            decline("`in` needs the values of an array")
        return self.tracer.derived(operator.contains, *operands)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> Iterator[Any]:
        inner = self._within(InnerScope(self.scope), self.depth)

        def loop(items: Iterator[Any], clause: ast.comprehension, *rest: ast.comprehension) -> Iterator[Any]:
            for item in items:
                inner.bind(clause.target, item)
                if not all(map(inner.truth, clause.ifs)):
                    continue
                if rest:
                    yield from loop(objects.iterate(self.tracer, inner.evaluate(rest[0].iter)), *rest)
                else:
                    yield inner.evaluate(node.elt)

        return loop(objects.iterate(self.tracer, self.evaluate(node.generators[0].iter)), *node.generators)

    def attribute(self, owner: Any, name: str) -> Any:
        found = objects.attribute(self.tracer, owner, name)
        if found is not MISSING:
            return found
        getter = self.tracer.host.derive(_getter, owner.register, name)
        if type(getter.value) is not types.FunctionType:
            decline(f"its object computes .{name}")
        return self._take_in(getter, [owner], {})

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of a call. The callee is known by what it is, however it is spelled."""
        if type(callee) is Method:
            return calls.call_method(self, callee, args, kwargs)
        if type(callee) is not Opaque:
            decline("it calls something that is not a function")
        host, register = self.tracer.host, callee.register
        if (function := calls.known_function(register.value)) is not None:
            is_cupys = cupy.namesake(register.value) is not None
            if (
                type(register.value) is types.BuiltinMethodType
                and register.value is not function
                and not is_cupys
            ):
                host.check(calls.known_function, register)  # each lookup of a method gives a new object
            else:
                register.pin()
            return calls.call_known(self, function, is_cupys, args, kwargs)
        host.check(_is_known, register)
        if class_of(callee) is types.BuiltinMethodType and host.check(_is_method_of_an_array, register):
            owner = self.tracer.wrapped(host.derive(getattr, register, "__self__"))
            return calls.call_method(
                self, Method(owner, host.check(getattr, register, "__name__")), args, kwargs
            )
        if class_of(callee) is types.MethodType:
            args = [self.tracer.wrapped(host.derive(getattr, register, "__self__")), *args]
            register = host.derive(getattr, register, "__func__")
        if type(register.value) is not types.FunctionType:
            register = host.derive(unwrapped, register)
        if type(register.value) is not types.FunctionType:
            decline("it calls a function that has no rule")
        return self._take_in(register, args, kwargs)

    def _take_in(self, function: Register, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of a helper, all of whose statements become part of the region."""
        code = self.tracer.host.check(_CODE, function)
        if not is_followed(function.value, self.package) or code.co_flags & (
            inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        ):
            decline("it calls a function that has no rule")
        if self.depth == _DEEPEST:
            decline("helpers call one another too deeply")
        definition = definition_of(function.value)
        scope = HelperScope(self.scope, function, definition)
        for name, value in self._parameters(function, definition.args, args, kwargs).items():
            scope.store(name, value)
        return self._within(scope, self.depth + 1).run_body(definition)

    def _parameters(
        self, function: Register, spec: ast.arguments, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        host, kwargs = self.tracer.host, dict(kwargs)
        positional = [each.arg for each in (*spec.posonlyargs, *spec.args)]
        found = dict(zip(positional, args, strict=False))
        for place, name in [*enumerate(positional), *((None, each.arg) for each in spec.kwonlyargs)]:
            is_named = name in kwargs and (place is None or place >= len(spec.posonlyargs))
            if name in found:
                if is_named:
                    decline(f"{name} is given twice")
            elif is_named:
                found[name] = kwargs.pop(name)
            else:
                field, key = (
                    ("__kwdefaults__", name) if place is None else ("__defaults__", place - len(positional))
                )
                found[name] = self.tracer.wrapped(
                    host.derive(operator.getitem, host.derive(getattr, function, field), key)
                )
        extra = tuple(args[len(positional) :])
        if (extra and not spec.vararg) or (kwargs and not spec.kwarg):
            decline("the arguments do not fit the helper")
        return found | {
            each.arg: value for each, value in ((spec.vararg, extra), (spec.kwarg, kwargs)) if each
        }
