"""The base class of the nodes that do not reduce, and the simplest of them: convert, select and sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

from ...memory.checks import checked_shape
from ...memory.dtypes import F32, F64, S64, U64, DataType
from ...memory.errors import InvalidArguments
from ...memory.tags import parse_layout, row_major
from ..scalar import arithmetic
from ..scalar.elements import Element, Source, choose, floating
from .axes import broadcast
from .indexing import IndexMap, broadcast_map
from .node import ComputeMode, Node, Shape, ValueInfo
from .promotion import result_type

ShapeAndMaps = tuple[Shape, Sequence[IndexMap]]  # a value's shape, and its index map to each input


class Pointwise(Node):
    """A node that computes each element of its value from at most one element of each input.

    The *data inputs* decide the value's type and layout. By default they come first and all have one shape,
    and any other inputs are optional *parameters* of rank 0, such as alpha and beta. A subclass changes that
    by overriding the steps of `infer`.
    """

    only_moves: ClassVar[bool] = False  # whether each element is just one of a data input's, converted
    _: KW_ONLY
    has_parameter: tuple[bool, ...] = ()  # for each optional parameter, whether it is among the inputs
    dtype: DataType | None = None  # the type that is asked for, if any
    layout: str | None = None  # the layout that is asked for, if any
    # If this is None, the value is narrowed to its dtype. Otherwise it stays wide: a float is at least as
    # wide as this type, and an integer that is computed has 64 bits.
    min_compute_type: DataType | None = None

    @property
    def always_narrows(self) -> bool:
        """Whether the compute type is the dtype even if `min_compute_type` is set."""
        return False

    @property
    def wraps(self) -> bool:
        """Whether an integer result that does not fit its type wraps, rather than saturates."""
        return False

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        shape, maps = self._shape_and_maps(inputs)
        data = self._data_inputs(inputs)
        dtype = self.dtype or self._default_type(data)
        if self.layout is not None:
            layout = parse_layout(self.layout, len(shape)).tag
        else:
            layout = self._default_layout(shape, data) or row_major(len(shape)).tag
        mode = self._compute_mode(dtype, data if self.only_moves else inputs)
        return ValueInfo(checked_shape(shape), dtype, mode, layout, tuple(maps))

    def _compute_mode(self, dtype: DataType, operands: Sequence[ValueInfo]) -> ComputeMode:
        """Choose the types in which to compute a value of `dtype` from these inputs."""
        operand_types = [info.compute_type for info in operands]
        in_integers = self._computes_in_integers(dtype, operand_types)
        if self.min_compute_type is None or self.always_narrows:
            result = dtype
        elif self.only_moves and len(set(operand_types)) == 1 and not any(x.is_scalar for x in operands):
            result = operand_types[0]  # A move loses nothing in the type that its elements already have.
        elif in_integers:
            result = arithmetic.accumulator(dtype if U64 in operand_types else S64)
        else:
            result = F64 if F64 in (self.min_compute_type, dtype, *operand_types) else F32
        float_register = "f64" if F64 in (result, self.min_compute_type, *operand_types) else "f32"
        return ComputeMode(result, float_register, in_integers)

    def _data_inputs(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        """Return the inputs that decide the value's type and layout."""
        return inputs[: len(inputs) - sum(self.has_parameter)]

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        """Validate the inputs' shapes, and return the value's shape and its index map to each input."""
        shape = inputs[0].shape
        data_count = len(self._data_inputs(inputs))
        for info in inputs[:data_count]:
            if info.shape != shape:
                raise InvalidArguments(f"the sources must have one shape, not {shape} and {info.shape}")
        for info in inputs[data_count:]:
            if info.shape:
                raise InvalidArguments(
                    f"alpha, beta and a sum's scales are numbers, not of shape {info.shape}"
                )
        return shape, [broadcast_map(len(info.shape), len(shape)) for info in inputs]

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        """Return the value's dtype if none is asked for."""
        return result_type(data)

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        """Return the value's layout if none is asked for. None stands for row-major."""
        # Tuples of different lengths would still compare their first extents, which adds a guard.
        same_rank = [info for info in data if not info.is_scalar and len(info.shape) == len(shape)]
        return next((info.layout for info in same_rank if info.shape == shape), None)

    def _computes_in_integers(self, dtype: DataType, operand_types: Sequence[DataType]) -> bool:
        """Return whether a value of `dtype` is computed with no floats, from inputs of such compute types."""
        return not (dtype.is_float or any(operand_type.is_float for operand_type in operand_types))

    def _all_parameters(self, present: Sequence[Source]) -> list[Source | None]:
        """Return the parameters that are among the inputs, with None in the place of each that is not."""
        remaining = iter(present)
        return [next(remaining) if is_present else None for is_present in self.has_parameter]


def broadcast_inputs(self: Pointwise, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
    """Broadcast all the inputs together. A subclass may take this as its `_shape_and_maps` method."""
    shape = broadcast([info.shape for info in inputs])
    return shape, [broadcast_map(len(info.shape), len(shape)) for info in inputs]


class Convert(Pointwise):
    """Copies its one input to another type or layout. A conversion rounds to nearest, and saturates.

    Views and joins are subclasses, since they too only copy elements. So `type(node) is Convert` tests for a
    copy that leaves every element at its index.
    """

    kind = "reorder"
    only_moves = True

    @property
    def without_extents(self) -> Node:
        return _PLAIN_CONVERT

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return inputs[0].to(mode.result)


_PLAIN_CONVERT = Convert()


class Stored(Convert):
    """A copy that the planner must store, in its input's compute type."""

    def _compute_mode(self, dtype: DataType, operands: Sequence[ValueInfo]) -> ComputeMode:
        return ComputeMode(operands[0].compute_type)


class Where(Pointwise):
    """Gives `a` where `condition` is not zero, and `b` elsewhere. The inputs (condition, a, b) broadcast."""

    kind = "select"
    only_moves = True
    _shape_and_maps = broadcast_inputs

    def _data_inputs(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[1:]

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        condition, a, b = inputs
        return choose(condition.truth(), a, b, mode.result)


class WeightedSum(Pointwise):
    """Adds tensors of one shape from the first to the last, each times its scale if it has one.

    The inputs are the terms, and then the scales that are present. `has_parameter` has a flag for each term,
    so with `(False, True)` the inputs (x, y, s) give `x + y * s`.
    """

    kind = "sum"

    def _terms(self, inputs: Sequence[Source]) -> list[tuple[Source, Source | None]]:
        count = len(self.has_parameter)
        return list(zip(inputs[:count], self._all_parameters(inputs[count:]), strict=True))

    def integer_terms(self, inputs: Sequence[Source]) -> list[tuple[Element, Element | None]]:
        """Pair each term of a sum of integers with its scale, or with None."""
        return [
            (x.as_element(), None if scale is None else scale.as_element())
            for x, scale in self._terms(inputs)
        ]

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        if mode.in_integers:
            return arithmetic.exact_sum(self.integer_terms(inputs), mode.result)
        products = []
        for term, scale in self._terms(inputs):
            value = term.as_float(mode.float_register)
            products.append(value if scale is None else value * scale.as_float(mode.float_register))
        return floating(sum(products[1:], products[0]))
