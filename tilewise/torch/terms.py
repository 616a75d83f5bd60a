"""The values that ATen operations are translated on, and the steps that the translations share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..memory.dtypes import BOOL, F32, F64, DataType
from ..primitives.graph.casts import Truncate
from ..primitives.graph.checks import Demand
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import Info, Node, Shape, Spec
from ..primitives.graph.pointwise import BinaryFunction, Move, Pointwise, UnaryFunction, Where
from ..primitives.graph.promotion import scalar_type
from ..primitives.graph.views import Broadcast
from ..primitives.scalar.functions.catalogue import BINARY, UNARY


@dataclasses.dataclass(frozen=True)
class AtenValue:
    """A tensor, or a number that comes at run time."""

    node: int
    info: Info

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def ndim(self) -> int:
        return len(self.info.shape)

    @property
    def dtype(self) -> DataType:
        return self.info.held


AtenOperand = AtenValue | float


class AtenTypes(NamedTuple):
    """What PyTorch has found for one operation."""

    result: DataType
    common: DataType  # that its operands are promoted to
    narrow: bool = False  # it is arithmetic on 16-bit floats, though those two may be f32


def widened(dtype: DataType) -> DataType:
    """The type that PyTorch computes in."""
    return F32 if dtype.is_float and dtype is not F64 else dtype


class AtenBuilder:
    """Adds nodes to a dataflow.

    Its inputs are `specs` and then `constants`, which grows by any other number that is used.
    """

    types: AtenTypes  # of the operation that is being translated

    def __init__(self, specs: Sequence[Spec], constants: Sequence[float] = ()) -> None:
        self.flow, self.constants, self._numbers = Dataflow(), list[float](), dict[str, AtenValue]()
        self.inputs = [self._term(self.flow.input(spec)) for spec in specs]
        for number in constants:
            self.term(number)

    def _term(self, node: int) -> AtenValue:
        return AtenValue(node, self.flow.infos[node])

    def term(self, x: AtenOperand) -> AtenValue:
        if isinstance(x, AtenValue):
            return x
        if repr(x) not in self._numbers:
            self._numbers[repr(x)] = self._term(self.flow.input(scalar_type(x)))
            self.constants.append(x)
        return self._numbers[repr(x)]

    def add(self, node: Node, *operands: AtenOperand) -> AtenValue:
        return self._term(self.flow.add(node, *(self.term(x).node for x in operands)))

    def cast(self, operand: AtenOperand, dtype: DataType) -> AtenValue:
        """PyTorch's conversion, which truncates and wraps. A number becomes a tensor."""
        x = self.term(operand)
        if x.dtype is dtype and not x.info.is_scalar:
            return x
        if dtype.is_float or dtype is BOOL:
            return self.add(Move(dtype=dtype), x)
        if x.info.is_scalar and x.dtype.is_float:
            x = self.cast(x, F64)
        return self.add(Truncate(dtype=dtype), x)

    def promoted(self, operand: AtenOperand, dtype: DataType) -> AtenValue:
        """An operand of arithmetic, in which a number keeps the precision that it is computed in."""
        x = self.term(operand)
        if not dtype.is_float or x.ndim or (x.dtype is dtype and not x.info.is_scalar):
            return self.cast(x, dtype)
        return x if x.info.is_scalar else self.cast(x, widened(dtype))

    def apply(self, name: str, *operands: AtenOperand, dtype: DataType | None = None) -> AtenValue:
        """A function of the catalogue, in the operation's common type or else `dtype`."""
        dtype = dtype or self.types.common
        row = (UNARY if len(operands) == 1 else BINARY)[name]
        node: Pointwise = (
            UnaryFunction(name, given=(False, False))
            if len(operands) == 1
            else BinaryFunction(name, not dtype.is_float)
        )
        convert = self.cast if row.gives or row.own_type else self.promoted
        return self.add(
            dataclasses.replace(node, dtype=row.gives or dtype), *(convert(x, dtype) for x in operands)
        )

    def wide(self, name: str, *operands: AtenOperand) -> AtenValue:
        """A step within an operation, which is not rounded to 16 bits."""
        return self.apply(name, *operands, dtype=widened(self.types.common))

    def select(
        self, condition: AtenValue, a: AtenOperand, b: AtenOperand, dtype: DataType | None = None
    ) -> AtenValue:
        dtype = dtype or self.types.result
        return self.add(Where(dtype=dtype), condition, self.cast(a, dtype), self.cast(b, dtype))

    def spread(self, operand: AtenOperand, shape: Sequence[Any]) -> AtenValue:
        """In the operation's type, and broadcast."""
        return self.add(Broadcast(tuple(shape)), self.cast(operand, self.types.result))

    def demand(self, message: str, condition: AtenValue) -> None:
        """Raise on the CPU unless the condition holds throughout. On a GPU, eager PyTorch goes on."""
        self.add(Demand(message, on_gpus=False), condition)
