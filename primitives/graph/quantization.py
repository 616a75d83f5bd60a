"""The nodes that quantise and dequantise, and the one that finds a scale."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...memory.dtypes import E8M0, F4_E2M1, F8_E4M3, F32, S64, DataType
from ...memory.errors import InvalidArguments
from ..scalar import arithmetic
from ..scalar.elements import Element, Source, choose, floating, largest_finite
from ..scalar.expression import at_least, at_most
from ..scalar.functions import formulas
from .axes import checked_axis
from .formulas import FloatingNode
from .indexing import Index, aligned, along, block_counts, block_map, full_block
from .node import ComputeMode, ValueInfo
from .pointwise import Pointwise, ShapeAndMaps


class Scaling(Pointwise):
    """Its inputs are a source, a scale and perhaps a zero point."""

    axis: int | None = None
    block: tuple[int, ...] | None = None

    def _sources(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return False

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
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


class Quantize(Scaling):
    kind = "quantize"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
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


class Dequantize(Scaling):
    kind = "dequantize"

    def _type(self, sources: Sequence[ValueInfo]) -> DataType:
        return F32

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, scale, *zero = inputs
        if not zero:
            centred = x.real(mode.real)
        elif x.dtype.is_float or zero[0].dtype.is_float:
            centred = x.real(mode.real) - zero[0].real(mode.real)
        else:
            centred = arithmetic.subtract(x.exact(), zero[0].exact(), S64).real(mode.real)
        return floating(centred * scale.real(mode.real))


class DynamicScale(FloatingNode):
    kind = "scale"
    steps: float
    rounding: str

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return formulas.scale([x.real(mode.real) for x in inputs], self.steps, mode.result, self.rounding)
