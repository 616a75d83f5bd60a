"""The array functions that pool and resample. `elementwise.py` describes operands and results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..primitives import ops
from ..primitives.descriptors.spatial import Pooling, Resampling
from ..primitives.graph.spatial import PoolNode, ResampleNode
from ..primitives.ops.spatial import Padding, PerAxis, pool_node, resample_node
from .calling import FUNCTIONS, ArrayFunction, TensorLike, run, validated

FUNCTIONS |= {
    "pool": ArrayFunction(
        ops.pool, Pooling, ("name", "window", "stride", "padding", "dilation", "ceil_mode", "count_padding")
    ),
    "resample": ArrayFunction(ops.resample, Resampling, ("size", "method", "antialias", "axes")),
}


def _is_plain(option: object) -> bool:
    """Return whether an option can key a cache as it is. There, 2.0 would be taken for 2."""
    if type(option) is tuple:
        return all(map(_is_plain, option))
    return option is None or type(option) in (int, bool, str)


def _options(
    function: str, make_node: Callable[..., PoolNode | ResampleNode], *options: object
) -> tuple[object, ...]:
    """Return a function's options in a form that a head can hold."""
    return options if _is_plain(options) else tuple(validated(function, make_node, *options).options.values())


def pool(
    name: str,
    src: TensorLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Return the "max" or the "mean" of each window. `window` has an extent for each of the last axes.

    The stride is the window by default. `padding` may have a (before, after) pair for each axis, and counts
    in a mean only with `count_padding`. With `ceil_mode`, the last window may hang over the edge.

    >>> pool("max", np.array([[1, 5, 2, 0], [7, 3, 4, 6]]), (2, 2))
    array([[7, 6]])
    """
    options = _options("pool", pool_node, name, window, stride, padding, dilation, ceil_mode, count_padding)
    return run(("pool", dtype, layout, ("src",), *options), (src,), out)


def resample(
    src: TensorLike,
    size: PerAxis,
    *,
    method: str = "linear",
    antialias: bool = False,
    axes: PerAxis | None = None,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Give the last axes, or `axes`, the extents `size`. The methods are nearest, linear, cubic and lanczos.

    With `antialias`, the filter widens where an axis shrinks, and u8 images have the bytes that Pillow gives.

    >>> resample(np.array([0.0, 4.0]), (4,))
    array([0., 1., 3., 4.])
    """
    options = _options("resample", resample_node, size, method, antialias, axes)
    return run(("resample", dtype, layout, ("src",), *options), (src,), out)
