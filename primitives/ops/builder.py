"""The builder, which owns a graph while operations add to it, and the basic class of its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ...memory.dtypes import DataType
from ...memory.errors import InvalidArguments
from ..graph.dataflow import Dataflow
from ..graph.node import InputSpec, Node, ValueInfo
from ..graph.promotion import as_number, scalar_type
from .tensor import Tensor


class GraphValue(Tensor):
    """A `Tensor` that stands for the value with the number `node` in a builder's dataflow."""

    def __init__(self, builder: GraphBuilder[Any], node: int) -> None:
        self.builder = builder
        self.node = node

    @property
    def info(self) -> ValueInfo:
        return self.builder.flow.infos[self.node]

    @property
    def min_compute_type(self) -> DataType | None:
        return self.builder.min_compute_type

    def add_node(self, node: Node, *operands: Any) -> Self:
        return self.builder.add(node, *operands)


class CompositeCall(NamedTuple):
    """A call of an operation that has a gradient of its own. See `gradients.with_gradient`."""

    operation: Callable[..., Any]
    rule: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: tuple[int | None, ...]  # the number of each result's value
    is_single: bool  # whether the operation returned one value, and not a list


_V = TypeVar("_V", bound=GraphValue)


class GraphBuilder(Generic[_V]):
    """A builder owns a dataflow, and makes an input of each constant that an operation uses.

    Without `min_compute_type`, each operation rounds or saturates to its own type. With it, results stay in
    a wide compute type until a type is asked for: integers have 64 bits, and floats are at least as
    wide as `min_compute_type`.
    """

    value_class: type[Any] = GraphValue  # the class of the values that it returns, which is `_V`

    def __init__(self, min_compute_type: DataType | None = None) -> None:
        self.min_compute_type = min_compute_type
        self.flow = Dataflow()
        self.composite_calls: list[CompositeCall] = []  # Only the reverse pass reads these.
        # The input for each constant, by the constant's `repr`, which tells 1 from 1.0 and 0.0 from -0.0.
        self._constants: dict[str, int] = {}

    def input(self, spec: InputSpec, name: str = "") -> _V:
        """Add an input: a tensor with this descriptor, or a number of this type."""
        return self.value_class(self, self.flow.input(spec, name))

    def add(self, node: Node, *operands: Any) -> _V:
        """Add a node, whose operands are values of this graph or constants, and return its value."""
        sources = [self.value_of(operand).node for operand in operands]
        return self.value_class(self, self.flow.add(node, *sources))

    def checked_value(self, value: object) -> _V:
        """Return a value, having checked that it belongs to this graph."""
        if not isinstance(value, GraphValue) or value.builder is not self:
            raise InvalidArguments(f"{value!r:.80} is not a value of this graph")
        return value  # type: ignore[return-value]

    def value_of(self, operand: Any) -> _V:
        """Return a value of this graph as it is, or the input that stands for a number."""
        if isinstance(operand, GraphValue):
            return self.checked_value(operand)
        number = as_number(operand)
        key = repr(number)
        if key not in self._constants:
            self._constants[key] = self._add_constant(number).node
        return self.value_class(self, self._constants[key])

    def _add_constant(self, number: float) -> _V:
        """Add the input of a new constant. A subclass also records the number, to pass it at each call."""
        return self.input(scalar_type(number), repr(number))
