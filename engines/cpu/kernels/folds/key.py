"""The key of a fold step's code, and the layout of that step's parameters and of its buffer."""

from __future__ import annotations

from typing import Any, NamedTuple

from .....primitives.scalar.expression import bits_of
from .....primitives.scalar.phases import Fold, phases_of
from .....primitives.scalar.program import Program
from .trees import STACK_LEVELS

# The step's parameters start with this header. Then come the extents of the loops along a row, and for each
# operand its stride between rows, its prefetch distance, and its strides along a row. The operands' slots
# are followed by three more: the number of the tile's first row, that of its piece, and the buffer.
(
    ROW_COUNT,  # the extent of the loop over rows that is cut into tiles
    TILE_ROWS,
    BATCH_ROWS,
    LENGTH,  # of a row, or of each piece if the rows are cut into pieces
    LAST_LENGTH,  # of the last piece
    PIECE_COUNT,
    ELEMENTS,  # `Rows.elements`
    SPAN,  # `Rows.span`
    ALIGNMENT_MASK,  # the bits that must be 0 in the address of a run for it to take streaming stores
    HEADER_WORDS,
) = range(10)
_COMPACT_GROUP = 2  # vectors

# The schedule sizes the buffer with integers, and the kernel finds its areas by the same code on `Value`s.
IntOrValue = Any
# An area of the buffer is named by its kind, an instruction, and for a fold one item of its partial:
#   "total"   the fold's result, for each row of the batch
#   "vector"  along, the vector of partials that each row of the batch leaves
#   "leaves"  the leaves of the group that is being collected
#   "stack"   the subtrees of the groups so far; see `FoldTree`
#   "row"     a row value, for each row of the batch
#   "kept"    a value of every element of the batch, which one pass keeps for a later one
AreaName = tuple[str, int] | tuple[str, int, int]


class FoldKey(NamedTuple):
    """All that a fold step's code depends on. The subclass, `Along` or `Across`, says how its lanes lie."""

    program: Program
    lane_strides: tuple[int | None, ...]  # of each operand; see `LaneAccess`
    row_loops: int  # the number of loops along a row
    lanes: int  # of the vectors that the program runs on
    tree_lanes: int  # of the vectors that go through a tree, and of those that hold row values
    leaf_elements: int  # the elements of a row that are merged in registers, to be one leaf in the buffer
    group_vectors: int  # the vectors of leaves that go through the tree at once
    many_groups: bool  # whether a row may be longer than one group
    fixed_length: int  # the length of a row, or 0 if that comes at run time
    evens_first: bool = False  # along, whether a vector holds its even elements and then its odd ones
    one_vector: bool = False  # across, whether all the rows fit in one vector
    kept: tuple[tuple[int, int], ...] = ()  # pairs of a kept value and the number of the pass that stores it
    prefetched: tuple[int, ...] = ()  # the operands to prefetch
    streaming_stores: bool = False  # whether the outputs may bypass the cache

    @property
    def across(self) -> bool:
        """Whether each lane is a row of its own."""
        raise NotImplementedError

    def compact(self) -> FoldKey:
        """Return the key that a guarded pass is written with. Its code is short, as it seldom runs."""
        vectors = self.group_vectors * self.leaf_elements
        return self._replace(
            lanes=self.tree_lanes,
            leaf_elements=1,
            evens_first=False,
            group_vectors=min(vectors, _COMPACT_GROUP),
            many_groups=self.many_groups or vectors > _COMPACT_GROUP,
            kept=(),
            prefetched=(),
        )

    def area_sizes(self, batch: IntOrValue, length: IntOrValue) -> dict[AreaName, IntOrValue]:
        """Return the bytes of each area of the buffer, in order, for `batch` rows of `length` elements."""
        phases, instructions = phases_of(self.program), self.program.code
        padded_batch = self.padded_batch(batch)
        sizes: dict[AreaName, IntOrValue] = {}
        for fold in phases.folds:
            for item, type in enumerate(fold.types):
                for kind, count in self._fold_area_counts(fold, padded_batch).items():
                    sizes[kind, fold.number, item] = count * stored_bytes(type)
        for phase in phases.passes:
            for n in (*phases.row_values(phase.roots), *phase.guards):
                sizes["row", n] = padded_batch * stored_bytes(instructions[n].type)
        for n, _ in self.kept:
            count = length * padded_batch if self.across else batch * self.padded_length(length)
            sizes["kept", n] = count * stored_bytes(instructions[n].type)
        return sizes

    def _fold_area_counts(self, fold: Fold, padded_batch: IntOrValue) -> dict[str, IntOrValue]:
        """Return the number of values in each kind of area that a fold has."""
        lanes, is_guarded = self.tree_lanes, fold.guard is not None
        # A guarded fold also queues the vectors that it merges from those of the rows.
        vectors = 2 * lanes if is_guarded else lanes
        counts = {"total": padded_batch, "vector": 0 if self.across else vectors * lanes}
        if fold.combiner.ordered:
            key = self.compact() if is_guarded else self
            levels = STACK_LEVELS if key.many_groups else 0
            if self.across:
                counts["leaves"] = key.group_vectors * padded_batch
                counts["stack"] = levels * padded_batch
            else:  # A short vector is stored whole, and so may reach past the end of the group.
                counts["leaves"] = (key.group_vectors + 1) * lanes
                counts["stack"] = levels * lanes
        return counts

    def padded_batch(self, batch: IntOrValue) -> IntOrValue:
        """Return the length of an array that has one value for each row of a batch.

        Across, a spare vector keeps such arrays out of each other's cache sets.
        """
        if not self.across:
            return self.tree_lanes
        return batch + (0 if self.one_vector else self.lanes)

    def padded_length(self, length: IntOrValue) -> IntOrValue:
        """Return the length of an array that keeps a value for each element of a row, along."""
        return (length // self.lanes + 2) * self.lanes


def stored_bytes(type: str) -> int:
    """Return the bytes that a value of a register type takes in the buffer. An i1 takes one."""
    return max(bits_of(type) // 8, 1)
