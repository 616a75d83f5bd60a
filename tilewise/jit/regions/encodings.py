"""Defines how a region holds the types that kernels lack. An *encoded* value is made of real *components*.

| type | components | the array that a kernel reads or writes |
|---|---|---|
| complex64, complex128 | the real and the imaginary part | floats, with one more axis, of extent 2 |
| datetime64, timedelta64 | the ticks, in s64 | the same bytes as int64 |

Nothing but a move applies to an encoded value, so a rule that was written for real numbers declines it.
"""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import Any

import numpy as np

from ...graphs.symbols import Symbol
from ...memory.dtypes import S64, data_type
from ...memory.errors import Unimplemented
from ...primitives import ops
from ...primitives.graph.lookups import Take
from ...primitives.graph.node import Node, ValueInfo
from ...primitives.graph.pointwise import Convert, Pointwise
from ...primitives.ops import complexes, times
from ...primitives.ops.complexes import ComplexPart
from .cupy import RealArray

NumPyType = np.dtype[Any]
TIME_CLASSES = (np.datetime64, np.timedelta64)  # whose scalars have a unit that the class does not tell

# The length of each unit but months and years, which vary.
_SECONDS = {
    **{"W": Fraction(7 * 86400), "D": Fraction(86400), "h": Fraction(3600), "m": Fraction(60)},
    **{unit: Fraction(1, 1000**n) for n, unit in enumerate(("s", "ms", "us", "ns", "ps", "fs", "as"))},
}


@functools.cache
def times_wrap() -> bool:
    """Return whether this NumPy lets dates and durations overflow silently. From 2.5 it raises instead."""
    longest = np.array([times.MAX_TICKS], "m8[s]")
    try:
        _ = longest + longest, longest * 3, longest.astype("m8[ms]")
    except (OverflowError, Warning):
        return False
    return True


@functools.cache
def times_need_units() -> bool:
    """Return whether this NumPy warns when it makes a date or a duration that has no unit."""
    version = np.lib.NumpyVersion(np.__version__)
    return (version.major, version.minor) >= (2, 5)


def is_encoded(dtype: NumPyType) -> bool:
    """Return whether a type is complex64, complex128, a date or a duration, in the machine's byte order."""
    return (dtype.char in "FD" or dtype.kind in "mM") and dtype.isnative and dtype.metadata is None


def component_type(dtype: NumPyType) -> NumPyType:
    return np.dtype(dtype.char.lower() if dtype.kind == "c" else np.int64)


class EncodedValue(ops.Tensor):
    """An encoded value is a tensor of an encoded type. Its components have one shape."""

    def __init__(self, dtype: NumPyType, *components: Symbol) -> None:
        self.dtype = dtype
        self.components = components

    @property
    def info(self) -> ValueInfo:
        return self.components[0].info

    def add_view(self, node: Pointwise) -> Any:
        return self.components[node.index] if isinstance(node, ComplexPart) else self.add_node(node, self)

    def add_node(self, node: Node, *operands: Any) -> EncodedValue:
        """Apply a node that only moves elements to each component. The indices of a lookup serve for all."""
        data, indices = (operands[:1], operands[1:]) if isinstance(node, Take) else (operands, ())
        is_move = isinstance(node, Convert | Take) and node.dtype is None
        if not is_move or any(type(value) is not EncodedValue or value.dtype != self.dtype for value in data):
            raise Unimplemented(f"this call has no kernel for {self.dtype}")
        columns = zip(*(value.components for value in data), strict=True)
        return EncodedValue(self.dtype, *(column[0].add_node(node, *column, *indices) for column in columns))


GraphArray = Symbol | EncodedValue  # what the graph holds for an array of any type


def components_of(value: GraphArray) -> tuple[Symbol, ...]:
    return value.components if isinstance(value, EncodedValue) else (value,)


def plain_view(array: RealArray) -> RealArray:
    """Return the view of a real array of an encoded type that a kernel takes.

    >>> plain_view(np.array([1 + 2j, 3 + 4j, 5 + 6j])[::-2])
    array([[5., 6.],
           [1., 2.]])
    """
    dtype = array.dtype
    return (array[..., None] if dtype.kind == "c" else array).view(component_type(dtype))


def encoded_view(plain: RealArray, dtype: NumPyType) -> RealArray:
    """Undo `plain_view`."""
    return plain.view(dtype)[..., 0] if dtype.kind == "c" else plain.view(dtype)


def from_plain(plain: Symbol, dtype: NumPyType) -> EncodedValue:
    """Return the value of an array, given that of its plain view."""
    return EncodedValue(dtype, *(complexes.split(plain) if dtype.kind == "c" else [plain]))


def to_plain(value: EncodedValue) -> Symbol:
    """Undo `from_plain`."""
    if value.dtype.kind != "c":
        return value.components[0]
    real, imag = value.components
    return complexes.interleave((real, imag))


def _in_unit(ticks: Symbol, old: NumPyType, new: NumPyType) -> Symbol:
    """Convert ticks from one type to another of the same kind."""
    (old_unit, old_count), (new_unit, new_count) = np.datetime_data(old), np.datetime_data(new)
    if old == new or old_unit == "generic":
        return ticks
    if old_unit not in _SECONDS or new_unit not in _SECONDS:
        raise Unimplemented(f"no kernel converts {old} to {new}")
    np.zeros(1, old).astype(new)  # which raises if NumPy finds the units too far apart
    factor = _SECONDS[old_unit] * old_count / (_SECONDS[new_unit] * new_count)
    if max(factor.numerator, factor.denominator) > S64.bounds[1]:
        raise Unimplemented(f"no kernel converts {old} to {new}")
    if factor != 1 and not times_wrap():
        times.require_rescale_fits(ticks, factor.numerator, factor.denominator)
    return times.rescale(ticks, factor.numerator, factor.denominator)


def _cast_encoded(value: EncodedValue, dtype: NumPyType) -> GraphArray:
    kind, (first, *_) = value.dtype.kind, value.components
    if kind == dtype.kind == "c" and is_encoded(dtype):
        return EncodedValue(dtype, *(cast(part, component_type(dtype)) for part in value.components))
    if kind == dtype.kind and is_encoded(dtype):
        return EncodedValue(dtype, _in_unit(first, value.dtype, dtype))
    if kind == "c" and dtype.kind == "b":
        return complexes.is_nonzero((first, value.components[1]))
    if kind != "c" and dtype in (np.int64, np.float64):
        return cast(first, dtype)
    raise Unimplemented(f"no kernel converts {value.dtype} to {dtype}")  # NumPy warns if it drops a part.


def cast(value: GraphArray, dtype: Any) -> Any:
    """Convert a value of the graph as NumPy does, to one of NumPy's types."""
    dtype = np.dtype(dtype)
    if isinstance(value, EncodedValue):
        return _cast_encoded(value, dtype)
    if not is_encoded(dtype):
        return ops.cast(value, data_type(dtype))
    if dtype.kind == "c":
        return EncodedValue(dtype, *complexes.from_real(cast(value, component_type(dtype))))
    if value.is_float or np.datetime_data(dtype)[0] == "generic":
        raise Unimplemented(f"no kernel converts {value.info.dtype.numpy} to {dtype}")
    return EncodedValue(dtype, cast(value, np.int64))
