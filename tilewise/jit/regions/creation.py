"""NumPy's functions that make an array from numbers alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .sizes import LARGE
from .tracer import Tracer
from .values import TracedArray, decline, is_number

# While the result of one of these is untouched, NumPy makes it faster than a kernel would.
BLANKS = {np.zeros_like, np.empty_like}


def _is_large(shape: Any) -> bool:
    return math.prod(shape) >= LARGE if isinstance(shape, tuple | list) else shape >= LARGE


def _repeated_byte(shape: Any) -> np.ndarray[Any, Any]:
    """Return an array that has a shape and takes no memory, through which the shape reaches the graph."""
    rank = len(shape) if isinstance(shape, tuple | list) else 1
    return np.ndarray(shape, np.uint8, b"\0", 0, (0,) * rank)


def _filled(function: Any, tracer: Tracer, shape: Any, *args: Any, **kwargs: Any) -> Any:
    given = [shape, *args, *kwargs.values()]
    if (
        tracer.is_on_gpu
        or not tracer.is_real(given)
        or len(given) > 2 + (function is np.full)
        or "order" in kwargs
    ):
        decline("it makes an array in a way that has no rule")
    if not (tracer.is_forced or tracer.derived(_is_large, shape)):
        return tracer.on_host(function, (shape, *args), kwargs)
    if function is np.full and not (args and is_number(args[0])):
        decline("it fills an array with another")
    fill = tracer.on_host(np.zeros if function is np.empty else function, ((), *args), kwargs)
    like = tracer.wrapped(tracer.host.derive(_repeated_byte, tracer.argument(shape)))
    found: TracedArray = np.full_like(like, fill[()], fill.dtype, "C").detached()
    if function in (np.zeros, np.empty):
        found.storage.blank = (function, shape, fill.dtype)
    return found


def _count(function: Any, *args: Any) -> Any:
    if function is np.linspace:
        return args[2] if args[2:] else 50
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    return (stop - start) / step


def _is_short(function: Any, *args: Any) -> bool:
    return bool(_count(function, *args) < LARGE)


def _table(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    is_plain = all(map(is_number, args)) and kwargs.keys() <= {"dtype", "endpoint"} and tracer.is_real(kwargs)
    if not (is_plain and tracer.derived(_is_short, function, *args)):
        decline("it makes a large array, which NumPy does as well")
    return tracer.on_host(function, args, kwargs)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: functools.partial(_filled, function) for function in (np.zeros, np.ones, np.empty, np.full)},
    **{
        function: functools.partial(_table, function)
        for function in (np.arange, np.linspace, np.hanning, np.hamming)
    },
}
