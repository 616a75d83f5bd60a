"""Runs **opaque** stages, whose work the planner cannot see: users' own code, and transfers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..memory.desc import MemoryDesc
from ..memory.storage import Memory, buffer_of
from ..memory.symbolic import call_on_replay
from ..primitives.descriptors.operation import Operation
from ..primitives.planning.plan import Plan, Stage
from .backend import Backend
from .executable import Executable
from .launcher import Launcher
from .streams import Stream


class _UserLauncher(Launcher):
    def __init__(
        self, name: str, args: Sequence[object], engine: Backend, function: Callable[..., None]
    ) -> None:
        self.name = name
        *inputs, dst = args
        # An operation of several results has a tuple for its destination, with None for each that it omits.
        self._dst = dst if isinstance(dst, tuple) else None
        self._args = args if self._dst is None else [*inputs, *filter(None, self._dst)]
        self._engine = engine
        self._function = function

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        engine = self._engine
        values = [
            Memory(arg, engine, engine.at(word, arg.nbytes)) if isinstance(arg, MemoryDesc) else word
            for arg, word in zip(self._args, words, strict=True)
        ]
        # The function may use these on any stream. Submitting an empty write to them before it and after it
        # puts its work between that of the stages around it.
        buffers = [buffer_of(value) for value in values if isinstance(value, Memory)]
        engine.submit(lambda _: None, stream, (), buffers)
        if self._dst is None:
            dst = values.pop()
        else:
            dst = tuple(reversed([desc and values.pop() for desc in reversed(self._dst)]))
        self._function(*values, dst=dst, stream=stream)
        engine.submit(lambda _: None, stream, (), buffers)


def user_launcher(
    name: str, args: Sequence[object], engine: Backend, function: Callable[..., None]
) -> Launcher:
    """Return a launcher that calls a user's `function(*inputs, dst=, stream=)`.

    The function gets a `Memory` for each of `args` that is a descriptor, and a number for each other.
    """
    return call_on_replay(_UserLauncher, name, args, engine, function)


def custom_kernel_launcher(plan: Plan, stage: Stage, engine: Backend) -> Launcher:
    """Return the launcher of a graph's stage that is a user's `CustomKernel`."""
    assert stage.custom is not None
    return user_launcher("custom", [plan.args[arg] for arg in stage.args], engine, stage.custom)


def opaque_executable(
    op: Operation, read_operands: Sequence[int], engine: Backend, launcher: Launcher, label: str
) -> Executable:
    """Return an executable that runs a whole operation as one stage.

    The launcher takes the operands whose indices are `read_operands`, and then the destination. Any input
    that overlaps the destination is copied first, except the destination itself if the operation reads it.
    """
    args = tuple[Any, ...]((*op.operands, *op.outputs))
    dst = len(op.operands)
    outputs = range(dst, len(args))
    in_place = frozenset([(dst - 1, dst)] if op.reads_dst else [])
    stage = Stage(node=0, name=label, map_tasks=(), args=(*read_operands, *outputs), nbytes=0)
    plan = Plan(args, inputs=len(op.operands), outputs=len(outputs), stages=(stage,), in_place=in_place)
    return Executable(plan, engine, [launcher], label)
