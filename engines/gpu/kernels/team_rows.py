"""Where a thread of a reduction finds its part of its team's row. `teams` defines the terms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ....primitives.scalar.expression import Value, at_most, select
from ....primitives.scalar.program import Role
from .code import Access, GpuCode
from .exchanges import ThreadPlace
from .indexing import Nest, log2, read_strides
from .shifts import ShiftedStores
from .slots import Slot
from .tensors import operand_tensors, unpack_elements

_UNSAFE_ON_JUNK = "fetch", "report", "loop"  # the operations that must see only real elements


class TeamRow:
    """A team row is the row, or the piece of one, that this thread's team reduces.

    Creating it reads the parameters of the kernel, which is a `ReductionKernel`.
    """

    def __init__(self, kernel: Any, code: GpuCode) -> None:
        self._kernel, self._code = kernel, code
        operand_count = len(kernel.access)
        _, team_count, piece_length, last_length, last_piece = (code.next_parameter() for _ in range(5))
        # The values of the program's operations of these names.
        self.sizes = dict(zip(("count", "span"), read_strides(code, 2, True), strict=True))
        self.lane_strides = read_strides(code, operand_count, kernel.wide)
        over_teams = Nest(code, kernel.ranks[0], operand_count + 1, kernel.wide)
        self._along_row = Nest(code, kernel.ranks[1], operand_count, kernel.wide)
        self.tensors = operand_tensors(code, kernel.program, kernel.access)
        self.place = self._place_of(code.thread())
        cluster, block = (
            code.block() >> log2(kernel.cluster_blocks),
            code.block() & (kernel.cluster_blocks - 1),
        )
        # The number of this thread's member. The blocks of a cluster take turns, to share the spans.
        self.member = (self.place.thread >> log2(kernel.member_size)) * kernel.cluster_blocks + block
        self._in_member = self.place.thread & (kernel.member_size - 1)
        self.is_first_thread = (self.place.thread | block).eq(0)
        team = cluster * self.place.teams_per_block + self.place.team
        self.exists = team < team_count  # a spare team takes the last row again, and writes nothing
        *self.offsets, piece = over_teams.offsets(at_most(team, team_count - 1))
        self.length = select(piece.resized("i32").eq(last_piece), last_length, piece_length)
        # With one loop along the row, the offsets already lead to the piece.
        self._start = piece.resized("i32") * piece_length if kernel.ranks[1] > 1 else piece_length.like(0)

    def _place_of(self, thread: Value) -> ThreadPlace:
        """Arrange a block's threads in teams, so that neighbouring threads read neighbouring vectors."""
        kernel = self._kernel
        teams = kernel.threads // kernel.team_size
        if kernel.across:
            team, in_team = thread & (teams - 1), thread >> log2(teams)
        else:
            team, in_team = thread >> log2(kernel.team_size), thread & (kernel.team_size - 1)
        columns = kernel.lanes if kernel.across else 1
        return ThreadPlace(
            team, in_team, teams, kernel.team_size, kernel.member_size, columns, kernel.cluster_blocks
        )

    def slot(self, span: Value, number: Value | int, masked: bool, ragged: bool = False) -> Slot:
        """Return one of this thread's slots in a span.

        Only a `masked` one may lie past the row's end, and only a `ragged` one may lie partly past it.
        """
        kernel = self._kernel
        slot_length = 1 if kernel.across else kernel.lanes
        in_span = (self._in_member + number * kernel.member_size) * slot_length
        index = span * kernel.span_length + in_span
        place_in_block = (span >> log2(kernel.cluster_blocks)) * kernel.span_length + in_span
        # A slot past the end reads the last vector again: with no branch, all loads are in flight at once.
        last_vector = (self.length - 1) & -slot_length if ragged else self.length - slot_length
        loaded_index = at_most(index, last_vector) if masked else index
        within_row = self._along_row.offsets(self._start + loaded_index)
        offsets = [start + offset for start, offset in zip(self.offsets, within_row, strict=True)]
        in_row = index < self.length if masked else None
        last_lane = self.length - 1 - loaded_index if ragged else None
        return Slot(index, place_in_block, in_row, offsets, [{} for _ in range(kernel.lanes)], last_lane)

    def slots(self, span: Value, masked: bool, ragged: bool = False) -> list[Slot]:
        return [self.slot(span, number, masked, ragged) for number in range(self._kernel.slots)]

    def load(self, operand: int, slot: Slot) -> list[Value]:
        """Load an operand's lanes of a slot. Those past the row's end hold something that is safe to use."""
        tensor, offset, stride = self.tensors[operand], slot.offsets[operand], self.lane_strides[operand]
        count, last_lane = len(slot.lanes), slot.last_lane
        if last_lane is None or tensor.access in (Access.SCALAR, Access.CONSTANT):
            return tensor.load(offset, stride, count)
        if tensor.operand.role is Role.ELEMENT and tensor.access in (Access.CONTIGUOUS, Access.SHIFTED):
            values = unpack_elements(tensor.load_vector(offset, count, last_lane), tensor.bits)
            if any(map(self._kernel.program.has, _UNSAFE_ON_JUNK)):
                return [select(last_lane >= lane, value, values[0]) for lane, value in enumerate(values)]
            return values
        lanes = (select(last_lane >= lane, offset + stride * lane, offset) for lane in range(count))
        return [tensor.load(lane_offset, stride, 1)[0] for lane_offset in lanes]

    def prefetch(self, operand: int, span: Value) -> None:
        """Start to bring an operand's span into the cache. Each thread of the member asks for a part."""
        kernel, tensor = self._kernel, self.tensors[operand]
        index = span * kernel.span_length + self._in_member * (kernel.span_length // kernel.member_size)
        within_row = self._along_row.offsets(self._start + at_most(index, self.length - 1))
        self._code.prefetch(operand, tensor.address(self.offsets[operand] + within_row[operand]))

    def storer(self, operand: int, slots: Sequence[Slot]) -> Callable[[Slot, Sequence[Value]], None]:
        """Return a function that is to be given each of these consecutive slots in turn, with its results."""
        kernel, tensor = self._kernel, self.tensors[operand]
        if tensor.access is not Access.SHIFTED:
            return functools.partial(self._store, operand)
        start = slots[0].start - self._in_member * kernel.lanes
        stop = at_most(start + len(slots) * kernel.member_size * kernel.lanes, self.length)
        stop = select(self.exists, stop, 0)
        stores = ShiftedStores(self._code, tensor, self._in_member, kernel.member_size, start, stop)
        return lambda slot, values: stores.store(slot.start, slot.offsets[operand], values)

    def _store(self, operand: int, slot: Slot, values: Sequence[Value]) -> None:
        """Store those of a slot's lanes that are in the row."""
        tensor, offset, stride = self.tensors[operand], slot.offsets[operand], self.lane_strides[operand]
        code, last_lane = self._code, slot.last_lane
        with code.when(self.exists if slot.in_row is None else self.exists & slot.in_row):
            if last_lane is None:
                tensor.store(offset, stride, values)
                return
            with code.when(last_lane >= len(values) - 1):
                tensor.store(offset, stride, values)
            with code.when(last_lane < len(values) - 1):
                for lane, value in enumerate(values[:-1]):
                    with code.when(last_lane >= lane):
                        tensor.store(offset + stride * lane, stride, [value])
