"""Reductions under NumPy's rules: NumPy gives the type of each, and sums of integers wrap."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...numpy import compounds, rules
from ...numpy.arraylike import called
from ...primitives import ops
from .ufuncs import example
from .values import Storage, TracedArray, cast, decline

ReductionRule = Callable[..., Any]


def _reduction(function: Any, name: str = "") -> ReductionRule:
    """NumPy gives the result's type. `name` is the reduction if it is one whose source may need a cast."""

    def rule(a: TracedArray, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() & {"where", "initial"}:
            return _with_identity(function, a, *args, **kwargs)
        args, kwargs = a.tracer.concrete(args), a.tracer.concrete(kwargs)
        with np.errstate(all="ignore"):
            like = function(
                example(a), *args, **{k: 0 if k in ("ddof", "correction") else x for k, x in kwargs.items()}
            )
        if not a.ndim:  # NumPy lets that have an axis 0
            args, kwargs = (
                (None, *args[1:])[: len(args)],
                {k: None if k == "axis" else x for k, x in kwargs.items()},
            )
        dtype, x = np.asarray(like).dtype, a.symbol
        if name != "norm":  # Tilewise has other names for types than NumPy's codes
            args = tuple(np.dtype(each) if isinstance(each, str) else each for each in args)
            kwargs = {key: np.dtype(each) if isinstance(each, str) else each for key, each in kwargs.items()}
        if function in compounds.REDUCTIONS:
            found = called(function, compounds.REDUCTIONS[function], (a, *args), kwargs)
        elif dtype.kind in "iub" and name in ("sum", "prod", "mean"):
            found = called(function, functools.partial(_whole, name, dtype), (a, *args), kwargs)
        else:
            source = cast(x, dtype) if name and (not a.is_float or a.itemsize != dtype.itemsize) else x
            found = TracedArray(
                a.tracer, Storage(called(function, rules.FUNCTIONS[function], (source, *args), kwargs))
            )
        if not isinstance(like, np.ndarray | np.generic):
            decline("it gives a Python number")
        return a.as_array(found).astype(dtype).detached(isinstance(like, np.generic))

    return rule


def _with_identity(
    function: Any, a: TracedArray, *args: Any, where: Any = True, initial: Any = None, **kwargs: Any
) -> Any:
    """`where=` and `initial=`. Without an initial value, a minimum or a maximum has no identity."""
    ufunc = _FOLDS.get(function)
    if ufunc is None or (ufunc.identity is None and (initial is None or 0 in a.shape)):
        decline("it has no rule with this where= or initial=")
    identity = a.assignable(initial if ufunc.identity is None else ufunc.identity)
    found = function(np.where(np.broadcast_to(a.as_array(where), a.shape), a, identity), *args, **kwargs)
    return found if initial is None else ufunc(found, found.assignable(initial))


def _whole(
    name: str, result: Any, a: TracedArray, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    """A sum or a product of integers, which wraps."""
    if name == "mean":
        decline("the mean is taken in an integer type")
    own = {"sum": "any", "prod": "all"}[name] if result.kind == "b" else f"wrapping_{name}"
    source = a.astype(result) if a.is_float or result.kind == "b" else a
    return ops.accumulate(own, source, axis, keepdims=bool(keepdims))


def _along_0(function: Any) -> ReductionRule:
    return lambda array, axis=0, dtype=None, *, keepdims=False: function(
        array if dtype is None or function in (np.sum, np.prod) else array.astype(dtype),
        axis,
        keepdims=keepdims,
        **({"dtype": dtype} if function in (np.sum, np.prod) else {}),
    )


_CAST_FIRST = {getattr(np, name): name for name in ("sum", "prod", "mean", "var", "std")}
_FOLDS: dict[Any, Any] = {
    np.sum: np.add, np.prod: np.multiply, np.any: np.logical_or, np.all: np.logical_and,
    np.amin: np.minimum, np.amax: np.maximum, np.min: np.minimum, np.max: np.maximum,
}  # fmt: skip
_PLAIN = (np.min, np.max, np.amin, np.amax, np.argmin, np.argmax, np.any, np.all, np.count_nonzero)
FUNCTIONS: dict[Any, ReductionRule] = {
    **{function: _reduction(function, name) for function, name in _CAST_FIRST.items()},
    **{function: _reduction(function, "norm") for function in (np.linalg.norm, np.linalg.vector_norm)},
    **{function: _reduction(function) for function in (*_PLAIN, *compounds.REDUCTIONS)},
    **{ufunc.reduce: _along_0(function) for function, ufunc in _FOLDS.items()},
}
