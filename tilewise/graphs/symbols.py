"""A symbol is the value of a graph that a user's code sees, in a `Graph` or a fused function.

Its operators and methods, and NumPy's functions of it, add operations to the graph by the rules in
`tilewise/numpy/rules.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..functions.calling import Symbolic
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName, data_type
from ..memory.errors import InvalidArguments, Unimplemented
from ..numpy import rules, vectorized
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
from ..primitives.graph.promotion import NUMBERS, number_kind
from .traced_type import TracedType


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

    @property
    def graph(self) -> Any:
        """The `Graph` that this value belongs to, or None inside a fused function."""
        return self.builder.graph

    @property
    def desc(self) -> MemoryDesc:
        self.builder.saw_shapes = True
        return self.info.desc

    @property
    def shape(self) -> tuple[int, ...]:
        self.builder.saw_shapes = True
        return self.info.shape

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
        return ops.convert(self, data_type(dtype))

    def operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Any) -> Any:
        """Apply an operator. Arithmetic among numbers alone is left to Python, at each call."""
        if python is divmod:
            return operator.floordiv(*operands), operator.mod(*operands)
        if all(map(_is_number, operands)):
            return self.builder.derived_number(_invert if ufunc is np.invert else python, operands)
        return self.call(ufunc, *operands)

    def call(self, function: NumPyFunction, *args: Any, **kwargs: Any) -> Any:
        if function is np.arange:  # NumPy dispatches it here when it is given `like=`.
            return arange(self, *args, **kwargs)
        is_ufunc = isinstance(function, np.ufunc) or vectorized.is_vectorized(function)
        if not is_ufunc or function is np.matmul:  # That one ufunc is not elementwise.
            return apply_rule(function, rules.FUNCTIONS.get(function), args, kwargs)
        if kwargs:
            raise Unimplemented(
                f"{function_name(function)} with options is not traced; "
                "use astype and np.where, or use tw.jit"
            )
        operands = [self.as_array(x) if isinstance(x, list | tuple) else x for x in args]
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
    __setitem__ = _refusal("a fused function assigns to nothing; write np.where, or use tw.jit")


class _UnknownMethod(Unimplemented, AttributeError):
    """A symbol lacks an attribute. This is an `AttributeError` too, so that `hasattr` works."""
