"""The array functions that reduce. Their operands and results are as for the others."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..primitives import ops
from ..primitives.descriptors import operations as records
from ..primitives.graph.axes import Axes, as_axes
from ..primitives.ops.reductions import AxisOption, checked_eps
from .calling import (
    FUNCTIONS,
    ArrayFunction,
    Symbolic,
    TensorLike,
    TensorOrNumber,
    block_option,
    checked,
    run,
)


def _normalization(name: str) -> ArrayFunction:
    operation, record = (functools.partial(each, name) for each in (ops.normalize, records.Normalization))
    return ArrayFunction(operation, record, ("axis",))


FUNCTIONS |= {
    "reduce": ArrayFunction(ops.reduce, records.Reduction, ("name", "axis", "keepdims", "block", "ddof")),
    "softmax": ArrayFunction(ops.softmax, records.Softmax, ("axis", "log")),
    "layer_norm": _normalization("layer_norm"),
    "rms_norm": _normalization("rms_norm"),
}


def axes_option(function: str, axis: Any) -> Axes:
    return axis if axis is None or type(axis) is int else checked(function, as_axes, axis)


def reduce(
    name: str,
    src: TensorLike,
    axis: AxisOption = None,
    *,
    keepdims: bool = False,
    block: Sequence[int] | None = None,
    ddof: float = 0,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Reduce `src` along `axis`, which is all of them by default, or within each `block`.

    The names are sum, prod, mean, var, std, min, max, absmax, argmin, argmax, any, all, norm and logsumexp.

    >>> reduce("max", np.array([[1, 5, 2], [7, 3, 4]]), block=(2,))
    array([[5, 2],
           [7, 4]])
    """
    axis, block = axes_option("reduce", axis), block_option("reduce", block)
    return run(("reduce", dtype, layout, ("src",), name, axis, keepdims, block, ddof), (src,), out)


def softmax(
    src: TensorLike,
    axis: AxisOption = -1,
    *,
    log: bool = False,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`exp(src)` over its sum along `axis`, or with `log` the logarithm of that.

    >>> softmax(np.array([1, 1, -np.inf], np.float32))
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    return run(("softmax", dtype, layout, ("src",), axes_option("softmax", axis), log), (src,), out)


def _normalize(
    name: str, src: Any, weight: Any, bias: Any, axis: Any, eps: Any, dtype: Any, layout: Any, out: Any
) -> Any:
    if isinstance(eps, Symbolic):
        eps = eps.checked(checked_eps)
    elif type(eps) is not float or not 0 <= eps <= 1:
        checked(name, checked_eps, eps)
    names: tuple[str, ...] = ("src", "eps")
    operands = [src, eps]
    if weight is not None:
        names += ("weight",)
        operands.append(weight)
    if bias is not None:
        names += ("bias",)
        operands.append(bias)
    return run((name, dtype, layout, names, axes_option(name, axis)), operands, out)


def layer_norm(
    src: TensorLike,
    weight: TensorOrNumber | None = None,
    bias: TensorOrNumber | None = None,
    *,
    axis: AxisOption = -1,
    eps: TensorOrNumber = 1e-5,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`(src - mean) / sqrt(var + eps) * weight + bias`, with the mean and the variance along `axis`.

    A weight or a bias has the extents of those axes, or another rank and a shape that broadcasts.
    """
    return _normalize("layer_norm", src, weight, bias, axis, eps, dtype, layout, out)


def rms_norm(
    src: TensorLike,
    weight: TensorOrNumber | None = None,
    *,
    axis: AxisOption = -1,
    eps: TensorOrNumber = 1e-6,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`src / sqrt(mean(src ** 2) + eps) * weight`, along `axis`. The weight is as for `layer_norm`."""
    return _normalize("rms_norm", src, weight, None, axis, eps, dtype, layout, out)
