"""Wraps pyopencl: its errors become ours, its command queues streams, and its events our events."""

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
def translating_errors() -> Iterator[None]:
    """Raise pyopencl's errors as `OutOfMemory` or `DeviceError`, in a `with` block or as a decorator."""
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemory(str(error)) from None
    except cl.Error as error:
        raise DeviceError(str(error)) from None


class OpenClEvent(Event):
    """An OpenCL event is a marker in a command queue. `native` is the pyopencl Event."""

    def __init__(self, engine: Any, native: Any) -> None:
        self._engine, self.native = engine, native

    @translating_errors()
    def synchronize(self) -> None:
        self.native.wait()
        self._engine.raise_reported()

    def has_passed(self) -> bool:
        """Return, without waiting, whether the work before the event has ended or failed."""
        return self.native.command_execution_status <= cl.command_execution_status.COMPLETE

    @translating_errors()
    def seconds_since(self, earlier: Any) -> float:
        cl.wait_for_events([earlier.native, self.native])
        self._engine.raise_reported()
        nanoseconds = self.native.profile.end - earlier.native.profile.end
        return nanoseconds / 1e9


class OpenClStream(Stream):
    """An OpenCL stream is an in-order command queue. `handle` is the pyopencl CommandQueue."""

    @translating_errors()
    def __init__(self, engine: Any) -> None:
        with_timing = cl.command_queue_properties.PROFILING_ENABLE
        super().__init__(engine, cl.CommandQueue(engine.context, properties=with_timing))
        # The stream's copy of the engine's report. It is pinned, or else a driver may block to copy into it.
        pinned = cl.Buffer(engine.context, cl.mem_flags.ALLOC_HOST_PTR, REPORT_BYTES)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        self.report, _ = cl.enqueue_map_buffer(self.handle, pinned, access, 0, (2,), np.int64)
        self.report[:] = 0

    @translating_errors()
    def synchronize(self) -> None:
        self.handle.finish()
        self.engine.collect_retired()
        self.engine.raise_reported()

    @translating_errors()
    def record(self) -> OpenClEvent:
        event = OpenClEvent(self.engine, cl.enqueue_marker(self.handle))
        self.handle.flush()
        return event

    @translating_errors()
    def wait(self, event: Any) -> None:
        if isinstance(event, OpenClEvent) and event.native.context == self.engine.context:
            cl.enqueue_barrier(self.handle, wait_for=[event.native])
        else:
            event.synchronize()
