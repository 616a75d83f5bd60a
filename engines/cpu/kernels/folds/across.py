"""Each lane is a row. The batch is a strip, which each step along the rows goes right across."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from .....primitives.scalar.combiners import Partial, either
from .....primitives.scalar.expression import Value, at_most
from .....primitives.scalar.phases import Fold
from ...target import Target
from .kernel import FoldWriter, Visit
from .key import Folds


class Across(Folds):
    across = True

    def source(self, target: Target) -> str:
        return _AcrossWriter.source(self, target)


class _AcrossWriter(FoldWriter):
    def each_row_vector(self, visit: Visit) -> None:
        if self.key.narrow:
            visit(self.count.like(0), self.count)
        else:
            self.each_vector(self.count, visit)

    def _each_register(self, visit: Callable[[Value], None]) -> None:
        with self.code.loop(0, self.batch if self.key.narrow else self.count, self.key.lanes) as row:
            visit(row)

    def run_pass(self) -> None:
        size, merged = self.key.group * self.key.merged, self.key.merged

        def start(row: Value) -> None:
            for fold in self.free:
                self.trees[fold].store(self.places("total", fold, row), self.trees[fold].identity)

        def group(fold: Fold, row: Value, count: Value | None) -> Partial:
            leaves = [self.leaves(fold, row + self.pitch * n, count is None) for n in range(self.key.group)]
            for n, partial in enumerate(leaves):
                if count is not None:
                    leaves[n] = either(
                        self.registers.splat(count > n * merged), partial, self.trees[fold].identity
                    )
            return self.trees[fold].merged(leaves)

        def slots(fold: Fold, row: Value) -> Callable[[Value], list[Value]]:
            return lambda level: self.places("stack", fold, level * self.pitch + row)

        def flush(pushed: Value, row: Value) -> None:
            for fold in self.ordered:
                self.trees[fold].push(group(fold, row, None), pushed, slots(fold, row))

        def finish(row: Value) -> None:
            for fold in self.ordered:
                total = self.total(fold, size, functools.partial(group, fold, row), slots(fold, row))
                self.trees[fold].store(self.places("total", fold, row), total)

        self._each_register(start)
        self.walk(size, self._run, lambda pushed: self._each_register(functools.partial(flush, pushed)))
        self._each_register(finish)

    def _run(self, offsets: list[Value], done: Value, total: Value) -> None:
        merged, firsts = self.key.merged, list(map(operator.add, self.starts, offsets))
        with self.code.loop(0, total & -merged, merged) as step:
            self._steps(firsts, done, [(step + n, None) for n in range(merged)])
        if merged > 1:
            with self.code.when(total & merged - 1 > 0):
                rest = ((total & -merged) + n for n in range(merged - 1))
                self._steps(firsts, done, [(at_most(step, total - 1), step < total) for step in rest])

    def _steps(
        self, firsts: Sequence[Value], done: Value, steps: Sequence[tuple[Value, Value | None]]
    ) -> None:
        """Go across the strip at a few steps along the rows. One that may be absent says whether it is."""
        key, vectors = self.key, self.vectors
        starts = [
            [at + step * each[0] for at, each in zip(firsts, self.strides, strict=True)] for step, _ in steps
        ]
        _, bypasses = self.bypasses(starts[0], self.count)

        def visit(row: Value, count: Value | None) -> None:
            leaves: dict[Fold, list[Partial]] = {fold: [] for fold in self.phase.folds}
            for (step, present), own in zip(steps, starts, strict=True):
                if self.position == self.busiest:
                    self.prefetch(lambda n, own=own: self.access[n].at(own[n], row))  # type: ignore[misc]
                values, place = {n: self.row_value(vectors, n, row) for n in self.shared}, done + step
                self.elements(own, row, count, values, place, place * self.pitch + row, bypasses)
                for fold, found in leaves.items():
                    leaf = [values[n] for n in fold.leaves]
                    found.append(
                        leaf
                        if present is None
                        else either(vectors.splat(present), leaf, self.trees[fold].identity)
                    )
            slot = (done + steps[0][0]) // key.merged & key.group - 1
            for fold in self.ordered:
                self.put_leaves(fold, self.trees[fold].merged(leaves[fold]), slot * self.pitch + row)
            for fold in self.free:
                merger, where = self.trees[fold], self.places("total", fold, row)
                merger.store(where, functools.reduce(fold.combiner.extend, leaves[fold], merger.load(where)))

        self.each_row_vector(visit)
