"""Holds the rules of reductions. NumPy itself gives the type of each result, and sums of integers wrap."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ...numpy import compounds, cumulative, rules, windows
from ...numpy.arraylike import apply_rule
from ...primitives import ops
from .cupy import RealArray
from .encodings import cast
from .ufuncs import type_example
from .values import NumPyFunction, NumPyType, RegionRule, Storage, Traced, TracedArray, decline

_ARITHMETIC = (np.sum, np.prod, np.mean, np.var, np.std)  # which take `dtype`
_NORMS = (np.linalg.norm, np.linalg.vector_norm)
_UNCAST = (np.min, np.max, np.amin, np.amax, np.argmin, np.argmax, np.any, np.all, np.count_nonzero)
_COMBINERS: dict[NumPyFunction, np.ufunc] = {
    np.sum: np.add, np.prod: np.multiply, np.any: np.logical_or, np.all: np.logical_and,
    np.amin: np.minimum, np.amax: np.maximum, np.min: np.minimum, np.max: np.maximum,
}  # fmt: skip


def _reduction_rule(function: NumPyFunction) -> RegionRule:
    def rule(a: TracedArray, *args: Traced, **kwargs: Traced) -> Traced:
        if kwargs.keys() & {"where", "initial"}:
            return _reduce_with_identity(function, a, *args, **kwargs)
        args, kwargs = a.tracer.pinned(args), a.tracer.pinned(kwargs)
        example = _example_result(function, a, args, kwargs)
        dtype = np.asarray(example).dtype
        options, kwargs = _normalised_options(function, a, args, kwargs)

        @functools.wraps(function)
        def reduce(a: TracedArray, *args: Traced, **kwargs: Traced) -> Traced:
            return a.as_array(_reduce(function, a, dtype, args, kwargs)).astype(dtype)

        if (
            function in windows.WINDOW_REDUCTIONS
            and (options[0] if options else kwargs.get("axis")) is not None
        ):
            result = windows.with_long_windows(function, reduce)(_with_windows_found(a), *options, **kwargs)
        else:
            result = reduce(a, *options, **kwargs)
        if not isinstance(example, np.ndarray | np.generic):
            decline("it gives a Python number")
        return result.astype(dtype).detached(is_scalar=isinstance(example, np.generic))

    return rule


def _long_window(array: RealArray) -> tuple[int, int] | None:
    """Return the axis along which the last one slides, and its length, if that is a long window."""
    count, stride = array.shape[-1], array.strides[-1]
    if count > windows.MAX_DIRECT_ELEMENTS and stride and array.strides.count(stride) > 1:
        for axis in range(array.ndim - 1):
            if array.strides[axis] == stride and array.shape[axis] > 1:
                return axis, count
    return None


def _under_windows(array: RealArray, axis: int) -> RealArray:
    """Undo `sliding_window_view` along one axis."""
    *shape, count = array.shape
    shape[axis] += count - 1
    return np.lib.stride_tricks.as_strided(array, shape, array.strides[:-1], writeable=False)


def _with_windows_found(a: TracedArray) -> TracedArray:
    """Return an array as a view of what its windows slide over, if NumPy has made those and they are long.

    Only the strides show that. Those of `sliding_window_view(x, 20)` are (8, 8), for a vector of float64.
    """
    tracer = a.tracer
    if not a.is_real or a.view_chain or a.ndim < 2 or tracer.is_on_gpu:
        return a
    window = tracer.prologue.guard(_long_window, a.term)
    if window is None:
        return a
    axis, count = window
    base = _with_windows_found(tracer.stand_in_for(tracer.prologue.derive(_under_windows, a.term, axis)))
    return ops.sliding_windows(base.detached() if base.is_real else base, axis, count)  # NumPy takes no view.


def _example_result(
    function: NumPyFunction, a: TracedArray, args: Sequence[Traced], kwargs: dict[str, Traced]
) -> object:
    """Return NumPy's result for an array of one element, which has the class and the type of the true one."""
    kwargs = {name: 0 if name in ("ddof", "correction") else value for name, value in kwargs.items()}
    with np.errstate(all="ignore"):
        return function(type_example(a), *args, **kwargs)


def _normalised_options(
    function: NumPyFunction, a: TracedArray, args: Sequence[Traced], kwargs: dict[str, Traced]
) -> tuple[Sequence[Traced], dict[str, Traced]]:
    """Return a reduction's options in the form that the rules shared with `fuse` take."""
    if not a.ndim:  # NumPy lets that have an axis 0.
        args = (None, *args[1:]) if args else ()
        kwargs = {name: None if name == "axis" else value for name, value in kwargs.items()}
    if function not in _NORMS:  # A string is a type, and Tilewise has other names for types than NumPy.
        args = tuple(np.dtype(value) if isinstance(value, str) else value for value in args)
        kwargs = {
            name: np.dtype(value) if isinstance(value, str) else value for name, value in kwargs.items()
        }
    return args, kwargs


def _reduce(
    function: NumPyFunction,
    a: TracedArray,
    dtype: NumPyType,
    args: Sequence[Traced],
    kwargs: dict[str, Traced],
) -> Traced:
    """Return a reduction whose result is to have this type, before it is cast to that."""
    source = a.symbol
    if function in compounds.REDUCTIONS:
        return apply_rule(function, compounds.REDUCTIONS[function], (a, *args), kwargs)
    if dtype.kind in "iub" and function in (np.sum, np.prod, np.mean):
        return apply_rule(function, functools.partial(_reduce_integers, function, dtype), (a, *args), kwargs)
    if function not in _UNCAST and (not a.is_float or a.itemsize != dtype.itemsize):
        source = cast(source, dtype)
    result = apply_rule(function, rules.FUNCTIONS[function], (source, *args), kwargs)
    if function is np.prod:
        cumulative.require_finite_product(result)
    return TracedArray(a.tracer, Storage(result))


def _reduce_with_identity(
    function: NumPyFunction,
    a: TracedArray,
    *args: Traced,
    where: Traced = True,
    initial: Traced = None,
    **kwargs: Traced,
) -> Traced:
    """Return a reduction with `where=` or `initial=`, by putting its identity wherever the mask is false.

    A minimum or a maximum has no identity, so its initial value serves as one.
    """
    ufunc = _COMBINERS.get(function)
    if ufunc is None or (ufunc.identity is None and (initial is None or 0 in a.shape)):
        decline("it has no rule with this where= or initial=")
    identity = a.assignable(initial if ufunc.identity is None else ufunc.identity)
    mask = np.broadcast_to(a.as_array(where), a.shape)
    result = function(np.where(mask, a, identity), *args, **kwargs)
    return result if initial is None else ufunc(result, result.assignable(initial))


def _reduce_integers(
    function: NumPyFunction,
    result: NumPyType,
    a: TracedArray,
    axis: Traced = None,
    dtype: object = None,  # `result` follows it already.
    *,
    keepdims: bool = False,
) -> Traced:
    """Return a sum or a product whose `result` type is an integer, which wraps, or a bool."""
    if function is np.mean:
        decline("the mean is taken in an integer type")
    if result.kind == "b":
        name = "any" if function is np.sum else "all"
    else:
        name = "wrapping_sum" if function is np.sum else "wrapping_prod"
    source = a.astype(result) if a.is_float or result.kind == "b" else a
    return ops.accumulate(name, source, axis, keepdims=bool(keepdims))


def _ufunc_reduce_rule(function: NumPyFunction) -> RegionRule:
    """Return the rule of a method such as `np.add.reduce`, which is `function` with 0 as its default axis."""

    def rule(array: Traced, axis: Traced = 0, dtype: Traced = None, *, keepdims: Traced = False) -> Traced:
        if function in (np.sum, np.prod):
            return function(array, axis, keepdims=keepdims, dtype=dtype)
        return function(array if dtype is None else array.astype(dtype), axis, keepdims=keepdims)

    return rule


_REDUCTIONS = (*_ARITHMETIC, *_NORMS, *_UNCAST, *compounds.REDUCTIONS)
FUNCTIONS: dict[NumPyFunction, RegionRule] = {
    **{function: _reduction_rule(function) for function in _REDUCTIONS},
    **{ufunc.reduce: _ufunc_reduce_rule(function) for function, ufunc in _COMBINERS.items()},
}
