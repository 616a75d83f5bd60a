"""The value that the operations take and give."""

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
        raise NotImplementedError

    @property
    def carry(self) -> DataType | None:
        """The least type in which its graph holds floats between operations, or None if each one rounds."""
        return None

    @property
    def shape(self) -> Shape:
        """Its extents. A front end may note that they were read, so an operation asks only if it must."""
        return self.info.shape

    @property
    def ndim(self) -> int:
        return len(self.info.shape)

    def add_node(self, node: Node, *operands: Any) -> Self:
        """Add a node to this value's graph. Its operands are values of that graph, or constants."""
        raise NotImplementedError

    def add_view(self, node: Pointwise) -> Self:
        """Add a node that only shows this value in another way."""
        return self.add_node(dataclasses.replace(node, carry=self.carry) if self.carry else node, self)


T = TypeVar("T", bound=Tensor)


def first_tensor(*operands: T | float) -> T:
    """Return the first operand that is a value of a graph, and not a constant."""
    return next(operand for operand in operands if isinstance(operand, Tensor))
