"""Follows the functions that `assign` and `pipe` call back, so that regions can start inside those."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from ..python.attributes import UserObject, class_attribute
from .libraries import is_labelled_class


def calls_back(method: types.MethodType) -> bool:
    """Return whether a method is the `assign` or the `pipe` of a labelled object."""
    kind = type(method.__self__)
    return is_labelled_class(kind) and any(
        class_attribute(kind, name) is method.__func__ for name in ("assign", "pipe")
    )


def with_callbacks(
    method: types.MethodType, follow: Callable[[UserObject], UserObject]
) -> Callable[..., Any]:
    """Return a method that `calls_back`, with `follow` applied to each function that it calls just once."""

    def followed(value: UserObject) -> UserObject:
        return follow(value) if type(value) is types.FunctionType else value

    def assign(*args: object, **columns: object) -> UserObject:
        return method(*args, **{name: followed(value) for name, value in columns.items()})

    def pipe(*args: object, **kwargs: object) -> UserObject:
        return method(*map(followed, args[:1]), *args[1:], **kwargs)

    return pipe if method.__name__ == "pipe" else assign
