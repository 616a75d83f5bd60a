"""The array functions that quantise and dequantise. `elementwise.py` describes operands and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..memory.arrays import Array
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName
from ..memory.errors import InvalidArguments
from ..primitives import ops
from ..primitives.descriptors.attributes import Attr, Scale
from ..primitives.descriptors.operations import Reorder
from .calling import (
    FUNCTIONS,
    ArrayFunction,
    TensorLike,
    TensorOrNumber,
    axes_option,
    axis_option,
    block_option,
    run,
)
from .randomness import rounding_seed


def _quantizing_reorder(src: Any, dst: Any, scale: Any, **options: Any) -> Reorder:
    return Reorder(src, dst, Attr(dst=Scale(scale, **options)))


def _dequantizing_reorder(src: Any, dst: Any, scale: Any, **options: Any) -> Reorder:
    return Reorder(src, dst, Attr(src=Scale(scale, **options)))


def _check_dynamic_outs(outs: Sequence[MemoryDesc], results: Sequence[ops.Tensor]) -> None:
    """Refuse an `out` of `quantize_dynamic` that has too many arrays, or scales of another type."""
    if len(outs) > len(results):
        raise InvalidArguments(
            "out has the codes, then perhaps the scales and, unless symmetric, the zero points"
        )
    scale_dtype = results[1].info.dtype
    if len(outs) > 1 and outs[1].dtype.canonical is not scale_dtype:
        raise InvalidArguments(f"scale_dtype is {scale_dtype}, but out has {outs[1].dtype}")


FUNCTIONS |= {
    "quantize": ArrayFunction(ops.quantize, _quantizing_reorder, ("axis", "block")),
    "dequantize": ArrayFunction(ops.dequantize, _dequantizing_reorder, ("axis", "block")),
    "quantize_dynamic": ArrayFunction(
        ops.quantize_dynamic,
        None,
        ("axis", "block", "symmetric", "scale_dtype", "scale_rounding"),
        check_outs=_check_dynamic_outs,
    ),
}


def _run_with_scale(
    function: str,
    operands: tuple[TensorOrNumber | None, ...],
    axis: int | None,
    block: Sequence[int] | None,
    dtype: TypeName | None,
    layout: str | None,
    out: Array | None,
    seed: dict[str, Any] | None = None,
) -> Any:
    """Run `quantize` or `dequantize`. The operands are a source, a scale, and a zero point or None.

    `seed` is what `rounding_seed` has returned.
    """
    names: tuple[str, ...] = ("src", "scale", "zero_point")
    if operands[2] is None:
        names, operands = names[:2], operands[:2]
    if seed:
        names, operands = (*names, *seed), (*operands, *seed.values())
    axis = None if axis is None else axis_option(function, axis)
    return run((function, dtype, layout, names, axis, block_option(function, block)), operands, out)


def quantize(
    src: TensorLike,
    scale: TensorOrNumber,
    zero_point: TensorOrNumber | None = None,
    *,
    dtype: TypeName | None = None,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    rounding: str = "nearest",
    seed: TensorOrNumber | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Return `saturate(round(src / scale) + zero_point)`, in s8 by default.

    The scale is a scalar, a vector along `axis`, one value for each `block`, or an array that broadcasts.
    `rounding` and `seed` are as for `reorder`.

    >>> quantize(np.array([0.25, 0.75, 100], np.float32), 0.5)
    array([  0,   2, 127], dtype=int8)
    """
    seeds = None if seed is None and rounding == "nearest" else rounding_seed("quantize", rounding, seed)
    return _run_with_scale("quantize", (src, scale, zero_point), axis, block, dtype, layout, out, seeds)


def dequantize(
    src: TensorLike,
    scale: TensorOrNumber,
    zero_point: TensorOrNumber | None = None,
    *,
    dtype: TypeName | None = None,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Return `(src - zero_point) * scale`, in f32 by default. The scale is as for `quantize`."""
    return _run_with_scale("dequantize", (src, scale, zero_point), axis, block, dtype, layout, out)


def _without_trailing_none(out: Sequence[Array | None]) -> Array | tuple[Array | None, ...] | None:
    """Drop None from the end of an `out=`, so that an earlier result can be passed back as it is.

    Return what is left as `run` takes it: a tuple of several arrays, one array by itself, or None.
    """
    arrays = tuple(out)
    while arrays and arrays[-1] is None:
        arrays = arrays[:-1]
    if len(arrays) > 1:
        return arrays
    return arrays[0] if arrays else None


def quantize_dynamic(
    src: TensorLike,
    *,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    symmetric: bool = True,
    scale_dtype: TypeName = "f32",
    scale_rounding: str | None = None,
    rounding: str = "nearest",
    seed: TensorOrNumber | None = None,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | Sequence[Array | None] | None = None,
) -> tuple[Any, Any, Any]:
    """Choose scales from the data and quantise with them. Return the codes, the scales and the zero points.

    The codes are s8 by default. There is one scale, a vector along `axis`, or one for each `block`, as
    `quantize` takes them. If `symmetric`, the zero points are None. `out` is the array for the codes, or a
    tuple with arrays for the other results too. `rounding` and `seed` apply to the codes, as in `reorder`.

    >>> quantize_dynamic(np.array([[127, -64], [2, 254]], np.float32), block=(-1,))[:2]
    (array([[127, -64],
           [  1, 127]], dtype=int8), array([[1.],
           [2.]], dtype=float32))
    """
    name = "quantize_dynamic"
    options = axes_option(name, axis), block_option(name, block), symmetric, scale_dtype, scale_rounding
    if isinstance(out, list | tuple):
        out = _without_trailing_none(out)
    if seed is None and rounding == "nearest":
        results = run((name, dtype, layout, ("src",), *options), (src,), out)
    else:
        operands = {"src": src, **rounding_seed(name, rounding, seed)}
        results = run((name, dtype, layout, tuple(operands), *options), tuple(operands.values()), out)
    zero_points = results[2] if len(results) > 2 else None
    return results[0], results[1], zero_points
