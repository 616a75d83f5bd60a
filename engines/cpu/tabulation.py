"""Turns a costly function of one 8- or 16-bit tensor into a table of all its results.

Each launch first runs the program itself on every possible bit pattern, or "code", of the input, and then
looks the elements up. So the results have the same bits as without a table, whatever scalars are passed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ...memory.dtypes import BF16, F16, DataType
from ...primitives.planning.boxes import Box, Loop
from ...primitives.planning.plan import MapTask, Stage
from ...primitives.scalar import composites
from ...primitives.scalar.expression import Value, bits_of
from ...primitives.scalar.program import Operand, Program, Recorder, Role
from ..launcher import Launcher
from ..streams import Stream
from .target import Target

MIN_TABULATED_ELEMENTS = 1 << 21  # From this size, filling the table hardly counts.
TABLE_ENTRY = "entry"  # an operation of the CPU alone: the entry of operand 2 whose index is operand 1

# Costs are in operations on f32. That of a look-up depends on the bytes in a vector.
_LOOKUP_COST = {64: 24, 32: 20, 16: 10}
_OPERATION_COST = {"const": 0, "input": 0, "bitcast": 0, "div": 8, "udiv": 16, "sqrt": 8}  # Others cost 1.


class _ElementCostCounter(Recorder):
    """A builder that adds up what a program costs for each element. A 64-bit operation counts twice."""

    def __init__(self, input_dtype: DataType) -> None:
        super().__init__()
        self.cost = 0
        self._input_dtype = input_dtype

    def apply(self, op: str, type: str, args: Sequence[Value], literal: object = None) -> Value:
        if op in composites.OPERATIONS and literal is not F16:
            return composites.expand(op, args, literal)
        value = super().apply(op, type, args, literal)
        if not self.is_uniform(value):
            self.cost += _OPERATION_COST.get(op, 1) * max(bits_of(type) // 32, 1)
        return value

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """Assume that a branch is skipped, as when a scalar exponent chooses a cheap form of a power.

        But a power of bytes is mostly a gamma curve, so that is assumed to need the general form.
        """
        is_taken = self.is_uniform(condition) and self._input_dtype.bits == 8 and otherwise.type[0] == "f"
        return then() if is_taken else otherwise


@functools.lru_cache(maxsize=1024)
def _index_operand(program: Program, target: Target) -> int | None:
    """Return the operand that a table would be indexed by, or None if a table cannot serve or is slower."""
    output, *inputs = program.operands
    tensors = [n for n, operand in enumerate(inputs, 1) if not operand.is_scalar]
    if program.outputs > 1 or len(tensors) != 1 or output.dtype.is_packed or program.has("call"):
        return None
    index = program.operands[tensors[0]]
    if index.role is not Role.ELEMENT or index.dtype.bits not in (8, 16):
        return None
    counter = _ElementCostCounter(index.dtype)
    program.evaluate(counter, [counter.input(operand) for operand in inputs])
    # Ordinary bf16 values have few codes. The other 16-bit types use more than the first-level cache holds.
    lookup_cost = _LOOKUP_COST[target.vector_bytes] * (1 if index.dtype is BF16 else index.dtype.width)
    return tensors[0] if counter.cost > lookup_cost else None


@functools.cache
def _lookup_program(output_dtype: DataType, index_dtype: DataType) -> Program:
    """Return the program that looks each element up. Its operands are the output, the index and the table."""
    recorder = Recorder()
    index = recorder.input(Operand(index_dtype))
    table = recorder.input(Operand(output_dtype, role=Role.TABLE))
    entry = recorder.apply(TABLE_ENTRY, table.type, (index, table))
    program, _ = recorder.finish([entry], [Operand(output_dtype)])
    return program


def tabulate(stage: Stage, target: Target) -> tuple[Stage, Stage] | None:
    """Return a stage that fills a table and a stage that reads it, or None if a table does not pay.

    Both take two more arguments than `stage`: the table, and an array of every code of the input.
    """
    if stage.row_tasks or not stage.map_tasks:
        return None
    (program, boxes), *other_tasks = stage.map_tasks
    n = _index_operand(program, target)
    if n is None or len({box.args for box in boxes}) > 1:
        return None
    if sum(box.size for box in boxes) < MIN_TABULATED_ELEMENTS:
        return None
    output_dtype, index_dtype = program.operands[0].dtype, program.operands[n].dtype
    table_arg, codes_arg = len(stage.args), len(stage.args) + 1

    args, strides = list(boxes[0].args), [0] * len(program.operands)  # The other operands are scalars.
    args[0], strides[0] = table_arg, output_dtype.width
    args[n], strides[n] = codes_arg, index_dtype.width
    fill_box = Box((Loop(1 << index_dtype.bits, tuple(strides)),), tuple(args), (0,) * len(args))
    lookup_boxes = [
        Box(
            tuple(Loop(loop.extent, (loop.strides[0], loop.strides[n], 0)) for loop in box.loops),
            (box.args[0], box.args[n], table_arg),
            (box.offsets[0], box.offsets[n], 0),
        )
        for box in boxes
    ]
    lookup_task = MapTask(_lookup_program(output_dtype, index_dtype), lookup_boxes)
    return (
        stage._replace(map_tasks=(MapTask(program, [fill_box]),), nbytes=0),
        stage._replace(map_tasks=(lookup_task, *other_tasks)),
    )


@functools.cache
def _all_codes(width: int) -> np.ndarray:
    """Return every bit pattern of so many bytes. The cache keeps the array alive for the launchers."""
    return np.arange(1 << (8 * width), dtype=f"u{width}")


class TabulatedLauncher(Launcher):
    """A launcher that runs the two stages of `tabulate`, with a temporary table."""

    def __init__(self, fill: Launcher, look_up: Launcher, program: Program, target: Target) -> None:
        self.name = look_up.name
        self._fill, self._look_up, self._target = fill, look_up, target
        index = next(operand for operand in program.operands[1:] if not operand.is_scalar)
        codes = _all_codes(index.dtype.width)
        self._codes_address = codes.ctypes.data
        self._table_bytes = len(codes) * program.operands[0].dtype.width

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        table = stream.engine.temporary(self._table_bytes, stream)
        words = [*words, table.address, self._codes_address]
        self._fill.launch(words, stream)
        self._look_up.launch(words, stream)

    def source(self, stage: Stage) -> str:
        stages = tabulate(stage, self._target)
        assert stages is not None
        return f"; A table\n{self._fill.source(stages[0])}\n; Its use\n{self._look_up.source(stages[1])}"
