"""The rules for ATen's views, constant tensors, copies and lookups. `rules.py` says what a rule is.

Any extent or size here may be a symbolic `Size`, so each comparison of one becomes a guard of a recipe.
PyTorch knows nothing of those guards, so no rule may decline for an extent.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ..memory.dtypes import F64, S64
from ..memory.errors import Unimplemented
from ..memory.symbolic import with_fixed_sizes
from ..primitives import ops
from ..primitives.graph.views import SliceItem
from ..primitives.ops.views import WHOLE_AXIS, key_on_axis
from .builder import AtenBuilder, AtenOperand, AtenRule, AtenValue


def from_front(x: AtenValue, dim: int) -> int:
    """Return a dimension counted from the front. PyTorch lets a tensor of rank 0 have a dimension 0."""
    return dim % max(x.ndim, 1)


def _identity(builder: AtenBuilder, x: AtenValue, *_: Any, **options: Any) -> AtenValue:
    """Return the operand itself. The result's type and layout are given to it afterwards."""
    return x


def _transpose(builder: AtenBuilder, x: AtenValue, dim0: int = 0, dim1: int = -1) -> AtenValue:
    return ops.swap_axes(x, dim0, dim1) if x.ndim else ops.transpose(x, ())


def _expand(builder: AtenBuilder, x: AtenValue, size: Sequence[int], implicit: bool = False) -> AtenValue:
    """Broadcast to a shape, in which -1 keeps an extent. The two shapes are aligned at their ends."""
    shape = [x.shape[dim] if extent < 0 else extent for dim, extent in enumerate(size, start=-len(size))]
    return ops.broadcast_to(x, shape)


def _squeeze(builder: AtenBuilder, x: AtenValue, dim: int | Sequence[int] | None = None) -> AtenValue:
    if dim is None:
        dim = range(x.ndim)
    elif isinstance(dim, int):
        dim = [dim]
    axes = [from_front(x, axis) for axis in dim]
    key = tuple(0 if axis in axes and extent == 1 else WHOLE_AXIS for axis, extent in enumerate(x.shape))
    return ops.strided_slice(x, key)


def _slice(
    builder: AtenBuilder, x: AtenValue, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> AtenValue:
    return ops.slice_axis(x, dim, SliceItem(start, end, operator.index(step)))


def _split_with_sizes(
    builder: AtenBuilder, x: AtenValue, sizes: Sequence[int], dim: int = 0
) -> list[AtenValue]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [_slice(builder, x, dim, start, end) for start, end in itertools.pairwise(bounds)]


def _split(builder: AtenBuilder, x: AtenValue, size: int, dim: int = 0) -> list[AtenValue]:
    """Cut into pieces of `size`, of which the last may be shorter. An empty axis gives one empty piece."""
    count = max(-(-x.shape[dim] // (size or 1)), 1)
    return [_slice(builder, x, dim, n * size, (n + 1) * size) for n in range(count)]


def _unfold(builder: AtenBuilder, x: AtenValue, dim: int, size: int, step: int) -> AtenValue:
    if not x.ndim:
        return ops.broadcast_to(x, [size])
    return _slice(builder, ops.sliding_windows(x, dim, size), from_front(x, dim), step=step)


def _reinterpret(builder: AtenBuilder, x: AtenValue, dtype: Any) -> AtenValue:
    if x.dtype.bits != builder.types.result.bits:
        raise Unimplemented("the two types differ in size")
    return ops.reinterpret(x, builder.types.result)


# The operations whose results share memory with their operand in PyTorch.
VIEWS: dict[str, AtenRule] = {
    **dict.fromkeys(("alias", "detach"), _identity),
    **dict.fromkeys(("view.default", "_unsafe_view"), lambda builder, x, shape: ops.reshape(x, shape)),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "expand": _expand,
    "getitem": lambda builder, pieces, index: pieces[index],
    "permute": lambda builder, x, dims: ops.transpose(x, [from_front(x, dim) for dim in dims]),
    "select": lambda builder, x, dim, index: ops.slice_axis(x, dim, index),
    "slice": _slice,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "unbind": lambda builder, x, dim=0: [ops.slice_axis(x, dim, n) for n in range(x.shape[dim])],
    "unfold": _unfold,
    "unsqueeze": lambda builder, x, dim: ops.strided_slice(x, key_on_axis(dim % (x.ndim + 1), None)),
    "view.dtype": _reinterpret,
}


def _iota(builder: AtenBuilder, count: int) -> AtenValue:
    """Return the integers from 0 to `count` - 1."""
    return ops.iota(builder.input_at(0), count)


def _bound_as_operand(builder: AtenBuilder, bound: Any) -> AtenOperand:
    """Return the start or the step of a range as an operand of arithmetic.

    A region's constants are the same for every shape, so they cannot hold a size. Any integer that may be one
    is read from a range instead: `n` is element `n` of `iota(n + 1)`.
    """
    if isinstance(bound, float) or bound < 0:
        return bound
    return ops.slice_axis(_iota(builder, bound + 1), 0, bound)


def _sliced_range(builder: AtenBuilder, start: int, end: int, step: int) -> AtenValue:
    """Return a range between integers that are not negative, as a slice of an iota.

    `arange(7, 2, -2)` is `iota(8)[7::-1][0:5:2]`.
    """
    first, stop = (start, end) if step > 0 else (0, start - end)
    integers = _iota(builder, max(start, end) + 1)
    if step < 0:
        integers = _slice(builder, integers, 0, start, None, -1)
    return _slice(builder, integers, 0, first, stop, abs(step))


def _arange(builder: AtenBuilder, *bounds: Any, **options: Any) -> AtenValue:
    """Return a range, which is computed in 64 bits as PyTorch's is."""
    if len(bounds) == 1:
        start, end, step = 0, bounds[0], 1
    elif len(bounds) == 2:
        start, end, step = bounds[0], bounds[1], 1
    else:
        start, end, step = bounds
    has_float = any(isinstance(bound, float) for bound in bounds)
    has_run_time_number = any(isinstance(bound, AtenValue) for bound in bounds)
    if has_run_time_number or (has_float and not builder.types.result.is_float):
        raise Unimplemented("a bound is a float that changes, or that would be truncated")
    if not has_float and start >= 0 and end >= 0:
        return _sliced_range(builder, start, end, step)
    if has_float:
        count, dtype = (
            math.ceil((with_fixed_sizes(end) - with_fixed_sizes(start)) / with_fixed_sizes(step)),
            F64,
        )
    else:
        count, dtype = -((start - end) // step), S64
    distances = builder.apply("mul", _iota(builder, count), _bound_as_operand(builder, step), dtype=dtype)
    return builder.apply("add", distances, _bound_as_operand(builder, start), dtype=dtype)


# The operations that read no tensor.
CONSTANTS: dict[str, AtenRule] = {
    "arange": _arange,
    "full": lambda builder, size, value, **options: builder.broadcast(value, size),
    "scalar_tensor": lambda builder, value, **options: builder.broadcast(value, ()),
}


def _cat(builder: AtenBuilder, tensors: Sequence[AtenValue], dim: int = 0) -> AtenValue:
    """Join tensors. An empty vector may stand beside those of any rank."""
    rank = max(x.ndim for x in tensors)
    return ops.concat([builder.cast(x, builder.types.result) for x in tensors if x.ndim == rank], dim)


def _pad(builder: AtenBuilder, x: AtenValue, pad: Sequence[int], value: AtenOperand = 0) -> AtenValue:
    """Pad with a constant. PyTorch lists the widths from the last dimension."""
    widths = list(zip(pad[::2], pad[1::2], strict=True))
    widths += [(0, 0)] * (x.ndim - len(widths))
    return ops.pad(x, widths[::-1], builder.cast(value, x.dtype))


def _scatter(builder: AtenBuilder, x: AtenValue, patch: AtenValue, dim: int, item: Any) -> AtenValue:
    """Return `x` with a patch in place of what an index or a slice selects along one dimension."""
    return ops.overlay(x, key_on_axis(from_front(x, dim), item), builder.cast(patch, x.dtype))


def _slice_scatter(
    builder: AtenBuilder,
    x: AtenValue,
    patch: AtenValue,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> AtenValue:
    return _scatter(builder, x, patch, dim, SliceItem(start, end, operator.index(step)))


def _integer_indices(index: AtenValue) -> AtenValue:
    """Return a tensor of indices, or refuse a mask. PyTorch takes bool and uint8 for masks."""
    if index.dtype.bits < 32:
        raise Unimplemented("what a mask selects has no known length")
    return index


def tensor_indices(indices: Sequence[AtenValue | None]) -> tuple[dict[int, AtenValue], int]:
    """Return the tensor that indexes each axis, and the place of their dimensions among the other axes.

    That is where their axes were if those are neighbours, and else first.
    """
    by_axis = {axis: _integer_indices(index) for axis, index in enumerate(indices) if index is not None}
    are_neighbours = max(by_axis) - min(by_axis) < len(by_axis)
    return by_axis, min(by_axis) if are_neighbours else 0


def _index(builder: AtenBuilder, x: AtenValue, indices: Sequence[AtenValue | None]) -> AtenValue:
    return ops.gather(x, *tensor_indices(indices))


def _index_select(builder: AtenBuilder, x: AtenValue, dim: int, index: AtenValue) -> AtenValue:
    return ops.take(x, ops.reshape(index, [math.prod(index.shape)]), dim, from_end=False)


def _gather(
    builder: AtenBuilder, x: AtenValue, dim: int, index: AtenValue, sparse_grad: bool = False
) -> AtenValue:
    return ops.take_along_axis(x, index, from_front(x, dim), index.shape or (1,), from_end=False)


def _embedding(builder: AtenBuilder, weight: AtenValue, indices: AtenValue, *_: Any) -> AtenValue:
    """Look rows up. The other arguments concern only the gradient."""
    return ops.take(weight, _integer_indices(indices), from_end=False)


def _copy(builder: AtenBuilder, x: AtenValue, source: AtenOperand, non_blocking: bool = False) -> AtenValue:
    return builder.broadcast(source, x.shape)


def _fill(builder: AtenBuilder, x: AtenValue, value: AtenOperand, **options: Any) -> AtenValue:
    return builder.broadcast(value, x.shape)


# The operations that give the same elements in the type and the layout of their traced result.
CONVERSIONS = "clone", "_to_copy", "prims.convert_element_type"
# The operations that move or convert elements into a new tensor.
COPIES: dict[str, AtenRule] = {
    **dict.fromkeys(CONVERSIONS, _identity),
    **dict.fromkeys(("index.Tensor", "_unsafe_index"), _index),
    **dict.fromkeys(("fill", "full_like"), _fill),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "copy": _copy,
    "embedding": _embedding,
    "flip": lambda builder, x, dims: ops.flip(x, [from_front(x, dim) for dim in dims]),
    "gather": _gather,
    "index_select": _index_select,
    "repeat": lambda builder, x, repeats: ops.tile(x, repeats),
    "roll": lambda builder, x, shifts, dims=(): ops.roll(x, shifts, dims or None),
    "select_scatter": _scatter,
    "slice_scatter": _slice_scatter,
}
