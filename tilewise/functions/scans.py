"""The array functions that scan. `elementwise.py` describes operands and results."""

from __future__ import annotations

import functools
from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..primitives import ops
from ..primitives.descriptors import operations
from ..primitives.ops.scans import checked_window
from .calling import FUNCTIONS, ArrayFunction, Symbolic, TensorLike, axis_option, run, validated

FUNCTIONS |= {
    "scan": ArrayFunction(ops.scan, operations.Scan, ("name", "axis", "reverse")),
    "rolling": ArrayFunction(ops.rolling, None, ("name", "window", "axis")),
}


def scan(
    name: str,
    src: TensorLike,
    axis: int = -1,
    *,
    reverse: bool = False,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Give each element the "sum", "prod", "min" or "max" of itself and those before it along `axis`.

    With `reverse`, it takes those after it instead. Types are as for `reduce`.

    >>> scan("sum", np.array([[1, 2, 3], [4, 5, 6]]))
    array([[ 1,  3,  6],
           [ 4,  9, 15]])
    """
    return run(("scan", dtype, layout, ("src",), name, axis_option("scan", axis), reverse), (src,), out)


def _checked_min_count(name: str, window: int, min_count: int) -> int:
    checked_window(name, window, min_count, 0)
    return min_count


def _checked_ddof(name: str, window: int, ddof: float) -> float:
    checked_window(name, window, None, ddof)
    return ddof


def rolling(
    name: str,
    src: TensorLike,
    window: int,
    axis: int = -1,
    *,
    min_count: int | Symbolic | None = None,
    ddof: float | Symbolic = 0,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Give each element the "sum", "mean", "var", "std", "min" or "max" of the `window` that ends at it.

    NaN is skipped. A window with fewer than `min_count` numbers gives NaN, and by default it needs all its
    elements. Integers give f64.

    >>> rolling("mean", np.array([1, 2, np.nan, 4, 5]), 2, min_count=1)
    array([1. , 1.5, 2. , 4. , 4.5])
    """
    window = validated("rolling", checked_window, name, window, min_count, ddof)
    if isinstance(min_count, Symbolic):
        min_count = min_count.checked(functools.partial(_checked_min_count, name, window))
    if isinstance(ddof, Symbolic):
        ddof = ddof.checked(functools.partial(_checked_ddof, name, window))
    head = (
        "rolling",
        dtype,
        layout,
        ("src", "min_count", "ddof"),
        name,
        window,
        axis_option("rolling", axis),
    )
    return run(head, (src, window if min_count is None else min_count, ddof), out)
