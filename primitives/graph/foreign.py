"""The node that calls a user's compiled scalar function from inside a CPU kernel."""

from __future__ import annotations

from typing import NamedTuple

from ...memory.dtypes import DataType
from ..scalar.elements import Element, Source, stored
from .node import ComputeMode
from .pointwise import Pointwise, broadcast_inputs


class ForeignFunction(NamedTuple):
    """A user's scalar function, compiled to LLVM IR for the host with Numba's calling convention."""

    name: str  # for listings and the names of kernels
    symbol: str  # the function's name within `module`
    module: str  # the text of the LLVM module
    parameters: tuple[DataType, ...]
    result: DataType

    def __str__(self) -> str:
        return self.name


class ForeignCall(Pointwise):
    """Calls `function` for each element. There is an input for each parameter, and the inputs broadcast."""

    may_fuse_with_reduction = False
    is_pure = False
    function: ForeignFunction
    _shape_and_maps = broadcast_inputs

    @property
    def label(self) -> str:
        return self.function.name

    @property
    def always_narrows(self) -> bool:
        return True

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        elements = [x.to(dtype) for x, dtype in zip(inputs, self.function.parameters, strict=True)]
        arguments = [x.value if x.dtype.is_float else x.bits for x in elements]
        dtype = self.function.result
        register = f"f{dtype.bits}" if dtype.is_float else f"i{dtype.bits}"
        result = arguments[0].builder.apply("call", register, arguments, self.function)
        return stored(result.bitcast() if dtype.is_float else result, dtype)
