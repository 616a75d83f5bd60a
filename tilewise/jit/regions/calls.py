"""The calls that a region has rules for: NumPy's functions and methods, `math`, and some builtins."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ...numpy import vectorized
from ...numpy.arraylike import spelled
from ..python.attributes import class_attribute
from . import assignment, creation, cupy, functions, objects, sharing
from .tracer import Tracer
from .trees import leaves
from .ufuncs import example
from .values import (
    Method,
    Number,
    Opaque,
    RegionIterator,
    Selection,
    TracedArray,
    class_of,
    decline,
    is_number,
)

_SCALAR_TYPES = {np.dtype(code).type for code in "?bhilqBHILQefd"}
_OF_NUMBERS = {
    *(function for function in vars(math).values() if isinstance(function, types.BuiltinFunctionType)),
    *(
        float,
        int,
        round,
        pow,
        divmod,
        min,
        max,
        range,
        np.dtype,
        np.finfo,
        np.iinfo,
        np.issubdtype,
        np.promote_types,
    ),
}
_AS_FUNCTIONS = (
    "sum prod mean var std any all min max argmin argmax squeeze swapaxes ravel repeat take dot round"
)
_HOST_ONLY = (np.asarray, np.asanyarray, np.array, np.ascontiguousarray)  # which refuse an array of CuPy's


class CallEvaluator(Protocol):
    """What the rules of builtins need of `expressions.Evaluator`."""

    tracer: Tracer

    def operate(self, python: Callable[..., Any], *operands: Any) -> Any: ...
    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...


def _is_instance(evaluator: CallEvaluator, value: Any, kinds: Any) -> bool:
    kinds = objects.plain(evaluator.tracer, kinds)
    if any(type(kind) is not type for kind in leaves(kinds)) or type(value) in (Method, RegionIterator):
        decline("a class may have a test of its own")
    if (
        type(value) is Opaque
        and class_attribute(class_of(value), "__class__") is not vars(object)["__class__"]
    ):
        decline("an object may claim another class")
    return issubclass(class_of(value), kinds)


def _sum(evaluator: CallEvaluator, values: Any, start: Any = 0) -> Any:
    items = list(objects.iterate(evaluator.tracer, values))
    if all(map(is_number, items)):  # Python adds floats more exactly than in turn
        return evaluator.tracer.derived(sum, items, objects.plain(evaluator.tracer, start))
    return functools.reduce(functools.partial(evaluator.operate, operator.add), items, start)


def _map(evaluator: CallEvaluator, function: Any, *iterables: Any) -> RegionIterator:
    columns = [objects.iterate(evaluator.tracer, each) for each in iterables]
    return RegionIterator(evaluator.call(function, row, {}) for row in zip(*columns, strict=False))


def _zip(evaluator: CallEvaluator, *iterables: Any, strict: bool = False) -> RegionIterator:
    return RegionIterator(
        zip(*(objects.iterate(evaluator.tracer, each) for each in iterables), strict=strict)
    )


def _enumerate(evaluator: CallEvaluator, iterable: Any, start: Any = 0) -> RegionIterator:
    return RegionIterator(
        zip(itertools.count(operator.index(start)), objects.iterate(evaluator.tracer, iterable))
    )


def _next(evaluator: CallEvaluator, iterator: Any, *default: Any) -> Any:
    if type(iterator) is not RegionIterator:
        decline("it advances an iterator that the region has not made")
    for item in itertools.chain(iterator.items, default):
        return item
    decline("an iterator has no more items")


def _quantifier(function: Callable[..., bool]) -> Callable[..., bool]:
    """Return the rule of `any` or of `all`."""

    def rule(evaluator: CallEvaluator, values: Any) -> bool:
        tracer = evaluator.tracer
        return function(objects.truth(tracer, item) for item in objects.iterate(tracer, values))

    return rule


def _of_array(name: str) -> Callable[..., Any]:
    def rule(evaluator: CallEvaluator, array: Any) -> Any:
        if type(array) is not TracedArray:
            decline("an operand is not an array")
        return objects.attribute(evaluator.tracer, array, name)

    return rule


def _result_type(evaluator: CallEvaluator, *values: Any) -> Any:
    given = objects.plain(evaluator.tracer, values)
    return np.result_type(*(example(each) for each in given))


_RULES: dict[Any, Callable[..., Any]] = {
    isinstance: _is_instance,
    sum: _sum,
    map: _map,
    next: _next,
    any: _quantifier(any),
    all: _quantifier(all),
    zip: _zip,
    enumerate: _enumerate,
    len: lambda evaluator, value: objects.length(evaluator.tracer, value),
    bool: lambda evaluator, value: objects.truth(evaluator.tracer, value),
    abs: lambda evaluator, value: evaluator.operate(operator.abs, value),
    list: lambda evaluator, items=(): list(objects.iterate(evaluator.tracer, items)),
    tuple: lambda evaluator, items=(): tuple(objects.iterate(evaluator.tracer, items)),
    slice: lambda evaluator, *ends: slice(*ends),
    np.shape: _of_array("shape"),
    np.size: _of_array("size"),
    np.ndim: lambda evaluator, value: 0 if is_number(value) else _of_array("ndim")(evaluator, value),
    np.result_type: _result_type,
}
_OF_ARRAYS = {*functions.FUNCTIONS, *sharing.FUNCTIONS, *creation.FUNCTIONS, *assignment.WRITES}
_KNOWN = {id(function): function for function in (*_RULES, *_OF_NUMBERS, *_SCALAR_TYPES, *_OF_ARRAYS)}
del _KNOWN[id(operator.getitem)], _KNOWN[id(operator.setitem)]
_UFUNC_METHODS = {
    (each.__self__, each.__name__): each
    for each in _OF_ARRAYS
    if type(getattr(each, "__self__", 0)) is np.ufunc
}


def known_function(callee: Any) -> Any:
    """Return the function whose rule serves for a callee, or None if there is none."""
    kind = type(callee)
    if kind is np.ufunc:  # `np.frompyfunc` makes one that runs the user's code
        return None if all("O" in loop for loop in callee.types) else callee
    if kind is types.BuiltinMethodType and type(callee.__self__) is np.ufunc:
        return _UFUNC_METHODS.get((callee.__self__, callee.__name__))
    if id(callee) in _KNOWN or vectorized.is_vectorized(callee):
        return callee
    twin = cupy.namesake(callee)
    return None if twin is None else known_function(twin)


def _is_on_gpu(value: Any) -> bool:
    return (
        type(value) in (TracedArray, Selection)
        and class_of(value) is not np.ndarray
        and value.tracer.is_on_gpu
    )


def call_known(
    evaluator: CallEvaluator, function: Any, is_cupys: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Return the result of a function that `known_function` has given."""
    tracer = evaluator.tracer
    if function in _RULES:
        return _RULES[function](evaluator, *args, **kwargs)
    args, kwargs = objects.plain(tracer, (tuple(args), kwargs))
    arrays = [leaf for leaf in leaves((args, kwargs)) if type(leaf) in (TracedArray, Selection)]
    if is_cupys and not (arrays and all(map(_is_on_gpu, arrays))):
        decline("CuPy makes an array on the GPU from what is not there")
    if not is_cupys and function in _HOST_ONLY and any(map(_is_on_gpu, arrays)):
        decline("NumPy is given an array that is on a GPU")
    if function in _OF_NUMBERS:
        if arrays or kwargs:
            decline(f"{function.__name__}() needs the values of an array")
        found = tracer.derived(function, *args)
        return tracer.wrapped(tracer.host.derive(function, *args)) if type(found) is range else found
    if function in _SCALAR_TYPES:
        (value,) = args
        if arrays:
            decline(f"{spelled(function)} is called on an array")
        return tracer.derived(function, value)
    return tracer.call(function, *args, **kwargs)


def _one_or_several(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _array_method(array: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call = array.tracer.call
    if name in _AS_FUNCTIONS.split():
        return call(getattr(np, name), array, *args, **kwargs)
    if type(array) is Selection:
        return (
            array.astype(*args, **kwargs)
            if name == "astype"
            else decline(f".{name}() has no rule for a selection")
        )
    if name == "astype":
        return array.astype(*args, **kwargs)
    if name == "clip":
        return array.clip(*args, **kwargs)
    if name == "copy" and not array.is_scalar:
        return array.copy(*args, **kwargs)
    if name == "flatten" and not (args or kwargs):
        return call(np.ravel, array.copy())
    if name == "reshape" and not kwargs:
        return call(np.reshape, array, _one_or_several(args))
    if name == "transpose" and not kwargs:
        return call(np.transpose, array, _one_or_several(args) if args else None)
    if name == "view":
        return call(np.ndarray.view, array, *args, **kwargs)
    decline(f".{name}() has no rule")


def call_method(evaluator: CallEvaluator, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of a method of an array, a string, a list or a dict."""
    tracer, (owner, name) = evaluator.tracer, method
    if type(owner) in (TracedArray, Selection):
        return _array_method(owner, name, *objects.plain(tracer, (tuple(args), kwargs)))
    if kwargs or (class_of(owner) is list and type(owner) is not list):
        decline("it changes a list that the region has not made")
    if class_of(owner) is str:
        return tracer.derived(getattr(str, name), *objects.plain(tracer, (owner, *args)))
    if name == "append":
        return owner.append(*args)
    if name == "extend":
        return owner.extend(list(objects.iterate(tracer, *args)))
    mapping = objects.as_dict(tracer, owner)
    if name == "get":
        key, *default = args
        return (
            mapping.get(objects.plain(tracer, key), *default)
            if type(key) is not Number
            else decline("a key may change")
        )
    return RegionIterator(iter(getattr(mapping, name)(*args)))
