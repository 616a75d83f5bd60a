"""The node that launches a user's own kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...memory.desc import MemoryDesc
from ...memory.errors import InvalidArguments
from ...memory.symbolic import with_fixed_sizes
from .node import Node, ValueInfo, input_info


class Custom(Node):
    """Runs a user's kernel on any number of tensors and numbers, and gives the tensor that it writes.

    The node is never lowered. The planner stores its inputs, and makes it a stage of its own.
    """

    is_pure = False
    name: str
    describe: Callable[..., MemoryDesc]  # returns the result's descriptor, from those of the tensor inputs
    run: Callable[..., None]  # launches the kernel, as `run(*inputs, dst=..., stream=...)`

    @property
    def label(self) -> str:
        return self.name

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        # A user's function must see real integers, and not symbolic sizes.
        desc = self.describe(*(with_fixed_sizes(info.desc) for info in inputs if not info.is_scalar))
        if not isinstance(desc, MemoryDesc):
            raise InvalidArguments(f"the shape inference of {self.name} gave {desc!r}, not a MemoryDesc")
        return input_info(desc)
