"""Each lane is a row. The batch is a strip, which each step along the rows goes right across."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ....primitives.scalar.combiners import Partial, either
from ....primitives.scalar.expression import Value
from ....primitives.scalar.phases import Fold
from ..compiler import Target
from .kernel import Kernel, Visit
from .key import Folds


class Across(Folds):
    def source(self, target: Target) -> str:
        return _Across.source(self, target)


class _Across(Kernel):
    def each_row_vector(self, visit: Visit) -> None:
        if self.key.narrow:
            visit(self.count.like(0), self.count)
        else:
            self.each_vector(self.count, visit)

    def _each_register(self, visit: Callable[[Value], None]) -> None:
        with self.code.loop(0, self.batch if self.key.narrow else self.count, self.key.lanes) as row:
            visit(row)

    def run_pass(self) -> None:
        size = self.key.group

        def start(row: Value) -> None:
            for fold in self.free:
                self.trees[fold].store(self.places("total", fold, row), self.trees[fold].identity)

        def group(fold: Fold, row: Value, count: Value | None) -> Partial:
            leaves = [self.leaves(fold, row + self.pitch * n) for n in range(size)]
            if count is not None:
                present = (self.registers.splat(count > n) for n in range(size))
                leaves = [
                    either(*pair, self.trees[fold].identity) for pair in zip(present, leaves, strict=True)
                ]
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
        with self.code.loop(0, total) as step:
            triples = zip(self.starts, offsets, self.strides, strict=True)
            starts = [start + offset + step * strides[0] for start, offset, strides in triples]
            place = done + step
            _, bypasses = self.bypasses(starts, self.count)

            def visit(row: Value, count: Value | None) -> None:
                if self.position == self.busiest:
                    self.prefetch(lambda n: self.access[n].at(starts[n], row))
                values = {n: self.row_value(self.vectors, n, row) for n in self.shared}
                self.elements(starts, row, count, values, place, place * self.pitch + row, bypasses)
                for fold in self.ordered:
                    index = (place & self.key.group - 1) * self.pitch + row
                    self.put_leaves(fold, [values[leaf] for leaf in fold.leaves], index)
                for fold in self.free:
                    merger, where = self.trees[fold], self.places("total", fold, row)
                    merger.store(
                        where, fold.combiner.extend(merger.load(where), [values[n] for n in fold.leaves])
                    )

            self.each_row_vector(visit)
