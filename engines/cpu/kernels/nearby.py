"""Reads entries of a table that lie close together, by two loads and a permutation in place of a gather.

That serves the taps of a band along the innermost axis. Lanes that want the f32 elements 7, 7, 8, 8, 9, ...
load two registers from element 7, and take the words 0, 0, 1, 1, 2, ... of those. The loads are masked, and
so touch no word past the last lane's. LLVM finds the permutation once for all the taps that share it.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from ....primitives.scalar.expression import Value
from ...codegen.llvm import Variable
from .code import CpuCode
from .lanes import first_lanes_mask, masked_load
from .lookups import gather, look_up_in_registers, permutable_lanes

_WORD_BYTES = 4
_REGISTERS = 2


class _Cluster(NamedTuple):
    """The lanes of one register, and where their entries lie."""

    code: CpuCode
    address: Value  # of the first lane's entry
    offsets: Value  # of each lane's entry from there, in bytes
    span: Value  # the last lane's offset

    def is_close(self, width: int) -> Value:
        """Return whether the entries ascend from the first lane's, within reach, and cross no word."""
        code = self.code
        is_stray = code.splat(self.span).ult(self.offsets) | ~(self.offsets & (width - 1)).eq(0)
        is_in_reach = self.span.ult((_REGISTERS * code.lanes - 1) * _WORD_BYTES + 1)
        is_close = is_in_reach & code.scalars.bitcast_from(is_stray, f"i{code.lanes}").eq(0)
        return is_close & (self.address & 1).eq(0) if width == 2 else is_close

    def read(self, width: int) -> Value:
        """Return the entries. One that is shorter than a word is cut from the aligned word that holds it."""
        code, address, offsets, span = self.code, self.address, self.offsets.resized("i32"), self.span
        if width < _WORD_BYTES:
            skipped = address & (_WORD_BYTES - 1)
            address, span = address - skipped, span + skipped
            offsets += code.splat(skipped.resized("i32"))
        registers = []
        for n in range(_REGISTERS):
            mask = first_lanes_mask(code, (span >> 2) + 1, range(n * code.lanes, (n + 1) * code.lanes))
            registers.append(masked_load(address + n * code.lanes * _WORD_BYTES, "i32", mask))
        words = look_up_in_registers(code, registers, offsets >> 2)
        return words if width == _WORD_BYTES else (words >> ((offsets & 3) << 3)).resized(f"i{8 * width}")


def gather_nearby(code: CpuCode, base: Value, distances: Value, bits: int) -> Value:
    """Do as `gather` does, and much sooner if the entries ascend and lie close together."""
    lanes = permutable_lanes(code, bits)
    if not lanes:
        return gather(code, base, distances, bits)
    one_register, clusters = code.vectors(lanes), []
    for start in range(0, code.lanes, lanes):
        first, last = code.extract_lane(distances, start), code.extract_lane(distances, start + lanes - 1)
        offsets = code.slice_lanes(distances, start, lanes) - one_register.splat(first)
        clusters.append(_Cluster(one_register, base + first, offsets, last - first))
    is_close = functools.reduce(operator.and_, [cluster.is_close(bits // 8) for cluster in clusters])
    entries = Variable(code, code.undefined_vector(f"i{bits}"))
    with code.when(is_close):
        entries.set(code.concatenate([cluster.read(bits // 8) for cluster in clusters]))
    with code.when(~is_close):
        entries.set(gather(code, base, distances, bits))
    return entries.get()
