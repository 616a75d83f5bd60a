"""Python's plain containers, as trees whose leaves may be stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict, slice):
        parts: Any = (value.start, value.stop, value.step) if type(value) is slice else value
        for part in parts.values() if type(value) is dict else parts:
            yield from leaves(part)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item) for item in value)
    return function(value)


def as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def as_list(*items: Any) -> list[Any]:
    return list(items)


def as_dict(keys: tuple[Any, ...], *items: Any) -> dict[Any, Any]:
    return dict(zip(keys, items, strict=True))


def rebuilt(container: Any, call: Callable[..., Any], part: Callable[[Any], Any]) -> Any:
    """Return `call(function, *args)`, where that function makes a container like this from `part` of each."""
    if type(container) is slice:
        return call(slice, *map(part, (container.start, container.stop, container.step)))
    if type(container) is dict:
        return call(as_dict, tuple(container), *map(part, container.values()))
    return call(as_tuple if type(container) is tuple else as_list, *map(part, container))
