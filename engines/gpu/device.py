"""An engine whose work ends later than its calls return, and whose buffers must outlast that work."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from ...memory.errors import Error, OutOfMemory
from ...memory.storage import Buffer
from ...primitives.expression import Program
from ..engine import Engine
from ..streams import Stream
from .geometry import Work
from .kernels import Kernel
from .launcher import Launch, implementations


class DeviceBuffer(Buffer):
    """When it is dropped, its engine holds on to the owner until the streams that used it have caught up."""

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
        if self.streams and self.owner is not None:
            self.engine.retire(self.owner, self.streams.values())


class DeviceEngine(Engine):
    def __init__(self, index: int) -> None:
        super().__init__(index, implementations(self.kind))
        self._retired: collections.deque[tuple[list[Any], Any]] = collections.deque()

    def prepare(self, kernel: Kernel, work: list[Work]) -> Launch:
        """Compile `kernel`, to be launched over these boxes."""
        raise NotImplementedError

    def lacks(self, program: Program) -> str | None:
        """What the device would need to run `program`, if anything."""
        return None

    def take(self, nbytes: int, stream: Any) -> Buffer:
        """Bytes from the pool, or OutOfMemory."""
        raise NotImplementedError

    def release_unused(self) -> None:
        """Wait for all work, and give the pool's free memory back to the device."""
        raise NotImplementedError

    def allocate(self, nbytes: int, stream: Stream | None = None) -> Buffer:
        self.collect()
        try:
            buffer = self.take(nbytes, stream)
        except OutOfMemory:
            self.release_unused()
            buffer = self.take(nbytes, stream)
        if stream is not None:
            buffer.streams[stream.handle] = stream
        return buffer

    def at(self, address: int, nbytes: int) -> Buffer:
        return DeviceBuffer(self, address, nbytes, None)

    def keep_alive(self, holder: Any, stream: Stream) -> None:
        others = []
        for held in holder:
            if isinstance(held, Buffer):
                held.streams[stream.handle] = stream
            elif held is not None:
                others.append(held)
        if others:
            self.retire(others, [stream])

    def retire(self, owner: Any, streams: Iterable[Stream]) -> None:
        """Keep a reference to `owner` until the work now on these streams has ended."""
        self._retired.append(([stream.record() for stream in list(streams)], owner))
        self.collect()

    def collect(self) -> None:
        """Let go of what no work needs any more. Finalisers call this at any time, so it takes no lock."""
        with contextlib.suppress(IndexError):
            while self._retired:
                entry = self._retired.popleft()
                if not all(event.has_passed() for event in entry[0]):
                    self._retired.appendleft(entry)
                    return
