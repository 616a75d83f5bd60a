"""`jit`, and what it gives."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from ..graphs.recording import read_by_dynamo
from ..memory.errors import InvalidArguments
from ..memory.lazy import cached_property
from ..memory.storage import Memory
from .explanation import ExplainedCall
from .frames import JitCall, through
from .memories import call_on_host
from .programs import PreparedFunction, program_of
from .python.callees import Wrapper, fewest_elements, is_borrowed, package_in, package_of
from .python.looks import has_only_small_arrays
from .regions.calls import known_function

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NOT_CONTAINERS = {np.ndarray, int, float, bool, str, types.NoneType}
_SEARCHED = 16  # items of a container, for a tensor of PyTorch's


def _holds(kind: type, value: Any) -> bool:
    """Return whether a value is of a class, or is a record or a container whose first items hold one."""
    if type(value) in _NOT_CONTAINERS:
        return False
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, kind) or any(_holds(kind, item) for item in itertools.islice(items, _SEARCHED))


def _has_tensors(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for value in (*args, *kwargs.values()):
        if type(value) is np.ndarray:
            return False
        if _holds(kind, value):
            return True
    return False


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return Python code that calls one of NumPy's own functions, and in which a region can start."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call


class Jitted(Wrapper, Generic[_P, _R]):
    """What `jit` gives. It is called as the function is."""

    __name__ = "a function"

    def __init__(self, function: Callable[_P, _R], caller: str) -> None:
        """`caller` is the package that has asked for it."""
        if not callable(function):
            raise InvalidArguments(f"jit takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._entry = _calling(function) if known_function(function) else function
        self._is_borrowed = is_borrowed(function, caller)
        self._fewest = fewest_elements(function) if self._is_borrowed else 0
        self._has_warned = False
        self._program: PreparedFunction | None = None  # the latest, which saves looking it up

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (torch := sys.modules.get("torch")) and _has_tensors(torch.Tensor, args, kwargs):
            return self._in_pytorch(*args, **kwargs)
        call, values = JitCall(), (*args, *kwargs.values()) if kwargs else args
        if self._is_borrowed:
            if has_only_small_arrays(values, self._fewest) and not call.is_forced:
                return self.__wrapped__(*args, **kwargs)
            call.is_borrowed = True
        twin = self._twin(self._entry, call)
        for value in values:
            if type(value) is Memory:
                return call_on_host(twin, args, kwargs)
        return twin(*args, **kwargs)

    def _call_under_dynamo(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    read_by_dynamo(__call__, _call_under_dynamo)

    @cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        from ..torch.compiler import compiled

        return compiled(self.__wrapped__)

    def _twin(self, function: Any, call: JitCall) -> Callable[..., Any]:
        if type(function) is not types.FunctionType:
            return through(function, functools.partial(self._twin, call=call))
        program = self._program
        if program is None or program.code is not function.__code__ or program.is_forced != call.is_forced:
            program = self._program = program_of(function, package_of(function), call.is_forced)
            if not (program.has_source or self._has_warned):
                self._has_warned = True
                message = f"tw.jit runs {function.__name__} as it is, since {program.obstacle}"
                warnings.warn(message, stacklevel=3)
        return call.twin(function, program, None)

    def explain(self, /, *args: _P.args, **kwargs: _P.kwargs) -> str:
        """Call the function, and return by source line what ran as kernels, what ran in NumPy, and why."""
        call = ExplainedCall()
        if has_only_small_arrays((*args, *kwargs.values()), self._fewest) and not call.is_forced:
            self.__wrapped__(*args, **kwargs)
            return f"{call.text()}\n\nThis library's function runs as it is below {self._fewest:,} elements."
        call.is_borrowed = self._is_borrowed
        self._twin(self._entry, call)(*args, **kwargs)
        return call.text()

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        if owner is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self
        return _JittedMethod(self, owner)

    def __repr__(self) -> str:
        return f"<jit of {self.__wrapped__!r}>"

    def __reduce__(self) -> Any:
        """As a decorator this took the function's name, by which pickle then finds it."""
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for name in (qualified := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, name, None)
        return qualified if found is self else (jit, (self.__wrapped__,))


class _JittedMethod(Wrapper):
    """A jitted function that is bound to an object. Python's own method would not bind `explain`."""

    def __init__(self, function: Jitted[..., Any], owner: Any) -> None:
        self.__func__, self.__self__, self.__doc__ = function, owner, function.__doc__
        self.__wrapped__ = types.MethodType(function, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return type(other) is _JittedMethod and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


def jit(function: Callable[_P, _R]) -> Jitted[_P, _R]:
    """Speed up a function that is written in NumPy, CuPy or PyTorch. It does just what the function does.

    >>> @jit
    ... def smooth(x, weight=0.5):
    ...     y = x.copy()
    ...     y[1:] = weight * x[1:] + (1 - weight) * x[:-1]
    ...     return y
    >>> smooth(np.array([0, 5, 10], np.uint8))
    array([0, 2, 7], dtype=uint8)
    """
    return Jitted(function, package_in(sys._getframe(1).f_globals))
