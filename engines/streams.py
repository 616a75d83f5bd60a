"""Streams and events. The base classes are those of an engine that runs work as it is given."""

from __future__ import annotations

import time
from typing import Any


class Event:
    """A point in a stream."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """Block until the work before the event has ended."""

    def seconds_since(self, earlier: Any) -> float:
        """The time between two events, by the device's clock. Blocks until both have passed."""
        return float(self._time - earlier._time)


class Stream:
    """An ordered queue of work on an engine. `Engine.create_stream` makes one."""

    def __init__(self, engine: Any, handle: Any = None) -> None:
        self.engine, self.handle = engine, handle

    def synchronize(self) -> None:
        """Block until all work given to the stream has ended."""

    def record(self) -> Event:
        return Event()

    def wait(self, event: Any) -> None:
        """Hold later work on this stream back until `event`, without blocking the host."""
        event.synchronize()
