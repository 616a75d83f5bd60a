"""The array functions that read and write by index. `elementwise.py` describes operands and results."""

from __future__ import annotations

from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..primitives import ops
from ..primitives.graph.axes import checked_axis
from ..primitives.ops.lookups import scatter_name
from .calling import FUNCTIONS, ArrayFunction, Symbolic, TensorLike, TensorOrNumber, axis_option, run


def _scatter(*, wanted: ops.ResultOptions, **arguments: Any) -> Any:
    return ops.scatter(**arguments)  # The result has the type and the layout of `dst`.


def _scatter_in_graph(value: Symbolic, name: str, dst: Any, indices: object, src: object, axis: int) -> Any:
    if isinstance(dst, Symbolic) and not dst.info.is_scalar:
        axis = checked_axis(axis, dst.ndim)
    return value.scatter(scatter_name(name), dst, {axis: indices}, axis, src)


FUNCTIONS |= {
    "take": ArrayFunction(ops.take, None, ("axis",)),
    "scatter": ArrayFunction(_scatter, None, ("name", "axis"), write_in_graph=_scatter_in_graph),
}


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


def scatter(name: str, dst: TensorLike, indices: TensorOrNumber, src: TensorOrNumber, axis: int = 0) -> Any:
    """Write `src` into the entries of `dst` that `take` would read, and return `dst`.

    The name says how: "set" replaces an entry, and of equal indices keeps the last. "sum", "min" and "max"
    combine the entry with all that are written to it. `src` broadcasts, and the result has the type of
    `dst`. Indices are checked as by `take`.

    >>> scatter("sum", np.zeros(4), np.array([1, -1, 1]), np.array([0.5, 2, 4]))
    array([0. , 4.5, 0. , 2. ])
    """
    head = ("scatter", None, None, ("dst", "indices", "src"), name, axis_option("scatter", axis))
    return run(head, (dst, indices, src), dst)
