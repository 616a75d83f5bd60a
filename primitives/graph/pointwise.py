"""Nodes whose every element comes from one element of each input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

from ...memory.desc import checked_shape
from ...memory.dtypes import F32, F64, S64, U64, DataType
from ...memory.errors import InvalidArguments
from ...memory.tags import parse_layout, row_major
from ..scalar import arithmetic
from ..scalar.elements import Element, Source, choose, floating
from .axes import broadcast
from .indexing import IndexMap, aligned
from .node import ComputeMode, Node, Shape, ValueInfo
from .promotion import result_type

ShapeAndMaps = tuple[Shape, Sequence[IndexMap]]


class Pointwise(Node):
    """By default its inputs are sources of one shape, followed by parameters of rank 0."""

    moves: ClassVar[bool] = False  # it only picks one of its sources' elements
    _: KW_ONLY
    given: tuple[bool, ...] = ()  # which parameters are present: alpha and beta, or each term's scale
    dtype: DataType | None = None
    layout: str | None = None
    carry: DataType | None = None  # if set, the value is not narrowed, and floats are at least this wide

    @property
    def narrows(self) -> bool:
        """Whether the value has just its own type, even where others are carried."""
        return False

    @property
    def wraps(self) -> bool:
        """Whether an integer result that does not fit its type wraps, rather than saturates."""
        return False

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        (shape, maps), sources = self._geometry(inputs), self._sources(inputs)
        dtype = self.dtype or self._type(sources)
        if self.layout is not None:
            layout = parse_layout(self.layout, len(shape)).tag
        else:
            layout = self._layout(shape, sources) or row_major(len(shape)).tag
        held = [info.compute_type for info in (sources if self.moves else inputs)]
        exact = self._is_exact(dtype, held)
        if self.carry is None or self.narrows:
            result = dtype
        elif self.moves and len(set(held)) == 1 and not any(info.is_scalar for info in sources):
            result = held[0]
        elif exact:
            result = arithmetic.accumulator(dtype if U64 in held else S64)
        else:
            result = F64 if F64 in (self.carry, dtype, *held) else F32
        mode = ComputeMode(result, "f64" if F64 in (result, self.carry, *held) else "f32", exact)
        return ValueInfo(checked_shape(shape), dtype, mode, layout, tuple(maps))

    def _sources(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        """Those that decide the type and the layout."""
        return inputs[: len(inputs) - sum(self.given)]

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape, count = inputs[0].shape, len(self._sources(inputs))
        for index, info in enumerate(inputs):
            if index < count and info.shape != shape:
                raise InvalidArguments(f"the sources must have one shape, not {shape} and {info.shape}")
            if index >= count and info.shape:
                raise InvalidArguments(
                    f"alpha, beta and a sum's scales are numbers, not of shape {info.shape}"
                )
        return shape, [aligned(len(info.shape), len(shape)) for info in inputs]

    def _type(self, sources: Sequence[ValueInfo]) -> DataType:
        return result_type(sources)

    def _layout(self, shape: Shape, sources: Sequence[ValueInfo]) -> str | None:
        return next((info.layout for info in sources if not info.is_scalar and info.shape == shape), None)

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return not any(each.is_float for each in (dtype, *held))

    def _parameters(self, values: Sequence[Source]) -> list[Source | None]:
        remaining = iter(values)
        return [next(remaining) if present else None for present in self.given]


def broadcasting(self: Pointwise, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
    shape = broadcast([info.shape for info in inputs])
    return shape, [aligned(len(info.shape), len(shape)) for info in inputs]


class Convert(Pointwise):
    kind, moves = "reorder", True

    @property
    def lowered(self) -> Node:
        return _MOVE

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return inputs[0].to(mode.result)


_MOVE = Convert()


class Where(Pointwise):
    kind, moves = "select", True
    _geometry = broadcasting

    def _sources(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[1:]

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        condition, a, b = inputs
        return choose(condition.truth(), a, b, mode.result)


class WeightedSum(Pointwise):
    kind = "sum"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        terms = list(zip(inputs, self._parameters(inputs[len(self.given) :]), strict=False))
        if mode.exact:
            return arithmetic.exact_sum(
                [(x.exact(), None if s is None else s.exact()) for x, s in terms], mode.result
            )
        values = [x.real(mode.real) if s is None else x.real(mode.real) * s.real(mode.real) for x, s in terms]
        return floating(sum(values[1:], values[0]))
