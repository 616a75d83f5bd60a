"""Splits a stage whose rows are too long, or too few, for one worker to take each.

Each row is cut into pieces, and every pass over it becomes two stages. The first folds each piece into a
partial, and the second folds the partials. A last stage writes the outputs that have an element for each
element of the row. Stages pass their partials and totals on in one temporary. The pieces are subtrees of the
tree in which a row is folded, so no bit changes.

A softmax has a pass for its maximum and one for its sum, and so becomes five stages:

    over pieces      the maximum of each piece
    over partials    the maximum of the row
    over pieces      the sum of the exponentials of each piece
    over partials    the sum of the row
    over pieces      the result

A nested row (see `rows.NESTING_THRESHOLD`) is split in the same way, with a piece at each point of its
outer loops.

A guarded pass first becomes a stage of its own on whole rows, which an engine may split into longer pieces.
Each of its stages keeps the guard, and so skips the rows that do not need it.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import data_type
from ..scalar.expression import Value, bits_of
from ..scalar.phases import Fold, phases_of
from ..scalar.program import Operand, Program, Recorder
from ..scalar.reductions import folded
from .boxes import Box, Loop, simplified
from .plan import Plan, PlanArgument, ReduceTask, Stage, with_split_stages
from .rows import Rows, choose_lanes, whole_rows

PieceLength = Callable[[Program, Rows], int | None]  # gives a power of two, or None to leave the rows whole
_ALIGNMENT = 64  # bytes, of each array in the temporary


class _SavedArray(NamedTuple):
    """An array in the temporary, which holds one item of a fold's partials for each piece or for each row."""

    fold: int  # the number of its instruction in the original program
    item: int  # which of the fold's values it holds, such as the maximum or its index
    width: int  # the bytes of an element
    per_piece: bool


_OperandSource = int | _SavedArray  # an operand of the original program, or an array in the temporary


class _RowWalk(enum.Enum):
    """What a subprogram takes as its rows."""

    ROWS = enum.auto()  # the original rows, whole
    PIECES = enum.auto()
    PARTIALS = enum.auto()  # for each original row, the partials of its pieces


class _Subprogram(NamedTuple):
    """The program of one of the stages that a split program becomes."""

    program: Program
    sources: tuple[_OperandSource, ...]  # one for each operand
    walk: _RowWalk


class _SubprogramRecorder:
    """Records a program that does some of the work of an original one."""

    def __init__(self, original: Program) -> None:
        self._original = original
        self._phases = phases_of(original)
        self._recorder = Recorder()
        self._values: dict[int, Value] = {}  # for the original's instructions that have been recorded
        self._fold_results: dict[int, Sequence[Value]] = {}  # for the folds that this subprogram runs
        self._inputs: list[_OperandSource] = []
        self._outputs: list[tuple[Value, Operand, _OperandSource]] = []

    def fold_elements(self, fold: Fold) -> None:
        """Run a fold over the original elements, of a piece or of a whole row."""
        self._fold_results[fold.number] = folded(fold.name, self._evaluate(fold.leaves), self._guard(fold))

    def fold_partials(self, fold: Fold) -> None:
        """Run a fold over the partials that an earlier stage has saved for each piece."""
        leaves = [self._load(fold.number, item, type, per_piece=True) for item, type in enumerate(fold.types)]
        if fold.combiner.indexed:  # the last item is an index within a piece, and must become one in the row
            piece = self._recorder.apply("index", "i64", ())
            piece_length = self._recorder.apply("span", "i64", ())
            leaves[-1] = leaves[-1] + piece * piece_length
        self._fold_results[fold.number] = folded(fold.name, leaves, self._guard(fold))

    def save(self, fold: Fold, per_piece: bool) -> None:
        """Store the results of a fold in the temporary, as their bits."""
        for item, value in enumerate(self._fold_results[fold.number]):
            size = bits_of(value.type)
            bits = value.as_bits()
            array = _SavedArray(fold.number, item, size // 8, per_piece)
            self._outputs.append((bits, Operand(data_type(f"u{size}")), array))

    def write(self, outputs: Sequence[int]) -> None:
        """Compute and store some of the original program's outputs."""
        values = self._evaluate([self._original.results[n] for n in outputs])
        for value, n in zip(values, outputs, strict=True):
            self._outputs.append((value, self._original.operands[n], n))

    def finish(self, walk: _RowWalk) -> _Subprogram:
        values, operands, output_sources = zip(*self._outputs, strict=True)
        program, live_inputs = self._recorder.finish(values, operands)
        return _Subprogram(program, (*output_sources, *(self._inputs[n] for n in live_inputs)), walk)

    def _evaluate(self, roots: Sequence[int]) -> list[Value]:
        return self._phases.evaluate(self._recorder, roots, self._values, self._supply)

    def _guard(self, fold: Fold) -> Value | None:
        return None if fold.guard is None else self._evaluate([fold.guard])[0]

    def _supply(self, number: int) -> Value:
        """Return the value of an original instruction that is not computed from others, such as an input."""
        operand = self._phases.operand(number)
        if operand is not None:
            self._inputs.append(operand)
            return self._recorder.replayed_input(self._original.operands[operand])
        op, type, args, literal = self._original.code[number]
        if op != "item":
            return self._recorder.apply(op, type, ())
        fold, item = args[0], literal
        if fold in self._fold_results:
            return self._fold_results[fold][item]
        return self._load(fold, item, type, per_piece=False)

    def _load(self, fold: int, item: int, type: str, per_piece: bool) -> Value:
        """Read what an earlier stage has saved of a fold."""
        size = bits_of(type)
        self._inputs.append(_SavedArray(fold, item, size // 8, per_piece))
        bits = self._recorder.input(Operand(data_type(f"u{size}"), varies=per_piece))
        return bits.bitcast() if type[0] == "f" else bits


@functools.lru_cache(maxsize=256)
def _subprograms(program: Program) -> tuple[_Subprogram, ...]:
    """Return the programs of the stages that a program is split into, in order."""
    phases = phases_of(program)
    subprograms = []
    folding_passes = [phase for phase in phases.passes if phase.folds]
    for phase in folding_passes:
        totals = _SubprogramRecorder(program)
        if phase.guards and not phases.all_guarded:
            walk = _RowWalk.ROWS
            for fold in phase.folds:
                totals.fold_elements(fold)
        else:
            walk = _RowWalk.PARTIALS
            partials = _SubprogramRecorder(program)
            for fold in phase.folds:
                partials.fold_elements(fold)
                partials.save(fold, per_piece=True)
                totals.fold_partials(fold)
            subprograms.append(partials.finish(_RowWalk.PIECES))
        if phase is not phases.passes[-1]:  # a later pass may need the totals
            for fold in phase.folds:
                totals.save(fold, per_piece=False)
        if phase is folding_passes[-1]:
            totals.write(phases.row_outputs)
        subprograms.append(totals.finish(walk))
    if not folding_passes and phases.row_outputs:
        subprograms.append(_output_subprogram(program, phases.row_outputs, _RowWalk.PARTIALS))
    if phases.passes and phases.passes[-1].outputs:
        subprograms.append(_output_subprogram(program, phases.passes[-1].outputs, _RowWalk.PIECES))
    return tuple(subprograms)


def _output_subprogram(program: Program, outputs: Sequence[int], walk: _RowWalk) -> _Subprogram:
    """Return a subprogram that folds nothing, and only writes some outputs."""
    recorder = _SubprogramRecorder(program)
    recorder.write(outputs)
    return recorder.finish(walk)


class _SplitLayout:
    """Where the operands of each subprogram lie, once some rows are cut into pieces.

    The pieces have `piece_length` elements. If that is None, the rows are nested, and there is a piece at
    each point of their outer loops. `temporary` is the stage's number for the argument that holds the saved
    arrays.
    """

    def __init__(self, program: Program, rows: Rows, piece_length: int | None, temporary: int) -> None:
        self._rows = rows
        self._piece_length = piece_length
        self._temporary = temporary
        if piece_length is None:
            self._piece_loops = rows.outer
        else:
            jump = piece_length if len(rows.along) == 1 else 0  # see `Rows`
            strides = tuple(stride * jump for stride in rows.along[0].strides)
            self._piece_loops = (Loop(-(-rows.length // piece_length), strides),)
        self._piece_count = math.prod(loop.extent for loop in self._piece_loops)
        self._array_offsets: dict[_SavedArray, int] = {}
        self.temporary_bytes = 0
        for subprogram in _subprograms(program):
            for source in subprogram.sources:
                if isinstance(source, _SavedArray) and source not in self._array_offsets:
                    self._array_offsets[source] = self.temporary_bytes
                    per_row = self._piece_count if source.per_piece else 1
                    nbytes = rows.box.size * per_row * source.width
                    self.temporary_bytes += -(-nbytes // _ALIGNMENT) * _ALIGNMENT

    def rows_for(self, subprogram: _Subprogram) -> Rows:
        """Return the rows that a subprogram runs over."""
        rows, piece_length = self._rows, self._piece_length
        box, piece_loops, along = self._loops_over(subprogram.sources)
        if subprogram.walk is _RowWalk.ROWS:
            outer = piece_loops if piece_length is None else ()
            return whole_rows(box, along, rows.length, rows.elements)._replace(
                across=rows.across, outer=outer
            )
        if subprogram.walk is _RowWalk.PARTIALS:
            # The partials of a row are evenly spaced, so one loop visits them all.
            partials = whole_rows(simplified(box), piece_loops[:1], self._piece_count, rows.elements)
            span = rows.span * (piece_length or rows.length)
            return choose_lanes(subprogram.program, partials._replace(span=span))
        if piece_length is None:  # the outer loops of nested rows join the box
            box = simplified(box._replace(loops=box.loops + piece_loops))
            return choose_lanes(subprogram.program, whole_rows(box, along, rows.length, rows.elements))
        last = rows.length - (self._piece_count - 1) * piece_length
        return rows._replace(
            box=box, along=along, length=piece_length, last_length=last, pieces=piece_loops[0]
        )

    def _loops_over(
        self, sources: Sequence[_OperandSource]
    ) -> tuple[Box, tuple[Loop, ...], tuple[Loop, ...]]:
        """Return the box of kept loops, the loops over pieces and those along a row, for some operands."""
        box = self._rows.box
        old_loops = (*box.loops, *self._piece_loops, *self._rows.along)
        args, offsets, strides = [], [], []
        for source in sources:
            if isinstance(source, _SavedArray):
                args.append(self._temporary)
                offsets.append(self._array_offsets[source])
                strides.append(self._array_strides(source, old_loops))
            else:
                args.append(box.args[source])
                offsets.append(box.offsets[source])
                strides.append([loop.strides[source] for loop in old_loops])
        strides_by_loop = zip(*strides, strict=True)
        loops = tuple(map(Loop, [loop.extent for loop in old_loops], strides_by_loop))
        first_piece_loop = len(box.loops)
        first_row_loop = first_piece_loop + len(self._piece_loops)
        new_box = Box(loops[:first_piece_loop], tuple(args), tuple(offsets))
        return new_box, loops[first_piece_loop:first_row_loop], loops[first_row_loop:]

    def _array_strides(self, array: _SavedArray, loops: Sequence[Loop]) -> list[int]:
        """Return a saved array's stride along each loop: the kept ones, those over pieces, those along a row.

        The array is dense, and partials that the lanes of one vector write are neighbours in it.
        """
        kept = len(self._rows.box.loops)
        order = list(range(kept))  # of the loops in memory, innermost first
        if array.per_piece:
            position = 1 if self._rows.across else 0
            order[position:position] = range(kept, kept + len(self._piece_loops))
        strides, stride = [0] * len(loops), array.width
        for dim in order:
            strides[dim] = stride
            stride *= loops[dim].extent
        return strides


def split(plan: Plan, piece_length: PieceLength = lambda program, rows: None) -> Plan:
    """Return the plan with no nested rows, and with rows cut into the pieces that `piece_length` asks for."""
    return with_split_stages(plan, lambda stage, args: _split_stage(stage, piece_length, args))


def _split_stage(stage: Stage, piece_length: PieceLength, plan_args: list[PlanArgument]) -> list[Stage]:
    """Return the stages that replace one, and append their temporaries to `plan_args`."""
    unsplit_tasks = []
    new_stages = []
    for program, all_rows in stage.reduce_tasks:
        unsplit_rows = []
        for rows in all_rows:
            length = None if rows.outer or rows.pieces.extent > 1 else piece_length(program, rows)
            if length is None and not rows.outer:
                unsplit_rows.append(rows)
                continue
            layout = _SplitLayout(program, rows, length, temporary=len(stage.args))
            stage_args = (*stage.args, len(plan_args))
            plan_args.append(MemoryDesc((layout.temporary_bytes,), "u8"))
            for subprogram in _subprograms(program):
                new_stage = _stage_for(stage, subprogram.program, layout.rows_for(subprogram), stage_args)
                new_stages += _split_stage(new_stage, piece_length, plan_args)  # its rows may be long too
        if unsplit_rows:
            unsplit_tasks.append(ReduceTask(program, unsplit_rows))
    if unsplit_tasks or stage.map_tasks or not new_stages:
        return [stage._replace(reduce_tasks=tuple(unsplit_tasks)), *new_stages]
    return new_stages


def _stage_for(original: Stage, program: Program, rows: Rows, stage_args: Sequence[int]) -> Stage:
    """Return a stage that runs one program, and takes only those of `stage_args` that its rows index."""
    elements = rows.box.size * ((rows.pieces.extent - 1) * rows.length + rows.last_length)
    nbytes = sum(
        elements * operand.dtype.bits // 8
        for n, operand in enumerate(program.operands)
        if operand.varies and all(loop.strides[n] for loop in (*rows.box.loops, *rows.along))
    )
    used = list(dict.fromkeys(rows.box.args))
    box = rows.box._replace(args=tuple(map(used.index, rows.box.args)))
    task = ReduceTask(program, [rows._replace(box=box)])
    args = tuple(stage_args[arg] for arg in used)
    return Stage(original.node, original.name, (), args, nbytes, reduce_tasks=(task,))
