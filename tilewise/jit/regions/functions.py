"""NumPy's functions whose types, or whose sharing of memory, `jit` must get just as NumPy does."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...memory.dtypes import data_type
from ...numpy import compounds, rearranging, rules, subscripts
from ...numpy.arraylike import arrays, leader
from ...primitives import ops
from . import layouts, reductions, selections
from .trees import leaves, mapped
from .ufuncs import converted, example, kind_of
from .values import Number, Storage, TracedArray, cast, class_of, decline, is_number

NumPyRule = Callable[..., Any]


def _result_type(*values: Any) -> np.dtype[Any]:
    return np.result_type(*map(example, values))


def _operands(*values: Any) -> list[Any]:
    tracer = leader(*values).tracer
    return [x if is_number(x) else tracer.array(x) for x in values]


def _scalar(rule: NumPyRule) -> NumPyRule:
    """Return a rule that gives a scalar in place of an array of rank 0."""

    @functools.wraps(rule)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        found = rule(*args, **kwargs)
        return found.detached(is_scalar=True) if type(found) is TracedArray and not found.ndim else found

    return wrapper


def _getitem(a: TracedArray, key: Any) -> Any:
    """Return what a key with arrays gives."""
    if (joined := subscripts.channels(a, key)) is not None:
        return joined
    items = subscripts.parsed(a, _with_constant_integers(key))
    if any(map(subscripts.is_mask, items)):
        return selections.through(a, items)[1]
    if not any(item.ndim for item in items if type(item) is TracedArray):
        decline("an index is a value that a kernel computes")
    return subscripts.subscript(a, tuple(slice(*x) if isinstance(x, tuple) else x for x in items))


def _with_constant_integers(key: Any) -> tuple[Any, ...]:
    items = key if type(key) is tuple else (key,)
    return tuple(
        operator.index(item) if type(item) is Number and class_of(item) is not np.bool_ else item
        for item in items
    )


def _chosen(dtype: np.dtype[Any], number: Any) -> Any:
    return np.where(True, number, np.zeros((), dtype)).item()


def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        decline("the length of the result depends on values")
    lead = leader(condition, x, y)
    _, *choices = _operands(lead, x, y)
    dtype, tracer = _result_type(*choices), lead.tracer
    symbols = [converted(tracer, each, dtype, _chosen) for each in choices]
    return TracedArray(
        tracer,
        Storage(
            ops.select(lead.as_array(condition).symbol, *symbols, wanted=ops.ResultOptions(data_type(dtype)))
        ),
    )


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    lead = leader(condlist, choicelist, default)
    conditions, (_, *choices) = list(map(lead.as_array, condlist)), _operands(lead, *choicelist, default)
    dtype = np.select(example(conditions), example(choices[:-1]), example(choices[-1])).dtype
    *typed, default = (lead.as_array(lead.tracer.stored(each, dtype), dtype) for each in choices)
    return compounds.FUNCTIONS[np.select](conditions, typed, default)


def _concatenate(values: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [a.reshape(-1) if axis is None else a for a in arrays(*values)]
    dtype = np.concatenate(example(parts), axis or 0, dtype=dtype, casting=casting).dtype
    joined = ops.concat([cast(a.symbol, dtype) for a in parts], operator.index(axis or 0))
    return TracedArray(parts[0].tracer, Storage(joined))


def _within(dtype: np.dtype[Any], side: int, bound: int) -> int:
    return (max, min)[side](bound, (np.iinfo(dtype).min, np.iinfo(dtype).max)[side])


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    tracer = a.tracer
    given = min if a_min is None else a_min, max if a_max is None else a_max
    bounds = [None if bound is None else _operands(a, bound)[1] for bound in given]
    dtype = _result_type(a, *(bound for bound in bounds if bound is not None))

    def in_the_type(side: int, bound: Any) -> Any:
        if bound is None:
            return None
        if a.dtype.kind in "iu" and kind_of(bound) is int:  # NumPy lets such a bound be out of range.
            bound = tracer.derived(_within, a.dtype, side, bound)
        return converted(tracer, bound, dtype)

    low, high = (in_the_type(side, bound) for side, bound in enumerate(bounds))
    clipped = ops.clip(a.astype(dtype).symbol, low, high, wanted=ops.ResultOptions(data_type(dtype)))
    return TracedArray(tracer, Storage(clipped))


def _astype(a: TracedArray, dtype: Any) -> TracedArray:
    dtype = np.dtype(dtype)
    if not dtype.isnative or dtype.kind not in "biuf" or dtype.isbuiltin == 2:
        decline(f"no kernel computes in {dtype}")
    return TracedArray(a.tracer, Storage(cast(a.symbol, dtype)), is_scalar=a.is_scalar)


def _array(object: TracedArray, dtype: Any = None) -> Any:
    return _astype(object, object.dtype if dtype is None else dtype).detached()


def _round(a: TracedArray, decimals: int = 0) -> Any:
    if not a.is_float or a.itemsize == 2:
        decline("NumPy rounds this type in a way of its own")
    return compounds.FUNCTIONS[np.round](a, decimals)


def _nan_to_num(x: TracedArray, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return compounds.FUNCTIONS[np.nan_to_num](x, True, nan, posinf, neginf)


def _product(function: Any) -> NumPyRule:
    """Return the rule of `np.matmul` or `np.dot`, for two vectors or for a few terms."""

    def rule(a: Any, b: Any) -> Any:
        a, b = arrays(a, b)
        if not (a.ndim and b.ndim) or np.result_type(a.dtype, b.dtype).char in "?e":
            decline("NumPy has a way of its own for this product")
        if a.ndim == b.ndim == 1 and min(*a.outline, *b.outline) > compounds.SHORT:
            products = a * b
            a.tracer.uncounted.add(products.symbol.node)
            return np.sum(products, dtype=products.dtype)
        if a.outline[-1] > compounds.SHORT:
            decline("BLAS does a matrix product")
        return compounds.FUNCTIONS[function](a, b)

    return _scalar(rule)


def _outer(ufunc: Any) -> NumPyRule:
    def rule(a: Any, b: Any) -> Any:
        a, b = arrays(a, b)
        return ufunc(a[(..., *[None] * b.ndim)], b)

    return rule


def _outer_product(a: Any, b: Any) -> Any:
    a, b = (x if x.ndim == 1 else x.reshape(-1) for x in arrays(a, b))
    return a[:, None] * b


def _is_finite(table: Any) -> bool:
    return bool(np.isfinite(table).all())


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = arrays(x, xp, fp)
    if not xp.is_real or xp.tracer.is_on_gpu or not xp.tracer.on_host(_is_finite, [xp], {}):
        decline("an interval of the table may be endless")
    x, xp, fp = (a.astype(np.float64) for a in (x, xp, fp))
    return subscripts.interp(x, xp, fp, left, right)


def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    a, v = arrays(a, v)
    dtype = _result_type(a, v)
    return subscripts.LOOKUPS[np.searchsorted](a.astype(dtype, copy=False), v.astype(dtype), side, sorter)


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is not None:
        a, weights = arrays(a, weights)
        dtype = np.average(np.ones(1, a.dtype), weights=np.ones(1, weights.dtype)).dtype
        a, weights = a.astype(dtype), weights.astype(dtype)
    return compounds.FUNCTIONS[np.average](a, axis, weights, keepdims=keepdims)


def _full_like(function: Any) -> NumPyRule:
    rule = rearranging.COPIES[function]

    @functools.wraps(rule)
    def wrapper(a: Any, *args: Any, **kwargs: Any) -> Any:
        lead = leader(a, *args, *kwargs.values())
        return rule(lead.as_array(a).detached(), *args, **kwargs)

    return wrapper


def sized_operands(function: Any, args: Sequence[Any], given: Sequence[Any]) -> Sequence[Any]:
    """Return the operands whose sizes tell how much work a call is."""
    if (
        function is operator.getitem
        and type(args[0]) is TracedArray
        and args[0].ndim == 1
        and args[0].is_real
    ):
        return [args[0]] if args[0].tracer.is_on_gpu else list(leaves(args[1]))
    if function in SPREADING and all(type(x) is TracedArray and x.ndim == 1 for x in args) and len(args) == 2:
        return [args[0][:, None], args[1]]
    return given


def is_pure(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call writes to none of its operands, as a positional `out` or `copy=False` may."""
    if function is np.nan_to_num:
        return len(args) == 1 and "copy" not in kwargs
    return len(args) <= _BEFORE_OUT.get(function, len(args))


def _position_of_out(function: Any) -> int | None:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # it is written in C, where `out` comes after at least two others
        return 2 if function in (np.dot, np.matmul, np.concatenate, *_OUTERS, *reductions.FUNCTIONS) else None
    is_positional = "out" in parameters and parameters["out"].kind is not inspect.Parameter.KEYWORD_ONLY
    return list(parameters).index("out") if is_positional else None


def _in_miniature(value: Any) -> Any:
    if type(value) is TracedArray:
        return layouts.miniature(value.layout, value.dtype)  # type: ignore[arg-type]
    return value.register.value if type(value) is Number else value


def _key_in_miniature(item: Any) -> Any:
    if type(item) is slice or type(item) is list:
        return slice(None) if type(item) is slice else np.zeros_like(mapped(_in_miniature, item))
    return 0 if is_number(item) else _in_miniature(item)


def layouts_of(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[TracedArray]
) -> list[Any]:
    """Return the layout that NumPy would give each result of a call, or None where that is not known."""
    given = list(leaves((args, kwargs)))
    known = [each.layout for each in given if type(each) is TracedArray]
    has_order = any(type(each) is str and each in ("F", "f", "A", "a") for each in given)
    items = args[1] if function is operator.getitem and type(args[1]) is tuple else ()
    is_indexed_late = (
        bool(items) and type(items[0]) is not TracedArray
    )  # NumPy then puts the indices outermost
    is_on_gpu = results[0].tracer.is_on_gpu
    is_plain = all(map(layouts.is_row_major, known)) and not has_order and not is_indexed_late
    if is_plain or (is_on_gpu and hasattr(function, "nin")):
        return [layouts.row_major(each.ndim) for each in results]
    if None in known or is_on_gpu:
        return [None] * len(results)
    try:
        if function is operator.getitem:
            small = _in_miniature(args[0])[tuple(map(_key_in_miniature, items or [args[1]]))]
        else:
            small = function(*mapped(_in_miniature, args), **mapped(_in_miniature, kwargs))
    except (ValueError, IndexError, ZeroDivisionError):
        return [None] * len(results)
    return [layouts.layout_of(np.asarray(each)) for each in leaves(small)]


_OUTERS = {ufunc.outer: _outer(ufunc) for ufunc in (np.add, np.subtract, np.multiply, np.minimum, np.maximum)}
SPREADING = {np.outer, np.meshgrid, *_OUTERS}
FUNCTIONS: dict[Any, NumPyRule] = {
    **rearranging.COPIES,
    **subscripts.LOOKUPS,
    **compounds.FUNCTIONS,
    **reductions.FUNCTIONS,
    **_OUTERS,
    **{function: _scalar(rules.SHARED[function]) for function in (np.take, np.digitize, np.polyval)},
    **{
        function: _full_like(function)
        for function in (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
    },
    **dict.fromkeys((np.array, np.asarray, np.asanyarray), _array),
    operator.getitem: _getitem,
    np.where: _where,
    np.select: _select,
    np.concatenate: _concatenate,
    np.clip: _scalar(_clip),
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.matmul: _product(np.matmul),
    np.dot: _product(np.dot),
    np.outer: _outer_product,
    np.ptp: lambda a, axis=None, *, keepdims=False: np.subtract(
        *(f(a, axis, keepdims=keepdims) for f in (np.max, np.min))
    ),
    np.average: _average,
    np.interp: _scalar(_interp),
    np.searchsorted: _scalar(_searchsorted),
    np.astype: _astype,
    np.ndarray.astype: _astype,
}
del FUNCTIONS[np.allclose], FUNCTIONS[np.ndarray.view]
_BEFORE_OUT = {function: place for function in FUNCTIONS if (place := _position_of_out(function)) is not None}
