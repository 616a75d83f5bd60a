"""Splits a scan whose blocks are too long, or too few, for one worker to take each.

Each block is cut into pieces, whose length is a power of two, and the stage becomes three:

    over pieces    fold each piece into its total
    over totals    find the greatest subtree of pieces that ends at each piece, as a Fenwick tree has it
    over pieces    scan each piece, and merge its prefixes with the subtrees before it

Piece 6 of a block is merged with the subtree of pieces 4 and 5, and then with that of pieces 0 to 3. Those
are its elements' siblings in the tree of the whole block, so no bit changes. Suffixes are the mirror image:
their pieces are numbered from the end, once the block has been padded to a power of two of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import S64, data_type
from ..scalar.combiners import Partial, either, subtree_combiner
from ..scalar.expression import Value, bits_of, select
from ..scalar.phases import Fold
from ..scalar.program import Operand, Program, Recorder, Role
from ..scalar.reductions import folded
from ..scalar.scans import mirrored, scans_of
from .boxes import Box, Loop, simplified
from .plan import Plan, PlanArgument, ReduceTask, ScanTask, Stage, with_split_stages
from .rows import Rows, choose_lanes, round_up_to_power_of_two, whole_rows
from .scan_rows import ScanRows, whole_scan_rows

# Gives a power of two, or None to leave the blocks whole.
ScanPieceLength = Callable[[Program, ScanRows], int | None]
_ALIGNMENT = 64  # bytes, of each array in the temporary
_MAX_LEVELS = 40
_MANY_ROWS = 64


class _Place(NamedTuple):
    """Where an operand lies: its argument and offset, and its stride along each kind of loop."""

    arg: int
    offset: int
    row_strides: tuple[int, ...]  # along the loops of the box
    block_stride: int = 0
    piece_stride: int = 0
    element_stride: int = 0


class _Recording:
    """A program that is being recorded, with the place of each of its operands."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self._input_places: list[_Place] = []
        self._outputs: list[tuple[Value, Operand, _Place]] = []

    def read(self, operand: Operand, place: _Place) -> Any:
        self._input_places.append(place)
        return self.recorder.replayed_input(operand)

    def write(self, bits: Value, operand: Operand, place: _Place) -> None:
        self._outputs.append((bits, operand, place))

    def finish(self) -> tuple[Program, list[_Place]]:
        values, operands, places = zip(*self._outputs, strict=True)
        program, live_inputs = self.recorder.finish(values, operands)
        return program, [*places, *(self._input_places[n] for n in live_inputs)]


def _saved(type: str, **fields: Any) -> Operand:
    """Return the operand of an array in the temporary, which holds the bits of registers of a type."""
    return Operand(data_type(f"u{bits_of(type)}"), **fields)


def _from_bits(bits: Value, type: str) -> Value:
    return bits.bitcast() if type[0] == "f" else bits


class _ScanSplitter:
    """Makes the three tasks for some rows. `temporary` is the stage's number for the argument they share."""

    def __init__(self, program: Program, rows: ScanRows, piece_length: int, temporary: int) -> None:
        self._program, self._rows, self._piece_length = program, rows, piece_length
        self._scans = scans_of(program)
        self._temporary = temporary
        self.temporary_bytes = 0
        self._piece_count = -(-rows.block_length // piece_length)
        # A program has a merge for each level. A row's length changes more often than a window does, so a
        # scan without one is compiled only for even numbers of levels.
        step = 1 if self._scans.suffixes else 2
        self._levels = next(n for n in range(step, _MAX_LEVELS, step) if self._piece_count <= 1 << n)
        self._padded_count = self._piece_count
        if self._scans.suffixes:
            self._padded_count = round_up_to_power_of_two(self._piece_count, 2, 1 << _MAX_LEVELS)
        # A suffix has the same leaves as some prefix, and shares its totals. Those arrays come first, so
        # that the first block, which looks back for subtrees that it does not use, stays in the temporary.
        self._totals = {(scan.name, scan.leaves): self._new_arrays(scan) for scan in self._scans.prefixes}
        self._subtrees = {
            scan: self._new_arrays(scan) for scan in self._scans.prefixes + self._scans.suffixes
        }

    def _new_arrays(self, scan: Fold) -> list[_Place]:
        """Lay out an array for each item of a scan's partials, with an element for each piece.

        The elements of a strip of many rows are neighbours, and otherwise those of one row.
        """
        rows, places = self._rows, []
        extents = [*(loop.extent for loop in rows.box.loops), rows.blocks.extent, self._padded_count]
        order = list(range(len(rows.box.loops)))
        position = 1 if rows.across and rows.box.loops[0].extent >= _MANY_ROWS else 0
        order[position:position] = len(extents) - 1, len(extents) - 2
        for type in scan.types:
            strides, nbytes = [0] * len(extents), bits_of(type) // 8
            for dim in order:
                strides[dim] = nbytes
                nbytes *= extents[dim]
            *row_strides, block_stride, piece_stride = strides
            places.append(
                _Place(self._temporary, self.temporary_bytes, tuple(row_strides), block_stride, piece_stride)
            )
            self.temporary_bytes += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return places

    def _original_place(self, n: int) -> _Place:
        box, stride = self._rows.box, self._rows.along.strides[n]
        row_strides = tuple(loop.strides[n] for loop in box.loops)
        block_stride = self._rows.blocks.strides[n]
        return _Place(
            box.args[n], box.offsets[n], row_strides, block_stride, stride * self._piece_length, stride
        )

    def _counter(self, recording: _Recording, start: int, varies: bool = False, **strides: int) -> Value:
        place = _Place(self._temporary, start, (0,) * len(self._rows.box.loops), **strides)
        return recording.read(Operand(S64, varies=varies, role=Role.COUNTER), place)

    def _evaluate(self, recording: _Recording, roots: Sequence[int], values: dict[int, Any]) -> list[Value]:
        """Record some instructions of the original program."""

        def read(n: int) -> Any:
            return recording.read(self._program.operands[n], self._original_place(n))

        return self._scans.evaluate(recording.recorder, roots, values, read)

    def _box(self, places: Sequence[_Place], *more_loops: Loop) -> Box:
        """Return the box of the rows for some operands, with further loops."""
        loops = [
            Loop(loop.extent, tuple(place.row_strides[dim] for place in places))
            for dim, loop in enumerate(self._rows.box.loops)
        ]
        args, offsets = tuple(place.arg for place in places), tuple(place.offset for place in places)
        return Box((*loops, *more_loops), args, offsets)

    def _piece_ranges(self) -> Iterator[tuple[int, int, int, int, int]]:
        """Yield the pieces whose totals are read, as (first block, blocks, first piece, pieces, length)."""
        rows, length = self._rows, self._piece_length
        whole_blocks, last_block = divmod(rows.length, rows.block_length)
        whole_pieces, last_piece = divmod(rows.block_length, length)
        yield 0, whole_blocks, 0, whole_pieces, length
        if last_piece and self._scans.suffixes:
            yield 0, whole_blocks, whole_pieces, 1, last_piece
        if last_block > length:
            yield whole_blocks, 1, 0, last_block // length, length

    def totals_task(self) -> ReduceTask:
        """Return the task that folds each piece."""
        recording = _Recording()
        values: dict[int, Any] = {}
        for (name, leaves), places in self._totals.items():
            for item, place in zip(
                folded(name, self._evaluate(recording, leaves, values)), places, strict=True
            ):
                recording.write(item.as_bits(), _saved(item.type), place)
        program, places = recording.finish()
        block_strides, piece_strides, element_strides = _strides_of(places)
        all_rows = []
        for first_block, blocks, first_piece, pieces, length in self._piece_ranges():
            box = self._box(places, Loop(0, block_strides), Loop(0, piece_strides))
            box = box.sliced(len(box.loops) - 2, first_block, blocks).sliced(
                len(box.loops) - 1, first_piece, pieces
            )
            rows = whole_rows(simplified(box), [Loop(length, element_strides)], length, length)
            all_rows.append(choose_lanes(program, rows))
        return ReduceTask(program, all_rows)

    def subtrees_task(self) -> ScanTask:
        """Return the task that scans the totals of each block into its subtrees."""
        recording, count = _Recording(), self._padded_count
        position = self._counter(recording, 0, varies=True, piece_stride=1)
        for scan, subtree_places in self._subtrees.items():
            is_suffix = scan in self._scans.suffixes
            total: Partial = []
            for type, place in zip(scan.types, self._totals[scan.name, scan.leaves], strict=True):
                if is_suffix:
                    last = place.offset + (count - 1) * place.piece_stride
                    place = place._replace(offset=last, piece_stride=-place.piece_stride)
                total = [*total, _from_bits(recording.read(_saved(type, varies=True), place), type)]
            if is_suffix:
                is_padding = position < self._counter(recording, count - self._piece_count)
                total = either(is_padding, scan.combiner.identity(recording.recorder, scan.types), total)
            leaves = [*total, position.resized("i32")]
            subtree = folded(subtree_combiner(scan.name, is_suffix), leaves, op="prefix")
            for item, place in zip(subtree[:-1], subtree_places, strict=True):
                recording.write(item.as_bits(), _saved(item.type, varies=True), place)
        program, places = recording.finish()
        block_strides, piece_strides, _ = _strides_of(places)
        box = simplified(self._box(places, Loop(self._rows.blocks.extent, block_strides)))
        rows: Rows = whole_rows(box, [Loop(count, piece_strides)], count, count)
        return ScanTask(program, [whole_scan_rows(choose_lanes(program, rows))])

    def _with_siblings(self, recording: _Recording, scan: Fold, partial: Partial, piece: Value) -> Partial:
        """Merge a partial with its piece's siblings, of which there is one for each set bit of `piece`."""
        recorder, is_suffix = recording.recorder, scan in self._scans.suffixes
        merge = mirrored(scan.combiner.merge) if is_suffix else scan.combiner.merge
        tables = []
        for type, place in zip(scan.types, self._subtrees[scan], strict=True):
            start = place.offset - place.block_stride if is_suffix else place.offset
            operand = _saved(type, role=Role.TABLE, grain=bits_of(type) // 8)
            table = recording.read(operand, place._replace(offset=start, piece_stride=0))
            tables.append((type, table, self._counter(recording, place.piece_stride)))
        for level in range(self._levels):
            has_sibling = ~(piece & (1 << level)).eq(0)
            last_piece = select(has_sibling, (piece & -(1 << level)) - 1, 0)
            sibling = [_from_bits(table(last_piece * stride), type) for type, table, stride in tables]
            partial = merge(
                either(has_sibling, sibling, scan.combiner.identity(recorder, scan.types)), partial
            )
        return partial

    def pieces_task(self) -> ScanTask:
        """Return the task that scans each piece, and writes the original outputs."""
        recording, rows = _Recording(), self._rows
        piece = self._counter(recording, 0, piece_stride=1)
        from_end = self._counter(recording, self._padded_count - 1) - piece
        from_end = select(self._counter(recording, 0, block_stride=1).eq(0), 0, from_end)
        values: dict[int, Any] = {}
        for scan in self._subtrees:
            is_suffix = scan in self._scans.suffixes
            leaves = self._evaluate(recording, scan.leaves, values)
            within_piece = folded(scan.name, leaves, op="suffix" if is_suffix else "prefix")
            values[scan.number] = self._with_siblings(
                recording, scan, within_piece, from_end if is_suffix else piece
            )
        for n, bits in enumerate(self._evaluate(recording, self._program.results, values)):
            recording.write(bits, self._program.operands[n], self._original_place(n))
        program, places = recording.finish()
        block_strides, piece_strides, element_strides = _strides_of(places)
        split_rows = rows._replace(
            box=self._box(places),
            along=Loop(rows.length, element_strides),
            blocks=Loop(rows.blocks.extent, block_strides),
            pieces=Loop(self._piece_count, piece_strides),
            piece_length=self._piece_length,
        )
        return ScanTask(program, [split_rows])


def _strides_of(places: Sequence[_Place]) -> Iterator[tuple[int, ...]]:
    """Return the operands' strides between blocks, then those between pieces, and those between elements."""
    return zip(
        *((place.block_stride, place.piece_stride, place.element_stride) for place in places), strict=True
    )


def _split_stage(stage: Stage, piece_length: ScanPieceLength, plan_args: list[PlanArgument]) -> list[Stage]:
    """Return the stages that replace one, and append their temporaries to `plan_args`."""
    unsplit_tasks, new_stages = [], []
    for program, all_rows in stage.scan_tasks:
        unsplit_rows = []
        for rows in all_rows:
            length = piece_length(program, rows)
            if length is None:
                unsplit_rows.append(rows)
                continue
            splitter = _ScanSplitter(program, rows, length, temporary=len(stage.args))
            args = (*stage.args, len(plan_args))
            plan_args.append(MemoryDesc((splitter.temporary_bytes,), "u8"))
            empty = Stage(stage.node, stage.name, (), args, nbytes=0)
            new_stages += [
                empty._replace(reduce_tasks=(splitter.totals_task(),), nbytes=stage.nbytes // 2),
                empty._replace(scan_tasks=(splitter.subtrees_task(),), nbytes=splitter.temporary_bytes),
                empty._replace(scan_tasks=(splitter.pieces_task(),), nbytes=stage.nbytes),
            ]
        if unsplit_rows:
            unsplit_tasks.append(ScanTask(program, unsplit_rows))
    if unsplit_tasks or stage.map_tasks or not new_stages:
        return [stage._replace(scan_tasks=tuple(unsplit_tasks)), *new_stages]
    return new_stages


def split_scans(plan: Plan, piece_length: ScanPieceLength) -> Plan:
    """Return the plan with the blocks of its scans cut into the pieces that `piece_length` asks for."""
    return with_split_stages(plan, lambda stage, args: _split_stage(stage, piece_length, args))
