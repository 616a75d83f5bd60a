"""What a function under `jit` holds in place of the objects and the library functions that it finds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arraylike import OPERATORS
from .host import Register

_SPECIAL = [
    *("call", "len", "iter", "next", "reversed", "contains", "getitem", "setitem", "delitem", "bool", "hash"),
    *("enter", "exit", "repr", "str", "format", "int", "float", "index", "neg", "pos", "abs", "invert"),
    *("eq", "ne", "lt", "le", "gt", "ge", "array"),
    *(side + name for name in OPERATORS for side in ("", "r", "i")),
]


class Callee:
    """A library's function, or the type of a number, whose calls go to `handler`."""

    def __init__(self, real: Any, handler: Callable[..., Any]) -> None:
        self._real, self._handler = real, handler

    @staticmethod
    def real(value: Any) -> Any:
        return value._real if type(value) is Callee else value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self._real, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._handler(operator.getitem, self._real, key)

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and isinstance(self._real, type):  # by which NumPy takes it for the type itself
            return np.dtype(self._real)
        found = getattr(self._real, name)
        return Callee(found, self._handler) if callable(found) and name[0] != "_" else found

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._real)

    def __subclasscheck__(self, kind: Any) -> bool:
        return issubclass(Callee.real(kind), self._real)

    def __or__(self, other: Any) -> Any:
        return self._real | Callee.real(other)

    def __ror__(self, other: Any) -> Any:
        return other | self._real

    def __eq__(self, other: object) -> Any:
        return self._real == Callee.real(other)

    def __hash__(self) -> int:
        return hash(self._real)

    def __repr__(self) -> str:
        return repr(self._real)


class Proxy:
    """An object whose attributes are read through registers. What is set waits until the kernels have run."""

    __slots__ = ("__weakref__", "_state")

    def __init__(self, lifter: Any, register: Register, passed: bool) -> None:
        object.__setattr__(self, "_state", (lifter, register, passed, {}, {}))

    @staticmethod
    def of(lifter: Any, register: Register, passed: bool) -> Proxy:
        kind: Any = type(register.value)
        return _class_for(kind)(lifter, register, passed)

    @staticmethod
    def register(proxy: Any) -> Register:
        return object.__getattribute__(proxy, "_state")[1]

    @staticmethod
    def written(proxy: Any) -> dict[str, Any]:
        return object.__getattribute__(proxy, "_state")[4]

    def __getattribute__(self, name: str) -> Any:
        lifter, register, passed, read, written = object.__getattribute__(self, "_state")
        if name == "__class__":
            return lifter.seen_class(type(register.value))
        if name in written or name in read:
            return (written if name in written else read)[name]
        if getter := lifter.accessor(register, name, "fget"):
            return getter(self)
        read[name] = lifter.attribute(register, name, passed)
        return read[name]

    def __setattr__(self, name: str, value: Any) -> None:
        lifter, register, _, _, written = object.__getattribute__(self, "_state")
        if setter := lifter.accessor(register, name, "fset"):
            setter(self, value)
        else:
            written[name] = value

    def __delattr__(self, name: str) -> None:
        object.__getattribute__(self, "_state")[0].refuse_deletion(name)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "_state")[0].special(self, name, *args, **kwargs)

    return method


@functools.lru_cache(maxsize=256)
def _class_for(kind: type) -> type[Proxy]:
    """Python looks special methods up in the class, so it has just those that the real one has."""
    names = (
        f"__{name}__" for name in _SPECIAL if any(vars(base).get(f"__{name}__") for base in kind.__mro__)
    )
    fields = {name: getattr(kind, name) for name in ("__dataclass_fields__",) if hasattr(kind, name)}
    return type(
        kind.__name__, (Proxy,), {"__slots__": (), **fields, **{name: _forwarded(name) for name in names}}
    )
