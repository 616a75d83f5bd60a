"""The nodes of pooling and resampling, and of their gradients.

They decide only shapes and types, so a graph that has them serves any extents and layouts. When those are
known, `planning/spatial.py` replaces each by the nodes that compute it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from ...memory.dtypes import F32, F64, U8, DataType
from ...memory.errors import InvalidArguments
from ..scalar.filters import Filter
from ..scalar.pooling import PoolAxis
from ..scalar.reductions import is_long_integer
from .axes import checked_axis
from .indexing import Index
from .node import ComputeMode, Shape, ValueInfo
from .pointwise import Convert, Pointwise, ShapeAndMaps

_COST = 16


class SpatialNode(Pointwise):
    """The base of the nodes whose elements each come from a neighbourhood of their first input.

    The result has the type of that input, and the layout of the last. No index map can say what is read.
    """

    def _shape(self, inputs: Sequence[ValueInfo]) -> Shape:
        """Validate the inputs' shapes, and return the result's."""
        raise NotImplementedError

    def moves_elements(self, source: DataType, dtype: DataType) -> bool:
        """Return whether each result is computed in the source's own type, rather than in floats."""
        return False

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        if inputs[0].is_scalar:
            raise InvalidArguments("src must be a tensor, not a number")
        return self._shape(inputs), [(Index(),) * len(info.shape) for info in inputs]

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        return data[0].dtype

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        return data[-1].layout

    def _compute_mode(self, dtype: DataType, operands: Sequence[ValueInfo]) -> ComputeMode:
        source = operands[0]
        if self.moves_elements(source.compute_type, dtype):
            return Convert(dtype=dtype, min_compute_type=self.min_compute_type).infer([source]).mode
        is_wide = F64 in (dtype, source.compute_type, self.min_compute_type) or is_long_integer(source.dtype)
        working_type = F64 if is_wide else F32
        return ComputeMode(working_type if self.min_compute_type else dtype, str(working_type))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return _COST


class PoolNode(SpatialNode):
    """Gives the "max" or the "mean" of each window of the last axes of its one input."""

    name: str
    windows: tuple[PoolAxis, ...]
    ceil_mode: bool
    count_padding: bool

    @property
    def label(self) -> str:
        return f"{self.name}_pool"

    @property
    def options(self) -> dict[str, object]:
        """The arguments of `ops.pool` that make this node, each in its fullest form."""
        windows, strides, befores, afters, dilations = zip(*self.windows, strict=True)
        return {
            "name": self.name,
            "window": windows,
            "stride": strides,
            "padding": tuple(zip(befores, afters, strict=True)),
            "dilation": dilations,
            "ceil_mode": self.ceil_mode,
            "count_padding": self.count_padding,
        }

    def moves_elements(self, source: DataType, dtype: DataType) -> bool:
        return self.name == "max"

    def _shape(self, inputs: Sequence[ValueInfo]) -> Shape:
        shape = list(inputs[0].shape)
        if len(self.windows) > len(shape):
            raise InvalidArguments(
                f"window has {len(self.windows)} axes, but src has the shape {tuple(shape)}"
            )
        for dim, axis in enumerate(self.windows, len(shape) - len(self.windows)):
            extent = shape[dim]
            shape[dim] = axis.result_extent(extent, self.ceil_mode)
            if not extent or shape[dim] < 1:
                raise InvalidArguments(
                    f"a window that spans {axis.span} does not fit axis {dim} of {inputs[0].shape}"
                    f", which is padded by {axis.before} and {axis.after}"
                )
        return tuple(shape)


class ResampleNode(SpatialNode):
    """Gives its one input with the extents `size` along `axes`."""

    kind = "resample"
    size: Shape
    axes: tuple[int, ...]  # A negative one counts from the end.
    filter: Filter

    @property
    def options(self) -> dict[str, object]:
        """The arguments of `ops.resample` that make this node, each in its fullest form."""
        return {"size": self.size, **self.filter._asdict(), "axes": self.axes}

    def with_sizes(self, replace: Callable[[int], int]) -> ResampleNode:
        return dataclasses.replace(self, size=tuple(map(replace, self.size)))

    def is_in_fixed_point(self, source: DataType, dtype: DataType) -> bool:
        """Return whether the weights are in fixed point, and each axis rounds to bytes, as in Pillow."""
        return self.filter.antialias and source is U8 and dtype is U8

    def moves_elements(self, source: DataType, dtype: DataType) -> bool:
        return self.filter.method == "nearest" or self.is_in_fixed_point(source, dtype)

    def _shape(self, inputs: Sequence[ValueInfo]) -> Shape:
        shape = list(inputs[0].shape)
        if len(self.size) > len(shape):
            raise InvalidArguments(f"size has {len(self.size)} axes, but src has the shape {tuple(shape)}")
        dims = [checked_axis(axis, len(shape)) for axis in self.axes]
        if len(set(dims)) < len(dims):
            raise InvalidArguments(f"axes {self.axes} names a dimension twice")
        for dim, size in zip(dims, self.size, strict=True):
            if not shape[dim]:
                raise InvalidArguments(
                    f"axis {dim} of {inputs[0].shape} is empty, so it has nothing to sample"
                )
            shape[dim] = size
        return tuple(shape)


class SpatialGradient(SpatialNode):
    """Gives the gradient with respect to the source of `forward`, which has the shape `source_shape`.

    The input is the gradient with respect to its result. A max pool takes its source as a second input.
    """

    forward: PoolNode | ResampleNode
    source_shape: Shape | None = None  # None if the source is an input

    @property
    def label(self) -> str:
        return f"{self.forward.label}_backward"

    def _shape(self, inputs: Sequence[ValueInfo]) -> Shape:
        return inputs[1].shape if self.source_shape is None else self.source_shape
