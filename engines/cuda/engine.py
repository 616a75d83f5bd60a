"""The CUDA engine: its memory, and the streams of its callers."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ...memory.arrays import address_of, host_bytes
from ...memory.errors import DeviceError, InvalidArguments, OutOfMemory
from ...memory.storage import Buffer
from ..gpu.device import DeviceBuffer, DeviceEngine
from ..gpu.geometry import Work
from ..gpu.kernels import Kernel
from ..gpu.launcher import Launch
from ..streams import Stream
from .driver import Context, CudaStream, check
from .launch import BoxLaunch, TableLaunch
from .runtime import CudaRuntime
from .tables import table_for

_LEGACY_STREAM = 1


class _Allocation(DeviceBuffer):
    """Memory of the driver's stream-ordered pool. It is freed behind all the work that used it."""

    engine: CudaEngine
    captured = False  # allocated by a node of a CUDA graph
    shared = False  # used on streams that are not known here

    def release(self) -> None:
        if self.captured:
            self._free(self.engine, self.address, list(self.streams.values()), False)
        else:
            streams = list(self.streams.values())
            self.engine.outside_capture(
                streams, functools.partial(self._free, self.engine, self.address, streams, self.shared)
            )

    @staticmethod
    def _free(engine: CudaEngine, address: int, streams: list[Any], shared: bool) -> None:
        if shared:
            engine.context.call(cu.cuCtxSynchronize)
        last, *others = streams or [engine.housekeeping]
        for other in others:
            last.wait(other.record())
        engine.context.call(cu.cuMemFreeAsync, address, last.native)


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
        self.stream: CudaStream = CudaStream(self, 0)
        self.housekeeping = CudaStream(self)
        self._wrap = functools.lru_cache(maxsize=256)(functools.partial(CudaStream, self))
        self._postponed: collections.deque[tuple[list[Any], Callable[[], None]]] = collections.deque()
        self._captured_tables: list[Any] = []
        self.pool = self._create_pool()
        self.runtime = CudaRuntime(self)

    def _create_pool(self) -> Any:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = (
            cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE,
            self.index,
        )
        pool, setting = self.context.call(cu.cuMemPoolCreate, properties), cu.CUmemPool_attribute
        # Keep up to an eighth of the device for reuse, and never make one stream wait for another's memory.
        kept = cu.cuuint64_t(check(cu.cuDeviceTotalMem(self.context.device)) // 8)
        self.context.call(cu.cuMemPoolSetAttribute, pool, setting.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept)
        self.context.call(
            cu.cuMemPoolSetAttribute, pool, setting.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0
        )
        return pool

    def prepare(self, kernel: Kernel, work: list[Work]) -> Launch:
        table = table_for(kernel, work)
        return BoxLaunch(self, kernel, work[0]) if table is None else TableLaunch(self, table)

    def create_stream(self) -> Stream:
        return CudaStream(self)

    def stream_of(self, library: Any) -> Stream:
        handle, owner = library.current_stream(self.index)
        return (
            self.stream
            if handle <= _LEGACY_STREAM
            else self._wrap(handle)
            if owner is None
            else CudaStream(self, handle, owner)
        )

    def as_stream(self, stream: Any) -> Stream:
        """One of this engine's streams, or one of PyTorch, CuPy or the CUDA stream protocol."""
        if isinstance(stream, Stream):
            return super().as_stream(stream)
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
        if handle is None and hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        if not isinstance(handle, int):
            raise InvalidArguments(f"stream must be a CUDA stream, not {stream!r}")
        return CudaStream(self, handle, stream)

    def reaches(self, device: Any) -> bool:
        return device is self or device == (self.kind, self.index)

    def borrow(self, source: Any) -> Buffer:
        found = super().borrow(source)
        if found.parent is not None:
            return found
        buffer = DeviceBuffer(self, found.address, found.nbytes, found.owner, found.readonly)
        buffer.library = found.library
        return buffer

    def take(self, nbytes: int, stream: Any) -> Buffer:
        on = stream or self.housekeeping
        try:
            address = int(self.context.call(cu.cuMemAllocFromPoolAsync, max(nbytes, 1), self.pool, on.native))
        except OutOfMemory:
            raise OutOfMemory(f"cannot allocate {nbytes} bytes on {self!r}") from None
        buffer = _Allocation(self, address, nbytes, address)
        buffer.captured = stream is not None and stream.is_capturing()
        if stream is None:  # nothing else is queued there, so this does not wait for the caller's work
            self.context.call(cu.cuStreamSynchronize, on.native)
        return buffer

    def release_unused(self) -> None:
        self.context.call(cu.cuCtxSynchronize)
        self.collect()
        self.context.call(cu.cuCtxSynchronize)
        self.context.call(cu.cuMemPoolTrimTo, self.pool, 0)

    def outside_capture(self, streams: list[Any], action: Callable[[], None]) -> None:
        """Do `action`, but not while it would become part of a CUDA graph."""
        if any(stream.is_capturing() for stream in streams):
            self._postponed.append((streams, action))
        else:
            action()

    def retire(self, owner: Any, streams: Iterable[Stream]) -> None:
        used = list(streams)
        self.outside_capture(used, functools.partial(super().retire, owner, used))

    def collect(self) -> None:
        due = []
        with contextlib.suppress(IndexError):
            while self._postponed:
                due.append(self._postponed.popleft())
        for entry in due:
            self.outside_capture(*entry)
        super().collect()

    def stage(self, table: np.ndarray[Any, Any], stream: Any) -> Buffer:
        """A launch table on the device, in order on `stream` or else ready for any."""
        buffer, on = self.allocate(table.nbytes, stream), stream or self.housekeeping
        # The driver copies pageable memory before it returns, except that a graph copies at each replay.
        self.context.call(cu.cuMemcpyHtoDAsync, buffer.address, address_of(table), table.nbytes, on.native)
        if stream is None:
            on.synchronize()
        elif stream.is_capturing():
            self._captured_tables.append(table)
        return buffer

    def upload(self, buffer: Buffer, data: np.ndarray[Any, Any], stream: Any) -> None:
        self.context.call(cu.cuMemcpyHtoDAsync, buffer.address, address_of(data), data.nbytes, stream.native)
        stream.synchronize()

    def download(
        self, buffer: Buffer, nbytes: int, stream: Any = None, into: Any = None
    ) -> np.ndarray[Any, Any]:
        if stream is None:
            self.context.call(cu.cuCtxSynchronize)
        data, on = host_bytes(nbytes) if into is None else into, stream or self.housekeeping
        self.context.call(cu.cuMemcpyDtoHAsync, address_of(data), buffer.address, nbytes, on.native)
        on.synchronize()
        return data

    def hand_over(self, buffer: Buffer, stream: int | None) -> None:
        while buffer.parent is not None:
            buffer = buffer.parent
        consumer = (
            self.stream if stream in (None, 0, _LEGACY_STREAM) else CudaStream(self, max(stream or 0, 0))
        )
        for used in list(buffer.streams.values()) if stream != -1 else ():
            if used.handle != consumer.handle:
                consumer.wait(used.record())
        if consumer is self.stream:
            buffer.streams[consumer.handle] = consumer
        elif isinstance(buffer, _Allocation):  # the consumer may destroy its stream, so it cannot be noted
            buffer.shared = True


def device_count() -> int:
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:
        raise DeviceError(f"the cuda engine needs an NVIDIA driver and GPU: {error}") from error
    return check(cu.cuDeviceGetCount())


def open_device(index: int) -> CudaEngine:
    return CudaEngine(index)
