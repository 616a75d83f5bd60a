"""Primitives. A primitive is an operation that one implementation has compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ..memory.arrays import Array
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..primitives.descriptors.operation import Operation
from .calls.arguments import Arguments, ImplicitOperand
from .calls.compiled import CompiledCall
from .executable import Executable
from .transfer import transfer_for

_D = TypeVar("_D")
Destination = Array | Sequence[Array | None]  # A `Backward` may write several gradients.


class _PrimitiveCall(CompiledCall):
    """The calls of one primitive. Its kernels are compiled already, so a call only checks its arrays."""

    def __init__(self, op: Operation, executable: Executable) -> None:
        # The caller passes only the tensors, as the operation holds its numbers.
        feeds = [None if isinstance(term, MemoryDesc) else ImplicitOperand(term) for term in op.operands]
        super().__init__(feeds)
        self.op = op
        self.executable = executable

    def output_name(self, head: object, index: int) -> str:
        return "dst"

    def operand_name(self, head: Any, count: int, index: int) -> str:
        position = self.feeds[:index].count(None)  # among the tensors
        return f"input {position}" if position < len(self.op.inputs) else "dst"

    def inspect(self, head: Any, operands: Sequence[Any], outs: Sequence[Any]) -> Arguments:
        op = self.op
        if len(operands) != len(op.inputs):
            raise InvalidArguments(
                f"this {op.kind} takes {len(op.inputs)} inputs and dst=, not {len(operands)}"
            )
        if op.reads_dst:  # The destination is then the last operand too.
            operands = (*operands, *outs)
        return super().inspect(head, operands, outs)

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        op, engine = self.op, self.executable.engine
        for index, (actual, expected) in enumerate(zip(terms, (*op.operands, *op.outputs), strict=True)):
            if isinstance(expected, MemoryDesc) and actual != expected:
                raise InvalidArguments(
                    f"{arguments.name(index)} does not match its descriptor: it is {actual!r}, not {expected}"
                )
        transfer = transfer_for(op, arguments, devices, engine)
        if transfer is None:
            arguments.engine(devices, engine)  # This refuses an array that the engine cannot reach
        return transfer or self.executable


class Primitive(Generic[_D]):
    """A primitive is a compiled operation, which `PrimitiveDesc.create` makes.

    It holds no data, and any number of threads may execute it at once.
    """

    def __init__(self, desc: _D, op: Operation, name: str, executable: Executable) -> None:
        self.desc = desc
        self._name = name
        self._call = _PrimitiveCall(op, executable)
        self._has_shortcuts = not op.reads_dst

    def execute(self, *inputs: Array | None, dst: Destination, stream: object = None) -> None:
        """Run the operation on a Memory or an array for each of `op.inputs`, and write the result to `dst`.

        Each must match its descriptor in the operation. On a GPU this returns once the work is queued.
        """
        operands, outs = self._call.op.arrays_of_call(inputs, dst)
        if stream is None and self._has_shortcuts:
            self._call.run(operands, outs)
        else:
            self._call.run_general_path(None, operands, outs, stream)

    def bind(self, *inputs: Array | None, dst: Destination, stream: object = None) -> Callable[[], None]:
        """Return a function of no arguments that does as `execute` would with these arguments.

        They are checked once, here, and kept alive. Each call runs on whatever they hold at that time.
        """
        arguments = self._call.inspect(None, *self._call.op.arrays_of_call(inputs, dst))
        return self._call.bind_call(arguments, stream)

    def __repr__(self) -> str:
        return f"<primitive {self._name} on {self._call.executable.engine!r}: {self._call.op!r:.400}>"
