"""The graph that ATen operations are translated into, and PyTorch's rules for the types of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..memory.dtypes import F32, F64, DataType
from ..primitives import ops
from ..primitives.graph.node import Spec
from ..primitives.ops import GraphBuilder, GraphValue, ResultOptions
from ..primitives.scalar.functions.catalogue import BINARY, UNARY


class AtenValue(GraphValue):
    """A tensor, or a number that comes at run time."""

    @property
    def dtype(self) -> DataType:
        return self.info.compute_type


AtenOperand = AtenValue | float


class AtenTypes(NamedTuple):
    """The types that PyTorch has found for one operation."""

    result: DataType
    common: DataType  # that its operands are promoted to
    narrow: bool = False  # it is arithmetic on 16-bit floats, though those two may be f32


def widened(dtype: DataType) -> DataType:
    """Return the type that PyTorch computes in."""
    return F32 if dtype.is_float and dtype is not F64 else dtype


class AtenBuilder(GraphBuilder[AtenValue]):
    """A builder whose methods promote their operands as PyTorch does, and then call `ops`.

    Its inputs are `specs` and then `constants`, which grows by any other number that is used.
    """

    value_class = AtenValue
    types: AtenTypes  # of the operation that is being translated

    def __init__(self, specs: Sequence[Spec], constants: Sequence[float] = ()) -> None:
        super().__init__()
        self.constants: list[float] = []
        for spec in specs:
            self.input(spec)
        for number in constants:
            self.value_of(number)

    def input_at(self, place: int) -> AtenValue:
        return AtenValue(self, place)

    def _add_constant(self, number: float) -> AtenValue:
        self.constants.append(number)
        return super()._add_constant(number)

    def cast(self, operand: AtenOperand, dtype: DataType) -> AtenValue:
        return ops.cast(self.value_of(operand), dtype)

    def promoted(self, operand: AtenOperand, dtype: DataType) -> AtenValue:
        """Return an operand of arithmetic. A number keeps the precision that it is computed in."""
        x = self.value_of(operand)
        if not dtype.is_float or x.ndim or (x.dtype is dtype and not x.info.is_scalar):
            return ops.cast(x, dtype)
        return x if x.info.is_scalar else ops.cast(x, widened(dtype))

    def apply(self, name: str, *operands: AtenOperand, dtype: DataType | None = None) -> AtenValue:
        """Apply a function of the catalogue, in the operation's common type or else in `dtype`."""
        dtype = dtype or self.types.common
        row = (UNARY if len(operands) == 1 else BINARY)[name]
        convert = self.cast if row.gives or row.own_type else self.promoted
        values, wanted = [convert(x, dtype) for x in operands], ResultOptions(row.gives or dtype)
        if len(values) == 1:
            return ops.unary(name, values[0], wanted=wanted)
        return ops.binary(name, *values, overflow=overflow_of(dtype), wanted=wanted)

    def wide(self, name: str, *operands: AtenOperand) -> AtenValue:
        """Apply a function as a step within an operation, which is not rounded to 16 bits."""
        return self.apply(name, *operands, dtype=widened(self.types.common))

    def select(
        self, condition: AtenValue, a: AtenOperand, b: AtenOperand, dtype: DataType | None = None
    ) -> AtenValue:
        dtype = dtype or self.types.result
        return ops.select(condition, self.cast(a, dtype), self.cast(b, dtype), wanted=ResultOptions(dtype))

    def spread(self, operand: AtenOperand, shape: Sequence[Any]) -> AtenValue:
        """Return an operand in the operation's type, and broadcast to a shape."""
        return ops.broadcast_to(self.cast(operand, self.types.result), shape)


def overflow_of(dtype: DataType) -> str:
    """Return the option with which arithmetic in a type is PyTorch's, whose integers wrap."""
    return "saturate" if dtype.is_float else "wrap"
