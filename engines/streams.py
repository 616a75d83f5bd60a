"""Streams and events. The base classes are those of an engine that runs work as it is given."""

from __future__ import annotations

import time
from typing import Any, NamedTuple


class Event:
    """A point in a stream."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """Block until the work before the event has ended."""

    def seconds_since(self, earlier: Any) -> float:
        """The time between two events, by the device's clock. Blocks until both have passed."""
        return float(self._time - earlier._time)


class WorkMarker(NamedTuple):
    """Work that has been queued. Most is followed only by more on its stream, and never needs an event.

    So one is recorded at once only if the stream may be destroyed, or is another on each thread.
    """

    stream: Stream
    event: Event | None = None
    capture: int = 0  # the capture that the event is part of


class Stream:
    """An ordered queue of work on an engine. `Engine.create_stream` makes one."""

    team = 0  # on the CPU, another library's threads that are to run its kernels

    def __init__(self, engine: Any, handle: Any = None) -> None:
        self.engine, self.handle = engine, handle

    def synchronize(self) -> None:
        """Block until all work given to the stream has ended."""

    def record(self) -> Event:
        return Event()

    def wait(self, event: Any) -> None:
        """Hold later work on this stream back until `event`, without blocking the host."""
        event.synchronize()

    def capture(self) -> int:
        """Which CUDA graph the stream's work is going into instead of running, or 0."""
        return 0

    def mark(self) -> WorkMarker:
        return WorkMarker(self)

    def follow(self, mark: WorkMarker) -> None:
        """Order later work on this stream after `mark`."""
        if mark.event is None and mark.stream.handle == self.handle:
            return
        mine, theirs = self.capture(), mark.capture if mark.event else mark.stream.capture()
        if theirs not in (0, mine):  # that work runs when its graph is launched, which the caller orders
            return
        event = mark.event or mark.stream.record()
        if mine and not theirs:  # a graph cannot wait for work outside it, so that has to end first
            event.synchronize()
        else:
            self.wait(event)
