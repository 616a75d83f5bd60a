"""Reads an attribute as Python would, but only where that runs none of the user's code."""

from __future__ import annotations

import collections
import types
from typing import Any, TypeAlias

UserObject: TypeAlias = Any  # any object of the user's program
MISSING = object()  # stands for an attribute that is absent, or that only the user's code could give

_TUPLE_FIELD = type(collections.namedtuple("_Pair", "first second").first)  # type: ignore[attr-defined]
_FIELD_DESCRIPTORS = (types.MemberDescriptorType, _TUPLE_FIELD)  # of `__slots__`, and of a named tuple
_STANDARD_LOOKUPS: set[object] = {
    kind.__getattribute__ for kind in (object, tuple, list, dict, types.ModuleType, types.SimpleNamespace)
}


def class_attribute(kind: type, name: str) -> UserObject:
    """Return what a class or one of its bases holds under a name, or MISSING."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _bind(member: UserObject, instance: object, kind: type, default: object) -> UserObject:
    """Return a class's member as an instance sees it, or `default` if it is absent or a custom descriptor."""
    if type(member) in (types.FunctionType, staticmethod, types.MethodDescriptorType):
        return member.__get__(instance, kind)
    if type(member) is classmethod and type(member.__func__) is types.FunctionType:
        return member.__get__(instance, kind)
    return default if member is MISSING or hasattr(type(member), "__get__") else member


def instance_attributes(owner: object) -> dict[str, UserObject]:
    """Return an object's `__dict__`, or an empty dict if it has none or its class overrides the lookup."""
    kind: Any = type(owner)
    return owner.__dict__ if kind.__dictoffset__ and kind.__getattribute__ is object.__getattribute__ else {}


def is_instance_attribute(owner: object, name: str) -> bool:
    """Return whether assigning an attribute only replaces an item that the instance's `__dict__` has."""
    kind: Any = type(owner)
    if kind.__setattr__ is not object.__setattr__ or hasattr(type(class_attribute(kind, name)), "__set__"):
        return False
    return name in instance_attributes(owner)


def stored_attribute(owner: UserObject, name: str, default: object = MISSING) -> UserObject:
    """Return an attribute, or `default` if it is absent or if a property or another hook computes it."""
    kind = type(owner)
    if kind is types.ModuleType:
        return owner.__dict__.get(name, default)
    if issubclass(kind, type):  # The owner is a class, whose metaclass could intervene.
        if kind.__getattribute__ is not type.__getattribute__ or class_attribute(kind, name) is not MISSING:
            return default
        return _bind(class_attribute(owner, name), None, owner, default)
    if kind.__getattribute__ not in _STANDARD_LOOKUPS:
        return default
    # Python tries a data descriptor of the class, then the instance's dict, and then the rest of the class.
    member = class_attribute(kind, name)
    if member is not MISSING:
        if type(member) in _FIELD_DESCRIPTORS:
            try:
                return member.__get__(owner, kind)
            except AttributeError:
                return default
        if hasattr(type(member), "__set__"):
            return default
    if kind.__dictoffset__ and name in owner.__dict__:
        return owner.__dict__[name]
    return _bind(member, owner, kind, default)
