"""A graph that is being built, and its plain values."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

from ...memory.dtypes import DataType
from ...memory.errors import InvalidArguments
from ..graph.dataflow import Dataflow
from ..graph.node import Node, Spec, ValueInfo
from ..graph.promotion import as_number, scalar_type
from .tensor import Tensor


class GraphValue(Tensor):
    """The value that has the number `node` in a builder's dataflow."""

    def __init__(self, builder: GraphBuilder[Any], node: int) -> None:
        self.builder = builder
        self.node = node

    @property
    def info(self) -> ValueInfo:
        return self.builder.flow.infos[self.node]

    @property
    def carry(self) -> DataType | None:
        return self.builder.carry

    def add_node(self, node: Node, *operands: Any) -> Self:
        return self.builder.add(node, *operands)


_V = TypeVar("_V", bound=GraphValue)


class GraphBuilder(Generic[_V]):
    """A builder owns a dataflow, and makes an input of each constant that an operation uses.

    Without `carry`, each operation rounds or saturates to its own type. With it, results keep their range
    and precision until a type is asked for, and floats are at least that wide.
    """

    value_class: type[Any] = GraphValue

    def __init__(self, carry: DataType | None = None) -> None:
        self.carry = carry
        self.flow = Dataflow()
        # The node of each constant, by its `repr`, which tells 1 from 1.0 and 0.0 from -0.0.
        self._constants: dict[str, int] = {}

    def input(self, spec: Spec, name: str = "") -> _V:
        return self.value_class(self, self.flow.input(spec, name))

    def add(self, node: Node, *operands: Any) -> _V:
        sources = [self.value_of(operand).node for operand in operands]
        return self.value_class(self, self.flow.add(node, *sources))

    def own(self, value: Any) -> _V:
        """Return a value, having checked that it belongs to this graph."""
        if not isinstance(value, GraphValue) or value.builder is not self:
            raise InvalidArguments(f"{value!r:.80} is not a value of this graph")
        return value  # type: ignore[return-value]

    def value_of(self, operand: Any) -> _V:
        """Return a value of this graph as it is, or the input that stands for a number."""
        if isinstance(operand, GraphValue):
            return self.own(operand)
        number = as_number(operand)
        name = repr(number)
        if name not in self._constants:
            self._constants[name] = self._add_constant(number).node
        return self.value_class(self, self._constants[name])

    def _add_constant(self, number: float) -> _V:
        """Add the input of a new constant. A subclass also notes the number, which it must later pass."""
        return self.input(scalar_type(number), repr(number))
