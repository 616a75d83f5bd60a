"""OpenCL 1.2 shares no memory with the host. So a stream copies the report after a kernel that may set it."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import pyopencl as cl

from ..gpu.reports import Reports
from .driver import OpenClStream, translated

_CLEAR = np.zeros(2, np.int64)


class OpenClReports(Reports):
    def __init__(self, engine: Any) -> None:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.buffer = cl.Buffer(engine.context, flags, hostbuf=_CLEAR)
        # The events of each stream's copies. They are kept until they pass, as dropping one waits for it.
        self._copies: dict[OpenClStream, collections.deque[Any]] = {}
        self.flag = [False]  # whether there are any
        super().__init__(engine)

    @translated()
    def fetch(self, stream: OpenClStream) -> None:
        """Queue a copy of the report into the stream's own. Any later wait on the stream then finds it."""
        with self._lock:
            event = cl.enqueue_copy(stream.handle, stream.report, self.buffer, is_blocking=False)
            self._copies.setdefault(stream, collections.deque()).append(event)
            self.flag[0] = True
        stream.handle.flush()

    @translated()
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

    @translated()
    def _take(self) -> tuple[int, int]:
        streams, report, queue = list(self._copies), _CLEAR.copy(), self._engine.stream.handle
        for stream in streams:
            stream.handle.finish()
            stream.report[:] = 0
        self._copies.clear()
        cl.enqueue_copy(queue, report, self.buffer)
        cl.enqueue_copy(queue, self.buffer, _CLEAR)
        return int(report[0]), int(report[1])
