"""NumPy's functions that are short formulas in its others. Each follows the rules of its operands."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import BOOL
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.graph.axes import checked_axis
from ..primitives.scalar.elements import largest_finite
from .arraylike import OUTSIDE, arrays, indices, leader
from .rearranging import along, arange

SHORT = 8  # the most terms of a product that is written out, such as a colour matrix's


def _between(a: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return along(a, axis, slice(start, stop))


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InvalidArguments(f"there are {len(condlist)} conditions for {len(choicelist)} choices")
    lead = leader(condlist, choicelist, default)
    for condition, choice in list(zip(condlist, choicelist, strict=True))[::-1]:
        default = np.where(lead.as_array(condition), choice, default)
    return default


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    found = x.copy("K")
    if x.is_float:
        largest = largest_finite(x.info.dtype)
        found = np.where(x == math.inf, x.assignable(largest if posinf is None else posinf), found)
        found = np.where(x == -math.inf, x.assignable(-largest if neginf is None else neginf), found)
        found = np.where(x != x, x.assignable(nan), found)
    if copy:
        return found[()]
    x[...] = found
    return x


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    lead = leader(a, b, rtol, atol)
    a, b = (lead.as_array(x) if isinstance(x, list | tuple) else x for x in (a, b))
    b = b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (a != a) & (b != b) if equal_nan else close


def _round(a: Any, decimals: int = 0) -> Any:
    decimals = operator.index(decimals)
    if not a.is_float and decimals >= 0:
        return a.copy("K")[()]
    if not a.is_float:
        raise Unimplemented(f"rounding integers to tens is not traced; use // and *, or {OUTSIDE}")
    factor = 10.0 ** abs(decimals)
    return (
        np.rint(a)
        if not decimals
        else np.rint(a * factor) / factor
        if decimals > 0
        else np.rint(a / factor) * factor
    )


def _sinc(x: Any) -> Any:
    angle = math.pi * x
    return np.where(angle == 0, 1.0, np.sin(angle) / angle)[()]


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    def end(value: Any) -> Any:
        value = a.as_array(value)
        return value if value.ndim else np.broadcast_to(value, _between(a, axis, 0, 1).shape)

    if n < 0:
        raise InvalidArguments(f"the order of a difference cannot be {n}")
    if n and (prepend is not None or append is not None):
        a = np.concatenate([x if x is a else end(x) for x in (prepend, a, append) if x is not None], axis)
    for _ in range(n):
        a = (np.not_equal if a.info.dtype is BOOL else np.subtract)(
            _between(a, axis, 1, None), _between(a, axis, None, -1)
        )
    return a


def _gradient(f: Any, *spacing: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(f.ndim) if axis is None else indices(axis)
    if edge_order != 1 or any(map(np.ndim, spacing)) or len(spacing) not in (0, 1, len(axes)):
        raise Unimplemented(f"np.gradient is traced with even spacing and edges of order 1; {OUTSIDE}")
    f, found = f if f.is_float else f * 1.0, []
    for dim, step in zip(axes, [*spacing, *[1.0] * (not spacing)] * len(axes), strict=False):
        first, last = (
            _between(f, dim, *b) - _between(f, dim, *a) for a, b in (((0, 1), (1, 2)), ((-2, -1), (-1, None)))
        )
        parts = (
            first / step,
            (_between(f, dim, 2, None) - _between(f, dim, None, -2)) / (2.0 * step),
            last / step,
        )
        if f.shape[dim] < 2:
            raise InvalidArguments(f"a gradient needs two elements along axis {dim} of {f.shape}")
        found.append(f.assignable(np.concatenate(parts, dim)))
    return found[0] if len(found) == 1 else tuple(found)


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, _ = arrays(y, leader(y, x))
    if x is not None:
        x = y.as_array(x)
        dx = (
            np.diff(x)[(..., *[None] * (y.ndim - 1 - checked_axis(axis, y.ndim)))]
            if x.ndim == 1
            else np.diff(x, axis=axis)
        )
    return (dx * (_between(y, axis, 1, None) + _between(y, axis, None, -1)) / 2.0).sum(axis)


def _polyval(p: Any, x: Any) -> Any:
    p, x = arrays(p, x)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, p, np.zeros_like(x))


def _outer(a: Any, b: Any) -> Any:
    a, b = arrays(a, b)
    return a.reshape(-1, 1) * b.reshape(-1)


def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    u, v = (np.moveaxis(x, axis, -1) for x in arrays(a, b))
    if u.shape[-1] != 3 or v.shape[-1] != 3:
        raise Unimplemented(f"np.cross is traced on vectors of 3; {OUTSIDE}")
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.moveaxis(np.stack(parts, -1), -1, axis)


def _matmul(a: Any, b: Any) -> Any:
    a, b = arrays(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise InvalidArguments(f"the shapes {a.shape} and {b.shape} have no matrix product")
    if a.ndim == b.ndim == 1 and a.shape[0] > SHORT:
        product = a * b
        return np.sum(product, dtype=product.dtype)
    if not 0 < a.shape[-1] <= SHORT:
        raise Unimplemented(f"a matrix product of more than {SHORT} terms is not traced; {OUTSIDE}")
    if b.ndim == 1 or a.ndim == 1:
        terms = (a[..., k] * (b[k] if b.ndim == 1 else b[..., k, :]) for k in range(a.shape[-1]))
    else:
        terms = (a[..., k, None] * b[..., k, None, :] for k in range(a.shape[-1]))
    return functools.reduce(operator.add, terms)


def _dot(a: Any, b: Any) -> Any:
    a, b = arrays(a, b)
    if b.ndim > 2 and a.ndim > 1:
        raise Unimplemented(f"np.dot is traced with a vector or a matrix on the right; {OUTSIDE}")
    return _matmul(a, b) if a.ndim and b.ndim else a * b


def _triangle(lower: bool, m: Any, k: Any = 0) -> Any:
    rows, columns = (arange(m, extent) for extent in (m.shape * 2)[-2:])
    below = columns - rows[:, None] <= (k if lower else k - 1)
    return np.where(below if lower else ~below, m, np.zeros_like(m))


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = (x if x.is_float else x * 1.0 for x in arrays(a, weights))
    if weights.shape != a.shape:
        if weights.ndim != 1 or axis is None or weights.shape != tuple(a.shape[n] for n in indices(axis)):
            raise Unimplemented(
                f"np.average is traced with weights of its shape or along one axis; {OUTSIDE}"
            )
        weights = weights[(..., *[None] * (a.ndim - 1 - checked_axis(indices(axis)[0], a.ndim)))]
    total = np.sum(np.broadcast_to(weights, a.shape), axis, keepdims=keepdims)
    ops.require(a.as_array(total != 0), "the weights sum to zero")
    return np.sum(a * weights, axis, keepdims=keepdims) / total


def _without_nan(a: Any, value: float) -> Any:
    return np.where(a != a, value, a) if a.is_float else a


def _nan_mean(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    if not a.is_float:
        return np.mean(a, axis, dtype, keepdims=keepdims)
    total = np.sum(_without_nan(a, 0), axis, dtype, keepdims=keepdims)
    return total.assignable(total / np.sum(a == a, axis, keepdims=keepdims))


def _nan_var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    if not a.is_float:
        return np.var(a, axis, dtype, ddof=ddof, keepdims=keepdims)
    centred = np.where(a != a, 0, a - _nan_mean(a, axis, dtype, True))
    total, count = (
        np.sum(centred * centred, axis, dtype, keepdims=keepdims),
        np.sum(a == a, axis, keepdims=keepdims) - ddof,
    )
    return total.assignable(np.where(count > 0, total / count, math.nan))


def _nan_extreme(function: Any, least: float) -> Callable[..., Any]:
    def rule(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        found, some = (
            function(_without_nan(a, least), axis, keepdims=keepdims),
            np.any(a == a, axis, keepdims=keepdims),
        )
        if a.is_float and function in (np.argmin, np.argmax):
            ops.require(a.as_array(some), "a slice is all NaN")
            return found
        return np.where(some, found, math.nan) if a.is_float else found

    return rule


def _nan_total(function: Any, unit: int) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, *, keepdims=False: function(
        _without_nan(a, unit), axis, dtype, keepdims=keepdims
    )


def _modf(x: Any) -> tuple[Any, Any]:
    x = x * 1.0
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


UFUNCS: dict[Any, Callable[..., Any]] = {
    np.divmod: lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    np.modf: _modf,
    np.degrees: np.rad2deg,
    np.radians: np.deg2rad,
    np.conjugate: lambda a: a.copy("K"),
}
REDUCTIONS: dict[Any, Callable[..., Any]] = {
    np.nansum: _nan_total(np.sum, 0),
    np.nanprod: _nan_total(np.prod, 1),
    np.nanmean: _nan_mean,
    np.nanvar: _nan_var,
    np.nanstd: lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False: np.sqrt(
        _nan_var(a, axis, dtype, ddof=ddof, keepdims=keepdims)
    ),
    np.nanmin: _nan_extreme(np.min, math.inf),
    np.nanmax: _nan_extreme(np.max, -math.inf),
    np.nanargmin: _nan_extreme(np.argmin, math.inf),
    np.nanargmax: _nan_extreme(np.argmax, -math.inf),
    np.average: _average,
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **REDUCTIONS,
    np.select: _select,
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.allclose: lambda a, b, rtol=1e-5, atol=1e-8, equal_nan=False: np.all(
        _isclose(a, b, rtol, atol, equal_nan)
    ),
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
    np.matmul: _matmul,
    np.dot: _dot,
}
