"""The native driver, which spreads the work items of a job (see `tile_walker.py`) over threads.

Numba's threading layers abort on concurrent calls or in forked children, so the threads are our own. These
workers never touch Python. A worker spins briefly for the next job, and then sleeps. To wake it takes
longer than a short job does, so it sleeps through those until they add up. The pool serves one
caller at a time; any other runs its job alone.

A "seat" is the pool's record for one thread of a launch, and the caller has seat 0. Each seat gets an equal
range of the work items. Its thread claims them a chunk at a time, and then steals from the other seats, so
the caller takes over from workers that are slow to wake. A launch may be given an OpenMP team, whose members
then take the seats in place of the workers.

Each thread's buffers lie in its scratch memory, which is on the heap: nothing on a stack grows with the job.
"""

from __future__ import annotations

from ....memory import system
from ....primitives.scalar.expression import Value, at_least, at_most, clamp, select
from ...codegen.llvm import Variable
from ..kernels.code import CACHE_LINE, WORD
from . import openmp
from .float_mode import default_float_mode
from .job_format import BOX_COUNT, IS_SERIAL, JOB_HEADER_WORDS, SCRATCH_BYTES, TILE_COUNT, TILE_WORK
from .threads import POOL_BUSY, POOL_HEADER_WORDS, POOL_THREAD_LIMIT, SEAT_WORDS
from .tile_walker import TileWalker

# Work is measured in bytes. These were tuned on two cores with AVX2, and on sixteen with AVX-512.
MIN_THREAD_WORK = 96 << 10  # the least that pays for another thread
MIN_WAKING_WORK = 4 << 20  # the least that pays for waking one, in one job or in several
_ROUND_WORK = 128 << 10  # to aim for in a round, and at least in a chunk
# To claim a chunk waits for the streaming stores of the last one, so a large job has larger chunks.
_CHUNKS_OF_A_SEAT, _MAX_CHUNK_WORK = 64, 8 << 20
_MIN_ITEM_WORK = 512
_MIN_ROUNDS, _MAX_ROUNDS = 16, 1 << 24  # The minimum holds if there is work for so many threads.

# The words of a seat.
(
    _STATE,
    _JOB,
    _ARGUMENTS,  # the address of the launch's words
    _SEATS,  # the launch's number of seats; for a worker, the upper 32 bits hold its own index
    _WAKE_LOCK,  # on which the worker sleeps, or 0 if it has not been started
    _SCRATCH,
    _SCRATCH_CAPACITY,
    _ROUNDS,
    _OPENMP_TEAM,
    _MISSED_WORK,  # that of the jobs which the worker has been left to sleep through
) = range(10)
_NEXT_ITEM, _END_ITEM, _CHUNK = range(16, 19)  # Other threads steal with these, so they have their own line.

_IDLE, _POSTED, _RUNNING, _ASLEEP = range(4)  # the states of a worker
_SPINS, _YIELD_EVERY = 4096, 256  # about 100 microseconds in all
_WORKER_STACK_BYTES = 1 << 20


class Driver(TileWalker):
    """Writes the driver's module."""

    def emit_driver(self) -> None:
        """Define the function `launch`, and all that it calls."""
        self.emit_items()
        self._emit_share()
        self._emit_worker()
        self._emit_openmp_member()
        self._emit_launch()

    def _load_acquire(self, table: Value, index: int) -> Value:
        return self.assign("i64", f"load atomic i64, {self.pointer(table + WORD * index)} acquire, align 8")

    def _compare_and_swap(self, table: Value, index: int, old: int, new: int) -> Value:
        """Replace a word by `new` if it is `old`, and return whether it was."""
        pointer = self.pointer(table + WORD * index)
        pair = self.assign("", f"cmpxchg {pointer}, i64 {old}, i64 {new} seq_cst seq_cst")
        return self.assign("i1", f"extractvalue {{i64, i1}} {pair.ref}, 1")

    def _function_address(self, name: str) -> Value:
        return self.assign("i64", f"ptrtoint ptr @{name}.UNIQUE to i64")

    def _pause(self) -> None:
        """Wait a moment in a spin loop.

        Arm's own hint takes no time on most cores, but its barrier takes about as long as x86's pause.
        """
        if self.target.is_x86:
            self.call("void", "llvm.x86.sse2.pause")
        elif self.target.is_arm:
            self.call("void", "llvm.aarch64.isb", self.number(15, "i32"))

    # What each thread runs

    def _emit_share(self) -> None:
        """Define `share`, which runs one seat's items, and then whatever the other seats have not reached."""
        names = "pool", "job", "words", "rounds", "area", "seat", "seats"
        with self.function("share", *names) as parameters, default_float_mode(self):
            pool, job, words, rounds, unaligned_scratch, index, seats = parameters
            scratch = (unaligned_scratch + (CACHE_LINE - 1)) & -CACHE_LINE

            def run_items(first: Value, last: Value) -> None:
                self.call_local("void", "items", job, words, rounds, scratch, first, last)

            with self.when(seats.eq(1)):
                run_items(self.number(0), self.load_word(job, BOX_COUNT) * rounds)
            with self.when(seats > 1), self.loop(index, index + seats) as turn:
                seat = _seat(pool, select(turn < seats, turn, turn - seats))
                chunk, end = self.load_word(seat, _CHUNK), self.load_word(seat, _END_ITEM)
                with self.repeat() as proceed_if:
                    proceed_if(self._load_acquire(seat, _NEXT_ITEM) < end)
                    first = self.update_word_atomically("add", seat, _NEXT_ITEM, chunk)
                    run_items(first, at_most(first + chunk, end))
            if self.target.is_x86:
                self.call("void", "llvm.x86.sse.sfence")  # Streaming stores are otherwise unordered.

    def _emit_worker(self) -> None:
        """Define `worker(seat)`, the endless loop of one of our own threads."""
        with self.function("worker", "seat") as (seat,), self.repeat():
            spins = Variable(self, self.number(_SPINS))
            with self.repeat() as proceed_if:
                proceed_if(~self._load_acquire(seat, _STATE).eq(_POSTED) & (spins.get() > 0))
                spins.set(spins.get() - 1)
                self._pause()
                with self.when((spins.get() & (_YIELD_EVERY - 1)).eq(_YIELD_EVERY - 1)):
                    self.call("i32", system.YIELD)  # With other threads about, it may have the caller's core.
            with (
                self.when(spins.get().eq(0)),
                self.when(self._compare_and_swap(seat, _STATE, _IDLE, _ASLEEP)),
            ):
                self._acquire_lock(self.load_word(seat, _WAKE_LOCK))
            with self.when(self._compare_and_swap(seat, _STATE, _POSTED, _RUNNING)):
                index = self.load_word(seat, _SEATS) >> 32
                seats = self.load_word(seat, _SEATS) & 0xFFFFFFFF
                pool = seat - (index * SEAT_WORDS + POOL_HEADER_WORDS) * WORD
                posted = [self.load_word(seat, field) for field in (_JOB, _ARGUMENTS, _ROUNDS, _SCRATCH)]
                self.call_local("void", "share", pool, *posted, index, seats)
                self.update_word_atomically("xchg", seat, _STATE, _IDLE)

    def _acquire_lock(self, lock: Value) -> None:
        wait = self.number(1, "i32")
        self.call("i32", "PyThread_acquire_lock", lock, wait)

    def _emit_openmp_member(self) -> None:
        """Define `member(first_seat)`, which each thread of an OpenMP team runs. Some may have no seat."""
        with self.function("member", "first") as (first_seat,):
            pool = first_seat - POOL_HEADER_WORDS * WORD
            seats = self.load_word(first_seat, _SEATS)
            get_thread_num = self.load_word(self.load_word(first_seat, _OPENMP_TEAM), openmp.GET_THREAD_NUM)
            index = self.call_indirect("i32", get_thread_num).resized("i64")
            with self.when(index < seats):
                posted = [self.load_word(first_seat, field) for field in (_JOB, _ARGUMENTS, _ROUNDS)]
                scratch = self.load_word(_seat(pool, index), _SCRATCH)
                self.call_local("void", "share", pool, *posted, scratch, index, seats)

    # What the caller runs

    def _emit_launch(self) -> None:
        """Define `launch(pool, job, words, team)`, which runs a job, and is true if it lacked memory."""
        names = "pool", "job", "words", "team"
        with self.function("launch", *names, returns="i32", attributes="nounwind") as parameters:
            pool, job, words, team = parameters
            boxes = self.load_word(job, BOX_COUNT)
            work, max_tiles, max_scratch = self._measure_job(job, boxes)
            wanted_seats, rounds, chunk = self._divide_work(pool, job, boxes, work.get(), max_tiles.get())
            scratch_bytes = max_scratch.get()
            team_size = self._usable_team_size(team, wanted_seats)

            granted_seats, caller_scratch = Variable(self, self.number(1)), Variable(self, self.number(0))
            with self.when(scratch_bytes > 0):
                caller_scratch.set(self.call("i64", "malloc", scratch_bytes + CACHE_LINE))
                with self.when(caller_scratch.get().eq(0)):
                    self.emit_return(self.number(1, "i32"))
            holds_pool = Variable(self, self.number(0, "i1"))
            with self.when(wanted_seats > 1), self.when(self._compare_and_swap(pool, POOL_BUSY, 0, 1)):
                holds_pool.set(self.number(1, "i1"))
                with self.repeat() as proceed_if:
                    proceed_if((granted_seats.get() < wanted_seats) & ~granted_seats.get().eq(team_size))
                    proceed_if(self._reserve_scratch(_seat(pool, granted_seats.get()), scratch_bytes))
                    granted_seats.set(granted_seats.get() + 1)
            seats = granted_seats.get()
            self._deal_items(pool, self.load_word(job, BOX_COUNT) * rounds, seats, chunk)

            posted = {_JOB: job, _ARGUMENTS: words, _ROUNDS: rounds}
            uses_team = (team_size > 0) & (seats > 1)
            with self.when(uses_team):
                self._run_on_team(pool, posted, caller_scratch, seats, team)
            with self.when(~uses_team):
                self._run_on_workers(pool, posted, caller_scratch.get(), seats, work.get())
            with self.when(scratch_bytes > 0):
                self.call("void", "free", caller_scratch.get())
            with self.when(holds_pool.get()):
                self.update_word_atomically("xchg", pool, POOL_BUSY, 0)

    def _measure_job(self, job: Value, boxes: Value) -> tuple[Variable, Variable, Variable]:
        """Return a job's total work, and the most tiles and the most scratch bytes that any box has."""
        work, max_tiles, max_scratch = (Variable(self, self.number(0)) for _ in range(3))
        with self.loop(0, boxes) as n:
            box = job + self.load_word(job, n + JOB_HEADER_WORDS)
            tiling = job + self.load_word(box, 0)
            work.set(work.get() + self.load_word(tiling, TILE_COUNT) * self.load_word(tiling, TILE_WORK))
            max_tiles.set(at_least(max_tiles.get(), self.load_word(tiling, TILE_COUNT)))
            max_scratch.set(at_least(max_scratch.get(), self.load_word(tiling, SCRATCH_BYTES)))
        return work, max_tiles, max_scratch

    def _divide_work(
        self, pool: Value, job: Value, boxes: Value, work: Value, max_tiles: Value
    ) -> tuple[Value, Value, Value]:
        """Return the seats that a job can use, its rounds, and the items to claim at a time."""
        seats_result, rounds_result, chunk_result = (Variable(self, self.number(1)) for _ in range(3))
        with self.when((work >= 2 * MIN_THREAD_WORK) & (boxes * max_tiles > 1)):
            useful_threads = select(self.load_word(job, IS_SERIAL).eq(0), work // MIN_THREAD_WORK, 1)
            seats = at_most(useful_threads, self.load_word(pool, POOL_THREAD_LIMIT))
            chunk_work = clamp(work // (seats * _CHUNKS_OF_A_SEAT), _ROUND_WORK, _MAX_CHUNK_WORK)
            # Rounds are short so that boxes share the cache. A lone box has no need of that.
            round_work = select(boxes.eq(1), chunk_work, at_least(boxes * _MIN_ITEM_WORK, _ROUND_WORK))
            rounds = at_least(at_most(work // round_work, _MAX_ROUNDS), at_most(useful_threads, _MIN_ROUNDS))
            # A multiple of the seats gives equal shares, so that each thread keeps its own data.
            rounds = at_most((at_most(rounds, max_tiles) + seats - 1) // seats * seats, max_tiles)
            items = boxes * rounds
            chunk = at_least(at_most(items * chunk_work // work, items // useful_threads), 1)
            seats_result.set(at_most(seats, items))
            rounds_result.set(rounds)
            chunk_result.set(chunk)
        return seats_result.get(), rounds_result.get(), chunk_result.get()

    def _usable_team_size(self, team: Value, wanted_seats: Value) -> Value:
        """Return the threads that an OpenMP team has for the caller, or 0 if the workers should run instead.

        The workers run if the team is too small to be in their way, unless they would share a pinned place.
        """
        result = Variable(self, self.number(0))
        with self.when((wanted_seats > 1) & ~team.eq(0)):
            process = self.call("i32", system.PROCESS_ID).resized("i64")
            with self.when(process.eq(self.load_word(team, openmp.PROCESS))):
                size = self.call_indirect("i32", self.load_word(team, openmp.GET_MAX_THREADS)).resized("i64")
                is_pinned = ~self.load_word(team, openmp.IS_PINNED).eq(0)
                result.set(select(is_pinned | ((size > 1) & (size * 2 >= wanted_seats)), size, 0))
        return result.get()

    def _reserve_scratch(self, seat: Value, nbytes: Value) -> Value:
        """Give a seat this much scratch memory, which it keeps for later jobs. Return whether it has it."""
        with self.when(self.load_word(seat, _SCRATCH_CAPACITY) < nbytes):
            self.call("void", "free", self.load_word(seat, _SCRATCH))
            scratch = self.call("i64", "malloc", nbytes + CACHE_LINE)
            self.store_word(seat, _SCRATCH, scratch)
            self.store_word(seat, _SCRATCH_CAPACITY, select(scratch.eq(0), 0, nbytes))
        return self.load_word(seat, _SCRATCH_CAPACITY) >= nbytes

    def _deal_items(self, pool: Value, items: Value, seats: Value, chunk: Value) -> None:
        """Give each seat its range of the items. A caller that runs alone does not touch the pool."""
        with self.when(seats > 1), self.loop(0, seats) as index:
            self.store_word(_seat(pool, index), _NEXT_ITEM, items * index // seats)
            self.store_word(_seat(pool, index), _END_ITEM, items * (index + 1) // seats)
            self.store_word(_seat(pool, index), _CHUNK, chunk)

    def _store_fields(self, seat: Value, fields: dict[int, Value]) -> None:
        for field, value in fields.items():
            self.store_word(seat, field, value)

    def _run_on_team(
        self, pool: Value, posted: dict[int, Value], caller_scratch: Variable, seats: Value, team: Value
    ) -> None:
        """Post the job in the first seat, and run it on an OpenMP team.

        The whole team is asked for, even if there are fewer seats, as a smaller team would end threads.
        """
        first_seat = _seat(pool, self.number(0))
        self._store_fields(first_seat, posted | {_SEATS: seats, _OPENMP_TEAM: team})
        self.store_word(first_seat, _SCRATCH, caller_scratch.get())
        parallel, member = self.load_word(team, openmp.PARALLEL), self._function_address("member")
        default_threads = no_flags = self.number(0, "i32")
        self.call_indirect("void", parallel, member, first_seat, default_threads, no_flags)

    def _run_on_workers(
        self, pool: Value, posted: dict[int, Value], scratch: Value, seats: Value, work: Value
    ) -> None:
        """Post the job to the workers, run the caller's share, and wait for the workers that took part."""
        with self.loop(1, seats) as index:
            seat = _seat(pool, index)
            self._start_worker(seat)
            missed_work = self.load_word(seat, _MISSED_WORK) + work
            sleeps_on = self._load_acquire(seat, _STATE).eq(_ASLEEP) & (missed_work < MIN_WAKING_WORK)
            self.store_word(seat, _MISSED_WORK, select(sleeps_on, missed_work, 0))
            with self.when(~sleeps_on):
                self._store_fields(seat, posted | {_SEATS: index << 32 | seats})
                with self.when(self.update_word_atomically("xchg", seat, _STATE, _POSTED).eq(_ASLEEP)):
                    self.call("void", "PyThread_release_lock", self.load_word(seat, _WAKE_LOCK))
        job, words, rounds = posted[_JOB], posted[_ARGUMENTS], posted[_ROUNDS]
        self.call_local("void", "share", pool, job, words, rounds, scratch, self.number(0), seats)
        with self.loop(1, seats) as index:
            seat = _seat(pool, index)
            spins = Variable(self, self.number(_SPINS))
            with self.when(self._load_acquire(seat, _STATE).eq(_POSTED)):  # It is too late to start.
                self._compare_and_swap(seat, _STATE, _POSTED, _IDLE)
            with self.repeat() as proceed_if:
                proceed_if(self._load_acquire(seat, _STATE).eq(_RUNNING))
                spins.set(spins.get() - 1)
                self._pause()
                with self.when(spins.get() < 0):  # The worker may be waiting for this very core.
                    self.call("i32", system.YIELD)

    def _start_worker(self, seat: Value) -> None:
        """Start a seat's thread if it has none. If that fails, the other threads steal the seat's work."""
        with self.when(self.load_word(seat, _WAKE_LOCK).eq(0)):
            gil_state = self.call("i32", "PyGILState_Ensure")
            lock = self.call("i64", "PyThread_allocate_lock")
            with self.when(~lock.eq(0)):
                self._acquire_lock(lock)
                self.store_word(seat, _WAKE_LOCK, lock)
                users_stack_bytes = self.call("i64", "PyThread_get_stacksize")
                self.call("i32", "PyThread_set_stacksize", self.number(_WORKER_STACK_BYTES))
                self.call("i64", "PyThread_start_new_thread", self._function_address("worker"), seat)
                self.call("i32", "PyThread_set_stacksize", users_stack_bytes)
            self.call("void", "PyGILState_Release", gil_state)


def _seat(pool: Value, index: Value) -> Value:
    """Return the address of one of the pool's seats."""
    return pool + (index * SEAT_WORDS + POOL_HEADER_WORDS) * WORD
