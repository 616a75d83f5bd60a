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
from ..primitives.graph.casts import Reinterpret
from ..primitives.graph.joins import Join, Overlay, Pad
from ..primitives.graph.lookups import Iota, Take
from ..primitives.graph.views import (
    Broadcast,
    Key,
    Reshape,
    Roll,
    Slice,
    SliceItem,
    TileView,
    Transpose,
    Windows,
)
from .arithmetic import AtenRule
from .terms import AtenBuilder, AtenOperand, AtenValue

_ALL = SliceItem()


def _dim(x: AtenValue, dim: int) -> int:
    return dim % max(x.ndim, 1)


def _along(x: AtenValue, dim: int, item: Any) -> Key:
    return (*[_ALL] * _dim(x, dim), item)


def _same(b: AtenBuilder, x: AtenValue, *_: Any, **options: Any) -> AtenValue:
    """The result's type and layout are given to it afterwards."""
    return x


def _reshape(b: AtenBuilder, x: AtenValue, shape: Sequence[int]) -> AtenValue:
    return b.add(Reshape(tuple(shape)), x)


def _permute(b: AtenBuilder, x: AtenValue, dims: Sequence[int]) -> AtenValue:
    return b.add(Transpose(tuple(_dim(x, dim) for dim in dims)), x)


def _transpose(b: AtenBuilder, x: AtenValue, dim0: int = 0, dim1: int = -1) -> AtenValue:
    swap = {_dim(x, dim0): dim1, _dim(x, dim1): dim0}
    return _permute(b, x, [swap.get(dim, dim) for dim in range(x.ndim)])


def _expand(b: AtenBuilder, x: AtenValue, size: Sequence[int], implicit: bool = False) -> AtenValue:
    return b.add(Broadcast(tuple(x.shape[d] if n < 0 else n for d, n in enumerate(size, -len(size)))), x)


def _squeeze(b: AtenBuilder, x: AtenValue, dim: int | Sequence[int] | None = None) -> AtenValue:
    dims = range(x.ndim) if dim is None else [_dim(x, d) for d in ([dim] if isinstance(dim, int) else dim)]
    return b.add(Slice(tuple(0 if d in dims and n == 1 else _ALL for d, n in enumerate(x.shape))), x)


def _slice(
    b: AtenBuilder, x: AtenValue, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> AtenValue:
    return b.add(Slice(_along(x, dim, SliceItem(start, end, operator.index(step)))), x)


def _split_with_sizes(b: AtenBuilder, x: AtenValue, sizes: Sequence[int], dim: int = 0) -> list[AtenValue]:
    return [_slice(b, x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _split(b: AtenBuilder, x: AtenValue, size: int, dim: int = 0) -> list[AtenValue]:
    count = max(-(-x.shape[dim] // (size or 1)), 1)
    return [_slice(b, x, dim, n * size, (n + 1) * size) for n in range(count)]


def _select(b: AtenBuilder, x: AtenValue, dim: int, index: int) -> AtenValue:
    return b.add(Slice(_along(x, dim, index)), x)


def _unfold(b: AtenBuilder, x: AtenValue, dim: int, size: int, step: int) -> AtenValue:
    if not x.ndim:
        return _expand(b, x, [size])
    return _slice(b, b.add(Windows(_dim(x, dim), size), x), _dim(x, dim), step=step)


def _reinterpret(b: AtenBuilder, x: AtenValue, dtype: Any) -> AtenValue:
    if x.dtype.bits != b.types.result.bits:
        raise Unimplemented("the two types differ in size")
    return b.add(Reinterpret(dtype=b.types.result), x)


VIEWS: dict[Any, AtenRule] = {
    **dict.fromkeys(("alias", "detach"), _same),
    **dict.fromkeys(("view.default", "_unsafe_view"), _reshape),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "expand": _expand,
    "getitem": lambda b, parts, index: parts[index],
    "permute": _permute,
    "select": _select,
    "slice": _slice,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "unbind": lambda b, x, dim=0: [_select(b, x, dim, n) for n in range(x.shape[dim])],
    "unfold": _unfold,
    "unsqueeze": lambda b, x, dim: b.add(Slice((*[_ALL] * (dim % (x.ndim + 1)), None)), x),
    "view.dtype": _reinterpret,
}


def _number(b: AtenBuilder, bound: Any) -> AtenOperand:
    """A size must not become a constant, which serves every shape. So it is read from a range."""
    return bound if isinstance(bound, float) or bound < 0 else _select(b, b.add(Iota(bound + 1)), 0, bound)


def _arange(b: AtenBuilder, *bounds: Any, **options: Any) -> AtenValue:
    """It is found in 64 bits, as PyTorch's is."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    floating = any(isinstance(bound, float) for bound in bounds)
    if any(isinstance(bound, AtenValue) for bound in bounds) or (floating and not b.types.result.is_float):
        raise Unimplemented("a bound is a float that changes, or that would be truncated")
    if not floating and start >= 0 and end >= 0:
        first, stop = (start, end) if step > 0 else (0, start - end)
        counted = b.add(Iota(max(start, end) + 1))
        if step < 0:
            counted = _slice(b, counted, 0, start, None, -1)
        return _slice(b, counted, 0, first, stop, abs(step))
    if floating:
        count, dtype = math.ceil((fixed(end) - fixed(start)) / fixed(step)), F64
    else:
        count, dtype = -((start - end) // step), S64
    distances = b.apply("mul", b.add(Iota(count)), _number(b, step), dtype=dtype)
    return b.apply("add", distances, _number(b, start), dtype=dtype)


CONSTANTS: dict[str, AtenRule] = {
    "arange": _arange,
    "full": lambda b, size, value, **options: b.spread(value, size),
    "scalar_tensor": lambda b, value, **options: b.spread(value, ()),
}


def _cat(b: AtenBuilder, tensors: Sequence[AtenValue], dim: int = 0) -> AtenValue:
    """An empty vector may stand beside tensors of any rank."""
    rank = max(x.ndim for x in tensors)
    return b.add(Join(dim), *(b.cast(x, b.types.result) for x in tensors if x.ndim == rank))


def _flip(b: AtenBuilder, x: AtenValue, dims: Sequence[int]) -> AtenValue:
    turned = [_dim(x, dim) for dim in dims]
    return b.add(Slice(tuple(SliceItem(step=-1 if dim in turned else 1) for dim in range(x.ndim))), x)


def _roll(b: AtenBuilder, x: AtenValue, shifts: Sequence[int], dims: Sequence[int] = ()) -> AtenValue:
    rolled = x if dims else _reshape(b, x, [math.prod(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = b.add(Roll(_dim(rolled, dim), shift), rolled)
    return rolled if dims else _reshape(b, rolled, x.shape)


def _repeat(b: AtenBuilder, x: AtenValue, repeats: Sequence[int]) -> AtenValue:
    x = b.add(Slice((None,) * (len(repeats) - x.ndim)), x)
    for dim, count in enumerate(repeats):
        x = x if count == 1 else b.add(TileView(dim, count), x)
    return x


def _pad(b: AtenBuilder, x: AtenValue, pad: Sequence[int], value: AtenOperand = 0) -> AtenValue:
    """The widths start at the last dimension, and a negative one crops."""
    widths = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (x.ndim - len(pad) // 2)][::-1]
    padded = b.add(Pad(tuple((max(low, 0), max(high, 0)) for low, high in widths)), x, b.cast(value, x.dtype))
    kept = tuple(SliceItem(max(-low, 0), high if high < 0 else None) for low, high in widths)
    return b.add(Slice(kept), padded)


def _assigned(b: AtenBuilder, x: AtenValue, patch: AtenValue, dim: int, item: Any) -> AtenValue:
    return b.add(Overlay(_along(x, dim, item)), x, b.cast(patch, x.dtype))


def _index(
    b: AtenBuilder, x: AtenValue, indices: Sequence[AtenValue | None], from_end: bool = True
) -> AtenValue:
    """The indices' dimensions go where their axes were, if those are neighbours, and otherwise first."""
    axes = tuple(axis for axis, index in enumerate(indices) if index is not None)
    given = [index for index in indices if index is not None]
    if any(index.dtype.bits < 32 for index in given):
        raise Unimplemented("what a mask selects has no known length")
    return b.add(Take(axes, axes[0] * (axes[-1] - axes[0] < len(axes)), from_end=from_end), x, *given)


def _index_select(b: AtenBuilder, x: AtenValue, dim: int, index: AtenValue) -> AtenValue:
    return _index(b, x, [*[None] * _dim(x, dim), _reshape(b, index, [math.prod(index.shape)])], False)


def _gather(b: AtenBuilder, x: AtenValue, dim: int, index: AtenValue, sparse_grad: bool = False) -> AtenValue:
    places = [
        index if d == _dim(x, dim) else b.add(Slice((_ALL, *[None] * (x.ndim - d - 1))), b.add(Iota(extent)))
        for d, extent in enumerate(index.shape or (1,))
    ]
    return _index(b, x, places, False)


COPIES: dict[str, AtenRule] = {
    **dict.fromkeys(("clone", "_to_copy", "prims.convert_element_type"), _same),
    **dict.fromkeys(("copy", "copy_"), lambda b, x, source, non_blocking=False: b.spread(source, x.shape)),
    **dict.fromkeys(("index.Tensor", "_unsafe_index"), _index),
    **dict.fromkeys(("fill", "full_like"), lambda b, x, value, **options: b.spread(value, x.shape)),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "embedding": lambda b, weight, indices, *_: _index(b, weight, [indices], False),
    "flip": _flip,
    "gather": _gather,
    "index_select": _index_select,
    "repeat": _repeat,
    "roll": _roll,
    "select_scatter": _assigned,
    "slice_scatter": lambda b, x, patch, dim=0, start=None, end=None, step=1: _assigned(
        b, x, patch, dim, SliceItem(start, end, operator.index(step))
    ),
}
