"""The array functions that move, join and combine elements.

An operand is an array of any supported library, a Memory or a number. The result is of the first array's
kind and on its device, or a Memory if it is blocked or packed. With `out`, type and layout come from it.
"""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..memory.errors import InvalidArguments
from ..primitives import ops
from ..primitives.descriptors import operations as records
from ..primitives.graph.promotion import NUMBERS, as_number
from ..primitives.scalar.functions.catalogue import (
    BINARY,
    UNARY,
    Function,
    check_backward,
    parameters,
    unary_name,
)
from .calling import FUNCTIONS, ArrayFunction, Symbolic, TensorLike, TensorOrNumber, axis_option, checked, run

FUNCTIONS |= {
    "reorder": ArrayFunction(ops.reorder, records.Reorder),
    "concat": ArrayFunction(ops.concat, records.Concat, ("axis",)),
    "sum": ArrayFunction(ops.weighted_sum, records.Sum),
    "eltwise": ArrayFunction(ops.unary, records.Eltwise, ("name",)),
    "eltwise_backward": ArrayFunction(
        ops.unary_backward, records.EltwiseBackward, ("name", "from_dst"), {"src": "data", "dst": "data"}
    ),
    "binary": ArrayFunction(ops.binary, records.Binary, ("name", "overflow")),
    "select": ArrayFunction(ops.select, records.Select),
}


def reorder(
    src: TensorLike, layout: str | None = None, dtype: TypeName | None = None, *, out: Array | None = None
) -> Any:
    """Copy `src` to another layout (row-major by default), type or, with `out`, engine.

    >>> reorder(np.ones((2, 3, 4, 5), np.float32), "nhwc", "f16").strides
    (120, 2, 30, 6)
    """
    return run(("reorder", dtype, layout, ("src",)), (src,), out)


def concat(
    srcs: Sequence[TensorLike],
    axis: int = 0,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Join `srcs`, which may differ in layout and type, along `axis`."""
    srcs = checked("concat", records.checked_sources, srcs)
    return run(("concat", dtype, layout, ("srcs[]",), axis_option("concat", axis)), srcs, out)


def sum(
    srcs: Sequence[TensorLike],
    scales: Sequence[TensorOrNumber] | Array | None = None,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Add `srcs`, each times its number in `scales`. They have one shape."""
    srcs = checked("sum", records.checked_sources, srcs)
    factors = checked("sum", records.sum_scales, scales, len(srcs))
    if factors is None:
        return run(("sum", dtype, layout, ("srcs[]",)), srcs, out)
    return run(("sum", dtype, layout, ("srcs[]", "scales[]")), (*srcs, *factors), out)


def _given_parameters(function: str, name: str, alpha: Any, beta: Any) -> dict[str, Any]:
    """Return whichever of alpha and beta are given, and are used by the function `name`."""
    alpha, beta = checked(function, parameters, name, alpha, beta)
    return {label: value for label, value in (("alpha", alpha), ("beta", beta)) if value is not None}


def eltwise(
    name: str,
    src: TensorLike,
    alpha: TensorOrNumber | None = None,
    beta: TensorOrNumber | None = None,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Apply the function `name` to each element, with oneDNN's `alpha` and `beta`.

    >>> eltwise("relu", np.array([-2.0, 3.0]), 0.5)
    array([-1.,  3.])
    """
    if alpha is None and beta is None:
        return run(("eltwise", dtype, layout, ("src",), name), (src,), out)
    given = _given_parameters("eltwise", name, alpha, beta)
    return run(("eltwise", dtype, layout, ("src", *given), name), (src, *given.values()), out)


def eltwise_backward(
    name: str,
    diff_dst: TensorLike,
    *,
    src: TensorLike | None = None,
    dst: TensorLike | None = None,
    alpha: TensorOrNumber | None = None,
    beta: TensorOrNumber | None = None,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """The gradient of `eltwise` with respect to its source, from either that source or the result."""
    if (src is None) == (dst is None):
        raise InvalidArguments("tw.eltwise_backward: pass exactly one of src= and dst=")
    from_dst = src is None
    # The operation sees only the first alpha of a signature, so each later one is checked here.
    number = checked("eltwise_backward", as_number, alpha, "alpha") if isinstance(alpha, NUMBERS) else None
    checked("eltwise_backward", check_backward, name, from_dst, number)
    if from_dst and isinstance(alpha, Symbolic) and UNARY[unary_name(name)].keeps_sign:
        alpha = alpha.checked(functools.partial(check_backward, name, from_dst))
    data = {"dst": dst} if from_dst else {"src": src}
    operands = {"diff_dst": diff_dst, **data, **_given_parameters("eltwise_backward", name, alpha, beta)}
    head = "eltwise_backward", dtype, layout, tuple(operands), name, from_dst
    return run(head, tuple(operands.values()), out)


def binary(
    name: str,
    a: TensorOrNumber,
    b: TensorOrNumber,
    *,
    overflow: str = "saturate",
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Combine `a` and `b`, which broadcast. An integer result saturates, or wraps with `overflow="wrap"`.

    >>> binary("add", np.array([100, 200], np.uint8), 100)
    array([200, 255], dtype=uint8)
    """
    return run(("binary", dtype, layout, ("a", "b"), name, overflow), (a, b), out)


def select(
    condition: TensorOrNumber,
    a: TensorOrNumber,
    b: TensorOrNumber,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Take `a` where `condition` is not zero, and `b` elsewhere. All three broadcast."""
    return run(("select", dtype, layout, ("condition", "a", "b")), (condition, a, b), out)


def _list_names_in_docstring(function: Callable[..., Any], table: Mapping[str, Function]) -> None:
    names = [f"{name} ({row.alias})" if row.alias else name for name, row in table.items()]
    listing = textwrap.fill(f"The names are {', '.join(names)}.", 100)
    function.__doc__ = textwrap.dedent(f"    {function.__doc__}") + "\n" + listing


_list_names_in_docstring(eltwise, UNARY)
_list_names_in_docstring(binary, BINARY)
