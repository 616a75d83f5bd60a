"""The nodes that write at positions which are known only at run time: the inverse of `lookups.py`.

A user's graph has a `Scatter`. Before planning, `planning/scatters.py` rewrites that in the other nodes here.
The *updates* are the elements that a lookup with the same indices would give: one for each index, and for
each position along the axes that are not indexed.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from ...memory.checks import checked_shape
from ...memory.dtypes import BOOL, S64, DataType
from ...memory.errors import InvalidArguments
from ...memory.tags import row_major
from ..scalar.accumulators import MAX_TERMS
from ..scalar.elements import Element, Source, stored
from ..scalar.expression import select
from ..scalar.program import NOWHERE
from .axes import broadcast
from .indexing import WHOLE, Domain, Index, RowKind, broadcast_map, loop_index
from .lookups import STRIDE_BIAS, Generated, Take, index_limits, index_on_axis
from .node import ComputeMode, Node, RangeLimit, Shape, ValueInfo


def index_shape_of(indices: Sequence[ValueInfo]) -> Shape:
    """Return the shape to which the indices of a scatter broadcast."""
    return broadcast([info.shape for info in indices])


class Scatter(Node):
    """Gives a tensor after some terms have been written into it. The inputs are (dst, src, *indices).

    `name` says how the terms of one element combine with it: "set", "sum", "wrapping_sum", "min" or "max".
    There are also "ordered_sum", "racing_sum" and "racing_set", which `ops.scatter_into` describes.
    `src` broadcasts to the updates. The other fields are those of the `Take` that would read the updates.
    """

    may_fuse_with_reduction = False

    name: str
    axes: tuple[int, ...]
    place: int
    from_end: bool = True
    checks: bool = True  # if false, an update whose index is out of range is left out

    @property
    def label(self) -> str:
        return f"scatter_{self.name}"

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        dst, src, *indices = inputs
        if dst.is_scalar:
            raise InvalidArguments("dst must be a tensor, not a number")
        if self.name == "wrapping_sum":
            into, term = dst.compute_type, src.compute_type
            if into.is_float or into is BOOL or term.is_float:
                raise InvalidArguments(f"only integers wrap, and this is a sum of {term} into {into}")
        shape = Take(self.axes, self.place).infer([dst, *indices]).shape
        extents = zip(reversed(src.shape), reversed(shape), strict=False)
        if len(src.shape) > len(shape) or any(given != wanted and given != 1 for given, wanted in extents):
            raise InvalidArguments(
                f"src has shape {src.shape}; expected {shape}, or one that broadcasts to it"
            )
        count = math.prod(index_shape_of(indices))
        if count > MAX_TERMS:
            raise InvalidArguments(f"there are {count} indices, which is over the limit of {MAX_TERMS}")
        return ValueInfo(dst.shape, dst.dtype, ComputeMode(dst.compute_type), dst.layout)


class IndexedWrite(Node):
    """Writes values into a base, by one kernel. The inputs are (base, *values, *indices).

    `merge` says what becomes of an element's bits: "set" replaces them, "add" adds to them as an integer
    that wraps, and "max" keeps the greater as an unsigned integer. Of equal indices, "set" keeps the last on
    a machine that writes in order, and any one of them elsewhere. "float_add" adds floats as they come.

    The domain is the updates. A row is those that may have the same target, so rows can run in parallel.
    Two axes of the base are optional, and `axes` and `place` do not count them:

    - With `copy_length`, the first axis has a copy of the rest for each run of so many indices along the
      dimension `copy_dim` of the updates. Those runs are then rows of their own.
    - With several values, the last axis has an element for each.
    """

    kind = "scatter"
    may_fuse_with_reduction = False

    merge: str
    axes: tuple[int, ...]
    place: int
    from_end: bool = True
    checks: bool = True
    copy_dim: int = 0
    copy_length: int | None = None

    @property
    def without_extents(self) -> Node:
        return IndexedWrite(self.merge, self.axes, 0, self.from_end)

    @property
    def base_axes(self) -> list[int]:
        """The axes of the base that are indexed."""
        return [axis + (0 if self.copy_length is None else 1) for axis in self.axes]

    def value_count(self, inputs: Sequence[object]) -> int:
        """Return how many of the node's inputs are values to write."""
        return len(inputs) - 1 - len(self.axes)

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        base, count = inputs[0], self.value_count(inputs)
        values, indices = inputs[1 : 1 + count], inputs[1 + count :]
        table_shape = base.shape[0 if self.copy_length is None else 1 : -1 if count > 1 else None]
        updates = Take(self.axes, self.place).infer([base._replace(shape=table_shape), *indices])
        result_map, *index_maps = updates.maps
        rank = len(updates.shape)

        index_dims = range(self.place, self.place + len(index_shape_of(indices)))
        block = [WHOLE if dim in index_dims else 1 for dim in range(rank)]
        if self.copy_length is not None:
            block[self.copy_dim] = self.copy_length
            result_map = (loop_index(self.copy_dim) // self.copy_length, *result_map)
        if count > 1:
            result_map = (*result_map, Index())
        value_maps = [broadcast_map(len(info.shape), rank) for info in values]
        return ValueInfo(
            base.shape,
            base.dtype,
            ComputeMode(base.compute_type),
            base.layout,
            maps=(broadcast_map(len(base.shape), len(base.shape)), *value_maps, *index_maps),
            domain=Domain.of(updates.shape, block, RowKind.SCATTER),
            result_map=result_map,
        )

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        if not self.checks:
            return ()
        extents = [inputs[0].shape[axis] for axis in self.base_axes]
        return index_limits(1 + self.value_count(inputs), self.axes, extents, self.from_end)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        """Return the distance of an update's target, from its indices and then a lookup's counters."""
        indices = inputs[: len(self.axes)]
        counters = [counter.as_element().value for counter in inputs[len(self.axes) :]]
        distances, range_tests = [], []
        for source, extent, biased_stride in zip(indices, counters[::2], counters[1::2], strict=True):
            index = index_on_axis(source.as_element().to(S64), extent, self.from_end)
            range_tests.append(index.ult(extent))
            distances.append(index * (biased_stride - STRIDE_BIAS))
        in_range = functools.reduce(operator.and_, range_tests)
        return stored(select(in_range, sum(distances[1:], distances[0]), NOWHERE), S64)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 5 * len(self.axes)


class Blank(Generated):
    """Gives a tensor of zeros to write into. If not `zeroed`, it may hold anything, and costs nothing."""

    kind = "scatter"

    shape: Shape
    dtype: DataType
    zeroed: bool = True

    @property
    def without_extents(self) -> Node:
        return Blank((), self.dtype)

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        layout = row_major(len(self.shape)).tag
        return ValueInfo(checked_shape(self.shape), self.dtype, ComputeMode(self.dtype), layout)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return stored(inputs[0].as_element().bits.like(0), S64)
