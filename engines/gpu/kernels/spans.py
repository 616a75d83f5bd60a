"""How the threads of a scan's team share a span of a row, and how they load and store it.

Each thread has a few *slots* of one vector. Its *runs* are the stretches of consecutive elements that it
holds, which it can scan with no exchange. Across rows, all of a thread's slots are one run. Along a row, the
threads must take turns for a load to be contiguous, so that each slot is a run by itself:

    thread 0 holds the vectors 0 and 4, thread 1 holds 1 and 5, thread 2 holds 2 and 6, ...

Longer runs save merges and exchanges. So the team may *swap* the low bits of a slot's number with those of a
thread's number, once it has loaded and again before it stores. After one swap:

    thread 0 holds the vectors 0 and 1, thread 2 holds 2 and 3, thread 1 holds 4 and 5, ...
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeVar

from ....primitives.scalar.expression import Value, at_most, bits_of, select
from ....primitives.scalar.program import Program, Role
from ....primitives.scalar.scans import scans_of
from .code import Access, GpuCode
from .indexing import log2
from .tensors import GlobalTensor

_T = TypeVar("_T")
LaneValues = dict[int, Any]  # the values computed so far in one lane, by the numbers of their instructions


class SpanShape(NamedTuple):
    """How a team holds a span."""

    across: bool  # whether each lane of a vector is in a row of its own
    lanes: int
    slots: int
    team_size: int  # in threads
    warp_size: int
    swaps: int = 0

    @property
    def vector_length(self) -> int:
        """The elements of one row that a vector holds."""
        return 1 if self.across else self.lanes

    @property
    def length(self) -> int:
        return self.slots * self.team_size * self.vector_length

    @property
    def columns(self) -> int:
        """The rows that one team takes side by side."""
        return self.lanes if self.across else 1

    @property
    def thread_bits(self) -> list[int]:
        """The bits of a thread's number in its team, from that which tells the nearest runs apart."""
        levels = [*range(self.swaps, log2(self.team_size)), *range(self.swaps)]
        return [1 << level for level in levels]

    def runs(self, by_slot: Sequence[Sequence[_T]]) -> list[list[list[_T]]]:
        """Arrange an item for each lane of each slot by column, and then in runs."""
        if self.across:
            return [[list(column)] for column in zip(*by_slot, strict=True)]
        per_run = 1 << self.swaps
        starts = range(0, self.slots, per_run)
        return [[[item for lanes in by_slot[start : start + per_run] for item in lanes] for start in starts]]


class TeamThread:
    """A team thread knows its place in its team, and moves the operands of a program for it."""

    def __init__(
        self,
        code: GpuCode,
        program: Program,
        access: Sequence[Access],
        shape: SpanShape,
        lane_strides: Sequence[Value],
        element_strides: Sequence[Value],
    ) -> None:
        self.code, self.program, self.shape = code, program, shape
        self.lane_strides, self.element_strides = lane_strides, element_strides
        self.tensors = [
            GlobalTensor(code, n, operand, access[n]) for n, operand in enumerate(program.operands)
        ]
        thread = code.thread()
        if shape.across:  # Neighbouring threads take neighbouring rows.
            teams = self._distance = shape.warp_size // shape.team_size
            self.team = (thread >> log2(shape.warp_size)) * teams + (thread & (teams - 1))
            self.number = (thread & (shape.warp_size - 1)) >> log2(teams)
        else:
            self._distance = 1  # from one of a team's threads to the next
            self.team, self.number = thread >> log2(shape.team_size), thread & (shape.team_size - 1)

    def has_bit(self, bit: int) -> Value:
        return ~(self.number & bit).eq(0)

    def exchange(self, value: Value, bits: Value | int) -> Value:
        """Return `value` as it is in the team's thread whose number differs from this one's in `bits`."""
        if bits_of(value.type) < 32:
            return self.exchange(value.resized("i32"), bits).resized(value.type)
        return self.code.exchange(value, bits * self._distance)

    def position(self, slot: int, swaps: int) -> Value:
        """Return where a slot starts in its span, after so many swaps."""
        shape = self.shape
        if shape.across:
            return self.number * shape.slots + slot
        low_bits = (1 << swaps) - 1
        swapped_slot = (self.number & low_bits) + (slot & ~low_bits)
        swapped_thread = (self.number & ~low_bits) + (slot & low_bits)
        return (swapped_thread + swapped_slot * shape.team_size) * shape.lanes

    def swapped(self, by_slot: Sequence[Sequence[Value]]) -> list[list[Value]]:
        """Return the lanes of each slot after the swaps. Those are their own inverse."""
        slots = list(map(list, by_slot))
        for bit in (1 << level for level in range(self.shape.swaps)):
            is_upper = self.has_bit(bit)
            for lower in (slot for slot in range(len(slots)) if not slot & bit):
                for lane, (a, b) in enumerate(zip(slots[lower], slots[lower + bit], strict=True)):
                    received = self.exchange(select(is_upper, a, b), bit)
                    slots[lower][lane] = select(is_upper, received, a)
                    slots[lower + bit][lane] = select(is_upper, b, received)
        return slots

    def row_values(self, starts: Sequence[Value]) -> list[LaneValues]:
        """Return, for each lane, the values that are the same all along its row."""
        scans = scans_of(self.program)
        operands = inputs_of(self.program, scans.row_values, known=())
        inputs = {
            n: self.tensors[n].load(starts[n], self.lane_strides[n], self.shape.lanes) for n in operands
        }
        by_lane: list[LaneValues] = [{} for _ in range(self.shape.lanes)]
        for lane, values in enumerate(by_lane):
            scans.evaluate(
                self.code, scans.row_values, values, {n: inputs[n][lane] for n in operands}.__getitem__
            )
        return by_lane


def inputs_of(program: Program, roots: Sequence[int], known: Container[int]) -> list[int]:
    """Return the operands that some instructions read, other than through a scan or what is `known`."""
    instructions = (program.code[n] for n in program.needed(roots, known, ("item",)) if n not in known)
    return [program.outputs + literal for op, _, _, literal in instructions if op == "input"]


def moved(starts: Sequence[Value], strides: Sequence[Value], count: Value) -> list[Value]:
    """Return each operand's offset so many strides on. The count is an i32, and may be negative."""
    pairs = zip(starts, strides, strict=True)
    return [start + count.resized(stride.type, signed=True) * stride for start, stride in pairs]


class HeldSpan:
    """A held span is this thread's share of one span. Creating it loads the inputs of some instructions.

    The span starts at `first` in a piece, whose operands start at `starts`. A slot that lies past the piece's
    `readable` elements reads the last vector again.
    """

    def __init__(
        self,
        thread: TeamThread,
        starts: Sequence[Value],
        first: Value,
        readable: Value,
        row_values: Sequence[LaneValues],
        roots: Sequence[int],
    ) -> None:
        self._thread, self._scans = thread, scans_of(thread.program)
        shape = thread.shape

        def offsets_at(position: Value) -> list[Value]:
            return moved(starts, thread.element_strides, at_most(position, readable - shape.vector_length))

        self._memory_positions = [first + thread.position(slot, 0) for slot in range(shape.slots)]
        self._memory_offsets = list(map(offsets_at, self._memory_positions))
        self.positions = [first + thread.position(slot, shape.swaps) for slot in range(shape.slots)]
        self.values = [[dict(values) for values in row_values] for _ in range(shape.slots)]

        operands = inputs_of(thread.program, roots, row_values[0])
        elements = [n for n in operands if thread.program.operands[n].role is Role.ELEMENT]
        offsets = list(map(offsets_at, self.positions))
        self._inputs = {
            n: self._load(n, self._memory_offsets if n in elements else offsets) for n in operands
        }
        self._inputs |= {n: thread.swapped(self._inputs[n]) for n in elements}

    def _load(self, n: int, offsets_by_slot: Sequence[Sequence[Value]]) -> list[list[Any]]:
        thread = self._thread
        tensor, stride = thread.tensors[n], thread.lane_strides[n]
        return [tensor.load(offsets[n], stride, thread.shape.lanes) for offsets in offsets_by_slot]

    def evaluate(self, roots: Sequence[int]) -> list[list[list[Value]]]:
        """Return the values of some instructions in each lane of each slot."""

        def in_lane(slot: int, lane: int) -> list[Value]:
            values = self.values[slot][lane]
            return self._scans.evaluate(
                self._thread.code, roots, values, lambda n: self._inputs[n][slot][lane]
            )

        shape = self._thread.shape
        return [[in_lane(slot, lane) for lane in range(shape.lanes)] for slot in range(shape.slots)]

    def store_outputs(self, length: Value) -> None:
        """Compute the outputs, and store those that lie within a piece of this length."""
        thread = self._thread
        results = self.evaluate(thread.program.results)
        by_output = [
            thread.swapped([[lane[n] for lane in lanes] for lanes in results])
            for n in range(thread.program.outputs)
        ]
        for slot, (position, offsets) in enumerate(
            zip(self._memory_positions, self._memory_offsets, strict=True)
        ):
            with thread.code.when(position < length):
                for n, slots in enumerate(by_output):
                    thread.tensors[n].store(offsets[n], thread.lane_strides[n], slots[slot])
