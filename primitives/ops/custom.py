"""The operations that run a user's own code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...memory.desc import MemoryDesc
from ..graph.custom import Custom
from ..graph.foreign import ForeignCall, ForeignFunction
from .conversions import convert
from .results import ResultOptions
from .tensor import T


def call_function(function: ForeignFunction, operands: Sequence[T | float]) -> T:
    """Apply a compiled scalar function to each element of some operands, which broadcast."""
    return ResultOptions(function.result).add(ForeignCall(function), *operands)


def call_kernel(
    name: str, describe: Callable[..., MemoryDesc], run: Callable[..., None], operands: Sequence[T]
) -> T:
    """Store some operands, each narrowed to its dtype, and launch a user's kernel on them.

    `describe` returns the result's descriptor from those of the tensor operands, and `run` does the launch.
    """
    narrowed = [x if x.info.compute_type is x.info.dtype else convert(x, x.info.dtype) for x in operands]
    return operands[0].add_node(Custom(name, describe, run), *narrowed)
