"""The CUDA engine: its memory, and the streams of its callers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ...memory.adapters.adapter import CallerStream
from ...memory.arrays import cuda_adapters
from ...memory.cpython import address_of
from ...memory.dlpack import CURRENT_STREAM, UNORDERED
from ...memory.errors import DeviceError, InvalidArguments
from ...memory.host import host_bytes
from ...memory.storage import Buffer
from ..gpu.device import DeviceBuffer, DeviceEngine
from ..gpu.kernels.elementwise import KernelKey
from ..gpu.launcher import KernelLaunch
from ..gpu.schedule.geometry import Work
from ..gpu.schedule.team_geometry import Hardware
from ..streams import Stream
from .driver import LEGACY_STREAM, Context, CudaStream, check
from .launch import launch_of
from .pool import Pool
from .reports import CudaReports
from .user_kernels import CudaRuntime


class CudaEngine(DeviceEngine):
    kind = "cuda"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.context = context = Context(index)
        self.name = check(cu.cuDeviceGetName(256, context.device)).split(b"\0")[0].decode()
        self.capability = sum(
            scale * context.attribute(f"COMPUTE_CAPABILITY_{part}")
            for part, scale in (("MAJOR", 10), ("MINOR", 1))
        )
        self.hardware = Hardware(32, 1024, 32, context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.stream: CudaStream = CudaStream(self, CallerStream(0))
        self._ownerless = functools.lru_cache(maxsize=256)(functools.partial(CudaStream, self))
        self.reports = CudaReports(self)
        self.pool = Pool(self)
        self.runtime = CudaRuntime(self)

    def prepare(self, kernel: KernelKey, work: list[Work]) -> KernelLaunch:
        return launch_of(self, kernel, work)

    def create_stream(self) -> Stream:
        return CudaStream(self)

    def _wrap(self, queue: CallerStream) -> CudaStream:
        if queue.handle <= LEGACY_STREAM:
            return self.stream
        return self._ownerless(queue) if queue.owner is None else CudaStream(self, queue)

    def stream_of(self, adapter: Any, holder: Any = None) -> Stream:
        queue = adapter.current_stream(self.index, holder)
        return self._wrap(queue) if queue.handle else self.stream

    def current_streams(self, lenders: Iterable[tuple[Any, Any]]) -> list[Stream]:
        """Where no operand's library has a current stream, one that the program has chosen in any serves."""
        streams: dict[int, Stream] = {}
        later, asked = [], None
        for adapter, holder in lenders:
            if not adapter.stream_ordered:
                later.append(self.stream_of(adapter, holder))
            elif adapter is not asked:
                asked, stream = adapter, self.stream_of(adapter)
                streams[stream.handle] = stream
        for adapter in () if streams else cuda_adapters():
            queue = adapter.current_stream(self.index)
            if queue.handle > LEGACY_STREAM and not (streams and any(s.capture() for s in streams.values())):
                streams = {queue.handle: self._wrap(queue)}
        for stream in later:
            streams.setdefault(stream.handle, stream)
        return list(streams.values()) if streams else [self.stream]

    def as_stream(self, stream: Any) -> Stream:
        """One of this engine's streams, or one of PyTorch, CuPy or the CUDA stream protocol."""
        if isinstance(stream, Stream):
            return super().as_stream(stream)
        for adapter in cuda_adapters():
            if queue := adapter.as_stream(stream, self.index):
                return self._wrap(queue)
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
        if handle is None and hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        if not isinstance(handle, int):
            raise InvalidArguments(f"stream must be a CUDA stream, not {stream!r}")
        return self._wrap(CallerStream(handle, False, stream))

    def reaches(self, device: Any) -> bool:
        return device is self or device == (self.kind, self.index)

    def borrow(self, source: Any) -> Buffer:
        found = super().borrow(source)
        if found.parent is not None:
            return found
        buffer = DeviceBuffer(self, found.address, found.nbytes, found.owner, found.readonly)
        buffer.adapter, buffer.lease = found.adapter, found.lease
        return buffer

    def take(self, nbytes: int, stream: Any, temporary: bool) -> Buffer:
        return self.pool.take(nbytes, stream, temporary)

    def release_unused(self) -> None:
        self.pool.release_unused()

    def stage(self, table: np.ndarray[Any, Any], stream: Any) -> Buffer:
        """A launch table on the device: a temporary on `stream`, or else ready for any."""
        buffer, on = self.allocate(table.nbytes, stream, stream is not None), stream or self.pool.housekeeping
        # The driver copies pageable memory before it returns, except that a graph copies at each replay.
        self.context.call(cu.cuMemcpyHtoDAsync, buffer.address, address_of(table), table.nbytes, on.native)
        if stream is None:
            on.synchronize()
        elif stream.capture():
            self.pool.keep_for_graph(table, stream)
        return buffer

    def upload(self, buffer: Buffer, data: np.ndarray[Any, Any], stream: Any) -> None:
        self.context.call(cu.cuMemcpyHtoDAsync, buffer.address, address_of(data), data.nbytes, stream.native)
        stream.synchronize()

    def download(
        self, buffer: Buffer, nbytes: int, stream: Any = None, into: Any = None
    ) -> np.ndarray[Any, Any]:
        if stream is None:
            self.context.call(cu.cuCtxSynchronize)
        data, on = host_bytes(nbytes) if into is None else into, stream or self.pool.housekeeping
        self.context.call(cu.cuMemcpyDtoHAsync, address_of(data), buffer.address, nbytes, on.native)
        on.synchronize()
        return data

    def hand_over(self, buffer: Buffer, stream: int | None) -> int | None:
        if stream == CURRENT_STREAM:
            consumer = self.current_streams(())[0]
        else:
            consumer = self._wrap(CallerStream(stream or 0, False))
        if stream != UNORDERED:
            self.submit(lambda _: None, consumer, (), [buffer])
        if consumer is self.stream and stream not in (UNORDERED, CURRENT_STREAM):
            buffer.usage.lent = consumer.mark()
        else:  # it may use other streams, or destroy this one
            buffer.usage.exported = True
        return consumer.handle or LEGACY_STREAM


def device_count() -> int:
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:
        raise DeviceError(f"the cuda engine needs an NVIDIA driver and GPU: {error}") from error
    return check(cu.cuDeviceGetCount())


def open_device(index: int) -> CudaEngine:
    return CudaEngine(index)
