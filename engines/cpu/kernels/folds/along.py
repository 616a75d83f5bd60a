"""The fold step whose lanes lie along a row, so that a vector holds neighbouring elements of one row.

A pass folds each row of the batch down to one vector of partials. Those vectors are then merged together,
which leaves each row's result in a lane of its own.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence

from .....primitives.scalar.combiners import Partial, either, tree
from .....primitives.scalar.expression import Value, at_most
from .....primitives.scalar.phases import Fold
from ....codegen.llvm import Variable
from ...target import Target
from ..code import lanes_of
from ..lanes import first_lanes_mask, split_in_half
from .batch import VectorVisitor
from .key import FoldKey
from .trees import StackAddresses, get_partial, set_partial
from .writer import FoldWriter

_FRACTION_BITS = 16  # of the reciprocal with which a position is divided by the number of passes


class Along(FoldKey):
    """The key of a fold step whose lanes lie along a row."""

    across = False

    def source(self, target: Target) -> str:
        return _AlongWriter.source(self, target)


class _AlongWriter(FoldWriter):
    """Writes the step for an `Along` key. A batch has at most `tree_lanes` rows."""

    def prepare_tile(self) -> None:
        """Fill what may be read before it is written, since chance values might be slow subnormals.

        That is the vectors of the rows that a batch lacks, and the totals of the passes that may be skipped.
        """
        for fold, fold_tree in self.trees.items():
            first_absent = at_most(self.tile_rows, self.max_batch_rows)
            with self.code.loop(first_absent, self.code.number(self.key.tree_lanes)) as row:
                fold_tree.store(self._row_vector(fold, row), fold_tree.identity)
            if fold.guard is not None:
                fold_tree.store(self.partial_addresses("total", fold, 0), fold_tree.identity)

    def each_vector_of_rows(self, visit: VectorVisitor) -> None:
        visit(self.code.number(0), self.batch_rows)

    def emit_pass_loops(self) -> None:
        with self.code.loop(0, self.batch_rows) as row, self._if_row_needs_pass(row):
            for fold, partial in self._fold_row(row).items():
                self.trees[fold].store(self._row_vector(fold, row), partial)
        for fold in self.phase.folds:
            total = self._merge_rows(fold) if fold.guard is None else self._merge_rows_in_a_loop(fold)
            self.trees[fold].store(self.partial_addresses("total", fold, 0), total)

    def _row_vector(self, fold: Fold, row: Value | int) -> list[Value]:
        """Return the addresses of the vector of partials that a row leaves."""
        return self.partial_addresses("vector", fold, row * self.key.tree_lanes)

    def _stack(self, fold: Fold) -> StackAddresses:
        return lambda level: self.partial_addresses("stack", fold, level * self.key.tree_lanes)

    def _merge_rows(self, fold: Fold) -> Partial:
        """Merge the vector of each row of the batch into one lane."""
        fold_tree, rows = self.trees[fold], range(self.key.tree_lanes)
        return fold_tree.merge([fold_tree.load(self._row_vector(fold, row)) for row in rows])

    def _merge_rows_in_a_loop(self, fold: Fold) -> Partial:
        """Do as `_merge_rows` does in less code. The vectors are a queue, which each merged pair joins.

        With 4 lanes, vectors 0 and 1 give 4, vectors 2 and 3 give 5, and those two give the result, 6.
        """
        fold_tree, lanes = self.trees[fold], self.key.tree_lanes
        with self.code.loop(0, self.code.number(lanes - 1)) as pair:
            both = [fold_tree.load(self._row_vector(fold, 2 * pair + side)) for side in (0, 1)]
            fold_tree.store(self._row_vector(fold, lanes + pair), fold_tree.merge(both))
        return fold_tree.load(self._row_vector(fold, 2 * lanes - 2))

    def _if_row_needs_pass(self, row: Value) -> contextlib.AbstractContextManager[None]:
        """Return a block that a row skips unless it needs this pass."""
        guards = [self.load_row_value(self.code, guard, row) for guard in self.phase.guards]
        return self.code.when(functools.reduce(operator.or_, guards)) if guards else contextlib.nullcontext()

    def _fold_row(self, row: Value) -> dict[Fold, Partial]:
        """Take one row through this pass, and return a vector of partials for each fold."""
        vectors, group_size = self.vectors, self.key.group_vectors * self.key.lanes
        row_values = {n: vectors.splat(self.load_row_value(self.code, n, row)) for n in self.row_values}
        row_starts = self.offset_by_rows(self.batch_starts, row)
        accumulators = {
            fold: [Variable(vectors, value) for value in self._identity(fold)]
            for fold in self.unordered_folds
        }

        def visit_run(offsets: list[Value], done: Value, length: Value) -> None:
            starts = list(map(operator.add, row_starts, offsets))
            head, is_streaming = self.plan_streaming(starts, length)

            def visit(index: Value, count: Value | None) -> None:
                values, position = row_values.copy(), done + index
                if self.key.row_loops == 1:
                    self._prefetch_next_batch(row_starts, position)
                else:
                    self._prefetch_next_batch(starts, index)
                self.evaluate_vector(starts, index, count, values, position, row * self.pitch + position)
                self.store_outputs(starts, index, count, values, is_streaming)
                for fold in self.ordered_folds:
                    index_in_group = (done & (group_size - 1)) + index
                    self._add_to_group(fold, [values[n] for n in fold.leaves], index_in_group, count)
                for fold, accumulator in accumulators.items():
                    before = get_partial(accumulator)
                    after = fold.combiner.extend(before, [values[n] for n in fold.leaves])
                    set_partial(accumulator, self._select_first_lanes(count, after, before))

            self.each_vector(length, visit, head)

        def push_group(groups_before: Value) -> None:
            for fold in self.ordered_folds:
                self.trees[fold].push(self._merge_group(fold, None), groups_before, self._stack(fold))

        self.walk_row(group_size, visit_run, push_group)
        return self._finish_row(group_size, accumulators)

    def _finish_row(self, group_size: int, accumulators: dict[Fold, list[Variable]]) -> dict[Fold, Partial]:
        """Return each fold's partials for a row that has been walked, as one vector of `tree_lanes`."""
        partials = {}
        for fold in self.ordered_folds:
            merge_group = functools.partial(self._merge_group, fold)
            partials[fold] = self.finish_ordered_fold(fold, group_size, merge_group, self._stack(fold))
        for fold, accumulator in accumulators.items():
            partials[fold] = tree(fold.combiner.merge, self._split_for_tree(get_partial(accumulator)))
        return partials

    def _identity(self, fold: Fold) -> Partial:
        return fold.combiner.identity(self.vectors, fold.types)

    def _select_first_lanes(self, count: Value | None, first: Partial, rest: Partial) -> Partial:
        """Return `first` in the lanes of the first `count` elements, and `rest` in the others."""
        if count is None:
            return first
        return either(first_lanes_mask(self.vectors, count, self.lane_positions), first, rest)

    def _split_for_tree(self, partial: Partial) -> list[Partial]:
        """Cut a wide vector of partials into vectors of `tree_lanes`."""
        lanes = self.key.tree_lanes
        return [
            [self.code.slice_lanes(value, start, lanes) for value in partial]
            for start in range(0, lanes_of(partial[0]), lanes)
        ]

    def _prefetch_next_batch(self, starts: Sequence[Value], index: Value) -> None:
        """Write this pass's prefetches for the vector at an index.

        If a row is one run, the passes share out the next batch, so that memory never rests: with two, the
        first asks for the first half of each row. Otherwise the busiest pass asks for all of it.
        """
        if self.phase.guards:
            return
        usual = self.phases.usual_passes
        turn, sharers = usual.index(self.phase), len(usual)
        if usual[-1].outputs and not self.key.streaming_stores:  # Its cached stores keep memory busy.
            sharers -= 1
        if sharers <= 1 or self.key.row_loops > 1:
            if self.pass_number == self.busiest_pass:
                self.prefetch(starts, index)
        elif turn < sharers:
            reciprocal = -(-(1 << _FRACTION_BITS) // sharers)
            self.prefetch(starts, (self.length * turn + index) * reciprocal >> _FRACTION_BITS, sharers)

    def _add_to_group(self, fold: Fold, elements: Partial, index: Value, count: Value | None) -> None:
        """Merge a vector's elements into leaves, and store those for an element's `index` in the group."""
        leaves = elements
        if self.key.leaf_elements > 1:
            leaves = self._select_first_lanes(count, leaves, self._identity(fold))
            if self.key.evens_first:  # The two halves line up as the tree's first pairs.
                evens, odds = zip(*(split_in_half(self.code, value) for value in leaves), strict=True)
                leaves = fold.combiner.merge(evens, odds)
            leaves = self.trees[fold].merge(self._split_for_tree(leaves))
        self.store_leaves(fold, leaves, index // self.key.leaf_elements)

    def _merge_group(self, fold: Fold, count: Value | None) -> Partial:
        """Merge into one vector the leaves of `count` elements in the buffer, or of a full group."""
        fold_tree, lanes, leaf_elements = self.trees[fold], self.key.tree_lanes, self.key.leaf_elements
        partials = []
        for start in range(0, self.key.group_vectors * lanes, lanes):
            leaves = self.load_leaves(fold, start, group_is_full=count is None)
            if count is not None:
                leaf_count = (count + (leaf_elements - 1)) // leaf_elements
                present = first_lanes_mask(self.tree_vectors, leaf_count - start)
                leaves = either(present, leaves, fold_tree.identity)
            partials.append(leaves)
        return fold_tree.merge(partials)
