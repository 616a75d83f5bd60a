"""The native driver: walks a job's tiles, calls their steps, and spreads them over threads.

Numba's threading layers abort on concurrent calls or in forked children, so the threads are our own. They
never touch Python. A worker spins briefly for the next job and then sleeps. The pool serves one caller at a
time; any other runs its job alone. The caller works too, and takes over from workers that are slow to wake.
A launch may be given an OpenMP team, whose members then take the seats in place of the workers.

A job is a table of 64-bit words, in which a position is a byte offset from its start.

    job      BOXES, SERIAL, then the position of each box
    box      the position of its tiling, then (argument, offset) for each operand
    tiling   TILES, WORK, SCRATCH, OPERANDS, BUFFERS, LOOPS, STEPS, then each operand's addressing, each
             buffer's offset, each loop's (extent, strides...), and each step's (function, parameters, once)

WORK is that of one tile, in bytes. From it a launch chooses the threads, and a number of rounds. Work item i
is share i // BOXES, out of those, of the tiles of box i % BOXES. Boxes therefore advance together, and those
that write the same cache lines do so at about the same time.

Each thread's buffers, SCRATCH bytes in all, are on the heap: nothing on a stack grows with the job.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ....memory import system
from ....primitives.scalar.expression import Value, at_least, at_most, select
from ...codegen.llvm import Variable
from ..kernels.code import LINE, CpuCode
from ..kernels.lookahead import MAX_SLOTS
from . import openmp
from .threads import BUSY, HEADER, LIMIT, SEAT

BOXES, SERIAL, JOB_HEADER = range(3)
TILES, WORK, SCRATCH, OPERANDS, BUFFERS, LOOPS, STEPS, TILING_HEADER = range(8)
BYTES, HALF_BYTES, BY_VALUE, COUNTER = 0, 1, 2, 4  # an operand's addressing; a counter is only its offset
MAX_OPERANDS = MAX_SLOTS // 2  # of a program, as each may need a buffer
# Tuned on two cores with AVX2 and sixteen with AVX-512.
THREAD_BYTES = 96 << 10  # the least work that pays for another thread
_ROUND_BYTES = 128 << 10

_STATE, _JOB, _WORDS, _SEATS, _LOCK, _AREA, _AREA_BYTES, _ROUNDS, _TEAM = range(9)  # of a seat
_NEXT, _END, _CHUNK = range(16, 19)  # and on another line
_IDLE, _POSTED, _RUNNING, _ASLEEP = range(4)
_SPINS, _YIELD_EVERY = 4096, 256  # about 100 microseconds in all
_WORKER_STACK = 1 << 20


class Driver(CpuCode):
    def emit_driver(self) -> None:
        """`launch(pool, job, words, team)`, which is true if it lacked memory, and all that it calls."""
        self.emit_items()
        self.emit_share()
        self.emit_worker()
        self.emit_member()
        self.emit_launch()

    def invoke(self, name: str, *args: Value) -> None:
        self.call("void", f"{name}.UNIQUE", *args, defined=True)

    def observe(self, table: Value, index: int) -> Value:
        return self.assign("i64", f"load atomic i64, {self.pointer(table + 8 * index)} acquire, align 8")

    def replace(self, table: Value, index: int, old: int, new: int) -> Value:
        pair = self.assign(
            "", f"cmpxchg {self.pointer(table + 8 * index)}, i64 {old}, i64 {new} seq_cst seq_cst"
        )
        return self.assign("i1", f"extractvalue {{i64, i1}} {pair.ref}, 1")

    def indirectly(self, type: str, function: Value, *args: Value) -> Value:
        callee = self.pointer(function).removeprefix("ptr ")
        return self.call(type, callee, *args, defined=True)

    def address(self, name: str) -> Value:
        return self.assign("i64", f"ptrtoint ptr @{name}.UNIQUE to i64")

    def pause(self) -> None:
        """Arm's own hint takes no time on most cores, and its barrier about as long as x86's pause."""
        if self.target.is_x86:
            self.call("void", "llvm.x86.sse2.pause")
        elif self.target.is_arm:
            self.call("void", "llvm.aarch64.isb", self.number(15, "i32"))

    @contextlib.contextmanager
    def default_rounding(self) -> Iterator[None]:
        """A thread that flushes subnormals, or rounds another way, would change the results."""
        if not (self.target.is_x86 or self.target.is_arm):
            yield
            return
        place = self.scratch(4)

        def mxcsr(op: str) -> None:
            self.declare(f"declare void @llvm.x86.sse.{op}(ptr)")
            self.line(f"call void @llvm.x86.sse.{op}({self.pointer(place)})")

        def set_mode(mode: Value) -> None:
            if self.target.is_arm:
                self.call("void", "llvm.aarch64.set.fpcr", mode)
            else:
                self.store(place, mode)
                mxcsr("ldmxcsr")

        if self.target.is_arm:
            saved, default, modes = self.call("i64", "llvm.aarch64.get.fpcr"), 0, -1
        else:
            mxcsr("stmxcsr")
            saved, default, modes = self.load(place, "i32"), 0x1F80, 0xFFC0  # the rest are sticky flags
        with self.when(altered := ~(saved & modes).eq(default)):
            set_mode(saved.like(default))
        yield
        with self.when(altered):
            set_mode(saved)

    def emit_items(self) -> None:
        """Run the work items from `first` to `last`."""
        with self.function("items", "job", "words", "rounds", "scratch", "first", "last") as parameters:
            job, words, rounds, scratch, first, last = parameters
            boxes = self.word(job, BOXES)
            bases, slots = self.scratch(8 * MAX_SLOTS), self.scratch(16 * MAX_SLOTS)
            # Divisions would take longer than the tile of a narrow box, so like boxes share theirs.
            turns, places = Variable(self, first // boxes), Variable(self, first - first // boxes * boxes)
            counted, *ends = (Variable(self, self.number(0)) for _ in range(3))
            with self.loop(first, last):
                turn, place = turns.get(), places.get()
                box = job + self.word(job, place + JOB_HEADER)
                tiling = job + self.word(box, 0)
                tiles, operands = self.word(tiling, TILES), self.word(tiling, OPERANDS)
                with self.when(place.eq(0) | ~tiles.eq(counted.get())):
                    each = tiles // rounds
                    spare = tiles - each * rounds
                    # Spare tiles go to later rounds. So an edge, which has only those, goes to the earlier.
                    early = select(each.eq(0), rounds - 1, 0)
                    for end, n in zip(ends, (turn, turn + 1), strict=True):
                        end.set(n * each + (n * spare + early) // rounds)
                    counted.set(tiles)
                wraps = (place + 1).eq(boxes)
                turns.set(select(wraps, turn + 1, turn))
                places.set(select(wraps, 0, place + 1))
                start, stop = (end.get() for end in ends)
                with self.when(start < stop):
                    modes = tiling + 8 * TILING_HEADER
                    with self.loop(0, operands) as n:
                        word, mode = words + self.word(box, 2 * n + 1) * 8, self.word(modes, n)
                        offset = self.word(box, 2 * n + 2)
                        address = (self.word(word, 0) << (mode & HALF_BYTES)) + offset
                        self.put(
                            bases,
                            n,
                            select(mode.eq(BY_VALUE), word, select(mode.eq(COUNTER), offset, address)),
                        )
                    slot_count = operands + self.word(tiling, BUFFERS)
                    with self.loop(operands, slot_count) as n:
                        for place in (n, n + MAX_SLOTS):
                            self.put(slots, place, scratch + self.word(modes, n))
                    self._emit_tiles(job, tiling, modes + slot_count * 8, (bases, slots), (start, stop))

    def _emit_tiles(
        self, job: Value, tiling: Value, loops: Value, arrays: tuple[Value, Value], span: tuple[Value, Value]
    ) -> None:
        (bases, slots), operands = arrays, self.word(tiling, OPERANDS)
        loop_size = (operands + 1) * 8
        steps = loops + self.word(tiling, LOOPS) * loop_size
        upcoming = slots + 8 * MAX_SLOTS
        # Each turn moves on to the tile that was upcoming, and finds the next, which the steps prefetch.
        with self.loop(span[0] - 1, span[1]) as tile:
            with self.loop(0, operands) as n:
                self.put(slots, n, self.word(upcoming, n))
                self.put(upcoming, n, self.word(bases, n))
            rest = Variable(self, tile + 1)
            with self.loop(loops, steps, loop_size) as loop:
                left, extent = rest.get(), self.word(loop, 0)
                rest.set(left.like(0))
                with self.when(left >= extent):
                    rest.set(left // extent)
                index = left - rest.get() * extent
                with self.loop(0, operands) as n:
                    self.put(upcoming, n, self.word(upcoming, n) + index * self.word(loop, n + 1))
            with (
                self.when(tile >= span[0]),
                self.loop(steps, steps + self.word(tiling, STEPS) * 24, 24) as step,
                self.when(self.word(step, 2).eq(0) | tile.eq(span[0])),
            ):
                self.indirectly("void", self.word(step, 0), job + self.word(step, 1), slots)

    def emit_share(self) -> None:
        """Run one seat's items, and then whatever the other seats have not reached."""
        names = "pool", "job", "words", "rounds", "area", "seat", "seats"
        with self.function("share", *names) as parameters, self.default_rounding():
            pool, job, words, rounds, area, seat, seats = parameters
            scratch = area + (LINE - 1) & -LINE
            with self.when(seats.eq(1)):
                self.invoke(
                    "items", job, words, rounds, scratch, seats.like(0), self.word(job, BOXES) * rounds
                )
            with self.when(seats > 1), self.loop(seat, seat + seats) as turn:
                other = _seat(pool, select(turn < seats, turn, turn - seats))
                chunk, end = self.word(other, _CHUNK), self.word(other, _END)
                with self.repeat() as proceed_if:
                    proceed_if(self.observe(other, _NEXT) < end)
                    first = self.exchange("add", other, _NEXT, chunk)
                    self.invoke("items", job, words, rounds, scratch, first, at_most(first + chunk, end))
            if self.target.is_x86:
                self.call("void", "llvm.x86.sse.sfence")  # streaming stores are otherwise unordered

    def emit_worker(self) -> None:
        with self.function("worker", "seat") as (seat,), self.repeat():
            spins = Variable(self, self.number(_SPINS))
            with self.repeat() as proceed_if:
                proceed_if(~self.observe(seat, _STATE).eq(_POSTED) & (spins.get() > 0))
                spins.set(spins.get() - 1)
                self.pause()
                with self.when((spins.get() & _YIELD_EVERY - 1).eq(_YIELD_EVERY - 1)):
                    self.call("i32", system.YIELD)  # with other threads about, it may be on the caller's core
            with self.when(spins.get().eq(0)), self.when(self.replace(seat, _STATE, _IDLE, _ASLEEP)):
                self.call("i32", "PyThread_acquire_lock", self.word(seat, _LOCK), self.number(1, "i32"))
            with self.when(self.replace(seat, _STATE, _POSTED, _RUNNING)):
                index, seats = self.word(seat, _SEATS) >> 32, self.word(seat, _SEATS) & 0xFFFFFFFF
                pool = seat - (index * SEAT + HEADER) * 8
                posted = (self.word(seat, field) for field in (_JOB, _WORDS, _ROUNDS, _AREA))
                self.invoke("share", pool, *posted, index, seats)
                self.exchange("xchg", seat, _STATE, _IDLE)

    def emit_member(self) -> None:
        """What each of a team runs. All of it is asked for, as a smaller team would end threads."""
        with self.function("member", "first") as (first,):
            pool, seats = first - HEADER * 8, self.word(first, _SEATS)
            index = self.indirectly("i32", self.word(self.word(first, _TEAM), openmp.MEMBER)).resized("i64")
            with self.when(index < seats):
                posted = (self.word(first, field) for field in (_JOB, _WORDS, _ROUNDS))
                self.invoke("share", pool, *posted, self.word(_seat(pool, index), _AREA), index, seats)

    def _emit_start(self, seat: Value) -> None:
        """Start a seat's thread. If that fails, the caller goes on doing the seat's work itself."""
        with self.when(self.word(seat, _LOCK).eq(0)):
            state = self.call("i32", "PyGILState_Ensure")
            lock = self.call("i64", "PyThread_allocate_lock")
            with self.when(~lock.eq(0)):
                self.call("i32", "PyThread_acquire_lock", lock, self.number(1, "i32"))
                self.put(seat, _LOCK, lock)
                chosen = self.call("i64", "PyThread_get_stacksize")  # the program's, for its own threads
                self.call("i32", "PyThread_set_stacksize", self.number(_WORKER_STACK))
                self.call("i64", "PyThread_start_new_thread", self.address("worker"), seat)
                self.call("i32", "PyThread_set_stacksize", chosen)
            self.call("void", "PyGILState_Release", state)

    def _emit_area(self, seat: Value, nbytes: Value) -> Value:
        """Give a seat buffers of this size, which it keeps, and say whether it has them."""
        with self.when(self.word(seat, _AREA_BYTES) < nbytes):
            self.call("void", "free", self.word(seat, _AREA))
            area = self.call("i64", "malloc", nbytes + LINE)
            self.put(seat, _AREA, area)
            self.put(seat, _AREA_BYTES, select(area.eq(0), 0, nbytes))
        return self.word(seat, _AREA_BYTES) >= nbytes

    def _emit_shares(self, pool: Value, job: Value) -> list[Value]:
        """A job's threads and rounds, the items to claim at a time, and the size of its buffers."""
        boxes, one = self.word(job, BOXES), self.number(1)
        total, most, scratch = (Variable(self, self.number(0)) for _ in range(3))
        with self.loop(0, boxes) as box:
            tiling = job + self.word(job + self.word(job, box + JOB_HEADER), 0)
            total.set(total.get() + self.word(tiling, TILES) * self.word(tiling, WORK))
            most.set(at_least(most.get(), self.word(tiling, TILES)))
            scratch.set(at_least(scratch.get(), self.word(tiling, SCRATCH)))
        work, tiles, shares = total.get(), most.get(), [Variable(self, one) for _ in range(3)]
        with self.when((work >= 2 * THREAD_BYTES) & (boxes * tiles > 1)):
            threads = select(self.word(job, SERIAL).eq(0), work // THREAD_BYTES, 1)
            rounds = at_most(work // at_least(boxes * 512, _ROUND_BYTES), 1 << 24)
            rounds, seats = at_least(rounds, at_most(threads, 16)), at_most(threads, self.word(pool, LIMIT))
            # Equal shares, so that each thread keeps its own data.
            rounds = at_most((at_most(rounds, tiles) + seats - 1) // seats * seats, tiles)
            items = boxes * rounds
            chunk = at_least(at_most(items * _ROUND_BYTES // work, items // threads), 1)
            for share, value in zip(shares, (at_most(seats, items), rounds, chunk), strict=True):
                share.set(value)
        return [variable.get() for variable in (*shares, scratch)]

    def _emit_team_size(self, team: Value, wanted: Value) -> Value:
        """Return the threads that a team has for the caller, or 0 if the workers should run instead.

        The workers run if the team is too small to be in their way, unless they would share a pinned place.
        """
        found = Variable(self, self.number(0))
        with (
            self.when((wanted > 1) & ~team.eq(0)),
            self.when(self.call("i32", system.PROCESS_ID).resized("i64").eq(self.word(team, openmp.PROCESS))),
        ):
            size = self.indirectly("i32", self.word(team, openmp.SIZE)).resized("i64")
            is_pinned = ~self.word(team, openmp.PINNED).eq(0)
            found.set(select(is_pinned | ((size > 1) & (size * 2 >= wanted)), size, 0))
        return found.get()

    def _post(self, seat: Value, *values: Value) -> None:
        for field, value in zip((_JOB, _WORDS, _ROUNDS, _SEATS, _TEAM), values, strict=False):
            self.put(seat, field, value)

    def _emit_workers(self, pool: Value, posted: tuple[Value, ...], area: Value, seats: Value) -> None:
        with self.loop(1, seats) as index:
            seat = _seat(pool, index)
            self._emit_start(seat)
            self._post(seat, *posted, index << 32 | seats)
            with self.when(self.exchange("xchg", seat, _STATE, _POSTED).eq(_ASLEEP)):
                self.call("void", "PyThread_release_lock", self.word(seat, _LOCK))
        self.invoke("share", pool, *posted, area, seats.like(0), seats)
        with self.loop(1, seats) as index:
            seat, spins = _seat(pool, index), Variable(self, self.number(_SPINS))
            with self.when(self.observe(seat, _STATE).eq(_POSTED)):
                self.replace(seat, _STATE, _POSTED, _IDLE)
            with self.repeat() as proceed_if:
                proceed_if(self.observe(seat, _STATE).eq(_RUNNING))
                spins.set(spins.get() - 1)
                self.pause()
                with self.when(spins.get() < 0):  # the worker may be waiting for this very core
                    self.call("i32", system.YIELD)

    def emit_launch(self) -> None:
        names = "pool", "job", "words", "team"
        with self.function("launch", *names, returns="i32", attributes="nounwind") as parameters:
            pool, job, words, team = parameters
            wanted, rounds, chunk, nbytes = self._emit_shares(pool, job)
            members = self._emit_team_size(team, wanted)
            granted, own = Variable(self, self.number(1)), Variable(self, self.number(0))
            with self.when(nbytes > 0):
                own.set(self.call("i64", "malloc", nbytes + LINE))
                with self.when(own.get().eq(0)):
                    self.line("ret i32 1")
            pooled = Variable(self, self.number(0, "i1"))
            with self.when(wanted > 1), self.when(self.replace(pool, BUSY, 0, 1)):
                pooled.set(self.number(1, "i1"))
                with self.repeat() as proceed_if:
                    proceed_if((granted.get() < wanted) & ~granted.get().eq(members))
                    proceed_if(self._emit_area(_seat(pool, granted.get()), nbytes))
                    granted.set(granted.get() + 1)
            seats, items = granted.get(), self.word(job, BOXES) * rounds
            with self.when(seats > 1), self.loop(0, seats) as index:
                self.put(_seat(pool, index), _NEXT, items * index // seats)
                self.put(_seat(pool, index), _END, items * (index + 1) // seats)
                self.put(_seat(pool, index), _CHUNK, chunk)
            with self.when(teamed := (members > 0) & (seats > 1)):
                first, none = _seat(pool, seats.like(0)), self.number(0, "i32")
                self._post(first, job, words, rounds, seats, team)
                self.put(first, _AREA, own.get())
                self.indirectly(
                    "void", self.word(team, openmp.PARALLEL), self.address("member"), first, none, none
                )
            with self.when(~teamed):
                self._emit_workers(pool, (job, words, rounds), own.get(), seats)
            with self.when(nbytes > 0):
                self.call("void", "free", own.get())
            with self.when(pooled.get()):
                self.exchange("xchg", pool, BUSY, 0)


def _seat(pool: Value, index: Value) -> Value:
    return pool + (index * SEAT + HEADER) * 8
