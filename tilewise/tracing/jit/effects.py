"""What a traced function changes outside itself. Each change is made once the kernels have run."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .host import Host, Register
from .trees import leaves
from .values import Stand


@dataclasses.dataclass
class Effect:
    """`apply(target, value)` is to follow the kernels."""

    apply: Callable[[Any, Any], Any]
    target: Register
    value: Any


def refill(real: Any, contents: Any) -> None:
    real.clear()
    real.update(contents) if isinstance(real, dict) else real.extend(contents)


def setter(name: str) -> Callable[[Any, Any], None]:
    return lambda real, value: setattr(real, name, value)


def _set_item(key: Any, real: Any, value: Any) -> None:
    real[key] = value


def left_behind(host: Host, holder: Any, seen: set[int]) -> Iterator[Effect]:
    """Replaces the stand-ins that were put into an object which the function was given as it is."""
    if id(holder) in seen:
        return
    seen.add(id(holder))
    entries = (
        holder.items() if isinstance(holder, dict) else enumerate(holder) if _is_container(holder) else ()
    )
    places: list[Any] = [(functools.partial(_set_item, key), item) for key, item in entries]
    places += [(setter(name), item) for name, item in getattr(holder, "__dict__", {}).items()]
    for apply, item in places:
        if _is_container(item):
            yield from left_behind(host, item, seen)
        elif any(issubclass(type(leaf), Stand) for leaf in leaves(item)):
            yield Effect(apply, host.constant(holder), item)


def _is_container(value: Any) -> bool:
    return issubclass(type(value), list | dict | collections.deque)
