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
from ..primitives.graph.lookups import Range, Take
from ..primitives.graph.views import Broadcast, Key, Reshape, Roll, Slice, Steps, Tile, Transpose, Windows
from .arithmetic import Rule
from .terms import Builder, Operand, Term

_ALL = Steps()


def _dim(x: Term, dim: int) -> int:
    return dim % max(x.ndim, 1)


def _along(x: Term, dim: int, item: Any) -> Key:
    return (*[_ALL] * _dim(x, dim), item)


def _same(b: Builder, x: Term, *_: Any, **options: Any) -> Term:
    """The result's type and layout are given to it afterwards."""
    return x


def _reshape(b: Builder, x: Term, shape: Sequence[int]) -> Term:
    return b.add(Reshape(tuple(shape)), x)


def _permute(b: Builder, x: Term, dims: Sequence[int]) -> Term:
    return b.add(Transpose(tuple(_dim(x, dim) for dim in dims)), x)


def _transpose(b: Builder, x: Term, dim0: int = 0, dim1: int = -1) -> Term:
    swap = {_dim(x, dim0): dim1, _dim(x, dim1): dim0}
    return _permute(b, x, [swap.get(dim, dim) for dim in range(x.ndim)])


def _expand(b: Builder, x: Term, size: Sequence[int], implicit: bool = False) -> Term:
    return b.add(Broadcast(tuple(x.shape[d] if n < 0 else n for d, n in enumerate(size, -len(size)))), x)


def _squeeze(b: Builder, x: Term, dim: int | Sequence[int] | None = None) -> Term:
    dims = range(x.ndim) if dim is None else [_dim(x, d) for d in ([dim] if isinstance(dim, int) else dim)]
    return b.add(Slice(tuple(0 if d in dims and n == 1 else _ALL for d, n in enumerate(x.shape))), x)


def _slice(b: Builder, x: Term, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Term:
    return b.add(Slice(_along(x, dim, Steps(start, end, operator.index(step)))), x)


def _split_with_sizes(b: Builder, x: Term, sizes: Sequence[int], dim: int = 0) -> list[Term]:
    return [_slice(b, x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _split(b: Builder, x: Term, size: int, dim: int = 0) -> list[Term]:
    count = max(-(-x.shape[dim] // (size or 1)), 1)
    return [_slice(b, x, dim, n * size, (n + 1) * size) for n in range(count)]


def _select(b: Builder, x: Term, dim: int, index: int) -> Term:
    return b.add(Slice(_along(x, dim, index)), x)


def _unfold(b: Builder, x: Term, dim: int, size: int, step: int) -> Term:
    if not x.ndim:
        return _expand(b, x, [size])
    return _slice(b, b.add(Windows(_dim(x, dim), size), x), _dim(x, dim), step=step)


def _reinterpret(b: Builder, x: Term, dtype: Any) -> Term:
    if x.dtype.bits != b.types.result.bits:
        raise Unimplemented("the two types differ in size")
    return b.add(Reinterpret(dtype=b.types.result), x)


VIEWS: dict[Any, Rule] = {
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


def _number(b: Builder, bound: Any) -> Operand:
    """A size must not become a constant, which serves every shape. So it is read from a range."""
    return bound if isinstance(bound, float) or bound < 0 else _select(b, b.add(Range(bound + 1)), 0, bound)


def _arange(b: Builder, *bounds: Any, **options: Any) -> Term:
    """It is found in 64 bits, as PyTorch's is."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    floating = any(isinstance(bound, float) for bound in bounds)
    if any(isinstance(bound, Term) for bound in bounds) or (floating and not b.types.result.is_float):
        raise Unimplemented("a bound is a float that changes, or that would be truncated")
    if not floating and start >= 0 and end >= 0:
        first, stop = (start, end) if step > 0 else (0, start - end)
        counted = b.add(Range(max(start, end) + 1))
        if step < 0:
            counted = _slice(b, counted, 0, start, None, -1)
        return _slice(b, counted, 0, first, stop, abs(step))
    if floating:
        count, dtype = math.ceil((fixed(end) - fixed(start)) / fixed(step)), F64
    else:
        count, dtype = -((start - end) // step), S64
    distances = b.apply("mul", b.add(Range(count)), _number(b, step), dtype=dtype)
    return b.apply("add", distances, _number(b, start), dtype=dtype)


CONSTANTS: dict[str, Rule] = {
    "arange": _arange,
    "full": lambda b, size, value, **options: b.spread(value, size),
    "scalar_tensor": lambda b, value, **options: b.spread(value, ()),
}


def _cat(b: Builder, tensors: Sequence[Term], dim: int = 0) -> Term:
    """An empty vector may stand beside tensors of any rank."""
    rank = max(x.ndim for x in tensors)
    return b.add(Join(dim), *(b.cast(x, b.types.result) for x in tensors if x.ndim == rank))


def _flip(b: Builder, x: Term, dims: Sequence[int]) -> Term:
    turned = [_dim(x, dim) for dim in dims]
    return b.add(Slice(tuple(Steps(step=-1 if dim in turned else 1) for dim in range(x.ndim))), x)


def _roll(b: Builder, x: Term, shifts: Sequence[int], dims: Sequence[int] = ()) -> Term:
    rolled = x if dims else _reshape(b, x, [math.prod(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = b.add(Roll(_dim(rolled, dim), shift), rolled)
    return rolled if dims else _reshape(b, rolled, x.shape)


def _repeat(b: Builder, x: Term, repeats: Sequence[int]) -> Term:
    x = b.add(Slice((None,) * (len(repeats) - x.ndim)), x)
    for dim, count in enumerate(repeats):
        x = x if count == 1 else b.add(Tile(dim, count), x)
    return x


def _pad(b: Builder, x: Term, pad: Sequence[int], value: Operand = 0) -> Term:
    """The widths start at the last dimension, and a negative one crops."""
    widths = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (x.ndim - len(pad) // 2)][::-1]
    padded = b.add(Pad(tuple((max(low, 0), max(high, 0)) for low, high in widths)), x, b.cast(value, x.dtype))
    kept = tuple(Steps(max(-low, 0), high if high < 0 else None) for low, high in widths)
    return b.add(Slice(kept), padded)


def _assigned(b: Builder, x: Term, patch: Term, dim: int, item: Any) -> Term:
    return b.add(Overlay(_along(x, dim, item)), x, b.cast(patch, x.dtype))


def _index(b: Builder, x: Term, indices: Sequence[Term | None], from_end: bool = True) -> Term:
    """The indices' dimensions go where their axes were, if those are neighbours, and otherwise first."""
    axes = tuple(axis for axis, index in enumerate(indices) if index is not None)
    given = [index for index in indices if index is not None]
    if any(index.dtype.bits < 32 for index in given):
        raise Unimplemented("what a mask selects has no known length")
    return b.add(Take(axes, axes[0] * (axes[-1] - axes[0] < len(axes)), from_end=from_end), x, *given)


def _index_select(b: Builder, x: Term, dim: int, index: Term) -> Term:
    return _index(b, x, [*[None] * _dim(x, dim), _reshape(b, index, [math.prod(index.shape)])], False)


def _gather(b: Builder, x: Term, dim: int, index: Term, sparse_grad: bool = False) -> Term:
    places = [
        index if d == _dim(x, dim) else b.add(Slice((_ALL, *[None] * (x.ndim - d - 1))), b.add(Range(extent)))
        for d, extent in enumerate(index.shape or (1,))
    ]
    return _index(b, x, places, False)


COPIES: dict[str, Rule] = {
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
        b, x, patch, dim, Steps(start, end, operator.index(step))
    ),
}
