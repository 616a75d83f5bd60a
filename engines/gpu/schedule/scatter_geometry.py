"""Chooses the kernel for the rows of a scatter, which on a GPU are just a box of updates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....primitives.planning.boxes import Box
from ....primitives.planning.plan import Stage
from ..kernels.code import Access
from ..kernels.scatters import ScatterKernel
from .alignment import AlignedBox, aligned_box
from .choices import LARGE_BOX, rounded_rank
from .geometry import BoxWork, cut_for_32_bit_indices

_UNROLL = 4


def _choose_kernel(aligned: AlignedBox, merge: str, has_vectors: bool) -> ScatterKernel:
    """Choose the kernel for a box. With `has_vectors`, its first loop has one index, and may be stored so."""
    program, operands = aligned.program, range(len(aligned.program.operands))
    lane_loop, *outer_loops = aligned.box.loops
    moving = [n for n in operands if lane_loop.strides[n]]
    for lanes in aligned.lane_choices(moving, lane_loop.extent) if has_vectors else [1]:
        candidates = [aligned.vector_access(n, lanes, [lane_loop], outer_loops) for n in operands]
        if None not in candidates:
            break
    access: tuple[Access, ...] = tuple(filter(None, candidates))
    is_large = aligned.box.size >= LARGE_BOX
    unroll = _UNROLL if is_large else 1
    rank = rounded_rank(len(aligned.box.loops))
    return ScatterKernel(
        program, merge, access, lanes, unroll, rank, aligned.wide, is_large and merge != "set"
    )


def scatter_launches(
    stage: Stage, residues: Sequence[int], strided_only: bool, base_alignments: Sequence[int] | None = None
) -> Iterator[tuple[ScatterKernel, list[BoxWork]]]:
    """Yield a kernel and its work for each box of updates. See `elementwise_launches` for the arguments."""
    for program, all_rows, merge in stage.scatter_tasks:
        for rows in all_rows:
            kept = rows.box.loops
            loops = (kept[0], *rows.along, *kept[1:]) if rows.across else (*rows.along, *kept)
            for box in cut_for_32_bit_indices(Box(loops, rows.box.args, rows.box.offsets)):
                has_vectors = rows.across and merge == "set" and not strided_only
                kernel = _choose_kernel(
                    aligned_box(program, box, residues, base_alignments), merge, has_vectors
                )
                yield kernel, [BoxWork(box, *kernel.launch_geometry(box))]
