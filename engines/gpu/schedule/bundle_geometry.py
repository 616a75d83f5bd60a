"""Chooses a vector kernel with bundles, for short loops, small strides, and lines that are odd or misaligned.

`kernels.vectors` and `kernels.bundles` define the terms.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator

from ....primitives.planning.boxes import MAX_WAYS, Box, Loop
from ....primitives.scalar.program import Program, Role
from ..kernels.bundles import Bundle, OperandWay
from ..kernels.code import SHARED_BYTES, THREADS, VECTOR_BYTES, Access
from ..kernels.indexing import floor_power_of_two
from ..kernels.tensors import WORD_BYTES, chunk_bytes
from ..kernels.vectors import VectorKernel
from .alignment import AlignedBox
from .choices import LARGE_BOX, MAX_INSTRUCTIONS, ChosenKernel, rounded_rank, unroll_factor

_LONG_LINE = 8  # items in a line, from which on few items span two lines
_ITEM_BYTES = 64  # what an item should write, where each pixel is a whole number of vectors

_BundleMembers = dict[OperandWay, int]  # each member's distance from the first, in elements


class _ItemLayout:
    """An item layout is a box cut into items with a given number of lanes. It finds the items' bundles.

    The lanes lie along the loop `lane_dim`, and the ways along `way_dim` if there is one. `n` is the number
    of an operand.
    """

    def __init__(self, aligned: AlignedBox, lane_dim: int, way_dim: int | None, lanes: int) -> None:
        self._aligned, self._lanes = aligned, lanes
        self._lane_dim, self._way_dim = lane_dim, way_dim
        self._operands, self._outputs = aligned.program.operands, aligned.program.outputs
        loops = aligned.box.loops
        self.lane_loop = loops[lane_dim]
        self.way_loop = Loop(1, (0,) * len(self._operands)) if way_dim is None else loops[way_dim]
        self.outer_loops = [loop for dim, loop in enumerate(loops) if dim not in (lane_dim, way_dim)]
        self.ways = operator.index(self.way_loop.extent)
        self._items_span_lines = self.lane_loop.extent % lanes != 0
        self.torn: tuple[int, ...] = ()
        self._tail_lanes = 0  # what is left of the last line after the last whole item
        if self._items_span_lines:
            self.torn = tuple(n for n in range(len(self._operands)) if not self._lines_run_on(n))
            lines = math.prod(loop.extent for loop in self.outer_loops)
            self._tail_lanes = self.lane_loop.extent * lines % lanes

    def _lines_run_on(self, n: int) -> bool:
        """Return whether each line of an operand starts one stride after the end of the line before."""
        pairs = itertools.pairwise([self.lane_loop, *self.outer_loops])
        return all(outer.strides[n] == inner.extent * inner.strides[n] for inner, outer in pairs)

    def _suits_a_bundle(self, n: int) -> bool:
        """Return whether an operand's lanes are aligned elements that lie close together."""
        operand, width, stride = self._operands[n], self._aligned.width(n), self.lane_loop.strides[n]
        if n in self.torn:
            # An item that spans two lines is loaded twice, which pays only for long lines of small elements.
            if self._lanes < 4 or operand.dtype.bits not in (8, 16):
                return False
            if self.lane_loop.extent < _LONG_LINE * self._lanes:
                return False
        if operand.role is not Role.ELEMENT or self._aligned.element_access(n) is not Access.STRIDED:
            return False
        return 0 < abs(stride) <= max(MAX_WAYS, operand.ways) * width and not stride % width

    def _distance(self, first: OperandWay, other: OperandWay) -> int | None:
        """Return how many elements `other` lies after `first`, or None if they cannot share a bundle."""
        box = self._aligned.box
        (m, first_way), (n, other_way) = first, other
        is_output = n < self._outputs
        if box.args[m] != box.args[n] or self._operands[m].dtype != self._operands[n].dtype:
            return None
        if (m < self._outputs) != is_output:
            return None
        if any(loop.strides[m] != loop.strides[n] for loop in (self.lane_loop, *self.outer_loops)):
            return None
        first_offset = box.offsets[m] + first_way * self.way_loop.strides[m]
        other_offset = box.offsets[n] + other_way * self.way_loop.strides[n]
        distance, width = other_offset - first_offset, self._aligned.width(n)
        # The members of an output's bundle must all lie before its next lane.
        limit = self.lane_loop.strides[n] - width if is_output else MAX_WAYS * width
        if abs(distance) <= limit and not distance % width:
            return operator.index(distance // width)
        return None

    def bundle_groups(self) -> Iterator[_BundleMembers]:
        """Yield the groups of operand ways that lie close enough together to share a bundle."""
        operands = [n for n in range(len(self._operands)) if self._suits_a_bundle(n)]
        pending = list(itertools.product(operands, range(self.ways)))
        while pending:
            first, *others = pending
            members, pending = {first: 0}, []
            for other in others:
                distance = self._distance(first, other)
                if distance is None:
                    pending.append(other)
                else:
                    members[other] = distance
            yield members

    def _common_chunk_size(self, n: int, largest: int) -> int:
        """Return the largest chunk, up to `largest` bytes, in which all items are misaligned alike, or 0."""
        jumps = []  # the distances between items, other than whole items along a line
        if n in self.torn or not self._items_span_lines:
            jumps += [loop.strides[n] for loop in self.outer_loops]
        if n in self.torn:
            jumps.append(self.lane_loop.strides[n])
        size = min(largest, self._aligned.base_alignments[n])
        while size and any(jump % (size * self._aligned.units_per_byte(n)) for jump in jumps):
            size //= 2
        return size

    def bundle(self, members: _BundleMembers) -> Bundle | None:
        """Return the bundle for a group, or None if it can have none.

        A bundle of outputs must be whole aligned chunks without gaps. One of inputs in a small box must be
        aligned too, as other bundles need a kernel that is compiled for their misalignment.
        """
        aligned = self._aligned
        n, way = next(iter(members))
        bits, width, units = self._operands[n].dtype.bits, aligned.width(n), aligned.units_per_byte(n)
        stride = operator.index(self.lane_loop.strides[n] // width)
        if self._lanes * stride * bits % 8:  # every other item would start in the middle of a byte
            return None
        full_size = chunk_bytes(bits, self._lanes * abs(stride))
        chunk_size = self._common_chunk_size(n, full_size)
        origin = aligned.start_residues[n] + way * self.way_loop.strides[n]
        distances = tuple(members.values())
        is_output = n < self._outputs
        if is_output and sorted(distances) != list(range(stride)):
            return None
        must_be_aligned = is_output or aligned.box.size < LARGE_BOX
        if must_be_aligned and (
            chunk_size < full_size or (origin + min(distances) * width) % (chunk_size * units)
        ):
            return None
        if chunk_size >= min(full_size, WORD_BYTES):
            misalignment = operator.index(origin % (chunk_size * units))
            return Bundle(tuple(members), distances, stride, chunk_size, misalignment)
        if bits != 4 and aligned.base_alignments[n] >= WORD_BYTES:  # the kernel shifts words into place
            return Bundle(tuple(members), distances, stride, WORD_BYTES, None)
        return None

    def direct_access(self, n: int) -> Access | None:
        """Return the access to an operand that is in no bundle, or None if it cannot do without one."""
        access = self._aligned.element_access(n)
        if n < self._outputs or access is Access.UNALIGNED:
            return None
        if access is Access.STRIDED and not self.lane_loop.strides[n]:
            return Access.CONSTANT
        if self._operands[n].role is Role.COUNTER and n not in self.torn:
            jumps = [self.way_loop] if self._items_span_lines else [self.way_loop, *self.outer_loops]
            return self._aligned.counter_access(n, self._lanes, self.lane_loop, jumps)
        return access

    def tail(self) -> Box | None:
        """Return the end of the last line, which is less than an item, or None if nothing is left."""
        box = self._aligned.box
        for dim, (extent, _) in enumerate(box.loops):
            if dim == self._lane_dim:
                count = self._tail_lanes
            elif dim == self._way_dim:
                count = extent
            else:
                count = 1
            box = box.sliced(dim, extent - count, count)
        if not self._tail_lanes:
            return None
        return box._replace(loops=tuple(loop for loop in box.loops if loop.extent > 1))


def _is_heavy(program: Program, item_size: int) -> bool:
    """Return whether an item of so many elements takes so many registers that few blocks run at once."""
    return item_size * len(program.code) > MAX_INSTRUCTIONS


def _with_coalescing(kernel: VectorKernel) -> VectorKernel:
    """Give a kernel a coalescing buffer if one bundle has all that an item writes, in several vectors."""
    program = kernel.program
    bundle = kernel.bundles[0] if kernel.bundles else None
    if bundle is None or bundle.operand != 0 or len(bundle.members) != program.outputs * kernel.ways:
        return kernel
    item_bits = kernel.lanes * bundle.stride * program.operands[0].dtype.bits
    vectors, spare_bits = divmod(item_bits, 8 * VECTOR_BYTES)
    if spare_bits or vectors < 2 or _is_heavy(program, kernel.lanes * kernel.ways):
        return kernel
    max_sweeps = SHARED_BYTES // (THREADS * VECTOR_BYTES * vectors)
    if not max_sweeps:
        return kernel
    unroll = min(kernel.unroll, floor_power_of_two(max_sweeps))
    return kernel._replace(coalesced_vectors=vectors, unroll=unroll)


def _bundle_lane_choices(aligned: AlignedBox, lane_dim: int, way_dim: int | None) -> list[int]:
    """Return the numbers of lanes to try, the best first."""
    program, loops = aligned.program, aligned.box.loops
    extent, strides = loops[lane_dim]
    moving = [n for n in range(len(program.operands)) if strides[n]]
    # In a large box the lanes need not divide the extent, as items may span lines.
    *choices, _one_lane = aligned.lane_choices(moving, extent if aligned.box.size < LARGE_BOX else 0)
    pixel_bytes = program.operands[0].ways * aligned.width(0)
    if pixel_bytes % VECTOR_BYTES == 0:
        return [max(_ITEM_BYTES // pixel_bytes, 1)]
    ways = 1 if way_dim is None else loops[way_dim].extent
    # Pass over a heavy item if the next shorter one still writes whole vectors.
    while len(choices) > 1 and _is_heavy(program, choices[0] * ways):
        if choices[1] * ways * pixel_bytes % VECTOR_BYTES:
            break
        del choices[0]
    return choices


def choose_bundles(aligned: AlignedBox, lane_dim: int, way_dim: int | None = None) -> ChosenKernel | None:
    """Choose a vector kernel with bundles for a box, or return None if none suits it.

    The lanes are to lie along the loop `lane_dim`, and the ways along `way_dim` if that is given.
    """
    program = aligned.program
    operands = range(len(program.operands))
    for lanes in _bundle_lane_choices(aligned, lane_dim, way_dim):
        layout = _ItemLayout(aligned, lane_dim, way_dim, lanes)
        if layout.lane_loop.extent < lanes or any(n < program.outputs for n in layout.torn):
            continue
        candidates = [layout.bundle(members) for members in layout.bundle_groups()]
        bundles = tuple(filter(None, candidates))
        in_bundles = {n for bundle in bundles for n, _ in bundle.members}
        accesses = [Access.BUNDLE if n in in_bundles else layout.direct_access(n) for n in operands]
        if None in candidates or None in accesses:
            continue
        access = tuple(filter(None, accesses))
        unroll = unroll_factor(program, access, lanes * layout.ways)
        rank = rounded_rank(1 + len(layout.outer_loops))
        kernel = VectorKernel(
            program, access, lanes, layout.ways, unroll, rank, aligned.wide, bundles, layout.torn
        )
        if aligned.box.size >= LARGE_BOX:
            kernel = _with_coalescing(kernel)
        blocks, parameters = kernel.launch_geometry(layout.lane_loop, layout.way_loop, layout.outer_loops)
        return ChosenKernel(kernel, blocks, parameters, layout.tail())
    return None
