"""The scatter kernel, whose threads write their updates in any order: by plain stores, or by atomics."""

from __future__ import annotations

from typing import NamedTuple

from ....primitives.planning.boxes import Box, Loop
from ....primitives.scalar.expression import Value, at_most
from ....primitives.scalar.program import NOWHERE, Program
from .code import THREADS, Access, GpuCode
from .indexing import Nest, ceil_div, log2, read_strides, stride_parameters
from .tensors import GlobalTensor, evaluate_lanes, operand_tensors

# Blocks that run at one time are spread over so many ranges of the updates, and so over a table's copies.
_RANGES = 64


class ScatterKernel(NamedTuple):
    """A scatter kernel gives each thread a few vectors of updates. A vector's lanes share their index."""

    program: Program
    merge: str  # as in `IndexedWrite`
    access: tuple[Access, ...]
    lanes: int
    unroll: int  # the vectors that each thread takes
    rank: int  # of the nest of loops over the vectors
    wide: bool  # whether offsets take 64 bits
    spreads_blocks: bool
    threads: int = THREADS

    @property
    def launch_count(self) -> int:
        return 1

    def launch_geometry(self, box: Box) -> tuple[int, list[int]]:
        """Return the number of blocks for a box of updates, and the parameters that `emit` reads."""
        (extent, strides), *outer_loops = box.loops
        vector_loop = Loop(extent // self.lanes, tuple(stride * self.lanes for stride in strides))
        vector_count = box.size // self.lanes
        blocks = ceil_div(vector_count, THREADS * self.unroll)
        blocks_per_range = ceil_div(blocks, _RANGES)
        parameters = [0, vector_count, blocks_per_range, *stride_parameters(strides, self.wide)]
        parameters += Nest.parameters([vector_loop, *outer_loops], self.rank, len(self.access), self.wide)
        return blocks_per_range * _RANGES if self.spreads_blocks else blocks, parameters

    def emit(self, code: GpuCode) -> None:
        program, count = self.program, len(self.access)
        _, vector_count, blocks_per_range = (code.next_parameter() for _ in range(3))
        lane_strides = read_strides(code, count, self.wide)
        nest = Nest(code, self.rank, count, self.wide)
        tensors = operand_tensors(code, program, self.access)
        block = code.block()
        if self.spreads_blocks:
            block = (block & (_RANGES - 1)) * blocks_per_range + (block >> log2(_RANGES))

        updates = []  # All are computed before any is written, so that their loads are in flight at once.
        for n in range(self.unroll):
            index = (block * self.unroll + n) * THREADS + code.thread()
            offsets = nest.offsets(at_most(index, vector_count - 1))
            inputs = [
                tensors[n].load(offsets[n], lane_strides[n], self.lanes)
                for n in range(program.outputs, count)
            ]
            updates.append((index, offsets, evaluate_lanes(code, program, inputs, self.lanes)))
        for index, offsets, (*values, distances) in updates:
            with code.when((index < vector_count) & ~distances[0].eq(NOWHERE)):
                for n, lanes in enumerate(values):
                    target = offsets[n].resized("i64", signed=True) + distances[0]
                    if self.merge == "set":
                        tensors[n].store(target, lane_strides[n].resized("i64", signed=True), lanes)
                    else:
                        self._merge(code, tensors[n], target, lanes[0])

    def _merge(self, code: GpuCode, tensor: GlobalTensor, target: Value, value: Value) -> None:
        """Merge a value into its target, unless that is known to change nothing. A maximum only grows."""
        address = tensor.address(target)
        if self.merge == "max":
            (seen,) = code.load(tensor.number, address, value.type, 1)
            may_change = seen.ult(value)
        else:
            may_change = ~value.eq(0)
        with code.when(may_change):
            code.update_atomically(self.merge, tensor.number, address, value)
