"""The array function that looks elements up by index. `elementwise.py` describes operands and results."""

from __future__ import annotations

from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..primitives import ops
from .calling import FUNCTIONS, ArrayFunction, TensorLike, TensorOrNumber, axis_option, run

FUNCTIONS["take"] = ArrayFunction(ops.take, None, ("axis",))


def take(
    src: TensorLike,
    indices: TensorOrNumber,
    axis: int = 0,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Return the entries of `src` at `indices` along `axis`. A negative index counts from the end.

    If an index is out of range, the CPU raises an `IndexError` and writes nothing. A GPU raises it at a later
    call or wait.

    >>> take(np.array([[1, 2], [3, 4], [5, 6]]), np.array([2, -3]))
    array([[5, 6],
           [1, 2]])
    """
    return run(("take", dtype, layout, ("src", "indices"), axis_option("take", axis)), (src, indices), out)
