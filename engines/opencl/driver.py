"""pyopencl's errors as ours, and its queues and events as streams and events."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from ...memory.errors import DeviceError, OutOfMemory
from ..gpu.reports import REPORT_BYTES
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
    def __init__(self, engine: Any, native: Any) -> None:
        self._engine, self.native = engine, native

    @translated()
    def synchronize(self) -> None:
        self.native.wait()
        self._engine.raise_reported()

    def has_passed(self) -> bool:
        return self.native.command_execution_status <= cl.command_execution_status.COMPLETE

    @translated()
    def seconds_since(self, earlier: Any) -> float:
        cl.wait_for_events([earlier.native, self.native])
        self._engine.raise_reported()
        return (self.native.profile.end - earlier.native.profile.end) / 1e9


class OpenClStream(Stream):
    """`handle` is a pyopencl CommandQueue."""

    @translated()
    def __init__(self, engine: Any) -> None:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        super().__init__(engine, cl.CommandQueue(engine.context, properties=timed))
        # The stream's copy of the engine's report. It is pinned, or else a driver may block to copy into it.
        pinned = cl.Buffer(engine.context, cl.mem_flags.ALLOC_HOST_PTR, REPORT_BYTES)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        self.report, _ = cl.enqueue_map_buffer(self.handle, pinned, access, 0, (2,), np.int64)
        self.report[:] = 0

    @translated()
    def synchronize(self) -> None:
        self.handle.finish()
        self.engine.collect()
        self.engine.raise_reported()

    @translated()
    def record(self) -> OpenClEvent:
        event = OpenClEvent(self.engine, cl.enqueue_marker(self.handle))
        self.handle.flush()
        return event

    @translated()
    def wait(self, event: Any) -> None:
        if isinstance(event, OpenClEvent) and event.native.context == self.engine.context:
            cl.enqueue_barrier(self.handle, wait_for=[event.native])
        else:
            event.synchronize()
