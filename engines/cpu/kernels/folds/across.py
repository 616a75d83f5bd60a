"""The fold step whose lanes lie across the rows, so that each lane is a row of its own.

A batch is then a "strip" of neighbouring rows, like some columns of a matrix that is summed down its columns.
At each position along the rows, a pass sweeps right across the strip.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence

from .....primitives.scalar.combiners import Partial, either
from .....primitives.scalar.expression import Value, at_most
from .....primitives.scalar.phases import Fold
from ...target import Target
from .batch import VectorVisitor
from .key import FoldKey
from .trees import StackAddresses
from .writer import FoldWriter

# The index of a position within a run, and whether the run has that position, or None if it surely does.
_RunPosition = tuple[Value, Value | None]


class Across(FoldKey):
    """The key of a fold step in which each lane is a row."""

    across = True

    def source(self, target: Target) -> str:
        return _AcrossWriter.source(self, target)


class _AcrossWriter(FoldWriter):
    """Writes the step for an `Across` key. All partials are in the buffer, since a strip is many vectors."""

    def each_vector_of_rows(self, visit: VectorVisitor) -> None:
        if self.key.one_vector:
            visit(self.code.number(0), self.batch_rows)
        else:
            self.each_vector(self.batch_rows, visit)

    def _whole_vectors(self) -> contextlib.AbstractContextManager[Value]:
        """Return a loop over the first row of each vector, for work in the buffer, which needs no masks."""
        rows = self.max_batch_rows if self.key.one_vector else self.batch_rows
        return self.code.loop(0, rows, self.key.lanes)

    def emit_pass_loops(self) -> None:
        group_size = self.key.group_vectors * self.key.leaf_elements
        with self._whole_vectors() as row:
            for fold in self.unordered_folds:
                self.trees[fold].store(self.partial_addresses("total", fold, row), self.trees[fold].identity)
        self.walk_row(group_size, self._visit_run, self._push_group)
        with self._whole_vectors() as row:
            for fold in self.ordered_folds:
                merge_group = functools.partial(self._merge_group, fold, row)
                total = self.finish_ordered_fold(fold, group_size, merge_group, self._stack(fold, row))
                self.trees[fold].store(self.partial_addresses("total", fold, row), total)

    def _stack(self, fold: Fold, row: Value) -> StackAddresses:
        return lambda level: self.partial_addresses("stack", fold, level * self.pitch + row)

    def _merge_group(self, fold: Fold, row: Value, count: Value | None) -> Partial:
        """For one vector of rows, merge the leaves of `count` elements in the buffer, or of a full group."""
        fold_tree = self.trees[fold]
        leaves = [
            self.load_leaves(fold, row + self.pitch * n, group_is_full=count is None)
            for n in range(self.key.group_vectors)
        ]
        if count is not None:
            for n, leaf in enumerate(leaves):
                present = self.tree_vectors.splat(count > n * self.key.leaf_elements)
                leaves[n] = either(present, leaf, fold_tree.identity)
        return fold_tree.merge(leaves)

    def _push_group(self, groups_before: Value) -> None:
        with self._whole_vectors() as row:
            for fold in self.ordered_folds:
                group = self._merge_group(fold, row, None)
                self.trees[fold].push(group, groups_before, self._stack(fold, row))

    def _visit_run(self, offsets: list[Value], done: Value, length: Value) -> None:
        """Sweep the strip once for each `leaf_elements` positions of a run."""
        at_once = self.key.leaf_elements
        run_starts = list(map(operator.add, self.batch_starts, offsets))
        with self.code.loop(0, length & -at_once, at_once) as index:
            self._sweep(run_starts, done, [(index + n, None) for n in range(at_once)])
        if at_once > 1:
            with self.code.when((length & (at_once - 1)) > 0):
                remainder: list[_RunPosition] = []
                for n in range(at_once - 1):  # An absent position reads the last one again.
                    index = (length & -at_once) + n
                    remainder.append((at_most(index, length - 1), index < length))
                self._sweep(run_starts, done, remainder)

    def _sweep(self, run_starts: Sequence[Value], done: Value, positions: Sequence[_RunPosition]) -> None:
        """Go across the strip at the positions that make one leaf. `done` elements come before the run."""
        vectors = self.vectors

        def starts_at(index: Value) -> list[Value]:
            return [start + index * self.strides_along[n][0] for n, start in enumerate(run_starts)]

        position_starts = [starts_at(index) for index, _ in positions]
        _, is_streaming = self.plan_streaming(position_starts[0], self.batch_rows)

        def visit(row: Value, count: Value | None) -> None:
            elements: dict[Fold, list[Partial]] = {fold: [] for fold in self.phase.folds}
            for (index, present), starts in zip(positions, position_starts, strict=True):
                if self.pass_number == self.busiest_pass:
                    self.prefetch(starts, row)
                values = {n: self.load_row_value(vectors, n, row) for n in self.row_values}
                position = done + index
                self.evaluate_vector(starts, row, count, values, position, position * self.pitch + row)
                self.store_outputs(starts, row, count, values, is_streaming)
                for fold in self.phase.folds:
                    element = [values[n] for n in fold.leaves]
                    if present is not None:
                        element = either(vectors.splat(present), element, self.trees[fold].identity)
                    elements[fold].append(element)
            first_index, _ = positions[0]
            self._fold_elements(elements, done + first_index, row)

        self.each_vector_of_rows(visit)

    def _fold_elements(self, elements: dict[Fold, list[Partial]], position: Value, row: Value) -> None:
        """Merge a vector of rows' elements, which start at `position`, into a leaf or into the total."""
        leaf_number = (position // self.key.leaf_elements) & (self.key.group_vectors - 1)
        for fold in self.ordered_folds:
            self.store_leaves(fold, self.trees[fold].merge(elements[fold]), leaf_number * self.pitch + row)
        for fold in self.unordered_folds:
            fold_tree, addresses = self.trees[fold], self.partial_addresses("total", fold, row)
            total: Partial = fold_tree.load(addresses)
            for element in elements[fold]:
                total = fold.combiner.extend(total, element)
            fold_tree.store(addresses, total)
