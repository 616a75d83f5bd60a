"""NumPy's functions whose types, or whose sharing of memory, `jit` must get just as NumPy does."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...functions import concat, select
from ...memory.dtypes import data_type
from ...memory.errors import Unimplemented
from ...primitives.graph.casts import Reinterpret
from ...primitives.graph.checks import Demand
from ...primitives.graph.reductions import Reduce, as_axes
from .. import compounds, rearranging, rules, subscripts
from ..arraylike import OUTSIDE, arrays, called, indices, leader, spelled
from . import selections
from .assignment import WRITES
from .ufuncs import converted, kind_of
from .values import Array, Ravel, Storage, cast

Rule = Callable[..., Any]


def _example(value: Any) -> Any:
    """Something of the same type, from which NumPy itself can tell that of a result."""
    if type(value) in (list, tuple):
        return type(value)(map(_example, value))
    if type(value) is not Array:
        return value.__class__(1) if isinstance(value, int | float | np.number) else value
    return value.scalar(1) if value.scalar in (int, float, bool) else np.ones((1,) * value.ndim, value.dtype)


def _result_type(*values: Any) -> np.dtype[Any]:
    return np.result_type(*map(_example, values))


def _operands(*values: Any) -> list[Any]:
    tracer = leader(*values).tracer
    return [x if tracer.is_number(x) else tracer.array(x) for x in values]


def _scalar(rule: Rule) -> Rule:
    """It gives a scalar in place of an array of rank 0."""

    @functools.wraps(rule)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        found = rule(*args, **kwargs)
        return (
            found.detached(np.generic) if type(found) is Array and not (found.ndim or found.scalar) else found
        )

    return wrapper


def _getitem(a: Array, key: Any) -> Any:
    if (joined := subscripts.channels(a, key)) is not None:
        a.tracer.transposed = True
        return joined
    items = subscripts.parsed(a, key)
    if any(map(subscripts.is_mask, items)):
        return selections.through(a, items)[1]
    found = subscripts.subscript(a, tuple(slice(*x) if isinstance(x, tuple) else x for x in items))
    looked_up = [item for item in items if type(item) is Array]
    a.tracer.transposed |= bool(looked_up) and type(items[0]) is not Array  # NumPy puts indices outermost
    if found.ndim and looked_up and all(item.scalar for item in looked_up):  # for NumPy, integers give a view
        found.doubts = a.doubted(), found.doubted()
    if found.ndim or any(item is ... for item in items):
        return found
    return a.tracer.wrapped(found.register) if found.storage.symbol is None else found.detached(np.generic)


def _ravel(a: Array, order: str = "C") -> Any:
    found = rearranging.VIEWS[np.ravel](a, order)
    found.steps = *found.steps[:-1], Ravel((-1,))
    if a.ndim == 1:
        found.doubts += (a.doubted(a.is_whole),)
    return found


def _chosen(dtype: np.dtype[Any], number: Any) -> Any:
    return np.where(True, number, np.zeros((), dtype)).item()


def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        raise Unimplemented(
            "np.where(condition) has a length that depends on values; index with the mask itself"
        )
    lead = leader(condition, x, y)
    _, *choices = _operands(lead, x, y)
    dtype, tracer = _result_type(*choices), lead.tracer
    symbols = [converted(tracer, each, dtype, _chosen) for each in choices]
    return Array(tracer, Storage(select(lead.as_array(condition).symbol, *symbols, dtype=dtype)))


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    lead = leader(condlist, choicelist, default)
    conditions, (_, *choices) = list(map(lead.as_array, condlist)), _operands(lead, *choicelist, default)
    dtype = np.select(_example(conditions), _example(choices[:-1]), _example(choices[-1])).dtype
    *typed, default = (lead.as_array(lead.tracer.stored(each, dtype), dtype) for each in choices)
    return compounds.FUNCTIONS[np.select](conditions, typed, default)


def _piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    conditions = arrays(x, *(condlist if isinstance(condlist, list | tuple) else [condlist]))[1:]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(operator.or_, conditions))
    found = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        found[condition] = piece(x[condition], *args, **kwargs) if callable(piece) else piece
    return found


def _concatenate(values: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [a.reshape(-1) if axis is None else a for a in arrays(*values)]
    dtype = np.concatenate(_example(parts), axis or 0, dtype=dtype, casting=casting).dtype
    joined = concat([cast(a.symbol, dtype) for a in parts], operator.index(axis or 0))
    return Array(parts[0].tracer, Storage(joined))


def _within(dtype: np.dtype[Any], side: int, bound: int) -> int:
    return (max, min)[side](bound, (np.iinfo(dtype).min, np.iinfo(dtype).max)[side])


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = {
        side: x
        for side, x in enumerate((min if a_min is None else a_min, max if a_max is None else a_max))
        if x is not None
    }
    a, *given = _operands(a, *bounds.values())
    found, tracer = a.astype(_result_type(a, *given)), a.tracer
    for side, bound in zip(bounds, given, strict=True):
        if a.dtype.kind in "iu" and kind_of(bound) is int and type(bound) is not Array:
            bound = tracer.wrapped(tracer.derived(_within, a.dtype, side, bound))
        found = (np.maximum, np.minimum)[side](found, bound)
    return found


def _astype(a: Array, dtype: Any, order: str = "K") -> Array:
    if not np.dtype(dtype).isnative:
        raise Unimplemented(f"a result of another byte order is not traced; {OUTSIDE}")
    found = Array(a.tracer, Storage(cast(a.symbol, dtype)))
    return (found if order == "K" else found.copy(order)).detached(a.scalar and np.generic)


def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Any:
    a = leader(object).as_array(object, dtype)
    a = a.detached() if a.scalar else a
    if copy or (dtype is not None and np.dtype(dtype) != a.dtype):
        a = _astype(a, a.dtype.newbyteorder("=") if dtype is None else dtype, order or "K")
    elif order in ("C", "F"):  # NumPy copies only if it must
        given, a = a, a.copy(order)
        a.doubts = given.doubted(), a.doubted()
    return a[(*[None] * (ndmin - a.ndim), ...)] if ndmin > a.ndim else a


def _as_array(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _array(a, dtype, copy=copy, order=order)


def _view(a: Array, dtype: Any) -> Any:
    dtype = np.dtype(dtype)
    if dtype.itemsize == a.itemsize and a.dtype.isnative:
        found = a.viewed(Reinterpret(dtype=data_type(dtype)))
        return found.detached(np.generic) if a.scalar else found
    if 4 in (data_type(dtype).bits, a.info.dtype.bits):
        a.tracer.refuse("a 4-bit array is viewed only as a type of one byte")
    found = rearranging.COPIES[np.ndarray.view](a, dtype)
    found.doubts = a.doubted(), found.doubted()
    return found


def _as_python(kind: type | None) -> Rule:
    def rule(a: Array) -> Any:
        own = kind or {"b": bool, "i": int, "u": int}.get(a.dtype.kind, float)
        if own is int and (a.is_float or a.dtype == np.uint64):
            a.note(Demand("an integer from an array must be finite and fit 63 bits"), abs(a) < 2.0**63)
        return (a.reshape(()) if a.ndim else a).astype(own).detached(own)

    return rule


def _reduction(function: Any, name: str = "") -> Rule:
    """NumPy gives the result's type. `name` is the reduction if it is one whose source may need a cast."""

    def rule(a: Array, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() & {"where", "initial"}:
            return _with_identity(function, a, *args, **kwargs)
        args, kwargs = a.tracer.concrete(args), a.tracer.concrete(kwargs)
        with np.errstate(all="ignore"):
            like = function(
                _example(a), *args, **{k: 0 if k in ("ddof", "correction") else x for k, x in kwargs.items()}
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
            found = Array(
                a.tracer, Storage(called(function, rules.FUNCTIONS[function], (source, *args), kwargs))
            )
        scalar = (
            None
            if isinstance(like, np.ndarray)
            else np.generic
            if isinstance(like, np.generic)
            else type(like)
        )
        return a.as_array(found).astype(dtype).detached(scalar)

    return rule


def _with_identity(
    function: Any, a: Array, *args: Any, where: Any = True, initial: Any = None, **kwargs: Any
) -> Any:
    """`where=` and `initial=`. Without an initial value, a minimum or a maximum has no identity."""
    ufunc = _FOLDS.get(function)
    if ufunc is None or (ufunc.identity is None and (initial is None or 0 in a.shape)):
        raise Unimplemented(f"{spelled(function)} is not traced with this where= or initial=; reduce x[mask]")
    identity = a.assignable(initial if ufunc.identity is None else ufunc.identity)
    found = function(np.where(np.broadcast_to(a.as_array(where), a.shape), a, identity), *args, **kwargs)
    return found if initial is None else ufunc(found, found.assignable(initial))


def joined(tracer: Any, joiner: Any, key: Any) -> Any:
    """`np.r_[...]` and `np.c_[...]`."""
    given = key if type(key) is tuple else (key,)
    if any(isinstance(item, str | slice) for item in given):
        tracer.refuse("np.r_ and np.c_ are not traced with a range or a string; use np.concatenate")
    operands = _operands(*given)
    parts = [np.atleast_1d(tracer.array(x).astype(_result_type(*operands))) for x in operands]
    return (
        np.concatenate(parts)
        if joiner is np.r_
        else np.concatenate([x[:, None] if x.ndim == 1 else x for x in parts], -1)
    )


def _round(number: Array, digits: Any = None) -> Any:
    if number.scalar is not np.generic:
        raise Unimplemented("round() is traced on NumPy's scalars; use np.round")
    return (
        _as_python(int)(np.rint(number) if number.is_float else number)
        if digits is None
        else np.round(number, digits)
    )


def _whole(
    name: str, result: Any, a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    """A sum or a product of integers, which wraps."""
    if name == "mean":
        raise Unimplemented("a mean in an integer type is not traced; divide the sum")
    own = {"sum": "any", "prod": "all"}[name] if result.kind == "b" else f"wrapping_{name}"
    node, x = (
        Reduce(own, as_axes(axis), bool(keepdims)),
        cast(a.symbol, result) if a.is_float or result.kind == "b" else a.symbol,
    )
    return a.note(node, Array(a.tracer, Storage(x)))


def _along_0(function: Any) -> Rule:
    return lambda array, axis=0, dtype=None, *, keepdims=False: function(
        array if dtype is None or function in (np.sum, np.prod) else array.astype(dtype),
        axis,
        keepdims=keepdims,
        **({"dtype": dtype} if function in (np.sum, np.prod) else {}),
    )


def _in_f64(rule: Rule) -> Rule:
    def wrapper(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
        return rule(*(a.astype(np.float64) for a in arrays(x, xp, fp)), left, right)

    return wrapper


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


def _full_like(function: Any) -> Rule:
    rule = rearranging.COPIES[function]

    @functools.wraps(rule)
    def wrapper(a: Any, *args: Any, **kwargs: Any) -> Any:
        lead = leader(a, *args, *kwargs.values())
        return rule(lead.as_array(a).detached(), *args, **kwargs)

    return wrapper


def created(tracer: Any, function: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.zeros` and its kin, as one number that is spread."""
    if function is np.full:
        fill, *rest = args or [kwargs.pop("fill_value")]
        value = tracer.array(fill)
        value = value.astype(np.full(0, _example(value).ravel()[0], *rest, **kwargs).dtype)
    else:
        value = tracer.array((np.zeros if function is np.empty else function)((), *args, **kwargs))
    return Array(tracer, Storage(np.broadcast_to(value.symbol, indices(shape))))  # type: ignore[arg-type]


_CAST_FIRST = {getattr(np, name): name for name in ("sum", "prod", "mean", "var", "std")}
_FOLDS: dict[Any, Any] = {
    np.sum: np.add, np.prod: np.multiply, np.any: np.logical_or, np.all: np.logical_and,
    np.amin: np.minimum, np.amax: np.maximum, np.min: np.minimum, np.max: np.maximum,
}  # fmt: skip
_PLAIN = (np.min, np.max, np.amin, np.amax, np.argmin, np.argmax, np.any, np.all, np.count_nonzero)
# These never read values, so they are traced even on what Python could work out: views must share memory.
ALWAYS: dict[Any, Rule] = {
    **rearranging.VIEWS,
    **WRITES,
    np.ravel: _ravel,
    np.asarray: _as_array,
    np.asanyarray: _as_array,
    np.ascontiguousarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1),
    np.result_type: _result_type,
    np.isscalar: lambda element: bool(getattr(element, "scalar", None)),
    np.iterable: lambda y: type(y) is not Array or y.ndim > 0,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
}
FUNCTIONS: dict[Any, Rule] = {
    **rules.SHARED,
    **ALWAYS,
    **{
        function: _scalar(rules.SHARED[function])
        for function in (np.take, np.digitize, np.matmul, np.dot, np.polyval)
    },
    **{function: _reduction(function, name) for function, name in _CAST_FIRST.items()},
    **{function: _reduction(function, "norm") for function in (np.linalg.norm, np.linalg.vector_norm)},
    **{function: _reduction(function) for function in (*_PLAIN, *compounds.REDUCTIONS)},
    **{
        function: _full_like(function)
        for function in (np.zeros_like, np.ones_like, np.empty_like, np.full_like)
    },
    **{ufunc.reduce: _along_0(function) for function, ufunc in _FOLDS.items()},
    operator.getitem: _getitem,
    np.where: _where,
    np.select: _select,
    np.piecewise: _piecewise,
    np.concatenate: _concatenate,
    np.clip: _scalar(_clip),
    np.ptp: lambda a, axis=None, *, keepdims=False: np.subtract(
        *(f(a, axis, keepdims=keepdims) for f in (np.max, np.min))
    ),
    np.average: _average,
    np.allclose: lambda *args, **kwargs: _as_python(bool)(np.all(np.isclose(*args, **kwargs))),
    np.interp: _scalar(_in_f64(subscripts.interp)),
    np.searchsorted: _scalar(_searchsorted),
    np.array: _array,
    np.astype: lambda x, dtype, *, copy=True: x.astype(dtype, copy=copy),
    np.ndarray.astype: _astype,
    np.ndarray.view: _view,
    np.ndarray.item: _as_python(None),
    builtins.float: _as_python(float),
    builtins.round: _round,
    np.array_equal: lambda a1, a2: (
        np.shape(a1) == np.shape(a2) and _as_python(bool)(np.all(np.equal(a1, a2)))
    ),
    builtins.int: _as_python(int),
}
