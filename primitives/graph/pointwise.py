"""Nodes whose every element comes from one element of each input."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

from ...memory.desc import checked_shape, integer
from ...memory.dtypes import BOOL, E8M0, F4_E2M1, F8_E4M3, F32, F64, S8, S32, S64, U64, DataType
from ...memory.errors import InvalidArguments
from ...memory.tags import parse_layout, row_major
from ..scalar import arithmetic
from ..scalar.elements import Element, Source, boolean, choose, floating, largest_finite, stored
from ..scalar.expression import Value, at_least, at_most, select
from ..scalar.functions.catalogue import BINARY, UNARY, Function
from .dataflow import Dataflow
from .indexing import Index, IndexMap, aligned, along, block_counts, block_map, full_block
from .node import Info, Mode, Node, Shape
from .promotion import result_type

ShapeAndMaps = tuple[Shape, Sequence[IndexMap]]
_SUM_TERMS = 8  # in one node; the partition puts several nodes in a kernel


def checked_axis(axis: object, rank: int) -> int:
    index = integer(axis, "axis")
    if not -rank <= index < rank:
        raise InvalidArguments(f"axis {index} is out of range for rank {rank}")
    return index % rank


def broadcast(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, extent in enumerate(shape, len(result) - len(shape)):
            if extent != 1 and result[dim] not in (1, extent):
                raise InvalidArguments(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
            result[dim] = result[dim] if extent == 1 else extent
    return tuple(result)


@dataclass(frozen=True)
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

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> tuple[Pointwise, Sequence[int]]:
        """The last node that this one stands for, and its inputs. Any before it are added to `flow`."""
        return self, inputs

    def infer(self, inputs: Sequence[Info]) -> Info:
        (shape, maps), sources = self._geometry(inputs), self._sources(inputs)
        dtype = self.dtype or self._type(sources)
        if self.layout is not None:
            layout = parse_layout(self.layout, len(shape)).tag
        else:
            layout = self._layout(shape, sources) or row_major(len(shape)).tag
        held = [info.held for info in (sources if self.moves else inputs)]
        exact = self._is_exact(dtype, held)
        if self.carry is None or self.narrows:
            result = dtype
        elif self.moves and len(set(held)) == 1 and not any(info.is_scalar for info in sources):
            result = held[0]
        elif exact:
            result = arithmetic.accumulator(dtype if U64 in held else S64)
        else:
            result = F64 if F64 in (self.carry, dtype, *held) else F32
        mode = Mode(result, "f64" if F64 in (result, self.carry, *held) else "f32", exact)
        return Info(checked_shape(shape), dtype, mode, layout, tuple(maps))

    def _sources(self, inputs: Sequence[Info]) -> Sequence[Info]:
        """Those that decide the type and the layout."""
        return inputs[: len(inputs) - sum(self.given)]

    def _geometry(self, inputs: Sequence[Info]) -> ShapeAndMaps:
        shape, count = inputs[0].shape, len(self._sources(inputs))
        for index, info in enumerate(inputs):
            if index < count and info.shape != shape:
                raise InvalidArguments(f"the sources must have one shape, not {shape} and {info.shape}")
            if index >= count and info.shape:
                raise InvalidArguments(
                    f"alpha, beta and a sum's scales are numbers, not of shape {info.shape}"
                )
        return shape, [aligned(len(info.shape), len(shape)) for info in inputs]

    def _type(self, sources: Sequence[Info]) -> DataType:
        return result_type(sources)

    def _layout(self, shape: Shape, sources: Sequence[Info]) -> str | None:
        return next((info.layout for info in sources if not info.is_scalar and info.shape == shape), None)

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return not any(each.is_float for each in (dtype, *held))

    def _parameters(self, values: Sequence[Source]) -> list[Source | None]:
        remaining = iter(values)
        return [next(remaining) if present else None for present in self.given]


def broadcasting(self: Pointwise, inputs: Sequence[Info]) -> ShapeAndMaps:
    shape = broadcast([info.shape for info in inputs])
    return shape, [aligned(len(info.shape), len(shape)) for info in inputs]


@dataclass(frozen=True)
class Move(Pointwise):
    kind, moves = "reorder", True

    @property
    def lowered(self) -> Node:
        return _MOVE

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        return inputs[0].to(mode.result)


_MOVE = Move()


@dataclass(frozen=True)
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

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> tuple[Pointwise, Sequence[int]]:
        """A carried bool may be any integer, but has just one bit to give."""
        if self.row.integers_only:
            carried = [flow.infos[n].dtype is BOOL and flow.infos[n].held is not BOOL for n in inputs]
            inputs = [flow.add(Move(dtype=BOOL), n) if c else n for n, c in zip(inputs, carried, strict=True)]
        return self, inputs

    def infer(self, inputs: Sequence[Info]) -> Info:
        for info in inputs if self.row.integers_only else inputs[1:] if self.row.counts else ():
            if info.dtype.is_float or info.held.is_float:
                wanted = "integers and bool" if self.row.integers_only else "an integer as its second operand"
                found = (
                    "a Python float" if info.is_scalar else info.dtype if info.dtype.is_float else info.held
                )
                raise InvalidArguments(f"{self.name} takes {wanted}, not {found}")
        if self.row.integers_only and self.dtype and self.dtype.is_float:
            raise InvalidArguments(f"{self.name} gives an integer or bool, not {self.dtype}")
        return super().infer(inputs)

    def _type(self, sources: Sequence[Info]) -> DataType:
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


@dataclass(frozen=True)
class UnaryFunction(CatalogueNode):
    table = UNARY

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> tuple[Pointwise, Sequence[int]]:
        """Bits are inverted within the operand's type, whichever is asked for."""
        node, inputs = super().spelled_out(flow, inputs, dtype, carry)
        if self.row.integers_only and self.row.own_type and dtype and not dtype.is_float:
            return Move(), [flow.add(replace(node, dtype=None), *inputs)]
        return node, inputs

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return self.row.whole is not None and not dtype.is_float and not held[0].is_float

    def _reals(self, mode: Mode, values: Sequence[Source]) -> list[Value | float]:
        pairs = zip(self._parameters(values), self.row.defaults, strict=False)
        return [default if value is None else value.real(mode.real) for value, default in pairs]

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        row, (x, *given) = self.row, inputs
        if row.typed is not None:
            return row.typed(mode.result, mode.real, x)
        real = row.real and _element(row.real(x.real(mode.real), *self._reals(mode, given)))
        if mode.exact and row.whole is not None:
            return row.whole(x.exact(), mode.result, real, *self._parameters(given)[: len(row.defaults)])
        assert real is not None
        return real


@dataclass(frozen=True)
class UnaryGradient(UnaryFunction):
    """A gradient times the slope of a function, at its source or its result."""

    from_dst: bool

    @property
    def label(self) -> str:
        return f"{self.name}_backward"

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return False

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        row, (gradient, x, *given) = self.row, inputs
        slope, point = row.slope_from_dst if self.from_dst else row.slope, x.real(mode.real)
        assert slope is not None
        product = gradient.real(mode.real) * slope(point, *self._reals(mode, given))
        return floating(select(point.is_nan(), point, product))


@dataclass(frozen=True)
class BinaryFunction(CatalogueNode):
    table = BINARY
    wrap: bool = False
    _geometry = broadcasting

    @property
    def narrows(self) -> bool:
        return self.wrap or super().narrows

    def _type(self, sources: Sequence[Info]) -> DataType:
        dtype = super()._type(sources)
        return S8 if dtype is BOOL and self.row.counts else dtype  # a shift of bools is a number, as in NumPy

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return self.row.whole is not None and super()._is_exact(self.row.gives or dtype, held)

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        row, (a, b) = self.row, inputs
        if mode.exact and row.whole is not None:
            whole = S64 if mode.result.is_float else mode.result
            return row.whole(a.exact(), b.exact(), whole, self.wrap and whole is not BOOL)
        if row.typed is not None:
            return row.typed(mode.result, mode.real, a, b)
        assert row.real is not None
        return _element(row.real(a.real(mode.real), b.real(mode.real)))


@dataclass(frozen=True)
class Where(Pointwise):
    kind, moves = "select", True
    _geometry = broadcasting

    def _sources(self, inputs: Sequence[Info]) -> Sequence[Info]:
        return inputs[1:]

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        condition, a, b = inputs
        return choose(condition.truth(), a, b, mode.result)


@dataclass(frozen=True)
class WeightedSum(Pointwise):
    kind = "sum"

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> tuple[Pointwise, Sequence[int]]:
        scales = iter(inputs[len(self.given) :])
        terms = [(x, next(scales) if scaled else None) for x, scaled in zip(inputs, self.given, strict=False)]
        natural = result_type([flow.infos[x] for x, _ in terms])
        total: list[tuple[int, None]] = []
        for start in range(0, len(terms), _SUM_TERMS):
            sources, factors = zip(*total, *terms[start : start + _SUM_TERMS], strict=True)
            node = WeightedSum(given=tuple(factor is not None for factor in factors), dtype=natural)
            inputs = [*sources, *(factor for factor in factors if factor is not None)]
            if start + _SUM_TERMS < len(terms):
                total = [(flow.add(replace(node, dtype=dtype or natural, carry=carry), *inputs), None)]
        return node, inputs

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        terms = list(zip(inputs, self._parameters(inputs[len(self.given) :]), strict=False))
        if mode.exact:
            return arithmetic.exact_sum(
                [(x.exact(), None if s is None else s.exact()) for x, s in terms], mode.result
            )
        values = [x.real(mode.real) if s is None else x.real(mode.real) * s.real(mode.real) for x, s in terms]
        return floating(sum(values[1:], values[0]))


@dataclass(frozen=True)
class Scaling(Pointwise):
    """Its inputs are a source, a scale and perhaps a zero point."""

    axis: int | None = None
    block: tuple[int, ...] | None = None

    def _sources(self, inputs: Sequence[Info]) -> Sequence[Info]:
        return inputs[:1]

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return False

    def _geometry(self, inputs: Sequence[Info]) -> ShapeAndMaps:
        shape, scale = inputs[0].shape, inputs[1].shape
        rank = len(shape)
        if self.block is not None:
            block = full_block(self.block, shape)
            expected, at = block_counts(shape, block), block_map(block)
            why = f"blocks of {self.block}"
        elif self.axis is not None:
            axis = checked_axis(self.axis, rank)
            expected, at, why = (shape[axis],), (along(axis),), f"axis {axis}"
        else:
            expected, at, why = scale, aligned(len(scale), rank), ""
            if len(scale) > rank or any(scale[-d] not in (1, shape[-d]) for d in range(1, len(scale) + 1)):
                raise InvalidArguments(
                    f"scale has shape {scale}; without axis or block, expected one that broadcasts to {shape}"
                )
        if scale and scale != expected:
            raise InvalidArguments(f"scale has shape {scale}; for {why} of {shape}, expected {expected}")
        for info in inputs[2:]:
            if info.shape not in ((), (1,), scale):
                raise InvalidArguments(
                    f"zero_point has shape {info.shape}; expected a scalar or the scale's {scale}"
                )
        maps = (at if math.prod(info.shape) != 1 else (Index(),) * len(info.shape) for info in inputs[1:])
        return shape, [aligned(rank, rank), *maps]


@dataclass(frozen=True)
class Quantize(Scaling):
    kind = "quantize"

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        x, scale, zero = (*inputs, None)[:3]
        assert x and scale
        value, step = x.real(mode.real), scale.real(mode.real)
        quotient = value * (1.0 / step) if scale.dtype is E8M0 else value / step  # that reciprocal is exact
        if mode.result.is_float:
            limit = largest_finite(mode.result)
            shifted = quotient if zero is None else quotient + zero.real(mode.real)
            saturates = mode.result.canonical in (F8_E4M3, F4_E2M1)  # with no infinity, rounding does it
            return floating(shifted if saturates else at_most(at_least(shifted, -limit), limit))
        if zero is None:
            return floating(quotient)
        if mode.result.bits <= 16 or zero.dtype.is_float:
            return floating(quotient.op("rint") + zero.real(mode.real))
        total = arithmetic.add(floating(quotient).to(S64), zero.exact(), mode.result)
        return choose(quotient.is_nan(), floating(quotient), total, mode.result)


@dataclass(frozen=True)
class Dequantize(Scaling):
    kind = "dequantize"

    def _type(self, sources: Sequence[Info]) -> DataType:
        return F32

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> tuple[Pointwise, Sequence[int]]:
        """It is computed as wide as anything around it, whatever its result is rounded to."""
        return Move(), [flow.add(replace(self, carry=carry), *inputs)]

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        x, scale, *zero = inputs
        if not zero:
            centred = x.real(mode.real)
        elif x.dtype.is_float or zero[0].dtype.is_float:
            centred = x.real(mode.real) - zero[0].real(mode.real)
        else:
            centred = arithmetic.subtract(x.exact(), zero[0].exact(), S64).real(mode.real)
        return floating(centred * scale.real(mode.real))


def add_pointwise(
    flow: Dataflow, node: Pointwise, inputs: Sequence[int], dtype: DataType | None, carry: DataType | None
) -> int:
    """Add a whole operation. With `carry`, a result whose type is left open is not narrowed."""
    dtype = dtype or node.dtype
    inside = F64 if F64 in (carry, dtype, *(flow.infos[source].held for source in inputs)) else F32
    last, inputs = node.spelled_out(flow, inputs, dtype, inside)
    narrow = dtype is not None or getattr(node, "wrap", False)
    last = replace(last, dtype=dtype or last.dtype, layout=node.layout, carry=None if narrow else carry)
    return flow.add(last, *inputs)
