"""Primitives: an operation that one implementation has compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ..memory.arrays import MEMORY, Array
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..primitives.descriptors.operation import Operation
from .calls.arguments import Arguments, Feed, completed
from .calls.prepared import Prepared
from .calls.shortcut import Shortcuts
from .calls.site import Site
from .executable import Executable
from .transfer import across_engines

_D = TypeVar("_D")


class Primitive(Generic[_D]):
    """A compiled operation. It holds no data, and any number of threads may execute it at once."""

    def __init__(self, desc: _D, op: Operation, name: str, executable: Executable) -> None:
        self.desc, self._op, self._name, self._executable = desc, op, name, executable
        self._feeds = [None if isinstance(term, MemoryDesc) else Feed(term) for term in op.operands]
        self._site, self._shortcuts = Site(), Shortcuts()

    def execute(self, *inputs: Array, dst: Array, stream: object = None) -> None:
        """Run on a Memory or an array for each of `op.inputs`. A GPU returns once the work is queued."""
        if stream is not None or self._op.reads_dst or self._shortcuts.run(None, inputs, dst) is None:
            arguments, prepared = self._prepare(inputs, dst)
            prepared(arguments, stream)

    def bind(self, *inputs: Array, dst: Array, stream: object = None) -> Callable[[], None]:
        """Check the arguments once, and return a function that runs on whatever they then hold."""
        arguments, prepared = self._prepare(inputs, dst)
        return _claiming(prepared.bind(arguments, stream), arguments)

    def __repr__(self) -> str:
        return f"<primitive {self._name} on {self._executable.engine!r}: {self._op!r:.400}>"

    def _prepare(self, inputs: Sequence[Any], dst: Any) -> tuple[Arguments, Prepared]:
        op = self._op
        if len(inputs) != len(op.inputs):
            raise InvalidArguments(
                f"this {op.kind} takes {len(op.inputs)} inputs and dst=, not {len(inputs)}"
            )
        operands = inputs if len(inputs) == len(self._feeds) else completed((*inputs, dst), self._feeds)
        arguments = Arguments(operands, (dst,), self._operand_name, "dst")
        build = functools.partial(self._build, arguments)
        return arguments, self._site.prepared(None, arguments, build, self._shortcuts, self._feeds)

    def _operand_name(self, index: int) -> str:
        position = self._feeds[:index].count(None)
        return f"input {position}" if position < len(self._op.inputs) else "dst"

    def _build(self, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        op, engine = self._op, self._executable.engine
        for index, (found, expected) in enumerate(zip(terms, (*op.operands, op.dst), strict=True)):
            if isinstance(expected, MemoryDesc) and found != expected:
                raise InvalidArguments(
                    f"{arguments.name(index)} does not match its descriptor: it is {found!r}, not {expected}"
                )
        transfer = across_engines(op, arguments, devices, engine)
        if transfer is None:
            arguments.engine(devices, engine)
        return transfer or self._executable


def _claiming(run: Callable[[], None], arguments: Arguments) -> Callable[[], None]:
    """Make a bound call tell the lender of its destination of each write, if that library keeps track.

    PyTorch counts a tensor's versions, so that autograd can refuse a saved tensor that was overwritten.
    """
    library, holder = arguments.kinds[-1][0], arguments.holders[-1]
    lease = holder.lease if library is MEMORY else library.lease(holder)
    if lease is None:
        return run
    claim = library.claim

    def claim_and_run() -> None:
        claim(holder)
        run()

    return claim_and_run
