"""The sweep kernel, which runs a program that reads taps, such as a pool's, over several planes in turn.

Finding a result's taps and their weights takes far longer than combining them. But they are the same in each
*plane*, which is one iteration of a loop such as that over the batch. So a thread finds them once, and then
sweeps through a *stack* of planes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.scalar.expression import Value, at_most
from ....primitives.scalar.program import Program
from .code import THREADS, Access, GpuCode
from .indexing import Divisor, Nest, ceil_div, read_strides, stride_parameters
from .tensors import LaneInput, operand_tensors


class SweepKernel(NamedTuple):
    """A sweep kernel gives each thread one vector of lanes, at the same place in each plane of a stack."""

    program: Program
    access: tuple[Access, ...]
    lanes: int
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
        program, operand_count = self.program, len(self.access)
        _, item_count, depth, plane_count = (code.next_parameter() for _ in range(4))
        vectors_in_plane = Divisor.read(code)
        lane_strides, plane_strides = (read_strides(code, operand_count, self.wide) for _ in range(2))
        nest = Nest(code, self.rank, operand_count, self.wide)
        tensors = operand_tensors(code, program, self.access)
        inputs: dict[int, list[LaneInput]] = {}
        values_by_lane: list[dict[int, Any]] = [{} for _ in range(self.lanes)]

        def compute(roots: Sequence[int], lane: int) -> list[Value]:
            def supply(instruction: int) -> LaneInput:
                return inputs[program.outputs + program.code[instruction].literal][lane]

            return program.compute(code, roots, values_by_lane[lane], supply)

        (index,) = code.item_indices(1)
        with code.when(index < item_count):
            stack, vector = vectors_in_plane.divide(index)
            starts = nest.offsets(vector)
            for n in range(program.outputs, operand_count):
                if self.steady[n]:
                    inputs[n] = tensors[n].load(starts[n], lane_strides[n], self.lanes)
            is_invariant = program.invariant_instructions(self.steady, at_top_level=True)
            for lane in range(self.lanes):
                compute([number for number, flag in enumerate(is_invariant) if flag], lane)

            first_plane = stack * depth
            with code.loop(first_plane, at_most(first_plane + depth, plane_count), 1) as plane:
                offsets = [
                    start + plane.resized(stride.type) * stride
                    for start, stride in zip(starts, plane_strides, strict=True)
                ]
                for n in range(program.outputs, operand_count):
                    if not self.steady[n]:
                        inputs[n] = tensors[n].load(offsets[n], lane_strides[n], self.lanes)
                results_by_lane = [compute(program.results, lane) for lane in range(self.lanes)]
                for n, results in enumerate(zip(*results_by_lane, strict=True)):
                    tensors[n].store(offsets[n], lane_strides[n], results)
