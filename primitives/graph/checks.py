"""Nodes that have no value, and only say what their inputs must be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...memory.dtypes import BOOL
from ...memory.errors import InvalidArguments, OutOfRange
from .node import ComputeMode, Node, RangeLimit, ValueInfo


@dataclass(frozen=True)
class _Unmet:
    """The error of a demand."""

    message: str

    def __call__(self, found: int, high: int) -> Exception:
        return InvalidArguments(self.message)


class AssertMaskShape(Node):
    """That its second input has the shape of its first from `axis` on."""

    kind = "check"
    axis: int

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        shape, mask = inputs[0].shape, inputs[1].shape
        if shape[self.axis : self.axis + len(mask)] != mask:
            raise OutOfRange(f"a mask of shape {mask} does not match {shape} at axis {self.axis}")
        return ValueInfo((), BOOL, ComputeMode(BOOL), "")


class AssertAll(Node):
    """That all of its input, which is of bools, be true."""

    kind = "check"
    message: str
    on_gpus: bool = True

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return ValueInfo((), BOOL, ComputeMode(BOOL), "")

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        return [RangeLimit(0, 1, 1, _Unmet(self.message), self.on_gpus)]
