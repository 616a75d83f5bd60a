"""pyopencl's errors as ours, and its queues and events as streams and events."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import pyopencl as cl

from ...memory.errors import DeviceError, OutOfMemory
from ..streams import Event, Stream


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemory(str(error)) from None
    except cl.Error as error:
        raise DeviceError(str(error)) from None


class OpenClEvent(Event):
    def __init__(self, native: Any) -> None:
        self.native = native

    @translated()
    def synchronize(self) -> None:
        self.native.wait()

    def has_passed(self) -> bool:
        return self.native.command_execution_status <= cl.command_execution_status.COMPLETE

    @translated()
    def seconds_since(self, earlier: Any) -> float:
        cl.wait_for_events([earlier.native, self.native])
        return (self.native.profile.end - earlier.native.profile.end) / 1e9


class OpenClStream(Stream):
    """`handle` is a pyopencl CommandQueue."""

    @translated()
    def __init__(self, engine: Any) -> None:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        super().__init__(engine, cl.CommandQueue(engine.context, properties=timed))

    @translated()
    def synchronize(self) -> None:
        self.handle.finish()
        self.engine.collect()

    @translated()
    def record(self) -> OpenClEvent:
        event = OpenClEvent(cl.enqueue_marker(self.handle))
        self.handle.flush()
        return event

    @translated()
    def wait(self, event: Any) -> None:
        if isinstance(event, OpenClEvent) and event.native.context == self.engine.context:
            cl.enqueue_barrier(self.handle, wait_for=[event.native])
        else:
            event.synchronize()
