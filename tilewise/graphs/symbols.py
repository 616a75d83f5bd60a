"""A symbol is the value of a graph that a user's code sees, in a `Graph` or a fused function.

Its operators and methods, and NumPy's functions of it, add operations to the graph by the rules in
`tilewise/numpy/rules.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..functions.calling import Symbolic
from ..memory.checks import integers
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName, data_type
from ..memory.errors import InvalidArguments, Unimplemented
from ..memory.symbolic import with_fixed_sizes
from ..numpy import at, rearranging, rules, vectorized
from ..numpy.arraylike import (
    OUTSIDE,
    ArrayLike,
    NumPyFunction,
    apply_rule,
    first_traced,
    function_name,
    not_traced,
)
from ..numpy.creation import arange
from ..primitives import ops
from ..primitives.graph.pointwise import Pointwise
from ..primitives.graph.promotion import NUMBERS, number_kind
from . import writes
from .traced_type import TracedType
from .writes import ViewLink

# The functions whose result may be a view of their operand, or that operand itself.
_SHARING_FUNCTIONS = {*rearranging.VIEWS, operator.getitem, np.einsum}
_SHAPING_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.reshape: ops.reshape,
    np.broadcast_to: ops.broadcast_to,
}


def _invert(number: int) -> int:
    """Return `~number`, which for a bool is its negation, as in NumPy."""
    return not number if isinstance(number, bool) else ~number


def _refusal(message: str) -> Any:
    """Return a method that only raises an error."""

    def method(self: Symbol, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArguments(message)

    return method


def _operand_kind(value: object) -> vectorized.OperandKind:
    """Return what NumPy would choose a ufunc's loop by: a dtype, or `int` or `float` for a Python number."""
    if not isinstance(value, Symbol):
        return type(value) if type(value) in (int, float) else np.asarray(value).dtype
    if not value.is_number:
        return value.info.dtype.numpy
    kind = number_kind(value.info.dtype)
    return np.dtype(bool) if kind is bool else kind


def _is_number(value: object) -> bool:
    return value.is_number if isinstance(value, Symbol) else isinstance(value, NUMBERS)


class Symbol(ArrayLike, Symbolic):
    """A symbol is a tensor or a number of a graph. It has a shape and a type, but no elements yet.

    Reading its `shape` or `desc` ties a fused function's trace to the shapes at hand.
    """

    builder: Any  # It is a `Trace`, whose module imports this one.
    has_numpy_types = False
    link: ViewLink | None = None  # if this is a view
    input_node: int | None = None  # if this is an input itself, whatever has been written to it since
    is_written_view = False  # whether this is a view of an input, and a scatter has written through it

    @property
    def graph(self) -> Any:
        """The `Graph` that this value belongs to, or None inside a fused function."""
        return self.builder.graph

    @property
    def desc(self) -> MemoryDesc:
        self.builder.saw_shapes = True
        return with_fixed_sizes(self.info.desc)

    @property
    def shape(self) -> tuple[int, ...]:
        self.builder.saw_shapes = True
        outer = self.builder.outer
        return self.info.shape if outer is None else outer.in_symbols(self.info.shape)

    @property
    def dtype(self) -> TracedType:
        return TracedType(self.info.dtype)

    @property
    def mT(self) -> Any:
        return super().mT if self.ndim > 1 else self

    @property
    def is_number(self) -> bool:
        """Whether this is a number that is passed at run time, as opposed to a tensor of any rank."""
        return self.info.is_scalar

    def apply(self, operation: Callable[..., Any], operands: Sequence[object]) -> Any:
        return self.builder.apply(operation, operands)

    def add_view(self, node: Pointwise) -> Symbol:
        # A view reads nothing, so it may be taken of a stale one, and is then stale too.
        view = ArrayLike.add_view(Symbol(self.builder, self.node), node)
        view.link = ViewLink(self, node, self.node)
        return view

    def last_view(self) -> tuple[Symbol, Pointwise] | None:
        return self.link and (self.link.base, self.link.view)

    def scatter(self, name: str, dst: object, indices: Mapping[int, object], place: int, src: object) -> Any:
        if not isinstance(dst, Symbol):
            raise writes.not_an_argument()
        writes.scatter(name, dst, indices, place, src)
        return dst

    def checked(self, check: Callable[[Any], object]) -> Symbol:
        return self.builder.derived_number(check, (self,)) if self.is_number else self

    def as_array(self, value: object, dtype: Any = None) -> Symbol:
        if isinstance(value, list | tuple):
            value = np.asarray(value, dtype) if first_traced(value) is None else np.stack(value)
        return self.builder.value_of(value)

    def assignable(self, value: Any) -> Any:
        """Convert a float to this type only in a graph whose operations round, which `fuse`'s do not."""
        if (
            isinstance(value, Symbol)
            and value.is_float
            and self.is_float
            and self.builder.min_compute_type is None
        ):
            return value.astype(self.info.dtype)
        return value if isinstance(value, NUMBERS) else self.as_array(value)

    def astype(self, dtype: TypeName, copy: bool = True) -> Symbol:
        """Round or saturate to `dtype`."""
        if (
            not copy
            and self.dtype == dtype
            and self.info.compute_type is self.info.dtype
            and not self.is_number
        ):
            return self
        return ops.convert(self, data_type(dtype))

    def operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Any) -> Any:
        """Apply an operator. Arithmetic among numbers alone is left to Python, at each call."""
        if self.builder.outer is not None:
            operands = self._with_outer_numbers(operands)
        if python is divmod:
            return operator.floordiv(*operands), operator.mod(*operands)
        if all(map(_is_number, operands)):
            return self.builder.derived_number(_invert if ufunc is np.invert else python, operands)
        return self.call(ufunc, *operands)

    def _with_outer_numbers(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """Make each symbolic number of the outer tracer an input, so that it need not be known yet."""
        outer = self.builder.outer
        return tuple(
            self.builder.value_of(x) if outer.owns(x) and not hasattr(x, "shape") else x for x in operands
        )

    def call(self, function: NumPyFunction, *args: Any, **kwargs: Any) -> Any:
        result = self._apply_rule(function, args, kwargs)
        if not isinstance(result, Symbol) or function in _SHARING_FUNCTIONS:
            return result
        # A rule may give its operand, or a view, where NumPy makes a new array. A write would show that.
        result = Symbol(self.builder, self.builder.checked_value(result).node)
        if function is np.ndarray.view:
            result.link = ViewLink(self, self.builder.flow.nodes[result.node], self.node)
        return result

    def _apply_rule(self, function: NumPyFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is np.arange:  # NumPy dispatches it here when it is given `like=`.
            return arange(self, *args, **kwargs)
        outer = self.builder.outer
        is_shaping = function in _SHAPING_FUNCTIONS and len(args) == 2 and not kwargs
        if outer is not None and is_shaping and isinstance(args[1], list | tuple):
            # The usual rules would fix each symbolic extent at its present value.
            return _SHAPING_FUNCTIONS[function](self, integers(map(outer.size, args[1]), "shape"))
        is_ufunc = isinstance(function, np.ufunc) or vectorized.is_vectorized(function)
        if not is_ufunc or getattr(
            function, "signature", None
        ):  # such as `np.matmul`, which is not elementwise
            return apply_rule(function, rules.FUNCTIONS.get(function), args, kwargs)
        if kwargs:
            raise Unimplemented(
                f"{function_name(function)} with options is not traced; "
                "use astype and np.where, or use tw.jit"
            )
        operands = [self.as_array(x) if isinstance(x, list | tuple) else x for x in args]
        if outer is not None:
            operands = list(self._with_outer_numbers(operands))
        if vectorized.is_vectorized(function):
            loop = vectorized.loop_for(function, list(map(_operand_kind, operands)))
            return ops.call_function(loop, operands)
        rule = rules.ufunc_rule(function)
        if rule is None:
            raise not_traced(function)
        return rule(*operands)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Trace arithmetic with a PyTorch tensor on the left, such as `tensor * symbol`, and nothing else."""
        name = function.__name__.strip("_")
        if name in ("add", "sub", "mul", "div") and len(args) == 2 and not kwargs:
            return rules.divide(*args) if name == "div" else ops.binary(name, *args)
        raise Unimplemented(f"torch's {name} is not traced; write NumPy's function, or {OUTSIDE}")

    def __getattr__(self, name: str) -> NoReturn:
        # Protocols probe for private names, and `copy` and `pickle` do so before the two fields are set.
        if name.startswith("_") or name in ("builder", "node"):
            raise AttributeError(name)
        raise _UnknownMethod(f".{name} is not traced; {OUTSIDE}")

    def __repr__(self) -> str:
        return f"<value %{self.node}: {'a number' if self.is_number else self.desc}>"

    def __round__(self, decimals: int = 0) -> Any:
        return self.call(np.round, self, decimals)

    __bool__ = _refusal(
        "a traced value cannot decide an if, and, or, min() or max(); "
        "write np.where(condition, a, b), &, |, np.minimum or np.maximum"
    )
    __float__ = __int__ = __index__ = __array__ = _refusal(
        "a traced value has no number yet; use np.exp and the like in place of math, tw.take(table, indices) "
        "for a table that is not an argument, and take axes and counts from a closure, or use tw.jit"
    )
    __setitem__ = at.assign


class _UnknownMethod(Unimplemented, AttributeError):
    """A symbol lacks an attribute. This is an `AttributeError` too, so that `hasattr` works."""
