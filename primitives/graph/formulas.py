"""The pointwise nodes around the reductions of softmax and of the norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...memory.dtypes import F32, DataType
from ...memory.errors import InvalidArguments
from ..scalar.elements import Element, Source, floating
from ..scalar.expression import Value, fma
from .axes import Axes, checked_axes
from .indexing import aligned, along
from .node import ComputeMode, ValueInfo
from .pointwise import Pointwise, ShapeAndMaps, broadcasting


def floating_type(dtype: DataType) -> DataType:
    """Return the type itself if it is floating, and else f32."""
    return dtype if dtype.is_float else F32


class FloatingNode(Pointwise):
    """It has the type of its first input, or f32 for an integer."""

    def _type(self, sources: Sequence[ValueInfo]) -> DataType:
        return floating_type(sources[0].dtype)

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return False


class Formula(FloatingNode):
    """A step of the operation `name`."""

    name: str
    function: Callable[..., Value]
    options: tuple[Any, ...] = ()
    _geometry = broadcasting

    @property
    def label(self) -> str:
        return self.name

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return floating(self.function(*(x.real(mode.real) for x in inputs), *self.options))


class Affine(FloatingNode):
    """Times a weight, plus a bias. One with a dimension for each axis lies along those; others broadcast."""

    name: str
    axis: Axes

    @property
    def label(self) -> str:
        return self.name

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape, rank = inputs[0].shape, len(inputs[0].shape)
        axes, maps = checked_axes(self.axis, rank), [aligned(rank, rank)]
        names = (name for name, there in zip(("weight", "bias"), self.given, strict=True) if there)
        for name, (own, *_) in zip(names, inputs[1:], strict=True):
            dims = axes if len(own) == len(axes) else range(rank - len(own), rank)
            if len(own) > rank or any(n not in (1, shape[dim]) for n, dim in zip(own, dims, strict=True)):
                raise InvalidArguments(
                    f"{name} has shape {own}; expected {tuple(shape[dim] for dim in axes)}, "
                    f"or one of another rank that broadcasts to {shape}"
                )
            maps.append(tuple(map(along, dims)))
        return shape, maps

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].real(mode.real)
        weight, bias = (
            None if term is None else term.real(mode.real) for term in self._parameters(inputs[1:])
        )
        if bias is None:
            return floating(x if weight is None else x * weight)
        return floating(x + bias if weight is None else fma(x, weight, bias))
