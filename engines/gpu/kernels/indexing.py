"""Index arithmetic in a kernel: from a flat index to the offset of each operand.

Indices have 32 bits. Offsets and strides have 32 too, unless the kernel is *wide*, and then they have 64.
Whatever a kernel reads from its parameters here has a counterpart that lists those parameters on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....memory.symbolic import call_unguarded
from ....primitives.planning.boxes import Loop
from ....primitives.scalar.expression import Value
from .code import GpuCode


def log2(count: int) -> int:
    """Return the logarithm of a positive integer, rounded down."""
    return count.bit_length() - 1


def floor_power_of_two(count: int) -> int:
    """Return the largest power of two that is at most `count`."""
    return 1 << log2(count)


def power_of_two_factor(count: int) -> int:
    """Return the largest power of two that divides `count`: 4 for 12, and 1 for 3."""
    return count & -count


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def _magic_and_shift(divisor: int) -> tuple[int, int]:
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << 32) // divisor + 1, shift


class Divisor(NamedTuple):
    """A divisor divides numbers under 2**31 by a multiply and a shift (Granlund and Montgomery).

    >>> value, magic, shift = Divisor.parameters(7)
    >>> magic, shift, ((100 * magic >> 32) + 100) >> shift
    (613566757, 3, 14)
    """

    value: Value
    magic: Value
    shift: Value

    @staticmethod
    def parameters(divisor: int) -> list[int]:
        """Return the three parameters that `read` takes."""
        return [divisor, *call_unguarded(_magic_and_shift, divisor)]

    @staticmethod
    def read(code: GpuCode) -> Divisor:
        return Divisor(code.next_parameter(), code.next_parameter(), code.next_parameter())

    def divide(self, number: Value) -> tuple[Value, Value]:
        """Return the quotient and the remainder of `number`."""
        high_half = number.builder.apply("mulhi", "i32", (number, self.magic))
        quotient = (high_half + number) >> self.shift
        return quotient, number - quotient * self.value


def stride_parameters(strides: Sequence[int], wide: bool) -> list[int]:
    """Return the parameters that `read_strides` takes. A wide stride is two, the low half first.

    >>> stride_parameters([4, -1], False), stride_parameters([2**32 + 8], True)
    ([4, 4294967295], [8, 1])
    """
    place_values = (1, 2**32) if wide else (1,)
    return [stride // place_value % 2**32 for stride in strides for place_value in place_values]


def read_strides(code: GpuCode, count: int, wide: bool) -> list[Value]:
    strides = []
    for _ in range(count):
        stride = code.next_parameter()
        if wide:
            stride = stride.resized("i64") | (code.next_parameter().resized("i64") << 32)
        strides.append(stride)
    return strides


class Nest:
    """A nest is `rank` loops, innermost first, that one flat index counts through.

    With extents (5, 3) and an operand's strides (4, 100), index 7 has the counters (2, 1), and so the offset
    2 * 4 + 1 * 100. Creating a nest reads its parameters.
    """

    def __init__(self, code: GpuCode, rank: int, operand_count: int, wide: bool) -> None:
        self._extents = [Divisor.read(code) for _ in range(rank - 1)]  # the outermost is never divided by
        self.strides = [read_strides(code, operand_count, wide) for _ in range(rank)]

    @staticmethod
    def parameters(loops: Sequence[Loop], rank: int, operand_count: int, wide: bool) -> list[int]:
        """Return the parameters of a nest of these loops. Outer loops of extent 1 make up the rank."""
        padded = [*loops] + [Loop(1, (0,) * operand_count)] * (rank - len(loops))
        parameters = []
        for loop in padded[:-1]:
            parameters += Divisor.parameters(loop.extent)
        for loop in padded:
            parameters += stride_parameters(loop.strides, wide)
        return parameters

    def remaining(self, index: Value) -> Value:
        """Return how many iterations of the innermost loop are left at `index`, that one included."""
        extent = self._extents[0]
        _, counter = extent.divide(index)
        return extent.value - counter

    def offsets(self, index: Value) -> list[Value]:
        """Return the offset of each operand at a flat index."""
        counters = []
        for extent in self._extents:
            index, counter = extent.divide(index)
            counters.append(counter)
        counters.append(index)
        terms_by_loop = []
        for counter, strides in zip(counters, self.strides, strict=True):
            terms_by_loop.append([counter.resized(stride.type) * stride for stride in strides])
        return [sum(terms[1:], terms[0]) for terms in zip(*terms_by_loop, strict=True)]
