"""The scan kernel, which runs a program with prefixes and suffixes. `scalar/scans.py` defines those.

A *team* is the threads that scan one piece of a row. It is a warp, a part of one or a single thread, so it
needs neither shared memory nor barriers. It holds one *span* of the piece at a time, as `spans` explains.
Each thread scans its runs, the team then merges them by exchanges, and last each thread joins its own.

A longer piece is *walked*: the totals of the spans so far wait in registers, with a subtree for each set bit
of the span's number. The piece of a rolling window is never longer than one span.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Box
from ....primitives.planning.scan_rows import ScanRows
from ....primitives.scalar.combiners import Partial, either
from ....primitives.scalar.expression import Value, at_most, select
from ....primitives.scalar.phases import Fold
from ....primitives.scalar.program import Program
from ....primitives.scalar.scans import Scanned, join_scanned, mirrored, scan_elements, scans_of
from .code import Access, GpuCode
from .indexing import Nest, ceil_div, log2, read_strides, stride_parameters
from .slots import RunningPartials
from .spans import HeldSpan, SpanShape, TeamThread, moved

TEAM_COUNTERS = 2  # After the operands, the nest over the teams counts the blocks and the pieces.
_ByColumn = dict[Fold, list[list[Partial]]]  # for each scan and column, the partial of each element in order


class ScanKernel(NamedTuple):
    """A scan kernel gives each team of threads one piece of a row, or of a few rows side by side."""

    program: Program
    access: tuple[Access, ...]
    span: SpanShape
    threads: int  # in a block
    levels: int  # the bits in the number of a span, which is 0 if a piece is one span
    wide: bool  # whether offsets take 64 bits
    rank: int = 1  # of the nest over the teams

    @property
    def launch_count(self) -> int:
        return 1

    def launch_geometry(self, rows: ScanRows, teams: Box) -> tuple[int, list[int]]:
        """Return the number of blocks, and the parameters. `teams` has a point for each team."""
        parameters = [0, teams.size, rows.piece_length]
        parameters += stride_parameters(
            [rows.length, rows.block_length, *teams.offsets[-TEAM_COUNTERS:]], True
        )
        for strides in (rows.lane_loop.strides, rows.along.strides, rows.blocks.strides):
            parameters += stride_parameters(strides, self.wide)
        parameters += Nest.parameters(teams.loops, self.rank, len(teams.args), self.wide)
        return ceil_div(teams.size, self.threads // self.span.team_size), parameters

    def emit(self, code: GpuCode) -> None:
        _ScanTeam(self, code).emit()


class _ScanTeam:
    """A scan team emits the code of one of its threads. Creating it reads the kernel's parameters."""

    def __init__(self, kernel: ScanKernel, code: GpuCode) -> None:
        self._kernel, self._code, self._shape = kernel, code, kernel.span
        self._scans, count = scans_of(kernel.program), len(kernel.access)
        _, team_count, self._piece_length = (code.next_parameter() for _ in range(3))
        row_length, block_length, first_block, first_piece = read_strides(code, 2 + TEAM_COUNTERS, True)
        lane_strides, element_strides, block_strides = (
            read_strides(code, count, kernel.wide) for _ in range(3)
        )
        over_teams = Nest(code, kernel.rank, count + TEAM_COUNTERS, kernel.wide)
        self._thread = TeamThread(
            code, kernel.program, kernel.access, kernel.span, lane_strides, element_strides
        )

        team = code.block() * (kernel.threads // kernel.span.team_size) + self._thread.team
        *starts, block, piece = over_teams.offsets(at_most(team, team_count - 1))
        block, piece = first_block + block.resized("i64"), first_piece + piece.resized("i64")
        skipped = piece * self._piece_length.resized("i64")
        full_length = at_most(block_length - skipped, self._piece_length.resized("i64"))
        length = at_most(row_length - block * block_length - skipped, full_length)
        # A team with nothing to write still takes part in its warp's exchanges.
        self._length = select((team < team_count) & (length > 0), length, 0).resized("i32")
        self._readable = select(self._length > 0, self._length, kernel.span.vector_length)
        self._length_before = select(block.eq(0), 0, full_length).resized("i32")
        self._readable_before = full_length.resized("i32")
        self._starts_before = moved(starts, block_strides, select(block.eq(0), team.like(0), -1))
        # A piece that lies past the end of a short last block reads the block before instead.
        self._starts = moved(starts, block_strides, select(length > 0, team.like(0), -1))
        self._row_values = self._thread.row_values(self._starts)

    def emit(self) -> None:
        kernel, code, zero = self._kernel, self._code, self._length.like(0)
        if not kernel.levels:
            before = self._hold(self._scans.suffixes, self._starts_before, zero, self._readable_before)
            span = self._hold(
                self._scans.prefixes, self._starts, zero, self._readable, kernel.program.results
            )
            suffixes = {scan: self._suffixes(scan, before) for scan in self._scans.suffixes}
            prefixes = {
                scan: [column.prefixes for column in self._prefixes(scan, span)]
                for scan in self._scans.prefixes
            }
            self._write(span, suffixes | prefixes)
            return
        stacks = {
            scan: [RunningPartials(code, scan, self._shape.columns) for _ in range(kernel.levels)]
            for scan in self._scans.prefixes
        }
        span_count = (self._piece_length + (self._shape.length - 1)) >> log2(self._shape.length)
        with code.loop(zero, span_count, 1, rolled=True) as number:
            first = number * self._shape.length
            span = self._hold(
                self._scans.prefixes, self._starts, first, self._readable, kernel.program.results
            )
            self._write(
                span,
                {
                    scan: self._with_siblings(scan, self._prefixes(scan, span), number, stack)
                    for scan, stack in stacks.items()
                },
            )

    def _hold(
        self,
        scans: Sequence[Fold],
        starts: Sequence[Value],
        first: Value,
        readable: Value,
        results: Sequence[int] = (),
    ) -> HeldSpan:
        """Load what some scans read of a span, and what the `results` do."""
        roots = [*(leaf for scan in scans for leaf in scan.leaves), *results]
        return HeldSpan(self._thread, starts, first, readable, self._row_values, roots)

    def _over_team(self, scan: Fold, run: Scanned[Partial], backwards: bool) -> Scanned[Partial]:
        """Merge the scan of this thread's run with the runs of the threads before it, or after it.

        The run's total is merged as its prefixes are. So at each level, the last thread of a subtree has the
        total of that, and the threads of its sibling take it from there.
        """
        thread, identity = self._thread, scan.combiner.identity(self._code, scan.types)
        merge = mirrored(scan.combiner.merge) if backwards else scan.combiner.merge
        # These are the bits in which a thread's number differs from that of the team's last thread.
        from_last = thread.number if backwards else ~thread.number
        prefixes, total = run
        lower_bits = 0
        for bit in self._shape.thread_bits:
            received = [thread.exchange(value, (from_last & lower_bits) | bit) for value in total]
            sibling = either((from_last & bit).eq(0), received, identity)
            prefixes, total = [merge(sibling, prefix) for prefix in prefixes], merge(sibling, total)
            lower_bits |= bit
        if lower_bits:
            total = [thread.exchange(value, from_last & lower_bits) for value in total]
        return Scanned(prefixes, total)

    def _prefixes(self, scan: Fold, span: HeldSpan) -> list[Scanned[Partial]]:
        """Return the scan of a span by itself, for each column."""
        merge = scan.combiner.merge
        return [
            join_scanned(
                merge, [self._over_team(scan, scan_elements(merge, run), backwards=False) for run in runs]
            )
            for runs in self._shape.runs(span.evaluate(scan.leaves))
        ]

    def _suffixes(self, scan: Fold, span: HeldSpan) -> list[list[Partial]]:
        """Return the suffixes of the span in the block before, for each column."""
        merge, identity = mirrored(scan.combiner.merge), scan.combiner.identity(self._code, scan.types)
        elements: list[list[Partial]] = [
            [either(position < self._length_before, partial, identity) for partial in lanes]
            for position, lanes in zip(span.positions, span.evaluate(scan.leaves), strict=True)
        ]
        columns = []
        for runs in self._shape.runs(elements):
            scanned = []
            for run in reversed(runs):
                inclusive, total = scan_elements(merge, run[::-1])
                # A suffix leaves out its own position.
                scanned.append(
                    self._over_team(scan, Scanned([identity, *inclusive[:-1]], total), backwards=True)
                )
            columns.append(join_scanned(merge, scanned).prefixes[::-1])
        return columns

    def _with_siblings(
        self, scan: Fold, columns: Sequence[Scanned[Partial]], number: Value, stack: Sequence[RunningPartials]
    ) -> list[list[Partial]]:
        """Merge the prefixes of a span with its siblings, and keep the subtree that it completes."""
        code, merge = self._code, scan.combiner.merge
        *prefixes, total = (
            RunningPartials(code, scan, len(columns)) for _ in range(len(columns[0].prefixes) + 1)
        )
        for n, prefix in enumerate(prefixes):
            prefix.set([column.prefixes[n] for column in columns])
        total.set([column.total for column in columns])
        for level, sibling in enumerate(stack):
            low_bits = (2 << level) - 1
            with code.when(~(number & (1 << level)).eq(0)):
                for prefix in prefixes:
                    prefix.set(list(map(merge, sibling.get(), prefix.get())))
                with code.when((number & low_bits).eq(low_bits)):
                    total.set(list(map(merge, sibling.get(), total.get())))
            with code.when((number & low_bits).eq(low_bits >> 1)):
                sibling.set(total.get())
        return list(map(list, zip(*(prefix.get() for prefix in prefixes), strict=True)))

    def _write(self, span: HeldSpan, partials: _ByColumn) -> None:
        """Give each element of a span its partials, and store the outputs."""
        for scan, by_column in partials.items():
            for runs, in_order in zip(self._shape.runs(span.values), by_column, strict=True):
                for values, partial in zip((values for run in runs for values in run), in_order, strict=True):
                    values[scan.number] = partial
        span.store_outputs(self._length)
