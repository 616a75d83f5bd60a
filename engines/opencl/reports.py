"""Reports on OpenCL.

In OpenCL 1.2 a device shares no memory with the host. So the report lies in a buffer, and after each kernel
that may set it, the kernel's stream copies it to the host.
"""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import pyopencl as cl

from ..gpu.reports import Reports
from .driver import OpenClStream, translating_errors

_NO_REPORT = np.zeros(2, np.int64)


class OpenClReports(Reports):
    """An `OpenClEngine` keeps its report in `buffer`, and watches the copies of it that are under way."""

    def __init__(self, engine: Any) -> None:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.buffer = cl.Buffer(engine.context, flags, hostbuf=_NO_REPORT)
        # The events of each stream's copies. They are kept until they pass, as dropping one waits for it.
        self._copies: dict[OpenClStream, collections.deque[Any]] = {}
        self.flag = [False]  # true while some stream's copy may hold a report
        super().__init__(engine)

    @translating_errors()
    def enqueue_copy(self, stream: OpenClStream) -> None:
        """Queue a copy of the report into the stream's own. Any later wait on the stream then finds it."""
        with self._lock:
            event = cl.enqueue_copy(stream.handle, stream.report, self.buffer, is_blocking=False)
            self._copies.setdefault(stream, collections.deque()).append(event)
            self.flag[0] = True
        stream.handle.flush()

    @translating_errors()
    def _has_arrived(self) -> bool:
        """Look at each stream's copy, and stop watching a stream whose copies have all come back clear."""
        with self._lock:
            for stream, events in list(self._copies.items()):
                while events and events[0].command_execution_status <= cl.command_execution_status.COMPLETE:
                    events.popleft()
                if stream.report[0]:
                    return True
                if not events:
                    self._copies.pop(stream, None)
            self.flag[0] = bool(self._copies)
        return False

    @translating_errors()
    def _read_and_clear(self) -> tuple[int, int]:
        for stream in list(self._copies):
            stream.handle.finish()
            stream.report[:] = 0
        self._copies.clear()
        report, queue = _NO_REPORT.copy(), self._engine.stream.handle
        cl.enqueue_copy(queue, report, self.buffer)
        cl.enqueue_copy(queue, self.buffer, _NO_REPORT)
        return int(report[0]), int(report[1])
