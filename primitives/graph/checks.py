"""Nodes that have no value, and only say what their inputs must be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...memory.dtypes import BOOL
from ...memory.errors import InvalidArguments, OutOfRange
from .node import Info, Limit, Mode, Node


@dataclass(frozen=True)
class _Unmet:
    """The error of a demand."""

    message: str

    def __call__(self, found: int, high: int) -> Exception:
        return InvalidArguments(self.message)


class Masks(Node):
    """That its second input has the shape of its first from `axis` on."""

    kind = "check"
    axis: int

    def infer(self, inputs: Sequence[Info]) -> Info:
        shape, mask = inputs[0].shape, inputs[1].shape
        if shape[self.axis : self.axis + len(mask)] != mask:
            raise OutOfRange(f"a mask of shape {mask} does not match {shape} at axis {self.axis}")
        return Info((), BOOL, Mode(BOOL), "")


class Demand(Node):
    """That all of its input, which is of bools, be true."""

    kind = "check"
    message: str
    on_gpus: bool = True

    def infer(self, inputs: Sequence[Info]) -> Info:
        return Info((), BOOL, Mode(BOOL), "")

    def limits(self, inputs: Sequence[Info]) -> Sequence[Limit]:
        return [Limit(0, 1, 1, _Unmet(self.message), self.on_gpus)]
