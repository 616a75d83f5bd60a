"""Streams and events. The base classes are those of an engine that runs work as soon as it is given."""

from __future__ import annotations

import time
from typing import Any, NamedTuple


class Event:
    """An event marks a point in a stream's work. `Stream.record` makes one."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """Block until the work before the event has ended."""

    def seconds_since(self, earlier: Any) -> float:
        """Return the seconds since an earlier event, by the device's clock. Block until both have passed."""
        return float(self._time - earlier._time)


class WorkMarker(NamedTuple):
    """A work marker stands for work that has been queued on a stream, so that other work can follow it.

    Most work is followed only by more on its own stream, and never needs an event. So an event is recorded
    with the marker only if the stream may be destroyed, or if its handle means another stream on each thread.
    """

    stream: Stream
    event: Event | None = None
    capture: int = 0  # the CUDA graph capture that the event is part of, or 0


class Stream:
    """A stream is an ordered queue of work on an engine. `Engine.create_stream` makes one."""

    team = 0  # on the CPU, what `openmp.team` gives if another library's threads are to run the kernels

    def __init__(self, engine: Any, handle: Any = None) -> None:
        self.engine = engine
        self.handle = handle  # the device's own name for the stream, or None on the CPU

    def synchronize(self) -> None:
        """Block until all work given to the stream has ended."""

    def record(self) -> Event:
        """Return an event that passes when the work given to the stream so far has ended."""
        return Event()

    def wait(self, event: Any) -> None:
        """Hold later work on this stream back until `event`, without blocking the host."""
        event.synchronize()

    def capture(self) -> int:
        """Return the id of the CUDA graph capture that takes the stream's work, or 0 if the work runs."""
        return 0

    def mark(self) -> WorkMarker:
        """Return a marker for the work given to the stream so far."""
        return WorkMarker(self)

    def follow(self, mark: WorkMarker) -> None:
        """Order later work on this stream after `mark`."""
        if mark.event is None and mark.stream.handle == self.handle:
            return
        this_capture = self.capture()
        mark_capture = mark.capture if mark.event else mark.stream.capture()
        if mark_capture not in (0, this_capture):
            return  # The marked work runs when its graph is launched, which is for the caller to order.
        event = mark.event or mark.stream.record()
        if this_capture and not mark_capture:
            event.synchronize()  # A graph cannot wait for work outside it, so that work has to end first.
        else:
            self.wait(event)
