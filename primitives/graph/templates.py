"""The templates: nodes whose fields come from the shapes of other values, and are found anew for new shapes.

A gradient must have the shape of some value, though it reads none of that value's elements. A `Broadcast`
would store the extents, and so tie the graph to them. A `BroadcastLike` takes the value as a further input.
The dataflow puts a `Broadcast` in its place, and does so again whenever it is inferred from other inputs.

So the planner never meets a template, and does not count its further inputs as read.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.errors import InvalidArguments
from .node import Node, Template, ValueInfo
from .pointwise import Convert
from .reductions import Reduce
from .views import Broadcast, Reshape, Slice, SliceItem


class BroadcastLike(Template):
    """Broadcasts its first input to the shape of its second."""

    def resolve(self, inputs: Sequence[ValueInfo]) -> Node:
        like = inputs[1]
        return Broadcast(like.shape, layout=like.layout, min_compute_type=self.min_compute_type)


class ReshapeLike(Template):
    """Gives the elements of its first input, in row-major order, the shape of its second."""

    def resolve(self, inputs: Sequence[ValueInfo]) -> Node:
        return Reshape(inputs[1].shape, min_compute_type=self.min_compute_type)


class SumLike(Template):
    """Sums its first input over the axes along which its second would be broadcast to it.

    Each keeps an extent of 1. For the shapes (2, 3, 4) and (3, 1), the result has the shape (1, 3, 1).
    """

    def resolve(self, inputs: Sequence[ValueInfo]) -> Node:
        shape = inputs[0].shape
        like = (1,) * (len(shape) - len(inputs[1].shape)) + inputs[1].shape
        axes = tuple(dim for dim, extent in enumerate(shape) if like[dim] != extent)
        if not axes:
            return Convert(min_compute_type=self.min_compute_type)
        return Reduce("sum", axes, keepdims=True, min_compute_type=self.min_compute_type)


class CopyLike(Template):
    """Narrows its first input to the dtype of its second, whose layout it takes too."""

    def resolve(self, inputs: Sequence[ValueInfo]) -> Node:
        return Convert(dtype=inputs[1].dtype, layout=inputs[1].layout)


class AssertShapeLike(Template):
    """Gives its first input, which must have the shape of its second. `name` is for the error message."""

    name: str

    def resolve(self, inputs: Sequence[ValueInfo]) -> Node:
        actual, expected = inputs[0].shape, inputs[1].shape
        if actual != expected:
            raise InvalidArguments(f"{self.name} has shape {actual}, but the result has {expected}")
        return Convert(min_compute_type=self.min_compute_type)


class PartLike(Template):
    """Slices its first input where the source `position` lies in its second, which is a `Join`."""

    axis: int  # not negative
    position: int

    def resolve(self, inputs: Sequence[ValueInfo]) -> Node:
        start, *stop = (-at[self.axis].start for at in inputs[1].maps[self.position : self.position + 2])
        key = (*[SliceItem()] * self.axis, SliceItem(start, *stop))
        return Slice(key, min_compute_type=self.min_compute_type)
