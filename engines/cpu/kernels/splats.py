"""A builder that computes on scalars whatever is the same in all lanes.

The place of an embedding's row, or of a band's tap, is often one for a whole vector. LLVM would find it in
vectors of i64, and only then take the first lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....primitives.scalar.expression import Value
from .code import CpuCode


class Splat(Value):
    """A splat is a vector that is known to have `scalar` in every lane."""

    __slots__ = ("scalar",)

    def __init__(self, vector: Value, scalar: Value) -> None:
        super().__init__(vector.builder, vector.type, vector.ref)
        self.scalar = scalar


class SplatCode(CpuCode):
    """This builder's operations on splats give splats. LLVM drops the vectors that go unused."""

    def splat(self, scalar: Value) -> Value:
        return Splat(super().splat(scalar), scalar)

    def extract_lane(self, vector: Value, lane: int) -> Value:
        return vector.scalar if isinstance(vector, Splat) else super().extract_lane(vector, lane)

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        scalars = [arg.scalar for arg in args if isinstance(arg, Splat)]
        if self.lanes == 1 or len(scalars) < len(args):
            return super().apply(op, type, args, literal)
        scalar = self.scalars.apply(op, type, scalars, literal)
        return self.splat(scalar) if args else Splat(super().apply(op, type, args, literal), scalar)
