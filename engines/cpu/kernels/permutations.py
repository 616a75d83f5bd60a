"""Rearranges elements among registers, to transpose, interleave, deinterleave and collect them.

Every target has quick shuffles within 16 bytes, but not always across a whole register. A "segment" is a run
of lanes within which shuffles are quick. Elements are sorted inside their segments, and whole segments are
moved separately.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from ....primitives.scalar.expression import Value, bits_of
from ..target import Target
from .code import CpuCode, address_units, lanes_of

SEGMENT_BYTES = 16  # the least that a segment has on any target


def transpose(code: CpuCode, rows: Sequence[Value]) -> list[Value]:
    """Return the columns of some rows, each of which has `size` lanes and at most 16 bytes.

    Rows n, n + size, n + 2 * size... share a register. Then log2(size) rounds of zipping register n with
    register n + size / 2 transpose each square of `size` lanes, and the squares lie side by side.

    The rows `a0 a1`, `b0 b1`, `c0 c1` and `d0 d1` fill the registers `a0 a1 c0 c1` and `b0 b1 d0 d1`.
    One round turns those into `a0 b0 c0 d0` and `a1 b1 c1 d1`.
    """
    size = lanes_of(rows[0])
    return _zip_segments(code, [code.concatenate(rows[n::size]) for n in range(size)], size)


def _zip_segments(code: CpuCode, registers: list[Value], segment: int) -> list[Value]:
    """Interleave a power of two of registers, each segment on its own.

    The result for a segment continues through that same segment of all the registers that are returned.
    """
    lanes, half = lanes_of(registers[0]), len(registers) // 2
    # Lanes come from the two registers in turn, out of the low or the high half of each segment.
    zip_low = [start + n // 2 + n % 2 * lanes for start in range(0, lanes, segment) for n in range(segment)]
    zip_high = [pick + segment // 2 for pick in zip_low]
    for _ in range(half.bit_length()):
        pairs = zip(registers[:half], registers[half:], strict=True)
        registers = [code.shuffle(a, b, picks) for a, b in pairs for picks in (zip_low, zip_high)]
    return registers


def _pick_lanes(code: CpuCode, registers: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """Return a vector that has a lane for each (register, lane) pair."""
    zero_lane = lanes_of(registers[0])

    def picked_from(number: int) -> Value:
        mask = [lane if register == number else zero_lane for register, lane in picks]
        return code.shuffle(registers[number], registers[number].like(0), mask)

    used = dict.fromkeys(register for register, _ in picks)
    return functools.reduce(operator.or_, map(picked_from, used))


def _register_and_segment_lanes(code: CpuCode, type: str, lanes: int) -> tuple[int, int]:
    """Return how many elements of a type are in a register, and in a segment. Neither is over `lanes`."""
    bits = bits_of(type)
    register = min(8 * code.target.vector_bytes // bits, lanes)
    if bits >= code.target.min_permute_bits:
        return register, register
    return register, min(8 * SEGMENT_BYTES // bits, register)


def interleave(code: CpuCode, planes: Sequence[Value]) -> Value:
    """Return lane 0 of each plane, then lane 1 of each, and so on.

    The planes `r0 r1`, `g0 g1` and `b0 b1` give `r0 g0 b0 r1 g1 b1`.
    """
    ways, lanes = len(planes), lanes_of(planes[0])
    register_lanes, segment = _register_and_segment_lanes(code, planes[0].type, lanes)
    segment_starts = range(0, register_lanes, segment)

    def picks_for(way: int) -> list[tuple[int, int]]:
        """Element k of a segment's result is lane k // ways of that segment in plane k % ways."""
        elements = range(way * segment, (way + 1) * segment)
        return [(k % ways, start + k // ways) for start in segment_starts for k in elements]

    segments = []
    for first_lane in range(0, lanes, register_lanes):
        registers = [code.slice_lanes(plane, first_lane, register_lanes) for plane in planes]
        if ways.bit_count() == 1:
            mixed = _zip_segments(code, registers, segment)
        else:
            mixed = [_pick_lanes(code, registers, picks_for(way)) for way in range(ways)]
        if segment < register_lanes:  # LLVM must not merge the two kinds of shuffle into one slow one.
            mixed = list(map(code.opaque, mixed))
        for start in segment_starts:
            segments += [code.slice_lanes(register, start, segment) for register in mixed]
    return code.slice_lanes(code.concatenate(segments), 0, ways * lanes)


def deinterleave(code: CpuCode, pixels: Value, ways: int) -> list[Value]:
    """Undo `interleave`, for planes of at most one register each."""
    register_lanes, segment = _register_and_segment_lanes(code, pixels.type, lanes_of(pixels) // ways)
    segment_starts = range(0, register_lanes, segment)
    # First whole segments move, so that each pixel is in the same segment as its lane of the planes.
    mixed = []
    for way in range(ways):
        starts = [start * ways + way * segment for start in segment_starts]
        mixed.append(code.concatenate([code.slice_lanes(pixels, start, segment) for start in starts]))
    if segment < register_lanes:
        mixed = list(map(code.opaque, mixed))
    planes = []
    for way in range(ways):
        elements = range(way, segment * ways, ways)
        picks = [(k // segment, start + k % segment) for start in segment_starts for k in elements]
        planes.append(_pick_lanes(code, mixed, picks))
    return planes


def segment_lanes(target: Target, width: int, lanes: int) -> int:
    """Return how many of a vector's lanes, of so many bytes each, are in one segment."""
    nbytes = target.vector_bytes if 8 * width >= target.min_permute_bits else SEGMENT_BYTES
    return min(nbytes // width, lanes)


def collect(code: CpuCode, bits: int, base: Value, positions: Sequence[int], readable: range) -> Value:
    """Load a vector of the elements at some positions from `base`, reading only those in `readable`.

    Each round loads a contiguous run for each segment of the vector, and shuffles into place whichever of
    that segment's missing elements the run has.
    """
    width, lanes = address_units(bits), len(positions)
    segment = segment_lanes(code.target, width, lanes)
    missing = dict(enumerate(positions))  # by lane

    def run_start(first_lane: int) -> int:
        """Return where to load for a segment: at its lowest missing element, or earlier if that overruns."""
        wanted = (missing[lane] for lane in range(first_lane, first_lane + segment) if lane in missing)
        start, stop = min(wanted, default=readable.start), readable.stop
        if bits == 4:  # A run is whole bytes.
            start -= (start - readable.start) % 2
            stop += len(readable) % 2
        return min(start, stop - segment)

    rounds = []
    while missing:
        starts = list(map(run_start, range(0, lanes, segment)))
        runs = [code.vectors(segment).load_elements(base + start * width, bits) for start in starts]
        picks = [lanes] * lanes  # That lane belongs to the shuffle's second operand, which is zero.
        for lane, position in list(missing.items()):
            within_run = position - starts[lane // segment]
            if within_run < segment:
                picks[lane] = lane - lane % segment + within_run
                del missing[lane]
        loaded = code.concatenate(runs)
        rounds.append(loaded if picks == list(range(lanes)) else code.shuffle(loaded, loaded.like(0), picks))
    return functools.reduce(operator.or_, rounds)
