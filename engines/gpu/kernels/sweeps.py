"""The sweep kernel, which runs a program that reads taps, such as a pool's, over several planes in turn.

Finding a result's taps and their weights takes far longer than combining them. But they are the same in each
*plane*, which is one iteration of a loop such as that over the batch. So a thread finds them once, and then
sweeps through a *stack* of planes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.scalar.expression import Value, at_most
from ....primitives.scalar.program import Program, TapHint
from .code import THREADS, Access, GpuCode
from .indexing import Divisor, Nest, ceil_div, read_strides, stride_parameters
from .tensors import GlobalTensor, LaneInput, operand_tensors


class SweepKernel(NamedTuple):
    """A sweep kernel gives each thread one vector of lanes, at the same place in each plane of a stack."""

    program: Program
    access: tuple[Access, ...]
    lanes: int
    unroll: int  # the planes whose taps a thread loads before it computes any
    steady: tuple[bool, ...]  # whether each operand is the same in all planes
    rank: int  # of the nest of loops over the vectors of one plane
    wide: bool  # whether offsets take 64 bits
    threads: int = THREADS
    launch_count: int = 1

    def launch_geometry(
        self, lane_loop: Loop, plane_loop: Loop, other_loops: Sequence[Loop], depth: int
    ) -> tuple[int, list[int]]:
        """Return the number of blocks for stacks of `depth` planes, and the parameters that `emit` reads."""
        vector_strides = tuple(stride * self.lanes for stride in lane_loop.strides)
        loops = [Loop(lane_loop.extent // self.lanes, vector_strides), *other_loops]
        vectors_in_plane = math.prod(loop.extent for loop in loops)
        item_count = vectors_in_plane * ceil_div(plane_loop.extent, depth)
        parameters = [0, item_count, depth, plane_loop.extent, *Divisor.parameters(vectors_in_plane)]
        parameters += stride_parameters([*lane_loop.strides, *plane_loop.strides], self.wide)
        parameters += Nest.parameters(loops, self.rank, len(self.access), self.wide)
        return ceil_div(item_count, THREADS), parameters

    def emit(self, code: GpuCode) -> None:
        operand_count = len(self.access)
        _, item_count, depth, plane_count = (code.next_parameter() for _ in range(4))
        vectors_in_plane = Divisor.read(code)
        lane_strides, plane_strides = (read_strides(code, operand_count, self.wide) for _ in range(2))
        nest = Nest(code, self.rank, operand_count, self.wide)
        tensors = operand_tensors(code, self.program, self.access)
        (index,) = code.item_indices(1)
        with code.when(index < item_count):
            stack, vector = vectors_in_plane.divide(index)
            starts = nest.offsets(vector)
            invariants = _Evaluation(self, code, tensors, lane_strides, starts, None)
            invariants.compute(self._invariant_instructions())

            stop = at_most(stack * depth + depth, plane_count)
            with code.loop(stack * depth, stop, self.unroll, rolled=True) as first:
                evaluations = []
                for n in range(self.unroll):  # All the loads come first. Past the end, a plane is read again.
                    plane = at_most(first + n, stop - 1).resized(starts[0].type)
                    offsets = [
                        start + plane * stride for start, stride in zip(starts, plane_strides, strict=True)
                    ]
                    evaluations.append(_Evaluation(self, code, tensors, lane_strides, offsets, invariants))
                    evaluations[-1].compute(fetches_of(self.program))
                for n, evaluation in enumerate(evaluations):
                    with code.when(first + n < stop):
                        evaluation.store()

    def _invariant_instructions(self) -> list[int]:
        is_invariant = self.program.invariant_instructions(self.steady, at_top_level=True)
        return [number for number, flag in enumerate(is_invariant) if flag]


def fetches_of(program: Program) -> list[int]:
    """Return the fetches of taps that a program always does, outside any loop."""
    always = program.needed(program.results, (), (), always=True)
    hints = ((number, program.code[number].literal) for number in always)
    return [number for number, hint in hints if isinstance(hint, TapHint)]


class _Evaluation:
    """A program's values in each lane of one plane, or without `invariants` those that all planes share."""

    def __init__(
        self,
        kernel: SweepKernel,
        code: GpuCode,
        tensors: Sequence[GlobalTensor],
        lane_strides: Sequence[Value],
        offsets: Sequence[Value],
        invariants: _Evaluation | None,
    ) -> None:
        self._program, self._code = kernel.program, code
        self._places = list(zip(tensors, offsets, lane_strides, strict=True))
        self._values: list[dict[int, Any]] = [
            dict(invariants._values[lane]) if invariants else {} for lane in range(kernel.lanes)
        ]
        self._inputs = {
            n: tensor.load(offset, stride, kernel.lanes)
            for n, (tensor, offset, stride) in enumerate(self._places)
            if n >= kernel.program.outputs and kernel.steady[n] == (invariants is None)
        }

    def compute(self, roots: Sequence[int]) -> list[list[Value]]:
        """Return the values of some instructions in each lane."""
        return [
            self._program.compute(self._code, roots, values, functools.partial(self._input, lane))
            for lane, values in enumerate(self._values)
        ]

    def _input(self, lane: int, instruction: int) -> LaneInput:
        return self._inputs[self._program.outputs + self._program.code[instruction].literal][lane]

    def store(self) -> None:
        results_by_output = zip(*self.compute(self._program.results), strict=True)
        for (tensor, offset, stride), results in zip(self._places, results_by_output, strict=False):
            tensor.store(offset, stride, results)
