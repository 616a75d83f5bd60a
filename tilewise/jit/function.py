"""Defines `jit`, and the callable that it returns."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from ..graphs.recording import read_by_dynamo
from ..memory.errors import InvalidArguments
from ..memory.lazy import cached_property
from ..memory.storage import Memory
from .explanation import ExplainedCall
from .frames import JitCall, with_inner_function
from .memories import call_on_host
from .prepared import PreparedFunction, prepare
from .python.callees import Wrapper, break_even_size, is_third_party, package_in, package_of
from .python.probes import has_only_small_arrays
from .regions.calls import known_function

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NOT_CONTAINERS = {np.ndarray, int, float, bool, str, types.NoneType}
_ITEMS_SEARCHED = 16  # of a container, for a tensor of PyTorch's


def _holds_instance(kind: type, value: object) -> bool:
    """Return whether a value is of a class, or is a dataclass or a container whose first items hold one."""
    if type(value) in _NOT_CONTAINERS:
        return False
    if isinstance(value, kind):
        return True
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    items: Iterable[object] = ()
    if isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value
    first_items = itertools.islice(items, _ITEMS_SEARCHED)
    return any(_holds_instance(kind, item) for item in first_items)


def _is_torch_call(tensor_class: type, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Return whether an argument holds a tensor, and no argument before that one is a NumPy array."""
    for value in (*args, *kwargs.values()):
        if type(value) is np.ndarray:
            return False
        if _holds_instance(tensor_class, value):
            return True
    return False


def _python_caller_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return Python code that calls one of NumPy's own functions, and in which a region can start."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call


class Jitted(Wrapper, Generic[_P, _R]):
    """A jitted function is what `jit` returns. It is called just as the original, `__wrapped__`, is."""

    __name__ = "a function"

    def __init__(self, function: Callable[_P, _R], caller: str) -> None:
        """Wrap a function. `caller` is the top-level package of the code that has called `jit`."""
        if not callable(function):
            raise InvalidArguments(f"jit takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._entry = _python_caller_of(function) if known_function(function) else function
        self._is_third_party = is_third_party(function, caller)
        self._break_even_size = break_even_size(function) if self._is_third_party else 0
        self._has_warned = False
        self._prepared: PreparedFunction | None = None  # the latest, which saves looking it up

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        torch = sys.modules.get("torch")
        if torch and _is_torch_call(torch.Tensor, args, kwargs):
            return self._torch_compiled(*args, **kwargs)
        call = JitCall()
        values = (*args, *kwargs.values()) if kwargs else args
        if self._is_third_party:
            if has_only_small_arrays(values, self._break_even_size) and not call.is_forced:
                return self.__wrapped__(*args, **kwargs)
            call.is_third_party = True
        twin = self._twin_of(self._entry, call)
        for value in values:
            if type(value) is Memory:
                return call_on_host(twin, args, kwargs)
        return twin(*args, **kwargs)

    def _call_under_dynamo(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the original. `torch.compile` traces this in place of `__call__`."""
        return self.__wrapped__(*args, **kwargs)

    read_by_dynamo(__call__, _call_under_dynamo)

    @cached_property
    def _torch_compiled(self) -> Callable[..., Any]:
        from ..torch.compiler import jit_on_tensors

        return jit_on_tensors(self.__wrapped__)

    def _twin_of(self, function: object, call: JitCall) -> Callable[..., Any]:
        """Return what to call in place of a callable. Warn once if its source cannot be found."""
        if type(function) is not types.FunctionType:
            return with_inner_function(function, functools.partial(self._twin_of, call=call))
        prepared = self._prepared
        if prepared is None or prepared.code is not function.__code__ or prepared.is_forced != call.is_forced:
            prepared = self._prepared = prepare(function, package_of(function), call.is_forced)
            if not (prepared.has_source or self._has_warned):
                self._has_warned = True
                message = f"tw.jit runs {function.__name__} as it is, since {prepared.obstacle}"
                warnings.warn(message, stacklevel=3)
        return call.bind_twin(function, prepared, None)

    def explain(self, /, *args: _P.args, **kwargs: _P.kwargs) -> str:
        """Call the function, and return by source line what ran as kernels, what ran in NumPy, and why."""
        call, size = ExplainedCall(), self._break_even_size
        if has_only_small_arrays((*args, *kwargs.values()), size) and not call.is_forced:
            self.__wrapped__(*args, **kwargs)
            return f"{call.report()}\n\nThis library's function runs as it is below {size:,} elements."
        call.is_third_party = self._is_third_party
        self._twin_of(self._entry, call)(*args, **kwargs)
        return call.report()

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self
        return _JittedMethod(self, owner)

    def __repr__(self) -> str:
        return f"<jit of {self.__wrapped__!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name if `jit` was a decorator, since the name then leads here and not to the original."""
        qualified_name = getattr(self, "__qualname__", "")
        named: object = sys.modules.get(getattr(self, "__module__", ""))
        for name in qualified_name.split("."):
            named = getattr(named, name, None)
        return qualified_name if named is self else (jit, (self.__wrapped__,))


class _JittedMethod(Wrapper):
    """A jitted method is a jitted function bound to an object. Python's method would not bind `explain`."""

    def __init__(self, function: Jitted[..., Any], owner: object) -> None:
        self.__func__ = function
        self.__self__ = owner
        self.__doc__ = function.__doc__
        self.__wrapped__ = types.MethodType(function, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Call the method, and return by source line what ran as kernels, what ran in NumPy, and why."""
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return type(other) is _JittedMethod and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__wrapped__.__reduce__()


def jit(function: Callable[_P, _R]) -> Jitted[_P, _R]:
    """Speed up a function that is written in NumPy, CuPy, PyTorch, xarray, pandas or Dask.

    The result returns, raises, prints and writes what the function does, in the same order. Python still
    runs the loops, branches and library calls, and the whole-array work between those runs as fused kernels
    where that is quicker. Floats are then within Tilewise's error bounds, not bit for bit NumPy's.

    `explain(*args, **kwargs)` on the result calls the function, and tells what ran where and why.

    >>> @jit
    ... def smooth(x, weight=0.5):
    ...     y = x.copy()
    ...     y[1:] = weight * x[1:] + (1 - weight) * x[:-1]
    ...     return y
    >>> smooth(np.array([0, 5, 10], np.uint8))
    array([0, 2, 7], dtype=uint8)
    """
    return Jitted(function, package_in(sys._getframe(1).f_globals))
