"""The array functions that reduce. `elementwise.py` describes operands and results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..primitives import ops
from ..primitives.descriptors import operations
from ..primitives.ops.reductions import AxisOption, checked_eps
from .calling import (
    FUNCTIONS,
    ArrayFunction,
    Symbolic,
    TensorLike,
    TensorOrNumber,
    axes_option,
    block_option,
    run,
    validated,
)


def _normalization(name: str) -> ArrayFunction:
    operation = functools.partial(ops.normalize, name)
    describe = functools.partial(operations.Normalization, name)
    return ArrayFunction(operation, describe, ("axis",))


FUNCTIONS |= {
    "reduce": ArrayFunction(ops.reduce, operations.Reduction, ("name", "axis", "keepdims", "block", "ddof")),
    "softmax": ArrayFunction(ops.softmax, operations.Softmax, ("axis", "log")),
    "layer_norm": _normalization("layer_norm"),
    "rms_norm": _normalization("rms_norm"),
}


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
    """Reduce `src` along `axis`, which by default is all its axes, or within each `block`.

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
    """Return `exp(src)` divided by its sum along `axis`, or with `log` the logarithm of that.

    >>> softmax(np.array([1, 1, -np.inf], np.float32))
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    return run(("softmax", dtype, layout, ("src",), axes_option("softmax", axis), log), (src,), out)


def _normalize(
    name: str,
    src: TensorLike,
    weight: TensorOrNumber | None,
    bias: TensorOrNumber | None,
    axis: AxisOption,
    eps: TensorOrNumber,
    dtype: TypeName | None,
    layout: str | None,
    out: Array | None,
) -> Any:
    """Run `layer_norm` or `rms_norm`."""
    if isinstance(eps, Symbolic):
        eps = eps.checked(checked_eps)
    elif type(eps) is not float or not 0 <= eps <= 1:  # The usual eps needs no further check.
        validated(name, checked_eps, eps)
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
    """Return `(src - mean) / sqrt(var + eps) * weight + bias`, with the mean and the variance along `axis`.

    A weight or a bias has the extents of those axes. If it has another rank, its shape must broadcast.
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
    """Return `src / sqrt(mean(src ** 2) + eps) * weight` along `axis`. The weight is as for `layer_norm`."""
    return _normalize("rms_norm", src, weight, None, axis, eps, dtype, layout, out)
