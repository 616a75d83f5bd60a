"""The rules for NumPy's functions that are short formulas in its other functions.

Three idioms recur. `x * 1.0` promotes an integer to the float that the front end would choose. `x != x` finds
NaN. `x[()]` turns an array of rank 0 into a scalar, where NumPy returns one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import BOOL
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.graph.axes import checked_axis
from ..primitives.scalar.elements import largest_finite
from .arraylike import (
    OUTSIDE,
    Integers,
    NumPyFunction,
    Operand,
    Rule,
    Traced,
    as_integers,
    as_traced_arrays,
    first_traced,
)
from .creation import arange
from .nan_reductions import NAN_REDUCTIONS
from .products import MATRIX_PRODUCTS
from .products import MAX_UNROLLED_TERMS as MAX_UNROLLED_TERMS
from .rearranging import index_axis


def _sliced(a: Traced, axis: int, start: int | None, stop: int | None) -> Traced:
    """Return `a[start:stop]` along one axis."""
    return index_axis(a, axis, slice(start, stop))


def _aligned_with_axis(vector: Traced, axis: int, rank: int) -> Traced:
    """Append axes of extent 1 to a vector, so that it broadcasts along `axis` of an array of this rank."""
    new_axes = [None] * (rank - 1 - checked_axis(axis, rank))
    return vector[(..., *new_axes)]


def _select(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Traced:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InvalidArguments(f"there are {len(condlist)} conditions for {len(choicelist)} choices")
    traced = first_traced(condlist, choicelist, default)
    result = default
    # The first true condition wins, so it is applied last.
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = np.where(traced.as_array(condition), choice, result)
    return result


def _nan_to_num(
    x: Traced, copy: bool = True, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Traced:
    result = x.copy("K")
    if x.is_float:
        largest = largest_finite(x.info.dtype)
        result = np.where(x == math.inf, x.assignable(largest if posinf is None else posinf), result)
        result = np.where(x == -math.inf, x.assignable(-largest if neginf is None else neginf), result)
        result = np.where(x != x, x.assignable(nan), result)
    if copy:
        return result[()]
    x[...] = result
    return x


def _isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Traced:
    traced = first_traced(a, b, rtol, atol)
    a, b = (traced.as_array(x) if isinstance(x, list | tuple) else x for x in (a, b))
    b = b * 1.0
    is_within_tolerance = abs(a - b) <= atol + rtol * abs(b)
    is_close = (is_within_tolerance & np.isfinite(b)) | (a == b)
    if equal_nan:
        return is_close | ((a != a) & (b != b))
    return is_close


def _allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Traced:
    return np.all(_isclose(a, b, rtol, atol, equal_nan))


def _round(a: Traced, decimals: int = 0) -> Traced:
    decimals = operator.index(decimals)
    if not a.is_float:
        if decimals < 0:
            raise Unimplemented(f"rounding integers to tens is not traced; use // and *, or {OUTSIDE}")
        return a.copy("K")[()]
    if decimals == 0:
        return np.rint(a)
    factor = 10.0 ** abs(decimals)
    return np.rint(a * factor) / factor if decimals > 0 else np.rint(a / factor) * factor


def _sinc(x: Traced) -> Traced:
    angle = math.pi * x
    divisor = np.where(angle == 0, 1.0, angle)  # 0 / 0 would be dropped, but would make the gradient NaN.
    return np.where(angle == 0, 1.0, np.sin(angle) / divisor)[()]


def _diff(a: Traced, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Traced:
    def as_end(value: Operand) -> Traced:
        """Return what is joined to one end of `a`. A scalar becomes a slice that is one element thick."""
        value = a.as_array(value)
        return value if value.ndim else np.broadcast_to(value, _sliced(a, axis, 0, 1).shape)

    if n < 0:
        raise InvalidArguments(f"the order of a difference cannot be {n}")
    if n and (prepend is not None or append is not None):
        pieces = [piece for piece in (prepend, a, append) if piece is not None]
        a = np.concatenate([piece if piece is a else as_end(piece) for piece in pieces], axis)
    for _ in range(n):
        subtract = np.not_equal if a.info.dtype is BOOL else np.subtract
        a = subtract(_sliced(a, axis, 1, None), _sliced(a, axis, None, -1))
    return a


def _gradient_along(f: Traced, axis: int, step: Operand) -> Traced:
    """Return central differences along an axis, and a one-sided difference at each end."""
    first = _sliced(f, axis, 1, 2) - _sliced(f, axis, 0, 1)
    last = _sliced(f, axis, -1, None) - _sliced(f, axis, -2, -1)
    pieces = (
        first / step,
        (_sliced(f, axis, 2, None) - _sliced(f, axis, None, -2)) / (2.0 * step),
        last / step,
    )
    if f.shape[axis] < 2:
        raise InvalidArguments(f"a gradient needs two elements along axis {axis} of {f.shape}")
    return f.assignable(np.concatenate(pieces, axis))


def _gradient(f: Traced, *spacing: Operand, axis: Integers | None = None, edge_order: int = 1) -> Any:
    axes = range(f.ndim) if axis is None else as_integers(axis)
    if edge_order != 1 or any(map(np.ndim, spacing)) or len(spacing) not in (0, 1, len(axes)):
        raise Unimplemented(f"np.gradient is traced with even spacing and edges of order 1; {OUTSIDE}")
    if not f.is_float:
        f = f * 1.0
    steps = spacing or (1.0,)
    if len(steps) == 1:
        steps *= len(axes)
    gradients = [_gradient_along(f, dim, step) for dim, step in zip(axes, steps, strict=True)]
    return gradients[0] if len(gradients) == 1 else tuple(gradients)


def _trapezoid(y: Operand, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Traced:
    y, _ = as_traced_arrays(y, first_traced(y, x))  # It may be that only `x` is traced.
    if x is not None:
        x = y.as_array(x)
        dx = _aligned_with_axis(np.diff(x), axis, y.ndim) if x.ndim == 1 else np.diff(x, axis=axis)
    return (dx * (_sliced(y, axis, 1, None) + _sliced(y, axis, None, -1)) / 2.0).sum(axis)


def _polyval(p: Operand, x: Operand) -> Traced:
    p, x = as_traced_arrays(p, x)
    total = np.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


def _outer(a: Operand, b: Operand) -> Traced:
    a, b = as_traced_arrays(a, b)
    return a.reshape(-1, 1) * b.reshape(-1)


def _cross(a: Operand, b: Operand, *, axis: int = -1) -> Traced:
    u, v = (np.moveaxis(x, axis, -1) for x in as_traced_arrays(a, b))
    if u.shape[-1] != 3 or v.shape[-1] != 3:
        raise Unimplemented(f"np.cross is traced on vectors of 3; {OUTSIDE}")
    components = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.moveaxis(np.stack(components, -1), -1, axis)


def _triangle(is_lower: bool, m: Traced, k: Operand = 0) -> Traced:
    """Zero all but the lower or the upper triangle. A vector counts as each row of a square matrix."""
    matrix_shape = m.shape * 2 if m.ndim == 1 else m.shape[-2:]
    rows, columns = (arange(m, extent) for extent in matrix_shape)
    is_below = columns - rows[:, None] <= (k if is_lower else k - 1)
    return np.where(is_below if is_lower else ~is_below, m, np.zeros_like(m))


def _average(a: Operand, axis: Any = None, weights: Operand = None, *, keepdims: bool = False) -> Traced:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = (x if x.is_float else x * 1.0 for x in as_traced_arrays(a, weights))
    if weights.shape != a.shape:
        is_vector = weights.ndim == 1 and axis is not None
        if not is_vector or weights.shape != tuple(a.shape[dim] for dim in as_integers(axis)):
            raise Unimplemented(
                f"np.average is traced with weights of its shape or along one axis; {OUTSIDE}"
            )
        weights = _aligned_with_axis(weights, as_integers(axis)[0], a.ndim)
    total = np.sum(np.broadcast_to(weights, a.shape), axis, keepdims=keepdims)
    ops.require(a.as_array(total != 0), "the weights sum to zero")
    return np.sum(a * weights, axis, keepdims=keepdims) / total


def _modf(x: Traced) -> tuple[Traced, Traced]:
    x = x * 1.0
    fraction = np.where(np.isinf(x), 0, x - np.trunc(x))
    return np.copysign(fraction, x), np.trunc(x)


UFUNCS: dict[NumPyFunction, Rule] = {
    np.divmod: lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    np.modf: _modf,
    np.degrees: np.rad2deg,
    np.radians: np.deg2rad,
    np.conjugate: lambda a: a.copy("K"),
}
REDUCTIONS: dict[NumPyFunction, Rule] = {**NAN_REDUCTIONS, np.average: _average}
FUNCTIONS: dict[NumPyFunction, Rule] = {
    **REDUCTIONS,
    np.select: _select,
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.allclose: _allclose,
    np.isposinf: lambda x: x == math.inf,
    np.isneginf: lambda x: x == -math.inf,
    np.fix: lambda x: np.trunc(x),
    np.round: _round,
    np.around: _round,
    np.sinc: _sinc,
    np.diff: _diff,
    np.gradient: _gradient,
    np.trapezoid: _trapezoid,
    np.polyval: _polyval,
    np.tril: functools.partial(_triangle, True),
    np.triu: functools.partial(_triangle, False),
    np.outer: _outer,
    np.cross: _cross,
    **MATRIX_PRODUCTS,
}
