"""The nodes of batch norm and group norm, which know that axis 1 holds the channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

from ...memory.dtypes import F64
from ...memory.errors import InvalidArguments
from ..scalar.channel_norms import plane_sums
from ..scalar.elements import Element, Source, floating
from .formulas import Formula
from .indexing import Index, IndexMap, broadcast_map, loop_index
from .node import ComputeMode, Shape, ValueInfo
from .pointwise import ShapeAndMaps
from .reductions import Reduce

_STATISTIC_COST = 2  # The fields of one record share most of their steps.


class ChannelFormula(Formula):
    """Computes a formula in the shape of its first input, along whose channels the other inputs lie.

    Each of those is a number, a vector with a value for each channel, or a tensor of the first one's rank.
    Such a tensor may have a value for each group of channels: beside a first input of shape (2, 6, 5), one of
    shape (2, 3, 1) is read at `(i, j // 2, 0)`. If the first input is a vector, its one axis is the channels.

    `has_parameter` has a flag for each argument of the function but the first. It gets None for the absent.
    """

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        return inputs[0].shape, _maps_along_channels(inputs)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return floating(self.function(*_arguments(inputs, self.has_parameter, mode), *self.options))


def _arguments(inputs: Sequence[Source], are_present: Sequence[bool], mode: ComputeMode) -> list[Any]:
    """Return the first input, and then the next input or None for each flag, as floats."""
    values = (source.as_float(mode.float_register) for source in inputs)
    return [next(values) if is_present else None for is_present in (True, *are_present)]


def _maps_along_channels(inputs: Sequence[ValueInfo]) -> tuple[IndexMap, ...]:
    return tuple(_map_along_channels(info.shape, inputs[0].shape) for info in inputs)


def _map_along_channels(operand_shape: Shape, shape: Shape) -> IndexMap:
    """Validate the shape of an input of a `ChannelFormula`, and return the map by which it is read."""
    if len(shape) == 1:
        rank = len(operand_shape)
        return (Index(), loop_index(0), *[Index()] * (rank - 2)) if rank > 1 else broadcast_map(rank, 1)
    if len(operand_shape) == 1:
        if operand_shape[0] != shape[1]:
            raise InvalidArguments(
                f"a weight, a bias or a statistic has shape {operand_shape}; "
                f"expected {shape[1:2]}, with a value for each channel"
            )
        return (loop_index(1),)
    at = broadcast_map(len(operand_shape), len(shape))
    if not operand_shape or operand_shape[1] == shape[1]:
        return at
    return (at[0], at[1] // (shape[1] // operand_shape[1]), *at[2:])


class PlaneSum(Reduce):
    """Computes one of the `PlaneSums` along some axes. The inputs are those of `plane_sums` that are present.

    The deviations are no value of the graph, so the planner can never choose to store them.
    """

    _: KW_ONLY
    field: str
    has_parameter: tuple[bool, ...] = ()

    @property
    def label(self) -> str:
        return self.name

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        info = Reduce("mean", self.axis, self.keepdims, min_compute_type=F64).infer(inputs[:1])
        return info._replace(dtype=F64, maps=_maps_along_channels(inputs))

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].as_element()
        if self.empty:
            return floating(x.as_float(mode.float_register).like(0.0))
        plane = self._row(x, mode.float_register, mode.result)
        return floating(getattr(plane_sums(plane, *_arguments(inputs, self.has_parameter, mode)), self.field))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return _STATISTIC_COST


class GroupReduce(Reduce):
    """Reduces each of so many equal groups of channels. With 3 groups, (2, 6, 1) gives (2, 3, 1)."""

    _: KW_ONLY
    groups: int

    def _block_and_kept_dims(self, shape: Shape) -> tuple[tuple[int, ...], list[int]]:
        group_size, spare = divmod(shape[1], self.groups)
        if spare:
            raise InvalidArguments(f"{shape[1]} channels do not make {self.groups} equal groups")
        return (1, max(group_size, 1), *[1] * (len(shape) - 2)), list(range(len(shape)))


class ChannelStatistic(ChannelFormula):
    """Computes one field of `function(merge, *inputs, *options)`, where each channel is a row of its own.

    So there is nothing to merge, and `merge(combiner, value)` returns the value.
    """

    _: KW_ONLY
    field: str

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        arguments = _arguments(inputs, self.has_parameter, mode)
        return floating(getattr(self.function(lambda _, value: value, *arguments, *self.options), self.field))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return _STATISTIC_COST


class GroupStatistic(GroupReduce):
    """Does as `ChannelStatistic` does, for each group of channels, over which `merge` folds a value.

    All the fields record the same folds, so a kernel that computes several of them runs each fold once.
    """

    _: KW_ONLY
    function: Callable[..., Any]
    options: tuple[str, ...]
    field: str
    has_parameter: tuple[bool, ...] = ()

    @property
    def label(self) -> str:
        return self.name

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        info = GroupReduce("sum", groups=self.groups).infer(inputs[:1])
        return info._replace(maps=_maps_along_channels(inputs))

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        row = self._row(inputs[0].as_element(), mode.float_register, mode.result)
        arguments = _arguments(inputs, self.has_parameter, mode)
        fields = self.function(
            lambda combiner, value: row.fold(combiner, value)[0], *arguments, *self.options
        )
        return floating(getattr(fields, self.field))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return _STATISTIC_COST
