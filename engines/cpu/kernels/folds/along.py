"""A vector is a run of one row. Each row leaves one vector, and those merge to a lane each."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence

from .....primitives.scalar.combiners import Partial, either, tree
from .....primitives.scalar.expression import Value, at_most
from .....primitives.scalar.phases import Fold
from ....codegen.llvm import Variable
from ...target import Target
from ..code import lanes_of
from .kernel import FoldWriter, Visit
from .key import Folds
from .lanes import first_lanes, halves
from .trees import assign, read


class Along(Folds):
    across = False

    def source(self, target: Target) -> str:
        return _AlongWriter.source(self, target)


class _AlongWriter(FoldWriter):
    def prepare(self) -> None:
        for fold, merger in self.trees.items():  # or the lanes of absent rows might be slow subnormals
            with self.code.loop(at_most(self.rows, self.batch), self.rows.like(self.key.register)) as row:
                merger.store(self._part(fold, row), merger.identity)
            if fold.guard is not None:  # and so might a total whose pass is skipped
                merger.store(self.places("total", fold, 0), merger.identity)

    def each_row_vector(self, visit: Visit) -> None:
        visit(self.count.like(0), self.count)

    def run_pass(self) -> None:
        with self.code.loop(0, self.count) as row, self._if_needed(row):
            for fold, partial in self._row(row).items():
                self.trees[fold].store(self._part(fold, row), partial)
        for fold in self.phase.folds:
            total = self._merged_parts(fold) if fold.guard is None else self._merged_parts_in_a_loop(fold)
            self.trees[fold].store(self.places("total", fold, 0), total)

    def _part(self, fold: Fold, number: Value | int) -> list[Value]:
        return self.places("part", fold, number * self.key.register)

    def _merged_parts(self, fold: Fold) -> Partial:
        """Merge the vector of each row of the batch into a lane."""
        merger = self.trees[fold]
        return merger.merged([merger.load(self._part(fold, row)) for row in range(self.key.register)])

    def _merged_parts_in_a_loop(self, fold: Fold) -> Partial:
        """Do the same in less code. The parts are a queue, to whose end each merged pair is added."""
        merger, lanes = self.trees[fold], self.key.register
        with self.code.loop(0, self.count.like(lanes - 1)) as pair:
            both = [merger.load(self._part(fold, 2 * pair + side)) for side in (0, 1)]
            merger.store(self._part(fold, lanes + pair), merger.merged(both))
        return merger.load(self._part(fold, 2 * lanes - 2))

    def _if_needed(self, row: Value) -> contextlib.AbstractContextManager[None]:
        """Return a block that a row skips unless it needs this pass."""
        guards = [self.row_value(self.code, guard, row) for guard in self.phase.guards]
        return self.code.when(functools.reduce(operator.or_, guards)) if guards else contextlib.nullcontext()

    def _row(self, row: Value) -> dict[Fold, Partial]:
        vectors, size = self.vectors, self.key.group * self.key.lanes
        shared = {n: vectors.splat(self.row_value(self.code, n, row)) for n in self.shared}
        bases = [start + row * stride for start, stride in zip(self.starts, self.between, strict=True)]
        running = {fold: [Variable(vectors, x) for x in self._identity(fold)] for fold in self.free}

        def run(offsets: list[Value], done: Value, total: Value) -> None:
            starts = [base + offset for base, offset in zip(bases, offsets, strict=True)]
            head, bypasses = self.bypasses(starts, total)

            def visit(index: Value, count: Value | None) -> None:
                values, place = shared.copy(), done + index
                self._prefetch(*((bases, place) if self.key.depth == 1 else (starts, index)))
                self.elements(starts, index, count, values, place, row * self.pitch + place, bypasses)
                for fold in self.ordered:
                    self._put(fold, [values[leaf] for leaf in fold.leaves], (done & size - 1) + index, count)
                for fold, variables in running.items():
                    before = read(variables)
                    after = fold.combiner.extend(before, [values[leaf] for leaf in fold.leaves])
                    assign(variables, self._first(count, after, before))

            self.each_vector(total, visit, head)

        def flush(pushed: Value) -> None:
            for fold in self.ordered:
                self.trees[fold].push(self._group(fold, None), pushed, self._stack(fold))

        self.walk(size, run, flush)
        found = {
            fold: self.total(fold, size, functools.partial(self._group, fold), self._stack(fold))
            for fold in self.ordered
        }
        for fold, variables in running.items():
            found[fold] = tree(fold.combiner.merge, self._split(read(variables)))
        return found

    def _identity(self, fold: Fold) -> Partial:
        return fold.combiner.identity(self.vectors, fold.types)

    def _first(self, count: Value | None, partial: Partial, rest: Partial) -> Partial:
        """So many lanes of one, and the others of another."""
        return (
            partial if count is None else either(first_lanes(self.vectors, count, self.order), partial, rest)
        )

    def _split(self, partial: Partial) -> list[Partial]:
        """Into registers."""
        cuts = [range(at, at + self.key.register) for at in range(0, lanes_of(partial[0]), self.key.register)]
        return [[self.code.shuffle(value, value, cut) for value in partial] for cut in cuts]

    def _prefetch(self, starts: Sequence[Value], index: Value) -> None:
        """Along one run, each pass fetches its share of the next batch, so that memory never rests."""
        usual = self.phases.usual
        if self.phase.guards:
            return
        turn, passes = (
            usual.index(self.phase),
            len(usual) - (not self.key.streams and bool(usual[-1].outputs)),
        )
        if passes <= 1 or self.key.depth > 1:
            if self.position == self.busiest:
                self.prefetch(lambda n: self.access[n].at(starts[n], index))
        elif turn < passes:
            share = (self.length * turn + index) * -(-(1 << 16) // passes) >> 16
            self.prefetch(lambda n: self.access[n].at(starts[n], share), passes)

    def _put(self, fold: Fold, leaves: Partial, index: Value, count: Value | None) -> None:
        if self.key.merged > 1:
            leaves = self._first(count, leaves, self._identity(fold))
            if self.key.dealt:
                leaves = fold.combiner.merge(
                    *zip(*(halves(self.code, value) for value in leaves), strict=True)
                )
            leaves = self.trees[fold].merged(self._split(leaves))
        self.put_leaves(fold, leaves, index // self.key.merged)

    def _group(self, fold: Fold, count: Value | None) -> Partial:
        """Of so many elements in the buffer, or of all."""
        merger, merged, partials = self.trees[fold], self.key.merged, []
        for at in range(0, self.key.group * self.key.register, self.key.register):
            partials.append(self.leaves(fold, at, count is None))
            if count is not None:
                present = first_lanes(self.registers, (count + (merged - 1)) // merged - at)
                partials[-1] = either(present, partials[-1], merger.identity)
        return merger.merged(partials)

    def _stack(self, fold: Fold) -> Callable[[Value], list[Value]]:
        return lambda level: self.places("stack", fold, level * self.key.register)
