"""What the two ways of laying lanes have in common."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .....primitives.scalar.combiners import Partial
from .....primitives.scalar.expression import Value, at_most, select
from .....primitives.scalar.phases import Fold, Phase, phases_of
from ....codegen.llvm import Variable, typed
from ...target import Target
from ..code import LINE, CpuCode
from .key import BATCH, ELEMENTS, GRAIN, HEADER, LAST, LENGTH, PIECES, ROWS, SPAN, TILE, Folds, size_of
from .lanes import Lanes, dealt, dealt_order, first_lanes, undealt
from .trees import Tree, assign, read

Visit = Callable[[Value, Value | None], None]  # at an index, on so many lanes or on all


class _Cursor:
    """A place in the loops along a row."""

    def __init__(self, code: CpuCode, extents: Sequence[Value], first: Value) -> None:
        self._extents, self._digits = extents[:-1], []
        for extent in self._extents:
            outer = first // extent
            self._digits.append(Variable(code, first - outer * extent))
            first = outer
        self._digits.append(Variable(code, first))

    def within_run(self, count: Value) -> Value:
        return at_most(count, self._extents[0] - self._digits[0].get()) if self._extents else count

    def offset(self, strides: Sequence[Value]) -> Value:
        terms = [digit.get() * stride for digit, stride in zip(self._digits, strides, strict=True)]
        return sum(terms[1:], terms[0])

    def advance(self, count: Value) -> None:
        for digit, extent in zip(self._digits, self._extents, strict=False):
            moved = digit.get() + count
            digit.set(select(moved.eq(extent), 0, moved))
            count = moved.eq(extent).resized("i64")
        self._digits[-1].set(self._digits[-1].get() + count)


class FoldWriter:
    # `emit` sets these for the batch that it is writing,
    count: Value  # of its rows
    starts: list[Value]  # of each operand
    # and these for the pass.
    position: int
    phase: Phase
    ordered: list[Fold]
    free: list[Fold]  # to merge in any order
    loaded: list[int]  # the values that earlier passes have kept
    shared: Sequence[int]  # the values that are one for a row

    @classmethod
    def source(cls, key: Folds, target: Target) -> str:
        code = CpuCode(target)
        with code.function("step", "parameters", "slots") as (parameters, slots):
            cls(key, code, parameters, slots).emit()
        return code.source()

    def __init__(self, key: Folds, code: CpuCode, parameters: Value, slots: Value) -> None:
        self.code, self.phases, self.operands = code, phases_of(key.program), key.program.operands
        self.registers = code.vectors(key.register)
        self._write_with(key)
        words = (code.word(parameters, n) for n in itertools.count())
        self.header, self.extents = (list(itertools.islice(words, n)) for n in (HEADER, key.depth))
        columns = [list(itertools.islice(words, 2 + key.depth)) for _ in self.operands]
        self.between, self.aheads = ([column[n] for column in columns] for n in (0, 1))
        self.strides = [column[2:] for column in columns]
        *self.bases, top, piece, buffer = (code.word(slots, n) for n in range(len(self.operands) + 3))
        self.rows = at_most(self.header[ROWS] - top, self.header[TILE])
        whole = top.like(key.length) if key.length else self.header[LENGTH]
        self.length = (
            whole if key.length else select((piece + 1).eq(self.header[PIECES]), self.header[LAST], whole)
        )
        self.first = piece * whole if key.depth > 1 else top.like(0)
        self.batch = top.like(key.lanes) if key.narrow else self.header[BATCH]
        sizes = key.areas(self.batch, whole)
        self.areas = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=buffer), strict=False))
        self.pitch = key.room(self.batch) if key.across else key.pitch(whole)
        self.access = [
            Lanes(operand.dtype.bits, step, strides[0] if operand.varies and not key.across else between)
            for operand, step, strides, between in zip(
                self.operands, key.steps, self.strides, self.between, strict=True
            )
        ]
        self.trees = {fold: Tree(self.registers, fold, key.across) for fold in self.phases.folds}

    def _write_with(self, key: Folds) -> None:
        """Set the key that the next passes are written with, and their vectors."""
        self.key, self.vectors = key, self.code.vectors(key.lanes)
        self.order = (
            [0] * key.lanes if key.across else dealt_order(key.lanes) if key.dealt else range(key.lanes)
        )

    def places(self, name: str, fold: Fold, index: Value | int) -> list[Value]:
        return [self.areas[name, fold.number, n] + index * size_of(type) for n, type in enumerate(fold.types)]

    def emit(self) -> None:
        key = self.key
        self.prepare()
        with self.code.loop(0, self.rows, self.batch) as top:
            self.count = at_most(self.rows - top, self.batch)
            self.starts = [base + top * stride for base, stride in zip(self.bases, self.between, strict=True)]
            for guards, group in itertools.groupby(self.phases.passes, lambda phase: phase.guards):
                self._write_with(key.compact() if guards else key)
                with self.code.when(self._any_row(guards)) if guards else contextlib.nullcontext():
                    for phase in group:
                        self._emit_pass(phase)
            if not any(phase.outputs for phase in self.phases.passes):
                self._row_step((), self.phases.row_outputs)

    def _emit_pass(self, phase: Phase) -> None:
        self.position, self.phase = self.phases.passes.index(phase), phase
        self.ordered = [fold for fold in phase.folds if fold.combiner.ordered]
        self.free = [fold for fold in phase.folds if not fold.combiner.ordered]
        self.loaded = [n for n, at in self.key.kept if at < self.position]
        self.shared = self.phases.row_values(phase.roots, self.loaded)
        self._row_step([*self.shared, *phase.guards], self.phases.row_outputs if phase.outputs else ())
        self.run_pass()

    def prepare(self) -> None:
        """Once a tile."""

    def run_pass(self) -> None:
        raise NotImplementedError

    def each_row_vector(self, visit: Visit) -> None:
        raise NotImplementedError

    def _of_the_rows(self, roots: Sequence[int], row: Value, count: Value | None) -> list[Value]:
        """Compute some values that are one for a row, with a lane for each row from `row` on."""
        program, vectors = self.key.program, self.registers

        def supply(number: int) -> Value:
            op, type, args, literal = program.code[number]
            if op == "item":
                return vectors.load(self.areas["total", args[0], literal] + row * size_of(type), type)
            if (n := self.phases.operand(number)) is None:
                return vectors.splat(self.header[ELEMENTS if op == "count" else SPAN])
            if self.operands[n].is_scalar:
                return vectors.splat(self.code.load(self.bases[n], type))
            return self.access[n].load(vectors, self.access[n].at(self.starts[n], row), count)

        return self.phases.evaluate(vectors, roots, {}, supply)

    def _any_row(self, guards: Sequence[int]) -> Value:
        """Return whether any of the guards is true of any row of the batch."""
        bits = f"i{self.key.register}"
        found = Variable(self.code, self.code.number(0, bits))

        def visit(row: Value, count: Value | None) -> None:
            needed = functools.reduce(operator.or_, self._of_the_rows(guards, row, count))
            if count is not None:
                needed &= first_lanes(self.registers, count)
            found.set(found.get() | self.code.assign(bits, f"bitcast {typed(needed)} to {bits}"))

        self.each_row_vector(visit)
        return ~found.get().eq(0)

    def _row_step(self, shared: Sequence[int], outputs: Sequence[int]) -> None:
        program, vectors = self.key.program, self.registers

        def visit(row: Value, count: Value | None) -> None:
            values = self._of_the_rows([*shared, *(program.results[n] for n in outputs)], row, count)
            for number, value in zip(shared, values, strict=False):
                stored = value.resized("i8") if value.type == "i1" else value
                self.code.store(self.areas["row", number] + row * size_of(value.type), stored)
            for n, value in zip(outputs, values[len(shared) :], strict=True):
                self.access[n].store(vectors, self.access[n].at(self.starts[n], row), count, value)

        if shared or outputs:
            self.each_row_vector(visit)

    def row_value(self, code: CpuCode, number: int, row: Value) -> Value:
        type = self.key.program.code[number].type
        return code.load(
            self.areas["row", number] + row * size_of(type), "i8" if type == "i1" else type
        ).resized(type)

    def each_vector(self, total: Value, visit: Visit, head: Value | None = None) -> None:
        """Whole vectors, and short ones before and after them. The code has one of each."""
        code, lanes = self.code, self.key.lanes
        done = Variable(code, total.like(0))
        with code.repeat() as proceed_if:
            start = done.get()
            in_head = code.number(0, "i1") if head is None else start < head
            stop = select(in_head, start, start + (total - start & -lanes))
            with code.loop(start, stop, lanes) as index:
                visit(index, None)
            proceed_if(stop < total)
            count = at_most(select(in_head, total if head is None else head, total) - stop, lanes)
            visit(stop, count)
            done.set(stop + count)
            proceed_if(in_head)

    def bypasses(self, starts: Sequence[Value], total: Value) -> tuple[Value | None, dict[int, Value]]:
        """The elements before a run's first aligned one, and whether each output then skips the cache."""
        bits = {n: self.operands[n].dtype.bits for n in self.phase.outputs if self.key.steps[n] == 1}
        able = [n for n in bits if self.key.streams and bits[n] * self.key.lanes >= 128]
        if not able:
            return None, {}
        grain, narrowest, head = self.header[GRAIN], min(able, key=bits.__getitem__), None
        movable = not (self.key.dealt and self.loaded) and all(each.bits != 4 for each in self.access)
        if movable and not self.key.across and not self.key.length:
            peeled = (total >= 16 * LINE) & ~(starts[narrowest] & grain).eq(0) & (grain > 0)
            head = select(peeled, (-starts[narrowest] & LINE - 1) // (bits[narrowest] // 8), 0)
        firsts = {n: starts[n] if head is None else self.access[n].at(starts[n], head) for n in able}
        return head, {n: (firsts[n] >> int(bits[n] == 4) & grain).eq(0) for n in able}

    def elements(
        self,
        starts: Sequence[Value],
        index: Value,
        count: Value | None,
        values: dict[int, Value],
        place: Value,
        kept_at: Value,
        bypasses: dict[int, Value],
    ) -> None:
        """Add this pass's values for a vector to `values`, and write its outputs."""
        code, vectors, program = self.code, self.vectors, self.key.program

        def supply(number: int) -> Value:
            if (n := self.phases.operand(number)) is None:
                return vectors.splat(place) + vectors.numbers(self.order, "i64")
            loaded = self.access[n].load(vectors, self.access[n].at(starts[n], index), count)
            return dealt(vectors, loaded) if self.key.dealt and self.key.steps[n] else loaded

        def kept(number: int) -> Value:
            return self.areas["kept", number] + kept_at * size_of(program.code[number].type)

        values |= {n: vectors.load(kept(n), program.code[n].type) for n in self.loaded}
        saved = [n for n, at in self.key.kept if at == self.position]
        self.phases.evaluate(vectors, [*self.phase.roots, *saved], values, supply)
        for n in saved:
            code.store(kept(n), values[n])
        for n in self.phase.outputs:
            access, value = self.access[n], values[program.results[n]]
            address, value = access.at(starts[n], index), undealt(vectors, value) if self.key.dealt else value
            if count is None and n in bypasses:
                with code.when(bypasses[n]):
                    code.stream(address >> int(access.bits == 4), code.packed(value, access.bits))
                with code.when(~bypasses[n]):
                    access.store(vectors, address, None, value)
            else:
                access.store(vectors, address, count, value)

    def prefetch(self, address_of: Callable[[int], Value], share: int = 1) -> None:
        """One `share` of as many lines of each operand as a vector takes."""
        for n in self.key.fetched:
            step, bits = self.key.steps[n], self.access[n].bits
            if step and step > 0 and n not in self.phase.outputs:
                for line in range(0, max(self.key.lanes * step * bits // 8 // share, 1), LINE):
                    self.code.prefetch((address_of(n) + self.aheads[n] >> int(bits == 4)) + line)

    @functools.cached_property
    def busiest(self) -> int:
        """The pass that has the most time to wait for memory."""
        usual = self.phases.usual
        efforts = [len(self.phases.needed(phase.roots, self.phases.of_the_row)) for phase in usual]
        return self.phases.passes.index(usual[efforts.index(max(efforts[:-1] or efforts))])

    def leaves(self, fold: Fold, index: Value | int, whole: bool = True) -> list[Value]:
        """What is known of a `whole` vector is a literal, so that LLVM works out a group's counts."""
        found = self.trees[fold].load(self.places("leaves", fold, index))
        code, merged = self.key.program.code, self.key.merged
        for item, leaf in enumerate(fold.leaves):
            if code[leaf].op == "const" and (merged == 1 or (whole and fold.combiner.counted and not item)):
                found[item] = self.registers.apply("const", code[leaf].type, (), code[leaf].literal) * merged
        return found

    def put_leaves(self, fold: Fold, partial: Partial, index: Value) -> None:
        code, merged = self.key.program.code, self.key.merged > 1
        for address, leaf, value in zip(
            self.places("leaves", fold, index), fold.leaves, partial, strict=True
        ):
            if merged or code[leaf].op != "const":
                self.code.store(address, value)

    def walk(
        self, size: int, run: Callable[[list[Value], Value, Value], None], flush: Callable[[Value], None]
    ) -> None:
        """`run(offsets, done, count)` on each run of the row, and `flush(pushed)` after each whole group."""
        code, grouped = self.code, bool(self.ordered) and self.key.deep
        if self.key.depth == 1 and not grouped:
            run([self.first] * len(self.operands), self.first, self.length)
            return
        cursor, counter = _Cursor(code, self.extents, self.first), Variable(code, self.first.like(0))
        with code.repeat() as proceed_if:
            done = counter.get()
            proceed_if(done < self.length)
            count = cursor.within_run(self.length - done)
            count = at_most(count, size - (done & size - 1)) if grouped else count
            run(list(map(cursor.offset, self.strides)), done, count)
            cursor.advance(count)
            counter.set(done + count)
            if grouped:
                with code.when((done + count & size - 1).eq(0)):
                    flush(done // size)

    def total(self, fold: Fold, size: int, group: Callable[[Value | None], Partial], slots: Any) -> Partial:
        """After a walk: the last group, which is short, merged with those before it."""
        if not self.key.deep:
            return group(None if self.key.length == size else self.length)
        rest = [Variable(self.registers, value) for value in self.trees[fold].identity]
        with self.code.when(self.length & size - 1 > 0):
            assign(rest, group(self.length & size - 1))
        return self.trees[fold].collapse(read(rest), self.length // size, slots)
