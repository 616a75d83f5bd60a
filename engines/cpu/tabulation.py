"""Turns a costly function of one 8- or 16-bit tensor into a table of all its results.

The table is filled at each launch by the program itself, so it has the same bits whatever numbers come.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ...memory.dtypes import BF16, F16, DataType
from ...primitives.planning.boxes import Box, Loop
from ...primitives.planning.plan import MapTask, Stage
from ...primitives.scalar import composites
from ...primitives.scalar.expression import Operand, Program, Recorder, Role, Value, bits_of
from ..launcher import Launcher
from ..streams import Stream
from .target import Target

LEAST_SIZE = 1 << 21  # elements, from which filling the table hardly counts
ENTRY = "entry"  # an operation of the CPU alone: the entry of operand 2 that operand 1 numbers
_LOOKUP = {64: 24, 32: 20, 16: 10}  # takes as long as so many operations on f32, by the bytes in a vector
_WEIGHTS = {"const": 0, "input": 0, "bitcast": 0, "div": 8, "udiv": 16, "sqrt": 8}


class _Counter(Recorder):
    """Adds up the bits that a program computes for each element."""

    def __init__(self, source: DataType) -> None:
        super().__init__()
        self.bits, self._source = 0, source

    def apply(self, op: str, type: str, args: Sequence[Value], literal: object = None) -> Value:
        if op in composites.OPERATIONS and literal is not F16:
            return composites.expand(op, args, literal)
        value = super().apply(op, type, args, literal)
        self.bits += _WEIGHTS.get(op, 1) * max(bits_of(type), 32) * (not self.is_uniform(value))
        return value

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """A number may choose a cheap form. A power of bytes, which is mostly a gamma, is taken not to."""
        general = self.is_uniform(condition) and self._source.bits == 8 and otherwise.type[0] == "f"
        return then() if general else otherwise


@functools.lru_cache(maxsize=1024)
def _argument(program: Program, target: Target) -> int | None:
    """The operand that a table would be indexed by, if there is one and that would pay."""
    output, *inputs = program.operands
    tensors = [n for n, operand in enumerate(program.operands) if n and not operand.is_scalar]
    if program.outputs > 1 or len(tensors) != 1 or output.dtype.is_packed or program.has("call"):
        return None
    source = program.operands[tensors[0]]
    if source.role is not Role.ELEMENT or source.dtype.bits not in (8, 16):
        return None
    counter = _Counter(source.dtype)
    program.evaluate(counter, [counter.input(operand) for operand in inputs])
    # Ordinary bf16 values have few codes. The other 16-bit types use more than the first-level cache holds.
    lookup = _LOOKUP[target.vector_bytes] * (1 if source.dtype is BF16 else source.dtype.width)
    return tensors[0] if counter.bits > 32 * lookup else None


@functools.cache
def _lookup(output: DataType, source: DataType) -> Program:
    recorder = Recorder()
    index, table = recorder.input(Operand(source)), recorder.input(Operand(output, role=Role.TABLE))
    found = recorder.apply(ENTRY, table.type, (index, table))
    return recorder.finish([found], [Operand(output)])[0]


def tabulated(stage: Stage, target: Target) -> tuple[Stage, Stage] | None:
    """A stage that fills a table, and one that reads it. Two more arguments are the table and every input."""
    if stage.reduce_tasks or not stage.map_tasks:
        return None
    (program, boxes), *others = stage.map_tasks
    n = _argument(program, target)
    if n is None or len({box.args for box in boxes}) > 1 or sum(box.size for box in boxes) < LEAST_SIZE:
        return None
    (output, source), table = (program.operands[each].dtype for each in (0, n)), len(stage.args)
    args, strides = list(boxes[0].args), [0] * len(program.operands)
    args[0], args[n], strides[0], strides[n] = table, table + 1, output.width, source.width
    every = Box((Loop(1 << source.bits, tuple(strides)),), tuple(args), (0,) * len(args))
    looked = [
        Box(
            tuple(Loop(extent, (steps[0], steps[n], 0)) for extent, steps in box.loops),
            (box.args[0], box.args[n], table),
            (box.offsets[0], box.offsets[n], 0),
        )
        for box in boxes
    ]
    return (
        stage._replace(map_tasks=(MapTask(program, [every]),), nbytes=0),
        stage._replace(map_tasks=(MapTask(_lookup(output, source), looked), *others)),
    )


@functools.cache
def _every(width: int) -> np.ndarray:
    return np.arange(1 << 8 * width, dtype=f"u{width}")


class Tabulated(Launcher):
    def __init__(self, fill: Launcher, look: Launcher, program: Program, target: Target) -> None:
        self.name, self._fill, self._look, self._target = look.name, fill, look, target
        every = _every(next(each.dtype.width for each in program.operands[1:] if not each.is_scalar))
        self._inputs, self._nbytes = every.ctypes.data, len(every) * program.operands[0].dtype.width

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        table = stream.engine.temporary(self._nbytes, stream)
        words = [*words, table.address, self._inputs]
        self._fill.launch(words, stream)
        self._look.launch(words, stream)

    def source(self, stage: Stage) -> str:
        stages = tabulated(stage, self._target)
        assert stages is not None
        return f"; A table\n{self._fill.source(stages[0])}\n; Its use\n{self._look.source(stages[1])}"
