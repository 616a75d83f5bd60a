"""The rules for ATen's scatters, and for the gradient of an embedding. `rules.py` says what a rule is.

On a GPU, eager PyTorch promises no order among equal indices, and these rules use that freedom. The gradient
of an embedding is the exception, as eager's has the same bits on every run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..memory.dtypes import BOOL, S64
from ..memory.errors import Unimplemented
from ..primitives import ops
from ..primitives.graph.views import SliceItem
from ..primitives.ops.lookups import indices_along_axis
from .builder import AtenBuilder, AtenOperand, AtenRule, AtenValue
from .movement import from_front, tensor_indices

_REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min"}  # our name for each `reduce=`


def _written(
    builder: AtenBuilder,
    name: str,
    x: AtenValue,
    indices: Mapping[int, AtenValue],
    place: int,
    src: AtenOperand,
    from_end: bool = False,
) -> AtenValue:
    """Return `x` after a scatter that does "set", "sum", "min" or "max"."""
    if not x.ndim or (name != "set" and x.dtype is BOOL):
        raise Unimplemented("it writes to a tensor of rank 0, or combines bools")
    if name == "sum" and not x.dtype.is_float:
        name = "wrapping_sum"
    elif name in ("set", "sum"):
        name = f"racing_{name}"
    return ops.scatter_into(name, x, indices, place, builder.cast(src, x.dtype), from_end=from_end)


def _index_put(
    builder: AtenBuilder,
    x: AtenValue,
    indices: Sequence[AtenValue | None],
    values: AtenValue,
    accumulate: bool = False,
) -> AtenValue:
    by_axis, place = tensor_indices(indices)
    return _written(builder, "sum" if accumulate else "set", x, by_axis, place, values, from_end=True)


def _written_along(
    builder: AtenBuilder,
    name: str,
    x: AtenValue,
    dim: int,
    index: AtenValue,
    src: AtenOperand,
    from_end: bool = False,
) -> AtenValue:
    """Return `x` after a scatter of whole slices, which is the inverse of `index_select`."""
    axis, vector = from_front(x, dim), ops.reshape(index, [math.prod(index.shape)])
    return _written(builder, name, x, {axis: vector}, axis, src, from_end)


def _index_copy(builder: AtenBuilder, x: AtenValue, dim: int, index: AtenValue, src: AtenValue) -> AtenValue:
    return _written_along(builder, "set", x, dim, index, src)


def _index_fill(
    builder: AtenBuilder, x: AtenValue, dim: int, index: AtenValue, value: AtenOperand
) -> AtenValue:
    return _written_along(builder, "set", x, dim, index, value, from_end=True)


def _index_add(
    builder: AtenBuilder, x: AtenValue, dim: int, index: AtenValue, src: AtenValue, alpha: AtenOperand = 1
) -> AtenValue:
    if type(alpha) is not int or alpha != 1:
        src = builder.apply("mul", src, alpha)
    return _written_along(builder, "sum", x, dim, index, src)


def _scatter(
    builder: AtenBuilder, x: AtenValue, dim: int, index: AtenValue, src: AtenOperand, name: str = "set"
) -> AtenValue:
    """Return `x` after the inverse of `gather`. `src` may be larger than `index` along any dimension."""
    if index.ndim != x.ndim:
        raise Unimplemented("the ranks of the tensor and of its index differ")
    if isinstance(src, AtenValue) and src.ndim:
        src = ops.strided_slice(src, tuple(SliceItem(0, extent) for extent in index.shape))
    return _written(builder, name, x, indices_along_axis(index, from_front(x, dim), index.shape), 0, src)


def _scatter_reduce(
    builder: AtenBuilder,
    x: AtenValue,
    dim: int,
    index: AtenValue,
    src: AtenValue,
    reduce: str = "sum",
    include_self: bool = True,
) -> AtenValue:
    if reduce not in _REDUCTIONS:
        raise Unimplemented(f"no scatter takes a {reduce}")
    if not include_self:
        # A sum starts from 0. A minimum or a maximum may start from any one of its own terms.
        x = _scatter(builder, x, dim, index, 0 if reduce == "sum" else src)
    return _scatter(builder, x, dim, index, src, _REDUCTIONS[reduce])


def _embedding_backward(
    builder: AtenBuilder,
    gradient: AtenValue,
    indices: AtenValue,
    row_count: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> AtenValue:
    """Sum the gradients of each row. The padding row's go to an index out of range, and so are left out."""
    if scale_grad_by_freq:
        raise Unimplemented("it scales by the frequency of each index")
    rows = builder.select(builder.apply("eq", indices, padding_idx, dtype=S64), -1, indices, S64)
    zeros = builder.broadcast(0, [row_count, gradient.shape[-1]])
    return ops.scatter_into("ordered_sum", zeros, {0: rows}, 0, gradient, from_end=False, checks=False)


# The operations that give their first argument with some elements changed.
SCATTERS: dict[str, AtenRule] = {
    **dict.fromkeys(("index_fill.int_Scalar", "index_fill.int_Tensor"), _index_fill),
    **dict.fromkeys(("scatter.src", "scatter.value"), _scatter),
    **dict.fromkeys(("scatter_add.default", "scatter_reduce.two"), _scatter_reduce),
    "index_add.default": _index_add,
    "index_copy.default": _index_copy,
    "index_put.default": _index_put,
}
SCATTERS_IN_PLACE = {name.replace(".", "_."): rule for name, rule in SCATTERS.items()}
SCATTERS["_unsafe_index_put"] = _index_put  # It has no form in place.
LOOKUP_GRADIENTS: dict[str, AtenRule] = {"embedding_dense_backward": _embedding_backward}
