"""The half of a fold step's writer that deals with a batch: the parameters, the buffer and the row values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

from .....primitives.scalar.expression import Value, at_most, select
from .....primitives.scalar.phases import Fold, phases_of
from ....codegen.llvm import Variable
from ..code import CpuCode
from ..lanes import first_lanes_mask, lane_accesses
from .key import (
    BATCH_ROWS,
    ELEMENTS,
    HEADER_WORDS,
    LAST_LENGTH,
    LENGTH,
    PIECE_COUNT,
    ROW_COUNT,
    SPAN,
    TILE_ROWS,
    FoldKey,
    stored_bytes,
)

# Writes the code for the vector that starts at an index. The second argument is the number of its lanes that
# are in use, or None if all are.
VectorVisitor = Callable[[Value, Value | None], None]


class BatchWriter:
    """Reads a fold step's parameters, lays out its buffer, and writes the code between its passes."""

    # `FoldWriter.emit` sets these for the batch that it is writing.
    batch_rows: Value  # The last batch of a tile may have fewer rows than `max_batch_rows`.
    batch_starts: list[Value]  # the address of each operand

    def __init__(self, key: FoldKey, code: CpuCode, parameters: Value, slots: Value) -> None:
        self.key, self.code = key, code
        self.program, self.operands = key.program, key.program.operands
        self.phases = phases_of(key.program)
        self.tree_vectors = code.vectors(key.tree_lanes)
        self._load_parameters(parameters)
        slot_words = [code.load_word(slots, n) for n in range(len(self.operands) + 3)]
        *self.tile_starts, first_row, piece, buffer = slot_words

        self.tile_rows = at_most(self.header[ROW_COUNT] - first_row, self.header[TILE_ROWS])
        if key.fixed_length:
            full_length = self.length = code.number(key.fixed_length)
        else:
            full_length = self.header[LENGTH]
            is_last_piece = (piece + 1).eq(self.header[PIECE_COUNT])
            self.length = select(is_last_piece, self.header[LAST_LENGTH], full_length)
        # Where this piece starts in the loops along a row. With one loop, the slots already point at it.
        self.first_position = piece * full_length if key.row_loops > 1 else code.number(0)
        self.max_batch_rows = code.number(key.lanes) if key.one_vector else self.header[BATCH_ROWS]

        sizes = key.area_sizes(self.max_batch_rows, full_length)
        self.areas = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=buffer), strict=False))
        # The values from one line of a two-dimensional area to the next. Lanes lie along those lines.
        self.pitch = key.padded_batch(self.max_batch_rows) if key.across else key.padded_length(full_length)

        lane_strides = [
            self.strides_along[n][0] if operand.varies and not key.across else self.row_strides[n]
            for n, operand in enumerate(self.operands)
        ]
        self.access = lane_accesses(key.program, key.lane_strides, lane_strides)

    def _load_parameters(self, parameters: Value) -> None:
        """Load the step's parameters, whose layout is given in `key.py`."""
        indices = itertools.count()

        def next_word() -> Value:
            return self.code.load_word(parameters, next(indices))

        self.header = [next_word() for _ in range(HEADER_WORDS)]
        self.extents_along = [next_word() for _ in range(self.key.row_loops)]
        self.row_strides: list[Value] = []
        self.prefetch_distances: list[Value] = []
        self.strides_along: list[list[Value]] = []
        for _ in self.operands:
            self.row_strides.append(next_word())
            self.prefetch_distances.append(next_word())
            self.strides_along.append([next_word() for _ in range(self.key.row_loops)])

    def each_vector_of_rows(self, visit: VectorVisitor) -> None:
        """Visit the batch in vectors that have a lane for each row."""
        raise NotImplementedError

    def partial_addresses(self, kind: str, fold: Fold, index: Value | int) -> list[Value]:
        """Return the address of each item of the partial at an index, in one kind of a fold's areas."""
        return [
            self.areas[kind, fold.number, item] + index * stored_bytes(type)
            for item, type in enumerate(fold.types)
        ]

    def _compute_row_values(self, roots: Sequence[int], row: Value, count: Value | None) -> list[Value]:
        """Compute some row values, with a lane for each row from `row` on."""
        vectors = self.tree_vectors

        def supply(instruction: int) -> Value:
            op, type, args, literal = self.program.code[instruction]
            if op == "item":
                return vectors.load(self.areas["total", args[0], literal] + row * stored_bytes(type), type)
            n = self.phases.operand(instruction)
            if n is None:
                return vectors.splat(self.header[ELEMENTS if op == "count" else SPAN])
            if self.operands[n].is_scalar:
                return vectors.splat(self.code.load(self.tile_starts[n], type))
            return self.access[n].load(vectors, self.access[n].address(self.batch_starts[n], row), count)

        return self.phases.evaluate(vectors, roots, {}, supply)

    def store_row_values(self, instructions: Sequence[int], outputs: Sequence[int]) -> None:
        """Compute some row values into the buffer, and write some outputs that have one element a row."""
        roots = [*instructions, *(self.program.results[n] for n in outputs)]

        def visit(row: Value, count: Value | None) -> None:
            values = self._compute_row_values(roots, row, count)
            for instruction, value in zip(instructions, values, strict=False):
                stored = value.resized("i8") if value.type == "i1" else value
                self.code.store(self.areas["row", instruction] + row * stored_bytes(value.type), stored)
            for n, value in zip(outputs, values[len(instructions) :], strict=True):
                address = self.access[n].address(self.batch_starts[n], row)
                self.access[n].store(self.tree_vectors, address, count, value)

        if roots:
            self.each_vector_of_rows(visit)

    def load_row_value(self, code: CpuCode, instruction: int, row: Value) -> Value:
        """Load a row value from the buffer, for as many rows from `row` on as `code` has lanes."""
        type = self.program.code[instruction].type
        address = self.areas["row", instruction] + row * stored_bytes(type)
        return code.load(address, "i8" if type == "i1" else type).resized(type)

    def any_row_needs(self, guards: Sequence[int]) -> Value:
        """Return whether any of the guards is true of any row of the batch."""
        mask_type = f"i{self.key.tree_lanes}"
        lane_mask = Variable(self.code, self.code.number(0, mask_type))

        def visit(row: Value, count: Value | None) -> None:
            needed = functools.reduce(operator.or_, self._compute_row_values(guards, row, count))
            if count is not None:
                needed &= first_lanes_mask(self.tree_vectors, count)
            lane_mask.set(lane_mask.get() | self.code.bitcast_from(needed, mask_type))

        self.each_vector_of_rows(visit)
        return ~lane_mask.get().eq(0)
