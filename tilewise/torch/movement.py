"""ATen's views, copies, lookups and constant tensors. An extent here may be a `Size`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ..memory.dtypes import F64, S64
from ..memory.errors import Unimplemented
from ..memory.symbolic import fixed
from ..primitives import ops
from ..primitives.graph.views import SliceItem
from ..primitives.ops.views import WHOLE_AXIS, key_on_axis
from .arithmetic import AtenRule
from .terms import AtenBuilder, AtenOperand, AtenValue


def _dim(x: AtenValue, dim: int) -> int:
    """Return a dimension counted from the front. PyTorch lets a tensor of rank 0 have a dimension 0."""
    return dim % max(x.ndim, 1)


def _same(b: AtenBuilder, x: AtenValue, *_: Any, **options: Any) -> AtenValue:
    """Return the operand itself. The result's type and layout are given to it afterwards."""
    return x


def _transpose(b: AtenBuilder, x: AtenValue, dim0: int = 0, dim1: int = -1) -> AtenValue:
    return ops.swap_axes(x, dim0, dim1) if x.ndim else ops.transpose(x, ())


def _expand(b: AtenBuilder, x: AtenValue, size: Sequence[int], implicit: bool = False) -> AtenValue:
    return ops.broadcast_to(x, [x.shape[d] if n < 0 else n for d, n in enumerate(size, -len(size))])


def _squeeze(b: AtenBuilder, x: AtenValue, dim: int | Sequence[int] | None = None) -> AtenValue:
    dims = range(x.ndim) if dim is None else [_dim(x, d) for d in ([dim] if isinstance(dim, int) else dim)]
    key = tuple(0 if d in dims and extent == 1 else WHOLE_AXIS for d, extent in enumerate(x.shape))
    return ops.strided_slice(x, key)


def _slice(
    b: AtenBuilder, x: AtenValue, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> AtenValue:
    return ops.slice_axis(x, dim, SliceItem(start, end, operator.index(step)))


def _split_with_sizes(b: AtenBuilder, x: AtenValue, sizes: Sequence[int], dim: int = 0) -> list[AtenValue]:
    return [_slice(b, x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _split(b: AtenBuilder, x: AtenValue, size: int, dim: int = 0) -> list[AtenValue]:
    count = max(-(-x.shape[dim] // (size or 1)), 1)
    return [_slice(b, x, dim, n * size, (n + 1) * size) for n in range(count)]


def _unfold(b: AtenBuilder, x: AtenValue, dim: int, size: int, step: int) -> AtenValue:
    if not x.ndim:
        return ops.broadcast_to(x, [size])
    return _slice(b, ops.sliding_windows(x, dim, size), _dim(x, dim), step=step)


def _reinterpret(b: AtenBuilder, x: AtenValue, dtype: Any) -> AtenValue:
    if x.dtype.bits != b.types.result.bits:
        raise Unimplemented("the two types differ in size")
    return ops.reinterpret(x, b.types.result)


VIEWS: dict[Any, AtenRule] = {
    **dict.fromkeys(("alias", "detach"), _same),
    **dict.fromkeys(("view.default", "_unsafe_view"), lambda b, x, shape: ops.reshape(x, shape)),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "expand": _expand,
    "getitem": lambda b, parts, index: parts[index],
    "permute": lambda b, x, dims: ops.transpose(x, [_dim(x, dim) for dim in dims]),
    "select": lambda b, x, dim, index: ops.slice_axis(x, dim, index),
    "slice": _slice,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "unbind": lambda b, x, dim=0: [ops.slice_axis(x, dim, n) for n in range(x.shape[dim])],
    "unfold": _unfold,
    "unsqueeze": lambda b, x, dim: ops.strided_slice(x, key_on_axis(dim % (x.ndim + 1), None)),
    "view.dtype": _reinterpret,
}


def _iota(b: AtenBuilder, count: int) -> AtenValue:
    return ops.iota(b.input_at(0), count)


def _number(b: AtenBuilder, bound: Any) -> AtenOperand:
    """Return a bound as an operand. A constant serves every shape, so a size is read from a range instead."""
    if isinstance(bound, float) or bound < 0:
        return bound
    return ops.slice_axis(_iota(b, bound + 1), 0, bound)


def _arange(b: AtenBuilder, *bounds: Any, **options: Any) -> AtenValue:
    """Return a range, which is computed in 64 bits as PyTorch's is."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    floating = any(isinstance(bound, float) for bound in bounds)
    if any(isinstance(bound, AtenValue) for bound in bounds) or (floating and not b.types.result.is_float):
        raise Unimplemented("a bound is a float that changes, or that would be truncated")
    if not floating and start >= 0 and end >= 0:
        first, stop = (start, end) if step > 0 else (0, start - end)
        counted = _iota(b, max(start, end) + 1)
        if step < 0:
            counted = _slice(b, counted, 0, start, None, -1)
        return _slice(b, counted, 0, first, stop, abs(step))
    if floating:
        count, dtype = math.ceil((fixed(end) - fixed(start)) / fixed(step)), F64
    else:
        count, dtype = -((start - end) // step), S64
    distances = b.apply("mul", _iota(b, count), _number(b, step), dtype=dtype)
    return b.apply("add", distances, _number(b, start), dtype=dtype)


CONSTANTS: dict[str, AtenRule] = {
    "arange": _arange,
    "full": lambda b, size, value, **options: b.spread(value, size),
    "scalar_tensor": lambda b, value, **options: b.spread(value, ()),
}


def _cat(b: AtenBuilder, tensors: Sequence[AtenValue], dim: int = 0) -> AtenValue:
    """Join tensors. An empty vector may stand beside those of any rank."""
    rank = max(x.ndim for x in tensors)
    return ops.concat([b.cast(x, b.types.result) for x in tensors if x.ndim == rank], dim)


def _pad(b: AtenBuilder, x: AtenValue, pad: Sequence[int], value: AtenOperand = 0) -> AtenValue:
    """Pad with a constant. PyTorch lists the widths from the last dimension."""
    widths = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (x.ndim - len(pad) // 2)]
    return ops.pad(x, widths[::-1], b.cast(value, x.dtype))


def _scatter(b: AtenBuilder, x: AtenValue, patch: AtenValue, dim: int, item: Any) -> AtenValue:
    return ops.overlay(x, key_on_axis(_dim(x, dim), item), b.cast(patch, x.dtype))


def _checked_indices(index: AtenValue) -> AtenValue:
    if index.dtype.bits < 32:
        raise Unimplemented("what a mask selects has no known length")
    return index


def _index(b: AtenBuilder, x: AtenValue, indices: Sequence[AtenValue | None]) -> AtenValue:
    """Index by tensors. Their dimensions go where their axes were if those are neighbours, or else first."""
    by_axis = {axis: _checked_indices(index) for axis, index in enumerate(indices) if index is not None}
    are_neighbours = max(by_axis) - min(by_axis) < len(by_axis)
    return ops.gather(x, by_axis, min(by_axis) if are_neighbours else 0)


def _index_select(b: AtenBuilder, x: AtenValue, dim: int, index: AtenValue) -> AtenValue:
    return ops.take(x, ops.reshape(index, [math.prod(index.shape)]), dim, from_end=False)


def _gather(b: AtenBuilder, x: AtenValue, dim: int, index: AtenValue, sparse_grad: bool = False) -> AtenValue:
    return ops.take_along_axis(x, index, _dim(x, dim), index.shape or (1,), from_end=False)


COPIES: dict[str, AtenRule] = {
    **dict.fromkeys(("clone", "_to_copy", "prims.convert_element_type"), _same),
    **dict.fromkeys(("copy", "copy_"), lambda b, x, source, non_blocking=False: b.spread(source, x.shape)),
    **dict.fromkeys(("index.Tensor", "_unsafe_index"), _index),
    **dict.fromkeys(("fill", "full_like"), lambda b, x, value, **options: b.spread(value, x.shape)),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "embedding": lambda b, weight, indices, *_: ops.take(weight, _checked_indices(indices), from_end=False),
    "flip": lambda b, x, dims: ops.flip(x, [_dim(x, dim) for dim in dims]),
    "gather": _gather,
    "index_select": _index_select,
    "repeat": lambda b, x, repeats: ops.tile(x, repeats),
    "roll": lambda b, x, shifts, dims=(): ops.roll(x, shifts, dims or None),
    "select_scatter": _scatter,
    "slice_scatter": lambda b, x, patch, dim=0, start=None, end=None, step=1: _scatter(
        b, x, patch, dim, SliceItem(start, end, operator.index(step))
    ),
}
