"""The node of a user's own kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...memory.desc import MemoryDesc
from ...memory.errors import InvalidArguments
from ...memory.symbolic import fixed
from .node import Node, ValueInfo, input_info


class Custom(Node):
    """It is never lowered: its inputs are stored, and it is a stage of its own."""

    is_pure = False
    name: str
    describe: Callable[..., MemoryDesc]
    run: Callable[..., None]

    @property
    def label(self) -> str:
        return self.name

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        desc = self.describe(*(fixed(info.desc) for info in inputs if not info.is_scalar))
        if not isinstance(desc, MemoryDesc):
            raise InvalidArguments(f"the shape inference of {self.name} gave {desc!r}, not a MemoryDesc")
        return input_info(desc)
