"""Holds the rules of NumPy's functions that make an array from numbers alone. Each takes a tracer first."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .cupy import RealArray
from .sizes import LARGE
from .tracer import Tracer
from .values import NumPyFunction, NumPyType, RegionRule, SavedCall, Traced, TracedArray, decline, is_number

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# While the result of one of these is untouched, NumPy makes it faster than a kernel would.
ALLOCATORS = {np.zeros_like, np.empty_like}
_LINSPACE_DEFAULT_LENGTH = 50
_ShapeArgument = int | tuple[int, ...] | list[int]


def _is_large(shape: _ShapeArgument) -> bool:
    return math.prod(shape) >= LARGE if isinstance(shape, tuple | list) else shape >= LARGE


def _repeated_byte(shape: _ShapeArgument) -> RealArray:
    """Return an array that has a shape and takes no memory, through which the shape reaches the graph."""
    rank = len(shape) if isinstance(shape, tuple | list) else 1
    return np.ndarray(shape, np.uint8, b"\0", 0, (0,) * rank)


def _filled(
    function: NumPyFunction, tracer: Tracer, shape: Traced, *args: Traced, **kwargs: Traced
) -> Traced:
    """Return the result of `np.zeros`, `np.ones`, `np.empty` or `np.full`."""
    arguments = [shape, *args, *kwargs.values()]
    max_arguments = 3 if function is np.full else 2  # the shape, any fill value, and the type
    if (
        tracer.is_on_gpu
        or not tracer.is_real(arguments)
        or len(arguments) > max_arguments
        or "order" in kwargs
    ):
        decline("it makes an array in a way that has no rule")
    if not (tracer.is_forced or tracer.call_on_numbers(_is_large, shape)):
        return tracer.call_in_prologue(function, (shape, *args), kwargs)
    if function is np.full and not (args and is_number(args[0])):
        decline("it fills an array with another")
    # The same call for the shape () gives the element and its type.
    element = tracer.call_in_prologue(np.zeros if function is np.empty else function, ((), *args), kwargs)
    shaped = tracer.stand_in_for(tracer.prologue.derive(_repeated_byte, tracer.term_argument(shape)))
    result: TracedArray = np.full_like(shaped, element[()], element.dtype, "C").detached()
    if function in (np.zeros, np.empty):
        result.storage.allocation = SavedCall(function, (shape, element.dtype))
    return result


def _length(function: NumPyFunction, args: Sequence[float]) -> float:
    """Return about how many elements a call gives. A window's one argument counts as that of `np.arange`."""
    if function is np.linspace:
        return args[2] if len(args) > 2 else _LINSPACE_DEFAULT_LENGTH
    start, stop = (0, args[0]) if len(args) == 1 else args[:2]
    step = args[2] if len(args) > 2 else 1
    return (stop - start) / step


def _is_short(function: NumPyFunction, *args: float) -> bool:
    return bool(_length(function, args) < LARGE)


def _short_sequence(function: NumPyFunction, tracer: Tracer, *args: Traced, **kwargs: Traced) -> Traced:
    """Return the result of `np.arange` or the like, which the prologue makes if it is small."""
    has_rule = all(map(is_number, args)) and kwargs.keys() <= {"dtype", "endpoint"} and tracer.is_real(kwargs)
    if not (has_rule and tracer.call_on_numbers(_is_short, function, *args)):
        decline("it makes a large array, which NumPy does as well")
    return tracer.call_in_prologue(function, args, kwargs)


def _grid_axis(shape: Sequence[int], dtype: NumPyType, axis: int) -> RealArray:
    """Return one plane of `np.indices`, as a broadcast view of a vector."""
    return np.broadcast_to(np.indices(shape, dtype, sparse=True)[axis], shape)


def _indices(tracer: Tracer, dimensions: Traced, dtype: DTypeLike = int) -> Traced:
    """Return `np.indices` as a stack of broadcast vectors, so that a formula of a grid stores no grid."""
    is_grid = type(dimensions) in (tuple, list) and len(dimensions) > 1 and all(map(is_number, dimensions))
    if tracer.is_on_gpu or not is_grid:
        decline("it makes an array in a way that has no rule")
    if not (tracer.is_forced or tracer.call_on_numbers(_is_large, dimensions)):
        return tracer.call_in_prologue(np.indices, (dimensions, dtype), {})
    shape, dtype = tracer.term_argument(dimensions), np.dtype(dtype)
    planes = [tracer.prologue.derive(_grid_axis, shape, dtype, axis) for axis in range(len(dimensions))]
    grid: Traced = np.stack(list(map(tracer.stand_in_for, planes)))
    return grid.detached()


_FILLS = (np.zeros, np.ones, np.empty, np.full)
_SEQUENCES = (np.arange, np.linspace, np.hanning, np.hamming)
FUNCTIONS: dict[NumPyFunction, RegionRule] = {
    np.indices: _indices,
    **{function: functools.partial(_filled, function) for function in _FILLS},
    **{function: functools.partial(_short_sequence, function) for function in _SEQUENCES},
}
