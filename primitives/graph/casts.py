"""Conversions other than the one that rounds and saturates."""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.dtypes import BOOL, U32, U64
from ..scalar.elements import Element, Source, stored
from ..scalar.expression import Operand, select
from .indexing import Index, aligned
from .node import ComputeMode, ValueInfo
from .pointwise import Convert, Pointwise, ShapeAndMaps


class Reinterpret(Pointwise):
    """The bits of its input, which is not carried wider than its own type, as another type of that size."""

    kind = "view"

    @property
    def narrows(self) -> bool:
        return True

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return stored(inputs[0].exact().bits, mode.result)


class Truncate(Pointwise):
    """C's conversion to an integer, which drops a fraction and wraps.

    C leaves open what a float gives that is out of range. This gives what x86 does: the least s32, or s64 for
    the types that need it, before wrapping.
    """

    kind = "cast"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, dtype = inputs[0].exact(), mode.result
        assert not dtype.is_float and dtype is not BOOL
        value = x.value
        if x.dtype.is_float:
            bits = 64 if dtype.bits == 64 or dtype is U32 else 32
            edge = 2.0 ** (bits - 1)
            above = value >= edge  # a u64 has another half of its range there
            inside = select(above, value - edge, value) if dtype is U64 else value
            value = select(abs(inside) < edge, inside, -edge).op("fptosi", f"i{bits}")
            value = select(above, value ^ 1 << 63, value) if dtype is U64 else value
        value = value.resized(Operand(dtype).register, signed=True)
        return stored(value & 0xF if dtype.is_packed else value, dtype)


class Alias(Convert):
    """Its first input, which is computed to hold the bytes of its second as a type of another size.

    The planner reads those bytes in place of it, where they lie in a row.
    """

    kind = "view"

    def _sources(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        rank = len(inputs[0].shape)
        return inputs[0].shape, [aligned(rank, rank), (Index(),) * rank]
