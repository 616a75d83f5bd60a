"""The reduction kernel, which runs a program with folds.

A *team* is the threads that reduce one row. The lanes of a vector lie either along that row, or *across*
several neighbouring rows; the team then reduces those side by side, as its *columns*.

A *member* of a team is a group of threads that exchange values in registers: a warp, a part of one, or a
single thread. Each thread has a few *slots* of one vector each, and the slots of a member together cover a
*span* of the row, which is a subtree of the row's fixed order of merging. A member folds its span and leaves
the partial in shared memory as an *entry*. The team then folds the entries; see `exchanges`. For instance, a
row of 4096 f32 elements has a team of 4 warps. With 8 slots of 4 lanes, each warp folds a span of 1024.

A row with at most one span for each member is *held*: it stays in registers from pass to pass. A longer row
is *walked*: in each pass the members loop over its spans and read them again, from a stash in shared memory
as far as the row fits there, and then from the cache. Where a device has clusters, the team of a long row is
several small blocks. They have room for more of it, and one row's arithmetic overlaps another's loads.

A team skips the work of a guarded pass unless one of its rows needs it. If its block has other teams, which
may decide otherwise, it still meets the barriers. Such a pass reads the row again, a vector at a time, so
that it adds little code to a kernel and takes few of its registers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.planning.rows import Rows
from ....primitives.scalar.combiners import Partial
from ....primitives.scalar.expression import Value, at_most
from ....primitives.scalar.phases import Fold, Phase, phases_of
from ....primitives.scalar.program import Program
from .code import Access, GpuCode
from .exchanges import SharedEntries, fold_over_member
from .indexing import Nest, ceil_div, log2, stride_parameters
from .slots import ProgramValues, RunningPartials, Slot, SlotFolder
from .stashes import RowStash
from .team_rows import TeamRow

_ColumnPartials = dict[Fold, list[Partial]]  # each fold's partial for each column
# In a team's later passes, other teams must keep the memory busy. These leave room for 1024 or 768 threads.
_PREFERRED_REGISTERS = 64, 80
_NO_LIMIT = 1 << 30  # more spans than any row has


class ReductionKernel(NamedTuple):
    """A reduction kernel gives each team of threads one row, or a few rows side by side."""

    program: Program
    access: tuple[Access, ...]
    across: bool  # whether each lane of a vector is in a row of its own
    lanes: int
    slots: int  # the vectors that a thread holds at once
    member_size: int  # in threads
    team_size: int  # in threads, in each block that the team has
    threads: int  # in a block
    walked_spans: int  # the most spans in a row that is walked, or 0 if the row is held
    wide: bool  # whether offsets take 64 bits
    exact_fit: bool = False  # whether every row just fills its team's slots, so that nothing is masked
    ranks: tuple[int, int] = (1, 1)  # of the loops over the rows, and of the loops along one row
    stashed_inputs: tuple[int, ...] = ()  # the operands that later passes read from shared memory
    stashed_spans: int = 0  # how many spans of each are kept there
    # A float that is slow to compute, and the pass that puts it in the place of the only stashed input.
    stashed_value: tuple[int, int] | None = None
    ragged: bool = False  # whether a row may end within a vector
    warp_size: int = 1  # the threads that must all take part in an exchange; they may be several teams
    cluster_blocks: int = 1  # the blocks of one team

    @property
    def launch_count(self) -> int:
        return 1

    @property
    def span_length(self) -> int:
        """The elements of a row that one member holds at once."""
        return self.slots * self.member_size * (1 if self.across else self.lanes)

    @property
    def members(self) -> int:
        """The number of members in a team."""
        return self.team_size // self.member_size * self.cluster_blocks

    def launch_geometry(self, rows: Rows) -> tuple[int, list[int]]:
        """Return the number of blocks for these rows, and the parameters that `emit` reads.

        Where the rows are cut into pieces, each piece gets a team. The nest over the teams has an extra last
        operand, whose offset is the number of the piece.
        """
        operand_count = len(self.access)
        loops = [Loop(extent, (*strides, 0)) for extent, strides in rows.box.loops]
        if self.across:
            extent, strides = loops[0]
            loops[0] = Loop(extent // self.lanes, tuple(stride * self.lanes for stride in strides))
        if rows.pieces.extent > 1:  # it goes after the first loop, whose rows may share their cache lines
            loops.insert(1, Loop(rows.pieces.extent, (*rows.pieces.strides, 1)))
        team_count = math.prod(loop.extent for loop in loops)
        parameters = [0, team_count, rows.length, rows.last_length, rows.pieces.extent - 1]
        parameters += stride_parameters([rows.elements, rows.span], True)
        parameters += stride_parameters(rows.lane_loop.strides, self.wide)
        parameters += Nest.parameters(loops, self.ranks[0], operand_count + 1, self.wide)
        parameters += Nest.parameters(rows.along, self.ranks[1], operand_count, self.wide)
        return ceil_div(team_count, self.threads // self.team_size) * self.cluster_blocks, parameters

    def emit(self, code: GpuCode) -> None:
        _TeamWriter(self, code).emit()


class _TeamWriter:
    """A team writer emits the passes of a reduction kernel.

    A *row value* is a value of the program that is the same for all the elements of a row, such as a mean.
    """

    def __init__(self, kernel: ReductionKernel, code: GpuCode) -> None:
        self._kernel, self._code = kernel, code
        self._phases = phases_of(kernel.program)
        self._row = row = TeamRow(kernel, code)
        self._columns = row.place.columns
        self._member = row.member
        self._folder = SlotFolder(code, kernel.program, row.place, kernel.across)
        self._row_values: list[ProgramValues] = [{} for _ in range(self._columns)]
        self._totals: dict[int, list[Partial]] = {}  # for each column, by the instruction of each fold
        self._pass_number = 0  # of the one that is being emitted
        self._has_entries = kernel.members > 1 or kernel.walked_spans > 0
        self._entries = SharedEntries(code, row.place, self._entry_counts() if self._has_entries else {})
        stashed = {n: row.tensors[n] for n in kernel.stashed_inputs}
        stashed_length = kernel.stashed_spans // kernel.cluster_blocks * kernel.span_length
        self._stash = RowStash(code, stashed, stashed_length, self._entries.nbytes)
        if self._stash.end:
            code.reserve_shared(self._stash.end)
        if len(self._phases.usual_passes) > 1:
            code.prefer_registers(_PREFERRED_REGISTERS)

    def _entry_counts(self) -> dict[Fold, int]:
        """Return how many entries each fold has: one a member, or one a span if it must keep them apart."""
        kernel = self._kernel
        return {
            fold: kernel.walked_spans if fold.combiner.ordered and kernel.walked_spans else kernel.members
            for fold in self._phases.folds
        }

    def emit(self) -> None:
        kernel, row = self._kernel, self._row
        held_slots = (
            [] if kernel.walked_spans else row.slots(self._member, not kernel.exact_fit, kernel.ragged)
        )
        span_count = (row.length + (kernel.span_length - 1)) // kernel.span_length
        if kernel.stashed_inputs:
            self._prefetch_stashed(span_count)
        if kernel.cluster_blocks > 1:
            self._entries.form_cluster(span_count)
        for phase in self._phases.passes:
            if phase.guards:
                totals = self._guarded_pass(phase, span_count)
            else:
                totals = self._usual_pass(phase, held_slots, span_count)
            self._totals |= {fold.number: partials for fold, partials in totals.items()}
            self._pass_number += 1
        self._store_row_outputs()

    def _prefetch_stashed(self, span_count: Value) -> None:
        """Ask for all of this member's stashed spans at once, so that it waits for memory only once."""
        kernel = self._kernel
        stop = at_most(span_count, kernel.stashed_spans)
        with self._code.loop(self._member, stop, kernel.members, rolled=True) as span:
            for n in kernel.stashed_inputs:
                self._row.prefetch(n, span)

    def _entry_totals(self, phase: Phase, span_count: Value, needed: Value | None = None) -> _ColumnPartials:
        """Return the totals of the entries that a pass has put."""
        return self._entries.totals(phase.folds, None if self._kernel.exact_fit else span_count, needed)

    def _store_row_outputs(self) -> None:
        """Store the outputs that have one element for each row. The team's first thread does so."""
        row, outputs = self._row, self._phases.row_outputs
        with self._code.when(row.exists & row.is_first_thread):
            by_column = self._compute_row_values([self._kernel.program.results[n] for n in outputs])
            for n, values in zip(outputs, zip(*by_column, strict=True), strict=True):
                row.tensors[n].store(row.offsets[n], row.lane_strides[n], values)

    def _compute_row_values(self, roots: Sequence[int]) -> list[list[Value]]:
        """Return, for each column, the row values of the instructions `roots`."""
        row = self._row
        for instruction in self._phases.needed(roots, self._row_values[0]):
            n = self._phases.operand(instruction)
            if n is not None and instruction not in self._row_values[0]:
                loaded = row.tensors[n].load(row.offsets[n], row.lane_strides[n], self._columns)
                for values, value in zip(self._row_values, loaded, strict=True):
                    values[instruction] = value
        return [
            self._phases.evaluate(self._code, roots, values, functools.partial(self._row_source, column))
            for column, values in enumerate(self._row_values)
        ]

    def _row_source(self, column: int, instruction: int) -> Value:
        """Return the value of an `item`, a `count` or a `span`, which the kernel supplies to the program."""
        op, _, args, literal = self._kernel.program.code[instruction]
        return self._totals[args[0]][column][literal] if op == "item" else self._row.sizes[op]

    def _row_values_read_by(self, phase: Phase) -> list[ProgramValues]:
        """Return, for each column, the row values that a pass reads."""
        instructions = self._phases.row_values(phase.roots)
        return [
            dict(zip(instructions, values, strict=True)) for values in self._compute_row_values(instructions)
        ]

    def _usual_pass(self, phase: Phase, held_slots: Sequence[Slot], span_count: Value) -> _ColumnPartials:
        """Emit a pass with no guard, and return its totals."""
        row_values = self._row_values_read_by(phase)
        if self._kernel.walked_spans:
            partials = self._walk(phase, row_values, span_count)
        else:
            self._evaluate(phase, held_slots, row_values)
            partials = {fold: self._folder.fold_member(fold, held_slots) for fold in phase.folds}
        if not (self._has_entries and phase.folds):
            return partials
        with (
            contextlib.nullcontext() if self._kernel.exact_fit else self._code.when(self._member < span_count)
        ):
            for fold, by_column in partials.items():
                self._entries.put(fold, self._member, by_column)
        return self._entry_totals(phase, span_count)

    def _walk(self, phase: Phase, row_values: Sequence[ProgramValues], span_count: Value) -> _ColumnPartials:
        """Emit a pass over a row that is not held, and return the partials of the folds that are not ordered.

        Those accumulate in each thread. An ordered fold instead leaves an entry for each span as it goes.
        """
        kernel, code, folder = self._kernel, self._code, self._folder
        accumulators = {
            fold: RunningPartials(code, fold, self._columns)
            for fold in phase.folds
            if not fold.combiner.ordered
        }

        def loop_over_spans(start: Value, stop: Value, masked: bool, ragged: bool = False) -> Value:
            """Emit a loop over this member's spans up to `stop`, and return the one that comes next."""
            with code.loop(start, stop, kernel.members) as span:
                slots = self._row.slots(span, masked, ragged)
                self._evaluate(phase, slots, row_values)
                for fold in phase.folds:
                    if fold.combiner.ordered:
                        self._entries.put(fold, span, folder.fold_member(fold, slots))
                    else:
                        before = enumerate(accumulators[fold].get())
                        after = [folder.accumulate(fold, old, slots, column) for column, old in before]
                        accumulators[fold].set(after)
            return stop + ((start - stop) & (kernel.members - 1))

        first_span, whole_spans = self._member, self._row.length // kernel.span_length
        if kernel.member_size > 1 or kernel.across:
            # Whole spans need no masks, and get a loop of their own. It ends with the stash, if there is one.
            unmasked = at_most(whole_spans, kernel.stashed_spans or _NO_LIMIT)
            first_span = loop_over_spans(first_span, unmasked, masked=False)
        loop_over_spans(first_span, span_count, masked=True, ragged=kernel.ragged)
        self._stash.mark_filled(self._phases.reads(phase))
        return {
            fold: [fold_over_member(code, self._row.place, fold, [partial]) for partial in accumulator.get()]
            for fold, accumulator in accumulators.items()
        }

    def _is_needed(self, phase: Phase) -> Value:
        """Return whether any row of this team needs a guarded pass, or any of a team in the same warp."""
        kernel = self._kernel
        needed = functools.reduce(operator.or_, itertools.chain(*self._compute_row_values(phase.guards)))
        if not 1 < kernel.member_size < kernel.warp_size:
            return needed
        votes = needed.resized("i32")
        for level in range(log2(kernel.member_size), log2(kernel.warp_size)):
            votes |= self._code.exchange(votes, 1 << level)
        return ~votes.eq(0)

    def _guarded_pass(self, phase: Phase, span_count: Value) -> _ColumnPartials:
        """Emit a pass that runs only where it is needed, and return its totals. Elsewhere those are junk."""
        kernel, code, needed = self._kernel, self._code, self._is_needed(phase)
        # With one team to a block, all its threads decide alike. OpenCL still has no barrier in a branch.
        skips_barriers = kernel.team_size == kernel.threads and kernel.warp_size > 1
        partials = {fold: RunningPartials(code, fold, self._columns) for fold in phase.folds}
        # The row values that the branch computes are not known after it.
        values_before = self._row_values
        self._row_values = [values.copy() for values in values_before]
        with code.when(needed):
            row_values = self._row_values_read_by(phase)
            with code.loop(self._member, span_count, self._kernel.members, rolled=True) as span:
                self._fold_span_in_a_loop(phase, row_values, span, partials)
                if self._has_entries:
                    for fold, partial in partials.items():
                        self._entries.put(fold, span, partial.get())
            if self._has_entries and skips_barriers:
                for fold, totals in self._entry_totals(phase, span_count).items():
                    partials[fold].set(totals)
        self._row_values = values_before
        if self._has_entries and not skips_barriers:
            return self._entry_totals(phase, span_count, needed)
        return {fold: partial.get() for fold, partial in partials.items()}

    def _fold_span_in_a_loop(
        self,
        phase: Phase,
        row_values: Sequence[ProgramValues],
        span: Value,
        partials: dict[Fold, RunningPartials],
    ) -> None:
        """Fold a span into `partials`, one slot at a time, in the same tree as if all were held.

        Level k of a stack holds a subtree of 2**k slots that awaits its sibling, so the merges are the
        carries of a binary counter. Slot 3 is merged with slot 2 from level 0, and then with slots 0 and 1
        from level 1. The result waits at level 2.
        """
        code = self._code
        levels = (self._kernel.slots - 1).bit_length()
        stacks = {
            fold: [RunningPartials(code, fold, self._columns) for _ in range(levels)] for fold in partials
        }
        with code.loop(span.like(0), span.like(1 << levels), 1, rolled=True) as number:
            slot = self._row.slot(span, number, masked=True, ragged=self._kernel.ragged)
            self._evaluate(phase, [slot], row_values)
            for fold, partial in partials.items():
                partial.set(self._folder.fold_member(fold, [slot]))
            for level in range(levels):
                low_bits = (2 << level) - 1
                with code.when((number & low_bits).eq(low_bits)):  # the slot ends the second of two subtrees
                    for fold, partial in partials.items():
                        partial.set(list(map(fold.combiner.merge, stacks[fold][level].get(), partial.get())))
                with code.when((number & low_bits).eq(low_bits >> 1)):  # the slot ends the first
                    for fold, partial in partials.items():
                        stacks[fold][level].set(partial.get())

    def _evaluate(self, phase: Phase, slots: Sequence[Slot], row_values: Sequence[ProgramValues]) -> None:
        """Compute the values of a pass in each lane of the slots, and store the pass's outputs."""
        for slot in slots:
            for lane, values in enumerate(slot.lanes):
                values |= row_values[lane % self._columns]
            self._load_stashed_value(slot)
            self._load_inputs(phase, slot)
        self._stash.store_loaded()
        storers = {n: self._row.storer(n, slots) for n in phase.outputs}
        for slot in slots:
            for lane in range(len(slot.lanes)):
                self._evaluate_lane(phase, slot, lane)
            self._stash_value(slot)
            for n, store in storers.items():
                store(slot, [values[self._kernel.program.results[n]] for values in slot.lanes])

    def _stash_value(self, slot: Slot) -> None:
        """Put the kernel's stashed value in the stash, if this is the pass and the slot for that."""
        kernel = self._kernel
        if kernel.stashed_value and self._stash.serves(kernel.stashed_inputs[0], slot):
            instruction, pass_number = kernel.stashed_value
            if self._pass_number == pass_number:
                bits = [values[instruction].bitcast() for values in slot.lanes]
                self._stash.overwrite(kernel.stashed_inputs[0], slot, bits)

    def _load_stashed_value(self, slot: Slot) -> None:
        """Load what `_stash_value` has put there in an earlier pass."""
        kernel = self._kernel
        if kernel.stashed_value and self._stash.serves(kernel.stashed_inputs[0], slot):
            instruction, pass_number = kernel.stashed_value
            if self._pass_number > pass_number:
                for values, bits in zip(
                    slot.lanes, self._stash.load(kernel.stashed_inputs[0], slot), strict=True
                ):
                    values[instruction] = bits.bitcast()

    def _load_inputs(self, phase: Phase, slot: Slot) -> None:
        """Load the inputs that a pass reads and that the slot does not hold yet."""
        for instruction in self._phases.needed(phase.roots, slot.lanes[0]):
            n = self._phases.operand(instruction)
            if n is None or instruction in slot.lanes[0]:
                continue
            loaded = self._stash.load(n, slot) if self._stash.serves(n, slot) else self._row.load(n, slot)
            for values, value in zip(slot.lanes, loaded, strict=True):
                values[instruction] = value

    def _evaluate_lane(self, phase: Phase, slot: Slot, lane: int) -> None:
        # With the inputs and the row values known, all that is left to supply is the element's `index`.
        index = slot.start + (0 if self._kernel.across else lane)
        self._phases.evaluate(self._code, phase.roots, slot.lanes[lane], lambda _: index.resized("i64"))
