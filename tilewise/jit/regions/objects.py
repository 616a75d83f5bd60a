"""Python's own operations on what the builder holds: attributes, items, truth, identity and iteration.

None of them runs the user's code. What would need to is declined.
"""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..python.attributes import MISSING, class_attribute, stored_attribute
from .host import NARROW
from .tracer import Tracer
from .trees import leaves, mapped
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

MOST_ITEMS = NARROW  # of a loop or a sequence that a region takes one by one
_IMMUTABLE = (str, bytes, range, type, np.ufunc, np.finfo, np.iinfo)
_NAMES = {str, type}
_PLAIN_METHODS: dict[type, tuple[str, ...]] = {
    list: ("append", "extend"),
    dict: ("get", "items", "keys", "values"),
    str: ("lower", "upper", "startswith", "endswith"),
}


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or issubclass(type(value), np.dtype)


def _is_short(sequence: Any) -> bool:
    return len(sequence) <= MOST_ITEMS


def _is_sequence(value: Any) -> bool:
    """Return whether a value is a list or a tuple, which may be a named one."""
    kind = class_of(value)
    methods = ("__getitem__", "__iter__", "__len__")
    is_tuple = issubclass(kind, tuple) and all(
        class_attribute(kind, name) is vars(tuple)[name] for name in methods
    )
    return is_tuple or kind is list


def _items(tracer: Tracer, sequence: Opaque) -> list[Any]:
    if not tracer.host.check(_is_short, sequence.register):
        decline(f"a loop or a sequence has more than {MOST_ITEMS} items")
    count = tracer.host.check(len, sequence.register)
    return [tracer.wrapped(tracer.host.derive(operator.getitem, sequence.register, n)) for n in range(count)]


def _has_name(names: Any, name: Any) -> bool | None:
    return name in names if _NAMES.issuperset(map(type, names)) else None


def is_among_names(tracer: Tracer, container: Any, value: Any) -> bool | None:
    """Return `value in container` if all are strings or classes, however many there are, and else None."""
    if type(container) is not Opaque or class_of(container) not in (list, tuple, set, frozenset):
        return None
    if class_of(value) not in _NAMES:
        return None
    return tracer.host.check(_has_name, container.register, tracer.argument(value))


def _keys(mapping: dict[Any, Any]) -> tuple[Any, ...] | None:
    is_plain = len(mapping) <= MOST_ITEMS and all(type(key) in (str, int) for key in mapping)
    return tuple(mapping) if is_plain else None


def as_dict(tracer: Tracer, value: Any) -> dict[Any, Any]:
    """Return the items of a small dict whose keys are strings or integers."""
    if type(value) is dict:
        return value
    keys = tracer.host.check(_keys, value.register) if class_of(value) is dict else None
    if keys is None:
        decline("a mapping is not a small dict")
    return {key: tracer.wrapped(tracer.host.derive(operator.getitem, value.register, key)) for key in keys}


def plain(tracer: Tracer, value: Any) -> Any:
    """Return a value as the rules take it, with constants and containers in place of opaque objects."""

    def opened(leaf: Any) -> Any:
        if type(leaf) in (Method, RegionIterator):
            decline("an operand is neither a number nor an array")
        if type(leaf) is not Opaque:
            return leaf
        kind, register = class_of(leaf), leaf.register
        if kind in (list, tuple):
            return plain(tracer, kind(_items(tracer, leaf)))
        if kind is slice:
            ends = (tracer.host.derive(getattr, register, end) for end in ("start", "stop", "step"))
            return plain(tracer, slice(*map(tracer.wrapped, ends)))
        if not _is_immutable(register.value):
            decline(f"an operand is a {kind.__name__}")
        return register.pin()

    return mapped(opened, value)


def _shape(array: Any) -> tuple[int, ...]:
    return array.shape


def shape(tracer: Tracer, array: TracedArray) -> tuple[Any, ...]:
    """Return an array's shape. That of a real one may change without a new region."""
    if not array.storage.source:
        return array.shape
    register = tracer.host.derive(_shape, array.register)
    register.is_from_shapes = _has_constant_bounds(array.storage.source)
    return tuple(tracer.wrapped(tracer.host.derive(operator.getitem, register, n)) for n in range(array.ndim))


def _has_constant_bounds(source: Any) -> bool:
    """Return whether an array is not a view that NumPy has cut at indices that may change."""
    is_cut = source.function is operator.getitem and hasattr(getattr(source.args[0], "value", None), "shape")
    return not is_cut or getattr(source.args[1], "is_from_shapes", True)


def _array_attribute(tracer: Tracer, array: Any, name: str) -> Any:
    if name in ("dtype", "ndim") or (type(array) is TracedArray and name == "itemsize"):
        return getattr(array, name)
    if type(array) is TracedArray:
        if name == "shape":
            return shape(tracer, array)
        if name == "size":
            return tracer.derived(math.prod, shape(tracer, array))
        if name in ("T", "mT", "real"):
            return tracer.call({"T": np.transpose, "mT": np.matrix_transpose, "real": np.real}[name], array)
        if name == "imag" and array.dtype.kind == "c":
            return tracer.wrapped(tracer.host.derive(getattr, array.register, name))
    if type(class_attribute(np.ndarray, name)) is not types.MethodDescriptorType:
        decline(f".{name} has no rule")
    if not hasattr(class_of(array), name):
        decline(f"there is no attribute {name}")
    return Method(array, name)


def attribute(tracer: Tracer, owner: Any, name: str) -> Any:
    """Return `owner.name`, or MISSING if the owner's class would compute it."""
    host, kind = tracer.host, class_of(owner)
    if type(owner) in (TracedArray, Selection):
        return _array_attribute(tracer, owner, name)
    if name in _PLAIN_METHODS.get(kind, ()):
        return Method(owner, name)
    if type(owner) is Number:
        if name not in ("dtype", "real", "imag", "ndim", "shape", "size"):
            decline(f".{name} of a number has no rule")
        return tracer.derived(getattr, owner, name)
    if type(owner) is not Opaque:
        if not _is_immutable(owner) or kind is type:
            decline(f".{name} has no rule")
        return tracer.wrapped(host.derive(getattr, owner, name))
    if kind is types.ModuleType:
        register = host.derive(vars(owner.register.pin()).get, name, MISSING)
    elif kind is not type and _is_immutable(owner.register.value):
        register = host.derive(getattr, owner.register, name)
    else:
        register = host.derive(stored_attribute, owner.register, name)
    if kind is types.ModuleType and owner.register.value is np and is_number(register.value):
        return register.pin()
    is_missing = type(register.value) is object and host.check(operator.is_, register, MISSING)
    return MISSING if is_missing else tracer.wrapped(register)


def item(tracer: Tracer, owner: Any, key: Any) -> Any:
    """Return `owner[key]`."""
    key = plain(tracer, key)
    if type(owner) is TracedArray:
        if owner.dtype.kind not in "biufc":
            decline(f"no kernel computes in {owner.dtype}")
        return tracer.call(operator.getitem, owner, key)
    if any(type(leaf) in (TracedArray, Selection) for leaf in leaves(key)):
        decline("an array indexes something that is not one")
    if type(owner) in (list, tuple, dict):
        return owner[mapped(lambda leaf: operator.index(leaf) if type(leaf) is Number else leaf, key)]
    is_by_name = class_of(owner) is dict and class_of(key) in (str, int)
    if type(owner) is not Opaque or not (_is_sequence(owner) or is_by_name):
        decline(f"it indexes a {class_of(owner).__name__}")
    derive = tracer.host.make if type(key) is slice else tracer.host.derive
    return tracer.wrapped(derive(operator.getitem, owner.register, tracer.argument(key)))


def length(tracer: Tracer, value: Any) -> Any:
    if type(value) is TracedArray:
        return shape(tracer, value)[0]
    if type(value) in (list, tuple, dict):
        return len(value)
    if type(value) is Selection:
        decline("the number of elements that a mask selects is not known")
    if type(value) is not Opaque or not (_is_sequence(value) or class_of(value) in (dict, str)):
        decline(f"it takes the length of a {class_of(value).__name__}")
    return tracer.derived(len, value)


def truth(tracer: Tracer, value: Any) -> bool:
    if type(value) is TracedArray and value.is_real and not tracer.is_large([value]):
        return tracer.on_host(bool, [value], {})
    if type(value) is not Opaque:
        return type(value) in (Method, RegionIterator) or bool(value)
    if class_of(value) not in (list, tuple, dict, str, types.FunctionType, types.ModuleType):
        decline(f"it takes the truth of a {class_of(value).__name__}")
    return tracer.host.check(bool, value.register)


def is_same(tracer: Tracer, a: Any, b: Any) -> bool:
    """Return `a is b`."""
    if any(each is None or each is ... or type(each) is bool for each in (a, b)):
        return a is b
    if type(a) is TracedArray and a is b:
        return True
    if not all(type(each) is Opaque or (_is_immutable(each) and type(each) is not str) for each in (a, b)):
        decline("it compares the identity of two values")
    return tracer.derived(operator.is_, a, b)


def iterate(tracer: Tracer, value: Any) -> Iterator[Any]:
    """Return the items of a short sequence, or of an iterator that the region has made."""
    if type(value) is RegionIterator:
        return value.items
    if type(value) in (list, tuple, dict):
        return iter(value)
    if type(value) is TracedArray and value.ndim:
        count = value.outline[0]
        if count > MOST_ITEMS:
            decline(f"a loop or a sequence has more than {MOST_ITEMS} items")
        return (tracer.call(operator.getitem, value, n) for n in range(count))
    if type(value) is Opaque and class_of(value) is range:
        if not tracer.host.check(_is_short, value.register):
            decline(f"a loop or a sequence has more than {MOST_ITEMS} items")
        return iter(value.register.pin())
    if type(value) is Opaque and _is_sequence(value):
        return iter(_items(tracer, value))
    if class_of(value) is dict:
        return iter(as_dict(tracer, value))
    decline(f"it iterates over a {class_of(value).__name__}")
