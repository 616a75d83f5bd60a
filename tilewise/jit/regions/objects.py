"""Does Python's own operations on traced values: attributes, items, length, truth, identity and iteration.

None of them runs the user's code. What would need to is declined.
"""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Collection, Iterator, Sized

import numpy as np

from ..labels.libraries import Library, is_labelled_class, library_of
from ..python.attributes import MISSING, class_attribute, stored_attribute
from .labelled import Labelled
from .prologue import NARROW, PythonTerm
from .spellings import get_shape
from .tracer import Tracer
from .trees import leaves, map_leaves
from .values import (
    ARRAY_STAND_INS,
    TOO_MANY_ITEMS,
    UNKNOWN_LENGTH,
    Method,
    Number,
    NumPyFunction,
    Opaque,
    RegionIterator,
    Selection,
    Traced,
    TracedArray,
    class_of,
    decline,
    holds_array,
    is_number,
)

_IMMUTABLE_CLASSES = (str, bytes, range, type, np.ufunc, np.finfo, np.iinfo)
_NAME_CLASSES = {str, type}  # whose instances serve as names, as in `mode in ("same", "full")`
_METHODS_WITH_RULES: dict[type, tuple[str, ...]] = {
    list: ("append", "extend"),
    dict: ("get", "items", "keys", "values"),
    str: ("lower", "upper", "startswith", "endswith"),
}
_VIEW_ATTRIBUTES: dict[str, NumPyFunction] = {
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
}


def library_among(values: Traced) -> Library | None:
    """Return the adapter for the first object of xarray, pandas or Dask in a tree, or None if it has none."""
    for leaf in leaves(values):
        if isinstance(leaf, Labelled):
            return leaf.library
        if type(leaf) is Opaque and is_labelled_class(class_of(leaf)):
            return library_of(class_of(leaf))
    return None


def is_labelled(value: Traced) -> bool:
    """Return whether a value stands for an object of xarray, pandas or Dask, or for what one has given."""
    return isinstance(value, Labelled) or is_labelled_class(class_of(value))


def _is_immutable(value: object) -> bool:
    return type(value) in _IMMUTABLE_CLASSES or issubclass(type(value), np.dtype)


def _is_short(sequence: Sized) -> bool:
    """Return whether a region may take the items of a sequence one by one."""
    return len(sequence) <= NARROW


def _is_sequence(value: Traced) -> bool:
    """Return whether a value stands for a list or a tuple, which may be a named one."""
    kind = class_of(value)
    if not issubclass(kind, tuple):
        return kind is list
    methods = ("__getitem__", "__iter__", "__len__")
    return all(class_attribute(kind, name) is vars(tuple)[name] for name in methods)


def _real_item(tracer: Tracer, container: PythonTerm, key: object) -> Traced:
    return tracer.stand_in_for(tracer.prologue.derive(operator.getitem, container, key))


def _real_items(tracer: Tracer, sequence: Opaque) -> list[Traced]:
    """Return the items of a real list or tuple, and pin its length."""
    if not tracer.prologue.guard(_is_short, sequence.term):
        decline(TOO_MANY_ITEMS)
    return [_real_item(tracer, sequence.term, n) for n in range(tracer.prologue.guard(len, sequence.term))]


def _has_name(names: Collection[object], name: object) -> bool | None:
    return name in names if _NAME_CLASSES.issuperset(map(type, names)) else None


def contains_name(tracer: Tracer, container: Traced, value: Traced) -> bool | None:
    """Return `value in container` if all are strings or classes, however many there are, and else None."""
    if type(container) is not Opaque or class_of(container) not in (list, tuple, set, frozenset):
        return None
    if class_of(value) not in _NAME_CLASSES:
        return None
    return tracer.prologue.guard(_has_name, container.term, tracer.term_argument(value))


def _keys_if_small(mapping: dict[object, object]) -> tuple[object, ...] | None:
    is_small = len(mapping) <= NARROW and all(type(key) in (str, int) for key in mapping)
    return tuple(mapping) if is_small else None


def as_dict(tracer: Tracer, value: Traced) -> dict[Traced, Traced]:
    """Return the items of a dict. A real one must be small, with keys that are strings or integers."""
    if type(value) is dict:
        return value
    keys = tracer.prologue.guard(_keys_if_small, value.term) if class_of(value) is dict else None
    if keys is None:
        decline("a mapping is not a small dict")
    return {key: _real_item(tracer, value.term, key) for key in keys}


def resolve_opaque(tracer: Tracer, value: Traced) -> Traced:
    """Return a value as the rules take it, with no `Opaque` in it.

    A real list, tuple or slice becomes one of stand-ins, and an immutable object is pinned to a constant.
    """

    def resolve(leaf: Traced) -> Traced:
        if type(leaf) in (Method, RegionIterator):
            decline("an operand is neither a number nor an array")
        if isinstance(leaf, Labelled):
            decline(f"an operand is a {class_of(leaf).__name__}")
        if type(leaf) is not Opaque:
            return leaf
        kind, term = class_of(leaf), leaf.term
        if kind in (list, tuple):
            return resolve_opaque(tracer, kind(_real_items(tracer, leaf)))
        if kind is slice:
            bounds = (tracer.prologue.derive(getattr, term, name) for name in ("start", "stop", "step"))
            return resolve_opaque(tracer, slice(*map(tracer.stand_in_for, bounds)))
        if not _is_immutable(term.value):
            decline(f"an operand is a {kind.__name__}")
        return term.pin()

    return map_leaves(resolve, value)


def _shape(tracer: Tracer, array: TracedArray) -> tuple[Traced, ...]:
    """Return an array's shape. That of a real one is made of `Number`s, so it may change within a variant."""
    if not array.storage.source:
        return array.shape
    term = tracer.prologue.derive(get_shape, array.term)
    term.is_from_shapes = _has_steady_bounds(array.storage.source)
    return tuple(_real_item(tracer, term, axis) for axis in range(array.ndim))


def _has_steady_bounds(array: PythonTerm) -> bool:
    """Return False for a view that the prologue has cut at indices that may change, as `x[:k]`."""
    if array.function is not operator.getitem:
        return True
    owner, key = array.args
    is_view = type(owner) is PythonTerm and hasattr(owner.value, "shape")
    return not is_view or type(key) is not PythonTerm or key.is_from_shapes


def _array_attribute(tracer: Tracer, array: TracedArray | Selection, name: str) -> Traced:
    if name in ("dtype", "ndim"):
        return getattr(array, name)
    if type(array) is TracedArray:
        if name == "itemsize":
            return array.itemsize
        if name == "shape":
            return _shape(tracer, array)
        if name == "size":
            return tracer.call_on_numbers(math.prod, _shape(tracer, array))
        if name in _VIEW_ATTRIBUTES:
            return tracer.call(_VIEW_ATTRIBUTES[name], array)
    if type(class_attribute(np.ndarray, name)) is not types.MethodDescriptorType:
        decline(f".{name} has no rule")
    if not hasattr(class_of(array), name):
        decline(f"there is no attribute {name}")
    return Method(array, name)


def _opaque_attribute(tracer: Tracer, owner: Opaque, name: str) -> Traced:
    prologue, kind = tracer.prologue, class_of(owner)
    if kind is types.ModuleType:
        module = owner.term.pin()
        term = prologue.derive(vars(module).get, name, MISSING)
        if module is np and is_number(term.value):  # such as `np.pi`
            return term.pin()
    elif kind is not type and _is_immutable(owner.term.value):
        term = prologue.derive(getattr, owner.term, name)
    else:
        term = prologue.derive(stored_attribute, owner.term, name)
    # The guard on the term's class already tells MISSING from anything but another bare object.
    is_missing = type(term.value) is object and prologue.guard(operator.is_, term, MISSING)
    return MISSING if is_missing else tracer.stand_in_for(term)


def attribute(tracer: Tracer, owner: Traced, name: str) -> Traced:
    """Return `owner.name`, or MISSING if a real object lacks it or its class would compute it."""
    kind = class_of(owner)
    if type(owner) in ARRAY_STAND_INS:
        return _array_attribute(tracer, owner, name)
    if is_labelled(owner) and (library := library_among(owner)):
        return library.attribute(tracer, owner, name)
    if name in _METHODS_WITH_RULES.get(kind, ()):
        return Method(owner, name)
    if type(owner) is Number:
        if name not in ("dtype", "real", "imag", "ndim", "shape", "size"):
            decline(f".{name} of a number has no rule")
        return tracer.call_on_numbers(getattr, owner, name)
    if type(owner) is Opaque:
        return _opaque_attribute(tracer, owner, name)
    if not _is_immutable(owner) or kind is type:
        decline(f".{name} has no rule")
    return tracer.stand_in_for(tracer.prologue.derive(getattr, owner, name))


def item(tracer: Tracer, owner: Traced, key: Traced) -> Traced:
    """Return `owner[key]`."""
    if is_labelled(owner) and (library := library_among(owner)):
        return library.item(tracer, owner, key)
    key = resolve_opaque(tracer, key)
    if type(owner) is TracedArray:
        if owner.dtype.kind not in "biufcmM":
            decline(f"no kernel computes in {owner.dtype}")
        return tracer.call(operator.getitem, owner, key)
    if holds_array(key):
        decline("an array indexes something that is not one")
    if type(owner) in (list, tuple, dict):
        return owner[map_leaves(lambda leaf: operator.index(leaf) if type(leaf) is Number else leaf, key)]
    is_dict_lookup = class_of(owner) is dict and class_of(key) in (str, int)
    if type(owner) is not Opaque or not (_is_sequence(owner) or is_dict_lookup):
        decline(f"it indexes a {class_of(owner).__name__}")
    derive = tracer.prologue.derive_fresh if type(key) is slice else tracer.prologue.derive  # A slice copies.
    return tracer.stand_in_for(derive(operator.getitem, owner.term, tracer.term_argument(key)))


def length(tracer: Tracer, value: Traced) -> Traced:
    """Return `len(value)`."""
    if type(value) is TracedArray:
        return _shape(tracer, value)[0]
    if type(value) in (list, tuple, dict):
        return len(value)
    if type(value) is Selection:
        decline(UNKNOWN_LENGTH)
    is_sized = _is_sequence(value) or class_of(value) in (dict, str) or is_labelled(value)
    if type(value) is not Opaque or not is_sized:
        decline(f"it takes the length of a {class_of(value).__name__}")
    return tracer.call_on_numbers(len, value)


def truth(tracer: Tracer, value: Traced) -> bool:
    """Return `bool(value)`, and let the region hold only for that outcome."""
    if type(value) is TracedArray and value.is_real and not tracer.is_large([value]):
        return tracer.call_in_prologue(bool, [value], {})
    if type(value) is not Opaque:
        return type(value) in (Method, RegionIterator) or bool(value)
    if class_of(value) not in (list, tuple, dict, str, types.FunctionType, types.ModuleType):
        decline(f"it takes the truth of a {class_of(value).__name__}")
    return tracer.prologue.guard(bool, value.term)


def is_same_object(tracer: Tracer, a: Traced, b: Traced) -> bool:
    """Return `a is b`. The identity of numbers and of constant strings is up to Python, so it is declined."""
    if any(x is None or x is ... or type(x) is bool for x in (a, b)):
        return a is b
    if type(a) is TracedArray and a is b:
        return True
    if not all(type(x) is Opaque or (_is_immutable(x) and type(x) is not str) for x in (a, b)):
        decline("it compares the identity of two values")
    return tracer.call_on_numbers(operator.is_, a, b)


def iterate(tracer: Tracer, value: Traced) -> Iterator[Traced]:
    """Return the items of a short sequence, or of an iterator that the region has made."""
    if type(value) is RegionIterator:
        return value.items
    if type(value) in (list, tuple, dict):
        return iter(value)
    if type(value) is TracedArray and value.ndim:
        count = value.coarse_shape[0]
        if count > NARROW:
            decline(TOO_MANY_ITEMS)
        return (tracer.call(operator.getitem, value, n) for n in range(count))
    if type(value) is Opaque and class_of(value) is range:
        if not tracer.prologue.guard(_is_short, value.term):
            decline(TOO_MANY_ITEMS)
        return iter(value.term.pin())
    if type(value) is Opaque and _is_sequence(value):
        return iter(_real_items(tracer, value))
    if class_of(value) is dict:
        return iter(as_dict(tracer, value))
    decline(f"it iterates over a {class_of(value).__name__}")
