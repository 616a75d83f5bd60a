"""Pooling and resampling, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...memory.checks import MAX_SIZE, integer, integers
from ...memory.dtypes import DataType
from ...memory.errors import InvalidArguments
from ..graph.node import Node, Template, ValueInfo
from ..graph.spatial import PoolNode, ResampleNode, SpatialGradient
from ..scalar.filters import FILTERS, Filter
from ..scalar.pooling import PoolAxis
from .gradient_shapes import gradient_type
from .gradients import with_gradient
from .reductions import checked_flag
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T

POOLS = ("max", "mean")
PerAxis = int | Sequence[int]  # one number for all the axes, or one for each
Padding = int | Sequence[int | Sequence[int]]  # likewise, where an axis may have a (before, after) pair
_MAX_OPTION = (1 << 31) - 1


def _extents(value: Any, name: str, limit: int) -> tuple[int, ...]:
    """Return a user's tuple of extents for the last axes. An integer stands for a tuple of one."""
    extents = integers(value, name) if hasattr(value, "__len__") else (integer(value, name),)
    if not extents or not all(1 <= extent <= limit for extent in extents):
        raise InvalidArguments(f"{name} must have at least one number, each from 1 to {limit}, not {value!r}")
    return extents


def _for_each_axis(value: Any, name: str, rank: int) -> list[Any]:
    if not hasattr(value, "__len__"):
        return [value] * rank
    if len(value) != rank:
        raise InvalidArguments(
            f"{name} must be a number, or have an entry for each of {rank} axes, not {value!r}"
        )
    return list(value)


def _padding_pair(entry: Any) -> tuple[int, ...]:
    pair = integers(_for_each_axis(entry, "an axis's padding", 2), "padding")
    if not (0 <= pair[0] <= _MAX_OPTION and abs(pair[1]) <= _MAX_OPTION):
        raise InvalidArguments(
            f"padding must be from 0 to {_MAX_OPTION}, or negative after an axis, not {entry!r}"
        )
    return pair


def pool_node(
    name: object,
    window: object,
    stride: object,
    padding: object,
    dilation: object,
    ceil_mode: object,
    count_padding: object,
) -> PoolNode:
    """Validate the options of a pool, and return its node."""
    if not isinstance(name, str) or name not in POOLS:
        raise InvalidArguments(f"unknown pool {name!r}; the pools are {' '.join(POOLS)}")
    sizes = _extents(window, "window", _MAX_OPTION)
    rank = len(sizes)
    strides = (
        sizes if stride is None else _extents(_for_each_axis(stride, "stride", rank), "stride", _MAX_OPTION)
    )
    dilations = _extents(_for_each_axis(dilation, "dilation", rank), "dilation", _MAX_OPTION)
    befores, afters = zip(*map(_padding_pair, _for_each_axis(padding, "padding", rank)), strict=True)
    if checked_flag(ceil_mode, "ceil_mode") and min(afters) < 0:
        raise InvalidArguments(
            "ceil_mode keeps the last elements, and a negative padding drops them; pass one"
        )
    windows = tuple(map(PoolAxis, sizes, strides, befores, afters, dilations))
    return PoolNode(name, windows, bool(ceil_mode), checked_flag(count_padding, "count_padding"))


def resample_node(size: object, method: object, antialias: object, axes: object) -> ResampleNode:
    """Validate the options of a resampling, and return its node."""
    if not isinstance(method, str) or method not in FILTERS:
        raise InvalidArguments(f"unknown method {method!r}; the methods are {' '.join(FILTERS)}")
    antialias = checked_flag(antialias, "antialias")
    if antialias and method == "nearest":
        raise InvalidArguments("antialias needs a method other than nearest, which mixes no elements")
    sizes = _extents(size, "size", MAX_SIZE)
    if axes is None:
        axes = range(-len(sizes), 0)
    dims = integers(axes, "axes") if hasattr(axes, "__len__") else (integer(axes, "axes"),)
    if len(dims) != len(sizes):
        raise InvalidArguments(f"size {sizes} must have one number for each of the axes {dims}")
    return ResampleNode(sizes, dims, Filter(method, antialias))


def _gradient_node(
    diff_dst: ValueInfo, src: ValueInfo, forward: PoolNode | ResampleNode, dtype: DataType
) -> Node:
    return SpatialGradient(forward, src.shape, min_compute_type=dtype)


def _source_gradient(forward: PoolNode | ResampleNode, diff_dst: T, src: T) -> dict[str, T]:
    dtype = gradient_type(src)
    if isinstance(forward, PoolNode) and forward.name == "max":
        return {"src": src.add_node(SpatialGradient(forward, min_compute_type=dtype), diff_dst, src)}
    return {"src": src.add_node(Template(_gradient_node, (forward, dtype)), diff_dst, src)}


def _pool_gradient(diff_dst: T, dst: T, src: T, **options: Any) -> dict[str, T]:
    return _source_gradient(pool_node(**options), diff_dst, src)


def _resample_gradient(diff_dst: T, dst: T, src: T, **options: Any) -> dict[str, T]:
    return _source_gradient(resample_node(**options), diff_dst, src)


@with_gradient(_pool_gradient)
def pool(
    name: str,
    src: T,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Return the "max" or the "mean" of each window of the last axes."""
    return wanted.add(pool_node(name, window, stride, padding, dilation, ceil_mode, count_padding), src)


@with_gradient(_resample_gradient)
def resample(
    src: T,
    size: PerAxis,
    *,
    method: str = "linear",
    antialias: bool = False,
    axes: PerAxis | None = None,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Give some axes, which are the last ones by default, new extents."""
    return wanted.add(resample_node(size, method, antialias, axes), src)


def pool_backward(name: str, diff_dst: T, src: T, window: PerAxis, **options: Any) -> T:
    """Return the gradient with respect to the source of a pool. Every option of `pool_node` is needed."""
    return _source_gradient(pool_node(name, window, **options), diff_dst, src)["src"]


def resample_backward(diff_dst: T, source_size: Sequence[int], *, method: str, antialias: bool) -> T:
    """Return the gradient with respect to a resampling's source, whose last extents are `source_size`."""
    leading, size = diff_dst.shape[: -len(source_size)], diff_dst.shape[-len(source_size) :]
    forward, shape = resample_node(size, method, antialias, None), (*leading, *source_size)
    return diff_dst.add_node(
        SpatialGradient(forward, shape, min_compute_type=gradient_type(diff_dst)), diff_dst
    )
