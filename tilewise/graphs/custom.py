"""Lets a user put a kernel of their own into a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..functions.calling import TensorOrNumber
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..primitives import ops
from .symbols import Symbol


@dataclass(frozen=True)
class CustomKernel:
    """A custom kernel is one of your own, which can be called on the values of a graph or a fused function.

    `infer(*descs)` returns the result's descriptor from those of the tensor inputs, and
    `run(*inputs, dst, stream)` launches the work, on dense Memory objects and numbers.
    """

    name: str
    infer: Callable[..., MemoryDesc]
    run: Callable[..., None]

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and callable(self.infer) and callable(self.run)):
            raise InvalidArguments("a CustomKernel takes a name and two functions, infer and run")

    def __call__(self, *inputs: TensorOrNumber) -> Symbol:
        first = next((value for value in inputs if isinstance(value, Symbol)), None)
        if first is None:
            raise InvalidArguments(f"{self.name} is called on the values of a graph, or inside tw.fuse")
        first.builder.saw_shapes = True  # The type and the rank that `infer` returns may depend on them.
        return first.apply(lambda *values: ops.call_kernel(self.name, self.infer, self.run, values), inputs)
