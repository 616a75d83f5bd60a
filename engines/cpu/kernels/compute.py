"""The compute step, which evaluates a program along rows in which every operand is contiguous or constant."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ....primitives.scalar.expression import Value, bits_of, select
from ....primitives.scalar.program import Program, Role, TapOffset
from ..tabulation import TABLE_ENTRY
from ..target import Target
from .code import CACHE_LINE, STREAMING_STORE_BYTES, WORD, CpuCode, address_units, byte_shift
from .lookahead import Lookahead, next_tile_address
from .lookups import load_entries, load_register_table, look_up_in_registers
from .operands import TableAccess, load_constant
from .permutations import interleave
from .splats import SplatCode

# The step's parameters, after its lookahead. Each operand has two words: its slot, and how far ahead to
# prefetch it, where 0 means the same place in the next tile. Then each row has an offset for each operand.
_ROW_LENGTH, _ROW_COUNT, _OPERANDS = range(3)

_LINE_BITS = 8 * CACHE_LINE
_MIN_LANES = 16
_POLYNOMIAL_FMAS = 4  # From so many fused multiply-adds, their latency limits a program.
_FMAS_OF = {"fma": 1, "exp2": _POLYNOMIAL_FMAS}
_SHORT_PROGRAM = 80  # instructions


def _widest_bits(program: Program) -> int:
    return max(bits_of(instruction.type) for instruction in program.code)


def lane_count(program: Program, target: Target) -> int:
    """Return the number of elements that a compute step evaluates at once.

    They fill two registers of the widest type, up to a cache line, or four to hide the latency of a
    polynomial. They are at least 16, and fill at least one streaming store of the first output.
    """
    if program.has(TABLE_ENTRY):  # Wide registers only slow its scalar loads.
        return _MIN_LANES
    fmas = sum(_FMAS_OF.get(instruction.op, 0) for instruction in program.code)
    nbytes = 4 * target.vector_bytes if fmas >= _POLYNOMIAL_FMAS else min(2 * target.vector_bytes, CACHE_LINE)
    in_registers = nbytes * 8 // max(_widest_bits(program), 8)
    in_one_store = 8 * STREAMING_STORE_BYTES // program.operands[0].dtype.bits
    return max(_MIN_LANES, in_registers, in_one_store)


def long_lane_count(program: Program, target: Target) -> int:
    """Return the lane count for long rows that come from memory.

    A short program then takes up to a cache line of its narrowest operand, in up to four registers.
    """
    lanes = lane_count(program, target)
    if len(program.code) > _SHORT_PROGRAM or program.has(TABLE_ENTRY):
        return lanes
    narrowest_bits = min(operand.dtype.bits for operand in program.operands if operand.in_memory)
    in_four_registers = 4 * 8 * target.vector_bytes // _widest_bits(program)
    return max(lanes, min(_LINE_BITS // narrowest_bits, in_four_registers))


class Compute(NamedTuple):
    """The key of a compute step: a program, and how it meets its operands. A row is at least `lanes` long."""

    program: Program
    lanes: int
    # The size of each operand's elements where the step finds them. In a buffer a half byte takes a whole
    # one. Of outputs that are interleaved as they are stored, the first has the bits of all, the others 0.
    bits: tuple[int, ...]
    constant: tuple[bool, ...]  # whether each operand is constant along a row
    streaming_stores: bool  # whether the first output may bypass the cache
    prefetched: tuple[int, ...] | None  # the operands to prefetch, or None if all come from the cache
    buffered_addresses: tuple[int, ...] = ()  # the tables and counters that a `PlaceWriter` has buffered

    def source(self, target: Target) -> str:
        code = SplatCode(target) if self.program.has("fetch") else CpuCode(target)
        operand_count = len(self.bits)
        with code.function("step", "parameters", "slots") as (parameters, slots):
            lookahead = Lookahead(code, parameters, slots)
            parameters = lookahead.end
            length = code.load_word(parameters, _ROW_LENGTH)
            bases, prefetch_distances = [], []
            for n, bits in enumerate(self.bits):
                slot = code.load_word(parameters, _OPERANDS + 2 * n)
                distance = code.load_word(parameters, _OPERANDS + 2 * n + 1)
                bases.append(code.load_word(slots, slot))
                to_next_tile = (next_tile_address(code, slots, slot) - bases[n]).ashr(byte_shift(bits))
                prefetch_distances.append(select(distance.eq(0), to_next_tile, distance))
            table, entry_bytes = parameters + WORD * (_OPERANDS + 2 * operand_count), WORD * operand_count
            table_end = table + code.load_word(parameters, _ROW_COUNT) * entry_bytes
            with code.loop(table, table_end, entry_bytes) as offsets:
                starts = [base + code.load_word(offsets, n) for n, base in enumerate(bases)]
                _RowEvaluator(self, code, starts, length, lookahead, prefetch_distances).emit()
        return code.source()


class _RowEvaluator:
    """Writes the code for one row: a body of whole vectors, with a head before it and a tail after it.

    The head and the tail are the row's edges. They are evaluated as whole vectors that overlap the body.
    That is done first, and into a buffer, because the body may overwrite its inputs. With 16 lanes, a row
    of 40 has the body [0, 32), and its tail is evaluated as [24, 40). Only streaming stores need a head.
    """

    def __init__(
        self,
        key: Compute,
        code: CpuCode,
        starts: list[Value],
        length: Value,
        lookahead: Lookahead,
        prefetch_distances: list[Value],
    ) -> None:
        self.key, self.program, self.lanes = key, key.program, key.lanes
        self.code, self.vectors = code, code.vectors(key.lanes)
        self.starts, self.length = starts, length
        self.lookahead, self.prefetch_distances = lookahead, prefetch_distances
        # So many elements of the first output are both whole vectors and whole lines. No edge is longer.
        self.aligned_block = max(self.lanes, _LINE_BITS // math.gcd(_LINE_BITS, key.bits[0]))
        self.stored_outputs = [n for n in range(self.program.outputs) if key.bits[n]]

        scalars = {
            n: load_constant(code, operand, starts[n], key.bits[n])
            for n, operand in enumerate(self.program.operands)
            if key.constant[n] and operand.role is not Role.TABLE
        }
        self.constants = {n: self.vectors.splat(scalar) for n, scalar in scalars.items()}
        self.register_tables = {
            n: load_register_table(self.vectors, starts[n], operand.entries, key.bits[n])
            for n, operand in enumerate(self.program.operands)
            if operand.entries and key.constant[n]
        }
        self.hoisted = self._hoist_divisions(scalars)

    def _hoist_divisions(self, scalars: dict[int, Value]) -> dict[int, Value]:
        """Compute the integer divisions that are the same for the whole row. Return them by instruction.

        LLVM moves other invariant operations out of the loop, but not a division, which may trap.
        """
        program = self.program
        invariant = program.invariant_instructions(
            [n in scalars for n in range(len(self.starts))], at_top_level=True
        )
        divisions = [n for n, (op, *_) in enumerate(program.code) if op == "udiv" and invariant[n]]
        quotients = program.compute(self.code, divisions, {}, lambda n: scalars[self._operand_read_by(n)])
        return dict(zip(divisions, map(self.vectors.splat, quotients), strict=True))

    def _operand_read_by(self, instruction: int) -> int:
        return self.program.outputs + self.program.code[instruction].literal

    def _bytes_of(self, n: int, count: Value) -> Value:
        """Return the bytes that `count` elements of operand `n` take."""
        return count >> 1 if self.key.bits[n] == 4 else count * (self.key.bits[n] // 8)

    def _byte_address(self, n: int, index: Value) -> Value:
        start = self.starts[n] >> 1 if self.key.bits[n] == 4 else self.starts[n]
        return start + self._bytes_of(n, index)

    def _read(self, n: int, index: Value) -> Value:
        """Return the vector of operand `n` that starts at an index of the row."""
        if n in self.constants:
            return self.constants[n]
        if self.program.operands[n].role is Role.COUNTER and n not in self.key.buffered_addresses:
            return self.vectors.ramp(self.starts[n] + index, 1)
        bits = self.key.bits[n]
        return self.vectors.load_elements(self.starts[n] + index * address_units(bits), bits)

    def _fetch(self, n: int, index: Value, distance: Value, tap: TapOffset | None = None) -> Value:
        """Return the entries of table `n` that lie at each lane's distance from that lane's own address."""
        key, vectors, table = self.key, self.vectors, self.program.operands[n]
        if self.register_tables.get(n):
            entry = distance.resized("i32") >> (table.dtype.width.bit_length() - 1)
            return look_up_in_registers(vectors, self.register_tables[n], entry).resized(table.register)
        if n in key.buffered_addresses:
            access = TableAccess(table, is_contiguous=False, is_uniform=False)
            return access.fetch(vectors, index.like(0), self._read(n, index) + distance, tap)
        start = self.starts[n] if key.constant[n] else self.starts[n] + index * table.dtype.width
        return TableAccess.along_row(self.program, n, key.constant).fetch(vectors, start, distance, tap)

    def _supply(self, index: Value, instruction: int) -> Value | Callable[..., Value]:
        """Return the value of an instruction that reads an operand. A table's is a function to fetch with."""
        if self.program.code[instruction].op == TABLE_ENTRY:
            entry_bits, index_bits, _ = self.key.bits  # The operands are the output, the indices, the table.
            indices = self._byte_address(1, index)
            return load_entries(self.vectors, self.starts[2], indices, index_bits, entry_bits)
        n = self._operand_read_by(instruction)
        if self.program.operands[n].role is Role.TABLE:
            return functools.partial(self._fetch, n, index)
        return self._read(n, index)

    def _evaluate(self, index: Value) -> dict[int, Value]:
        """Run the program on the vector at an index, and return what to store for each stored output."""
        program, supply = self.program, functools.partial(self._supply, index)
        sources = "input", TABLE_ENTRY
        results = program.compute(self.vectors, program.results, dict(self.hoisted), supply, sources)
        stored = {}
        for n, next_stored in itertools.pairwise([*self.stored_outputs, program.outputs]):
            if next_stored > n + 1:
                stored[n] = interleave(self.code, results[n:next_stored])
            else:
                stored[n] = self.code.pack(results[n], self.key.bits[n])
        return stored

    def _body_bounds(self) -> tuple[Value, Value, Value]:
        """Return whether the body uses streaming stores, and the indices at which it starts and stops.

        A cached store and a streaming one must not meet in a line, so with edges the body is whole lines.
        """
        length, lanes, bits = self.length, self.lanes, self.key.bits[0]
        if not self.key.streaming_stores:
            return self.code.number(0, "i1"), length.like(0), length & -lanes
        address = self._byte_address(0, length.like(0))
        varying = [n for n in range(len(self.starts)) if n not in self.constants]
        out_of_place = self.code.number(1, "i1")  # In place, the lines are in the cache already.
        for n in varying:
            if n >= self.program.outputs:
                out_of_place &= ~self.starts[n].eq(self.starts[0])
        remainders = (address & (STREAMING_STORE_BYTES - 1)) | (length & (lanes - 1))
        has_no_edges = out_of_place & remainders.eq(0)

        # Some element starts on a line only if the address is a multiple of this many bytes.
        alignment = address_units(math.gcd(_LINE_BITS, bits))
        can_align = out_of_place & (address & (alignment - 1)).eq(0)
        if any(self.key.bits[n] == 4 for n in varying if n > 0):  # Half bytes are read in pairs.
            can_align &= (address & (2 * alignment - 1)).eq(0)
        is_peeled = ~has_no_edges & can_align & (length >= 4 * self.aligned_block)
        start = select(is_peeled, _first_index_on_a_line(address, bits), 0)
        stop = start + ((length - start) & select(is_peeled, length.like(-self.aligned_block), -lanes))
        return has_no_edges | is_peeled, start, stop

    def emit(self) -> None:
        code = self.code
        is_streaming, start, stop = self._body_bounds()
        edges = self._evaluate_edges(start, stop)
        if self.key.streaming_stores:
            with code.when(is_streaming):
                self._prefetch_edges(start, stop)
                self._emit_body(start, stop, code.store_streaming)
                self._store_edges_exactly(edges, start, stop)
        with code.when(~is_streaming):
            self._emit_body(start, stop, code.store)
            with code.when(stop < self.length):
                self._store_last_vector(edges)

    def _evaluate_edges(self, start: Value, stop: Value) -> dict[int, Value]:
        """Evaluate the head and the tail in one loop, and return the buffer that has them for each output.

        A buffer has room for the first `aligned_block` elements of the row, and then for the last so many.
        """
        code, lanes, length = self.code, self.lanes, self.length
        capacity = 2 * self.aligned_block
        edges = {
            n: code.stack_buffer(capacity * address_units(self.key.bits[n])) for n in self.stored_outputs
        }
        head_length = (start + (lanes - 1)) & -lanes
        with code.loop(0, head_length + (length - stop), lanes) as done:
            in_head = done < head_length
            from_end = done - head_length + lanes  # The tail goes backwards from the end of the row.
            results = self._evaluate(select(in_head, done, length - from_end))
            for n, buffer in edges.items():
                index = select(in_head, done, capacity - from_end)
                code.store(buffer + self._bytes_of(n, index), results[n])
        return edges

    def _emit_body(
        self, start: Value, stop: Value, store_first_output: Callable[[Value, Value], None]
    ) -> None:
        code = self.code
        with code.loop(start, stop, self.lanes) as index:
            if self.key.prefetched is not None:
                self.lookahead.advance(self.lanes)
                for n in self.key.prefetched:
                    for offset in range(0, self.lanes * self.key.bits[n] // 8, CACHE_LINE):
                        code.prefetch(self._byte_address(n, index) + (self.prefetch_distances[n] + offset))
            for n, result in self._evaluate(index).items():
                store = store_first_output if n == 0 else code.store
                store(self._byte_address(n, index), result)

    def _prefetch_edges(self, start: Value, stop: Value) -> None:
        """Ask for the lines of this row's edges in the next tile, since edges go through the cache."""
        code, length, distance = self.code, self.length, self.prefetch_distances[0]
        with code.when(stop < length):
            code.prefetch(self._byte_address(0, length - 1) + distance, write=True)
        with code.when(start > 0):
            code.prefetch(self._byte_address(0, length.like(0)) + distance, write=True)

    def _store_edges_exactly(self, edges: dict[int, Value], start: Value, stop: Value) -> None:
        """Copy the edges out of their buffers, and touch none of the lines that the body has streamed."""
        code, length = self.code, self.length
        for n, buffer in edges.items():
            with code.when(start > 0):
                code.copy_bytes(self._byte_address(n, length.like(0)), buffer, self._bytes_of(n, start))
            with code.when(stop < length):
                tail = buffer + self._bytes_of(n, 2 * self.aligned_block - (length - stop))
                code.copy_bytes(self._byte_address(n, stop), tail, self._bytes_of(n, length - stop))

    def _store_last_vector(self, edges: dict[int, Value]) -> None:
        """Store the tail as one whole vector, which overlaps the body."""
        last_index = self.length.like(2 * self.aligned_block - self.lanes)
        for n, buffer in edges.items():
            as_bytes = self.code.vectors(self.lanes * self.key.bits[n] // 8)
            tail = as_bytes.load(buffer + self._bytes_of(n, last_index), "i8")
            self.code.store(self._byte_address(n, self.length - self.lanes), tail)


def _first_index_on_a_line(address: Value, bits: int) -> Value:
    """Return the index of the first element that starts on a cache line, in a row that starts at `address`.

    The size of an element need not be a power of two, so this solves index * bits = gap modulo the line.
    Pixels of 3 bytes that start 16 bytes before a line meet one at index 48, since 48 * 3 = 16 + 2 * 64.
    """
    common = math.gcd(_LINE_BITS, bits)
    period = _LINE_BITS // common  # the elements from one that starts a line to the next
    gap_bits = (-address & (CACHE_LINE - 1)) * 8
    return (gap_bits // common * pow(bits // common, -1, period)) & (period - 1)
