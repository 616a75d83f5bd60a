"""The CUDA engine: its memory, and the streams of its callers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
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
from ..cpu.runtime.threads import get_num_threads
from ..gpu.device import DeviceBuffer, DeviceEngine
from ..gpu.kernels.code import GpuKernel
from ..gpu.launcher import KernelLaunch
from ..gpu.schedule.choices import Hardware
from ..gpu.schedule.geometry import BoxWork
from ..launcher import Launcher
from ..streams import Stream
from .driver import LEGACY_STREAM, Context, CudaStream, check
from .launch import prepare_launch
from .pool import Pool
from .reports import CudaReports
from .toolchain import CudaToolchain
from .user_kernels import CudaRuntime

_MAX_NAME_BYTES = 256
_MAX_CACHED_STREAMS = 256
_PORTABLE_CLUSTER = 8  # the blocks that a cluster may have on every device that has clusters


class CudaEngine(DeviceEngine):
    """A CUDA engine runs on one NVIDIA GPU. `tw.engine("cuda", index)` returns it."""

    kind = "cuda"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.context = context = Context(index)
        self.name = check(cu.cuDeviceGetName(_MAX_NAME_BYTES, context.device)).split(b"\0")[0].decode()
        major = context.attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = context.attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = 10 * major + minor
        shared_bytes = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.hardware = Hardware(
            warp_size=32,
            max_threads=1024,
            held_elements=32,
            shared_bytes=shared_bytes,
            cluster_blocks=_PORTABLE_CLUSTER if context.attribute("CLUSTER_LAUNCH") else 1,
        )
        self.stream: CudaStream = CudaStream(self, CallerStream(0))
        # Only streams without an owner are cached, as the cache would keep an owner alive.
        self._wrap_ownerless = functools.lru_cache(_MAX_CACHED_STREAMS)(functools.partial(CudaStream, self))
        self.reports = CudaReports(self)
        self.pool = Pool(self)
        self.runtime = CudaRuntime(self)
        self.toolchain = CudaToolchain(context, self.capability)

    def compile_stages(self, make: Callable[[], list[Launcher]]) -> list[Launcher]:
        return self.toolchain.side_by_side(make, get_num_threads())

    def prepare_launch(self, kernel: GpuKernel, work: list[BoxWork]) -> KernelLaunch:
        return prepare_launch(self, kernel, work)

    def create_stream(self) -> Stream:
        return CudaStream(self)

    def _wrap(self, caller_stream: CallerStream) -> CudaStream:
        """Return a caller's stream as one of this engine's."""
        if caller_stream.handle <= LEGACY_STREAM:
            return self.stream
        if caller_stream.owner is None:
            return self._wrap_ownerless(caller_stream)
        return CudaStream(self, caller_stream)

    def stream_of(self, adapter: Any, holder: Any = None) -> Stream:
        caller_stream = adapter.current_stream(self.index, holder)
        return self._wrap(caller_stream) if caller_stream.handle else self.stream

    def current_streams(self, lenders: Iterable[tuple[Any, Any]]) -> list[Stream]:
        """Return the stream for work on these (adapter, holder) pairs, and then the others that they live on.

        The current streams of the operands' libraries come first. If no operand's library has one, then a
        stream other than the default that the program has made current in any library serves: one that is
        being captured, or else the last that is found. The streams of single arrays come last.
        """
        streams: dict[int, Stream] = {}  # by handle
        array_streams = []
        last_asked = None
        for adapter, holder in lenders:
            if not adapter.stream_ordered:
                array_streams.append(self.stream_of(adapter, holder))
            elif adapter is not last_asked:
                last_asked = adapter
                stream = self.stream_of(adapter)
                streams[stream.handle] = stream
        if not streams:
            for adapter in cuda_adapters():
                current = adapter.current_stream(self.index)
                if current.handle <= LEGACY_STREAM:
                    continue
                if not (streams and any(chosen.capture() for chosen in streams.values())):
                    streams = {current.handle: self._wrap(current)}
        for stream in array_streams:
            streams.setdefault(stream.handle, stream)
        return list(streams.values()) if streams else [self.stream]

    def as_stream(self, stream: Any) -> Stream:
        """Return `stream` as one of ours. It may be PyTorch's or CuPy's, or have `__cuda_stream__`."""
        if isinstance(stream, Stream):
            return super().as_stream(stream)
        for adapter in cuda_adapters():
            caller_stream = adapter.as_stream(stream, self.index)
            if caller_stream:
                return self._wrap(caller_stream)
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
        if handle is None and hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        if not isinstance(handle, int):
            raise InvalidArguments(f"stream must be a CUDA stream, not {stream!r}")
        return self._wrap(CallerStream(handle, False, stream))

    def reaches(self, device: Any) -> bool:
        return device is self or device == (self.kind, self.index)

    def borrow(self, source: Any) -> Buffer:
        borrowed = super().borrow(source)
        if borrowed.parent is not None:  # it is a part of a Memory, whose own buffer keeps the bytes alive
            return borrowed
        buffer = DeviceBuffer(self, borrowed.address, borrowed.nbytes, borrowed.owner, borrowed.readonly)
        buffer.adapter, buffer.lease = borrowed.adapter, borrowed.lease
        return buffer

    def allocate_from_pool(self, nbytes: int, stream: CudaStream | None, temporary: bool) -> Buffer:
        return self.pool.allocate(nbytes, stream, temporary)

    def release_unused(self) -> None:
        self.pool.release_unused()

    def upload_table(self, table: np.ndarray[Any, Any], stream: CudaStream | None) -> Buffer:
        """Copy a table of boxes to the device: to a temporary on `stream`, or with None, ready for any."""
        buffer = self.allocate(table.nbytes, stream, temporary=stream is not None)
        copying = stream or self.pool.housekeeping
        # The driver copies pageable memory before it returns, except that a graph copies at each replay.
        self.context.call(
            cu.cuMemcpyHtoDAsync, buffer.address, address_of(table), table.nbytes, copying.native
        )
        if stream is None:
            copying.synchronize()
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
            stream = self.pool.housekeeping
        data = host_bytes(nbytes) if into is None else into
        self.context.call(cu.cuMemcpyDtoHAsync, address_of(data), buffer.address, nbytes, stream.native)
        stream.synchronize()
        return data

    def hand_over(self, buffer: Buffer, stream: int | None) -> int | None:
        if stream == CURRENT_STREAM:
            consumer = self.current_streams(())[0]
        else:
            consumer = self._wrap(CallerStream(stream or 0, False))
        if stream != UNORDERED:  # an empty write orders the consumer's stream after all work on the buffer
            self.submit(lambda _: None, consumer, (), [buffer])
        if consumer is self.stream and stream not in (UNORDERED, CURRENT_STREAM):
            buffer.usage.lent = consumer.mark()
        else:  # the other library may use further streams, or destroy this one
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
