"""Holds the rules of the NumPy functions that give a new array, other than ufuncs and reductions.

Most are shared with `fuse`. Those that are written here differ, since `jit` must give just NumPy's types, or
decline. A rule's parameters have NumPy's names, because a call may use them as keywords.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...memory.dtypes import data_type
from ...numpy import compounds, counting, cumulative, rearranging, rules, subscripts
from ...numpy.arraylike import apply_rule, as_traced_arrays, first_traced
from ...primitives import ops
from . import products, reductions, selections
from .cupy import RealArray
from .encodings import EncodedValue, cast, components_of, is_encoded
from .operands import is_ordinary_type
from .trees import leaves
from .ufuncs import converted, promotion_kind, type_example
from .values import (
    Number,
    NumPyFunction,
    NumPyType,
    RegionRule,
    Storage,
    Traced,
    TracedArray,
    class_of,
    decline,
    is_number,
)

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# These are the largest sets that `isin` searches. NumPy has a quick table for integers, and sorts floats.
_MAX_INTEGER_MEMBERS = 1 << 7
_MAX_FLOAT_MEMBERS = 1 << 14


def _result_type(*values: Traced) -> NumPyType:
    return np.result_type(*map(type_example, values))


def _numbers_or_arrays(array: TracedArray, *values: Traced) -> list[Traced]:
    """Return some values, with each that is not a number made an array of the same region as `array`."""
    return [value if is_number(value) else array.as_array(value) for value in values]


def _giving_scalars(rule: RegionRule) -> RegionRule:
    """Return a rule that gives a scalar in place of an array of rank 0."""

    @functools.wraps(rule)
    def wrapper(*args: Traced, **kwargs: Traced) -> Traced:
        result = rule(*args, **kwargs)
        return result.detached(is_scalar=True) if type(result) is TracedArray and not result.ndim else result

    return wrapper


def _getitem(a: TracedArray, key: Traced) -> Traced:
    """Return `a[key]` for a key that has lists, arrays or masks. `sharing.py` has the other keys."""
    channels = subscripts.pick_channels(a, key)
    if channels is not None:
        return channels
    items = subscripts.parse_key(a, _with_pinned_integers(key))
    if any(map(subscripts.is_mask, items)):
        _, selection = selections.select(a, items)
        return selection
    if not any(item.ndim for item in items if type(item) is TracedArray):
        decline("an index is a value that a kernel computes")
    return subscripts.subscript(a, tuple(slice(*item) if isinstance(item, tuple) else item for item in items))


def _with_pinned_integers(key: Traced) -> tuple[Traced, ...]:
    items = key if type(key) is tuple else (key,)
    return tuple(
        operator.index(item) if type(item) is Number and class_of(item) is not np.bool_ else item
        for item in items
    )


def _as_where_converts(dtype: NumPyType, number: float) -> float:
    """Convert a number as `np.where` does, which may wrap one that a ufunc would refuse."""
    return np.where(True, number, np.zeros((), dtype)).item()


def _where(condition: Traced, x: Traced = None, y: Traced = None) -> TracedArray:
    if x is None and y is None:
        decline("the length of the result depends on values")
    first_array = first_traced(condition, x, y)
    tracer = first_array.tracer
    choices = _numbers_or_arrays(first_array, x, y)
    dtype = _result_type(*choices)
    if_true, if_false = (converted(tracer, choice, dtype, _as_where_converts) for choice in choices)
    mask = first_array.as_array(condition).symbol
    if is_encoded(dtype):
        pairs = zip(if_true.components, if_false.components, strict=True)
        return TracedArray(tracer, Storage(EncodedValue(dtype, *(ops.select(mask, a, b) for a, b in pairs))))
    chosen = ops.select(mask, if_true, if_false, wanted=ops.ResultOptions(data_type(dtype)))
    return TracedArray(tracer, Storage(chosen))


def _select(condlist: Sequence[Traced], choicelist: Sequence[Traced], default: Traced = 0) -> Traced:
    first_array = first_traced(condlist, choicelist, default)
    tracer = first_array.tracer
    conditions = list(map(tracer.as_array, condlist))
    *choices, default = _numbers_or_arrays(first_array, *choicelist, default)
    dtype = np.select(type_example(conditions), type_example(choices), type_example(default)).dtype
    *choices, default = (tracer.as_array(tracer.as_assigned(x, dtype), dtype) for x in (*choices, default))
    return compounds.FUNCTIONS[np.select](conditions, choices, default)


def _concatenate(
    values: Traced, axis: Traced = 0, *, dtype: DTypeLike | None = None, casting: Traced = "same_kind"
) -> TracedArray:
    inputs = [a.reshape(-1) if axis is None else a for a in as_traced_arrays(*values)]
    result_type = np.concatenate(type_example(inputs), axis or 0, dtype=dtype, casting=casting).dtype
    joined = ops.concat([cast(a.value, result_type) for a in inputs], operator.index(axis or 0))
    return TracedArray(inputs[0].tracer, Storage(joined))


def _bound_within_type(dtype: NumPyType, is_upper: bool, bound: int) -> int:
    limits = np.iinfo(dtype)
    return min(bound, limits.max) if is_upper else max(bound, limits.min)


def _clip(
    a: TracedArray, a_min: Traced = None, a_max: Traced = None, *, min: Traced = None, max: Traced = None
) -> TracedArray:
    tracer = a.tracer
    low, high = (
        bound if bound is None or is_number(bound) else a.as_array(bound)
        for bound in (min if a_min is None else a_min, max if a_max is None else a_max)
    )
    dtype = _result_type(a, *(bound for bound in (low, high) if bound is not None))

    def convert_bound(bound: Traced, is_upper: bool) -> Traced:
        if bound is None:
            return None
        if a.dtype.kind in "iu" and promotion_kind(bound) is int:  # NumPy lets such a bound be out of range.
            bound = tracer.call_on_numbers(_bound_within_type, a.dtype, is_upper, bound)
        return converted(tracer, bound, dtype)

    low = convert_bound(low, is_upper=False)
    high = convert_bound(high, is_upper=True)
    clipped = ops.clip(a.astype(dtype).symbol, low, high, wanted=ops.ResultOptions(data_type(dtype)))
    return TracedArray(tracer, Storage(clipped))


def _astype(a: TracedArray, dtype: DTypeLike) -> TracedArray:
    dtype = np.dtype(dtype)
    if not (is_ordinary_type(dtype) or is_encoded(dtype)):
        decline(f"no kernel computes in {dtype}")
    return TracedArray(a.tracer, Storage(cast(a.value, dtype)), is_scalar=a.is_scalar)


def _array(object: TracedArray, dtype: DTypeLike | None = None) -> TracedArray:
    return _astype(object, object.dtype if dtype is None else dtype).detached()


def _pad(array: TracedArray, *args: Traced, **kwargs: Traced) -> Traced:
    return apply_rule(np.pad, rearranging.COPIES[np.pad], (array.detached(), *args), kwargs)  # never a scalar


def _round(a: TracedArray, decimals: int = 0) -> Traced:
    if not a.is_float or a.itemsize == 2:
        decline("NumPy rounds this type in a way of its own")
    return compounds.FUNCTIONS[np.round](a, decimals)


def _nan_to_num(x: TracedArray, *, nan: Traced = 0.0, posinf: Traced = None, neginf: Traced = None) -> Traced:
    return compounds.FUNCTIONS[np.nan_to_num](x, True, nan, posinf, neginf)


def _angle(z: Traced, deg: Traced = False) -> Traced:
    is_complex = z.dtype.kind == "c"
    angle = np.arctan2(np.imag(z), np.real(z)) if is_complex else np.arctan2(0, z)
    return angle * (180 / np.pi) if deg else angle


def _ptp(a: Traced, axis: Traced = None, *, keepdims: Traced = False) -> Traced:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims))


def _outer_product(a: Traced, b: Traced) -> Traced:
    a, b = (x if x.ndim == 1 else x.reshape(-1) for x in as_traced_arrays(a, b))
    return a[:, None] * b


def _is_finite(table: RealArray) -> bool:
    return bool(np.isfinite(table).all())


def _interp(x: Traced, xp: Traced, fp: Traced, left: Traced = None, right: Traced = None) -> Traced:
    x, xp, fp = as_traced_arrays(x, xp, fp)
    if not xp.is_real or xp.tracer.is_on_gpu or not xp.tracer.call_in_prologue(_is_finite, [xp], {}):
        decline("an interval of the table may be endless")
    x, xp, fp = (a.astype(np.float64) for a in (x, xp, fp))
    return subscripts.interp(x, xp, fp, left, right)


def _searchsorted(a: Traced, v: Traced, side: str = "left", sorter: Traced = None) -> Traced:
    a, v = as_traced_arrays(a, v)
    dtype = _result_type(a, v)
    return subscripts.LOOKUPS[np.searchsorted](a.astype(dtype, copy=False), v.astype(dtype), side, sorter)


def _has_few_members(members: RealArray, is_integer: bool) -> bool:
    return members.size <= (_MAX_INTEGER_MEMBERS if is_integer else _MAX_FLOAT_MEMBERS)


def _sorted_members(members: RealArray) -> RealArray:
    return np.sort(members, axis=None)


def _isin(element: TracedArray, test_elements: Traced, *, invert: Traced = False) -> Traced:
    tracer, members = element.tracer, element.as_array(test_elements)
    if math.prod(members.coarse_shape) > counting.MAX_COMPARED_ELEMENTS:
        is_integer = not (element.is_float or members.is_float)
        if not members.is_real or not tracer.prologue.guard(_has_few_members, members.term, is_integer):
            decline("the set is large, or the region computes it")
        if tracer.is_on_gpu:
            decline("the set would have to be sorted on the GPU")
        tracer.operands.add_early_read(members.storage)
        members = tracer.stand_in_for(tracer.prologue.derive(_sorted_members, members.term))
    return counting.COUNTS[np.isin](element, members, invert=bool(invert)).detached()


def _average(a: Traced, axis: Traced = None, weights: Traced = None, *, keepdims: bool = False) -> Traced:
    if weights is not None:
        a, weights = as_traced_arrays(a, weights)
        dtype = np.average(np.ones(1, a.dtype), weights=np.ones(1, weights.dtype)).dtype
        a, weights = a.astype(dtype), weights.astype(dtype)
    return compounds.FUNCTIONS[np.average](a, axis, weights, keepdims=keepdims)


def _like_rule(function: NumPyFunction) -> RegionRule:
    """Return the rule of `np.zeros_like` or one of its kin."""
    shared_rule = rearranging.COPIES[function]

    @functools.wraps(shared_rule)
    def rule(a: Traced, *args: Traced, **kwargs: Traced) -> Traced:
        first_array = first_traced(a, *args, *kwargs.values())
        prototype = first_array.as_array(a).value
        if inspect.signature(shared_rule).bind(a, *args, **kwargs).arguments.get("dtype") is not None:
            prototype = components_of(prototype)[0]  # Only its shape counts, and it converts to any type.
        return shared_rule(TracedArray(first_array.tracer, Storage(prototype)), *args, **kwargs)

    return rule


_UFUNC_OUTERS = {method: _giving_scalars(rule) for method, rule in rules.OUTER_PRODUCTS.items()}
_ALL_PAIRS = {
    np.outer,
    np.meshgrid,
    *_UFUNC_OUTERS,
}  # which meet each element of one vector with each of another
_LIKE_FUNCTIONS = (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
FUNCTIONS: dict[NumPyFunction, RegionRule] = {
    **rearranging.COPIES,
    **subscripts.LOOKUPS,
    **compounds.FUNCTIONS,
    **reductions.FUNCTIONS,
    **products.FUNCTIONS,
    **cumulative.SCANS,
    **_UFUNC_OUTERS,
    **{function: _giving_scalars(rules.SHARED[function]) for function in (np.take, np.digitize, np.polyval)},
    **{function: _like_rule(function) for function in _LIKE_FUNCTIONS},
    **dict.fromkeys((np.array, np.asarray, np.asanyarray), _array),
    operator.getitem: _getitem,
    np.where: _where,
    np.select: _select,
    np.concatenate: _concatenate,
    np.clip: _giving_scalars(_clip),
    np.pad: _pad,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.isin: _isin,
    np.outer: _outer_product,
    np.angle: _angle,
    np.ptp: _ptp,
    np.average: _average,
    np.interp: _giving_scalars(_interp),
    np.searchsorted: _giving_scalars(_searchsorted),
    np.astype: _astype,
    np.ndarray.astype: _astype,
}
del FUNCTIONS[np.allclose]  # which gives a Python bool
del FUNCTIONS[np.ndarray.view]  # which is in `sharing.py`


def sized_operands(
    function: NumPyFunction, args: Sequence[Traced], operands: Sequence[Traced]
) -> Sequence[Traced]:
    """Return the values whose sizes tell how much work a call is. Most often they are all its `operands`."""
    if function is operator.getitem:
        table, key = args
        if type(table) is TracedArray and table.ndim == 1 and table.is_real:
            return [table] if table.tracer.is_on_gpu else list(leaves(key))
    if (
        function in _ALL_PAIRS
        and all(type(x) is TracedArray and x.ndim == 1 for x in args)
        and len(args) == 2
    ):
        return [args[0][:, None], args[1]]
    return operands


def _position_of_out(function: NumPyFunction) -> int | None:
    """Return the first position at which a call may pass `out`, or None if there is none."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # It is written in C, where `out` comes after at least two others.
        kin = (*_UFUNC_OUTERS, *reductions.FUNCTIONS, *products.FUNCTIONS, *cumulative.SCANS)
        takes_out = function is np.concatenate or function in kin
        return 2 if takes_out else None
    is_positional = "out" in parameters and parameters["out"].kind is not inspect.Parameter.KEYWORD_ONLY
    return list(parameters).index("out") if is_positional else None


_OUT_POSITIONS = {function: _position_of_out(function) for function in FUNCTIONS}


def is_pure(function: NumPyFunction, args: Sequence[Traced], kwargs: Mapping[str, Traced]) -> bool:
    """Return whether a call writes to none of its operands, as a positional `out` or `copy=False` may."""
    if function is np.nan_to_num:
        return len(args) == 1 and "copy" not in kwargs
    position = _OUT_POSITIONS.get(function)
    return position is None or len(args) <= position
