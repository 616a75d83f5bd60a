"""The step that runs a scatter over a tile of rows. It takes the updates of each row in order.

Where the lanes lie along a row, each has its own target. The step computes a *chunk* of updates into buffers
with vectors, and then writes them one at a time. Where the lanes lie across the rows, they share an index and
their targets are neighbours, so whole vectors are written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....primitives.scalar.expression import Value, at_most, select
from ....primitives.scalar.program import NOWHERE, Program
from ...codegen.llvm import Variable
from ..target import Target
from .code import CACHE_LINE, WORD, CpuCode
from .cursor import RowCursor
from .lanes import LaneAccess, each_vector, lane_accesses
from .permutations import interleave

# The step's parameters start with this header. Then come the extents of the loops along a row, and for each
# operand its stride between rows and its strides along a row. The operands' slots are followed by the number
# of the tile's first row.
ROW_COUNT, TILE_ROWS, LENGTH, HEADER_WORDS = range(4)
_CHUNK = 64  # updates; few enough that the processor loads the next chunk while it writes this one
_PREFETCH_CHUNKS = 4

_MERGES: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda old, new: old + new,
    "float_add": lambda old, new: (old.bitcast() + new.bitcast()).bitcast(),
    "max": lambda old, new: select(old.ult(new), new, old),
}


class ScatterStep(NamedTuple):
    """All that a scatter step's code depends on."""

    program: Program
    merge: str  # as in `IndexedWrite`
    lane_strides: tuple[int | None, ...]  # of each operand; see `LaneAccess`
    across: bool
    lanes: int
    row_loops: int  # the number of loops along a row
    prefetched: tuple[int, ...] = ()  # the operands to prefetch

    def source(self, target: Target) -> str:
        code = CpuCode(target)
        with code.function("step", "parameters", "slots") as (parameters, slots):
            _ScatterWriter(self, code, parameters, slots).emit()
        return code.source()


class _ScatterWriter:
    """Writes the step for a `ScatterStep`. An update's values lie side by side, from operand 0 on."""

    def __init__(self, key: ScatterStep, code: CpuCode, parameters: Value, slots: Value) -> None:
        self._key, self._code, self._vectors = key, code, code.vectors(key.lanes)
        self._program = key.program
        self._table = key.program.operands[0]
        count, loops = len(key.program.operands), key.row_loops
        words = [code.load_word(parameters, n) for n in range(HEADER_WORDS + loops + count * (1 + loops))]
        self._length = words[LENGTH]
        self._extents, strides = words[HEADER_WORDS : HEADER_WORDS + loops], words[HEADER_WORDS + loops :]
        self._row_strides = strides[:: 1 + loops]
        self._strides_along = [
            strides[start + 1 : start + 1 + loops] for start in range(0, len(strides), 1 + loops)
        ]
        *self._tile_starts, first_row = (code.load_word(slots, n) for n in range(count + 1))
        self._tile_rows = at_most(words[ROW_COUNT] - first_row, words[TILE_ROWS])
        lane_strides = self._row_strides if key.across else [along[0] for along in self._strides_along]
        self._access = lane_accesses(key.program, key.lane_strides, lane_strides)
        self._quotients = self._hoist_divisions()

    def _hoist_divisions(self) -> dict[int, Value]:
        """Compute the integer divisions that depend only on numbers. Return them by instruction.

        They give the reciprocal of `n` in `i % n`. LLVM would leave them in the loop, one for each lane.
        """
        program, code = self._program, self._code

        def supply(instruction: int) -> Value:
            n = program.outputs + program.code[instruction].literal
            return code.extract_lane(self._access[n].read(self._vectors, self._tile_starts[n], None), 0)

        is_invariant = program.invariant_instructions([operand.is_scalar for operand in program.operands])
        divisions = [n for n, (op, *_) in enumerate(program.code) if op == "udiv" and is_invariant[n]]
        quotients = program.compute(code, divisions, {}, supply)
        return dict(zip(divisions, map(self._vectors.splat, quotients), strict=True))

    def emit(self) -> None:
        if self._key.across:
            self._walk(self._tile_starts, 1, self._write_across)
            return
        with self._code.loop(0, self._tile_rows) as row:
            starts = [
                start + row * stride
                for start, stride in zip(self._tile_starts, self._row_strides, strict=True)
            ]
            self._walk(starts, _CHUNK, self._write_chunk)

    def _walk(
        self, starts: Sequence[Value], longest: int, visit: Callable[[list[Value], Value], None]
    ) -> None:
        """Visit a row in runs of at most `longest` updates. `visit` gets a run's addresses and length."""
        code = self._code
        cursor, done = RowCursor(code, self._extents, code.number(0)), Variable(code, code.number(0))
        with code.repeat() as proceed_if:
            proceed_if(done.get() < self._length)
            count = cursor.limit_to_run(at_most(self._length - done.get(), longest))
            visit(
                [
                    start + cursor.offset(along)
                    for start, along in zip(starts, self._strides_along, strict=True)
                ],
                count,
            )
            cursor.advance(count)
            done.set(done.get() + count)

    def _evaluate(
        self,
        roots: Sequence[int],
        values: dict[int, Any],
        starts: Sequence[Value],
        index: Value,
        count: Value | None,
    ) -> list[Value]:
        """Compute some instructions for the vector that lies `index` lanes from `starts`."""

        def supply(instruction: int) -> Any:
            n = self._program.outputs + self._program.code[instruction].literal
            return self._access[n].read(self._vectors, self._access[n].address(starts[n], index), count)

        return self._program.compute(self._vectors, roots, values, supply)

    def _invariants(self, starts: Sequence[Value]) -> dict[int, Any]:
        """Compute the instructions that are the same in every lane of a run."""
        is_invariant = self._program.invariant_instructions(
            [stride == 0 for stride in self._key.lane_strides]
        )
        usual = self._program.needed(self._program.results, (), (), always=True)
        values: dict[int, Any] = dict(self._quotients)
        self._evaluate([n for n in usual if is_invariant[n]], values, starts, self._length.like(0), None)
        return values

    def _side_by_side(self, values: Sequence[Value]) -> Value:
        return values[0] if len(values) == 1 else interleave(self._code, values)

    def _write_across(self, starts: list[Value], _: Value) -> None:
        """Write the updates of one index, which has one in each row of the tile."""
        program, ways = self._program, self._table.ways
        invariants = self._invariants(starts)
        distance = self._code.extract_lane(invariants[program.results[-1]], 0)
        table, wide = (
            LaneAccess(self._table.dtype.bits, 1, distance),
            self._code.vectors(self._key.lanes * ways),
        )

        def visit(row: Value, count: Value | None) -> None:
            new = self._side_by_side(
                self._evaluate(program.results[:-1], dict(invariants), starts, row, count)
            )
            address = table.address(starts[0] + distance, row * ways)
            elements = None if count is None else count * ways
            if self._key.merge != "set":
                new = _MERGES[self._key.merge](table.load(wide, address, elements), new)
            table.store(wide, address, elements, new)

        with self._code.when(~distance.eq(NOWHERE)):
            each_vector(self._code, self._key.lanes, self._tile_rows, visit)

    def _write_chunk(self, starts: list[Value], length: Value) -> None:
        """Write a run of updates along a row."""
        code, vectors, table = self._code, self._vectors, self._table
        update_bytes = table.ways * table.dtype.width
        addresses, updates = code.stack_buffer(_CHUNK * WORD), code.stack_buffer(_CHUNK * update_bytes)
        discarded = code.stack_buffer(update_bytes)  # the target of the updates that are left out
        invariants = self._invariants(starts)

        def visit(index: Value, count: Value | None) -> None:
            self._prefetch(starts, index)
            *values, distance = self._evaluate(self._program.results, dict(invariants), starts, index, count)
            targets = select(
                distance.eq(NOWHERE), vectors.splat(discarded), vectors.splat(starts[0]) + distance
            )
            code.store(addresses + index * WORD, targets)
            code.store(updates + index * update_bytes, self._side_by_side(values))

        each_vector(code, self._key.lanes, length, visit)
        one_update = code.vectors(table.ways)
        with code.loop(0, length, scalar=True) as index:
            address = code.load_word(addresses, index)
            new = one_update.load(updates + index * update_bytes, table.register)
            if self._key.merge != "set":
                new = _MERGES[self._key.merge](one_update.load(address, table.register), new)
            code.store(address, new)

    def _prefetch(self, starts: Sequence[Value], index: Value) -> None:
        for n in self._key.prefetched:
            access = self._access[n]
            ahead = access.address(starts[n], index + _PREFETCH_CHUNKS * _CHUNK)
            spanned_bytes = self._key.lanes * abs(access.lane_stride or 1) * access.bits // 8
            for line in range(0, max(spanned_bytes, 1), CACHE_LINE):
                self._code.prefetch(ahead + line)
