"""The scan kernel, which runs a program with prefixes and suffixes. `scalar/scans.py` defines those.

A *team* is the threads that scan one piece of a row. It is a warp, a part of one or a single thread, so it
needs neither shared memory nor barriers. It holds one *span* of the piece at a time, in *slots* of one vector
for each thread. The lanes of a vector lie along the row, or *across* neighbouring rows, its *columns*.

A thread's *run* is the consecutive elements of one row that it holds. Along a row each slot is a run, and the
team's runs take turns, so that a load is contiguous. Across, all of a thread's slots are one run. The team
scans each run, then over its threads by exchanges, and then over the runs of a thread.

A longer piece is *walked*: the totals of the spans so far wait in registers, with a subtree for each set bit
of the span's number. The piece of a rolling window is never longer than one span.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....primitives.planning.boxes import Box
from ....primitives.planning.scan_rows import ScanRows
from ....primitives.scalar.combiners import Merge, Partial, either
from ....primitives.scalar.expression import Value, at_most, select
from ....primitives.scalar.phases import Fold
from ....primitives.scalar.program import Program
from ....primitives.scalar.scans import Scanned, join_scanned, mirrored, scan_elements, scans_of
from .code import Access, GpuCode
from .indexing import Nest, ceil_div, log2, read_strides, stride_parameters
from .slots import RunningPartials
from .tensors import GlobalTensor

TEAM_COUNTERS = 2  # After the operands, the nest over the teams counts the blocks and the pieces.


class ScanKernel(NamedTuple):
    """A scan kernel gives each team of threads one piece of a row, or of a few rows side by side."""

    program: Program
    access: tuple[Access, ...]
    across: bool
    lanes: int
    slots: int
    team_size: int  # in threads
    warp_size: int
    threads: int  # in a block
    levels: int  # the bits in the number of a span, which is 0 if a piece is one span
    rank: int  # of the nest over the teams
    wide: bool  # whether offsets take 64 bits

    @property
    def launch_count(self) -> int:
        return 1

    @property
    def run_length(self) -> int:
        return self.slots if self.across else self.lanes

    @property
    def span_length(self) -> int:
        return self.slots * self.team_size * (1 if self.across else self.lanes)

    def launch_geometry(self, rows: ScanRows, teams: Box) -> tuple[int, list[int]]:
        """Return the number of blocks, and the parameters. `teams` has a point for each team."""
        parameters = [0, teams.size, rows.piece_length]
        parameters += stride_parameters(
            [rows.length, rows.block_length, *teams.offsets[-TEAM_COUNTERS:]], True
        )
        for strides in (rows.lane_loop.strides, rows.along.strides, rows.blocks.strides):
            parameters += stride_parameters(strides, self.wide)
        parameters += Nest.parameters(teams.loops, self.rank, len(teams.args), self.wide)
        return ceil_div(teams.size, self.threads // self.team_size), parameters

    def emit(self, code: GpuCode) -> None:
        _ScanTeam(self, code).emit()


class _HeldVector(NamedTuple):
    """One slot of a thread. If it lies past the end of the piece, it has read the last vector again."""

    position: Value  # of its first element in the piece
    offsets: list[Value]
    lanes: list[dict[int, Any]]  # the values computed so far in each lane, by instruction
    inputs: dict[int, list[Any]]  # the lanes of each operand that has been loaded


class _ScanTeam:
    """A scan team emits the code of one of its threads. Creating it reads the kernel's parameters."""

    def __init__(self, kernel: ScanKernel, code: GpuCode) -> None:
        self._kernel, self._code, self._scans = kernel, code, scans_of(kernel.program)
        count = len(kernel.access)
        _, team_count, self._piece_length = (code.next_parameter() for _ in range(3))
        row_length, block_length, *first_counters = read_strides(code, 2 + TEAM_COUNTERS, True)
        self._lane_strides, self._element_strides, self._block_strides = (
            read_strides(code, count, kernel.wide) for _ in range(3)
        )
        over_teams = Nest(code, kernel.rank, count + TEAM_COUNTERS, kernel.wide)
        self._tensors = [
            GlobalTensor(code, n, operand, kernel.access[n])
            for n, operand in enumerate(kernel.program.operands)
        ]

        team_in_block, self._thread, self._thread_step = self._place_of(code.thread())
        team = code.block() * (kernel.threads // kernel.team_size) + team_in_block
        *self._starts, block, piece = over_teams.offsets(at_most(team, team_count - 1))
        block, piece = (
            first + counter.resized("i64")
            for first, counter in zip(first_counters, (block, piece), strict=True)
        )
        self._is_first_block = block.eq(0)
        skipped = piece * self._piece_length.resized("i64")
        full_length = at_most(block_length - skipped, self._piece_length.resized("i64"))
        length = at_most(row_length - block * block_length - skipped, full_length)
        self._full_length = full_length.resized("i32")
        # A team with nothing to write still takes part in its warp's exchanges.
        self._length = select((team < team_count) & (length > 0), length, 0).resized("i32")
        self._is_past_row = length <= 0

    def _place_of(self, thread: Value) -> tuple[Value, Value, int]:
        """Return a thread's team in its block, its number in that, and the step to the team's next thread."""
        kernel = self._kernel
        if not kernel.across:
            return thread >> log2(kernel.team_size), thread & (kernel.team_size - 1), 1
        teams = kernel.warp_size // kernel.team_size  # Neighbouring threads take neighbouring rows.
        team = (thread >> log2(kernel.warp_size)) * teams + (thread & (teams - 1))
        return team, (thread & (kernel.warp_size - 1)) >> log2(teams), teams

    def emit(self) -> None:
        kernel, code = self._kernel, self._code
        # A piece that lies past the end of a short last block reads the block before instead.
        back = select(self._is_past_row, self._length.like(1), 0)
        starts = _moved(self._starts, self._block_strides, -back)
        readable = select(
            self._length > 0, self._length, kernel.span_length // (kernel.slots * kernel.team_size)
        )
        row_values = self._row_values(starts)
        if not kernel.levels:
            suffixes = self._suffixes(row_values)
            self._emit_span(starts, readable.like(0), readable, row_values, suffixes, None)
            return
        stacks = {
            scan: [RunningPartials(code, scan, self._columns) for _ in range(kernel.levels)]
            for scan in self._scans.prefixes
        }
        span_count = (self._piece_length + (kernel.span_length - 1)) >> log2(kernel.span_length)
        with code.loop(span_count.like(0), span_count, 1, rolled=True) as span:
            self._emit_span(starts, span, readable, row_values, {}, stacks)

    @property
    def _columns(self) -> int:
        return self._kernel.lanes if self._kernel.across else 1

    def _row_values(self, starts: Sequence[Value]) -> list[dict[int, Any]]:
        """Return, for each lane, the values that are the same all along its row."""
        vector = _HeldVector(self._length, list(starts), [{} for _ in range(self._kernel.lanes)], {})
        self._evaluate(self._scans.row_values, vector)
        return vector.lanes

    def _evaluate(self, roots: Sequence[int], vector: _HeldVector) -> list[list[Value]]:
        """Return the values of some instructions in each lane of a slot."""
        self._load(roots, vector)
        return [
            self._scans.evaluate(self._code, roots, values, lambda n, lane=lane: vector.inputs[n][lane])  # type: ignore[misc]
            for lane, values in enumerate(vector.lanes)
        ]

    def _load(self, roots: Sequence[int], vector: _HeldVector) -> None:
        """Load the inputs that some instructions read, other than through a scan."""
        program = self._kernel.program
        for number in program.needed(roots, vector.lanes[0], ("item",)):
            op, _, _, literal = program.code[number]
            if (
                op == "input"
                and number not in vector.lanes[0]
                and program.outputs + literal not in vector.inputs
            ):
                n = program.outputs + literal
                vector.inputs[n] = self._tensors[n].load(
                    vector.offsets[n], self._lane_strides[n], self._kernel.lanes
                )

    def _slots(
        self,
        starts: Sequence[Value],
        span: Value,
        readable: Value,
        row_values: Sequence[dict[int, Any]],
        roots: Sequence[int],
    ) -> list[_HeldVector]:
        """Return this thread's slots in a span, with the inputs of `roots` loaded from what is `readable`."""
        kernel, vectors = self._kernel, []
        for slot in range(kernel.slots):
            if kernel.across:
                position, last = self._thread * kernel.slots + slot, readable - 1
            else:
                position, last = (
                    (self._thread + slot * kernel.team_size) * kernel.lanes,
                    readable - kernel.lanes,
                )
            position += span * kernel.span_length
            offsets = _moved(starts, self._element_strides, at_most(position, last))
            vectors.append(_HeldVector(position, offsets, [dict(values) for values in row_values], {}))
            self._load(roots, vectors[-1])
        return vectors

    def _runs(self, by_slot: Sequence[Sequence[Any]]) -> list[list[list[Any]]]:
        """Arrange an item for each lane of each slot by column, and then in runs."""
        if self._kernel.across:
            return [[list(column)] for column in zip(*by_slot, strict=True)]
        return [[list(lanes) for lanes in by_slot]]

    def _scan_over_team(self, merge: Merge, run: Scanned[Partial], backwards: bool) -> Scanned[Partial]:
        """Merge the scan of this thread's run with the runs of the threads before it, or after it."""
        prefixes, total = run
        for level in range(log2(self._kernel.team_size)):
            is_later = (self._thread & (1 << level)).eq(0 if backwards else 1 << level)
            other = [self._code.exchange(value, self._thread_step << level) for value in total]
            prefixes = [either(is_later, merge(other, prefix), prefix) for prefix in prefixes]
            total = merge(either(is_later, other, total), either(is_later, total, other))
        return Scanned(prefixes, total)

    def _suffixes(self, row_values: Sequence[dict[int, Any]]) -> dict[Fold, list[list[Partial]]]:
        """Return each scan's suffixes in the block before, for each column and in the order of its runs."""
        scans = self._scans.suffixes
        if not scans:
            return {}
        before = _moved(
            self._starts, self._block_strides, select(self._is_first_block, self._length.like(0), -1)
        )
        leaves = [leaf for scan in scans for leaf in scan.leaves]
        vectors = self._slots(before, self._length.like(0), self._full_length, row_values, leaves)
        present = select(self._is_first_block, 0, self._full_length)
        suffixes = {}
        for scan in scans:
            merge, identity = mirrored(scan.combiner.merge), scan.combiner.identity(self._code, scan.types)
            elements = [
                [
                    either(vector.position < present, partial, identity)
                    for partial in self._evaluate(scan.leaves, vector)
                ]
                for vector in vectors
            ]
            columns = []
            for runs in self._runs(elements):
                scanned = []
                for run in reversed(runs):
                    inclusive, total = scan_elements(merge, run[::-1])
                    scanned.append(
                        self._scan_over_team(merge, Scanned([identity, *inclusive[:-1]], total), True)
                    )
                columns.append(join_scanned(merge, scanned).prefixes[::-1])
            suffixes[scan] = columns
        return suffixes

    def _emit_span(
        self,
        starts: Sequence[Value],
        span: Value,
        readable: Value,
        row_values: Sequence[dict[int, Any]],
        suffixes: dict[Fold, list[list[Partial]]],
        stacks: dict[Fold, list[RunningPartials]] | None,
    ) -> None:
        """Scan one span, and store its outputs."""
        program = self._kernel.program
        leaves = [leaf for scan in self._scans.prefixes for leaf in scan.leaves]
        vectors = self._slots(starts, span, readable, row_values, [*leaves, *program.results])
        partials = dict(suffixes)
        for scan in self._scans.prefixes:
            merge, columns = scan.combiner.merge, []
            for runs in self._runs([self._evaluate(scan.leaves, vector) for vector in vectors]):
                scanned = [self._scan_over_team(merge, scan_elements(merge, run), False) for run in runs]
                columns.append(join_scanned(merge, scanned))
            if stacks is not None:
                columns = self._merge_with_stack(scan, columns, span, stacks[scan])
            partials[scan] = [column.prefixes for column in columns]
        for scan, by_column in partials.items():
            for runs, in_order in zip(
                self._runs([vector.lanes for vector in vectors]), by_column, strict=True
            ):
                for values, partial in zip((values for run in runs for values in run), in_order, strict=True):
                    values[scan.number] = partial
        for vector in vectors:
            by_lane = self._evaluate(program.results, vector)
            with self._code.when(vector.position < self._length):
                for n, values in enumerate(zip(*by_lane, strict=True)):
                    self._tensors[n].store(vector.offsets[n], self._lane_strides[n], values)

    def _merge_with_stack(
        self, scan: Fold, columns: Sequence[Scanned[Partial]], span: Value, stack: Sequence[RunningPartials]
    ) -> list[Scanned[Partial]]:
        """Merge a span's prefixes with its siblings, and leave the subtree that it completes at its level."""
        code, merge = self._code, scan.combiner.merge
        held = [RunningPartials(code, scan, len(columns)) for _ in range(len(columns[0].prefixes) + 1)]
        *prefixes, total = held
        for n, prefix in enumerate(prefixes):
            prefix.set([column.prefixes[n] for column in columns])
        total.set([column.total for column in columns])
        for level, sibling in enumerate(stack):
            low_bits = (2 << level) - 1
            with code.when(~(span & (1 << level)).eq(0)):
                for prefix in prefixes:
                    prefix.set(list(map(merge, sibling.get(), prefix.get())))
                with code.when((span & low_bits).eq(low_bits)):
                    total.set(list(map(merge, sibling.get(), total.get())))
            with code.when((span & low_bits).eq(low_bits >> 1)):
                sibling.set(total.get())
        by_column = zip(*(prefix.get() for prefix in prefixes), strict=True)
        return [
            Scanned(list(merged), subtree) for merged, subtree in zip(by_column, total.get(), strict=True)
        ]


def _moved(starts: Sequence[Value], strides: Sequence[Value], count: Value) -> list[Value]:
    """Return each operand's offset so many strides on. The count is an i32, and may be negative."""
    return [
        start + count.resized(stride.type, signed=True) * stride
        for start, stride in zip(starts, strides, strict=True)
    ]
