"""What NumPy's spellings mean inside `fuse` and graphs.

A ufunc that is just a function of the catalogue is named in its row. Those here are written in such
functions, and have no error of their own.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from operator import mul
from typing import Any

import numpy as np

from ..functions.calling import Symbolic, destination, refuse_out
from ..memory.dtypes import BOOL, F64
from ..memory.errors import Unimplemented
from ..primitives import ops
from ..primitives.ops import binary, select, unary
from ..primitives.scalar.functions.catalogue import BINARY, UNARY
from . import compounds, rearranging, subscripts
from .arraylike import OUTSIDE, arrays, leader


def divide(a: Any, b: Any) -> Any:
    """True division: integers are divided as floats."""
    if _is_float(a) or _is_float(b):
        return binary("div", a, b)
    return binary("div", mul(a, 1.0), b) if isinstance(a, Symbolic) else binary("div", a, b * 1.0)


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Symbolic) and value.info.dtype.is_float)


def _power(a: Any, b: Any) -> Any:
    is_multiplied_out = (type(b) is int and b in (2, 3)) or (type(b) is float and b == 0.5)
    return ops.constant_power(a, b) if is_multiplied_out else binary("pow", a, b)


def _logical(name: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: binary(name, a != 0, b != 0)


def _bitwise(name: str, on_bools: str) -> Callable[..., Any]:
    """Bools take the quicker forms, in which a result that is carried is still 0 or 1."""

    def apply(*operands: Any) -> Any:
        if all(isinstance(x, bool) or getattr(x, "dtype", None) in (BOOL, np.dtype(bool)) for x in operands):
            return binary(on_bools, *(*operands, False)[:2])
        return binary(name, *operands) if len(operands) == 2 else unary(name, *operands)

    return apply


def _concatenate(srcs: Any, axis: Any = 0, *, dtype: Any = None, out: Any = None) -> Any:
    refuse_out(out)
    parts = arrays(*srcs)
    if axis is None:
        parts, axis = [a.reshape(-1) for a in parts], 0
    return ops.concat(parts, axis, wanted=destination(dtype, None))


def _where(condition: Any, a: Any, b: Any) -> Any:
    lead = leader(condition, a, b)
    return select(*(lead.as_array(x) if isinstance(x, list | tuple) else x for x in (condition, a, b)))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return ops.clip(leader(a, low, high).as_array(a), low, high)


def _to_whole(name: str) -> Callable[[Any], Any]:
    """In a trace, the floor or the ceiling of a bool is an integer, so that a sum of them counts."""
    return lambda a: unary(name, a + 0 if a.info.dtype is BOOL else a)


def _reduced(name: str, a: Any, axis: Any, out: Any = None, dtype: Any = None, **options: Any) -> Any:
    refuse_out(out)
    return a.apply(partial(ops.reduce, name, axis=axis, wanted=destination(dtype, None), **options), [a])


def _typed_reduction(name: str) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, out=None, keepdims=False: _reduced(
        name, a, axis, out, dtype=dtype, keepdims=keepdims
    )


def _plain_reduction(name: str) -> Callable[..., Any]:
    return lambda a, axis=None, out=None, keepdims=False: _reduced(name, a, axis, out, keepdims=keepdims)


def _spread(name: str) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, out=None, ddof=0, keepdims=False, *, correction=None: _reduced(
        name, a, axis, out, dtype=dtype, keepdims=keepdims, ddof=ddof if correction is None else correction
    )


def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if isinstance(ord, Symbolic) or ord not in (1, 2, math.inf):
        raise Unimplemented(f"only the norms of order 1, 2 and inf are traced; {OUTSIDE}")
    return _reduced(
        {1: "sum", 2: "norm", math.inf: "absmax"}[ord],
        x if ord == 2 else abs(x * 1.0),
        axis,
        keepdims=keepdims,
    )


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = x.ndim if axis is None else len(axis) if isinstance(axis, tuple | list) else 1
    if ord is not None and not (axes == 2 and ord == "fro" if isinstance(ord, str) else axes == 1):
        raise Unimplemented(f"of a matrix, only the Frobenius norm is traced; {OUTSIDE}")
    return _vector_norm(
        x, axis=axis, keepdims=keepdims, ord=2 if ord is None or isinstance(ord, str) else ord
    )


def _range(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return _reduced("max", a, axis, out, keepdims=keepdims) - _reduced("min", a, axis, keepdims=keepdims)


def _from_axis_0(
    rule: Callable[..., Any],
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
) -> Any:
    return rule(array, axis, dtype, out, keepdims)


_UFUNC_REDUCTIONS = {
    np.add: _typed_reduction("sum"),
    np.multiply: _typed_reduction("prod"),
    np.minimum: _typed_reduction("min"),
    np.maximum: _typed_reduction("max"),
    np.logical_or: _typed_reduction("any"),
    np.logical_and: _typed_reduction("all"),
    np.logaddexp: _typed_reduction("logsumexp"),
}
CATALOGUED: dict[Any, Callable[..., Any]] = {
    **{getattr(np, row.ufunc): partial(unary, name) for name, row in UNARY.items() if row.ufunc},
    **{getattr(np, row.ufunc): partial(binary, name) for name, row in BINARY.items() if row.ufunc},
}
_UFUNCS: dict[Any, Callable[..., Any]] = {
    **CATALOGUED,
    np.floor: _to_whole("floor"),
    np.ceil: _to_whole("ceil"),
    np.true_divide: divide,
    np.power: _power,
    np.negative: lambda a: a * -1,
    np.positive: lambda a: a,
    np.fabs: lambda a: abs(a * 1.0),
    np.reciprocal: lambda a: 1.0 / a,
    np.sign: lambda a: select(a > 0, 1, select(a < 0, -1, abs(a))),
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
    np.invert: _bitwise("invert", "eq"),
    np.float_power: lambda a, b: binary("pow", a, b, wanted=ops.ResultOptions(F64)),
    np.frexp: lambda a: (unary("mantissa", a), unary("exponent", a)),
    **compounds.UFUNCS,
}
# scipy.special's ufuncs, which go by their names so that SciPy need not be imported.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "erf": partial(unary, "erf"),
    "erfc": partial(unary, "erfc"),
    "expit": partial(unary, "logistic"),
    "ndtr": lambda x: 0.5 * unary("erfc", x * -math.sqrt(0.5)),
}
SHARED = rearranging.VIEWS | rearranging.COPIES | subscripts.LOOKUPS | compounds.FUNCTIONS
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **SHARED,
    **{ufunc.reduce: partial(_from_axis_0, rule) for ufunc, rule in _UFUNC_REDUCTIONS.items()},
    np.where: _where,
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.astype: lambda a, dtype, copy=True: a.astype(dtype),
    **{getattr(np, name): _typed_reduction(name) for name in ("sum", "prod", "mean")},
    **{
        getattr(np, name): _plain_reduction(name) for name in ("min", "max", "argmin", "argmax", "any", "all")
    },
    np.amin: _plain_reduction("min"),
    np.amax: _plain_reduction("max"),
    np.var: _spread("var"),
    np.std: _spread("std"),
    np.ptp: _range,
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: _reduced(
        "sum", a != 0, axis, keepdims=keepdims
    ),
    np.linalg.norm: _norm,
    np.linalg.vector_norm: _vector_norm,
}


def ufunc_rule(ufunc: Any) -> Callable[..., Any] | None:
    name = getattr(ufunc, "__name__", "")
    is_special = getattr(sys.modules.get("scipy.special"), name, None) is ufunc
    return _SPECIAL.get(name) if is_special else _UFUNCS.get(ufunc)
