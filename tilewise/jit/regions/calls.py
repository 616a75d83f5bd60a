"""Recognises and traces the calls that have rules: those of NumPy, `math` and some builtins."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from ...numpy import vectorized
from ...numpy.arraylike import function_name
from ..python.attributes import UserObject, class_attribute
from . import creation, cupy, functions, objects, sharing
from .dispatch import COMPLETE_RULES
from .encodings import TIME_CLASSES, times_need_units
from .tracer import Tracer
from .trees import leaves
from .ufuncs import type_example
from .values import (
    ARRAY_STAND_INS,
    NO_UNIT,
    Method,
    Number,
    NumPyFunction,
    NumPyType,
    Opaque,
    RegionIterator,
    RegionRule,
    Selection,
    Traced,
    TracedArray,
    class_of,
    decline,
    is_number,
)

_SCALAR_CLASSES = {np.dtype(code).type for code in "?bhilqBHILQefdFD"}
# The prologue calls these, on anything but arrays.
_NUMBER_FUNCTIONS: set[NumPyFunction] = {
    *(function for function in vars(math).values() if isinstance(function, types.BuiltinFunctionType)),
    *(float, int, complex, round, pow, divmod, min, max, range),
    *(np.dtype, np.finfo, np.iinfo, np.issubdtype, np.promote_types),
}
# For each of these methods, `x.name(...)` is `np.name(x, ...)`.
_METHODS_AS_FUNCTIONS = set(
    "sum prod mean var std any all min max argmin argmax squeeze swapaxes ravel repeat take dot round "
    "cumsum cumprod put".split()
)
# Other text for a date may warn of its time zone, or read the clock, as "today" does.
_PLAIN_DATE = r"(?i)nat|-?\d+(-\d\d){0,2}([T ]\d\d(:\d\d){0,2}(\.\d+)?)?"
_HOST_ONLY = (np.asarray, np.asanyarray, np.array, np.ascontiguousarray)  # which refuse an array of CuPy's


class CallEvaluator(Protocol):
    """This is what the rules of builtins need of `expressions.Evaluator`. Each takes one first."""

    tracer: Tracer

    def operate(self, python: Callable[..., Any], *operands: Traced) -> Traced: ...
    def call(self, callee: Traced, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced: ...


def _is_instance(evaluator: CallEvaluator, value: Traced, kinds: Traced) -> bool:
    kinds = objects.resolve_opaque(evaluator.tracer, kinds)
    if any(type(kind) is not type for kind in leaves(kinds)) or type(value) in (Method, RegionIterator):
        decline("a class may have a test of its own")
    kind = class_of(value)
    if type(value) is Opaque and class_attribute(kind, "__class__") is not vars(object)["__class__"]:
        decline("an object may claim another class")
    return issubclass(kind, kinds)


def _sum(evaluator: CallEvaluator, values: Traced, start: Traced = 0) -> Traced:
    tracer = evaluator.tracer
    items = list(objects.iterate(tracer, values))
    if all(map(is_number, items)):  # Python's `sum` adds floats more exactly than `+` in turn.
        return tracer.call_on_numbers(sum, items, objects.resolve_opaque(tracer, start))
    return functools.reduce(functools.partial(evaluator.operate, operator.add), items, start)


def _map(evaluator: CallEvaluator, function: Traced, *iterables: Traced) -> RegionIterator:
    iterators = [objects.iterate(evaluator.tracer, iterable) for iterable in iterables]
    return RegionIterator(evaluator.call(function, args, {}) for args in zip(*iterators, strict=False))


def _zip(evaluator: CallEvaluator, *iterables: Traced, strict: bool = False) -> RegionIterator:
    iterators = [objects.iterate(evaluator.tracer, iterable) for iterable in iterables]
    return RegionIterator(zip(*iterators, strict=strict))


def _enumerate(evaluator: CallEvaluator, iterable: Traced, start: Traced = 0) -> RegionIterator:
    first = operator.index(start)
    return RegionIterator(enumerate(objects.iterate(evaluator.tracer, iterable), first))


def _next(evaluator: CallEvaluator, iterator: Traced, *default: Traced) -> Traced:
    if type(iterator) is not RegionIterator:
        decline("it advances an iterator that the region has not made")
    for item in itertools.chain(iterator.items, default):
        return item
    decline("an iterator has no more items")


def _quantifier(function: Callable[[Iterable[bool]], bool]) -> RegionRule:
    """Return the rule of `any` or of `all`."""

    def rule(evaluator: CallEvaluator, values: Traced) -> bool:
        tracer = evaluator.tracer
        return function(objects.truth(tracer, item) for item in objects.iterate(tracer, values))

    return rule


def _attribute_rule(name: str) -> RegionRule:
    """Return the rule of a function that gives an attribute of an array, as `np.shape` does."""

    def rule(evaluator: CallEvaluator, array: Traced) -> Traced:
        if type(array) is not TracedArray:
            decline("an operand is not an array")
        return objects.attribute(evaluator.tracer, array, name)

    return rule


def _result_type(evaluator: CallEvaluator, *values: Traced) -> NumPyType:
    return np.result_type(*map(type_example, objects.resolve_opaque(evaluator.tracer, values)))


# These rules take an evaluator, and then the arguments as they are, with any `Opaque` unresolved.
_BUILTIN_RULES: dict[NumPyFunction, RegionRule] = {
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
    slice: lambda evaluator, *bounds: slice(*bounds),
    np.shape: _attribute_rule("shape"),
    np.size: _attribute_rule("size"),
    np.ndim: lambda evaluator, value: 0 if is_number(value) else _attribute_rule("ndim")(evaluator, value),
    np.result_type: _result_type,
}
_ARRAY_FUNCTIONS = {*functions.FUNCTIONS, *sharing.FUNCTIONS, *creation.FUNCTIONS, *COMPLETE_RULES}
_ARRAY_FUNCTIONS -= {operator.getitem, operator.setitem}  # Their rules serve only for subscripts.
# A callee is looked up by its id, since hashing it could run the user's code.
_KNOWN_IDS = set(
    map(id, (*_BUILTIN_RULES, *_NUMBER_FUNCTIONS, *_SCALAR_CLASSES, *TIME_CLASSES, *_ARRAY_FUNCTIONS))
)
# Each lookup of a method such as `np.add.reduce` gives a new object, so its id is of no use.
_UFUNC_METHODS = {
    (method.__self__, method.__name__): method
    for method in _ARRAY_FUNCTIONS
    if type(method) is types.BuiltinMethodType and type(method.__self__) is np.ufunc
}


def known_function(callee: UserObject) -> NumPyFunction | None:
    """Return the function whose rule serves for a callee, or None if there is none."""
    kind = type(callee)
    if kind is np.ufunc:  # `np.frompyfunc` makes one that runs the user's code, on objects.
        return None if all("O" in loop for loop in callee.types) else callee
    if kind is types.BuiltinMethodType and type(callee.__self__) is np.ufunc:
        return _UFUNC_METHODS.get((callee.__self__, callee.__name__))
    if id(callee) in _KNOWN_IDS or vectorized.is_vectorized(callee):
        return callee
    namesake = cupy.namesake(callee)
    return None if namesake is None else known_function(namesake)


def _is_on_gpu(array: TracedArray | Selection) -> bool:
    return class_of(array) is not np.ndarray and array.tracer.is_on_gpu


def call_known(
    evaluator: CallEvaluator,
    function: NumPyFunction,
    is_from_cupy: bool,
    args: Sequence[Traced],
    kwargs: dict[str, Traced],
) -> Traced:
    """Return the result of a function that `known_function` has given, perhaps for one of CuPy's."""
    tracer = evaluator.tracer
    if function in _BUILTIN_RULES:
        return _BUILTIN_RULES[function](evaluator, *args, **kwargs)
    args, kwargs = objects.resolve_opaque(tracer, (tuple(args), kwargs))
    arrays = [leaf for leaf in leaves((args, kwargs)) if type(leaf) in ARRAY_STAND_INS]
    if is_from_cupy and not (arrays and all(map(_is_on_gpu, arrays))):
        decline("CuPy makes an array on the GPU from what is not there")
    if not is_from_cupy and function in _HOST_ONLY and any(map(_is_on_gpu, arrays)):
        decline("NumPy is given an array that is on a GPU")
    if function in _NUMBER_FUNCTIONS:
        if arrays or kwargs:
            decline(f"{function.__name__}() needs the values of an array")
        result = tracer.call_on_numbers(function, *args)
        if type(result) is range:  # `objects.iterate` takes a range only as an `Opaque`.
            return tracer.stand_in_for(tracer.prologue.derive(function, *args))
        return result
    if function in TIME_CLASSES:
        text = args[0] if function is np.datetime64 and isinstance(args[0], str | bytes) else "NaT"
        if arrays or kwargs or type(text) is not str or not re.fullmatch(_PLAIN_DATE, text):
            decline(f"{function_name(function)} is called on an array, or on text that is not a plain date")
        has_unit = text.lower() != "nat" if len(args) < 2 else args[1] not in (None, "generic")
        if not has_unit and times_need_units():
            decline(NO_UNIT)
        return tracer.call_on_numbers(function, *args)
    if function in _SCALAR_CLASSES:
        (value,) = args
        if arrays:
            decline(f"{function_name(function)} is called on an array")
        return tracer.call_on_numbers(function, value)
    return tracer.call(function, *args, **kwargs)


def _one_or_tuple(args: Sequence[Traced]) -> Traced:
    """Return the shape or the axes that a method was given, as one argument or as several."""
    return args[0] if len(args) == 1 else tuple(args)


def _call_array_method(
    array: TracedArray | Selection, name: str, args: Sequence[Traced], kwargs: dict[str, Traced]
) -> Traced:
    call = array.tracer.call
    if name in _METHODS_AS_FUNCTIONS:
        return call(getattr(np, name), array, *args, **kwargs)
    if name == "astype":
        return array.astype(*args, **kwargs)
    if name in ("conj", "conjugate") and array.dtype.kind in "iufc" and not (args or kwargs):
        return call(np.conjugate, array) if array.dtype.kind == "c" else array
    if isinstance(array, Selection):
        decline(f".{name}() has no rule for a selection")
    if name == "clip":
        return array.clip(*args, **kwargs)
    if name == "copy" and not array.is_scalar:
        return array.copy(*args, **kwargs)
    if name == "flatten" and not (args or kwargs):
        return call(np.ravel, array.copy())
    if name == "reshape" and not kwargs:
        return call(np.reshape, array, _one_or_tuple(args))
    if name == "transpose" and not kwargs:
        return call(np.transpose, array, _one_or_tuple(args) if args else None)
    if name == "view":
        return call(np.ndarray.view, array, *args, **kwargs)
    decline(f".{name}() has no rule")


def _call_dict_method(tracer: Tracer, owner: Traced, name: str, args: Sequence[Traced]) -> Traced:
    mapping = objects.as_dict(tracer, owner)
    if name != "get":  # It is `items`, `keys` or `values`.
        return RegionIterator(iter(getattr(mapping, name)(*args)))
    key, *default = args
    if type(key) is Number:
        decline("a key may change")
    return mapping.get(objects.resolve_opaque(tracer, key), *default)


def call_method(tracer: Tracer, method: Method, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced:
    """Return the result of a method of an array, a string, a list, a dict or a labelled object."""
    owner, name = method
    if objects.is_labelled(owner) and (library := objects.library_among(owner)):
        return library.call_method(tracer, method, args, kwargs)
    if type(owner) in ARRAY_STAND_INS:
        args, kwargs = objects.resolve_opaque(tracer, (tuple(args), kwargs))
        return _call_array_method(owner, name, args, kwargs)
    if kwargs or (class_of(owner) is list and type(owner) is not list):
        decline("it changes a list that the region has not made")
    if class_of(owner) is str:
        return tracer.call_on_numbers(getattr(str, name), *objects.resolve_opaque(tracer, (owner, *args)))
    if name == "append":
        return owner.append(*args)
    if name == "extend":
        return owner.extend(list(objects.iterate(tracer, *args)))
    return _call_dict_method(tracer, owner, name, args)
