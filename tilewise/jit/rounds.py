"""Runs rounds of a loop with their kernels queued, so that several time steps share one pass over memory.

The twin takes no part in such a round. Its steps are covered by one *queued* region after another, each of
which assigns its variables at once, but leaves its kernels in a `CallQueue`. None of the user's code runs
meanwhile, so nothing can see that the arrays lag behind. At a step that no queued region covers, the queue
runs, and the twin goes on from that very step.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ..engines.cpu.launcher import LARGE_BYTES
from ..engines.cpu.queue import CallQueue
from .prepared import PreparedFunction
from .python.twin import LoopBody
from .regions.builder import Variant
from .regions.region import FrameState

_MAX_QUEUED_ROUNDS = 16  # More would gain little, and delay a signal for longer.
_MAX_NOVEL_ROUNDS = 3  # that bring new calls to one queue. If shapes keep changing, each takes more memory.
_PAUSE_GROWTH = 4


class _CallState(Protocol):
    """This is what queued rounds tell a `frames.JitCall`."""

    wave_runs: int

    def count_region(self, variant: Variant) -> None: ...

    def note_unqueued(self, code: types.CodeType, line: int, reason: str) -> None: ...


class UnfinishedRound(NamedTuple):
    """An unfinished round is one that the twin must go on with, from a step of the loop's body."""

    item: object
    next_step: int


class QueuedRounds:
    """This queues the rounds of one run of a loop. It pauses for longer after each try that is in vain."""

    def __init__(
        self, frame: FrameState, prepared: PreparedFunction, body: LoopBody, call: _CallState
    ) -> None:
        self._frame, self._prepared, self._call = frame, prepared, call
        self._first_step, self._end, self._target = body
        self._cells = dict(
            zip(frame.variables.__code__.co_freevars, frame.variables.__closure__, strict=True)
        )
        self._pause = self._rounds_to_skip = 0

    def run_after(self, nbytes: int, items: Iterator[object]) -> UnfinishedRound | None:
        """Run more rounds, after one of the twin's whose regions had so many bytes, if that may gain."""
        if nbytes <= LARGE_BYTES or (self._target and self._target not in self._cells):
            return None
        if self._rounds_to_skip:
            self._rounds_to_skip -= 1
            return None
        self._pause = self._pause * _PAUSE_GROWTH + 1
        unfinished = self._run(items)
        self._rounds_to_skip = self._pause
        return unfinished

    def _run(self, items: Iterator[object]) -> UnfinishedRound | None:
        """Run rounds until the items end, they reuse no memory, or a round needs the twin.

        Whether the queue has found waves decides nothing here. That depends on the thread count, and a
        boundary that a queued kernel computes may differ from NumPy's in its last bits.
        """
        while True:
            queue = CallQueue()
            try:
                unfinished = self._queue_rounds(itertools.islice(items, _MAX_QUEUED_ROUNDS), queue)
                has_reuse = queue.has_reuse()
                self._call.wave_runs += queue.run()
            finally:  # Whoever catches a KeyboardInterrupt finds arrays that agree with the variables.
                queue.run()
            if has_reuse:
                self._pause = 0
            if unfinished or not has_reuse:
                return unfinished

    def _queue_rounds(self, items: Iterator[object], queue: CallQueue) -> UnfinishedRound | None:
        novel_rounds = 0
        for item in items:
            if self._target:
                self._cells[self._target].cell_contents = item
            step, known_calls = self._first_step, len(queue.distinct_calls)
            while step < self._end and (next_step := self._queue_region(step, queue)) is not None:
                step = next_step
            if step != self._end:  # It is past the end if a region has run a `return`.
                return UnfinishedRound(item, step)
            novel_rounds += len(queue.distinct_calls) > known_calls
            if novel_rounds == _MAX_NOVEL_ROUNDS:
                break
        return None

    def _queue_region(self, step: int, queue: CallQueue) -> int | None:
        """Queue the region that starts at a step. Return the step after it, or None if there is no region."""
        variant, inputs = self._prepared.variant_for(self._frame, step, is_queued=True)
        if variant.region is None or inputs is None:
            self._call.note_unqueued(self._prepared.code, variant.stop_line, variant.stop_reason)
            return None
        if reason := variant.region.add_to(queue, self._frame, inputs):
            self._call.note_unqueued(*variant.lines[-1], reason)
            return None
        self._call.count_region(variant)
        return variant.next_step
