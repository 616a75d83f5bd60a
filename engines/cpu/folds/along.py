"""A vector is a run of one row. Each row leaves one vector, and those merge to a lane each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ....primitives.scalar.combiners import Partial, either, tree
from ....primitives.scalar.expression import Value, at_most
from ....primitives.scalar.phases import Fold
from ...codegen.llvm import Variable
from ..code import lanes_of
from ..compiler import Target
from .kernel import Kernel, Visit
from .key import Folds
from .lanes import first_lanes, halves
from .trees import assign, read


class Along(Folds):
    across = False

    def source(self, target: Target) -> str:
        return _Along.source(self, target)


class _Along(Kernel):
    def prepare(self) -> None:
        for fold, merger in self.trees.items():  # or the lanes of absent rows might be slow subnormals
            with self.code.loop(at_most(self.rows, self.batch), self.rows.like(self.key.register)) as row:
                merger.store(self.places("part", fold, row * self.key.register), merger.identity)

    def each_row_vector(self, visit: Visit) -> None:
        visit(self.count.like(0), self.count)

    def run_pass(self) -> None:
        lanes = self.key.register
        with self.code.loop(0, self.count) as row:
            for fold, partial in self._row(row).items():
                self.trees[fold].store(self.places("part", fold, row * lanes), partial)
        for fold in self.phase.folds:
            merger = self.trees[fold]
            parts = [merger.load(self.places("part", fold, row * lanes)) for row in range(lanes)]
            merger.store(self.places("total", fold, 0), merger.merged(parts))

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
        passes = len(self.phases.passes) - (not self.key.streams and bool(self.phases.passes[-1].outputs))
        if passes <= 1 or self.key.depth > 1:
            if self.position == self.busiest:
                self.prefetch(lambda n: self.access[n].at(starts[n], index))
        elif self.position < passes:
            share = (self.length * self.position + index) * -(-(1 << 16) // passes) >> 16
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
