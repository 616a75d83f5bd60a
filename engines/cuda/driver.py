"""The CUDA driver: statuses, the primary context, streams and events."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from ...memory.adapters.adapter import CallerStream
from ...memory.errors import DeviceError, OutOfMemory
from ...memory.symbolic import packed
from ...memory.system import CUDA_DRIVER
from ..gpu.kernels.code import THREADS
from ..streams import Event, Stream, WorkMarker

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_STREAM = struct.Struct("PPI0P")  # the end of a CUlaunchConfig, which has no attributes


def grid_of(blocks: int, threads: int = THREADS, shared: int = 0) -> bytes:
    """The start of a CUlaunchConfig: the grid, the block, shared memory, and padding."""
    return packed("I", [blocks, 1, 1, threads, 1, 1, shared, 0])


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call gave, if it succeeded."""
    if status := result[0]:
        kind = OutOfMemory if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"{status.name}: {(cu.cuGetErrorString(status)[1] or b'').decode()}")
    return result[1] if len(result) > 1 else None


@functools.cache
def _launch_kernel() -> Any:
    """The launch with the fewest arguments, through ctypes, which converts them faster than the bindings."""
    return ctypes.CDLL(CUDA_DRIVER).cuLaunchKernelEx


class _Current:
    """For housekeeping. It leaves the caller's device as it was, and spoils no stream capture."""

    _RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self._context))
        self._mode = cu.cuThreadExchangeStreamCaptureMode(self._RELAXED)[1]

    def __exit__(self, *_: object) -> None:
        cu.cuThreadExchangeStreamCaptureMode(self._mode)
        cu.cuCtxPopCurrent()


class Context:
    """A device's primary context, which PyTorch, CuPy and JAX share."""

    def __init__(self, index: int) -> None:
        self.device = check(cu.cuDeviceGet(index))
        self.native = check(cu.cuDevicePrimaryCtxRetain(self.device))
        # Whether one event can come after all work on the device. `cuCtxRecordEvent` came with CUDA 12.5.
        self.records_all_work = check(cu.cuDriverGetVersion()) >= 12050

    def attribute(self, name: str) -> int:
        return check(
            cu.cuDeviceGetAttribute(
                getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.device
            )
        )

    def current(self) -> _Current:
        return _Current(self.native)

    def call(self, function: Any, *args: Any) -> Any:
        with self.current():
            return check(function(*args))

    def launcher(self, function: Any) -> Callable[[bytes, Any, CudaStream], None]:
        """`launch(grid, arguments, stream)`, where `arguments` points to an array of pointers to them."""
        launch_kernel, handle = _launch_kernel(), ctypes.c_void_p(int(function))

        def launch(grid: bytes, arguments: Any, stream: CudaStream) -> None:
            if launch_kernel(grid + stream.config, handle, arguments, None):
                with self.current():  # the thread may have had no context, or another
                    check((cu.CUresult(launch_kernel(grid + stream.config, handle, arguments, None)),))

        return launch

    def load(self, image: bytes, symbol: bytes, dynamic_shared: int = 0) -> Any:
        function = self.call(cu.cuModuleGetFunction, self.call(cu.cuModuleLoadData, image), symbol)
        if dynamic_shared:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call(cu.cuFuncSetAttribute, function, limit, dynamic_shared)
        return function


class _Owned:
    """Destroys a driver object with its last reference."""

    def __init__(self, native: Any, destroy: Any) -> None:
        self.native, self._destroy = native, destroy

    def __del__(self) -> None:
        self._destroy(self.native)


_roots = weakref.WeakKeyDictionary[Any, Any]()


def _rooted(holder: object, owner: Any) -> Any:
    """Keep the owner of a driver object out of any garbage that its holder is part of.

    The collector finalises a cycle in any order, and a buffer's finaliser uses the streams that it ran on.
    """
    if owner is not None:
        _roots[holder] = owner
    return owner


class CudaEvent(Event):
    def __init__(self, engine: Any, stream: CudaStream | None) -> None:
        """Without a stream, it comes after all work on the device; see `Context.records_all_work`."""
        self._engine, self._context = engine, (context := engine.context)
        with context.current():
            self.native = check(cu.cuEventCreate(0))
            self._owner = _rooted(self, _Owned(self.native, cu.cuEventDestroy))
            if stream is None:
                check(cu.cuCtxRecordEvent(context.native, self.native))
            else:
                check(cu.cuEventRecord(self.native, stream.native))

    def synchronize(self) -> None:
        self._context.call(cu.cuEventSynchronize, self.native)
        self._engine.raise_reported()

    def has_passed(self) -> bool:
        with self._context.current():
            return cu.cuEventQuery(self.native)[0] != cu.CUresult.CUDA_ERROR_NOT_READY

    def seconds_since(self, earlier: Any) -> float:
        self.synchronize()
        earlier.synchronize()
        return self._context.call(cu.cuEventElapsedTime, earlier.native, self.native) / 1e3


class CudaStream(Stream):
    """`handle` is the driver's, as an integer. Without a caller's queue, a stream is created."""

    def __init__(self, engine: Any, queue: CallerStream | None = None) -> None:
        self.context = engine.context
        if queue is None:
            native = self.context.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            queue = CallerStream(int(native), True, _Owned(native, cu.cuStreamDestroy))
        super().__init__(engine, queue.handle)
        self.native, self.config = cu.CUstream(queue.handle), _STREAM.pack(queue.handle, 0, 0)
        self._lasts = queue.lasts and queue.handle != PER_THREAD_STREAM
        self._owner = _rooted(self, queue.owner)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def capture(self) -> int:
        """While a blocking stream is captured, so in effect is the default one, which then gives -1."""
        with self.context.current():
            status, state = cu.cuStreamIsCapturing(self.native)
            if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
                return -1
            if state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
                return int(cu.cuStreamGetCaptureInfo(self.native)[2]) + 1
        return -1 if state else 0

    def mark(self) -> WorkMarker:
        return WorkMarker(self) if self._lasts else WorkMarker(self, self.record(), self.capture())

    def synchronize(self) -> None:
        self.context.call(cu.cuStreamSynchronize, self.native)
        self.engine.collect()
        self.engine.raise_reported()

    def record(self) -> CudaEvent:
        return CudaEvent(self.engine, self)

    def wait(self, event: Any) -> None:
        if isinstance(event, CudaEvent):
            self.context.call(cu.cuStreamWaitEvent, self.native, event.native, 0)
        else:
            event.synchronize()
