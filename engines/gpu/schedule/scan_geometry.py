"""Chooses the teams for the rows of a scan, and when to cut their blocks into pieces.

`kernels.scans` defines the terms. The numbers here were tuned on an H100.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....primitives.planning.boxes import Box, Loop
from ....primitives.planning.plan import Stage
from ....primitives.planning.rows import round_up_to_power_of_two
from ....primitives.planning.scan_rows import ScanRows
from ....primitives.scalar.phases import varying_values
from ....primitives.scalar.program import Program, Role
from ....primitives.scalar.scans import scans_of
from ..kernels.code import VECTOR_BYTES, Access
from ..kernels.exchanges import entry_bytes
from ..kernels.indexing import ceil_div, log2
from ..kernels.scans import TEAM_COUNTERS, ScanKernel
from ..kernels.spans import SpanShape
from .alignment import AlignedBox, aligned_box
from .choices import Hardware, rounded_rank
from .geometry import BoxWork, cut_for_32_bit_indices

_THREADS = 64  # in a block; small ones spread few teams evenly over the device
_PARTIAL_BYTES = 192  # that a thread holds of its elements' partials
_MAX_HELD, _MIN_HELD = 16, 4  # elements
_USUAL_HELD_OF_WINDOW = 8  # a thread holds more of a rolling window only if that saves splitting it
_MAX_INSTRUCTIONS = 2000  # in a thread
_MAX_SLOTS = 8  # along a row
_SECTOR_THREADS = 4  # that share a short row, so that a load fills its sectors
_MAX_TEAM_ACROSS = 8
_BYTES_ACROSS = 8  # of a vector that lies across rows
_BUSY_THREADS = 1 << 15  # With fewer threads at work than this, long rows are cut into pieces.
_WANTED_THREADS, _MAX_PIECES = 1 << 18, 4096
_MAX_PIECE_LENGTH = 1 << 30


def _held_elements(program: Program) -> int:
    """Return the most elements that one thread holds."""
    scans = scans_of(program)
    partial_bytes = sum(map(entry_bytes, scans.prefixes))
    instructions = sum(varying_values(program))
    held = _MAX_HELD
    while held > _MIN_HELD and (
        held * partial_bytes > _PARTIAL_BYTES or held * instructions > _MAX_INSTRUCTIONS
    ):
        held //= 2
    return held


def _best_swaps(program: Program, lanes: int, slots: int, team_size: int) -> int:
    """Return the number of swaps with which a team moves the fewest bytes between its threads.

    A byte of a partial counts for two of an operand, as it is also merged. A scan of whole vectors waits
    for memory, and swaps would only delay its next loads.
    """
    scans = scans_of(program)
    if lanes > 1 and not scans.suffixes:
        return 0
    partial_bytes = sum(map(entry_bytes, scans.prefixes + scans.suffixes))
    moving = [operand for operand in program.operands if operand.varies and operand.role is Role.ELEMENT]
    operand_bytes = sum(max(operand.dtype.width, 4) for operand in moving)

    def exchanged_bytes(swaps: int) -> float:
        return operand_bytes * swaps + 2 * partial_bytes * log2(team_size) / (lanes << swaps)

    return min(range(log2(min(slots, team_size)) + 1), key=exchanged_bytes)


def _largest_team(rows: ScanRows, hardware: Hardware) -> int:
    return min(hardware.warp_size, _MAX_TEAM_ACROSS) if rows.across else hardware.warp_size


def scan_piece_length(hardware: Hardware, program: Program, rows: ScanRows) -> int | None:
    """Return the length of the pieces that the blocks must be cut into, or None if they can stay whole."""
    team_size = _largest_team(rows, hardware)
    span_length = team_size * _held_elements(program)
    if scans_of(program).suffixes:
        return span_length if rows.block_length > span_length else None
    threads = rows.box.size * team_size
    if rows.length <= 16 * span_length or (threads >= _BUSY_THREADS and rows.length <= _MAX_PIECE_LENGTH):
        return None
    pieces = round_up_to_power_of_two(_WANTED_THREADS // threads, 4, _MAX_PIECES)
    return round_up_to_power_of_two(rows.length // pieces + 1, span_length, _MAX_PIECE_LENGTH)


def _choose_vectors(aligned: AlignedBox, rows: ScanRows, max_lanes: int) -> tuple[int, tuple[Access, ...]]:
    """Return the most lanes with which all elements are read in vectors, and each operand's access."""
    operands = aligned.program.operands
    lane_loop, *other_loops = aligned.box.loops
    moving = [
        n for n, operand in enumerate(operands) if operand.role is Role.ELEMENT and lane_loop.strides[n]
    ]
    max_lanes = min(max_lanes, VECTOR_BYTES // max(map(aligned.width, moving), default=VECTOR_BYTES))
    extents = [lane_loop.extent] if rows.across else [rows.length, rows.block_length, rows.piece_length]
    for lanes in (8, 4, 2, 1):
        if lanes <= max_lanes and not any(extent % lanes for extent in extents):
            accesses = [
                aligned.vector_access(n, lanes, [lane_loop], other_loops) for n in range(len(operands))
            ]
            if lanes == 1 or all(accesses[n] is Access.CONTIGUOUS for n in moving):
                break
    return lanes, tuple(access or aligned.element_access(n) for n, access in enumerate(accesses))


def _choose_kernel(aligned: AlignedBox, rows: ScanRows, hardware: Hardware, strided_only: bool) -> ScanKernel:
    program, largest_team = aligned.program, _largest_team(rows, hardware)
    held, least_held = _held_elements(program), _MIN_HELD
    if scans_of(program).suffixes:  # A team must hold the whole piece, even if splitting has made it dearer.
        least_held = round_up_to_power_of_two(ceil_div(rows.piece_length, largest_team), 1, _MAX_HELD)
        held = max(min(held, _USUAL_HELD_OF_WINDOW), least_held)
    # Across, only narrow elements take several lanes, so that a warp's load fills its sectors.
    max_lanes = min(_BYTES_ACROSS // aligned.width(0), held // least_held) if rows.across else held
    lanes, access = _choose_vectors(aligned, rows, 1 if strided_only else max_lanes)

    vector_length, most_slots = 1 if rows.across else lanes, held // lanes
    vectors = round_up_to_power_of_two(
        ceil_div(rows.piece_length, vector_length), 1, largest_team * most_slots
    )
    team_size = vectors // min(most_slots, _MAX_SLOTS)
    if not rows.across:
        team_size = max(team_size, min(vectors // _SECTOR_THREADS, _SECTOR_THREADS))
    elif rows.box.size * rows.blocks.extent * rows.pieces.extent < _BUSY_THREADS // 2:
        team_size = vectors
    team_size = min(max(team_size, 1), largest_team)
    slots = vectors // team_size

    swaps = 0 if rows.across else _best_swaps(program, lanes, slots, team_size)
    span = SpanShape(rows.across, lanes, slots, team_size, hardware.warp_size, swaps)
    span_count = ceil_div(rows.piece_length, span.length)
    levels = next(count for count in range(0, 32, 4) if span_count <= 1 << count)
    return ScanKernel(program, access, span, _THREADS, levels, aligned.wide)


def _teams(rows: ScanRows, lanes: int) -> Box:
    """Return a box with a point for each team. Its last operands count the blocks and the pieces."""
    loops = [Loop(extent, (*strides, 0, 0)) for extent, strides in rows.box.loops]
    if rows.across:
        extent, strides = loops[0]
        loops[0] = Loop(extent // lanes, tuple(stride * lanes for stride in strides))
    within_row = [
        Loop(rows.pieces.extent, (*rows.pieces.strides, 0, 1)),
        Loop(rows.blocks.extent, (*rows.blocks.strides, 1, 0)),
    ]
    position = 1 if rows.across else 0  # Teams that are neighbours take neighbouring memory.
    loops[position:position] = [loop for loop in within_row if loop.extent > 1]
    counters = (0,) * TEAM_COUNTERS
    return Box(tuple(loops), (*rows.box.args, *counters), (*rows.box.offsets, *counters))


def scan_launches(
    stage: Stage,
    hardware: Hardware,
    residues: Sequence[int],
    strided_only: bool,
    base_alignments: Sequence[int] | None = None,
) -> Iterator[tuple[ScanKernel, list[BoxWork]]]:
    """Yield a kernel and its work for each box of rows. See `elementwise_launches` for the arguments."""
    for program, all_rows in stage.scan_tasks:
        for rows in all_rows:
            # The aligned box has all the loops, and starts with the one along which the lanes lie.
            loops = (*rows.box.loops, rows.along) if rows.across else (rows.along, *rows.box.loops)
            box = rows.box._replace(loops=(*loops, rows.blocks, rows.pieces))
            kernel = _choose_kernel(
                aligned_box(program, box, residues, base_alignments), rows, hardware, strided_only
            )
            for teams in cut_for_32_bit_indices(_teams(rows, kernel.span.lanes)):
                kernel = kernel._replace(rank=rounded_rank(len(teams.loops)))
                starts = rows.box._replace(offsets=teams.offsets[:-TEAM_COUNTERS])
                yield kernel, [BoxWork(starts, *kernel.launch_geometry(rows, teams), kernel.threads)]
