"""The views that only gradients need. In their examples, i and j are the view's own indices."""

from __future__ import annotations

from .indexing import Index, IndexMap, block_map, broadcast_map, full_block, loop_index
from .node import Shape
from .views import ViewNode


class BlockBroadcast(ViewNode):
    """Gives each element of a tensor of `shape` the value that x has for its block.

    With the block (32,) and the shape (4, 70), x has the shape (4, 3), and is read at `(i, j // 32)`.
    """

    kind = "broadcast"
    block: tuple[int, ...]
    shape: Shape

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        return self.shape, block_map(full_block(self.block, self.shape))


class AntiDiagonals(ViewNode):
    """Gives the whole anti-diagonals that run across `axis` and the last axis of x, along the last axis.

    An x of shape (12, 3) gives the shape (10, 3), and is read at `(i + 2 - j, j)`.
    """

    kind = "diagonals"
    axis: int  # not negative

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        rank, reach = len(source_shape), source_shape[-1] - 1
        shape, index_map = list(source_shape), list(broadcast_map(rank, rank))
        shape[self.axis] -= reach
        index_map[self.axis] += loop_index(rank - 1) * -1 + reach
        return tuple(shape), tuple(index_map)


class LastElement(ViewNode):
    """Gives the last element of a vector. That of an `Iota` is a count which no program holds as a constant.

    A kernel that reduces cannot compute that. It then stores this one element, and not the whole vector.
    """

    kind = "count"
    may_fuse_with_reduction = False

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        return (), (Index(source_shape[0] - 1),)
