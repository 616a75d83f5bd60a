"""The type and the layout that are asked of an operation's result."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Self

from ...memory.desc import MemoryDesc
from ...memory.dtypes import F32, F64, DataType
from ...memory.errors import InvalidArguments
from ...memory.overlap import overlaps_itself
from ..graph.node import ValueInfo
from ..graph.pointwise import Pointwise
from .tensor import T, Tensor, first_tensor


@dataclass(frozen=True)
class ResultOptions:
    """The type and the layout that a caller asks of a result. The operation chooses whichever is None."""

    dtype: DataType | None = None
    layout: str | None = None

    def or_type(self, default: DataType) -> Self:
        """Return the same options, with this type if none is asked for."""
        return self if self.dtype else dataclasses.replace(self, dtype=default)

    def working_type(self, *operands: Tensor | float | None) -> DataType:
        """Return the type in which the inner steps of an operation compute floats.

        That is f64 if the result, the graph or any tensor operand has it, and else f32.
        """
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        is_wide = F64 in (self.dtype, tensors[0].min_compute_type) or any(
            x.info.compute_type is F64 for x in tensors
        )
        return F64 if is_wide else F32

    def add(self, node: Pointwise, *operands: T | float) -> T:
        """Add the last node of an operation to its operands' graph, with these options, and return its value.

        The value is narrowed if a type is asked for, or if the node wraps. Otherwise the graph decides.
        """
        first = first_tensor(*operands)
        is_narrowed = self.dtype is not None or node.wraps
        node = dataclasses.replace(
            node,
            dtype=self.dtype or node.dtype,
            layout=node.layout if self.layout in (None, "any") else self.layout,
            min_compute_type=None if is_narrowed else first.min_compute_type,
        )
        return first.add_node(node, *operands)


DEFAULT_RESULT = ResultOptions()  # asks for nothing, so the operation chooses both the type and the layout


def resolve_destination(dst: MemoryDesc | ResultOptions, info: ValueInfo) -> MemoryDesc:
    """Return the complete descriptor of the memory that a value is written to, having validated it."""
    if isinstance(dst, ResultOptions):
        layout = info.layout if dst.layout in (None, "any") else dst.layout
        return MemoryDesc(info.shape, dst.dtype or info.dtype, layout)
    if dst.shape != info.shape:
        raise InvalidArguments(f"the destination has shape {dst.shape}, but the result has {info.shape}")
    if dst.layout == "any":
        return MemoryDesc(dst.shape, dst.dtype, info.layout)
    if overlaps_itself(dst):
        raise InvalidArguments(f"the destination overlaps itself: shape {dst.shape}, strides {dst.strides}")
    return dst


def type_option_of(dst: MemoryDesc | ResultOptions) -> ResultOptions:
    """Return options with only a destination's type. Its layout matters only when the result is stored."""
    return ResultOptions(dst.dtype.canonical if isinstance(dst, MemoryDesc) else dst.dtype)
