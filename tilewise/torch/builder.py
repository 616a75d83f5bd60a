"""The builder with which rules add ATen operations to a dataflow, with PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..memory.dtypes import F32, F64, DataType
from ..primitives import ops
from ..primitives.graph.node import InputSpec
from ..primitives.ops import GraphBuilder, GraphValue, ResultOptions
from ..primitives.scalar.functions.catalogue import BINARY, UNARY


class AtenValue(GraphValue):
    """A value of the graph: a tensor, or a number that comes at run time."""

    @property
    def dtype(self) -> DataType:
        return self.info.compute_type


AtenOperand = AtenValue | float  # a value, or a constant
AtenRule = Callable[..., Any]  # see `rules.py`


class AtenTypes(NamedTuple):
    """The types of one operation, as PyTorch has inferred them."""

    result: DataType
    common: DataType  # the type that its operands are promoted to
    is_16_bit: bool = False  # whether it is arithmetic on 16-bit floats, though both types above may be f32


def widened(dtype: DataType) -> DataType:
    """Return the type in which PyTorch computes with `dtype`, which is f32 for the narrower floats."""
    return F32 if dtype.is_float and dtype is not F64 else dtype


def is_narrow_float(dtype: DataType) -> bool:
    return widened(dtype) is not dtype


class AtenBuilder(GraphBuilder[AtenValue]):
    """A builder whose methods promote their operands as PyTorch does, and then call `ops`.

    The inputs of its graph are `specs`, and then the constant numbers. `self.constants` lists those: first
    the ones that are given, and then any other that a rule uses.
    """

    value_class = AtenValue
    types: AtenTypes  # of the operation that is being translated

    def __init__(self, specs: Sequence[InputSpec], constants: Sequence[float] = ()) -> None:
        super().__init__()
        self.constants: list[float] = []
        for spec in specs:
            self.input(spec)
        for number in constants:
            self.value_of(number)

    def input_at(self, place: int) -> AtenValue:
        """Return one of the inputs, which are the first nodes of the graph."""
        return AtenValue(self, place)

    def _add_constant(self, number: float) -> AtenValue:
        self.constants.append(number)
        return super()._add_constant(number)

    def cast(self, operand: AtenOperand, dtype: DataType) -> AtenValue:
        return ops.cast(self.value_of(operand), dtype)

    def promoted(self, operand: AtenOperand, dtype: DataType) -> AtenValue:
        """Return an operand of arithmetic in `dtype`.

        A number, or a tensor of rank 0 and another type, is not rounded to a 16-bit `dtype`. As in PyTorch,
        it keeps the precision that the arithmetic is done in.
        """
        value = self.value_of(operand)
        if not dtype.is_float or value.ndim:
            return ops.cast(value, dtype)
        if value.info.is_scalar:
            return value
        return ops.cast(value, dtype if value.dtype is dtype else widened(dtype))

    def apply(self, name: str, *operands: AtenOperand, dtype: DataType | None = None) -> AtenValue:
        """Apply a function of the catalogue, in the operation's common type or else in `dtype`."""
        dtype = dtype or self.types.common
        function = (UNARY if len(operands) == 1 else BINARY)[name]
        convert = self.cast if function.result_type or function.depends_on_width else self.promoted
        values = [convert(operand, dtype) for operand in operands]
        wanted = ResultOptions(function.result_type or dtype)
        if len(values) == 1:
            return ops.unary(name, values[0], wanted=wanted)
        return ops.binary(name, *values, overflow=overflow_of(dtype), wanted=wanted)

    def apply_wide(self, name: str, *operands: AtenOperand) -> AtenValue:
        """Apply a function as an intermediate step, whose result is not rounded to 16 bits."""
        return self.apply(name, *operands, dtype=widened(self.types.common))

    def select(
        self, condition: AtenValue, a: AtenOperand, b: AtenOperand, dtype: DataType | None = None
    ) -> AtenValue:
        """Return `a` where a condition holds and `b` elsewhere, in the result's type or else in `dtype`."""
        dtype = dtype or self.types.result
        return ops.select(condition, self.cast(a, dtype), self.cast(b, dtype), wanted=ResultOptions(dtype))

    def broadcast(self, operand: AtenOperand, shape: Sequence[Any]) -> AtenValue:
        """Return an operand in the result's type, broadcast to a shape."""
        return ops.broadcast_to(self.cast(operand, self.types.result), shape)


def overflow_of(dtype: DataType) -> str:
    """Return the `overflow=` option that makes arithmetic in a type match PyTorch, whose integers wrap."""
    return "saturate" if dtype.is_float else "wrap"
