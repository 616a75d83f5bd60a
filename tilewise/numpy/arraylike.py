"""The operators and methods of an array, for traced values of either kind. Each spells a NumPy function."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives.ops import Tensor

OUTSIDE = "do it outside the function, on an argument or the result"
OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "mod": np.remainder,
    "floordiv": np.floor_divide, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul,
    "divmod": np.divmod,
}  # fmt: skip
_UNSWAPPED = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
_SAME_AS_FUNCTIONS = (
    "sum prod mean var std any all min max amin amax argmin argmax squeeze swapaxes ravel repeat "
    "take dot searchsorted"
)


def spelled(function: Any) -> str:
    """What errors call a NumPy function, a ufunc or one of a ufunc's methods."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "it")
    if isinstance(owner, np.ufunc):
        return f"{spelled(owner)}.{name}"
    module = getattr(function, "__module__", None) or "numpy" * (getattr(np, name, None) is function)
    return f"{module.replace('numpy', 'np', 1)}.{name}".lstrip(".")


def called(
    function: Any, rule: Callable[..., Any] | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if rule is None:
        raise Unimplemented(f"{spelled(function)} is not traced; {OUTSIDE}")
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise Unimplemented(f"{spelled(function)} is not traced in this form: {error}; {OUTSIDE}") from None
    return rule(*args, **kwargs)


class Operators:
    # These, and the rest, are set below.
    __lt__: Any
    __le__: Any
    __gt__: Any
    __ge__: Any
    __rtruediv__: Any

    def operate(self, ufunc: Any, python: Callable[..., Any], *operands: Any) -> Any:
        """An operator, which is `ufunc` on arrays and `python` on numbers."""
        raise NotImplementedError

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A NumPy function, a ufunc or one of a ufunc's methods."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self.call(ufunc if method == "__call__" else getattr(ufunc, method), *operands, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function, *args, **kwargs)


def _operator(name: str, ufunc: Any, swapped: bool) -> Any:
    python = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return lambda self, *other: self.operate(ufunc, python, *((*other, self) if swapped else (self, *other)))


for _name, _ufunc in (OPERATORS | _UNSWAPPED).items():
    for _side in ("", "r")[: 1 + (_name in OPERATORS)]:
        setattr(Operators, f"__{_side}{_name}__", _operator(_name, _ufunc, bool(_side)))


def _one_or_several(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else values


class ArrayLike(Operators, Tensor):
    """A traced array. The rules that `fuse` and `jit` share use `ops`, NumPy, and the first two methods."""

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        """Whatever NumPy takes for an array, as a traced one."""
        raise NotImplementedError

    def assignable(self, value: Any) -> Any:
        """A value as it would be stored in this array."""
        raise NotImplementedError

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

    def __getitem__(self, key: Any) -> Any:
        return self.call(operator.getitem, self, key)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.call(np.swapaxes, self, -1, -2)

    @property
    def real(self) -> Any:
        return self

    def transpose(self, *axes: Any) -> Any:
        return self.call(np.transpose, self, _one_or_several(axes) if axes else None)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self.call(np.reshape, self, _one_or_several(shape), **options)

    def flatten(self, order: str = "C") -> Any:
        return self.call(np.ravel, self, order).copy()

    def copy(self, order: str = "C") -> Any:
        return self.call(np.copy, self, order)

    def clip(
        self, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, **options: Any
    ) -> Any:
        return self.call(
            np.clip, self, min if a_min is None else a_min, max if a_max is None else a_max, **options
        )

    def round(self, decimals: int = 0, **options: Any) -> Any:
        return self.call(np.round, self, decimals, **options)

    def conj(self) -> Any:
        return self.copy("K")

    def view(self, dtype: Any = None) -> Any:
        return self[...] if dtype is None else self.call(np.ndarray.view, self, dtype)


def _method(function: Any) -> Any:
    return lambda self, *args, **kwargs: self.call(function, self, *args, **kwargs)


for _name in _SAME_AS_FUNCTIONS.split():
    setattr(ArrayLike, _name, _method(getattr(np, _name)))


def leader(*values: Any) -> Any:
    """The first traced one, which may be inside a list."""
    for value in values:
        found = leader(*value) if type(value) in (list, tuple) else value
        if isinstance(found, ArrayLike):
            return found
    return None


def arrays(*values: Any) -> list[Any]:
    """All of them as traced arrays."""
    return list(map(leader(*values).as_array, values))


def indices(values: Any) -> tuple[int, ...]:
    """One integer or several."""
    several = isinstance(values, list | tuple | range) or bool(getattr(values, "ndim", False))
    return tuple(map(operator.index, values if several else [values]))
