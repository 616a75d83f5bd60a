"""The base of the GPU engines, whose work ends later than their calls return.

Such an engine must order the work on a buffer across streams, and keep the buffer's owner alive until that
work has ended. An owner that is kept for this reason alone is *retired*.
"""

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
from ...primitives.planning.scan_rows import ScanRows
from ...primitives.scalar.program import Program
from ..engine import Engine
from ..streams import Stream, WorkMarker
from .kernels.code import GpuKernel
from .launcher import KernelLaunch, implementations, row_implementations
from .reports import Reports
from .schedule.choices import Hardware
from .schedule.geometry import BoxWork
from .schedule.scan_geometry import scan_piece_length
from .schedule.team_geometry import piece_length

_MAX_BUSY_OWNERS = 2  # one collection stops once it has met so many owners whose work has not ended


class DeviceBuffer(Buffer):
    """A device buffer retires its owner when it is dropped, so that work in flight keeps its bytes."""

    def __init__(
        self, engine: DeviceEngine, address: int, nbytes: int, owner: object, readonly: bool = False
    ) -> None:
        super().__init__(address, nbytes, owner, readonly)
        self.engine = engine

    # The default argument keeps the function within reach while the interpreter shuts down.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with contextlib.suppress(Error):  # the device is lost, or this is a forked child
                self.release()

    def release(self) -> None:
        """Give up the bytes. This runs in a finaliser: it must neither block nor touch a captured stream."""
        if self.usage.marks and self.owner is not None:
            self.engine.retire(self.owner, self.usage.last_marks())


class DeviceEngine(Engine):
    """A device engine runs generated kernels on a GPU. A subclass supplies memory, streams and launches."""

    asynchronous = True
    machine = GPU
    hardware = Hardware()
    reports: Reports
    # Set only once an address alone does not tell how a buffer is aligned. From a launcher's words it gives
    # the base alignment of each argument, or None if they are all 16 bytes; see `schedule.alignment`.
    find_base_alignments: Callable[[Sequence[int]], tuple[int, ...] | None] | None = None

    def __init__(self, index: int) -> None:
        super().__init__(index, implementations(self.kind))
        self._list_row_implementations(row_implementations(self.kind))
        # A retired owner waits first for events to be recorded at its marks, and then for those to pass.
        self._awaiting_events: collections.deque[tuple[object, list[WorkMarker]]] = collections.deque()
        self._awaiting_work: collections.deque[tuple[list[Any], object]] = collections.deque()

    def prepare_launch(self, kernel: GpuKernel, work: list[BoxWork]) -> KernelLaunch:
        """Compile `kernel`, and return its launch over these boxes."""
        raise NotImplementedError

    def raise_reported(self) -> None:
        self.reports.raise_any()

    def piece_length(self, program: Program, rows: Rows) -> int | None:
        return piece_length(self.hardware, program, rows)

    def scan_piece_length(self, program: Program, rows: ScanRows) -> int | None:
        return scan_piece_length(self.hardware, program, rows)

    def decline_program(self, program: Program) -> str | None:
        """Return why the device cannot run `program`, or None if it can."""
        return None

    def allocate_from_pool(self, nbytes: int, stream: Any, temporary: bool) -> Buffer:
        """Try once to allocate bytes, and raise OutOfMemory if there are none."""
        raise NotImplementedError

    def release_unused(self) -> None:
        """Wait for all work, and give the pool's free memory back to the device."""
        raise NotImplementedError

    def allocate(self, nbytes: int, stream: Stream | None = None, temporary: bool = False) -> Buffer:
        self.collect_retired()
        try:
            return self.allocate_from_pool(nbytes, stream, temporary)
        except OutOfMemory:
            self.release_unused()
            return self.allocate_from_pool(nbytes, stream, temporary)

    def temporary(self, nbytes: int, stream: Stream) -> Buffer:
        return self.allocate(nbytes, stream, True)

    def at(self, address: int, nbytes: int) -> Buffer:
        return DeviceBuffer(self, address, nbytes, None)

    def settled_stream(self, buffers: Sequence[Buffer]) -> Stream | None:
        """Return the stream for work on these buffers if all their pending work is there, and else None.

        Work on that stream is in order as it is, and so needs no `submit`.
        """
        stream, *others = self.current_streams(
            [(buffer.adapter, buffer.owner) for buffer in buffers if buffer.adapter]
        )
        for buffer in buffers:
            if others or buffer.usage.sole_stream != stream.handle:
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
        handle = stream.handle
        kept_alive = []  # whatever is not a Buffer, such as another library's array
        unsettled = []  # the usage of each buffer whose pending work may not all be on this stream
        for is_write, holders in ((False, reads), (True, writes)):
            for holder in holders:
                if isinstance(holder, Buffer):
                    if holder.usage.sole_stream != handle:
                        unsettled.append((holder.usage, is_write))
                elif holder is not None:
                    kept_alive.append(holder)
        for usage, is_write in unsettled:
            # A write follows every use. A read follows the last write, or any later use on its own stream.
            earlier = list(usage.marks.values()) if is_write else [usage.marks.get(handle, usage.last_write)]
            for mark in filter(None, earlier):
                stream.follow(mark)
        for other in others:
            stream.follow(other.mark())
        work(stream)
        mark = stream.mark()
        for other in others:
            other.follow(mark)
        for usage, is_write in unsettled:
            usage.record(mark, is_write)
        if kept_alive:
            self.retire(kept_alive, [mark])

    def retire(self, owner: object, marks: Iterable[WorkMarker]) -> None:
        """Keep a reference to `owner` until the work at these marks has ended."""
        self._awaiting_events.append((owner, list(marks)))
        self.collect_retired()

    def collect_retired(self) -> None:
        """Drop the retired owners whose work has ended.

        Finalisers call this at any time, so it takes no lock. Each entry is popped before it is looked at,
        and an IndexError only means that a queue has run empty.
        """
        with contextlib.suppress(IndexError):
            for _ in range(len(self._awaiting_events)):
                owner, marks = self._awaiting_events.popleft()
                if any(mark.event is None and mark.stream.capture() for mark in marks):
                    self._awaiting_events.append((owner, marks))  # an event would become part of a graph
                else:
                    events = [mark.event or mark.stream.record() for mark in marks if not mark.capture]
                    self._awaiting_work.append((events, owner))
        with contextlib.suppress(IndexError):
            for _ in range(min(len(self._awaiting_work), _MAX_BUSY_OWNERS)):
                entry = self._awaiting_work.popleft()
                while all(event.has_passed() for event in entry[0]):
                    entry = self._awaiting_work.popleft()
                self._awaiting_work.append(entry)  # at the back, so that a slow stream holds up no other
