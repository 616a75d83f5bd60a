"""Splits a stage whose rows are too long, or too few, for one worker to take each.

Every pass becomes two stages. The first folds each piece of a row into a partial, and the second folds those.
A last stage writes the elements. The pieces are subtrees of the row's tree, so no bit changes.
A guarded pass first becomes a stage of its own on whole rows, which an engine may split into longer pieces.
Each of its stages keeps the guard, and so skips the rows that do not need it.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import data_type
from ..scalar.expression import Operand, Program, Recorder, Value, bits_of
from ..scalar.phases import Fold, phases_of
from ..scalar.reductions import folded
from .boxes import Box, Loop, simplified
from .plan import Plan, ReduceTask, Stage
from .rows import Rows, oriented, whole_rows

PieceLength = Callable[[Program, Rows], int | None]  # a power of two, or None to leave the rows whole
_ALIGNMENT = 64


class _Saved(NamedTuple):
    """One value of a fold's partials in the temporary: for each piece, or for the whole row."""

    fold: int
    item: int
    nbytes: int
    by_piece: bool


class _RowWalk(enum.Enum):
    """What a step takes for its rows."""

    ROWS = enum.auto()
    PIECES = enum.auto()
    PARTIALS = enum.auto()  # one from each piece


class _SplitStep(NamedTuple):
    program: Program
    places: tuple[int | _Saved, ...]  # each operand is one of the whole program's, or is saved
    walk: _RowWalk


class _PartRecorder:
    """Records a program that does a part of another's work."""

    def __init__(self, program: Program) -> None:
        self._phases, self._recorder = phases_of(program), Recorder()
        self._values: dict[int, Value] = {}
        self._totals: dict[int, Sequence[Value]] = {}
        self._inputs: list[int | _Saved] = []
        self._outputs: list[tuple[Value, Operand, int | _Saved]] = []

    def _load(self, fold: int, item: int, type: str, by_piece: bool) -> Value:
        self._inputs.append(_Saved(fold, item, bits_of(type) // 8, by_piece))
        bits = self._recorder.input(Operand(data_type(f"u{bits_of(type)}"), varies=by_piece))
        return bits.recast() if type[0] == "f" else bits

    def _supply(self, number: int) -> Value:
        op, type, args, literal = self._phases.program.code[number]
        if (operand := self._phases.operand(number)) is not None:
            self._inputs.append(operand)
            return self._recorder.input(self._phases.program.operands[operand])
        if op != "item":
            return self._recorder.apply(op, type, ())
        return (
            self._totals[args[0]][literal]
            if args[0] in self._totals
            else self._load(args[0], literal, type, False)
        )

    def _evaluate(self, roots: Sequence[int]) -> list[Value]:
        return self._phases.evaluate(self._recorder, roots, self._values, self._supply)

    def _guard(self, fold: Fold) -> Value | None:
        return None if fold.guard is None else self._evaluate([fold.guard])[0]

    def save(self, fold: Fold, by_piece: bool) -> None:
        for item, value in enumerate(self._totals[fold.number]):
            size = bits_of(value.type)
            saved = _Saved(fold.number, item, size // 8, by_piece)
            self._outputs.append(
                (value.recast() if value.type[0] == "f" else value, Operand(data_type(f"u{size}")), saved)
            )

    def fold_elements(self, fold: Fold) -> None:
        self._totals[fold.number] = folded(fold.name, self._evaluate(fold.leaves), self._guard(fold))

    def fold_partials(self, fold: Fold) -> None:
        leaves = [self._load(fold.number, item, type, True) for item, type in enumerate(fold.types)]
        if fold.combiner.indexed:
            index, span = (self._recorder.apply(op, "i64", ()) for op in ("index", "span"))
            leaves[-1] = leaves[-1] + index * span
        self._totals[fold.number] = folded(fold.name, leaves, self._guard(fold))

    def write(self, outputs: Sequence[int]) -> None:
        program = self._phases.program
        values = self._evaluate([program.results[n] for n in outputs])
        self._outputs += [(value, program.operands[n], n) for value, n in zip(values, outputs, strict=True)]

    def finish(self, walk: _RowWalk) -> _SplitStep:
        values, operands, places = zip(*self._outputs, strict=True)
        program, kept = self._recorder.finish(values, operands)
        return _SplitStep(program, (*places, *(self._inputs[n] for n in kept)), walk)


@functools.lru_cache(maxsize=256)
def _steps(program: Program) -> tuple[_SplitStep, ...]:
    phases, steps = phases_of(program), list[_SplitStep]()
    folding = [phase for phase in phases.passes if phase.folds]
    for phase in folding:
        last = _PartRecorder(program)
        if phase.guards and not phases.all_guarded:
            walk = _RowWalk.ROWS
            for fold in phase.folds:
                last.fold_elements(fold)
        else:
            first, walk = _PartRecorder(program), _RowWalk.PARTIALS
            for fold in phase.folds:
                first.fold_elements(fold)
                first.save(fold, True)
                last.fold_partials(fold)
            steps.append(first.finish(_RowWalk.PIECES))
        if phase is not phases.passes[-1]:
            for fold in phase.folds:
                last.save(fold, False)
        last.write(phases.row_outputs if phase is folding[-1] else ())
        steps.append(last.finish(walk))
    if not folding and phases.row_outputs:
        (writer := _PartRecorder(program)).write(phases.row_outputs)
        steps.append(writer.finish(_RowWalk.PARTIALS))
    if phases.passes and phases.passes[-1].outputs:
        (writer := _PartRecorder(program)).write(phases.passes[-1].outputs)
        steps.append(writer.finish(_RowWalk.PIECES))
    return tuple(steps)


class _Split:
    """Where the operands of each step lie, when the rows are cut into pieces or between their two nests."""

    def __init__(self, program: Program, rows: Rows, length: int | None, temporary: int) -> None:
        self.rows, self.length, self.temporary = rows, length, temporary
        if length is None:
            self.parts = rows.outer
        else:
            (_, strides), *others = rows.along
            self.parts = (
                Loop(-(-rows.length // length), tuple(0 if others else s * length for s in strides)),
            )
        self.count = math.prod(loop.extent for loop in self.parts)
        self.starts: dict[_Saved, int] = {}
        self.nbytes = 0
        for step in _steps(program):
            for place in step.places:
                if isinstance(place, _Saved) and place not in self.starts:
                    self.starts[place] = self.nbytes
                    size = rows.box.size * (self.count if place.by_piece else 1) * place.nbytes
                    self.nbytes += -(-size // _ALIGNMENT) * _ALIGNMENT

    def _strides(self, place: int | _Saved) -> list[int]:
        """Along the kept loops, the parts, and the row. Partials that lanes write at once are neighbours."""
        kept = self.rows.box.loops
        loops = (*kept, *self.parts, *self.rows.along)
        if not isinstance(place, _Saved):
            return [loop.strides[place] for loop in loops]
        order, strides, stride = list(range(len(kept))), [0] * len(loops), place.nbytes
        if place.by_piece:
            order[self.rows.across : self.rows.across] = range(len(kept), len(kept) + len(self.parts))
        for dim in order:
            strides[dim], stride = stride, stride * loops[dim].extent
        return strides

    def placed(self, step: _SplitStep) -> Rows:
        rows, first, second = self.rows, len(self.rows.box.loops), len(self.rows.box.loops) + len(self.parts)
        extents = (loop.extent for loop in (*rows.box.loops, *self.parts, *rows.along))
        loops = tuple(map(Loop, extents, zip(*map(self._strides, step.places), strict=True)))
        where = [
            (self.temporary, self.starts[p])
            if isinstance(p, _Saved)
            else (rows.box.args[p], rows.box.offsets[p])
            for p in step.places
        ]
        box = Box(loops[:first], *zip(*where, strict=True))
        if step.walk is _RowWalk.ROWS:
            whole = whole_rows(box, loops[second:], rows.length, rows.elements)
            outer = loops[first:second] if self.length is None else ()
            return whole._replace(across=rows.across, outer=outer)
        if step.walk is _RowWalk.PARTIALS:
            found = whole_rows(simplified(box), loops[first : first + 1], self.count, rows.elements)
            return oriented(step.program, found._replace(span=rows.span * (self.length or rows.length)))
        if self.length is None:
            box = simplified(box._replace(loops=loops[:second]))
            return oriented(step.program, whole_rows(box, loops[second:], rows.length, rows.elements))
        last = rows.length - (self.count - 1) * self.length
        return rows._replace(
            box=box, along=loops[second:], length=self.length, last=last, pieces=loops[first]
        )


def split(plan: Plan, piece_length: PieceLength = lambda program, rows: None) -> Plan:
    """The plan with no nested rows, and none longer than an engine asks for."""
    args = list(plan.args)

    def stages(stage: Stage) -> Iterator[Stage]:
        whole: list[ReduceTask] = []
        later: list[Stage] = []
        for program, every in stage.reduce_tasks:
            left = []
            for rows in every:
                length = None if rows.outer or rows.pieces.extent > 1 else piece_length(program, rows)
                if length is None and not rows.outer:
                    left.append(rows)
                    continue
                cut = _Split(program, rows, length, len(stage.args))
                known = (*stage.args, len(args))
                args.append(MemoryDesc((cut.nbytes,), "u8"))
                for step in _steps(program):
                    later += stages(_own_stage(stage, step, cut.placed(step), known))
            whole += [ReduceTask(program, left)] * bool(left)
        if whole or stage.map_tasks or not later:
            yield stage._replace(reduce_tasks=tuple(whole))
        yield from later

    if not any(stage.reduce_tasks for stage in plan.stages):
        return plan
    found = tuple(each for stage in plan.stages for each in stages(stage))
    return plan._replace(args=tuple(args), stages=found)


def _own_stage(stage: Stage, step: _SplitStep, rows: Rows, known: Sequence[int]) -> Stage:
    used, operands = list(dict.fromkeys(rows.box.args)), step.program.operands
    visits = rows.box.size * ((rows.pieces.extent - 1) * rows.length + rows.last)
    nbytes = sum(
        visits * operand.dtype.bits // 8
        for n, operand in enumerate(operands)
        if operand.varies and all(loop.strides[n] for loop in (*rows.box.loops, *rows.along))
    )
    own = rows._replace(box=rows.box._replace(args=tuple(map(used.index, rows.box.args))))
    args = tuple(known[arg] for arg in used)
    return Stage(stage.node, stage.name, (), args, nbytes, reduce_tasks=(ReduceTask(step.program, [own]),))
