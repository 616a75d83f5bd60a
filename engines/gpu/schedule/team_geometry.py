"""Chooses the teams for the rows of a reduction, and when to split those. It needs no device."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.planning.plan import Stage
from ....primitives.planning.rows import GUARDED_STRETCH, Rows, power_of_two_over, unshared
from ....primitives.scalar.expression import Program
from ....primitives.scalar.phases import phases_of
from ..kernels.code import SHARED_BYTES, THREADS, VECTOR_BYTES, Access
from ..kernels.exchanges import entry_bytes
from ..kernels.teams import Teams
from .geometry import Work, pieces, position_scales, starts_of
from .placed import AlignedBox, bucket

# Tuned on an H100.
_SHARED_BYTES = 24 << 10  # for a block's first entries; later rounds take an eighth more
_INSTRUCTIONS = 4000  # a thread
_HOLDING_TEAM = 512
_SLOTS = 8  # each holds an address too, so more short vectors than this leave room for few threads
_FEW_ROWS = 512  # under which a row longer than `_LONG` is split, to fill the device
_LONG = 1 << 17


class Hardware(NamedTuple):
    warp: int = 1  # threads that can exchange registers
    threads: int = THREADS  # the most of a block
    held: int = 8  # elements of a row in one thread's registers
    shared: int = 0  # the bytes of shared memory that a block may have, where stashing rows there pays


def _counts(program: Program) -> bool:
    """Whether it is one pass that merges counts, which takes a division except in a whole span."""
    phases = phases_of(program)
    return len(phases.usual) == 1 and any(
        fold.combiner.counted and fold.guard is None for fold in phases.folds
    )


class _Limits(NamedTuple):
    """What a program's teams can be, however its operands are aligned."""

    held: int  # elements in a thread
    lanes: int  # the most, across
    threads: int
    entries: int
    alone: int  # elements of a column that one thread takes by itself

    @staticmethod
    def of(program: Program, across: bool, hardware: Hardware) -> _Limits:
        phases, warp = phases_of(program), 1 if across else hardware.warp
        guarded = sum(entry_bytes(fold) for fold in phases.folds if fold.guard is not None)
        usual = sum(entry_bytes(fold) for fold in phases.folds if fold.guard is None)
        # A device with room for twice the entries need not narrow its teams for folds that seldom run.
        roomy = hardware.shared >= 2 * SHARED_BYTES
        entry = max(usual, guarded, 4) if roomy else max(usual + guarded, 4)
        held = hardware.held * (2 if across else 1)
        held //= 2 if _counts(program) else 1  # the last span of a row is slow, so the shorter the better
        while held > 8 and held * (phases.usual_work + entry) > _INSTRUCTIONS:
            held //= 2
        held *= GUARDED_STRETCH if phases.all_guarded else 1  # it loops over its slots, and holds just one
        entries = 1 << (_SHARED_BYTES // entry).bit_length() - 1
        lanes = 4 if across and entries >= 4 * THREADS and not phases.all_guarded else 1
        return _Limits(
            held, lanes, min(THREADS if across else hardware.threads, entries * warp), entries, hardware.held
        )


def _largest_team(rows: Rows, limits: _Limits) -> int:
    """Across: what is left of a block, once its threads lie side by side on up to 32 columns."""
    return limits.threads * limits.lanes // power_of_two_over(rows.box.loops[0].extent, limits.lanes, 32) or 1


def piece_length(hardware: Hardware, program: Program, rows: Rows) -> int | None:
    limits, several = _Limits.of(program, rows.across, hardware), len(phases_of(program).usual) > 1
    if rows.across:
        most = max(_largest_team(rows, limits) * min(limits.held // limits.lanes, limits.alone), limits.alone)
        most *= GUARDED_STRETCH if phases_of(program).all_guarded else 1
        return most if rows.length > most else None
    too_long = rows.length > min(limits.entries, 1024) * hardware.warp * limits.held
    few = rows.length > _LONG * (2 if several else 1) and rows.box.size < _FEW_ROWS // (16 if several else 1)
    return min(limits.threads, THREADS) * limits.held if too_long or few else None


def _large(program: Program, rows: Rows) -> list[int]:
    """Those that also move with the lanes."""
    return [n for n in unshared(program, rows) if rows.lanewise.strides[n]]


def _accesses(placed: AlignedBox, rows: Rows, most: int, general: bool) -> tuple[int, tuple[Access, ...]]:
    """The longest vectors that the large operands allow. Any other is read singly if it must be."""
    program, (run, *others) = placed.program, placed.box.loops
    operands = list(enumerate(program.operands))
    large = _large(program, rows)
    packed = [n for n, operand in operands[: program.outputs] if operand.dtype.is_packed]
    most = 1 if general else min(most, VECTOR_BYTES // max(map(placed.width, large), default=4))
    counts = [run.extent] if rows.across else [run.extent, rows.length, rows.last]
    for lanes in (16, 8, 4, 2, 1):
        if lanes <= max(most, 1 + bool(packed)) and not any(count % lanes for count in counts):
            found = [
                placed.access(n, lanes, [run], others) if op.varies or rows.across else None
                for n, op in operands
            ]
            if all(found[n] for n in (*packed, *large)) or (packed and lanes == 2):
                break
    return lanes, tuple(access or placed.single(n) for n, access in enumerate(found))


def _across(placed: AlignedBox, rows: Rows, limits: _Limits, general: bool) -> Teams:
    if rows.length <= limits.alone:
        slots = (
            operator.index(rows.length)
            if rows.length <= 4
            else next(n for n in range(8, 33, 4) if rows.length <= n)
        )
        most = max(min(limits.held // slots, 4), 1)
        lanes, access = _accesses(placed, rows, most, general)
        team = 1
    else:
        lanes, access = _accesses(placed, rows, limits.lanes, general)
        slots = min(limits.held // lanes, limits.alone)
        team = power_of_two_over(-(-rows.length // slots), 1, _largest_team(rows, limits))
        slots = power_of_two_over(-(-rows.length // team), slots, 1 << 20)
    threads = THREADS // 2 if team == 1 else limits.threads
    return Teams(placed.program, access, True, lanes, slots, 1, team, threads, 0, placed.wide)


def _along(placed: AlignedBox, rows: Rows, limits: _Limits, general: bool, hardware: Hardware) -> Teams:
    lanes, access = _accesses(placed, rows, limits.held, general)
    slots, entries = limits.held // lanes, 0
    if rows.length <= min(limits.threads, _HOLDING_TEAM) * limits.held:
        vectors = power_of_two_over(rows.length, lanes, 1 << 20) // lanes
        # Even a short row takes enough threads that one load of theirs fills its sectors.
        least = min(hardware.warp, max(vectors // 2, 1), 2 * VECTOR_BYTES // min(lanes * 2, VECTOR_BYTES))
        team = max(vectors // slots, least)
        if not phases_of(placed.program).all_guarded:
            team = max(team, min(vectors // _SLOTS, limits.threads, _HOLDING_TEAM))
        slots, threads = vectors // team, min(max(team, THREADS // 2), limits.threads)
    else:
        several = len(phases_of(placed.program).usual) > 1
        team = threads = limits.threads if several else min(limits.threads, THREADS)
        slots *= 2 if hardware.warp > 1 and lanes > 4 and not (several or _counts(placed.program)) else 1
        most, span = min(limits.entries, 1024), hardware.warp * slots * lanes
        if slots > 2 * _SLOTS and rows.length <= most * span // 2:
            slots, span = slots // 2, span // 2
        entries = min(256, most) if rows.length <= 256 * span else most
    warp = min(team, hardware.warp)
    return Teams(placed.program, access, False, lanes, slots, warp, team, threads, entries, placed.wide)


def _fitted(key: Teams, rows: Rows, hardware: Hardware) -> Teams:
    phases, members = phases_of(key.program), key.team // key.warp
    key = key._replace(
        ranks=(bucket(len(rows.box.loops) + (rows.pieces.extent > 1)), bucket(len(rows.along))),
        device_warp=hardware.warp,
    )
    if not key.entries and rows.length == rows.last == key.span * members:
        return key._replace(exact=True)
    if _counts(key.program) and not key.entries and members > 1 and (key.warp > 1 or key.across):
        team = key.team if key.across else max(key.team // 8, key.warp)
        return key._replace(entries=members, team=team, threads=key.threads if key.across else THREADS // 2)
    if not key.entries:
        return key
    passes = collections.Counter(n for phase in phases.usual for n in phases.reads(phase))
    stashed = [
        n
        for n in _large(key.program, rows)
        if passes[n] > 1 and not key.program.operands[n].dtype.is_packed
        if key.access[n] is (Access.CONTIGUOUS if key.lanes > 1 else Access.STRIDED)
    ]
    room = hardware.shared - key.entries * sum(map(entry_bytes, phases.folds)) * 5 // 4
    if not stashed or room <= 0:
        return key
    fitting = room * 8 // (key.span * sum(key.program.operands[n].dtype.bits for n in stashed))
    spans = min(power_of_two_over(rows.length // key.span, 32, 1024), fitting)
    return key._replace(stashed=tuple(stashed), stash=spans)


def _launchable(rows: Rows) -> Iterator[Rows]:
    """Cut to fit 32-bit indices, and so that an odd last piece does not cost the others their vectors."""
    count, strides = rows.pieces
    parts = [rows]
    if count > 1 and len(rows.along) == 1 and not rows.across and rows.last % VECTOR_BYTES:
        moved = tuple(
            offset + (count - 1) * stride for offset, stride in zip(rows.box.offsets, strides, strict=True)
        )
        tail = rows._replace(box=rows.box._replace(offsets=moved), length=rows.last, pieces=Loop(1, strides))
        parts = [rows._replace(last=rows.length, pieces=Loop(count - 1, strides)), tail]
    for part in parts:
        along = part.along if len(part.along) > 1 else (part.along[0]._replace(extent=part.length),)
        yield from (part._replace(box=box, along=along) for box in pieces(part.box))


def team_launches(
    stage: Stage,
    hardware: Hardware,
    residues: Sequence[int],
    general: bool,
    grains: Sequence[int] | None = None,
) -> Iterator[tuple[Teams, list[Work]]]:
    """A launch for each box of rows. `residues` are the arguments' addresses modulo 16."""
    for program, every in stage.reduce_tasks:
        for rows in itertools.chain.from_iterable(map(_launchable, every)):
            kept, limits = rows.box.loops, _Limits.of(program, rows.across, hardware)
            loops = (*kept, *rows.along) if rows.across else (*rows.along, *kept)
            placed = AlignedBox(
                program,
                rows.box._replace(loops=(*loops, rows.pieces)),
                starts_of(rows.box, residues, position_scales(program)),
                tuple(grains[arg] if grains else VECTOR_BYTES for arg in rows.box.args),
            )
            key = (
                _across(placed, rows, limits, general)
                if rows.across
                else _along(placed, rows, limits, general, hardware)
            )
            key = _fitted(key, rows, hardware)
            # A team that is a whole block starts only the warps that its row needs.
            trimmed = (
                key.team == key.threads and key.warp > 1 and rows.length < key.span * key.team // key.warp
            )
            threads = -(-rows.length // key.span) * key.warp if trimmed else key.threads
            yield key, [Work(rows.box, *key.geometry(rows), threads)]
