"""The operators and methods that make a traced value look like a NumPy array, and helpers for rules.

Each operator and method is forwarded as the NumPy function that it stands for: `a.sum(0)` becomes
`a.call(np.sum, a, 0)`. The values of `fuse` and of `jit` each implement `call` and `operate`.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import DataType
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.ops import Tensor

NumPyFunction = Any  # a function, a ufunc, or a method of a ufunc
Rule = Callable[..., Any]  # takes a NumPy function's arguments, and returns its result as traced arrays
Traced = Any  # an `ArrayLike`, for code that uses the operators and methods which are only set at run time
Operand = Any  # an `ArrayLike`, or whatever NumPy takes for an array: a number, a list or a real array
Integers = int | Sequence[int]

OUTSIDE = "do it outside the function, on an argument or the result"  # the advice that ends many errors

# The ufunc behind each special method. Those of the first table also have a reflected form, like `__radd__`.
_REFLECTED_OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "mod": np.remainder,
    "floordiv": np.floor_divide, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul,
    "divmod": np.divmod,
}  # fmt: skip
_OTHER_OPERATORS = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
# Each of these methods takes the same arguments as the NumPy function of its name.
_FORWARDED_METHODS = (
    "sum prod mean var std any all min max amin amax argmin argmax squeeze swapaxes ravel repeat "
    "take dot searchsorted cumsum cumprod"
)


def function_name(function: NumPyFunction) -> str:
    """Return the name by which errors refer to a NumPy function.

    >>> function_name(np.linalg.norm), function_name(np.add.reduce)
    ('np.linalg.norm', 'np.add.reduce')
    """
    name = getattr(function, "__name__", "it")
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{function_name(owner)}.{name}"
    module = getattr(function, "__module__", None)
    if module:
        return f"{module.replace('numpy', 'np', 1)}.{name}"
    return f"np.{name}" if getattr(np, name, None) is function else name  # A ufunc may have no module.


def not_traced(function: NumPyFunction) -> Unimplemented:
    """Return the error for a NumPy function that has no rule."""
    return Unimplemented(f"{function_name(function)} is not traced; {OUTSIDE}")


def apply_rule(
    function: NumPyFunction, rule: Rule | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Apply a NumPy function's rule. Raise `Unimplemented` if it has none, or none for these arguments."""
    if rule is None:
        raise not_traced(function)
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise Unimplemented(
            f"{function_name(function)} is not traced in this form: {error}; {OUTSIDE}"
        ) from None
    return rule(*args, **kwargs)


class Operators:
    """This base class sends Python's operators to `operate`, and NumPy's functions to `call`."""

    # All operators are set below. These are declared for the type checker, since typed code uses them.
    __lt__: Any
    __le__: Any
    __gt__: Any
    __ge__: Any
    __rtruediv__: Any

    def operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Operand) -> Any:
        """Apply an operator, which means `ufunc` on arrays and the function `python` on numbers."""
        raise NotImplementedError

    def call(self, function: NumPyFunction, *args: Any, **kwargs: Any) -> Any:
        """Apply a NumPy function, a ufunc or one of a ufunc's methods."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Operand, **options: Any) -> Any:
        return self.call(ufunc if method == "__call__" else getattr(ufunc, method), *operands, **options)

    def __array_function__(self, function: NumPyFunction, types: object, args: Any, kwargs: Any) -> Any:
        return self.call(function, *args, **kwargs)


def _operator_method(name: str, ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    python = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    if is_reflected:
        return lambda self, *other: self.operate(ufunc, python, *other, self)
    return lambda self, *other: self.operate(ufunc, python, self, *other)


for _name, _ufunc in (_REFLECTED_OPERATORS | _OTHER_OPERATORS).items():
    setattr(Operators, f"__{_name}__", _operator_method(_name, _ufunc))
for _name, _ufunc in _REFLECTED_OPERATORS.items():
    setattr(Operators, f"__r{_name}__", _operator_method(_name, _ufunc, is_reflected=True))


def _as_one_argument(values: Sequence[object]) -> object:
    """Return the shape or the axes of a method that takes both `f(2, 3)` and `f((2, 3))`."""
    return values[0] if len(values) == 1 else values


class ArrayLike(Operators, Tensor):
    """A traced array has the methods of NumPy's.

    The rules that `fuse` and `jit` share use only `ops`, NumPy, and the members down to `scatter`.
    """

    has_numpy_types = True  # whether each result has NumPy's type and wraps, rather than following `fuse`

    def as_array(self, value: Operand, dtype: Any = None) -> Traced:
        """Return whatever NumPy takes for an array as a traced array of the same graph as this one."""
        raise NotImplementedError

    def assignable(self, value: Operand) -> Traced:
        """Return a value converted as it would be if it were assigned to an element of this array."""
        raise NotImplementedError

    @property
    def coarse_shape(self) -> tuple[int, ...]:
        """The shape, for a rule that needs to know only those extents that are at most 16."""
        return self.shape

    def last_view(self) -> tuple[Traced, Any] | None:
        """Return the array that this is a view of, and the node of that view, if those are known."""
        return None

    def scatter(
        self, name: str, dst: Operand, indices: Mapping[int, Operand], place: int, src: Operand
    ) -> Any:
        """Write to `dst` in place, and return it. The arguments are those of `ops.scatter_into`."""
        raise Unimplemented("a write by index is not traced")

    @property
    def is_float(self) -> bool:
        return self.info.dtype.is_float

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.ndim:
            raise InvalidArguments("a value of rank 0 has no len()")
        return self.shape[0]

    def __getitem__(self, key: object) -> Traced:
        return self.call(operator.getitem, self, key)

    def __iter__(self) -> Iterator[Traced]:
        return map(self.__getitem__, range(len(self)))

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Traced:
        return self.call(np.swapaxes, self, -1, -2)

    @property
    def real(self) -> Traced:
        return self

    def transpose(self, *axes: Any) -> Traced:
        return self.call(np.transpose, self, _as_one_argument(axes) if axes else None)

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        return self.call(np.reshape, self, _as_one_argument(shape), **options)

    def flatten(self, order: str = "C") -> Traced:
        return self.call(np.ravel, self, order).copy()

    def copy(self, order: str = "C") -> Traced:
        return self.call(np.copy, self, order)

    def clip(
        self,
        a_min: Operand = None,
        a_max: Operand = None,
        *,
        min: Operand = None,
        max: Operand = None,
        **options: Any,
    ) -> Traced:
        low = min if a_min is None else a_min
        high = max if a_max is None else a_max
        return self.call(np.clip, self, low, high, **options)

    def round(self, decimals: int = 0, **options: Any) -> Traced:
        return self.call(np.round, self, decimals, **options)

    def conj(self) -> Traced:
        return self.copy("K")

    def view(self, dtype: Any = None) -> Traced:
        return self[...] if dtype is None else self.call(np.ndarray.view, self, dtype)


def _forwarding_method(function: NumPyFunction) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.call(function, self, *args, **kwargs)


for _name in _FORWARDED_METHODS.split():
    setattr(ArrayLike, _name, _forwarding_method(getattr(np, _name)))


def first_traced(*values: Operand) -> Traced:
    """Return the first traced array among some values, searching lists and tuples too, or else None.

    A rule uses its `as_array` to bring the other operands into the graph.
    """
    for value in values:
        candidate = first_traced(*value) if type(value) in (list, tuple) else value
        if isinstance(candidate, ArrayLike):
            return candidate
    return None


def as_traced_arrays(*values: Operand) -> list[Traced]:
    """Return each value as a traced array. At least one must be traced already."""
    return list(map(first_traced(*values).as_array, values))


def narrowed(a: Traced, dtype: DataType) -> Traced:
    """Round or saturate an array to a type, unless it is held in that type already."""
    is_held = a.info.dtype is dtype and a.info.compute_type is dtype and not a.info.is_scalar
    return a if is_held else ops.convert(a, dtype)


def as_integers(values: Any) -> tuple[int, ...]:
    """Return an argument that is one integer or several, such as a shape or axes, as a tuple."""
    is_several = isinstance(values, list | tuple | range) or bool(getattr(values, "ndim", False))
    return tuple(map(operator.index, values if is_several else [values]))
