"""Chooses the kernel and the launch geometry for each elementwise box of a stage.

A box gets a transpose kernel if an input is contiguous along another loop than the destination. It gets a
vector kernel with bundles if it interleaves a short loop, or if it is large and cannot be read in whole
vectors. A box that reads taps gets a sweep kernel if it has planes. Any other box gets a simple vector
kernel, with one way and no bundles.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import MAX_WAYS, Box, Loop, contiguous_loops
from ....primitives.planning.plan import Stage
from ....primitives.scalar.program import Program, Role
from ...codegen.patterns import Pattern, box_pattern, operand_pattern
from ..kernels.code import THREADS, VECTOR_BYTES, Access, GpuKernel
from ..kernels.indexing import floor_power_of_two
from ..kernels.vectors import VectorKernel
from .alignment import AlignedBox, aligned_box
from .bundle_geometry import choose_bundles
from .choices import LARGE_BOX, ChosenKernel, rounded_rank, unroll_factor
from .sweep_geometry import choose_sweep
from .tile_geometry import choose_tiles

MAX_BOX = 1 << 30  # elements; indices then fit in 32 bits, with room for a last partial block
_LONG_LINE = 256  # elements
_FEW_BOXES = 8  # so many boxes may each have launches of their own


class BoxWork(NamedTuple):
    """A box's work is the box, and the launch geometry with which a kernel covers it."""

    box: Box
    blocks: int
    parameters: list[int]
    threads: int = THREADS  # in each block


def cut_for_32_bit_indices(box: Box) -> Iterator[Box]:
    """Yield boxes of at most `MAX_BOX` elements that cover `box`, cutting its longest loop as needed."""
    if box.size > MAX_BOX:
        dim = max(range(len(box.loops)), key=lambda dim: box.loops[dim].extent)
        extent = box.loops[dim].extent
        cut = floor_power_of_two(extent - 1)
        yield from cut_for_32_bit_indices(box.sliced(dim, 0, cut))
        yield from cut_for_32_bit_indices(box.sliced(dim, cut, extent - cut))
    else:
        yield box


def _cut_off_line_ends(box: Box) -> list[Box]:
    """Cut the ends off long lines that are no whole vectors, if each line of the destination starts on one.

    Those are the rows of a padded matrix. Items cannot run on from one to the next, as in a dense one.
    """
    if len(box.loops) < 2 or box.size < LARGE_BOX or box.loops[0].extent < _LONG_LINE:
        return [box]
    (extent, strides), *outer_loops = box.loops
    end = extent % VECTOR_BYTES
    has_gaps = outer_loops[0].strides[0] != extent * strides[0]
    if not has_gaps or any(loop.strides[0] % VECTOR_BYTES for loop in outer_loops):
        return [box]
    if not extent * strides[0] % VECTOR_BYTES:
        return [box]
    return [box.sliced(0, 0, extent - end), box.sliced(0, extent - end, end)]


def _choose_simple(aligned: AlignedBox, max_lanes: int = VECTOR_BYTES, min_rank: int = 1) -> ChosenKernel:
    """Choose a simple vector kernel, with the longest vectors along the innermost loop that are allowed."""
    program = aligned.program
    operands = range(len(program.operands))
    lane_loop, *outer_loops = aligned.box.loops or [Loop(1, tuple(map(aligned.width, operands)))]
    moving = [n for n in operands if lane_loop.strides[n]]
    for lanes in aligned.lane_choices(moving, lane_loop.extent):  # the last is 1, which always serves
        candidates = [aligned.vector_access(n, lanes, [lane_loop], outer_loops) for n in operands]
        if lanes <= max_lanes and None not in candidates:
            break
    access = tuple(filter(None, candidates))
    rank = rounded_rank(max(1 + len(outer_loops), min_rank))
    kernel = VectorKernel(
        program, access, lanes, 1, unroll_factor(program, access, lanes), rank, aligned.wide
    )
    no_ways = Loop(1, (0,) * len(operands))
    return ChosenKernel(kernel, *kernel.launch_geometry(lane_loop, no_ways, outer_loops))


def _bundles_may_help(aligned: AlignedBox, simple: VectorKernel) -> bool:
    """Return whether a simple kernel takes close elements singly, or lacks the longest possible vectors."""
    strides = aligned.box.loops[0].strides
    moving = [n for n, stride in enumerate(strides) if stride]
    for n in moving:
        is_close = abs(strides[n]) <= MAX_WAYS * aligned.width(n)
        if (
            is_close
            and simple.access[n] is Access.STRIDED
            and aligned.program.operands[n].role is Role.ELEMENT
        ):
            return True
    return simple.lanes != aligned.lane_choices(moving)[0]


def _choose_for_pixels(aligned: AlignedBox) -> ChosenKernel | None:
    """Choose a kernel for a box whose innermost loop is short, as the channels of a pixel are.

    An input that is contiguous along that loop, and next along another than the destination, is a transpose
    of whole pixels. Otherwise the short loop becomes the ways of a kernel with bundles.
    """
    program = aligned.program
    for n in range(program.outputs, len(program.operands)):
        dims = contiguous_loops(aligned.box.loops, n, aligned.width(n))
        if len(dims) > 1 and dims[0] == 0 and dims[1] != 1:
            chosen = choose_tiles(aligned, n, pixel_rank=1)
            if chosen:
                return chosen
    return choose_bundles(aligned, lane_dim=1, way_dim=0)


def _choose_for_transpose(aligned: AlignedBox, pattern: Pattern) -> ChosenKernel | None:
    """Choose a kernel for a box that is interleaved or transposed, as its first such operand suggests."""
    program, box = aligned.program, aligned.box
    n = next(n for n in range(len(program.operands)) if operand_pattern(program, box, n) is pattern)
    contiguous_dim = contiguous_loops(box.loops, n, aligned.width(n))[0]
    if pattern is Pattern.INTERLEAVED:
        long_dim, short_dim = sorted((0, contiguous_dim), key=lambda dim: -box.loops[dim].extent)
        chosen = choose_bundles(aligned, lane_dim=long_dim, way_dim=short_dim)
        if chosen:
            return chosen
    return choose_tiles(aligned, n)


def _choose(aligned: AlignedBox, strided_only: bool, one_of_many: bool) -> ChosenKernel:
    """Choose the kernel for a box. If it is `one_of_many`, it should share a launch with the others."""
    if strided_only:
        return _choose_simple(aligned, max_lanes=1)
    if aligned.program.reads_taps:
        return choose_sweep(aligned) or _choose_simple(aligned)
    pattern = box_pattern(aligned.program, aligned.box)
    if pattern in (Pattern.INTERLEAVED, Pattern.TRANSPOSED):
        chosen = _choose_for_transpose(aligned, pattern)
        if chosen:
            return chosen
    simple = _choose_simple(aligned)
    assert isinstance(simple.kernel, VectorKernel)
    if one_of_many or aligned.box.size < LARGE_BOX or not _bundles_may_help(aligned, simple.kernel):
        return simple
    loops = aligned.box.loops
    if len(loops) > 1 and loops[0].extent <= MAX_WAYS:
        return _choose_for_pixels(aligned) or simple
    return choose_bundles(aligned, lane_dim=0) or simple


def _share_one_simple_kernel(boxes: dict[object, AlignedBox], choices: dict[object, ChosenKernel]) -> None:
    """Choose the simple kernels again with the fewest lanes and the highest rank that any of them has.

    They then mostly come out equal, so that one launch serves all their boxes.
    """
    simple = {
        key: chosen.kernel
        for key, chosen in choices.items()
        if isinstance(chosen.kernel, VectorKernel) and not chosen.kernel.bundles
    }
    if len(set(simple.values())) > 1:
        lanes = min(kernel.lanes for kernel in simple.values())
        rank = max(kernel.rank for kernel in simple.values())
        for key in simple:
            choices[key] = _choose_simple(boxes[key], lanes, rank)


def _schedule_boxes(
    program: Program,
    boxes: Sequence[Box],
    residues: Sequence[int],
    base_alignments: Sequence[int] | None,
    strided_only: bool,
) -> Iterator[tuple[GpuKernel, BoxWork]]:
    """Yield a kernel and its work for each box of one program, and for each tail that is left of one."""
    with_alignment = functools.partial(
        aligned_box, program, residues=residues, base_alignments=base_alignments
    )
    args_differ = len({box.args for box in boxes}) > 1  # as they do between the inputs of a concat
    boxes = [smaller for box in boxes for smaller in cut_for_32_bit_indices(box)]
    boxes = [smaller for box in boxes for smaller in _cut_off_line_ends(box)]
    one_of_many = args_differ and len(boxes) > _FEW_BOXES

    # Boxes that differ only in where they lie have the same key, and share one choice.
    aligned_boxes = [with_alignment(box) for box in boxes]
    keys = [(a.box.loops, a.start_residues, a.base_alignments, a.box.relative_offsets) for a in aligned_boxes]
    representatives: dict[object, AlignedBox] = dict(zip(keys, aligned_boxes, strict=True))
    choices = {key: _choose(aligned, strided_only, one_of_many) for key, aligned in representatives.items()}
    if args_differ:
        _share_one_simple_kernel(representatives, choices)

    for key, box in zip(keys, boxes, strict=True):
        chosen = choices[key]
        yield chosen.kernel, BoxWork(box, chosen.blocks, chosen.parameters)
        if chosen.tail is not None:  # that is the tail of the representative, so move it to this box
            distances = map(operator.sub, chosen.tail.offsets, representatives[key].box.offsets)
            tail = Box(chosen.tail.loops, box.args, tuple(map(operator.add, box.offsets, distances)))
            chosen = _choose_simple(with_alignment(tail), max_lanes=1)
            yield chosen.kernel, BoxWork(tail, chosen.blocks, chosen.parameters)


def elementwise_launches(
    stage: Stage,
    residues: Sequence[int],
    strided_only: bool = False,
    base_alignments: Sequence[int] | None = None,
) -> dict[GpuKernel, list[BoxWork]]:
    """Return the kernels for the elementwise boxes of a stage, each with the boxes that it runs over.

    `residues` and `base_alignments` have a number for each argument; see `alignment`. With `strided_only`,
    every box gets the general kernel, which has one lane.
    """
    work_by_kernel: dict[GpuKernel, list[BoxWork]] = {}
    for program, boxes in stage.map_tasks:
        for kernel, work in _schedule_boxes(program, boxes, residues, base_alignments, strided_only):
            work_by_kernel.setdefault(kernel, []).append(work)
    return work_by_kernel
