"""The vector kernel, which runs every elementwise box that is not transposed through shared memory.

The lanes of a vector lie along one loop of the box, and one run of that loop is a *line*. The box may also
have a short loop, such as the channels of a pixel, that a thread takes whole and interleaves or separates in
registers; its iterations are the *ways*. An *item* is one vector of lanes for each way, and is the unit of a
thread's work. To convert u8 RGB pixels to planes, an item is 16 lanes by 3 ways, and so 48 consecutive bytes
of the source.

If a line is not a whole number of items, the items run on from one line into the next. They then stay
aligned in the operands whose lines follow each other in memory, as the destination's must. Any other operand
is *torn*: an item that spans two lines finds its lanes of that operand in two places.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.scalar.expression import Value, at_most
from ....primitives.scalar.program import Program
from .bundles import Bundle, CoalescingBuffer, OperandWay
from .code import THREADS, Access, GpuCode
from .indexing import Nest, ceil_div, read_strides, stride_parameters
from .tensors import (
    GlobalTensor,
    LaneInput,
    LineBreak,
    evaluate_lanes,
    operand_tensors,
    pack_words,
    unpack_elements,
)


class VectorKernel(NamedTuple):
    """A vector kernel gives each thread a few items, all of which it loads before it computes any.

    With one lane and one way, this is the general strided kernel.
    """

    program: Program
    access: tuple[Access, ...]
    lanes: int
    ways: int
    unroll: int  # the items that each thread takes
    rank: int  # of the nest of loops over the items
    wide: bool  # whether offsets take 64 bits
    bundles: tuple[Bundle, ...] = ()
    torn: tuple[int, ...] = ()  # the numbers of the torn operands
    coalesced_vectors: int = 0  # in the first bundle, if that is stored through a `CoalescingBuffer`
    threads: int = THREADS

    @property
    def launch_count(self) -> int:
        """Half bytes that are stored singly take two launches, so that no two threads write a byte at once.

        The first launch stores the low halves, and the second the high ones.
        """
        for n in range(self.program.outputs):
            if self.program.operands[n].dtype.is_packed and self.access[n] is Access.STRIDED:
                return 2
        return 1

    def launch_geometry(
        self, lane_loop: Loop, way_loop: Loop, outer_loops: Sequence[Loop]
    ) -> tuple[int, list[int]]:
        """Return the number of blocks for a box with these loops, and the parameters that `emit` reads."""
        item_loop = Loop(
            lane_loop.extent // self.lanes, tuple(stride * self.lanes for stride in lane_loop.strides)
        )
        lines = math.prod(loop.extent for loop in outer_loops)
        if self.torn:  # an item may start anywhere in a line, so the nest counts lanes
            innermost, item_count = lane_loop, lane_loop.extent * lines // self.lanes
        else:
            innermost, item_count = item_loop, item_loop.extent * lines
        parameters = [0, item_count, *stride_parameters([*lane_loop.strides, *way_loop.strides], self.wide)]
        parameters += Nest.parameters([innermost, *outer_loops], self.rank, len(self.access), self.wide)
        return ceil_div(item_count, THREADS * self.unroll), parameters

    def emit(self, code: GpuCode) -> None:
        box = _VectorBox(self, code)
        indices = code.item_indices(self.unroll)
        # A thread past the end reads the last item again: with no branch, all loads are in flight at once.
        items = [_VectorItem(box, at_most(index, box.item_count - 1)) for index in indices]
        if self.coalesced_vectors:
            buffer = CoalescingBuffer(box.tensors[0], self.coalesced_vectors, self.unroll)
            for sweep, item in enumerate(items):
                buffer.put(sweep, self.bundles[0].in_memory_order(item.compute(), self.lanes))
            buffer.flush(indices, box.item_count, lambda index: box.item_offsets(index)[0])
        else:
            for index, item in zip(indices, items, strict=True):
                results = item.compute()
                with code.when(index < box.item_count):
                    item.store(results)


class _VectorBox:
    """A vector box is a box as the kernel sees it. Creating one reads the parameters and the positions."""

    def __init__(self, kernel: VectorKernel, code: GpuCode) -> None:
        self.kernel, self.code = kernel, code
        operand_count = len(kernel.access)
        self.launch_number = code.next_parameter()
        self.item_count = code.next_parameter()
        self.lane_strides = read_strides(code, operand_count, kernel.wide)
        self.way_strides = read_strides(code, operand_count, kernel.wide)
        self.nest = Nest(code, kernel.rank, operand_count, kernel.wide)
        self.tensors = operand_tensors(code, kernel.program, kernel.access)

    def item_offsets(self, index: Value) -> list[Value]:
        """Return each operand's offset at the first lane and the first way of an item."""
        return self.nest.offsets(index * self.kernel.lanes if self.kernel.torn else index)


class _VectorItem:
    """A vector item emits the code for one item: its loads on creation, then `compute` and `store`."""

    def __init__(self, box: _VectorBox, index: Value) -> None:
        self._box = box
        self._kernel = kernel = box.kernel
        self._offsets = box.item_offsets(index)
        if kernel.torn:
            self._lanes_left_in_line = box.nest.remaining(index * kernel.lanes)
            self._last_lane_offsets = box.nest.offsets(index * kernel.lanes + (kernel.lanes - 1))
        self._input_numbers = range(kernel.program.outputs, len(box.tensors))
        self._inputs: dict[OperandWay, list[LaneInput]] = {}
        for n, way in itertools.product(self._input_numbers, range(kernel.ways)):
            if kernel.access[n] is not Access.BUNDLE:
                self._inputs[n, way] = self._load_directly(n, way)
        self._bundle_elements = {
            bundle: self._load_bundle(bundle)
            for bundle in kernel.bundles
            if bundle.operand in self._input_numbers
        }

    def _offset(self, operand: int, way: int) -> Value:
        return self._offsets[operand] + self._box.way_strides[operand] * way

    def _load_directly(self, operand: int, way: int) -> list[LaneInput]:
        """Load the lanes of one way of an operand without a bundle."""
        box, lanes = self._box, self._kernel.lanes
        stride = box.lane_strides[operand]
        line_break = None
        if operand in self._kernel.torn:
            last_lane = self._last_lane_offsets[operand] + box.way_strides[operand] * way
            line_break = LineBreak(self._lanes_left_in_line, last_lane - stride * (lanes - 1))
        return box.tensors[operand].load(self._offset(operand, way), stride, lanes, line_break)

    def _load_bundle(self, bundle: Bundle) -> list[Value]:
        """Load the elements of a bundle.

        If the operand is torn and the item spans two lines, the bundle is moved back so as to stay within
        the first line. It then holds the wrong elements, which `_reload_if_torn` replaces.
        """
        operand, lanes = bundle.operand, self._kernel.lanes
        origin = self._offset(*bundle.members[0])
        if operand in self._kernel.torn:
            moved_lanes = at_most(self._lanes_left_in_line - lanes, 0).resized(origin.type, signed=True)
            origin += self._box.lane_strides[operand] * moved_lanes
        return bundle.load(self._box.tensors[operand], origin, lanes)

    def _reload_if_torn(self, bundle: Bundle, elements: Sequence[Value]) -> list[Value]:
        """Return a torn operand's `elements`, loaded again one by one if this item spans two lines."""
        code, bits = self._box.code, self._box.tensors[bundle.operand].bits
        words = [code.variable(word) for word in pack_words(elements, bits)]
        with code.when(self._lanes_left_in_line < self._kernel.lanes):
            by_member = [self._load_directly(*member) for member in bundle.members]
            reloaded = [element for lane in zip(*by_member, strict=True) for element in lane]
            for word, value in zip(words, pack_words(reloaded, bits), strict=True):
                word.set(value)
        return unpack_elements([[word.get() for word in words]], bits)

    def compute(self) -> dict[OperandWay, list[Value]]:
        """Evaluate the program, and return the lanes of each way of each output."""
        kernel = self._kernel
        lanes, ways = kernel.lanes, kernel.ways
        for bundle, elements in self._bundle_elements.items():
            if bundle.operand in kernel.torn:
                elements = self._reload_if_torn(bundle, elements)
            for first, member in enumerate(bundle.members):
                self._inputs[member] = elements[first :: len(bundle.members)]
        # To the program, the ways are only further lanes.
        inputs = []
        for n in self._input_numbers:
            inputs.append([value for way in range(ways) for value in self._inputs[n, way]])
        outputs = evaluate_lanes(self._box.code, kernel.program, inputs, lanes * ways)
        return {
            (n, way): values[way * lanes : (way + 1) * lanes]
            for n, values in enumerate(outputs)
            for way in range(ways)
        }

    def store(self, results: dict[OperandWay, list[Value]]) -> None:
        kernel, box = self._kernel, self._box
        for bundle in kernel.bundles:
            if bundle.operand < kernel.program.outputs:
                origin = self._offset(*bundle.members[0])
                values = bundle.in_memory_order(results, kernel.lanes)
                box.tensors[bundle.operand].store_consecutive(origin, values)
        for (n, way), values in results.items():
            if kernel.access[n] is not Access.BUNDLE:
                offset = self._offset(n, way)
                with self._in_due_launch(box.tensors[n], offset):
                    box.tensors[n].store(offset, box.lane_strides[n], values)

    def _in_due_launch(self, tensor: GlobalTensor, offset: Value) -> contextlib.AbstractContextManager[None]:
        """If the kernel is launched twice, run the `with` block only in the launch that stores at `offset`.

        Whole elements wait for the second launch, as they may overwrite an input that it reads.
        """
        due = tensor.half_of_byte(offset).resized("i32") if tensor.bits == 4 else 1
        if self._kernel.launch_count == 1:
            return contextlib.nullcontext()
        return self._box.code.when(self._box.launch_number.eq(due))
