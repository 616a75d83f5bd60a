"""The values of a graph, whose operators and methods add operations to it under `fuse`'s rules."""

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
from ..numpy.arraylike import OUTSIDE, ArrayLike, called, leader, spelled
from ..numpy.rearranging import arange
from ..primitives import ops
from ..primitives.graph.promotion import NUMBERS, number_kind
from .traced_type import TracedType


def _invert(number: int) -> int:
    """`~`, which on a bool is negation, as in NumPy."""
    return not number if isinstance(number, bool) else ~number


def _refusal(message: str) -> Any:
    def method(self: Symbol, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArguments(message)

    return method


def _kind(value: Any) -> Any:
    """A dtype, or the class of a Python number."""
    if isinstance(value, Symbol):
        kind = number_kind(value.info.dtype) if value.is_number else value.info.dtype.numpy
    else:
        kind = type(value) if type(value) in (int, float) else np.asarray(value).dtype
    return np.dtype(bool) if kind is bool else kind


class Symbol(ArrayLike, Symbolic):
    """A tensor or a number of a graph. It has a shape and a type, but no values yet."""

    builder: Any  # the `Trace`, which is built on this module

    @property
    def graph(self) -> Any:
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
    def dtype(self) -> Any:
        return TracedType(self.info.dtype)

    @property
    def mT(self) -> Any:
        return super().mT if self.ndim > 1 else self

    @property
    def is_number(self) -> bool:
        return self.info.is_scalar

    def apply(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return self.builder.apply(operation, operands)

    def checked(self, check: Callable[[Any], Any]) -> Any:
        return self.builder.derived(check, (self,)) if self.is_number else self

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        if isinstance(value, list | tuple):
            value = np.asarray(value, dtype) if leader(value) is None else np.stack(value)
        return self.builder.value_of(value)

    def assignable(self, value: Any) -> Any:
        """A tensor is narrowed only where a graph's operations are."""
        if isinstance(value, Symbol) and value.is_float and self.is_float and self.builder.carry is None:
            return value.astype(self.info.dtype)
        return value if isinstance(value, NUMBERS) else self.as_array(value)

    def astype(self, dtype: TypeName, copy: bool = True) -> Any:
        """Round or saturate to `dtype`."""
        return ops.convert(self, data_type(dtype))

    def operate(self, ufunc: Any, python: Callable[..., Any], *operands: Any) -> Any:
        """Arithmetic among numbers alone is left to Python, at each call."""
        if python is divmod:
            return operator.floordiv(*operands), operator.mod(*operands)
        if all(x.is_number if isinstance(x, Symbol) else isinstance(x, NUMBERS) for x in operands):
            return self.builder.derived(_invert if ufunc is np.invert else python, operands)
        return self.call(ufunc, *operands)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is np.arange:  # with like=
            return arange(self, *args, **kwargs)
        if function is np.matmul or not (
            isinstance(function, np.ufunc) or vectorized.is_vectorized(function)
        ):
            return called(function, rules.FUNCTIONS.get(function), args, kwargs)
        if kwargs:
            raise Unimplemented(
                f"{spelled(function)} with options is not traced; use astype and np.where, or use tw.jit"
            )
        operands = [self.as_array(x) if isinstance(x, list | tuple) else x for x in args]
        if vectorized.is_vectorized(function):
            return ops.call_function(vectorized.loop_for(function, list(map(_kind, operands))), operands)
        rule = rules.ufunc_rule(function)
        return rule(*operands) if rule else called(function, None, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.strip("_")
        if name in ("add", "sub", "mul", "div") and len(args) == 2 and not kwargs:  # tensor * symbol
            return rules.divide(*args) if name == "div" else ops.binary(name, *args)
        raise Unimplemented(f"torch's {name} is not traced; write NumPy's function, or {OUTSIDE}")

    def __getattr__(self, name: str) -> NoReturn:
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
    pass
