"""The pointwise nodes that are steps of larger operations, such as softmax, the norms and scatters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from ...memory.dtypes import F32, DataType
from ...memory.errors import InvalidArguments
from ..scalar.elements import Element, Source, floating
from ..scalar.expression import Value, fma
from .axes import Axes, checked_axes
from .indexing import IndexMap, broadcast_map, loop_index
from .node import ComputeMode, Shape, ValueInfo
from .pointwise import Pointwise, ShapeAndMaps, broadcast_inputs


def floating_type(dtype: DataType) -> DataType:
    """Return the type itself if it is floating, and else f32."""
    return dtype if dtype.is_float else F32


class FloatingNode(Pointwise):
    """The base of nodes that always compute in floats, and have their first input's type or else f32."""

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        return floating_type(data[0].dtype)

    def _computes_in_integers(self, dtype: DataType, operand_types: Sequence[DataType]) -> bool:
        return False


class Formula(FloatingNode):
    """Computes `function(*inputs, *options)` in floats, as a step of a larger operation. Inputs broadcast."""

    name: str  # of that operation, such as "softmax"
    function: Callable[..., Value]
    options: tuple[Hashable, ...] = ()  # constants that are compiled into the kernel
    _shape_and_maps = broadcast_inputs

    @property
    def label(self) -> str:
        return self.name

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return floating(self.function(*(x.as_float(mode.float_register) for x in inputs), *self.options))


class ElementFormula(Pointwise):
    """Computes `function(*inputs, **options)` on elements of any type, as a step that the planner adds."""

    name: str  # of the operation that it is a step of
    function: Callable[..., Element]
    options: tuple[tuple[str, Hashable], ...] = ()

    _shape_and_maps = broadcast_inputs

    @property
    def label(self) -> str:
        return self.name

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return self.function(*inputs, **dict(self.options))


class Affine(FloatingNode):
    """Computes `x * weight + bias`, the last step of a norm. The inputs are x, and those that are given.

    A weight or a bias with one dimension for each normalised axis lies along those axes. One of any other
    rank broadcasts. So with `axis=1`, an x of shape (2, 3, 4) reads a vector at `(j,)`, and a matrix at
    `(j, k)`.
    """

    name: str  # of the norm
    axis: Axes  # the normalised axes

    @property
    def label(self) -> str:
        return self.name

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape = inputs[0].shape
        axes = checked_axes(self.axis, len(shape))
        flags = zip(("weight", "bias"), self.has_parameter, strict=True)
        names = [name for name, is_present in flags if is_present]
        maps = [broadcast_map(len(shape), len(shape))]
        for name, info in zip(names, inputs[1:], strict=True):
            maps.append(_map_to_parameter(name, info.shape, shape, axes))
        return shape, maps

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].as_float(mode.float_register)
        weight, bias = (
            None if parameter is None else parameter.as_float(mode.float_register)
            for parameter in self._all_parameters(inputs[1:])
        )
        if bias is None:
            return floating(x if weight is None else x * weight)
        return floating(x + bias if weight is None else fma(x, weight, bias))


def _map_to_parameter(name: str, parameter_shape: Shape, shape: Shape, axes: Sequence[int]) -> IndexMap:
    """Validate the shape of a norm's weight or bias, and return the map by which a result reads it."""
    rank, parameter_rank = len(shape), len(parameter_shape)
    dims = axes if parameter_rank == len(axes) else range(rank - parameter_rank, rank)
    extents_and_dims = zip(parameter_shape, dims, strict=True)
    if parameter_rank > rank or any(extent not in (1, shape[dim]) for extent, dim in extents_and_dims):
        raise InvalidArguments(
            f"{name} has shape {parameter_shape}; expected {tuple(shape[dim] for dim in axes)}, "
            f"or one of another rank that broadcasts to {shape}"
        )
    return tuple(map(loop_index, dims))
