"""The rules for NumPy's functions inside `fuse` and graphs, and the tables of all that those can trace.

A ufunc that is just one function of the scalar catalogue needs no rule, since its row there names it. The
other ufuncs are written here in terms of such functions, so they have no error bound of their own.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..functions.calling import Symbolic, refuse_out, result_options
from ..memory.dtypes import BOOL, F64, TypeName
from ..memory.errors import Unimplemented
from ..primitives import ops
from ..primitives.ops import binary, select, unary
from ..primitives.ops.reductions import AxisOption
from ..primitives.scalar.functions.catalogue import BINARY, UNARY
from . import at, compounds, counting, cumulative, products, rearranging, subscripts, windows
from .arraylike import OUTSIDE, NumPyFunction, Operand, Rule, Traced, as_traced_arrays, first_traced


def _is_float(value: Operand) -> bool:
    return isinstance(value, float) or (isinstance(value, Symbolic) and value.info.dtype.is_float)


def _is_bool(value: Operand) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) in (BOOL, np.dtype(bool))


def _as_float(value: Operand) -> Operand:
    return value * 1.0


def divide(a: Operand, b: Operand) -> Traced:
    """Return `a / b`. Integers are divided as floats."""
    if _is_float(a) or _is_float(b):
        return binary("div", a, b)
    return binary("div", _as_float(a), b) if isinstance(a, Symbolic) else binary("div", a, _as_float(b))


def _power(a: Operand, b: Operand) -> Traced:
    """Return `a ** b`. A square or a cube is multiplied out, and a power of one half is a square root."""
    is_special = (type(b) is int and b in (2, 3)) or (type(b) is float and b == 0.5)
    return ops.constant_power(a, b) if is_special else binary("pow", a, b)


def _logical(name: str) -> Rule:
    """Return a rule that applies the binary function `name` to the truth of two operands."""
    return lambda a, b: binary(name, a != 0, b != 0)


def _bitwise(name: str, name_for_bools: str) -> Rule:
    """Return the rule for `&`, `|` or `^`. Bools take a quicker function, which also gives only 0 or 1."""
    return lambda a, b: binary(name_for_bools if _is_bool(a) and _is_bool(b) else name, a, b)


def _invert(a: Traced) -> Traced:
    """Return `~a`. A bool is negated, so that it is still 0 or 1 in a wider compute type."""
    return binary("eq", a, False) if _is_bool(a) else unary("invert", a)


def _rounding(name: str) -> Rule:
    """Return the rule for a floor or a ceiling. That of a bool is an integer, so a sum of them counts."""
    return lambda a: unary(name, a + 0 if a.info.dtype is BOOL else a)


def _concatenate(
    srcs: Sequence[Operand], axis: int | None = 0, *, dtype: TypeName | None = None, out: object = None
) -> Traced:
    refuse_out(out)
    pieces = as_traced_arrays(*srcs)
    if axis is None:
        pieces = [piece.reshape(-1) for piece in pieces]
        axis = 0
    return ops.concat(pieces, axis, wanted=result_options(dtype, None))


def _where(condition: Operand, a: Operand, b: Operand) -> Traced:
    traced = first_traced(condition, a, b)
    return select(*(traced.as_array(x) if isinstance(x, list | tuple) else x for x in (condition, a, b)))


def _clip(
    a: Operand, a_min: Operand = None, a_max: Operand = None, *, min: Operand = None, max: Operand = None
) -> Traced:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    return ops.clip(first_traced(a, low, high).as_array(a), low, high)


def _reduce(
    name: str, a: Traced, axis: AxisOption, out: object = None, dtype: TypeName | None = None, **options: Any
) -> Traced:
    """Add the reduction `name` to the graph, as one operation."""
    refuse_out(out)
    return a.apply(partial(ops.reduce, name, axis=axis, wanted=result_options(dtype, None), **options), [a])


def _reduction_with_dtype(name: str) -> Rule:
    """Return the rule for a reduction that has the parameters of `np.sum`."""

    def rule(
        a: Traced,
        axis: AxisOption = None,
        dtype: TypeName | None = None,
        out: object = None,
        keepdims: bool = False,
    ) -> Traced:
        return _reduce(name, a, axis, out, dtype, keepdims=keepdims)

    return rule


def _reduction_without_dtype(name: str) -> Rule:
    """Return the rule for a reduction that has the parameters of `np.max`."""

    def rule(a: Traced, axis: AxisOption = None, out: object = None, keepdims: bool = False) -> Traced:
        return _reduce(name, a, axis, out, keepdims=keepdims)

    return rule


def _reduction_with_ddof(name: str) -> Rule:
    """Return the rule for `np.var` or `np.std`, in which `correction` is another name for `ddof`."""

    def rule(
        a: Traced,
        axis: AxisOption = None,
        dtype: TypeName | None = None,
        out: object = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        correction: float | None = None,
    ) -> Traced:
        ddof = ddof if correction is None else correction
        return _reduce(name, a, axis, out, dtype, keepdims=keepdims, ddof=ddof)

    return rule


def _ufunc_reduce(
    name: str,
    array: Traced,
    axis: AxisOption = 0,
    dtype: TypeName | None = None,
    out: object = None,
    keepdims: bool = False,
) -> Traced:
    """Apply a ufunc's `reduce` method, whose default is the first axis and not all of them."""
    return _reduce(name, array, axis, out, dtype, keepdims=keepdims)


def _vector_norm(x: Traced, *, axis: AxisOption = None, keepdims: bool = False, ord: Any = 2) -> Traced:
    if isinstance(ord, Symbolic) or ord not in (1, 2, math.inf):
        raise Unimplemented(f"only the norms of order 1, 2 and inf are traced; {OUTSIDE}")
    if ord == 2:
        return _reduce("norm", x, axis, keepdims=keepdims)
    return _reduce("sum" if ord == 1 else "absmax", abs(_as_float(x)), axis, keepdims=keepdims)


def _norm(x: Traced, ord: Any = None, axis: AxisOption = None, keepdims: bool = False) -> Traced:
    """Return `np.linalg.norm`, which is a matrix norm if it is given an order and two axes."""
    axis_count = x.ndim if axis is None else 1
    if isinstance(axis, tuple | list):
        axis_count = len(axis)
    is_frobenius = isinstance(ord, str) and ord == "fro" and axis_count == 2
    if ord is None or is_frobenius:
        return _vector_norm(x, axis=axis, keepdims=keepdims)
    if isinstance(ord, str) or axis_count != 1:
        raise Unimplemented(f"of a matrix, only the Frobenius norm is traced; {OUTSIDE}")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


def _ptp(a: Traced, axis: AxisOption = None, out: object = None, keepdims: bool = False) -> Traced:
    return _reduce("max", a, axis, out, keepdims=keepdims) - _reduce("min", a, axis, keepdims=keepdims)


def _count_nonzero(a: Traced, axis: AxisOption = None, *, keepdims: bool = False) -> Traced:
    return _reduce("sum", a != 0, axis, keepdims=keepdims)


# The reduction that each ufunc's `reduce` method is.
_UFUNC_REDUCTIONS = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
    np.logical_or: "any",
    np.logical_and: "all",
    np.logaddexp: "logsumexp",
}
# The ufuncs that the catalogue names. `jit` takes these as they are, while `_UFUNCS` overrides a few.
CATALOGUE_UFUNCS: dict[NumPyFunction, Rule] = {
    **{getattr(np, row.ufunc): partial(unary, name) for name, row in UNARY.items() if row.ufunc},
    **{getattr(np, row.ufunc): partial(binary, name) for name, row in BINARY.items() if row.ufunc},
}
_UFUNCS: dict[NumPyFunction, Rule] = {
    **CATALOGUE_UFUNCS,
    np.floor: _rounding("floor"),
    np.ceil: _rounding("ceil"),
    np.true_divide: divide,
    np.power: _power,
    np.negative: lambda a: a * -1,
    np.positive: lambda a: a,
    np.fabs: lambda a: abs(_as_float(a)),
    np.reciprocal: lambda a: 1.0 / a,
    np.sign: lambda a: select(a > 0, 1, select(a < 0, -1, abs(a))),  # The last is 0 or NaN.
    np.exp2: lambda a: binary("pow", 2.0, a),
    np.isnan: lambda a: a != a,
    np.isinf: lambda a: abs(a) == math.inf,
    np.isfinite: lambda a: abs(a) < math.inf,
    np.logical_and: _logical("min"),
    np.logical_or: _logical("max"),
    np.logical_xor: _logical("ne"),
    np.logical_not: lambda a: a == 0,
    np.bitwise_and: _bitwise("bitwise_and", "min"),
    np.bitwise_or: _bitwise("bitwise_or", "max"),
    np.bitwise_xor: _bitwise("bitwise_xor", "ne"),
    np.invert: _invert,
    np.float_power: lambda a, b: binary("pow", a, b, wanted=ops.ResultOptions(F64)),
    np.frexp: lambda a: (unary("mantissa", a), unary("exponent", a)),
    **compounds.UFUNCS,
}
# The ufuncs of `scipy.special` go by their names, so that SciPy need not be imported.
_SCIPY_UFUNCS: dict[str, Rule] = {
    "erf": partial(unary, "erf"),
    "erfc": partial(unary, "erfc"),
    "expit": partial(unary, "logistic"),
    "ndtr": lambda x: 0.5 * unary("erfc", x * -math.sqrt(0.5)),
}
OUTER_PRODUCTS = products.outer_rules(_UFUNCS)
# The rules that suit the traced arrays of both `fuse` and `jit`.
SHARED = rearranging.VIEWS | rearranging.COPIES | subscripts.LOOKUPS | compounds.FUNCTIONS
# The rule for everything that `fuse` traces, other than the elementwise ufuncs.
FUNCTIONS: dict[NumPyFunction, Rule] = {
    **SHARED,
    **cumulative.SCANS,
    **products.PRODUCTS,
    **OUTER_PRODUCTS,
    **counting.COUNTS,
    **at.WRITES,
    **{ufunc.reduce: partial(_ufunc_reduce, name) for ufunc, name in _UFUNC_REDUCTIONS.items()},
    np.where: _where,
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.astype: lambda a, dtype, copy=True: a.astype(dtype),
    np.sum: _reduction_with_dtype("sum"),
    np.prod: _reduction_with_dtype("prod"),
    np.mean: _reduction_with_dtype("mean"),
    np.min: _reduction_without_dtype("min"),
    np.max: _reduction_without_dtype("max"),
    np.amin: _reduction_without_dtype("min"),
    np.amax: _reduction_without_dtype("max"),
    np.argmin: _reduction_without_dtype("argmin"),
    np.argmax: _reduction_without_dtype("argmax"),
    np.any: _reduction_without_dtype("any"),
    np.all: _reduction_without_dtype("all"),
    np.var: _reduction_with_ddof("var"),
    np.std: _reduction_with_ddof("std"),
    np.ptp: _ptp,
    np.count_nonzero: _count_nonzero,
    np.linalg.norm: _norm,
    np.linalg.vector_norm: _vector_norm,
}
FUNCTIONS |= {
    function: windows.with_long_windows(function, FUNCTIONS[function])
    for function in windows.WINDOW_REDUCTIONS
}


def ufunc_rule(ufunc: NumPyFunction) -> Rule | None:
    """Return the rule for an elementwise ufunc of NumPy's or SciPy's, or None if it has none."""
    name = getattr(ufunc, "__name__", "")
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is ufunc
    return _SCIPY_UFUNCS.get(name) if is_scipys else _UFUNCS.get(ufunc)
