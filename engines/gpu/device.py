"""An engine whose work ends later than its calls return: the order of that work, and what must outlast it."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...memory.errors import Error, OutOfMemory
from ...memory.storage import Buffer
from ...primitives.planning.cost import GPU
from ...primitives.planning.rows import Rows
from ...primitives.scalar.expression import Program
from ..engine import Engine
from ..streams import Stream, WorkMarker
from .kernels.elementwise import KernelKey
from .launcher import KernelLaunch, implementations, reductions
from .reports import Reports
from .schedule.geometry import Work
from .schedule.team_geometry import Hardware, piece_length

_LOOKS = 2  # at work that has not ended, in one collection


class DeviceBuffer(Buffer):
    """When it is dropped, its engine holds on to the owner until the work that used it has ended."""

    def __init__(
        self, engine: DeviceEngine, address: int, nbytes: int, owner: Any, readonly: bool = False
    ) -> None:
        super().__init__(address, nbytes, owner, readonly)
        self.engine = engine

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            with contextlib.suppress(Error):  # the device is lost, or this is a forked child
                self.release()

    def release(self) -> None:
        """It runs in a finaliser, so it must neither block nor touch a stream that is being captured."""
        if self.usage.marks and self.owner is not None:
            self.engine.retire(self.owner, self.usage.last_marks())


class DeviceEngine(Engine):
    asynchronous = True
    machine = GPU
    hardware = Hardware()
    reports: Reports
    # If an address alone does not tell how it is aligned: the alignment that each is sure to have, or None.
    grains: Callable[[Sequence[int]], tuple[int, ...] | None] | None = None

    def __init__(self, index: int) -> None:
        super().__init__(index, implementations(self.kind))
        self._lists["reduction"] = (*reductions(self.kind), None)
        self._retired: collections.deque[tuple[list[Any], Any]] = collections.deque()
        self._postponed: collections.deque[tuple[Any, list[WorkMarker]]] = collections.deque()

    def prepare(self, kernel: KernelKey, work: list[Work]) -> KernelLaunch:
        """Compile `kernel`, to be launched over these boxes."""
        raise NotImplementedError

    def raise_reported(self) -> None:
        self.reports.raise_any()

    def piece_length(self, program: Program, rows: Rows) -> int | None:
        return piece_length(self.hardware, program, rows)

    def lacks(self, program: Program) -> str | None:
        """What the device would need to run `program`, if anything."""
        return None

    def take(self, nbytes: int, stream: Any, temporary: bool) -> Buffer:
        """Bytes from the pool, or OutOfMemory."""
        raise NotImplementedError

    def release_unused(self) -> None:
        """Wait for all work, and give the pool's free memory back to the device."""
        raise NotImplementedError

    def allocate(self, nbytes: int, stream: Stream | None = None, temporary: bool = False) -> Buffer:
        self.collect()
        try:
            return self.take(nbytes, stream, temporary)
        except OutOfMemory:
            self.release_unused()
            return self.take(nbytes, stream, temporary)

    def temporary(self, nbytes: int, stream: Stream) -> Buffer:
        return self.allocate(nbytes, stream, True)

    def at(self, address: int, nbytes: int) -> Buffer:
        return DeviceBuffer(self, address, nbytes, None)

    def settled_stream(self, buffers: Sequence[Buffer]) -> Stream | None:
        """The stream for work on these, if all their pending work is there, so that it needs no `submit`."""
        stream, *others = self.current_streams(
            [(each.adapter, each.owner) for each in buffers if each.adapter]
        )
        for buffer in buffers:
            if others or buffer.usage.sole != stream.handle:
                return None
        return stream

    def submit(
        self,
        work: Callable[[Any], None],
        stream: Stream,
        reads: Sequence[Any],
        writes: Sequence[Any],
        others: Sequence[Stream] = (),
    ) -> None:
        handle, arrays, stale = stream.handle, [], []
        for written, holders in enumerate((reads, writes)):
            for holder in holders:
                if not isinstance(holder, Buffer):
                    arrays += [holder] * (holder is not None)
                elif holder.usage.sole != handle:
                    stale.append((holder.usage, written))
        for usage, written in stale:
            # A read that comes after another on its stream need only follow that one.
            earlier = list(usage.marks.values()) if written else [usage.marks.get(handle, usage.written)]
            for mark in filter(None, earlier):
                stream.follow(mark)
        for other in others:
            stream.follow(other.mark())
        work(stream)
        mark = stream.mark()
        for other in others:
            other.follow(mark)
        for usage, written in stale:
            usage.note(mark, written)
        if arrays:
            self.retire(arrays, [mark])

    def retire(self, owner: Any, marks: Iterable[WorkMarker]) -> None:
        """Keep a reference to `owner` until the work at these marks has ended."""
        self._postponed.append((owner, list(marks)))
        self.collect()

    def collect(self) -> None:
        """Let go of what no work needs any more. Finalisers call this at any time, so it takes no lock."""
        with contextlib.suppress(IndexError):
            for _ in range(len(self._postponed)):
                owner, marks = self._postponed.popleft()
                if any(mark.event is None and mark.stream.capture() for mark in marks):
                    self._postponed.append((owner, marks))  # an event would now become part of a graph
                else:
                    events = [mark.event or mark.stream.record() for mark in marks if not mark.capture]
                    self._retired.append((events, owner))
        with contextlib.suppress(IndexError):
            for _ in range(min(len(self._retired), _LOOKS)):  # round and round, past a stream that is slow
                entry = self._retired.popleft()
                while all(event.has_passed() for event in entry[0]):
                    entry = self._retired.popleft()
                self._retired.append(entry)
