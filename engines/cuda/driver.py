"""The CUDA driver: its errors, the primary context, streams and events.

An attribute named `native` holds an object of `cuda.bindings`. A stream is being *captured* while its work is
recorded into a CUDA graph instead of being run, and many driver calls would spoil such a capture.
"""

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
from ...memory.symbolic import pack_integers
from ...memory.system import CUDA_DRIVER
from ..gpu.kernels.code import THREADS
from ..streams import Event, Stream, WorkMarker

# The driver's handles for the default stream, which 0 names too, and for each thread's own default stream.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
# The end of a CUlaunchConfig: the stream, and an empty list of attributes.
_CONFIG_END = struct.Struct("PPI0P")
_CUDA_12_5 = 12050


def pack_grid(blocks: int, threads: int = THREADS, dynamic_shared_bytes: int = 0) -> bytes:
    """Return the start of a CUlaunchConfig: the sizes of the grid, the block and shared memory, padded."""
    return pack_integers("I", [blocks, 1, 1, threads, 1, 1, dynamic_shared_bytes, 0])


def check(result: tuple[Any, ...]) -> Any:
    """Return the value in a driver call's (status, value), if it has one. Raise if the call failed."""
    status = result[0]
    if status:
        error_type = OutOfMemory if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise error_type(f"{status.name}: {(cu.cuGetErrorString(status)[1] or b'').decode()}")
    return result[1] if len(result) > 1 else None


@functools.cache
def _launch_kernel() -> Any:
    """Return the driver's launch function that has the fewest arguments.

    It is called through ctypes, which converts those faster than the bindings do.
    """
    return ctypes.CDLL(CUDA_DRIVER).cuLaunchKernelEx


class _CurrentContext:
    """Within this `with` block, a context is current on the thread, and driver calls spoil no capture.

    The block leaves the caller's context and capture mode as they were.
    """

    _RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self._context))
        self._callers_mode = cu.cuThreadExchangeStreamCaptureMode(self._RELAXED)[1]

    def __exit__(self, *_: object) -> None:
        cu.cuThreadExchangeStreamCaptureMode(self._callers_mode)
        cu.cuCtxPopCurrent()


class Context:
    """A `Context` is a device's primary context, which we share with PyTorch, CuPy and JAX."""

    def __init__(self, index: int) -> None:
        self.device = check(cu.cuDeviceGet(index))
        self.native = check(cu.cuDevicePrimaryCtxRetain(self.device))
        # Whether one event can come after all work on the device. `cuCtxRecordEvent` came with CUDA 12.5.
        self.records_all_work = check(cu.cuDriverGetVersion()) >= _CUDA_12_5

    def attribute(self, name: str) -> int:
        """Return an attribute of the device by the end of its name, such as "MAX_THREADS_PER_BLOCK"."""
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(cu.cuDeviceGetAttribute(attribute, self.device))

    def current(self) -> _CurrentContext:
        return _CurrentContext(self.native)

    def call(self, function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
        """Call a function of the driver with this context current, and `check` its result."""
        with self.current():
            return check(function(*args))

    def launcher(self, function: Any) -> Callable[[bytes, Any, CudaStream], None]:
        """Return `launch(grid, arguments, stream)`, which queues a loaded kernel.

        `grid` comes from `pack_grid`, and `arguments` points to an array of pointers to the arguments.
        """
        launch_kernel, handle = _launch_kernel(), ctypes.c_void_p(int(function))

        def launch(grid: bytes, arguments: Any, stream: CudaStream) -> None:
            status = launch_kernel(grid + stream.config_end, handle, arguments, None)
            if status:  # the thread may have had no context, or another one, so try again in ours
                with self.current():
                    status = launch_kernel(grid + stream.config_end, handle, arguments, None)
                    check((cu.CUresult(status),))

        return launch

    def load_function(self, image: bytes, symbol: bytes, dynamic_shared_bytes: int = 0) -> Any:
        """Load machine code on the device, and return the driver's function for the kernel `symbol` in it."""
        module = self.call(cu.cuModuleLoadData, image)
        function = self.call(cu.cuModuleGetFunction, module, symbol)
        if dynamic_shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call(cu.cuFuncSetAttribute, function, limit, dynamic_shared_bytes)
        return function


class _DestroyOnDrop:
    """A `_DestroyOnDrop` owns a driver object, and destroys that object when it is dropped."""

    def __init__(self, native: object, destroy: Callable[[Any], object]) -> None:
        self.native, self._destroy = native, destroy

    def __del__(self) -> None:
        self._destroy(self.native)


_owners_by_holder = weakref.WeakKeyDictionary[object, object]()


def _rooted(holder: object, owner: object) -> object:
    """Return `owner`, which owns a driver object, after making it reachable for as long as `holder` is.

    That keeps it out of any cycle of garbage that its holder is part of. The collector finalises a cycle in
    any order, and a buffer's finaliser uses the streams that the buffer ran on.
    """
    if owner is not None:
        _owners_by_holder[holder] = owner
    return owner


class CudaEvent(Event):
    """A CUDA event is recorded as it is created.

    Without a stream, it comes after all work on the device; see `Context.records_all_work`.
    """

    def __init__(self, engine: Any, stream: CudaStream | None) -> None:
        context: Context = engine.context
        self._engine, self._context = engine, context
        with context.current():
            self.native = check(cu.cuEventCreate(0))
            self._owner = _rooted(self, _DestroyOnDrop(self.native, cu.cuEventDestroy))
            if stream is None:
                check(cu.cuCtxRecordEvent(context.native, self.native))
            else:
                check(cu.cuEventRecord(self.native, stream.native))

    def synchronize(self) -> None:
        self._context.call(cu.cuEventSynchronize, self.native)
        self._engine.raise_reported()

    def has_passed(self) -> bool:
        """Return, without waiting, whether the work before the event has ended."""
        with self._context.current():
            return cu.cuEventQuery(self.native)[0] != cu.CUresult.CUDA_ERROR_NOT_READY

    def seconds_since(self, earlier: Any) -> float:
        self.synchronize()
        earlier.synchronize()
        milliseconds = self._context.call(cu.cuEventElapsedTime, earlier.native, self.native)
        return milliseconds / 1e3


class CudaStream(Stream):
    """A CUDA stream wraps a caller's stream, or else creates one. `handle` is the driver's, as an integer."""

    def __init__(self, engine: Any, caller_stream: CallerStream | None = None) -> None:
        self.context: Context = engine.context
        if caller_stream is None:
            native = self.context.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            caller_stream = CallerStream(int(native), True, _DestroyOnDrop(native, cu.cuStreamDestroy))
        super().__init__(engine, caller_stream.handle)
        self.native = cu.CUstream(caller_stream.handle)
        self.config_end = _CONFIG_END.pack(caller_stream.handle, 0, 0)  # follows the bytes of `pack_grid`
        # Whether the handle will still name this stream later on any thread, so that a mark needs no event.
        self._handle_lasts = caller_stream.lasts and caller_stream.handle != PER_THREAD_STREAM
        self._owner = _rooted(self, caller_stream.owner)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def capture(self) -> int:
        """Return a positive number for the capture that this stream is in, or 0 if it is in none.

        The result is -1 if its capture has been spoilt. It is -1 too for the default stream while a blocking
        stream is being captured, as the default one then in effect is as well.
        """
        with self.context.current():
            status, state = cu.cuStreamIsCapturing(self.native)
            if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
                return -1
            if state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
                return int(cu.cuStreamGetCaptureInfo(self.native)[2]) + 1
        return -1 if state else 0

    def mark(self) -> WorkMarker:
        return WorkMarker(self) if self._handle_lasts else WorkMarker(self, self.record(), self.capture())

    def synchronize(self) -> None:
        self.context.call(cu.cuStreamSynchronize, self.native)
        self.engine.collect_retired()
        self.engine.raise_reported()

    def record(self) -> CudaEvent:
        return CudaEvent(self.engine, self)

    def wait(self, event: Any) -> None:
        if isinstance(event, CudaEvent):
            self.context.call(cu.cuStreamWaitEvent, self.native, event.native, 0)
        else:
            event.synchronize()
