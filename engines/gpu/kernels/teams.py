"""The GPU kernel of a program with folds. A team of threads takes each row, or each few rows side by side.

A member of the team is a warp, or a thread where threads exchange nothing in registers. It folds a span of
the row, which is a subtree, and leaves the result in shared memory as an entry. The team then folds the
entries. A row that the team can hold stays in registers from pass to pass. A longer one is read again: from
shared memory as far as it fits there, and then from the cache.

A team skips the work of a guarded pass unless one of its rows needs it. The other teams of its block may
decide otherwise, so it still meets the barriers. Such a pass reads the row again, a vector at a time, so that
it adds little code to a kernel and takes few of its registers.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.planning.rows import Rows
from ....primitives.scalar.combiners import Partial, either, tree
from ....primitives.scalar.expression import Program, Value, at_most, select
from ....primitives.scalar.phases import Fold, Phase, phases_of
from .code import (
    Access,
    GlobalTensor,
    GpuCode,
    Nest,
    fields,
    load_pieces,
    piece_bytes,
    read_strides,
    stride_words,
)
from .exchanges import Entries, ThreadPlace, log2, over_the_warp


class Teams(NamedTuple):
    program: Program
    access: tuple[Access, ...]
    across: bool
    lanes: int  # of a vector, which is a run of one row or, across, an element of several
    slots: int  # the vectors that a thread holds at once
    warp: int  # the threads of a member
    team: int
    threads: int  # of a block
    entries: int  # the most spans of a row that the members walk along, or 0 if they hold it
    wide: bool
    exact: bool = False  # every row just fills its team's slots
    ranks: tuple[int, int] = (1, 1)  # of the loops over rows, and of those along one
    stashed: tuple[int, ...] = ()  # the inputs that later passes read from shared memory
    stash: int = 0  # and for how many spans
    device_warp: int = 1  # the threads that must all take part in an exchange; they may be several teams

    @property
    def passes(self) -> int:
        return 1

    @property
    def span(self) -> int:
        return self.slots * self.warp * (1 if self.across else self.lanes)

    def geometry(self, rows: Rows) -> tuple[int, list[int]]:
        """The number of blocks, and the words that `emit` reads. The last column of strides counts pieces."""
        count = len(self.access)
        loops = [Loop(extent, (*strides, 0)) for extent, strides in rows.box.loops]
        if self.across:
            loops[0] = Loop(loops[0].extent // self.lanes, tuple(s * self.lanes for s in loops[0].strides))
        if rows.pieces.extent > 1:  # after the first, whose rows may share their cache lines
            loops.insert(1, Loop(rows.pieces.extent, (*rows.pieces.strides, 1)))
        items = math.prod(loop.extent for loop in loops)
        words = [0, items, rows.length, rows.last, rows.pieces.extent - 1]
        words += stride_words([rows.elements, rows.span], True) + stride_words(
            rows.lanewise.strides, self.wide
        )
        words += Nest.words(loops, self.ranks[0], count + 1, self.wide)
        words += Nest.words(rows.along, self.ranks[1], count, self.wide)
        return -(-items // (self.threads // self.team)), words

    def emit(self, code: GpuCode) -> None:
        _Thread(self, code).emit()


class _Slot(NamedTuple):
    """One vector of a row."""

    place: Value
    present: Value | None  # None if it always is
    offsets: list[Value]
    lanes: list[dict[int, Value]]  # the values of the program so far


class _Running:
    """A fold's partial for each column, which a loop or a branch may change. It starts as the identity."""

    def __init__(self, code: GpuCode, fold: Fold, columns: int) -> None:
        identity = fold.combiner.identity(code, fold.types)
        self._columns = [list(map(code.variable, identity)) for _ in range(columns)]

    def get(self) -> list[Partial]:
        return [[variable.get() for variable in column] for column in self._columns]

    def set(self, partials: Sequence[Partial]) -> None:
        for column, partial in zip(self._columns, partials, strict=True):
            for variable, value in zip(column, partial, strict=True):
                variable.set(value)


class _Thread:
    def __init__(self, key: Teams, code: GpuCode) -> None:
        self.key, self.code, self.phases = key, code, phases_of(key.program)
        count, self.side = len(key.access), key.threads // key.team  # the teams of a block
        _, items, whole, last, final = (code.parameter() for _ in range(5))
        self.numbers = dict(zip(("count", "span"), read_strides(code, 2, True), strict=True))
        self.lanewise = read_strides(code, count, key.wide)
        rows, self.along = (
            Nest(code, key.ranks[0], count + 1, key.wide),
            Nest(code, key.ranks[1], count, key.wide),
        )
        self.tensors = [
            GlobalTensor(code, n, operand, key.access[n]) for n, operand in enumerate(key.program.operands)
        ]
        thread = code.thread()
        if key.across:
            self.x, self.y = thread & self.side - 1, thread >> log2(self.side)
        else:
            self.x, self.y = thread >> log2(key.team), thread & key.team - 1
        item = code.block() * self.side + self.x
        self.works = item < items  # a spare team takes the last row again, and writes nothing
        *self.bases, piece = rows.offsets(at_most(item, items - 1))
        self.length = select(piece.resized("i32").eq(final), last, whole)
        self.first = piece.resized("i32") * whole if key.ranks[1] > 1 else whole.like(0)
        self.member, self.members = self.y >> log2(key.warp), key.team // key.warp
        self.columns = key.lanes if key.across else 1
        self.row_values: list[dict[int, Value]] = [{} for _ in range(self.columns)]
        self.totals: dict[int, list[Partial]] = {}
        self.place = ThreadPlace(self.x, self.y, self.side, key.team, key.warp, self.columns)
        self.shares = self.members > 1 or key.entries > 0
        counts = {fold: (fold.combiner.ordered and key.entries) or self.members for fold in self.phases.folds}
        self.entries = Entries(code, self.place, counts if self.shares else {})
        sizes = (key.stash * key.span * self.tensors[n].bits // 8 for n in key.stashed)
        *homes, nbytes = itertools.accumulate(sizes, initial=self.entries.nbytes)
        self.homes, self.unstashed = dict(zip(key.stashed, homes, strict=True)), set(key.stashed)
        if nbytes:
            code.reserve_shared(nbytes)

    def _identity(self, fold: Fold) -> Partial:
        return fold.combiner.identity(self.code, fold.types)

    def emit(self) -> None:
        key = self.key
        held = [] if key.entries else self._slots(self.member, key.exact)
        spans = (self.length + (key.span - 1)) // key.span
        for phase in self.phases.passes:
            needed = self._is_needed(phase) if phase.guards else None
            if needed is None:
                totals = self._usual_pass(phase, held, spans)
            else:
                totals = self._guarded_pass(phase, needed, spans)
            if self.shares and phase.folds:
                totals = self.entries.totals(phase.folds, None if key.exact else spans, needed)
            self.totals |= {fold.number: each for fold, each in totals.items()}
        with self.code.when(self.works & self.y.eq(0)):
            results = self._of_the_row([key.program.results[n] for n in self.phases.row_outputs])
            for n, values in zip(self.phases.row_outputs, zip(*results, strict=True), strict=True):
                self.tensors[n].store(self.bases[n], self.lanewise[n], values)

    def _known(self, phase: Phase) -> list[dict[int, Value]]:
        """Return, for each column, the values that are one for its row and that a pass reads."""
        shared = self.phases.row_values(phase.roots)
        return [dict(zip(shared, each, strict=True)) for each in self._of_the_row(shared)]

    def _usual_pass(self, phase: Phase, held: Sequence[_Slot], spans: Value) -> dict[Fold, list[Partial]]:
        """Run a pass. Its partials become entries if the team shares any, and else they are the totals."""
        known = self._known(phase)
        if self.key.entries:
            partials = self._walk(phase, known, spans)
        else:
            self._evaluate(phase, held, known)
            partials = {fold: self._of_a_member(fold, held) for fold in phase.folds}
        if self.shares:
            for fold, each in partials.items():
                self.entries.put(fold, self.member, each)
        return partials

    def _is_needed(self, phase: Phase) -> Value:
        """Return whether any row of this team needs a guarded pass, or any of a team in the same warp."""
        needed = functools.reduce(operator.or_, itertools.chain(*self._of_the_row(phase.guards)))
        if not 1 < self.key.warp < self.key.device_warp:
            return needed
        votes = needed.resized("i32")
        for bit in range(log2(self.key.warp), log2(self.key.device_warp)):
            votes |= self.code.exchange(votes, 1 << bit)
        return ~votes.eq(0)

    def _guarded_pass(self, phase: Phase, needed: Value, spans: Value) -> dict[Fold, list[Partial]]:
        """Run a pass if it is `needed`. It leaves entries or returns totals, as a usual one does."""
        totals = {fold: _Running(self.code, fold, self.columns) for fold in phase.folds}
        # The row's values that the branch computes are not known after it.
        row_values, self.row_values = self.row_values, [values.copy() for values in self.row_values]
        with self.code.when(needed):
            known = self._known(phase)
            with self.code.loop(self.member, spans, self.members, rolled=True) as entry:
                self._fold_span(phase, known, entry, totals)
                if self.shares:
                    for fold, total in totals.items():
                        self.entries.put(fold, entry, total.get())
        self.row_values = row_values
        return {fold: total.get() for fold, total in totals.items()}

    def _fold_span(
        self, phase: Phase, known: Sequence[dict[int, Value]], entry: Value, totals: dict[Fold, _Running]
    ) -> None:
        """Fold a span into `totals`, a slot at a time. A stack holds a subtree for each bit of the count."""
        code, levels = self.code, (self.key.slots - 1).bit_length()
        stacks = {fold: [_Running(code, fold, self.columns) for _ in range(levels)] for fold in totals}
        with code.loop(entry.like(0), entry.like(1 << levels), 1, rolled=True) as number:
            slot = self._slot(entry, number, False)
            self._evaluate(phase, [slot], known)
            for fold, total in totals.items():
                total.set(self._of_a_member(fold, [slot]))
            for level in range(levels):
                ones = (2 << level) - 1
                with code.when((number & ones).eq(ones)):  # it ends the second of two subtrees
                    for fold, total in totals.items():
                        total.set(list(map(fold.combiner.merge, stacks[fold][level].get(), total.get())))
                with code.when((number & ones).eq(ones >> 1)):  # it ends the first
                    for fold, total in totals.items():
                        stacks[fold][level].set(total.get())

    def _of_the_row(self, roots: Sequence[int]) -> list[list[Value]]:
        """For each column, some values that are one for its row."""
        code = self.key.program.code
        for number in self.phases.needed(roots, self.row_values[0]):
            if (n := self.phases.operand(number)) is not None and number not in self.row_values[0]:
                loaded = self.tensors[n].load(self.bases[n], self.lanewise[n], self.columns)
                for values, value in zip(self.row_values, loaded, strict=True):
                    values[number] = value

        def of_column(column: int) -> list[Value]:
            def supply(number: int) -> Value:
                op, _, args, literal = code[number]
                return self.totals[args[0]][column][literal] if op == "item" else self.numbers[op]

            return self.phases.evaluate(self.code, roots, self.row_values[column], supply)

        return list(map(of_column, range(self.columns)))

    def _slot(self, entry: Value, number: Value | int, whole: bool) -> _Slot:
        key = self.key
        unit = 1 if key.across else key.lanes
        place = entry * key.span + ((self.y & key.warp - 1) + number * key.warp) * unit
        # A slot past the end reads the last vector again: with no branch, all loads fly at once.
        along = self.along.offsets(self.first + (place if whole else at_most(place, self.length - unit)))
        offsets = [base + offset for base, offset in zip(self.bases, along, strict=True)]
        return _Slot(place, None if whole else place < self.length, offsets, [{} for _ in range(key.lanes)])

    def _slots(self, entry: Value, whole: bool) -> list[_Slot]:
        return [self._slot(entry, number, whole) for number in range(self.key.slots)]

    def _load(self, n: int, slot: _Slot, stashes: list[tuple[Value, list[Value]]]) -> list[Value]:
        """What is to go to the stash is noted in `stashes`, so that no store comes between two loads."""
        tensor, lanes = self.tensors[n], self.key.lanes
        if n not in self.homes or slot.present is not None:
            return tensor.load(slot.offsets[n], self.lanewise[n], lanes)
        home = (slot.place * tensor.bits >> 3) + self.homes[n]
        if n not in self.unstashed:
            return fields(load_pieces(self.code, None, home, tensor.bits, lanes), tensor.bits)
        pieces = load_pieces(self.code, n, tensor.address(slot.offsets[n]), tensor.bits, lanes)
        stashes += [(home + at * piece_bytes(tensor.bits, lanes), piece) for at, piece in enumerate(pieces)]
        return fields(pieces, tensor.bits)

    def _evaluate(self, phase: Phase, slots: Sequence[_Slot], known: Sequence[dict[int, Value]]) -> None:
        """Add a pass's values to each lane, and write its outputs."""
        key, code, stashes = self.key, self.code, list[tuple[Value, list[Value]]]()
        for slot in slots:
            for lane, values in enumerate(slot.lanes):
                values |= known[lane % self.columns]
            for number in self.phases.needed(phase.roots, slot.lanes[0]):
                if (n := self.phases.operand(number)) is not None and number not in slot.lanes[0]:
                    for values, value in zip(slot.lanes, self._load(n, slot, stashes), strict=True):
                        values[number] = value
        for home, piece in stashes:
            code.store(None, home, piece)
        for slot in slots:
            for lane, values in enumerate(slot.lanes):
                index = slot.place + lane * (not key.across)
                self.phases.evaluate(code, phase.roots, values, lambda _, index=index: index.resized("i64"))  # type: ignore[misc]
            for n in phase.outputs:
                with code.when(self.works if slot.present is None else self.works & slot.present):
                    results = [values[key.program.results[n]] for values in slot.lanes]
                    self.tensors[n].store(slot.offsets[n], self.lanewise[n], results)

    def _leaves(self, fold: Fold, slot: _Slot, column: int) -> list[Partial]:
        lanes = slot.lanes[column : column + 1] if self.key.across else slot.lanes
        return [[values[leaf] for leaf in fold.leaves] for values in lanes]

    def _extended(self, fold: Fold, partial: Partial, slots: Sequence[_Slot], column: int) -> Partial:
        for slot in slots:
            further = partial
            for leaf in self._leaves(fold, slot, column):
                further = fold.combiner.extend(further, leaf)
            partial = further if slot.present is None else either(slot.present, further, partial)
        return partial

    def _of_a_member(self, fold: Fold, slots: Sequence[_Slot]) -> list[Partial]:
        found = []
        for column in range(self.columns):
            if fold.combiner.ordered:
                own = [
                    (slot.present, tree(fold.combiner.merge, self._leaves(fold, slot, column)))
                    for slot in slots
                ]
                partials = [
                    each if there is None else either(there, each, self._identity(fold))
                    for there, each in own
                ]
            else:
                partials = [self._extended(fold, self._identity(fold), slots, column)]
            literal = fold.combiner.counted and self.key.program.code[fold.leaves[0]].op == "const"
            found.append(
                over_the_warp(self.code, self.place, fold, partials, literal and slots[0].present is None)
            )
        return found

    def _walk(
        self, phase: Phase, known: Sequence[dict[int, Value]], spans: Value
    ) -> dict[Fold, list[Partial]]:
        """One pass over a row that is not held. An ordered fold leaves an entry for each span as it goes."""
        key, free = self.key, [fold for fold in phase.folds if not fold.combiner.ordered]
        running = {fold: _Running(self.code, fold, self.columns) for fold in free}

        def loop(start: Value, stop: Value, whole: bool) -> None:
            with self.code.loop(start, stop, self.members) as entry:
                slots = self._slots(entry, whole)
                self._evaluate(phase, slots, known)
                for fold in phase.folds:
                    if fold in running:
                        before = enumerate(running[fold].get())
                        running[fold].set(
                            [self._extended(fold, each, slots, column) for column, each in before]
                        )
                    else:
                        self.entries.put(fold, entry, self._of_a_member(fold, slots))

        start = self.member
        if key.warp > 1 or key.across:  # whole spans need no masks
            whole = at_most(self.length // key.span, key.stash or 1 << 30)
            loop(start, whole, True)
            start = whole + (start - whole & self.members - 1)
        loop(start, spans, False)
        self.unstashed -= self.phases.reads(phase)
        return {
            fold: [over_the_warp(self.code, self.place, fold, [partial]) for partial in held.get()]
            for fold, held in running.items()
        }
