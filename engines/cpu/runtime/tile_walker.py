"""The part of the native driver that walks a job's tiles on one thread, and calls their steps.

A launch deals the tiles of each box out to a number of "rounds". A "work item" is one box's tiles of one
round: item i is round i // boxes of box i % boxes. Boxes therefore advance together, and those that write the
same cache lines do so at about the same time. With two boxes of 10 tiles and 4 rounds, items 0 and 1 are
tiles [0, 2) of each box, items 2 and 3 are tiles [2, 5), and so on.
"""

from __future__ import annotations

from ....primitives.scalar.expression import Value, select
from ...codegen.llvm import Variable
from ..kernels.code import WORD, CpuCode
from ..kernels.lookahead import MAX_SLOTS
from . import job_format
from .job_format import (
    BOX_COUNT,
    BUFFER_COUNT,
    JOB_HEADER_WORDS,
    LOOP_COUNT,
    OPERAND_COUNT,
    STEP_COUNT,
    STEP_FUNCTION,
    STEP_PARAMETERS,
    STEP_SOURCE,
    STEP_WORDS,
    TILE_COUNT,
    TILING_HEADER_WORDS,
)


class TileWalker(CpuCode):
    """Writes the driver's function `items`."""

    # `emit_items` sets these to the addresses of two arrays on the stack.
    _box_starts: Value  # where each operand starts for the box's first tile
    _slots: Value  # the slots of this tile, of the next and of the last, MAX_SLOTS words apart

    def emit_items(self) -> None:
        """Define `items(job, words, rounds, scratch, first, last)`, which runs work items [first, last)."""
        with self.function("items", "job", "words", "rounds", "scratch", "first", "last") as parameters:
            job, words, rounds, scratch, first, last = parameters
            box_count = self.load_word(job, BOX_COUNT)
            self._box_starts = self.stack_buffer(WORD * MAX_SLOTS)
            self._slots = self.stack_buffer(3 * WORD * MAX_SLOTS)
            # Divisions would take longer than the tile of a narrow box. So the round and the box are counted
            # up, and a box takes over the range of the one before if they have equally many tiles.
            next_round = Variable(self, first // box_count)
            next_box = Variable(self, first - first // box_count * box_count)
            previous_tile_count, first_tile, stop_tile = (Variable(self, self.number(0)) for _ in range(3))
            with self.loop(first, last):
                round_number, box_number = next_round.get(), next_box.get()
                box = job + self.load_word(job, box_number + JOB_HEADER_WORDS)
                tiling = job + self.load_word(box, 0)
                tile_count = self.load_word(tiling, TILE_COUNT)
                operand_count = self.load_word(tiling, OPERAND_COUNT)
                with self.when(box_number.eq(0) | ~tile_count.eq(previous_tile_count.get())):
                    _set_range_of_round(first_tile, stop_tile, tile_count, rounds, round_number)
                    previous_tile_count.set(tile_count)
                is_last_box = (box_number + 1).eq(box_count)
                next_round.set(select(is_last_box, round_number + 1, round_number))
                next_box.set(select(is_last_box, 0, box_number + 1))
                start, stop = first_tile.get(), stop_tile.get()
                with self.when(start < stop):
                    slot_table = tiling + WORD * TILING_HEADER_WORDS
                    self._find_box_starts(box, words, slot_table, operand_count)
                    slot_count = operand_count + self.load_word(tiling, BUFFER_COUNT)
                    with self.loop(operand_count, slot_count) as n:  # A buffer is the same for every tile.
                        for slot in (n, n + MAX_SLOTS):
                            self.store_word(self._slots, slot, scratch + self.load_word(slot_table, n))
                    self._run_tiles(job, tiling, slot_table + slot_count * WORD, start, stop)

    def _find_box_starts(self, box: Value, words: Value, addressings: Value, operand_count: Value) -> None:
        """Fill `_box_starts` from the launch's argument words and the box's offsets."""
        with self.loop(0, operand_count) as n:
            argument = words + self.load_word(box, 2 * n + 1) * WORD
            addressing = self.load_word(addressings, n)
            offset = self.load_word(box, 2 * n + 2)
            address = (self.load_word(argument, 0) << (addressing & job_format.HALF_BYTES)) + offset
            by_value, is_counter = addressing.eq(job_format.BY_VALUE), addressing.eq(job_format.COUNTER)
            start = select(by_value, argument, select(is_counter, offset, address))
            self.store_word(self._box_starts, n, start)

    def _run_tiles(self, job: Value, tiling: Value, loops: Value, start: Value, stop: Value) -> None:
        """Run the steps of the tiles in [start, stop). `loops` is the address of the tiling's loops."""
        operand_count = self.load_word(tiling, OPERAND_COUNT)
        loop_bytes, step_bytes = (operand_count + 1) * WORD, STEP_WORDS * WORD
        steps = loops + self.load_word(tiling, LOOP_COUNT) * loop_bytes
        next_slots, last_slots = (self._slots + n * WORD * MAX_SLOTS for n in (1, 2))
        # Each turn moves on to the tile that was next, and finds the one after it, which the steps prefetch.
        # So an extra turn comes first, which only finds the first tile.
        with self.loop(start - 1, stop) as tile:
            with self.loop(0, operand_count) as n:
                self.store_word(last_slots, n, self.load_word(self._slots, n))
                self.store_word(self._slots, n, self.load_word(next_slots, n))
                self.store_word(next_slots, n, self.load_word(self._box_starts, n))
            quotient = Variable(self, tile + 1)
            with self.loop(loops, steps, loop_bytes) as loop:
                dividend, extent = quotient.get(), self.load_word(loop, 0)
                quotient.set(dividend.like(0))
                with self.when(dividend >= extent):  # Most loops need no division.
                    quotient.set(dividend // extent)
                index = dividend - quotient.get() * extent
                with self.loop(0, operand_count) as n:
                    moved = self.load_word(next_slots, n) + index * self.load_word(loop, n + 1)
                    self.store_word(next_slots, n, moved)
            with (
                self.when(tile >= start),
                self.loop(steps, steps + self.load_word(tiling, STEP_COUNT) * step_bytes, step_bytes) as step,
            ):
                source = self.load_word(step, STEP_SOURCE)
                has_moved = ~self.load_word(self._slots, source).eq(self.load_word(last_slots, source))
                with self.when(source.eq(0) | has_moved | tile.eq(start)):
                    parameters = job + self.load_word(step, STEP_PARAMETERS)
                    self.call_indirect("void", self.load_word(step, STEP_FUNCTION), parameters, self._slots)


def _set_range_of_round(
    start: Variable, stop: Variable, tile_count: Value, rounds: Value, round_number: Value
) -> None:
    """Set `start` and `stop` to the range of a box's tiles that one round takes.

    Spare tiles go to the later rounds: 10 tiles in 4 rounds are 2, 3, 2 and 3. To balance that, a box with
    fewer tiles than rounds, such as an edge, gives them to the earlier ones.
    """
    per_round = tile_count // rounds
    spare = tile_count - per_round * rounds
    round_up = select(per_round.eq(0), rounds - 1, 0)
    for bound, n in ((start, round_number), (stop, round_number + 1)):
        bound.set(n * per_round + (n * spare + round_up) // rounds)
