"""The step that evaluates a program along rows in which every operand is contiguous or constant."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ....primitives.scalar.expression import Program, Role, Value, bits_of, select
from ..tabulation import ENTRY
from ..target import Target
from .code import LINE, CpuCode
from .lookahead import Lookahead, upcoming
from .permutations import woven

# The step's parameters, after its lookahead. Then come a slot and a prefetch distance for each operand (0 for
# the same place in the next tile), and then for each row an offset for each operand.
LENGTH, ROWS, OPERANDS = range(3)
_LONG_CHAIN = 4  # fused multiply-adds
_SHORT = 80  # instructions


def lane_count(program: Program, target: Target) -> int:
    """Lanes a step: two registers of the widest type, or four to hide the latency of a polynomial.

    They are at least 16, and at least 16 bytes of the first output.
    """
    if program.has(ENTRY):  # wide registers only slow its single loads
        return 16
    widest = max(bits_of(instruction.type) for instruction in program.code)
    chain = sum({"fma": 1, "exp2": _LONG_CHAIN}.get(instruction.op, 0) for instruction in program.code)
    nbytes = 4 * target.vector_bytes if chain >= _LONG_CHAIN else min(2 * target.vector_bytes, LINE)
    return max(16, nbytes * 8 // max(widest, 8), 128 // program.operands[0].dtype.bits)


def long_lane_count(program: Program, target: Target) -> int:
    """For long rows from memory: a short program on narrow types takes up to a line of them a step."""
    lanes, widest = lane_count(program, target), max(bits_of(each.type) for each in program.code)
    narrowest = min(operand.dtype.bits for operand in program.operands if operand.in_memory)
    most = min(8 * LINE // narrowest, 4 * 8 * target.vector_bytes // widest)
    return max(lanes, most) if len(program.code) <= _SHORT and not program.has(ENTRY) else lanes


class Compute(NamedTuple):
    """The key of a kernel. A row is at least `lanes` long."""

    program: Program
    lanes: int
    # Of each operand where it is read. A staged half byte takes a whole one. Of outputs that are woven as
    # they are stored, the first has the bits of all, and the others none.
    bits: tuple[int, ...]
    constant: tuple[bool, ...]  # along a row
    streams: bool  # the first output bypasses the cache
    fetched: tuple[int, ...] | None  # the operands to prefetch, or None if all come from the cache
    located: tuple[int, ...] = ()  # the tables and counters whose buffers hold their places

    def source(self, target: Target) -> str:
        code = CpuCode(target)
        with code.function("step", "parameters", "slots") as (parameters, slots):
            count, lookahead = len(self.bits), Lookahead(code, parameters, slots)
            parameters = lookahead.end
            length = code.word(parameters, LENGTH)
            bases, aheads = [], []
            for n, bits in enumerate(self.bits):
                slot, distance = (code.word(parameters, OPERANDS + 2 * n + field) for field in (0, 1))
                bases.append(code.word(slots, slot))
                next_tile = (upcoming(code, slots, slot) - bases[n]).ashr(int(bits == 4))
                aheads.append(select(distance.eq(0), next_tile, distance))
            table = parameters + 8 * (OPERANDS + 2 * count)
            with code.loop(table, table + code.word(parameters, ROWS) * (8 * count), 8 * count) as offsets:
                starts = [base + code.word(offsets, n) for n, base in enumerate(bases)]
                _RowWriter(self, code, starts, length).emit(aheads, lookahead)
        return code.source()


class _RowWriter:
    """One row: a body of whole vectors, and the edges before and after it.

    An edge is evaluated as whole vectors that overlap the body. That comes first, into a buffer, because
    the body may overwrite its inputs.
    """

    def __init__(self, kernel: Compute, code: CpuCode, starts: list[Value], length: Value) -> None:
        self.kernel, self.code, self.starts, self.length = kernel, code, starts, length
        self.lanes = kernel.lanes
        # So many elements of the first output are whole vectors and whole lines.
        self.grain = max(self.lanes, 8 * LINE // math.gcd(8 * LINE, kernel.bits[0]))
        self.vectors = code.vectors(self.lanes)
        self.outputs = [n for n in range(kernel.program.outputs) if kernel.bits[n]]
        self.roles = [operand.role for operand in kernel.program.operands]
        singles = {
            n: starts[n] if role is Role.COUNTER else code.load_element(starts[n], kernel.bits[n])
            for n, role in enumerate(self.roles)
            if kernel.constant[n] and role is not Role.TABLE
        }
        self.constants = {n: self.vectors.splat(single) for n, single in singles.items()}
        self.held = {
            n: self.vectors.held_table(starts[n], operand.entries, kernel.bits[n])
            for n, operand in enumerate(kernel.program.operands)
            if operand.entries and kernel.constant[n]
        }
        # LLVM moves what is the same for a whole row out of its loop, but not a division, which may trap.
        program = kernel.program
        steady = program.steady([n in singles for n in range(len(starts))])
        divisions = [n for n, (op, *_) in enumerate(program.code) if op == "udiv" and steady[n]]
        found = program.compute(
            code, divisions, {}, lambda n: singles[program.outputs + program.code[n].literal]
        )
        self.known = dict(zip(divisions, map(self.vectors.splat, found), strict=True))

    def size(self, n: int, count: Value) -> Value:
        """The bytes that `count` elements of an operand take."""
        return count >> 1 if self.kernel.bits[n] == 4 else count * (self.kernel.bits[n] // 8)

    def address(self, n: int, index: Value) -> Value:
        return (self.starts[n] >> 1 if self.kernel.bits[n] == 4 else self.starts[n]) + self.size(n, index)

    def read(self, n: int, index: Value) -> Value:
        bits = self.kernel.bits[n]
        return (
            self.constants[n]
            if n in self.constants
            else self.vectors.load_elements(self.starts[n] + index * max(bits // 8, 1), bits)
        )

    def fetch(self, n: int, index: Value, distance: Value) -> Value:
        kernel, vectors, dtype = self.kernel, self.vectors, self.kernel.program.operands[n].dtype
        if n in kernel.located:
            return vectors.gather(index.like(0), self.read(n, index) + distance, dtype.bits)
        if self.held.get(n):
            entry = distance.resized("i32") >> dtype.width.bit_length() - 1
            return vectors.look_up(self.held[n], entry).resized(f"i{dtype.bits}")
        if kernel.constant[n]:
            return vectors.gather(self.starts[n], distance, dtype.bits)
        start, grain = self.starts[n] + index * dtype.width, kernel.program.operands[n].grain
        if kernel.program.is_steady(n, kernel.constant) and (grain > 1 or not dtype.is_packed):
            return vectors.load_elements(start + vectors.lane(distance, 0), dtype.bits)
        return vectors.gather(start, vectors.ramp(index.like(0), dtype.width) + distance, dtype.bits)

    def input(self, index: Value, number: int) -> Any:
        if self.kernel.program.code[number].op == ENTRY:
            bits = self.kernel.bits
            return self.vectors.entries(self.starts[2], self.address(1, index), bits[1], bits[0])
        n = self.kernel.program.outputs + self.kernel.program.code[number].literal
        return functools.partial(self.fetch, n, index) if self.roles[n] is Role.TABLE else self.read(n, index)

    def evaluate(self, index: Value) -> dict[int, Value]:
        program, supply = self.kernel.program, functools.partial(self.input, index)
        results = program.compute(self.vectors, program.results, dict(self.known), supply, ("input", ENTRY))
        return {
            n: woven(self.code, results[n:stop])
            if stop > n + 1
            else self.code.packed(results[n], self.kernel.bits[n])
            for n, stop in itertools.pairwise([*self.outputs, program.outputs])
        }

    def bounds(self) -> tuple[Value, Value, Value]:
        """Whether the body bypasses the cache, and where it starts and stops.

        A cached store and a streaming one must not meet in a line, so with edges the body is whole lines.
        """
        length, lanes, bits = self.length, self.lanes, self.kernel.bits[0]
        if not self.kernel.streams:
            return self.code.number(0, "i1"), length.like(0), length & -lanes
        address, grain, even = self.address(0, length.like(0)), self.grain, math.gcd(8 * LINE, bits)
        apart = self.code.number(1, "i1")  # in place, the lines are in the cache already
        for n in range(self.kernel.program.outputs, len(self.starts)):
            apart = apart if n in self.constants else apart & ~self.starts[n].eq(self.starts[0])
        edgeless = apart & (address & 15 | length & lanes - 1).eq(0)
        aligned = apart & (address & max(even // 8, 1) - 1).eq(0)
        if any(self.kernel.bits[n] == 4 for n in range(1, len(self.starts)) if n not in self.constants):
            aligned = aligned & (address & 2 * max(even // 8, 1) - 1).eq(0)  # half bytes are read in pairs
        peeled = ~edgeless & aligned & (length >= 4 * grain)
        period = 8 * LINE // even  # a pixel of three bytes meets a line only at every third
        start = select(
            peeled, (-address & LINE - 1) * 8 // even * pow(bits // even, -1, period) & period - 1, 0
        )
        stop = start + (length - start & select(peeled, length.like(-grain), -lanes))
        return edgeless | peeled, start, stop

    def emit(self, aheads: list[Value], lookahead: Lookahead) -> None:
        code, lanes, length = self.code, self.lanes, self.length
        streaming, start, stop = self.bounds()
        # The buffers hold the first and the last `room` elements of the row, one after the other.
        room = self.grain
        buffers = {n: code.scratch(2 * room * max(self.kernel.bits[n] // 8, 1)) for n in self.outputs}
        heads = start + (lanes - 1) & -lanes
        with code.loop(0, heads + (length - stop), lanes) as done:
            in_head = done < heads
            back = done - heads + lanes
            results = self.evaluate(select(in_head, done, length - back))
            for n in self.outputs:
                code.store(buffers[n] + self.size(n, select(in_head, done, 2 * room - back)), results[n])

        def body(store_first: Callable[[Value, Value], None]) -> None:
            with code.loop(start, stop, lanes) as index:
                if self.kernel.fetched is not None:
                    lookahead.advance(lanes)
                for n in self.kernel.fetched or ():
                    for line in range(0, lanes * self.kernel.bits[n] // 8, LINE):
                        code.prefetch(self.address(n, index) + (aheads[n] + line))
                for n, result in self.evaluate(index).items():
                    (code.store if n else store_first)(self.address(n, index), result)

        if self.kernel.streams:
            with code.when(streaming):
                with code.when(stop < length):
                    code.prefetch(self.address(0, length - 1) + aheads[0], write=True)
                with code.when(start > 0):
                    code.prefetch(self.address(0, length.like(0)) + aheads[0], write=True)
                body(code.stream)
                for n in self.outputs:
                    with code.when(start > 0):
                        code.copy_bytes(self.address(n, length.like(0)), buffers[n], self.size(n, start))
                    with code.when(stop < length):
                        tail = buffers[n] + self.size(n, 2 * room - (length - stop))
                        code.copy_bytes(self.address(n, stop), tail, self.size(n, length - stop))
        with code.when(~streaming):
            body(code.store)
            with code.when(stop < length):
                for n in self.outputs:
                    last = code.vectors(lanes * self.kernel.bits[n] // 8)
                    tail = last.load(buffers[n] + self.size(n, length.like(2 * room - lanes)), "i8")
                    code.store(self.address(n, length - lanes), tail)
