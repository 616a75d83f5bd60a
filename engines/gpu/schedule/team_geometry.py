"""Chooses the teams for the rows of a reduction, and when to cut those rows into pieces.

`kernels.teams` defines the terms. The numbers here were tuned on an H100.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.planning.plan import Stage
from ....primitives.planning.rows import GUARDED_STRETCH, Rows, round_up_to_power_of_two
from ....primitives.scalar.phases import phases_of
from ....primitives.scalar.program import Program
from ..kernels.code import SECTOR_BYTES, SHARED_BYTES, THREADS, VECTOR_BYTES
from ..kernels.exchanges import entry_bytes
from ..kernels.indexing import ceil_div, floor_power_of_two
from ..kernels.teams import ReductionKernel
from .alignment import AlignedBox, aligned_box
from .choices import Hardware, rounded_rank
from .geometry import BoxWork, cut_for_32_bit_indices
from .stash_geometry import with_stash
from .team_vectors import choose_vectors

_ENTRY_BYTES = 24 << 10  # of shared memory for a block's first level of entries; the rest take an eighth more
_MAX_INSTRUCTIONS = 4000  # in a thread
_MAX_HOLDING_TEAM = 512  # threads; a row that needs more to hold it is walked
_MAX_SLOTS = 8  # each holds an address too, so more short vectors than this leave room for few threads
_MAX_LANES_ACROSS = 4
_MAX_COLUMNS = 32  # that the teams of a block take side by side
_WIDE_PARTIAL_BYTES = 16  # A tree of such partial results leaves a thread registers for only half the column.
_FEW_SPANS, _MAX_SPANS = 256, 1024  # the two numbers of entries that a walking kernel is compiled for
_SMALL_BLOCK = THREADS // 2
_UNBOUNDED = 1 << 20  # as an upper limit that is never reached
# With fewer rows than `_FEW_ROWS`, one that is longer than `_LONG_ROW` is cut up, so as to fill the device.
_FEW_ROWS, _LONG_ROW = 512, 1 << 17


def _is_one_counted_pass(program: Program) -> bool:
    """Return whether a program is one pass that merges counts, as a variance is.

    Such a merge takes a division, except in a whole span, where the counts are literals.
    """
    phases = phases_of(program)
    return len(phases.usual_passes) == 1 and any(
        fold.combiner.counted and fold.guard is None for fold in phases.folds
    )


class _TeamLimits(NamedTuple):
    """Team limits bound a program's teams, however its operands are aligned.

    Rows are cut into pieces before any address is known, so their length can depend on nothing else.
    """

    held_elements: int  # in one thread
    lanes_across: int  # of a vector that lies across rows
    threads: int  # in a block
    entries: int  # that fit in a block's shared memory
    column_per_thread: int  # the elements of one column that a thread holds, where lanes lie across rows


def _team_limits(program: Program, across: bool, hardware: Hardware) -> _TeamLimits:
    phases = phases_of(program)
    guarded_bytes = sum(entry_bytes(fold) for fold in phases.folds if fold.guard is not None)
    usual_bytes = sum(entry_bytes(fold) for fold in phases.folds if fold.guard is None)
    if hardware.shared_bytes >= 2 * SHARED_BYTES:
        # A device with room for twice the entries need not narrow its teams for folds that seldom run.
        entry_size = max(usual_bytes, guarded_bytes, 4)
    else:
        entry_size = max(usual_bytes + guarded_bytes, 4)
    entries = floor_power_of_two(_ENTRY_BYTES // entry_size)

    if across and usual_bytes >= _WIDE_PARTIAL_BYTES and not _is_one_counted_pass(program):
        hardware = hardware._replace(held_elements=max(hardware.held_elements // 2, Hardware().held_elements))
    held = hardware.held_elements * (2 if across else 1)
    if _is_one_counted_pass(program):  # the last span of a row is slow, so the shorter the better
        held //= 2
    while held > 8 and held * (phases.usual_work + entry_size) > _MAX_INSTRUCTIONS:
        held //= 2
    if phases.all_guarded:  # such a kernel loops over its slots, and really holds just one
        held *= GUARDED_STRETCH

    if across:
        has_vectors = entries >= _MAX_LANES_ACROSS * THREADS and not phases.all_guarded
        lanes_across = _MAX_LANES_ACROSS if has_vectors else 1
        threads = min(THREADS, entries)
    else:
        lanes_across = 1
        threads = min(hardware.max_threads, entries * hardware.warp_size)
    return _TeamLimits(held, lanes_across, threads, entries, hardware.held_elements)


def _largest_team_across(rows: Rows, limits: _TeamLimits) -> int:
    """Return the threads that are left for each team, once a block covers up to 32 columns side by side."""
    columns = round_up_to_power_of_two(rows.box.loops[0].extent, limits.lanes_across, _MAX_COLUMNS)
    return max(limits.threads * limits.lanes_across // columns, 1)


def piece_length(hardware: Hardware, program: Program, rows: Rows) -> int | None:
    """Return the length of the pieces that these rows must be cut into, or None if they can stay whole."""
    limits, phases = _team_limits(program, rows.across, hardware), phases_of(program)
    if rows.across:  # a team must be able to hold its columns
        per_thread = min(limits.held_elements // limits.lanes_across, limits.column_per_thread)
        longest = max(_largest_team_across(rows, limits) * per_thread, limits.column_per_thread)
        if phases.all_guarded:
            longest *= GUARDED_STRETCH
        return longest if rows.length > longest else None
    too_long = rows.length > min(limits.entries, _MAX_SPANS) * hardware.warp_size * limits.held_elements
    long_row, few_rows = _LONG_ROW, _FEW_ROWS
    if len(phases.usual_passes) > 1:  # each pass would become kernels of its own, so cutting pays less often
        long_row, few_rows = _LONG_ROW * 2, _FEW_ROWS // 16
    too_few = rows.length > long_row and rows.box.size < few_rows
    return min(limits.threads, THREADS) * limits.held_elements if too_long or too_few else None


def _kernel_across(
    aligned: AlignedBox, rows: Rows, limits: _TeamLimits, strided_only: bool
) -> ReductionKernel:
    """Return a kernel whose lanes lie across rows. Each member is one thread."""
    if rows.length <= limits.column_per_thread:
        team_size = 1
        if rows.length <= 4:
            slots = operator.index(rows.length)
        else:  # round up to a multiple of 4, by comparisons, so that one recipe serves several lengths
            slots = next(count for count in range(8, 33, 4) if rows.length <= count)
        max_lanes = max(min(limits.held_elements // slots, _MAX_LANES_ACROSS), 1)
        lanes, access, _ = choose_vectors(aligned, rows, 1 if strided_only else max_lanes)
    else:
        lanes, access, _ = choose_vectors(aligned, rows, 1 if strided_only else limits.lanes_across)
        slots = min(limits.held_elements // lanes, limits.column_per_thread)
        team_size = round_up_to_power_of_two(
            ceil_div(rows.length, slots), 1, _largest_team_across(rows, limits)
        )
        slots = round_up_to_power_of_two(ceil_div(rows.length, team_size), slots, _UNBOUNDED)
    return ReductionKernel(
        aligned.program,
        access,
        across=True,
        lanes=lanes,
        slots=slots,
        member_size=1,
        team_size=team_size,
        threads=_SMALL_BLOCK if team_size == 1 else limits.threads,
        walked_spans=0,
        wide=aligned.wide,
    )


def _holding_team(
    program: Program, rows: Rows, lanes: int, limits: _TeamLimits, hardware: Hardware
) -> tuple[int, int]:
    """Return the size of a team that holds a row in its registers, and the slots of each thread."""
    vectors = round_up_to_power_of_two(rows.length, lanes, _UNBOUNDED) // lanes
    # Even a short row takes enough threads that one load of theirs fills a sector, at 2 bytes an element.
    threads_per_sector = SECTOR_BYTES // min(lanes * 2, VECTOR_BYTES)
    smallest = min(hardware.warp_size, max(vectors // 2, 1), threads_per_sector)
    team_size = max(vectors // (limits.held_elements // lanes), smallest)
    if not phases_of(program).all_guarded:
        team_size = max(team_size, min(vectors // _MAX_SLOTS, limits.threads, _MAX_HOLDING_TEAM))
    return team_size, vectors // team_size


def _walking_team(
    program: Program, rows: Rows, lanes: int, limits: _TeamLimits, hardware: Hardware
) -> tuple[int, int, int]:
    """Return the size of a team that walks a row, the slots of each thread, and the most spans in the row."""
    several_passes = len(phases_of(program).usual_passes) > 1
    team_size = limits.threads if several_passes else min(limits.threads, THREADS)
    slots = limits.held_elements // lanes
    if hardware.warp_size > 1 and lanes > 4 and not (several_passes or _is_one_counted_pass(program)):
        slots *= 2
    max_spans = min(limits.entries, _MAX_SPANS)
    span_length = hardware.warp_size * slots * lanes
    if slots > 2 * _MAX_SLOTS and rows.length <= max_spans * span_length // 2:
        slots //= 2
        span_length //= 2
    if rows.length <= _FEW_SPANS * span_length:
        max_spans = min(_FEW_SPANS, max_spans)
    return team_size, slots, max_spans


def _kernel_along(
    aligned: AlignedBox, rows: Rows, limits: _TeamLimits, strided_only: bool, hardware: Hardware
) -> ReductionKernel:
    """Return a kernel whose lanes lie along a row. It holds the row if a team can, and else walks it."""
    program = aligned.program
    is_held = rows.length <= min(limits.threads, _MAX_HOLDING_TEAM) * limits.held_elements
    lanes, access, ragged = choose_vectors(aligned, rows, 1 if strided_only else limits.held_elements)
    if is_held:
        team_size, slots = _holding_team(program, rows, lanes, limits, hardware)
        walked_spans = 0
        threads = min(max(team_size, _SMALL_BLOCK), limits.threads)
    else:
        team_size, slots, walked_spans = _walking_team(program, rows, lanes, limits, hardware)
        threads = team_size
    return ReductionKernel(
        program,
        access,
        across=False,
        lanes=lanes,
        slots=slots,
        member_size=min(team_size, hardware.warp_size),
        team_size=team_size,
        threads=threads,
        walked_spans=walked_spans,
        wide=aligned.wide,
        ragged=ragged,
    )


def _refine_held(kernel: ReductionKernel, rows: Rows) -> ReductionKernel:
    """Spare a kernel that holds its rows the cost of masking, where that can be done."""
    if rows.length == rows.last_length == kernel.span_length * kernel.members:
        return kernel._replace(exact_fit=True)
    has_unmasked_loop = kernel.member_size > 1 or kernel.across
    if not (_is_one_counted_pass(kernel.program) and kernel.members > 1 and has_unmasked_loop):
        return kernel
    # Masked spans are slow to count. Walk the row instead, so that only its last span is masked.
    if kernel.across:
        return kernel._replace(walked_spans=kernel.members)
    team_size = max(kernel.team_size // 8, kernel.member_size)
    return kernel._replace(walked_spans=kernel.members, team_size=team_size, threads=_SMALL_BLOCK)


def _choose_kernel(
    aligned: AlignedBox, rows: Rows, hardware: Hardware, strided_only: bool
) -> ReductionKernel:
    limits = _team_limits(aligned.program, rows.across, hardware)
    if rows.across:
        kernel = _kernel_across(aligned, rows, limits, strided_only)
    else:
        kernel = _kernel_along(aligned, rows, limits, strided_only, hardware)
    rank_over_rows = len(rows.box.loops) + (1 if rows.pieces.extent > 1 else 0)
    ranks = rounded_rank(rank_over_rows), rounded_rank(len(rows.along))
    kernel = kernel._replace(ranks=ranks, warp_size=hardware.warp_size)
    return with_stash(kernel, rows, hardware) if kernel.walked_spans else _refine_held(kernel, rows)


def _threads_to_start(kernel: ReductionKernel, rows: Rows) -> int:
    """Return the threads of each block. A team that is a whole block starts only the warps that it needs."""
    if (
        kernel.team_size == kernel.threads
        and kernel.cluster_blocks == 1
        and kernel.member_size > 1
        and rows.length < kernel.span_length * kernel.members
    ):
        return ceil_div(rows.length, kernel.span_length) * kernel.member_size
    return kernel.threads


def _cut_into_launches(rows: Rows) -> Iterator[Rows]:
    """Yield the rows for each launch.

    A last piece of odd length gets a launch of its own, so that it does not cost the other pieces their
    vectors. A box that is too large for 32-bit indices is cut up too.
    """
    count, strides = rows.pieces
    groups = [rows]
    if count > 1 and len(rows.along) == 1 and not rows.across and rows.last_length % VECTOR_BYTES:
        offsets = tuple(
            offset + (count - 1) * stride for offset, stride in zip(rows.box.offsets, strides, strict=True)
        )
        groups = [
            rows._replace(last_length=rows.length, pieces=Loop(count - 1, strides)),
            rows._replace(
                box=rows.box._replace(offsets=offsets), length=rows.last_length, pieces=Loop(1, strides)
            ),
        ]
    for group in groups:
        along = group.along if len(group.along) > 1 else (group.along[0]._replace(extent=group.length),)
        for box in cut_for_32_bit_indices(group.box):
            yield group._replace(box=box, along=along)


def team_launches(
    stage: Stage,
    hardware: Hardware,
    residues: Sequence[int],
    strided_only: bool,
    base_alignments: Sequence[int] | None = None,
) -> Iterator[tuple[ReductionKernel, list[BoxWork]]]:
    """Yield a kernel and its work for each box of rows. See `elementwise_launches` for the arguments."""
    for program, all_rows in stage.reduce_tasks:
        for rows in itertools.chain.from_iterable(map(_cut_into_launches, all_rows)):
            box = rows.box
            # The aligned box has all the loops, and starts with the one along which the lanes lie.
            loops = (*box.loops, *rows.along) if rows.across else (*rows.along, *box.loops)
            aligned = aligned_box(
                program, box._replace(loops=(*loops, rows.pieces)), residues, base_alignments
            )
            kernel = _choose_kernel(aligned, rows, hardware, strided_only)
            threads = _threads_to_start(kernel, rows)
            yield kernel, [BoxWork(box, *kernel.launch_geometry(rows), threads)]
