"""The array functions that reduce. `elementwise.py` describes operands and results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..memory.arrays import Array
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName
from ..memory.errors import InvalidArguments
from ..primitives import ops
from ..primitives.descriptors import operations
from ..primitives.ops import channel_norms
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


def _batch_norm(mean: Any = None, var: Any = None, **arguments: Any) -> Any:
    """Add a batch norm to a graph. It has one result if its statistics are given, and else three."""
    if mean is None and var is None:
        return channel_norms.batch_norm(**arguments)
    return channel_norms.batch_norm_inference(mean=mean, var=var, **arguments)


def _check_batch_norm_outs(outs: Sequence[MemoryDesc], results: Sequence[ops.Tensor]) -> None:
    if len(outs) > len(results):
        raise InvalidArguments(
            "out has the result, and then perhaps the mean and var, unless those are given"
        )


FUNCTIONS |= {
    "reduce": ArrayFunction(ops.reduce, operations.Reduction, ("name", "axis", "keepdims", "block", "ddof")),
    "softmax": ArrayFunction(ops.softmax, operations.Softmax, ("axis", "log")),
    "layer_norm": _normalization("layer_norm"),
    "rms_norm": _normalization("rms_norm"),
    "group_norm": ArrayFunction(
        channel_norms.group_norm, functools.partial(operations.Normalization, "group_norm"), ("groups",)
    ),
    "batch_norm": ArrayFunction(_batch_norm, None, check_outs=_check_batch_norm_outs),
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
    eps: TensorOrNumber,
    weight: TensorOrNumber | None,
    bias: TensorOrNumber | None,
    dtype: TypeName | None,
    layout: str | None,
    out: object,
    options: tuple[object, ...] = (),
    statistics: tuple[tuple[str, TensorOrNumber | None], ...] = (),
) -> Any:
    """Run a norm. `options` end its head, and `statistics` are further operands that may be None, by name."""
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
    for statistic, operand in statistics:
        if operand is not None:
            names += (statistic,)
            operands.append(operand)
    return run((name, dtype, layout, names) + options, operands, out)  # noqa: RUF005, as this is quicker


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
    options = (axes_option("layer_norm", axis),)
    return _normalize("layer_norm", src, eps, weight, bias, dtype, layout, out, options)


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
    return _normalize(
        "rms_norm", src, eps, weight, None, dtype, layout, out, (axes_option("rms_norm", axis),)
    )


def group_norm(
    src: TensorLike,
    groups: int,
    weight: TensorOrNumber | None = None,
    bias: TensorOrNumber | None = None,
    *,
    eps: TensorOrNumber = 1e-5,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Return `(src - mean) / sqrt(var + eps) * weight + bias`, with statistics for each group of each sample.

    Axis 1 holds the channels, which make so many equal `groups`. A weight or a bias has a value for each
    channel, or is one number.

    >>> group_norm(np.array([[1, 3, 10, 50]], np.float32), 2, eps=0)
    array([[-1.,  1., -1.,  1.]], dtype=float32)
    """
    if type(groups) is not int:  # In a head, 1.0 would be taken for the 1 of an earlier call.
        groups = validated("group_norm", channel_norms.checked_groups, groups)
    return _normalize("group_norm", src, eps, weight, bias, dtype, layout, out, (groups,))


def batch_norm(
    src: TensorLike,
    weight: TensorOrNumber | None = None,
    bias: TensorOrNumber | None = None,
    *,
    mean: TensorOrNumber | None = None,
    var: TensorOrNumber | None = None,
    eps: TensorOrNumber = 1e-5,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | Sequence[Array] | None = None,
) -> tuple[Any, Any, Any]:
    """Return `(src - mean) / sqrt(var + eps) * weight + bias`, and the mean and the variance that it used.

    Axis 1 holds the channels, and every other operand has a value for each channel, or is one number. Unless
    `mean` and `var` are given, they are the batch's own, and that variance is biased. `out` is the array for
    the first result, or a tuple with arrays for the statistics that are found too.

    >>> batch_norm(np.array([[1, 10], [3, 50]], np.float32), eps=0)
    (array([[-1., -1.],
           [ 1.,  1.]], dtype=float32), array([ 2., 30.], dtype=float32), array([  1., 400.], dtype=float32))
    """
    statistics = ("mean", mean), ("var", var)
    results = _normalize("batch_norm", src, eps, weight, bias, dtype, layout, out, (), statistics)
    return tuple(results) if mean is None else (results, mean, var)
