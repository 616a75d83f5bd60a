"""The conversions between types other than `Convert`, which rounds and saturates."""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.dtypes import BOOL, U32, U64, DataType
from ..scalar.elements import Element, Source, stored
from ..scalar.expression import Value, select
from ..scalar.program import Operand
from .indexing import Index, broadcast_map
from .node import ComputeMode, ValueInfo
from .pointwise import Convert, Pointwise, ShapeAndMaps


class Reinterpret(Pointwise):
    """Gives the bits of its one input as `dtype`, a type of the same size. The input must be narrowed."""

    kind = "view"

    @property
    def always_narrows(self) -> bool:
        return True

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return stored(inputs[0].as_element().bits, mode.result)


class Truncate(Pointwise):
    """Converts its one input to the integer type `dtype` as C does: it drops any fraction, and wraps."""

    kind = "cast"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, dtype = inputs[0].as_element(), mode.result
        assert not dtype.is_float and dtype is not BOOL
        value = _truncated_float(x.value, dtype) if x.dtype.is_float else x.value
        value = value.resized(Operand(dtype).register, signed=True)
        return stored(value & 0xF if dtype.is_packed else value, dtype)


def _truncated_float(x: Value, dtype: DataType) -> Value:
    """Convert a float to an integer of 32 or 64 bits, whose low bits are the result in `dtype`.

    C leaves open what a float gives that is out of range. This gives what x86 does: the least s32, or the
    least s64 for the types that need 64 bits.
    """
    bits = 64 if dtype.bits == 64 or dtype is U32 else 32
    limit = 2.0 ** (bits - 1)
    # The upper half of u64's range is converted without its top bit, which is put back afterwards.
    in_upper_half = x >= limit
    if dtype is U64:
        x = select(in_upper_half, x - limit, x)
    result = select(abs(x) < limit, x, -limit).op("fptosi", f"i{bits}")
    return select(in_upper_half, result ^ (1 << 63), result) if dtype is U64 else result


class Alias(Convert):
    """Gives the bytes of a tensor as a type of another size. The inputs are (computed, original).

    `computed` is the result, worked out from `original` by splitting or joining elements, and the node's
    value is just that. But where the original's bytes lie contiguously in memory, the planner reads them in
    its place, and computes nothing. No element of `original` is read through its index map.
    """

    kind = "view"

    def _data_inputs(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        rank = len(inputs[0].shape)
        return inputs[0].shape, [broadcast_map(rank, rank), (Index(),) * rank]
