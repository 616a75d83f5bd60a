"""A queue holds calls back, so that those of several time steps can run together in waves (`waves.py`).

A queued call gives its results at once, but nothing is written until the queue runs. Until then the caller
must read nothing that the queue `writes_to`, and must write nothing that it touches.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ...memory.desc import MemoryDesc
from ...memory.errors import Unimplemented
from ...memory.overlap import intersecting_spans
from ...memory.storage import Buffer
from ..calls.arguments import Arguments
from ..calls.prepared import PreparedCall
from ..executable import VERBOSE
from ..launcher import Launcher
from ..streams import Stream
from .launcher import JobLauncher, raise_out_of_memory
from .runtime import builtins
from .waves import Launch, SlicedStage, Turn, has_reuse, is_sliceable, turns_in_waves

# What a call will have written once the queue has run, and a built-in function that adds it to the queue.
QueuedCall = tuple[Sequence[NDArray[Any]], Callable[[], object]]
_Series = tuple[Sequence[Launch], list[Turn] | None]  # launches, and their turns if they run in waves
_Allocator = Callable[[], tuple[Any, int]]  # gives new memory, and its address


@functools.lru_cache(maxsize=256)
def _sliced_stages(call: PreparedCall) -> list[SlicedStage] | None:
    """Return the stages of a call, or None unless all can be sliced and none may raise."""
    executable = call.executable()
    stages = []
    for stage, launcher in zip(executable.plan.stages, executable.launchers, strict=True):
        if not (isinstance(launcher, JobLauncher) and is_sliceable(stage)):
            return None
        stages.append(SlicedStage(stage, launcher))
    return None if executable.check else stages


class _QueuingLauncher(Launcher):
    """This launcher adds each launch of a stage to a list, and runs nothing."""

    def __init__(self, stage: SlicedStage, launches: list[Launch]) -> None:
        self._stage, self._launches = stage, launches

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        if self._stage.boxes:
            self._launches.append(Launch(self._stage, words))


def _owner_of(value: object) -> object:
    """Return the array that a view has been taken of, or else the value itself."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return value


class _Loan:
    """A loan is an array or a buffer that a queue has allocated. It is returned once nothing refers to it."""

    def __init__(self, allocate: _Allocator) -> None:
        self.value, self.address = allocate()
        self.owner = _owner_of(self.value)  # to which its views refer
        self._own_references = self._references()

    def _references(self) -> tuple[int, int]:
        return sys.getrefcount(self.value), sys.getrefcount(self.owner)

    @property
    def is_returned(self) -> bool:
        return self._references() == self._own_references


class CallQueue:
    """A queue of calls on NumPy's arrays, which is run once.

    Launches are ordered by the addresses that they touch. So a result or a temporary that nothing refers to
    any more serves again for a later call, and many queued steps take the memory of one or two.
    """

    def __init__(self) -> None:
        self.distinct_calls: set[PreparedCall] = set()  # each of which may have loans of its own
        self._launches: list[Launch] = []
        self._team = 0  # as in `Stream`
        self._loans: dict[Hashable, list[_Loan]] = {}  # by what has made them
        self._lent_ids: set[int] = set()  # of the loans' owners
        self._operands: dict[int, object] = {}  # the other arrays by their ids, which must outlive the calls

    def _lend(self, kind: Hashable, allocate: _Allocator) -> _Loan:
        """Return a loan of some kind that has been returned, or else a new one."""
        loans = self._loans.setdefault(kind, [])
        for loan in loans:
            if loan.is_returned:
                return loan
        loans.append(_Loan(allocate))
        self._lent_ids.add(id(loans[-1].owner))
        return loans[-1]

    def _temporary(self, kinds: Iterator[Hashable], nbytes: int, stream: Stream) -> Buffer:
        def allocate() -> tuple[Buffer, int]:
            buffer = stream.engine.temporary(nbytes, stream)
            return buffer, buffer.address

        return self._lend(next(kinds), allocate).value

    def prepare(self, call: PreparedCall, arguments: Arguments) -> QueuedCall:
        """Make a call ready to be queued, or raise `Unimplemented` if it must run at once."""
        stages, form, words = _sliced_stages(call), call.form, call.words(arguments)
        outs = arguments.values[arguments.operand_count :]
        if stages is None or VERBOSE or not form.library_allocates:
            raise Unimplemented("its kernels cannot run in waves")
        if outs and any(intersecting_spans(words, call.spans, arguments.operand_count, form.in_place)):
            raise Unimplemented("an operand would have to be copied first")

        results = []
        for allocator in call.results:
            assert not isinstance(allocator, MemoryDesc)
            loan = self._lend(allocator, allocator)
            results.append(loan.value)
            words.append(loan.address)
        for owner in map(_owner_of, arguments.values):
            if id(owner) not in self._lent_ids:
                self._operands[id(owner)] = owner

        launches: list[Launch] = []
        launchers = [_QueuingLauncher(stage, launches) for stage in stages]
        # A temporary serves again only at the same place in the same call. If one that holds a grid's last
        # row were then used for its first, the first would have to wait for the last wave.
        roles = zip(itertools.repeat(call), itertools.count())
        allocate = functools.partial(self._temporary, roles)
        queuing = call.executable()._replace(launchers=launchers, allocate=allocate)
        queuing.bind(words)(form.host_stream)
        self._team = form.host_stream.team
        self.distinct_calls.add(call)
        return (*outs, *results), functools.partial(self._launches.extend, launches)

    def writes_to(self, array: NDArray[Any]) -> bool:
        """Return whether a queued call may write to an array."""
        low, end = byte_bounds(array)
        spans = (span for launch in self._launches for span in launch.spans(launch.stage.written))
        return any(low < written_end and written_low < end for written_low, written_end in spans)

    def has_reuse(self) -> bool:
        """Return whether the queued calls are of the kind that waves are for, whatever the thread count."""
        return has_reuse(self._launches)

    def run(self) -> bool:
        """Run the queued calls, and return whether any ran in waves.

        No signal is handled in the middle, where some rows of a grid are many steps ahead of others.
        """
        series: list[_Series] = [(self._launches, None)]
        try:
            series = list(_in_series(self._launches))
        finally:
            self._run_series(series)
        return any(turns for _, turns in series)

    def _run_series(self, series: Sequence[_Series]) -> None:
        calls = []
        for launches, turns in series:
            for number, job in turns or _whole_turns(launches):
                calls.append((job, self._team, *launches[number].words))
        failures = itertools.starmap(builtins.run_function(), calls)
        self._launches = []
        if any(failures):  # This runs no Python, and so handles no signal.
            raise_out_of_memory()


def _whole_turns(launches: Sequence[Launch]) -> list[Turn]:
    """Return the turns that run some launches one after another."""
    return [(n, job) for n, (stage, words) in enumerate(launches) for job in stage.launcher.jobs_for(words)]


def _in_series(launches: Sequence[Launch]) -> Iterator[_Series]:
    """Cut launches into series. One that cannot run in waves is halved, as a shorter one lags less."""
    if not has_reuse(launches):
        yield launches, None
    elif turns := turns_in_waves(launches):
        yield launches, turns
    else:
        yield from _in_series(launches[: len(launches) // 2])
        yield from _in_series(launches[len(launches) // 2 :])
