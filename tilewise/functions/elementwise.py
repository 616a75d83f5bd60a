"""The array functions.

An operand is an array of any supported library, a Memory or a number. The result is of the first array's
kind and on its device, or a Memory if it is blocked or packed. With `out`, type and layout come from it.
"""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from ..engines.calls.arguments import named
from ..memory.arrays import Array
from ..memory.dtypes import S8, TypeName
from ..memory.errors import InvalidArguments
from ..memory.tags import row_major
from ..primitives.descriptors import operations as ops
from ..primitives.descriptors.attributes import NUMBERS, Attr, Scale, as_number
from ..primitives.descriptors.operation import Operation, present
from ..primitives.graph import pointwise as nodes
from ..primitives.graph.joins import Join
from ..primitives.scalar.functions.catalogue import BINARY, UNARY, check_backward, parameters, unary_name
from .calling import (
    FUNCTIONS,
    ArrayFunction,
    Symbolic,
    TensorLike,
    TensorOrNumber,
    block_option,
    checked,
    filled,
    generally,
    run,
)


def _parameter_names(given: Sequence[bool]) -> list[str]:
    return [name for name, there in zip(("alpha", "beta"), given, strict=True) if there]


def _scaling(side: str, node: Callable[..., nodes.Pointwise]) -> ArrayFunction:
    def operation(dst: Any, terms: Sequence[Any], axis: Any, block: Any, _: type) -> Operation:
        return ops.Reorder(terms[0], dst, Attr(**{side: Scale(*terms[1:], axis=axis, block=block)}))  # type: ignore[arg-type]

    return ArrayFunction(
        lambda *_: named("src", "scale", "zero_point"),
        operation,
        lambda rank, axis, block, _: node(Scale(axis=axis, block=block).axis, block),
    )


FUNCTIONS |= {
    "reorder": ArrayFunction(
        lambda _: named("src"),
        lambda dst, terms: ops.Reorder(terms[0], dst),
        lambda rank: nodes.Move(layout=row_major(rank).tag),
    ),
    "concat": ArrayFunction(
        lambda count, *_: named("srcs[]", count=count),
        lambda dst, terms, axis, _: ops.Concat(terms, axis, dst),
        lambda rank, axis, _: Join(nodes.checked_axis(axis, rank)),
    ),
    "sum": ArrayFunction(
        lambda _, count, scaled: named("srcs[]", "scales[]", count=count),
        lambda dst, terms, count, scaled: ops.Sum(terms[:count], terms[count:] or None, dst),
        lambda rank, count, scaled: nodes.WeightedSum(given=(scaled,) * count),
    ),
    "eltwise": ArrayFunction(
        lambda _, name, given: named("src", *_parameter_names(given)),
        lambda dst, terms, name, given: ops.Eltwise(name, terms[0], dst, *filled(terms[1:], given)),
        lambda rank, name, given: nodes.UnaryFunction(unary_name(name), given=given),
    ),
    "eltwise_backward": ArrayFunction(
        lambda _, name, given, from_dst: named(
            "diff_dst", "dst" if from_dst else "src", *_parameter_names(given)
        ),
        lambda dst, terms, name, given, from_dst: ops.EltwiseBackward(
            name,
            terms[0],
            terms[1],
            dst,
            *filled(terms[2:], given),
            from_dst=from_dst,
        ),
        lambda rank, name, given, from_dst: nodes.UnaryGradient(unary_name(name), from_dst, given=given),
    ),
    "binary": ArrayFunction(
        lambda *_: named("a", "b"),
        lambda dst, terms, name, overflow: ops.Binary(name, terms[0], terms[1], dst, overflow=overflow),
        lambda rank, name, overflow: ops.binary_node(name, overflow),
    ),
    "select": ArrayFunction(
        lambda _: named("condition", "a", "b"),
        lambda dst, terms: ops.Select(terms[0], terms[1], terms[2], dst),
        lambda rank: nodes.Where(),
    ),
    "quantize": _scaling("dst", functools.partial(nodes.Quantize, dtype=S8)),
    "dequantize": _scaling("src", nodes.Dequantize),
}


def reorder(
    src: TensorLike, layout: str | None = None, dtype: TypeName | None = None, *, out: Array | None = None
) -> Any:
    """Copy `src` to another layout (row-major by default), type or, with `out`, engine.

    >>> reorder(np.ones((2, 3, 4, 5), np.float32), "nhwc", "f16").strides
    (120, 2, 30, 6)
    """
    return run(("reorder", dtype, layout), (src,), out, generally)


def concat(
    srcs: Sequence[TensorLike],
    axis: int = 0,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Join `srcs`, which may differ in layout and type, along `axis`."""
    srcs = checked("concat", ops.checked_sources, srcs)
    return run(("concat", dtype, layout, axis, type(axis)), srcs, out, generally)


def sum(
    srcs: Sequence[TensorLike],
    scales: Sequence[TensorOrNumber] | Array | None = None,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Add `srcs`, each times its number in `scales`. They have one shape."""
    count = len(checked("sum", ops.checked_sources, srcs))
    operands = (*srcs, *(checked("sum", ops.sum_scales, scales, count) or ()))
    return run(("sum", dtype, layout, count, scales is not None), operands, out, generally)


def _parameters(function: str, name: str, alpha: Any, beta: Any) -> tuple[list[Any], tuple[bool, ...]]:
    """Those that count, and which they are."""
    pair = checked(function, parameters, name, alpha, beta)
    return [value for value in pair if value is not None], present(pair)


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
        return run(("eltwise", dtype, layout, name, (False, False)), (src,), out, generally)
    values, given = _parameters("eltwise", name, alpha, beta)
    return run(("eltwise", dtype, layout, name, given), (src, *values), out, generally)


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
    values, given = _parameters("eltwise_backward", name, alpha, beta)
    operands = diff_dst, dst if from_dst else src, *values
    return run(("eltwise_backward", dtype, layout, name, given, from_dst), operands, out, generally)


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
    return run(("binary", dtype, layout, name, overflow), (a, b), out, generally)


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
    return run(("select", dtype, layout), (condition, a, b), out, generally)


def _scaled(
    function: str, operands: tuple[Any, ...], axis: Any, block: Any, dtype: Any, layout: Any, out: Any
) -> Any:
    block = block_option(function, block)
    given = operands[:2] if operands[2] is None else operands
    return run((function, dtype, layout, axis, block, type(axis)), given, out, generally)


def quantize(
    src: TensorLike,
    scale: TensorOrNumber,
    zero_point: TensorOrNumber | None = None,
    *,
    dtype: TypeName | None = None,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`saturate(round(src / scale) + zero_point)`, in s8 by default.

    The scale is a scalar, a vector along `axis`, one value for each `block`, or an array that broadcasts.

    >>> quantize(np.array([0.25, 0.75, 100], np.float32), 0.5)
    array([  0,   2, 127], dtype=int8)
    """
    return _scaled("quantize", (src, scale, zero_point), axis, block, dtype, layout, out)


def dequantize(
    src: TensorLike,
    scale: TensorOrNumber,
    zero_point: TensorOrNumber | None = None,
    *,
    dtype: TypeName | None = None,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`(src - zero_point) * scale`, in f32 by default. The scale is as for `quantize`."""
    return _scaled("dequantize", (src, scale, zero_point), axis, block, dtype, layout, out)


for _function, _table in ((eltwise, UNARY), (binary, BINARY)):
    _listed = ", ".join(name + f" ({row.alias})" * bool(row.alias) for name, row in _table.items())
    _function.__doc__ = (
        f"{textwrap.dedent(f'    {_function.__doc__}')}\n{textwrap.fill(f'The names are {_listed}.', 100)}"
    )
