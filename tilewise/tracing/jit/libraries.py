"""What a function under `jit` holds in place of a library's modules, functions and classes."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ...memory.dtypes import F32, F64
from .. import vectorized
from ..fuse import Fused
from ..symbols import Symbol
from .bytecode import tests_identity
from .proxies import Callee
from .tracer import Tracer
from .trees import IMMUTABLE, leaves, mapped
from .values import Array, Number, Stand, Storage

_LIBRARIES = {"numpy", "cupy", "cupyx", "scipy", "numba", "ml_dtypes", "torch", "jax", "pandas", "tilewise"}
_COMPUTING = {"numpy", "math", "cmath"}  # whose functions are traced, or worked out again at each call
_STATELESS = {
    *("builtins", "operator", "_operator", "functools", "_functools", "itertools", "collections", "typing"),
    *(
        "dataclasses",
        "types",
        "copy",
        "numbers",
        "contextlib",
        "enum",
        "abc",
        "warnings",
        "ml_dtypes",
        "tilewise",
    ),
}
_STATEFUL = {
    *("open", "input", "globals", "locals", "eval", "exec", "id", "super", "__import__", "get_num_threads"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "geterr", "seterr"),
    *("save", "savez", "savez_compressed", "savetxt"),
}
_OF_NUMBERS = {"datetime", "decimal", "fractions"}  # whose classes take only real ones


def root_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_users(module: Any) -> bool:
    return root_of(module) not in _LIBRARIES and root_of(module) not in sys.stdlib_module_names


def real_class(value: Any) -> Any:
    """A class itself in place of its stand-in. Calls of it are then not traced, but `is` is right."""
    real = Callee.real(value)
    return real if issubclass(type(real), type) and real is not type else value


def for_code(code: types.CodeType, value: Any) -> Any:
    return real_class(value) if tests_identity(code) else value


class _Module(types.ModuleType):
    def __init__(self, libraries: Libraries, real: types.ModuleType) -> None:
        vars(self).update(_libraries=libraries, _real=real)

    def __getattr__(self, name: str) -> Any:
        found = self._libraries.member(getattr(self._real, name), self._real.__name__, name)
        return for_code(sys._getframe(1).f_code, found)


def _has_attribute(_: Any, value: Any, name: str) -> bool:
    return hasattr(value.__class__ if issubclass(type(value), Stand) else value, name)


def _is_instance(_: Any, value: Any, kinds: Any) -> bool:
    return issubclass(value.__class__, kinds) if issubclass(type(value), Stand) else isinstance(value, kinds)


class Libraries:
    def __init__(self, tracer: Tracer, seen_class: Callable[[type], Any]) -> None:
        self._tracer, self._seen_class = tracer, seen_class
        self._members: dict[int, tuple[Any, Any]] = {}  # so that each has one stand-in

    def member(self, value: Any, module: str, name: str) -> Any:
        """What a library has under some name. Nothing is taken to replace it."""
        found = self._member(value, module, name)
        return self._members.setdefault(id(value), (value, found))[1] if found is not value else value

    def _member(self, value: Any, module: str, name: str) -> Any:
        root, tracer = root_of(module), self._tracer
        if isinstance(value, types.ModuleType):
            return _Module(self, value)
        if root in ("cupy", "cupyx") and name != "ndarray" and "random" not in module:
            on_host = tracer.array_class is np.ndarray
            if name == "get_array_module":
                return lambda *_: self.member(np if on_host else sys.modules["cupy"], "", "")
            twin = __import__("scipy.special").special if "special" in module else np
            if hasattr(twin := np.linalg if module.endswith("linalg") else twin, name) and not on_host:
                value, root = getattr(twin, name), "numpy"
        if issubclass(type(value), IMMUTABLE) and not callable(value):
            return value
        if name in _STATEFUL or "random" in module:
            tracer.volatile = True
            return (
                Callee(value, self._call_once) if root == "numpy" and not isinstance(value, type) else value
            )
        if value is type or value is hasattr or value is isinstance:
            return Callee(value, {type: self._type, hasattr: _has_attribute, isinstance: _is_instance}[value])
        if isinstance(value, Fused):
            return Callee(value, self._call_fused)
        if isinstance(value, type):
            if value in (int, float) or issubclass(value, np.number | np.bool_):
                return Callee(value, tracer.call)
            tracer.volatile |= root not in _STATELESS and root not in _COMPUTING
            return Callee(value, self._call_on_numbers) if root in _OF_NUMBERS else value
        if root in _COMPUTING or isinstance(value, np.ufunc) or vectorized.is_vectorized(value):
            return Callee(value, tracer.call) if type(value).__name__ != "IndexExpression" else value
        if root in _STATELESS and not hasattr(value, "cache_clear"):
            return value
        tracer.volatile = True
        return Callee(value, self._call_on_numbers) if callable(value) else value

    def _type(self, _: Any, *args: Any) -> Any:
        return self._seen_class(args[0].__class__) if len(args) == 1 else type(*args)

    def _call_on_numbers(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With real ones. A container that has none is passed itself, as it may be written."""

        def real(value: Any) -> Any:
            if not any(type(leaf) is Number for leaf in leaves(value)):
                return value
            return mapped(lambda leaf: leaf.register.pin() if type(leaf) is Number else leaf, value)

        return function(*map(real, args), **{key: real(value) for key, value in kwargs.items()})

    def _call_once(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._tracer.concrete((args, kwargs))
        return self._tracer.wrapped(self._tracer.host.constant(function(*args, **kwargs)))

    def _call_fused(self, function: Fused, *args: Any, **kwargs: Any) -> Any:
        """Under `fuse`'s rules, with its results narrowed to their types."""
        tracer, trace = self._tracer, self._tracer.trace
        given = [x for x in leaves((args, kwargs)) if type(x) is Array]
        args, kwargs = mapped(
            lambda x: tracer.symbol(x) if type(x) in (Array, Number) else Callee.real(x), (args, kwargs)
        )
        trace.carry = F64 if any(x.dtype == np.float64 for x in given) else F32
        try:
            found = function(*args, **kwargs)
        finally:
            trace.carry = None
        tracer.volatile = True  # what it finds elsewhere is not lifted
        return mapped(
            lambda x: Array(tracer, Storage(x.astype(x.info.dtype))) if type(x) is Symbol else x, found
        )
