"""The nodes that quantise and dequantise, and the one that computes a scale from the data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...memory.dtypes import E8M0, F4_E2M1, F8_E4M3, F32, S64, DataType
from ...memory.errors import InvalidArguments
from ..scalar import arithmetic
from ..scalar.elements import Element, Source, choose, floating, largest_finite
from ..scalar.expression import Value, at_least, at_most
from ..scalar.functions import formulas
from .axes import checked_axis
from .formulas import FloatingNode
from .indexing import Index, IndexMap, block_counts, block_map, broadcast_map, full_block, loop_index
from .node import ComputeMode, Shape, ValueInfo
from .pointwise import Pointwise, ShapeAndMaps


class Scaling(Pointwise):
    """The base of `Quantize` and `Dequantize`. The inputs are x, a scale and, optionally, a zero point.

    The scale may always have rank 0. Otherwise the fields decide its shape. For an x of shape (4, 64):

        axis=0       a scale of shape (4,), which is read at (i,)
        block=(32,)  a scale of shape (4, 2), which is read at (i, j // 32)
        neither      any scale that broadcasts to (4, 64)

    The zero point has the scale's shape, or is a single number.
    """

    axis: int | None = None
    block: tuple[int, ...] | None = None

    def _data_inputs(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def _computes_in_integers(self, dtype: DataType, operand_types: Sequence[DataType]) -> bool:
        return False

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape, scale_shape = inputs[0].shape, inputs[1].shape
        scale_map = self._map_to_scale(shape, scale_shape)
        for zero_point in inputs[2:]:
            if zero_point.shape not in ((), (1,), scale_shape):
                raise InvalidArguments(
                    f"zero_point has shape {zero_point.shape}; expected a scalar or the scale's {scale_shape}"
                )
        maps = [broadcast_map(len(shape), len(shape))]
        for info in inputs[1:]:
            is_single = math.prod(info.shape) == 1
            maps.append((Index(),) * len(info.shape) if is_single else scale_map)
        return shape, maps

    def _map_to_scale(self, shape: Shape, scale_shape: Shape) -> IndexMap:
        """Validate the scale's shape, and return the map by which x reads a scale of several elements."""
        if self.block is not None:
            block = full_block(self.block, shape)
            expected, scale_map = block_counts(shape, block), block_map(block)
            grouping = f"blocks of {self.block}"
        elif self.axis is not None:
            axis = checked_axis(self.axis, len(shape))
            expected, scale_map = (shape[axis],), (loop_index(axis),)
            grouping = f"axis {axis}"
        else:
            pairs = zip(reversed(scale_shape), reversed(shape), strict=False)
            if len(scale_shape) > len(shape) or any(count not in (1, extent) for count, extent in pairs):
                raise InvalidArguments(
                    f"scale has shape {scale_shape}; without axis or block, "
                    f"expected one that broadcasts to {shape}"
                )
            return broadcast_map(len(scale_shape), len(shape))
        if scale_shape and scale_shape != expected:
            raise InvalidArguments(
                f"scale has shape {scale_shape}; for {grouping} of {shape}, expected {expected}"
            )
        return scale_map


class Quantize(Scaling):
    """Computes `x / scale + zero_point`, rounded and saturated to `dtype`.

    For an integer type the quotient is rounded before the zero point is added. A floating type saturates at
    its largest finite value.
    """

    kind = "quantize"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, scale, *zero_point = inputs
        return self.code(mode, self.quotient(mode, x, scale), *zero_point)

    def quotient(self, mode: ComputeMode, x: Source, scale: Source) -> Value:
        """Return `x / scale`."""
        value, divisor = x.as_float(mode.float_register), scale.as_float(mode.float_register)
        # An e8m0 scale is a power of two, so its reciprocal is exact.
        return value * (1.0 / divisor) if scale.dtype is E8M0 else value / divisor

    def code(self, mode: ComputeMode, quotient: Value, zero_point: Source | None = None) -> Element:
        """Return the number that becomes a quotient's code when it is converted to the result's type."""
        register, code_type = mode.float_register, mode.result
        if code_type.is_float:
            shifted = quotient if zero_point is None else quotient + zero_point.as_float(register)
            if code_type.canonical in (F8_E4M3, F4_E2M1):  # These have no infinity, so rounding saturates.
                return floating(shifted)
            limit = largest_finite(code_type)
            return floating(at_most(at_least(shifted, -limit), limit))
        if zero_point is None:
            return floating(quotient)
        if code_type.bits <= 16 or zero_point.dtype.is_float:
            return floating(quotient.op("rint") + zero_point.as_float(register))
        # A float cannot hold every wider code, so the sum is made in integers. NaN gives 0, as it does above.
        total = arithmetic.add(floating(quotient).to(S64), zero_point.as_element(), code_type)
        return choose(quotient.is_nan(), floating(quotient), total, code_type)


class Dequantize(Scaling):
    """Computes `(x - zero_point) * scale`, by default as f32. A difference of integers is made exactly."""

    kind = "dequantize"

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        return F32

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, scale = inputs[:2]
        zero_point = inputs[2] if len(inputs) > 2 else None
        register = mode.float_register
        if zero_point is None:
            centred = x.as_float(register)
        elif x.dtype.is_float or zero_point.dtype.is_float:
            centred = x.as_float(register) - zero_point.as_float(register)
        else:
            centred = arithmetic.subtract(x.as_element(), zero_point.as_element(), S64).as_float(register)
        return floating(centred * scale.as_float(register))


class DynamicScale(FloatingNode):
    """Computes the scale that fits a row into a type's codes: the sum of the inputs, divided by `steps`.

    The inputs say how far each row reaches from zero. A symmetric scale has one, the largest magnitude. An
    asymmetric scale has two, for above zero and below it. The result is positive and finite.
    """

    kind = "scale"
    steps: float  # the width of the range of codes that the row is to cover, such as 127 for a symmetric s8
    rounding: str  # how the scale is rounded to its own type: "nearest", "up" or "down"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        reaches = [x.as_float(mode.float_register) for x in inputs]
        return formulas.dynamic_scale(reaches, self.steps, mode.result, self.rounding)
