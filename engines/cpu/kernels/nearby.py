"""Reads entries of a table that lie close together, by a few loads and a permutation in place of a gather.

That serves the taps of a band along the innermost axis. Lanes that want the f32 elements 7, 7, 8, 8, 9, ...
load a register from element 7, and take the words 0, 0, 1, 1, 2, ... of that. The loads are masked, and
so touch no word past the last lane's.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from ....primitives.scalar.expression import Value
from ....primitives.scalar.program import Operand
from ...codegen.llvm import Variable
from .code import CpuCode
from .lanes import first_lanes_mask, masked_load
from .lookups import gather, look_up_in_registers, permutable_lanes

_WORD_BYTES = 4


class _Cluster(NamedTuple):
    """The lanes of one register, and where their entries lie."""

    code: CpuCode
    first: Value  # the first lane's distance
    offsets: Value  # of each lane's entry from that one, in bytes
    span: Value  # the last lane's offset


class NearbyEntries:
    """The entries of a table at each lane's distance, if those ascend by at most `advance` words a lane."""

    def __init__(self, code: CpuCode, table: Operand, distances: Value, advance: int) -> None:
        self._code, self._width, self._registers = code, table.dtype.width, advance
        lanes = permutable_lanes(code, table.dtype.bits)
        # Without masks for single bytes, whole aligned words are loaded, which reach into no other page.
        self._unit = self._width if code.target.has_fast_masked_stores else _WORD_BYTES
        self._clusters = []
        for start in range(0, code.lanes, lanes):
            first, last = code.extract_lane(distances, start), code.extract_lane(distances, start + lanes - 1)
            offsets = code.slice_lanes(distances, start, lanes) - code.vectors(lanes).splat(first)
            self._clusters.append(_Cluster(code.vectors(lanes), first, offsets, last - first))

    @staticmethod
    def may_serve(code: CpuCode, table: Operand) -> bool:
        """Return whether the processor can permute a table's entries, and no two lie a part of one apart."""
        return bool(permutable_lanes(code, table.dtype.bits)) and table.grain >= table.dtype.width

    def are_in_reach(self, bases: Value) -> Value:
        """Return whether `read` will be right. `bases` is the bitwise or of the terms of its bases."""
        conditions = [(bases & (self._width - 1)).eq(0)]
        for code, _, offsets, span in self._clusters:
            is_stray = code.splat(span).ult(offsets) | ~(offsets & (self._width - 1)).eq(0)
            conditions.append(code.scalars.bitcast_from(is_stray, f"i{code.lanes}").eq(0))
            conditions.append(span.ult((self._registers * code.lanes - 1) * _WORD_BYTES + 1))
        return functools.reduce(operator.and_, conditions)

    def read(self, base: Value) -> Value:
        """Return the entry at each lane's distance from an address."""
        return self._code.concatenate([self._read_cluster(cluster, base) for cluster in self._clusters])

    def _read_cluster(self, cluster: _Cluster, base: Value) -> Value:
        """Return one register's entries. A short one is cut from the word that holds it."""
        code, width, unit = cluster.code, self._width, self._unit
        address, offsets, nbytes = base + cluster.first, cluster.offsets.resized("i32"), cluster.span + width
        if width < unit:
            skipped = address & (unit - 1)
            address, nbytes = address - skipped, nbytes + skipped
            offsets += code.splat(skipped.resized("i32"))
        registers, units = [], code.vectors(code.lanes * _WORD_BYTES // unit)
        for start in range(0, self._registers * units.lanes, units.lanes):
            mask = first_lanes_mask(units, (nbytes + (unit - 1)) // unit, range(start, start + units.lanes))
            loaded = masked_load(address + start * unit, f"i{8 * unit}", mask)
            registers.append(code.bitcast_from(loaded, "i32"))
        words = look_up_in_registers(code, registers, offsets >> 2)
        return words if width == _WORD_BYTES else (words >> ((offsets & 3) << 3)).resized(f"i{8 * width}")


def gather_nearby(code: CpuCode, table: Operand, base: Value, distances: Value, advance: int) -> Value:
    """Do as `gather` does, and much sooner if the entries lie close together."""
    if not NearbyEntries.may_serve(code, table):
        return gather(code, base, distances, table.dtype.bits)
    nearby = NearbyEntries(code, table, distances, advance)
    is_close = nearby.are_in_reach(base | code.extract_lane(distances, 0))
    entries = Variable(code, code.undefined_vector(table.register))
    with code.when(is_close):
        entries.set(nearby.read(base))
    with code.when(~is_close):
        entries.set(gather(code, base, distances, table.dtype.bits))
    return entries.get()
