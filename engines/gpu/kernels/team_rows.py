"""Where a thread of a reduction finds its part of its team's row. `teams` defines the terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....primitives.scalar.expression import Value, at_most, select
from .code import GpuCode
from .exchanges import ThreadPlace
from .indexing import Nest, log2, read_strides
from .slots import Slot
from .tensors import operand_tensors


class TeamRow:
    """A team row is the row, or the piece of one, that this thread's team reduces.

    Creating it reads the parameters of the kernel, which is a `ReductionKernel`.
    """

    def __init__(self, kernel: Any, code: GpuCode) -> None:
        self._kernel = kernel
        operand_count = len(kernel.access)
        _, team_count, piece_length, last_length, last_piece = (code.next_parameter() for _ in range(5))
        # The values of the program's operations of these names.
        self.sizes = dict(zip(("count", "span"), read_strides(code, 2, True), strict=True))
        self.lane_strides = read_strides(code, operand_count, kernel.wide)
        over_teams = Nest(code, kernel.ranks[0], operand_count + 1, kernel.wide)
        self._along_row = Nest(code, kernel.ranks[1], operand_count, kernel.wide)
        self.tensors = operand_tensors(code, kernel.program, kernel.access)
        self.place = self._place_of(code.thread())
        team = code.block() * self.place.teams_per_block + self.place.team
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
        return ThreadPlace(team, in_team, teams, kernel.team_size, kernel.member_size, columns)

    def slot(self, span: Value, number: Value | int, masked: bool, ragged: bool = False) -> Slot:
        """Return one of this thread's slots in a span.

        Only a `masked` one may lie past the row's end, and only a `ragged` one may lie partly past it.
        """
        kernel = self._kernel
        slot_length = 1 if kernel.across else kernel.lanes
        span_start = span * kernel.span_length
        in_member = self.place.thread & (kernel.member_size - 1)
        index = span_start + (in_member + number * kernel.member_size) * slot_length
        # A slot past the end reads the last vector again: with no branch, all loads are in flight at once.
        loaded_index = at_most(index, self.length - (1 if ragged else slot_length)) if masked else index
        within_row = self._along_row.offsets(self._start + loaded_index)
        offsets = [start + offset for start, offset in zip(self.offsets, within_row, strict=True)]
        in_row = index < self.length if masked else None
        last_lane = self.length - 1 - loaded_index if ragged else None
        return Slot(index, in_row, offsets, [{} for _ in range(kernel.lanes)], last_lane)

    def slots(self, span: Value, masked: bool, ragged: bool = False) -> list[Slot]:
        return [self.slot(span, number, masked, ragged) for number in range(self._kernel.slots)]

    def load(self, operand: int, slot: Slot) -> list[Value]:
        """Load an operand's lanes of a slot. In a ragged one, those past the end take the last element."""
        tensor, offset, stride = self.tensors[operand], slot.offsets[operand], self.lane_strides[operand]
        if slot.last_lane is None:
            return tensor.load(offset, stride, len(slot.lanes))
        lanes = (at_most(slot.last_lane, lane).resized(offset.type) for lane in range(len(slot.lanes)))
        return [tensor.load(offset + stride * lane, stride, 1)[0] for lane in lanes]

    def store(self, code: GpuCode, operand: int, slot: Slot, values: Sequence[Value]) -> None:
        """Store those of a slot's lanes that are in the row."""
        tensor, offset, stride = self.tensors[operand], slot.offsets[operand], self.lane_strides[operand]
        with code.when(self.exists if slot.in_row is None else self.exists & slot.in_row):
            if slot.last_lane is None:
                tensor.store(offset, stride, values)
                return
            for lane, value in enumerate(values):
                with code.when(slot.last_lane >= lane):
                    tensor.store(offset + stride * lane, stride, [value])
