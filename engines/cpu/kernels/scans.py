"""The step that runs a program with scans over a tile of rows. `primitives/scalar/scans.py` has the terms.

The step walks a piece in *groups* of a few vectors, which it scans in registers. The totals of the groups so
far wait on a stack, merged into as few subtrees as they make up: after groups 0 to 5 it holds 0..3 and 4..5.
Each prefix of the next group is merged with all of those, from the top down. For a rolling window, a walk
backwards over the block before comes first, and keeps its suffixes in the buffer.

The lanes of a vector lie either along a row, or *across* a *strip* of neighbouring rows. Across, each vector
of a group is one position, and the strip is swept once for each group.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....primitives.scalar.combiners import Merge, Partial, either
from ....primitives.scalar.expression import Value, at_least, at_most, select
from ....primitives.scalar.phases import Fold
from ....primitives.scalar.program import Program
from ....primitives.scalar.scans import Scanned, join_scanned, mirrored, scans_of
from ...codegen.llvm import Variable
from ..target import Target
from .code import CACHE_LINE, STREAMING_STORE_BYTES, CpuCode
from .folds.key import IntOrValue, stored_bytes
from .folds.trees import get_partial, set_partial
from .lane_scans import prefixes_in_lanes, suffixes_in_lanes
from .lanes import each_vector, first_lanes_mask, lane_accesses

# The step's parameters start with this header. Then each operand has its strides between rows, between
# elements and between blocks, and its prefetch distance. The operands' slots are followed by four more: the
# numbers of the tile's first row, of its first block and of its piece, and the buffer.
(
    ROW_COUNT,
    TILE_ROWS,
    STRIP_ROWS,  # 1 if the lanes lie along a row
    LENGTH,
    BLOCK_LENGTH,
    BLOCK_COUNT,
    TILE_BLOCKS,
    PIECE_LENGTH,
    HEADER_WORDS,
) = range(9)
_OPERAND_WORDS = 4
_STACK_LEVELS = 48


class ScanStep(NamedTuple):
    """All that a scan step's code depends on."""

    program: Program
    lane_strides: tuple[int | None, ...]  # of each operand; see `LaneAccess`
    across: bool
    lanes: int
    group_vectors: int
    many_groups: bool  # whether a piece may be longer than one group
    short_block: int = (
        0  # along, the length of a block if several fit one vector; they are then taken at once
    )
    prefetched: tuple[int, ...] = ()  # the operands to prefetch
    streaming_stores: bool = False

    @property
    def vector_length(self) -> int:
        """The elements of one row that a vector holds."""
        return 1 if self.across else self.lanes

    def area_sizes(
        self, strip_rows: IntOrValue, piece_length: IntOrValue
    ) -> dict[tuple[str, int, int], IntOrValue]:
        """Return the bytes of the "stack" and of the "kept" suffixes, for each item of each scan."""
        scans, pitch = scans_of(self.program), self.pitch(strip_rows)
        sizes = {}
        for scan in scans.prefixes + scans.suffixes:
            for item, type in enumerate(scan.types):
                if self.many_groups:
                    sizes["stack", scan.number, item] = pitch * (_STACK_LEVELS * stored_bytes(type))
                if scan in scans.suffixes:
                    vectors = piece_length // self.vector_length + self.group_vectors
                    sizes["kept", scan.number, item] = vectors * pitch * stored_bytes(type)
        return sizes

    def pitch(self, strip_rows: IntOrValue) -> IntOrValue:
        """Return the values in a line of an area. Across, a spare vector keeps lines in other cache sets."""
        return strip_rows + self.lanes if self.across else self.lanes

    def source(self, target: Target) -> str:
        code = CpuCode(target)
        with code.function("step", "parameters", "slots") as (parameters, slots):
            _ScanWriter(self, code, parameters, slots).emit()
        return code.source()


class _Walk(NamedTuple):
    """One walk over a piece: forwards for the prefixes, or backwards for the suffixes."""

    starts: Sequence[Value]  # the address of each operand
    length: Value
    backwards: bool = False
    present: Value | None = None  # backwards, how many of the elements count; the others are the identity


class _Vector(NamedTuple):
    """One vector of a group. If it lies past the end of the piece, it reads the first elements again."""

    addresses: Sequence[Value]
    lanes_in_use: Value | None  # or None for all
    position: Value  # in the piece
    in_piece: Value | None  # None if it surely is
    kept_index: Value  # its place in a "kept" area
    values: dict[int, Any]  # by instruction


class _ScanWriter:
    """Writes the step for a `ScanStep`."""

    def __init__(self, key: ScanStep, code: CpuCode, parameters: Value, slots: Value) -> None:
        self._key, self._code, self._vectors = key, code, code.vectors(key.lanes)
        self._scans = scans_of(key.program)
        count = len(key.program.operands)
        words = [code.load_word(parameters, n) for n in range(HEADER_WORDS + _OPERAND_WORDS * count)]
        self._header = words[:HEADER_WORDS]
        self._row_strides, self._element_strides, self._block_strides, self._prefetch_distances = (
            words[HEADER_WORDS + n :: _OPERAND_WORDS] for n in range(_OPERAND_WORDS)
        )
        *self._tile_starts, self._first_row, self._first_block, self._piece, buffer = (
            code.load_word(slots, n) for n in range(count + 4)
        )
        lane_strides = self._row_strides if key.across else self._element_strides
        self._access = lane_accesses(key.program, key.lane_strides, lane_strides)
        self._pitch = key.pitch(self._header[STRIP_ROWS])
        sizes = key.area_sizes(self._header[STRIP_ROWS], self._header[PIECE_LENGTH])
        self._areas = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=buffer), strict=False))

    def emit(self) -> None:
        code, header = self._code, self._header
        tile_rows = at_most(header[ROW_COUNT] - self._first_row, header[TILE_ROWS])
        stop_block = at_most(self._first_block + header[TILE_BLOCKS], header[BLOCK_COUNT])
        with code.loop(0, tile_rows, header[STRIP_ROWS]) as row:
            self._strip_rows = at_most(tile_rows - row, header[STRIP_ROWS])
            row_starts = _moved(self._tile_starts, self._row_strides, row)
            next_block = Variable(code, self._first_block)
            with code.repeat() as proceed_if:
                block = next_block.get()
                proceed_if(block < stop_block)
                blocks = block.like(1)
                if self._key.short_block:  # The first block goes by itself, as none comes before it.
                    at_once = self._key.lanes // self._key.short_block
                    blocks = select(block.eq(0), 1, at_most(stop_block - block, at_once))
                self._emit_piece(
                    _moved(row_starts, self._block_strides, block - self._first_block), block, blocks
                )
                next_block.set(block + blocks)

    def _emit_piece(self, starts: Sequence[Value], block: Value, blocks: Value) -> None:
        """Write the walks over this tile's piece of one block, or over a few short `blocks`."""
        header = self._header
        skipped = self._piece * header[PIECE_LENGTH]
        full_length = at_most(header[BLOCK_LENGTH] - skipped, header[PIECE_LENGTH]) * blocks
        length = at_most(header[LENGTH] - block * header[BLOCK_LENGTH] - skipped, full_length)
        with self._code.when(length > 0):
            if self._scans.suffixes:
                before = _moved(starts, self._block_strides, select(block.eq(0), block, -1))
                self._emit_walk(_Walk(before, full_length, True, select(block.eq(0), 0, full_length)))
            self._emit_walk(_Walk(starts, length))

    def _emit_walk(self, walk: _Walk) -> None:
        key, code = self._key, self._code
        row_values: dict[int, Any] = {}
        if not key.across:
            start = code.number(0)
            self._evaluate(self._scans.row_values, _Vector(walk.starts, None, start, None, start, row_values))
        if not key.many_groups:
            self._emit_group(walk, code.number(0), row_values, is_full=False, stack=None)
            return
        group_length = key.group_vectors * key.vector_length
        groups = (walk.length + (group_length - 1)) // group_length
        depth = Variable(code, code.number(0))
        with code.loop(0, groups) as turn:
            # The new subtree takes in a sibling for each trailing bit of its number that points at one.
            if walk.backwards:
                group = groups - 1 - turn
                siblings = at_most(_count_zeros(code, "cttz", group), 64 - _count_zeros(code, "ctlz", turn))
            else:
                group, siblings = turn, _count_zeros(code, "cttz", ~turn)
            stack = depth.get(), siblings
            if key.across:
                self._emit_group(walk, group, row_values, False, stack)
            else:
                is_full = (group + 1) * group_length <= (
                    walk.length if walk.present is None else walk.present
                )
                with code.when(is_full):
                    self._emit_group(walk, group, row_values, True, stack)
                with code.when(~is_full):
                    self._emit_group(walk, group, row_values, False, stack)
            depth.set(depth.get() - siblings + 1)

    def _emit_group(
        self,
        walk: _Walk,
        group: Value,
        row_values: dict[int, Any],
        is_full: bool,
        stack: tuple[Value, Value] | None,
    ) -> None:
        """Write the code for one group. `stack` has its depth, and how many entries merge with this group."""
        key = self._key
        scans = self._scans.suffixes if walk.backwards else self._scans.prefixes

        def visit(column: Value, count: Value | None) -> None:
            vectors = [
                self._vector(walk, group * key.group_vectors + n, column, count, is_full, row_values)
                for n in range(key.group_vectors)
            ]
            results = {scan: self._scan_group(walk, scan, vectors) for scan in scans}
            if stack is not None:
                results = self._merge_with_stack(walk, results, column, *stack)
            for n, vector in enumerate(reversed(vectors) if walk.backwards else vectors):
                for scan, scanned in results.items():
                    vector.values[scan.number] = scanned.prefixes[n]
                    if walk.backwards:
                        self._store_partial("kept", scan, vector.kept_index, scanned.prefixes[n])
                if not walk.backwards:
                    self._write_outputs(vector)

        if key.across:
            each_vector(self._code, key.lanes, self._strip_rows, visit)
        else:
            visit(group.like(0), None)

    def _vector(
        self,
        walk: _Walk,
        number: Value,
        column: Value,
        count: Value | None,
        is_full: bool,
        row_values: dict[int, Any],
    ) -> _Vector:
        """Return the vector that has this number in its piece. Across, `column` is that of its first lane."""
        key, position = self._key, number * self._key.vector_length
        in_piece = None if is_full else position < walk.length
        read_at = position if in_piece is None else select(in_piece, position, 0)
        if key.across:
            starts = _moved(walk.starts, self._element_strides, read_at)
            addresses = [
                access.address(start, column) for access, start in zip(self._access, starts, strict=True)
            ]
        else:
            addresses = [
                access.address(start, read_at)
                for access, start in zip(self._access, walk.starts, strict=True)
            ]
            count = None if is_full else at_most(at_least(walk.length - position, 1), key.lanes)
        for n in () if walk.backwards else key.prefetched:
            for line in range(0, max(key.lanes * self._access[n].bits // 8, 1), CACHE_LINE):
                self._code.prefetch(
                    addresses[n] + self._prefetch_distances[n] + line, write=n < key.program.outputs
                )
        return _Vector(addresses, count, position, in_piece, number * self._pitch + column, dict(row_values))

    def _evaluate(self, roots: Sequence[int], vector: _Vector) -> list[Value]:
        def read(n: int) -> Any:
            return self._access[n].read(self._vectors, vector.addresses[n], vector.lanes_in_use)

        return self._scans.evaluate(self._vectors, roots, vector.values, read)

    def _scan_group(self, walk: _Walk, scan: Fold, vectors: Sequence[_Vector]) -> Scanned[Partial]:
        """Scan a group by itself. Suffixes come from the last vector to the first."""
        key, code = self._key, self._vectors
        elements: list[Partial] = [self._evaluate(scan.leaves, vector) for vector in vectors]
        period = key.short_block or key.lanes
        if walk.present is None:
            runs = [
                Scanned([x], x) if key.across else prefixes_in_lanes(code, scan, x, period) for x in elements
            ]
            return join_scanned(scan.combiner.merge, runs)
        identity = scan.combiner.identity(code, scan.types)
        for n, vector in enumerate(vectors):
            if vector.in_piece is not None:
                left = walk.present - vector.position
                counts = (
                    code.splat(left > 0) if key.across else first_lanes_mask(code, at_most(left, key.lanes))
                )
                elements[n] = either(counts, elements[n], identity)
        runs = [Scanned([x], x) if key.across else suffixes_in_lanes(code, scan, x, period) for x in elements]
        suffixes, total = join_scanned(mirrored(scan.combiner.merge), runs[::-1])
        # A suffix leaves out its own position. Along a row, the lanes have seen to that.
        return Scanned([identity, *suffixes[:-1]] if key.across else suffixes, total)

    def _merge_with_stack(
        self, walk: _Walk, results: dict[Fold, Scanned[Partial]], column: Value, depth: Value, siblings: Value
    ) -> dict[Fold, Scanned[Partial]]:
        """Merge a group's results with every entry of the stack, and push its total over its siblings."""
        vectors = self._vectors
        held = {
            scan: [[Variable(vectors, value) for value in partial] for partial in (*prefixes, total)]
            for scan, (prefixes, total) in results.items()
        }
        with self._code.loop(0, depth) as n:
            for scan, (*prefixes, total) in held.items():
                merge: Merge = mirrored(scan.combiner.merge) if walk.backwards else scan.combiner.merge
                entry = self._load_partial("stack", scan, (depth - 1 - n) * self._pitch + column)
                for prefix in prefixes:
                    set_partial(prefix, merge(entry, get_partial(prefix)))
                subtree = get_partial(total)
                set_partial(total, either(vectors.splat(n < siblings), merge(entry, subtree), subtree))
        merged: dict[Fold, Scanned[Partial]] = {}
        for scan, (*prefixes, total) in held.items():
            self._store_partial("stack", scan, (depth - siblings) * self._pitch + column, get_partial(total))
            merged[scan] = Scanned(list(map(get_partial, prefixes)), get_partial(total))
        return merged

    def _partial_addresses(self, kind: str, scan: Fold, index: Value) -> list[Value]:
        items = enumerate(scan.types)
        return [self._areas[kind, scan.number, item] + index * stored_bytes(type) for item, type in items]

    def _load_partial(self, kind: str, scan: Fold, index: Value) -> Partial:
        return list(map(self._vectors.load, self._partial_addresses(kind, scan, index), scan.types))

    def _store_partial(self, kind: str, scan: Fold, index: Value, partial: Partial) -> None:
        for address, value in zip(self._partial_addresses(kind, scan, index), partial, strict=True):
            self._code.store(address, value)

    def _write_outputs(self, vector: _Vector) -> None:
        """Compute and store the outputs of a vector whose prefixes are known."""
        for scan in self._scans.suffixes:
            vector.values[scan.number] = self._load_partial("kept", scan, vector.kept_index)
        results = self._evaluate(self._key.program.results, vector)

        def store(count: Value | None) -> None:
            for n, value in enumerate(results):
                self._store_output(n, vector.addresses[n], count, value)

        def store_lanes_in_use() -> None:
            if vector.lanes_in_use is None or self._key.across or self._code.target.has_fast_masked_stores:
                store(vector.lanes_in_use)
            else:
                _choose(
                    self._code,
                    vector.lanes_in_use.eq(self._key.lanes),
                    lambda: store(None),
                    lambda: store(vector.lanes_in_use),
                )

        if vector.in_piece is None:
            store_lanes_in_use()
        else:
            with self._code.when(vector.in_piece):
                store_lanes_in_use()

    def _store_output(self, n: int, address: Value, count: Value | None, value: Value) -> None:
        key, access = self._key, self._access[n]

        def through_cache() -> None:
            access.store(self._vectors, address, count, value)

        fills_a_store = access.lane_stride == 1 and access.bits * key.lanes >= 8 * STREAMING_STORE_BYTES
        if key.streaming_stores and fills_a_store and count is None:
            is_aligned = (address & (STREAMING_STORE_BYTES - 1)).eq(0)
            _choose(self._code, is_aligned, lambda: self._code.store_streaming(address, value), through_cache)
        else:
            through_cache()


def _choose(code: CpuCode, condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with code.when(condition):
        then()
    with code.when(~condition):
        otherwise()


def _moved(starts: Sequence[Value], strides: Sequence[Value], count: Value) -> list[Value]:
    return [start + count * stride for start, stride in zip(starts, strides, strict=True)]


def _count_zeros(code: CpuCode, intrinsic: str, number: Value) -> Value:
    """Return the trailing or the leading zeros of an i64, by "cttz" or "ctlz". There are 64 in a zero."""
    return code.call("i64", f"llvm.{intrinsic}.i64", number, code.number(0, "i1"))
