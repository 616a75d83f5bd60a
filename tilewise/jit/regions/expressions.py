"""Evaluates the expressions of a region on stand-ins, and inlines the helpers that they call."""

from __future__ import annotations

import ast
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..python.attributes import MISSING, class_attribute, is_instance_attribute
from ..python.callees import is_helper, unwrapped
from ..python.source import FunctionNode, definition_of
from . import calls, cupy, objects
from .prologue import PythonTerm
from .scopes import ComprehensionScope, HelperScope, Scope, check_not_private
from .spellings import Inline
from .values import (
    ARRAY_STAND_INS,
    Method,
    NumPyFunction,
    Opaque,
    RegionIterator,
    Traced,
    TracedArray,
    class_of,
    decline,
    holds_array,
)

PythonOperator = Callable[..., Any]  # a function of the module `operator`

_MAX_INLINING_DEPTH = 8
_OPERATORS: dict[type[ast.AST], tuple[PythonOperator, np.ufunc]] = {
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
OPERATOR_OF_NODE = {node: python for node, (python, _) in _OPERATORS.items()}
UFUNC_OF_OPERATOR: dict[PythonOperator, np.ufunc] = {operator.abs: np.absolute, **dict(_OPERATORS.values())}
_get_code = Inline("{0}.__code__")


def _has_rule(callee: object) -> bool:
    return calls.known_function(callee) is not None


def _is_method_of_an_array(callee: object) -> bool:
    return type(callee) is types.BuiltinMethodType and cupy.is_array(callee.__self__)


def _property_getter(owner: object, name: str) -> object:
    """Return the function that computes an attribute, if that is an ordinary property, or else None."""
    member = class_attribute(type(owner), name)
    has_standard_lookup = class_attribute(type(owner), "__getattribute__") is object.__getattribute__
    return member.fget if has_standard_lookup and type(member) is property else None


class Evaluator:
    """An evaluator traces expressions in one scope. `statements.Interpreter` adds the statements."""

    def __init__(self, scope: Scope, package: str, depth: int = 0) -> None:
        self.scope = scope
        self.tracer = scope.tracer
        self.package = package  # of the jitted function; its other functions count as helpers
        self.depth = depth  # of inlined helpers

    def run_body(self, definition: FunctionNode) -> Traced:
        """Trace the statements of a helper, and return its result."""
        raise NotImplementedError

    def _for_scope(self, scope: Scope, depth: int) -> Evaluator:
        return type(self)(scope, self.package, depth)

    def evaluate(self, node: ast.expr | None) -> Traced:
        """Return the value of an expression, or None for one that is absent, as a slice's bound may be."""
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.Name():
                return self.scope.load(node.id)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), check_not_private(node.attr))
            case ast.Subscript():
                return objects.item(self.tracer, self.evaluate(node.value), self.evaluate(node.slice))
            case ast.Slice():
                return slice(*map(self.evaluate, (node.lower, node.upper, node.step)))
            case ast.Tuple():
                return tuple(self._evaluate_items(node.elts))
            case ast.List():
                return self._evaluate_items(node.elts)
            case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
                return dict(zip(map(self.evaluate, node.keys), map(self.evaluate, node.values), strict=True))
            case ast.UnaryOp(op=ast.Not()):
                return not self.truth(node.operand)
            case ast.UnaryOp():
                return self.operate(OPERATOR_OF_NODE[type(node.op)], self.evaluate(node.operand))
            case ast.BinOp():
                left, right = self.evaluate(node.left), self.evaluate(node.right)
                return self.operate(OPERATOR_OF_NODE[type(node.op)], left, right)
            case ast.BoolOp():
                return self._short_circuit(node.values, stop_at=isinstance(node.op, ast.Or))
            case ast.Compare():
                return self._compare(node)
            case ast.IfExp():
                return self.evaluate(node.body if self.truth(node.test) else node.orelse)
            case ast.Call():
                callee = self.evaluate(node.func)
                return self.call(callee, self._evaluate_items(node.args), self.evaluate_keywords(node))
            case ast.ListComp():
                return list(self._comprehension(node))
            case ast.GeneratorExp():
                return RegionIterator(self._comprehension(node))
        decline("Python evaluates this kind of expression")

    def truth(self, node: ast.expr) -> bool:
        """Return the truth of an expression, and let the region hold only for that outcome."""
        return objects.truth(self.tracer, self.evaluate(node))

    def assign(self, target: ast.expr, value: Traced) -> None:
        """Assign a value to a target."""
        match target:
            case ast.Name():
                self.scope.store(target.id, value)
            case ast.Tuple() | ast.List():
                items = list(objects.iterate(self.tracer, value))
                for element, item in zip(target.elts, items, strict=True):
                    self.assign(element, item)
            case ast.Subscript():
                self.set_item(self.evaluate(target.value), self.evaluate(target.slice), value)
            case ast.Attribute():
                self.set_attribute(self.evaluate(target.value), check_not_private(target.attr), value)
            case _:
                decline("it assigns to an object")

    def set_attribute(self, owner: Traced, name: str, value: Traced) -> None:
        """Write a part of a complex array, or do nothing, as at the end of `self.u += v`, or decline."""
        is_complex_array = type(owner) is TracedArray and owner.dtype.kind == "c" and not owner.is_scalar
        if is_complex_array and name in ("real", "imag"):
            self.set_item(self.attribute(owner, name), ..., value)
            return
        changes_nothing = (
            type(owner) is Opaque
            and self.tracer.prologue.guard(is_instance_attribute, owner.term, name)
            and type(value) is TracedArray
            and value is self.attribute(owner, name)
        )
        if not changes_nothing:
            decline("it assigns to an object")

    def set_item(self, owner: Traced, key: Traced, value: Traced) -> None:
        """Do `owner[key] = value` on an array, or on a list or a dict that the region has made."""
        key = objects.resolve_opaque(self.tracer, key)
        if type(owner) is TracedArray:
            owner[key] = objects.resolve_opaque(self.tracer, value)
        elif type(owner) in (list, dict) and type(key) in (int, str):
            owner[key] = value
        else:
            decline("it assigns to an object")

    def operate(self, python: PythonOperator, *operands: Traced) -> Traced:
        """Return the result of an operator."""
        classes = set(map(class_of, operands))
        if python is operator.add and classes in ({list}, {tuple}):
            (sequence_class,) = classes
            return sequence_class(item for x in operands for item in objects.iterate(self.tracer, x))
        if library := objects.library_among(operands):
            return library.operate(self.tracer, python, operands)
        operands = objects.resolve_opaque(self.tracer, operands)
        if any(type(operand) in ARRAY_STAND_INS for operand in operands):
            if any(operand is None or type(operand) in (str, bytes, type) for operand in operands):
                decline("an operand is neither a number nor an array")
        elif list in classes or holds_array(operands):
            decline("Python applies this operator to a sequence")
        return self.tracer.operate(UFUNC_OF_OPERATOR[python], python, operands)

    def _evaluate_items(self, nodes: Sequence[ast.expr]) -> list[Traced]:
        """Return the values of some items or positional arguments, with each `*` unpacked."""
        items: list[Traced] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += objects.iterate(self.tracer, self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items

    def evaluate_keywords(self, call: ast.Call) -> dict[str, Traced]:
        """Return the keyword arguments of a call, with each `**` unpacked."""
        kwargs: dict[str, Traced] = {}
        for keyword in call.keywords:
            value = self.evaluate(keyword.value)
            more = {keyword.arg: value} if keyword.arg else objects.as_dict(self.tracer, value)
            kwargs = dict(**kwargs, **more)  # which raises for a repeated name, as the call would
        return kwargs

    def _short_circuit(self, nodes: Sequence[ast.expr], stop_at: bool) -> Traced:
        """Return the first operand of an `and` or an `or` whose truth is `stop_at`, or else the last."""
        for node in nodes[:-1]:
            value = self.evaluate(node)
            if objects.truth(self.tracer, value) == stop_at:
                return value
        return self.evaluate(nodes[-1])

    def _compare(self, node: ast.Compare) -> Traced:
        """Return the value of a chain of comparisons, which ends at the first that is false."""
        left = self.evaluate(node.left)
        result: Traced = True
        for comparison, comparator in zip(node.ops, node.comparators, strict=True):
            if not objects.truth(self.tracer, result):
                break
            right = self.evaluate(comparator)
            if isinstance(comparison, ast.Is | ast.IsNot):
                result = objects.is_same_object(self.tracer, left, right) == isinstance(comparison, ast.Is)
            elif isinstance(comparison, ast.In | ast.NotIn):
                result = self._contains(right, left) == isinstance(comparison, ast.In)
            else:
                result = self.operate(OPERATOR_OF_NODE[type(comparison)], left, right)
            left = right
        return result

    def _contains(self, container: Traced, value: Traced) -> bool:
        has_name = objects.contains_name(self.tracer, container, value)
        if has_name is not None:
            return has_name
        if class_of(container) is dict:
            container = tuple(objects.as_dict(self.tracer, container))
        operands = objects.resolve_opaque(self.tracer, (container, value))
        if holds_array(operands):
            decline("`in` needs the values of an array")
        return self.tracer.call_on_numbers(operator.contains, *operands)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> Iterator[Traced]:
        """Return an iterator over a comprehension. As in Python, only its first iterable is evaluated now."""
        inner = self._for_scope(ComprehensionScope(self.scope), self.depth)

        def run_clauses(items: Iterator[Traced], clauses: Sequence[ast.comprehension]) -> Iterator[Traced]:
            clause, *nested = clauses
            for item in items:
                inner.assign(clause.target, item)
                if not all(map(inner.truth, clause.ifs)):
                    continue
                if nested:
                    yield from run_clauses(
                        objects.iterate(self.tracer, inner.evaluate(nested[0].iter)), nested
                    )
                else:
                    yield inner.evaluate(node.elt)

        outermost = objects.iterate(self.tracer, self.evaluate(node.generators[0].iter))
        return run_clauses(outermost, node.generators)

    def attribute(self, owner: Traced, name: str) -> Traced:
        """Return `owner.name`. The getter of a property is inlined."""
        value = objects.attribute(self.tracer, owner, name)
        if value is not MISSING:
            return value
        getter = self.tracer.prologue.derive(_property_getter, owner.term, name)
        if type(getter.value) is not types.FunctionType:
            decline(f"its object computes .{name}")
        return self._inline(getter, [owner], {})

    def call(self, callee: Traced, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced:
        """Return the result of a call. The callee is known by what it is, however it is spelled."""
        if type(callee) is Method:
            return calls.call_method(self.tracer, callee, args, kwargs)
        if type(callee) is not Opaque:
            decline("it calls something that is not a function")
        tracer, prologue, term = self.tracer, self.tracer.prologue, callee.term
        library = objects.library_among((args, kwargs))
        if library and prologue.guard(library.has_rule, term):
            return library.call(tracer, term.pin(), args, kwargs)
        function = calls.known_function(term.value)
        if function is not None:
            return self._call_known(term, function, args, kwargs)
        prologue.guard(_has_rule, term)  # A later callee that has one needs another variant.

        # Python has looked up an array's method in a step before the region.
        if class_of(callee) is types.BuiltinMethodType and prologue.guard(_is_method_of_an_array, term):
            owner = tracer.stand_in_for(prologue.derive(getattr, term, "__self__"))
            return calls.call_method(
                tracer, Method(owner, prologue.guard(getattr, term, "__name__")), args, kwargs
            )

        if class_of(callee) is types.MethodType:
            owner = tracer.stand_in_for(prologue.derive(getattr, term, "__self__"))
            if library := objects.library_among(owner):
                return library.call_bound(tracer, term, args, kwargs)
            args = [owner, *args]
            term = prologue.derive(getattr, term, "__func__")
        if type(term.value) is not types.FunctionType:
            term = prologue.derive(unwrapped, term)
        if type(term.value) is not types.FunctionType:
            decline("it calls a function that has no rule")
        return self._inline(term, args, kwargs)

    def _call_known(
        self, callee: PythonTerm, function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        """Guard that a callee stays the same, and return the result of the rule of `function` for it."""
        is_from_cupy = cupy.namesake(callee.value) is not None
        if (
            type(callee.value) is types.BuiltinMethodType
            and callee.value is not function
            and not is_from_cupy
        ):
            self.tracer.prologue.guard(
                calls.known_function, callee
            )  # Each lookup of a method is a new object.
        else:
            callee.pin()
        return calls.call_known(self, function, is_from_cupy, args, kwargs)

    def _inline(self, function: PythonTerm, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced:
        """Return the result of a helper, all of whose statements become part of the region."""
        code = self.tracer.prologue.guard(_get_code, function)
        is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        if not is_helper(function.value, self.package) or is_async:
            decline("it calls a function that has no rule")
        if self.depth == _MAX_INLINING_DEPTH:
            decline("helpers call one another too deeply")
        definition = definition_of(function.value)
        scope = HelperScope(self.scope, function, definition)
        for name, value in self._bind_arguments(function, definition.args, args, kwargs).items():
            scope.store(name, value)
        return self._for_scope(scope, self.depth + 1).run_body(definition)

    def _bind_arguments(
        self,
        function: PythonTerm,
        parameters: ast.arguments,
        args: Sequence[Traced],
        kwargs: dict[str, Traced],
    ) -> dict[str, Traced]:
        """Return the value of each parameter of a helper, as Python binds them."""
        positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
        keyword_only = [parameter.arg for parameter in parameters.kwonlyargs]
        nameable = {*positional[len(parameters.posonlyargs) :], *keyword_only}
        bound = dict(zip(positional, args, strict=False))
        extra_args, extra_kwargs = tuple(args[len(positional) :]), dict(kwargs)
        for index, name in enumerate([*positional, *keyword_only]):
            if name in extra_kwargs and name in nameable:
                if name in bound:
                    decline(f"{name} is given twice")
                bound[name] = extra_kwargs.pop(name)
            elif name in keyword_only:
                bound[name] = self._default(function, "__kwdefaults__", name)
            elif name not in bound:  # The defaults belong to the last parameters, so they count from the end.
                bound[name] = self._default(function, "__defaults__", index - len(positional))
        if (extra_args and not parameters.vararg) or (extra_kwargs and not parameters.kwarg):
            decline("the arguments do not fit the helper")
        if parameters.vararg:
            bound[parameters.vararg.arg] = extra_args
        if parameters.kwarg:
            bound[parameters.kwarg.arg] = extra_kwargs
        return bound

    def _default(self, function: PythonTerm, attribute: str, key: int | str) -> Traced:
        """Return an item of a function's `__defaults__` or `__kwdefaults__`."""
        prologue = self.tracer.prologue
        defaults = prologue.derive(getattr, function, attribute)
        return self.tracer.stand_in_for(prologue.derive(operator.getitem, defaults, key))
