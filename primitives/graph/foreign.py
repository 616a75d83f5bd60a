"""The node of a user's own scalar function."""

from __future__ import annotations

from typing import NamedTuple

from ...memory.dtypes import DataType
from ..scalar.elements import Element, Source, stored
from .node import ComputeMode
from .pointwise import Pointwise, broadcasting


class ForeignFunction(NamedTuple):
    """A module of LLVM IR for the host, whose function `symbol` has Numba's calling convention."""

    name: str
    symbol: str
    module: str
    parameters: tuple[DataType, ...]
    result: DataType

    def __str__(self) -> str:
        return self.name


class ForeignCall(Pointwise):
    folds_along = False
    is_pure = False
    function: ForeignFunction
    _geometry = broadcasting

    @property
    def label(self) -> str:
        return self.function.name

    @property
    def narrows(self) -> bool:
        return True

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        elements = [x.to(dtype) for x, dtype in zip(inputs, self.function.parameters, strict=True)]
        args, dtype = [x.value if x.dtype.is_float else x.bits for x in elements], self.function.result
        result = args[0].builder.apply(
            "call", f"{'f' if dtype.is_float else 'i'}{dtype.bits}", args, self.function
        )
        return stored(result.recast() if dtype.is_float else result, dtype)
