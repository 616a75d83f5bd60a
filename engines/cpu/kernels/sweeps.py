"""The sweep step, which runs a program that reads taps, such as a pool's, over several planes in turn.

Finding a vector's taps and their weights takes far longer than combining them. But they are the same in each
*plane*, which is one iteration of a loop such as that over the batch. So the step finds them once for each
vector of a row, and then sweeps through the tile's planes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....primitives.scalar.expression import Value, at_most, select
from ....primitives.scalar.program import Program, Role, TapOffset
from ..target import Target
from .code import CACHE_LINE, WORD, CpuCode
from .lanes import first_lanes_mask
from .nearby import NearbyEntries
from .operands import TableAccess, load_constant
from .splats import SplatCode

# The step's parameters. Each operand then has its stride from plane to plane, and then from row to row.
_ROW_LENGTH, _PLANE_COUNT, _ROW_COUNT, _STRIDES = range(4)
_PREFETCH_DISTANCE = 2048  # bytes


class Sweep(NamedTuple):
    """The key of a sweep step. A row has at least `lanes` elements, and no operand has half bytes."""

    program: Program
    lanes: int
    constant: tuple[bool, ...]  # whether each operand is constant along a row; if not, it is contiguous
    steady: tuple[bool, ...]  # whether it is the same in all planes
    large: bool  # whether the data comes from memory
    streaming_stores: bool  # whether each vector of the first output is whole lines, if its first is aligned

    def source(self, target: Target) -> str:
        code, count = SplatCode(target), len(self.constant)
        with code.function("step", "parameters", "slots") as (parameters, slots):
            length, plane_count, row_count = (code.load_word(parameters, n) for n in range(_STRIDES))
            bases = [code.load_word(slots, n) for n in range(count)]
            plane_strides, row_strides = (
                [code.load_word(parameters + WORD * first, n) for n in range(count)]
                for first in (_STRIDES, _STRIDES + count)
            )
            with code.loop(0, row_count) as row:
                starts = [base + row * stride for base, stride in zip(bases, row_strides, strict=True)]
                _RowSweeper(self, code, starts, plane_strides).emit(length, plane_count)
        return code.source()


class _RowSweeper:
    """Writes the code for one row of every plane. Its last vector overlaps the one before, if it must."""

    def __init__(self, key: Sweep, code: CpuCode, starts: list[Value], plane_strides: list[Value]) -> None:
        self.key, self.program = key, key.program
        self.code, self.vectors = code, code.vectors(key.lanes)
        self.starts, self.plane_strides = starts, plane_strides
        self.nearby: dict[int, NearbyEntries] = {}  # by table, for the code that is being written

    def emit(self, length: Value, plane_count: Value) -> None:
        key, code = self.key, self.code
        same_in_row = [constant and steady for constant, steady in zip(key.constant, key.steady, strict=True)]
        values: dict[int, Any] = {}
        self._compute_invariants(same_in_row, values, length.like(0))
        with code.loop(0, length, key.lanes) as done:
            index = at_most(done, length - key.lanes)
            self._compute_invariants(key.steady, values, index)
            sweep = functools.partial(self._sweep, values, index, done - index, plane_count)
            nearby = self._nearby_entries(values)
            if not nearby:
                sweep({})
                return
            conditions = [
                entries.are_in_reach(self.starts[n] | self.plane_strides[n]) for n, entries in nearby.items()
            ]
            are_in_reach = functools.reduce(operator.and_, conditions)
            with code.when(are_in_reach):
                sweep(nearby)
            with code.when(~are_in_reach):
                sweep({})

    def _nearby_entries(self, values: dict[int, Any]) -> dict[int, NearbyEntries]:
        """Return, for each table whose lanes have their own taps, a quick way to read close ones."""
        program, nearby = self.program, {}
        for op, _, args, hint in program.code:
            if op != "fetch" or hint is None:
                continue
            n = program.outputs + program.code[args[0]].literal
            access = TableAccess.along_row(program, n, self.key.constant)
            has_own_taps = not (access.is_uniform or access.is_contiguous)
            if n not in nearby and has_own_taps and NearbyEntries.may_serve(self.vectors, access.table):
                nearby[n] = NearbyEntries(self.vectors, access.table, values[args[1]], hint.advance)
        return nearby

    def _sweep(
        self,
        known: dict[int, Any],
        index: Value,
        overlap: Value,
        plane_count: Value,
        nearby: dict[int, NearbyEntries],
    ) -> None:
        """Compute the vector at an index of the row, in each plane."""
        self.nearby = nearby
        with self.code.loop(0, plane_count) as plane:
            supply = functools.partial(self._supply, index, plane)
            results = self.program.compute(self.vectors, self.program.results, dict(known), supply)
            for n, result in enumerate(results):
                self._store(n, self._address(n, index, plane), result, overlap)

    def _compute_invariants(self, unchanging: Sequence[bool], values: dict[int, Any], index: Value) -> None:
        """Add to `values` all that depends only on some operands. LLVM would not move a load past a store."""
        is_invariant = self.program.invariant_instructions(unchanging, at_top_level=True)
        roots = [number for number, flag in enumerate(is_invariant) if flag]
        self.program.compute(self.vectors, roots, values, functools.partial(self._supply, index, None))

    def _address(self, n: int, index: Value, plane: Value | None) -> Value:
        """Return the address of a vector of operand `n`, or the first value of a counter."""
        operand = self.program.operands[n]
        offset = index * (
            0 if self.key.constant[n] else 1 if operand.role is Role.COUNTER else operand.dtype.width
        )
        if plane is None or self.key.steady[n]:
            return self.starts[n] + offset
        # Otherwise LLVM would keep a pointer for each tap, and advance them all from plane to plane.
        return self.starts[n] + self.code.opaque_word(offset + plane * self.plane_strides[n])

    def _supply(self, index: Value, plane: Value | None, instruction: int) -> Value | Callable[..., Value]:
        """Return the value of an instruction that reads an operand. A table's is a function to fetch with."""
        n = self.program.outputs + self.program.code[instruction].literal
        operand, address = self.program.operands[n], self._address(n, index, plane)
        if operand.role is Role.TABLE:
            return functools.partial(self._fetch, n, address)
        if self.key.constant[n]:
            return self.vectors.splat(load_constant(self.code, operand, address, operand.dtype.bits))
        if operand.role is Role.COUNTER:
            return self.vectors.ramp(address, 1)
        if not self.key.steady[n]:
            self._prefetch(address, self.key.lanes * operand.dtype.width)
        return self.vectors.load_elements(address, operand.dtype.bits)

    def _fetch(self, n: int, address: Value, distance: Value, tap: TapOffset | None = None) -> Value:
        vectors, access = self.vectors, TableAccess.along_row(self.program, n, self.key.constant)
        if tap and tap.hint.is_new:
            first = address + vectors.extract_lane(distance, 0) + vectors.extract_lane(tap.offset, 0)
            elements = vectors.lanes * (1 if access.is_contiguous else tap.hint.advance)
            self._prefetch(first, elements * access.table.dtype.width)
        if tap and n in self.nearby:
            return self.nearby[n].read(address + vectors.extract_lane(tap.offset, 0))
        if tap:
            address += vectors.extract_lane(tap.offset, 0)
        return access.fetch(vectors, address, distance)

    def _prefetch(self, address: Value, nbytes: int, write: bool = False) -> None:
        for offset in range(0, nbytes if self.key.large else 0, CACHE_LINE):
            self.code.prefetch(address + (_PREFETCH_DISTANCE + offset), write)

    def _store(self, n: int, address: Value, result: Value, overlap: Value) -> None:
        """Store a vector. Lanes that overlap the last one keep their values, as they may have been inputs."""
        code, vectors = self.code, self.vectors
        nbytes = vectors.lanes * self.program.operands[n].dtype.width
        is_streaming = code.number(0, "i1")
        if n == 0 and self.key.streaming_stores:
            is_streaming = (self.starts[0] & (CACHE_LINE - 1)).eq(0)
            with code.when(is_streaming):
                code.store_streaming(address, result, min(CACHE_LINE, code.target.vector_bytes))
        with code.when(~is_streaming & overlap.eq(0)):
            self._prefetch(address, nbytes, write=True)
            code.store(address, result)
        if self.key.streaming_stores:  # Its rows are whole vectors.
            return
        with code.when(overlap > 0):
            old = vectors.load(address, result.type)
            code.store(address, select(first_lanes_mask(vectors, overlap), old, result))
