"""The base class of the values that operations take and return."""

from __future__ import annotations

import dataclasses
from typing import Any, Self, TypeVar

from ...memory.dtypes import DataType
from ..graph.node import Node, Shape, ValueInfo
from ..graph.pointwise import Pointwise


class Tensor:
    """A value of a graph that is being built. It is a tensor, or a number that is passed at run time.

    Each front end has a subclass, which gives it the operators and attributes of that front end.
    """

    @property
    def info(self) -> ValueInfo:
        """The shape, the types and the layout that were inferred for the value."""
        raise NotImplementedError

    @property
    def min_compute_type(self) -> DataType | None:
        """The graph's least compute type for floats, or None if each operation narrows its result."""
        return None

    @property
    def shape(self) -> Shape:
        """The extents.

        A front end may record that they were read, and then trace again for each new shape. So an operation
        asks for them only if it must.
        """
        return self.info.shape

    @property
    def ndim(self) -> int:
        return len(self.info.shape)

    def add_node(self, node: Node, *operands: Any) -> Self:
        """Add a node to this value's graph. Its operands are values of that graph, or constants."""
        raise NotImplementedError

    def add_view(self, node: Pointwise) -> Self:
        """Add a node that is a view of this value. If the graph does not narrow, neither does the view."""
        if self.min_compute_type:
            node = dataclasses.replace(node, min_compute_type=self.min_compute_type)
        return self.add_node(node, self)


T = TypeVar("T", bound=Tensor)


def first_tensor(*operands: T | float) -> T:
    """Return the first operand that is a value of a graph, and not a constant."""
    return next(operand for operand in operands if isinstance(operand, Tensor))
