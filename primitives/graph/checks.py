"""Nodes that have no value, and only assert something of their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...memory.errors import InvalidArguments, OutOfRange
from .node import NO_VALUE, Node, RangeLimit, ValueInfo


@dataclass(frozen=True)
class _FailedAssertion:
    """The `RangeLimit.error` of an `AssertAll`. It is a record, so two with one message are equal."""

    message: str

    def __call__(self, element: int, high: int) -> Exception:
        return InvalidArguments(self.message)


class AssertMaskShape(Node):
    """Asserts that a mask can index a tensor. The inputs are the tensor and the mask.

    The mask's extents must equal the tensor's, starting at `axis`. Only shapes matter, so `infer` raises the
    error, and nothing is left for run time.
    """

    kind = "check"
    axis: int

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        shape, mask_shape = inputs[0].shape, inputs[1].shape
        if shape[self.axis : self.axis + len(mask_shape)] != mask_shape:
            raise OutOfRange(f"a mask of shape {mask_shape} does not match {shape} at axis {self.axis}")
        return NO_VALUE


class AssertAll(Node):
    """Asserts at run time that every element of its one input, a bool tensor, is true."""

    kind = "check"
    message: str  # of the `InvalidArguments` that is raised otherwise
    on_gpus: bool = True  # if false, only the CPU checks

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return NO_VALUE

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        error = _FailedAssertion(self.message)
        return [RangeLimit(position=0, low=1, high=1, error=error, on_gpus=self.on_gpus)]
