"""CUDA memory: where it is allocated, and when it is safe to free.

Memory comes from the driver's stream-ordered pool if the device has one, and else straight from the driver.
When a buffer is dropped, its memory is freed in one of three ways.

- If all its work is on one stream, the free is queued on that stream.
- If its work is on several, or on one that is being captured, it is retired until that work has ended.
- If another library may be using it on streams that we do not know, or the device has no pool, it must wait
  for all work on the device. A finaliser cannot ask about that, so the free is *deferred*: a later allocation
  frees many such at once.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from ...memory import cpython
from ...memory.errors import Error, OutOfMemory
from ...memory.storage import Buffer
from ..gpu.device import DeviceBuffer
from ..gpu.kernels.code import VECTOR_BYTES
from ..streams import WorkMarker
from .driver import Context, CudaEvent, CudaStream, check

_MAX_DEFERRED_BYTES = 64 << 20
_MIN_COUNTED_BYTES = 64 << 10  # a smaller allocation counts as this much, so that not too many are deferred
_KEPT_FRACTION = 8  # the pool keeps up to an eighth of the device's memory for reuse

_AddressRange = tuple[int, int]  # an address, and a size in bytes

# CPython's own locks, which can be released by a C function on a thread that Python does not know.
_new_lock = cpython.c_api_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire_lock = cpython.c_api_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = cpython.c_api_function("PyThread_free_lock", None, ctypes.c_void_p)
_RELEASE_LOCK_ADDRESS = cpython.address_of_function("PyThread_release_lock")
_NO_WAIT = 0


class _Allocation(DeviceBuffer):
    """An allocation is a buffer from the pool. Once dropped, it is freed behind all the work that used it."""

    engine: Any  # a CudaEngine
    in_graph = False  # whether it is a temporary that a node of a CUDA graph allocates

    def release(self) -> None:
        pool, usage = self.engine.pool, self.usage
        marks = usage.last_marks()
        streams = [mark.stream for mark in marks]
        on_one_stream = usage.sole_stream is not None and streams[-1].handle == usage.sole_stream
        if usage.exported or pool.native is None:
            pool.deferred.append((self.address, self.nbytes))
        elif self.in_graph or (on_one_stream and not streams[0].capture()):
            pool.free(self.address, self.nbytes, streams[0])
        else:
            self.engine.retire(_FreeOnDrop(pool, [(self.address, self.nbytes)]), marks)


class _FreeOnDrop:
    """A `_FreeOnDrop` frees some allocations when it is dropped, so is kept until no work uses them."""

    def __init__(self, pool: Pool, ranges: list[_AddressRange]) -> None:
        self._pool, self._ranges = pool, ranges

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        for address, nbytes in self._ranges:
            with contextlib.suppress(Error):
                self._pool.free(address, nbytes, self._pool.housekeeping)


class Pool:
    """A pool allocates and frees the device memory of one `CudaEngine`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._context: Context = engine.context
        self.housekeeping = CudaStream(engine)  # a stream of our own, which never waits for another
        # The driver's pool, or None if the device has none.
        self.native = self._create_native() if self._context.attribute("MEMORY_POOLS_SUPPORTED") else None
        self.deferred: collections.deque[_AddressRange] = collections.deque()
        self._unpooled_bytes = 0
        # By the id of each capture: a lock that is held while its graph lives, and what that graph needs.
        self._graphs: dict[int, tuple[int, list[object]]] = {}

    def _create_native(self) -> Any:
        context = self._context
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._engine.index
        pool = context.call(cu.cuMemPoolCreate, properties)
        setting = cu.CUmemPool_attribute
        kept_bytes = cu.cuuint64_t(check(cu.cuDeviceTotalMem(context.device)) // _KEPT_FRACTION)
        context.call(cu.cuMemPoolSetAttribute, pool, setting.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept_bytes)
        # Never make one stream wait for memory that another has still to free.
        context.call(
            cu.cuMemPoolSetAttribute, pool, setting.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0
        )
        return pool

    @property
    def nbytes(self) -> int:
        """The bytes that have been taken from the device, whether they are in use or not."""
        if self.native is None:
            return self._unpooled_bytes
        reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(self._context.call(cu.cuMemPoolGetAttribute, self.native, reserved))

    def allocate(self, nbytes: int, stream: CudaStream | None, temporary: bool) -> Buffer:
        """Allocate bytes that are usable on `stream`, or on any stream if that is None.

        While `stream` is being captured, only a temporary is allocated by the graph itself, as a graph can
        run again only if it frees all that it allocates. Other memory is allocated at once, and is kept for
        as long as the graph.
        """
        capturing = stream is not None and bool(stream.capture())
        needs_tidying = self._graphs or self.deferred
        if needs_tidying and not capturing and not self._engine.current_streams(())[0].capture():
            self._tidy()
        in_graph = capturing and temporary and self.native is not None
        outlives_capture = capturing and not in_graph
        allocating = self.housekeeping if stream is None or outlives_capture else stream
        # A kernel may read all of the vector that the last element is in, which compute-sanitizer must allow.
        size = -(-max(nbytes, 1) // VECTOR_BYTES) * VECTOR_BYTES
        try:
            if self.native is None:
                address = int(self._context.call(cu.cuMemAlloc, size))
                self._unpooled_bytes += nbytes
            else:
                address = int(
                    self._context.call(cu.cuMemAllocFromPoolAsync, size, self.native, allocating.native)
                )
        except OutOfMemory:
            raise OutOfMemory(f"cannot allocate {nbytes} bytes on {self._engine!r}") from None
        buffer = _Allocation(self._engine, address, nbytes, address)
        buffer.in_graph = in_graph
        if allocating is self.housekeeping:  # no caller's work is queued there, so this waits for none
            self._context.call(cu.cuStreamSynchronize, allocating.native)
        else:  # any stream outlasts a temporary, whose mark therefore needs no event
            buffer.usage.record(WorkMarker(allocating) if temporary else allocating.mark(), True)
        if stream is not None and outlives_capture:
            self.keep_for_graph(buffer, stream)
        return buffer

    def free(self, address: int, nbytes: int, stream: CudaStream) -> None:
        """Free an allocation behind the work on `stream`, or at once if the device has no pool."""
        if self.native is None:
            self._context.call(cu.cuMemFree, address)
            self._unpooled_bytes -= nbytes
        else:
            self._context.call(cu.cuMemFreeAsync, address, stream.native)

    def keep_for_graph(self, owner: object, stream: CudaStream) -> None:
        """Keep `owner` until the graph that `stream` is captured into, and all made from it, are destroyed.

        The driver tells of that by a callback on a thread of its own, where no Python can run. So the
        callback only releases a lock, which `_forget_destroyed_graphs` later finds free.
        """
        with self._context.current():
            _, _, capture_id, graph, *_ = cu.cuStreamGetCaptureInfo(stream.native)
            capture = int(capture_id)
            if capture not in self._graphs:
                lock = _new_lock()
                _acquire_lock(lock, _NO_WAIT)
                no_sync = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
                user_object = check(
                    cu.cuUserObjectCreate(lock, cu.CUhostFn(_RELEASE_LOCK_ADDRESS), 1, no_sync)
                )
                move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
                check(cu.cuGraphRetainUserObject(graph, user_object, 1, move))
                self._graphs[capture] = lock, []
        _, owners = self._graphs[capture]
        owners.append(owner)

    def _forget_destroyed_graphs(self) -> None:
        for capture in list(self._graphs):
            entry = self._graphs.pop(capture, None)  # popped, so that no other thread looks at its lock
            if entry is None:
                continue
            lock = entry[0]
            if _acquire_lock(lock, _NO_WAIT):
                _free_lock(lock)
            else:
                self._graphs[capture] = entry

    def _tidy(self) -> None:
        """Let go of what destroyed graphs held, and free the deferred memory if there is enough of it.

        Asking about all work on the device spoils any capture. So this does it seldom, and must not be called
        during one.
        """
        self._forget_destroyed_graphs()
        if sum(max(nbytes, _MIN_COUNTED_BYTES) for _, nbytes in list(self.deferred)) > _MAX_DEFERRED_BYTES:
            pending_frees = self._take_deferred()
            if self.native is None or not self._context.records_all_work:
                self._context.call(cu.cuCtxSynchronize)  # they are freed on return, after this wait
            else:  # an event without a stream comes after all work on the device
                self._engine.retire(
                    pending_frees, [WorkMarker(self.housekeeping, CudaEvent(self._engine, None))]
                )

    def _take_deferred(self) -> _FreeOnDrop:
        """Empty the queue of deferred frees, to which finalisers may be adding meanwhile."""
        ranges = []
        with contextlib.suppress(IndexError):
            while True:
                ranges.append(self.deferred.popleft())
        return _FreeOnDrop(self, ranges)

    def release_unused(self) -> None:
        """Wait for all work, free all that has been dropped, and give the free memory back to the device."""
        self._context.call(cu.cuCtxSynchronize)
        self._forget_destroyed_graphs()
        for _ in range(2):  # what the first round lets go of may itself hold memory
            self._engine.collect_retired()
            pending_frees = self._take_deferred()
            self._context.call(cu.cuCtxSynchronize)
            del pending_frees
        self._engine.collect_retired()
        self._context.call(cu.cuCtxSynchronize)
        if self.native is not None:
            self._context.call(cu.cuMemPoolTrimTo, self.native, 0)
