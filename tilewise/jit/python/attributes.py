"""Reads an attribute as Python would, but only where that runs none of the user's code."""

from __future__ import annotations

import collections
import types
from typing import Any

MISSING: Any = object()
_FIELD = type(collections.namedtuple("_Pair", "first second").first)  # type: ignore[attr-defined]
_STORAGE = (types.MemberDescriptorType, _FIELD)  # slots, and the fields of a named tuple
_PLAIN_LOOKUPS: set[Any] = {
    kind.__getattribute__ for kind in (object, tuple, list, dict, types.ModuleType, types.SimpleNamespace)
}


def class_attribute(kind: type, name: str) -> Any:
    """Return what a class or one of its bases holds under a name, or MISSING."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _bound(found: Any, instance: Any, kind: type, default: Any) -> Any:
    if type(found) in (types.FunctionType, staticmethod, types.MethodDescriptorType):
        return found.__get__(instance, kind)
    if type(found) is classmethod and type(found.__func__) is types.FunctionType:
        return found.__get__(instance, kind)
    return default if found is MISSING or hasattr(type(found), "__get__") else found


def own_attributes(owner: Any) -> dict[str, Any]:
    """Return the `__dict__` of an instance of a plain class, and an empty one for anything else."""
    kind: Any = type(owner)
    return owner.__dict__ if kind.__dictoffset__ and kind.__getattribute__ is object.__getattribute__ else {}


def is_own_attribute(owner: Any, name: str) -> bool:
    """Return whether assigning an attribute only replaces an item that the instance's `__dict__` has."""
    kind: Any = type(owner)
    is_plain = kind.__setattr__ is object.__setattr__ and not hasattr(
        type(class_attribute(kind, name)), "__set__"
    )
    return is_plain and name in own_attributes(owner)


def stored_attribute(owner: Any, name: str, default: Any = MISSING) -> Any:
    """Return an attribute, or `default` if it is absent or if a property or another hook computes it."""
    kind = type(owner)
    if kind is types.ModuleType:
        return owner.__dict__.get(name, default)
    if issubclass(kind, type):
        is_plain = kind.__getattribute__ is type.__getattribute__ and class_attribute(kind, name) is MISSING
        return _bound(class_attribute(owner, name), None, owner, default) if is_plain else default
    if kind.__getattribute__ not in _PLAIN_LOOKUPS:
        return default
    inherited = class_attribute(kind, name)
    if inherited is not MISSING:
        if type(inherited) in _STORAGE:
            try:
                return inherited.__get__(owner, kind)
            except AttributeError:
                return default
        if hasattr(type(inherited), "__set__"):
            return default
    if kind.__dictoffset__ and name in (own := owner.__dict__):
        return own[name]
    return _bound(inherited, owner, kind, default)
