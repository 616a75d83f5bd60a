"""The values of a graph, whose operators and methods add operations to it."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..calling import Symbolic
from ..functions import binary
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName, data_type
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives.attributes import NUMBERS
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import Info
from ..primitives.graph.pointwise import Move, Pointwise
from ..primitives.operation import Wanted
from . import rules
from .rules import FUNCTIONS, OUTSIDE, UFUNC_REDUCTIONS, UFUNCS
from .traced_type import TracedType

_INSTEAD = "use arithmetic, the tw array functions or an elementwise NumPy function, or do it outside"


def _invert(number: int) -> int:
    """`~`, which on a bool is negation, as in NumPy."""
    return not number if isinstance(number, bool) else ~number


def _operator(ufunc: Any, python: Callable[..., Any], swapped: bool = False) -> Any:
    """Arithmetic among numbers alone is left to Python, at each call."""

    def method(self: Symbol, *other: Any) -> Any:
        operands = (*other, self) if swapped else (self, *other)
        if all(x.is_number if isinstance(x, Symbol) else isinstance(x, NUMBERS) for x in operands):
            return self.trace.derived(python, operands)
        if ufunc not in UFUNCS:
            raise Unimplemented(f"{ufunc.__name__} is not traced; {OUTSIDE}")
        return UFUNCS[ufunc](*operands)

    return method


def _both(ufunc: Any, python: Callable[..., Any]) -> tuple[Any, Any]:
    return _operator(ufunc, python), _operator(ufunc, python, True)


def _called(spelled: str, rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise Unimplemented(f"{spelled} is not traced in this form: {error}") from None
    return rule(*args, **kwargs)


def _method(function: Any) -> Any:
    """The method of the same name as a NumPy function."""
    return lambda *args, **kwargs: _called(f".{function.__name__}", FUNCTIONS[function], args, kwargs)


def _refusal(message: str) -> Any:
    def method(self: Symbol, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArguments(message)

    return method


class Symbol(Symbolic):
    """A tensor or a number of a graph. It has a shape and a type, but no values yet."""

    def __init__(self, trace: Any, node: int) -> None:
        self.trace, self.node = trace, node

    @property
    def graph(self) -> Any:
        return self.trace.graph

    @property
    def info(self) -> Info:
        return self.trace.flow.infos[self.node]

    @property
    def desc(self) -> MemoryDesc:
        self.trace.saw_shapes = True
        return self.info.desc

    @property
    def shape(self) -> tuple[int, ...]:
        self.trace.saw_shapes = True
        return self.info.shape

    @property
    def ndim(self) -> int:
        return len(self.info.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidArguments("a value of rank 0 has no len()")
        return self.shape[0]

    @property
    def dtype(self) -> Any:
        return TracedType(self.info.dtype)

    @property
    def is_number(self) -> bool:
        return self.info.is_scalar

    def apply(self, make: Callable[[int], Pointwise], operands: Sequence[Any], wanted: Wanted) -> Any:
        return self.trace.apply(make, operands, wanted)

    def extend(self, add: Callable[[Dataflow, int], Sequence[int]]) -> list[Any]:
        return self.trace.extend(add, self)

    def checked(self, check: Callable[[Any], Any]) -> Any:
        return self.trace.derived(check, (self,)) if self.is_number else self

    def astype(self, dtype: TypeName, copy: bool = True) -> Any:
        """Round or saturate to `dtype`."""
        return self.apply(lambda rank: Move(), (self,), Wanted(data_type(dtype)))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "reduce" and ufunc in UFUNC_REDUCTIONS:
            return _called(
                f"np.{ufunc.__name__}.reduce", UFUNC_REDUCTIONS[ufunc], operands, {"axis": 0} | options
            )
        if ufunc not in UFUNCS or method != "__call__" or options:
            spelled = f"np.{ufunc.__name__}" + (f".{method}" if method != "__call__" else "")
            raise Unimplemented(f"{spelled}{' with options' * bool(options)} is not traced; {_INSTEAD}")
        return UFUNCS[ufunc](*operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise Unimplemented(f"np.{function.__name__} is not traced; {_INSTEAD}")
        return _called(f"np.{function.__name__}", FUNCTIONS[function], args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.strip("_")
        if name in ("add", "sub", "mul", "div") and len(args) == 2 and not kwargs:  # tensor * symbol
            return rules.divide(*args) if name == "div" else binary(name, *args)
        raise Unimplemented(f"torch's {name} is not traced; {_INSTEAD}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("trace", "node"):
            raise AttributeError(name)
        raise _UnknownMethod(f".{name} is not traced; {_INSTEAD}, on the argument or the result")

    def __repr__(self) -> str:
        return f"<value %{self.node}: {'a number' if self.is_number else self.desc}>"

    __add__, __radd__ = _both(np.add, operator.add)
    __sub__, __rsub__ = _both(np.subtract, operator.sub)
    __mul__, __rmul__ = _both(np.multiply, operator.mul)
    __truediv__, __rtruediv__ = _both(np.true_divide, operator.truediv)
    __floordiv__, __rfloordiv__ = _both(np.floor_divide, operator.floordiv)
    __mod__, __rmod__ = _both(np.remainder, operator.mod)
    __pow__, __rpow__ = _both(np.power, operator.pow)
    __and__, __rand__ = _both(np.bitwise_and, operator.and_)
    __or__, __ror__ = _both(np.bitwise_or, operator.or_)
    __xor__, __rxor__ = _both(np.bitwise_xor, operator.xor)
    __lt__, __gt__ = _both(np.less, operator.lt)
    __le__, __ge__ = _both(np.less_equal, operator.le)
    __eq__, __ne__ = _operator(np.equal, operator.eq), _operator(np.not_equal, operator.ne)
    __neg__, __pos__ = _operator(np.negative, operator.neg), _operator(np.positive, operator.pos)
    __abs__, __invert__ = _operator(np.absolute, abs), _operator(np.invert, _invert)
    __hash__ = object.__hash__
    clip, round, __round__ = rules.clip, rules.rounded, rules.rounded
    sum, prod, mean, var, std, any, all = map(
        _method, (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all)
    )
    min, max, amin, amax, argmin, argmax = map(
        _method, (np.min, np.max, np.amin, np.amax, np.argmin, np.argmax)
    )

    __bool__ = _refusal(
        "a traced value cannot decide an if, and, or, min() or max(); "
        "write np.where(condition, a, b), &, |, np.minimum or np.maximum"
    )
    __float__ = __int__ = __index__ = __array__ = _refusal(
        "a traced value has no number yet; use np.exp and the like in place of math, "
        "and take axes and counts from a closure, not from an argument"
    )
    __getitem__ = __setitem__ = __iter__ = _refusal(
        "a traced value cannot be indexed; slice the array before the call, which copies nothing"
    )
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusal(f"shifts are not traced; {OUTSIDE}")
    __divmod__ = __rdivmod__ = _refusal(f"divmod is not traced; {OUTSIDE}")
    __matmul__ = __rmatmul__ = _refusal("a matrix product is not elementwise; do it outside")


class _UnknownMethod(Unimplemented, AttributeError):
    pass
