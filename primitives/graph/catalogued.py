"""The nodes that apply a function of the catalogue to each element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from ...memory.dtypes import BOOL, F32, S8, S32, S64, DataType
from ...memory.errors import InvalidArguments
from ..scalar.elements import Element, Source, boolean, floating, stored
from ..scalar.expression import Value, select
from ..scalar.functions.catalogue import BINARY, UNARY, Function
from .node import ComputeMode, ValueInfo
from .pointwise import Pointwise, broadcasting
from .promotion import result_type


class CatalogueNode(Pointwise):
    """A row of the catalogue."""

    table: ClassVar[Mapping[str, Function]]
    name: str

    @property
    def row(self) -> Function:
        return self.table[self.name]

    @property
    def label(self) -> str:
        return self.name

    @property
    def narrows(self) -> bool:
        return self.row.own_type or self.row.gives is not None

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        for info in inputs if self.row.integers_only else inputs[1:] if self.row.counts else ():
            if info.dtype.is_float or info.compute_type.is_float:
                wanted = "integers and bool" if self.row.integers_only else "an integer as its second operand"
                found = (
                    "a Python float"
                    if info.is_scalar
                    else info.dtype
                    if info.dtype.is_float
                    else info.compute_type
                )
                raise InvalidArguments(f"{self.name} takes {wanted}, not {found}")
        if self.row.integers_only and self.dtype and self.dtype.is_float:
            raise InvalidArguments(f"{self.name} gives an integer or bool, not {self.dtype}")
        return super().infer(inputs)

    def _type(self, sources: Sequence[ValueInfo]) -> DataType:
        dtype = self.row.gives or result_type(sources)
        return dtype if self.row.gives or dtype.is_float or self._is_exact(dtype, [dtype]) else F32


def _element(result: Value) -> Element:
    """What a floating form gave."""
    return (
        boolean(result)
        if result.type == "i1"
        else stored(result, S32)
        if result.type == "i32"
        else floating(result)
    )


class UnaryFunction(CatalogueNode):
    table = UNARY

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return self.row.whole is not None and not dtype.is_float and not held[0].is_float

    def _reals(self, mode: ComputeMode, values: Sequence[Source]) -> list[Value | float]:
        pairs = zip(self._parameters(values), self.row.defaults, strict=False)
        return [default if value is None else value.real(mode.real) for value, default in pairs]

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        row, (x, *given) = self.row, inputs
        if row.typed is not None:
            return row.typed(mode.result, mode.real, x)
        real = row.real and _element(row.real(x.real(mode.real), *self._reals(mode, given)))
        if mode.exact and row.whole is not None:
            return row.whole(x.exact(), mode.result, real, *self._parameters(given)[: len(row.defaults)])
        assert real is not None
        return real


class UnaryGradient(UnaryFunction):
    """A gradient times the slope of a function, at its source or its result."""

    from_dst: bool

    @property
    def label(self) -> str:
        return f"{self.name}_backward"

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return False

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        row, (gradient, x, *given) = self.row, inputs
        slope, point = row.slope_from_dst if self.from_dst else row.slope, x.real(mode.real)
        assert slope is not None
        product = gradient.real(mode.real) * slope(point, *self._reals(mode, given))
        return floating(select(point.is_nan(), point, product))


class BinaryFunction(CatalogueNode):
    table = BINARY
    wrap: bool = False
    _geometry = broadcasting

    @property
    def narrows(self) -> bool:
        return self.wrap or super().narrows

    @property
    def wraps(self) -> bool:
        return self.wrap

    def _type(self, sources: Sequence[ValueInfo]) -> DataType:
        dtype = super()._type(sources)
        return S8 if dtype is BOOL and self.row.counts else dtype  # a shift of bools is a number, as in NumPy

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return self.row.whole is not None and super()._is_exact(self.row.gives or dtype, held)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        row, (a, b) = self.row, inputs
        if mode.exact and row.whole is not None:
            whole = S64 if mode.result.is_float else mode.result
            return row.whole(a.exact(), b.exact(), whole, self.wrap and whole is not BOOL)
        if row.typed is not None:
            return row.typed(mode.result, mode.real, a, b)
        assert row.real is not None
        return _element(row.real(a.real(mode.real), b.real(mode.real)))
