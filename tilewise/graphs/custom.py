"""Kernels of the user's own, as nodes of a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..functions.calling import TensorOrNumber
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..primitives.graph.custom import Custom
from ..primitives.graph.pointwise import Move
from .symbols import Symbol


@dataclass(frozen=True)
class CustomKernel:
    """A kernel of your own as a node of a graph or a fused function.

    `infer(*descs)` gives the result's descriptor from those of the tensor inputs, and
    `run(*inputs, dst, stream)` launches the work, on dense Memory objects and numbers.
    """

    name: str
    infer: Callable[..., MemoryDesc]
    run: Callable[..., None]

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and callable(self.infer) and callable(self.run)):
            raise InvalidArguments("a CustomKernel takes a name and two functions, infer and run")

    def __call__(self, *inputs: TensorOrNumber) -> Symbol:
        trace = next((value.trace for value in inputs if isinstance(value, Symbol)), None)
        if trace is None:
            raise InvalidArguments(f"{self.name} is called on the values of a graph, or inside tw.fuse")
        trace.saw_shapes = True  # the type and the rank that `infer` gives may depend on them

        def add(nodes: list[int]) -> int:  # an intermediate is narrowed to the type that it shows
            flow = trace.flow
            infos = [flow.infos[node] for node in nodes]
            narrow = [
                n if i.held is i.dtype else flow.add(Move(dtype=i.dtype), n)
                for n, i in zip(nodes, infos, strict=True)
            ]
            return flow.add(Custom(self.name, self.infer, self.run), *narrow)

        return trace.append(add, inputs)
