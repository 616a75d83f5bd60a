"""The array functions that move, join and combine elements.

An operand is an array of any supported library, a Memory or a number. The result belongs to the first array's
library and lies on its device, but is a Memory if it is blocked or packed. With `out`, the result is written
there, and has its type and layout.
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
from ..primitives.descriptors import operations
from ..primitives.graph.promotion import NUMBERS, as_number
from ..primitives.ops.randomness import stochastic_reorder
from ..primitives.scalar.functions.catalogue import (
    BINARY,
    UNARY,
    Function,
    check_backward,
    checked_parameters,
    unary_name,
)
from .calling import (
    FUNCTIONS,
    ArrayFunction,
    Symbolic,
    TensorLike,
    TensorOrNumber,
    axis_option,
    run,
    validated,
)
from .randomness import rounding_seed


def _reorder_in_graph(src: ops.Tensor, *, wanted: ops.ResultOptions, seed: ops.Tensor | None = None) -> Any:
    return (
        ops.reorder(src, wanted=wanted) if seed is None else stochastic_reorder(src, seed=seed, wanted=wanted)
    )


FUNCTIONS |= {
    "reorder": ArrayFunction(_reorder_in_graph, operations.Reorder),
    "concat": ArrayFunction(ops.concat, operations.Concat, ("axis",)),
    "sum": ArrayFunction(ops.weighted_sum, operations.Sum),
    "eltwise": ArrayFunction(ops.unary, operations.Eltwise, ("name",)),
    "eltwise_backward": ArrayFunction(
        ops.unary_backward,
        operations.EltwiseBackward,
        ("name", "from_dst"),
        operand_keywords={"src": "data", "dst": "data"},
    ),
    "binary": ArrayFunction(ops.binary, operations.Binary, ("name", "overflow")),
    "select": ArrayFunction(ops.select, operations.Select),
}


def reorder(
    src: TensorLike,
    layout: str | None = None,
    dtype: TypeName | None = None,
    *,
    rounding: str = "nearest",
    seed: TensorOrNumber | None = None,
    out: Array | None = None,
) -> Any:
    """Copy `src` to another layout (row-major by default), type or, with `out`, engine.

    With `rounding="stochastic"` and a `seed`, elements round up or down at random, without bias.

    >>> reorder(np.ones((2, 3, 4, 5), np.float32), "nhwc", "f16").strides
    (120, 2, 30, 6)
    """
    if seed is None and rounding == "nearest":
        return run(("reorder", dtype, layout, ("src",)), (src,), out)
    operands = {"src": src, **rounding_seed("reorder", rounding, seed)}
    return run(("reorder", dtype, layout, tuple(operands)), tuple(operands.values()), out)


def concat(
    srcs: Sequence[TensorLike],
    axis: int = 0,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Join `srcs`, which may differ in layout and type, along `axis`."""
    srcs = validated("concat", operations.checked_sources, srcs)
    return run(("concat", dtype, layout, ("srcs[]",), axis_option("concat", axis)), srcs, out)


def sum(
    srcs: Sequence[TensorLike],
    scales: Sequence[TensorOrNumber] | Array | None = None,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Add the tensors `srcs`, which have one shape, each multiplied by its number in `scales`."""
    srcs = validated("sum", operations.checked_sources, srcs)
    factors = validated("sum", operations.sum_scales, scales, len(srcs))
    if factors is None:
        return run(("sum", dtype, layout, ("srcs[]",)), srcs, out)
    return run(("sum", dtype, layout, ("srcs[]", "scales[]")), (*srcs, *factors), out)


def _given_parameters(
    function: str, name: str, alpha: TensorOrNumber | None, beta: TensorOrNumber | None
) -> dict[str, TensorOrNumber]:
    """Return those of alpha and beta that are given, and that the eltwise function `name` uses, by name."""
    alpha, beta = validated(function, checked_parameters, name, alpha, beta)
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
    """Return the gradient of `eltwise` with respect to its source, given `diff_dst`, that of its result.

    Pass either the forward call's source as `src`, or its result as `dst`, which only some functions accept.
    """
    if (src is None) == (dst is None):
        raise InvalidArguments("tw.eltwise_backward: pass exactly one of src= and dst=")
    from_dst = src is None
    # A call is built once for all values of alpha, so each value is checked here, or when a graph runs.
    number = validated("eltwise_backward", as_number, alpha, "alpha") if isinstance(alpha, NUMBERS) else None
    validated("eltwise_backward", check_backward, name, from_dst, number)
    if from_dst and isinstance(alpha, Symbolic) and UNARY[unary_name(name)].slope_needs_dst_sign:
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
    """Append the names in a catalogue, with their aliases, to what `help(function)` shows."""
    names = [f"{name} ({row.alias})" if row.alias else name for name, row in table.items()]
    listing = textwrap.fill(f"The names are {', '.join(names)}.", 100)
    function.__doc__ = textwrap.dedent(f"    {function.__doc__}") + "\n" + listing


_list_names_in_docstring(eltwise, UNARY)
_list_names_in_docstring(binary, BINARY)
