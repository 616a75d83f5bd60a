"""CUDA memory: the driver's stream-ordered pool if the device has one, and when it is safe to free."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import sys
from typing import Any

from cuda.bindings import driver as cu

from ...memory import cpython
from ...memory.errors import Error, OutOfMemory
from ...memory.storage import Buffer
from ..gpu.device import DeviceBuffer
from ..streams import WorkMarker
from .driver import CudaEvent, CudaStream, check

_LIMBO_BYTES = 64 << 20
_LEAST_BLOCK = 64 << 10  # what a block counts as there


class _Allocation(DeviceBuffer):
    """It is freed behind all the work that used it."""

    engine: Any
    in_graph = False  # a temporary that a node of a CUDA graph allocates

    def release(self) -> None:
        pool, usage = self.engine.pool, self.usage
        marks = usage.last_marks()
        streams = [mark.stream for mark in marks]
        on_one = usage.sole is not None and streams[-1].handle == usage.sole
        if usage.exported or pool.native is None:
            pool.limbo.append((self.address, self.nbytes))
        elif self.in_graph or (on_one and not streams[0].capture()):
            pool.free(self.address, self.nbytes, streams[0])
        else:
            self.engine.retire(_Idle(pool, [(self.address, self.nbytes)]), marks)


class _Idle:
    """Frees (address, size) blocks when it is dropped, by which time no work uses them."""

    def __init__(self, pool: Pool, blocks: list[tuple[int, int]]) -> None:
        self._pool, self._blocks = pool, blocks

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        for block in () if finalizing() else self._blocks:
            with contextlib.suppress(Error):
                self._pool.free(*block, self._pool.housekeeping)


_new_lock = cpython.function("PyThread_allocate_lock", ctypes.c_void_p)
_take_lock = cpython.function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = cpython.function("PyThread_free_lock", None, ctypes.c_void_p)
_RELEASE_LOCK = cpython.address_of_function("PyThread_release_lock")


class Pool:
    def __init__(self, engine: Any) -> None:
        self._engine, self._context = engine, engine.context
        self.housekeeping = CudaStream(engine)  # it never waits for another stream
        self.native = self._create() if self._context.attribute("MEMORY_POOLS_SUPPORTED") else None
        # Blocks that can be freed only after all work on the device, which a finaliser cannot ask about.
        self.limbo: collections.deque[tuple[int, int]] = collections.deque()
        self._unpooled_bytes = 0
        self._graphs: dict[int, tuple[int, list[Any]]] = {}  # by capture: a lock, and what the graph needs

    def _create(self) -> Any:
        context, properties = self._context, cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._engine.index
        pool, setting = context.call(cu.cuMemPoolCreate, properties), cu.CUmemPool_attribute
        # Keep up to an eighth of the device for reuse, and never make one stream wait for another's memory.
        kept = cu.cuuint64_t(check(cu.cuDeviceTotalMem(context.device)) // 8)
        context.call(cu.cuMemPoolSetAttribute, pool, setting.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept)
        context.call(
            cu.cuMemPoolSetAttribute, pool, setting.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0
        )
        return pool

    @property
    def nbytes(self) -> int:
        """What has been taken from the device, in use or not."""
        if self.native is None:
            return self._unpooled_bytes
        reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(self._context.call(cu.cuMemPoolGetAttribute, self.native, reserved))

    def take(self, nbytes: int, stream: Any, temporary: bool) -> Buffer:
        """Under capture only a temporary is the graph's own, as a graph runs again only if it frees all."""
        capturing = stream is not None and bool(stream.capture())
        if self._graphs or self.limbo:
            self._tidy(capturing or bool(self._engine.current_streams(())[0].capture()))
        in_graph = capturing and temporary and self.native is not None
        on = stream if in_graph or (stream is not None and not capturing) else self.housekeeping
        try:
            if self.native is None:
                address = int(self._context.call(cu.cuMemAlloc, max(nbytes, 1)))
                self._unpooled_bytes += nbytes
            else:
                address = int(
                    self._context.call(cu.cuMemAllocFromPoolAsync, max(nbytes, 1), self.native, on.native)
                )
        except OutOfMemory:
            raise OutOfMemory(f"cannot allocate {nbytes} bytes on {self._engine!r}") from None
        buffer = _Allocation(self._engine, address, nbytes, address)
        buffer.in_graph = in_graph
        if on is self.housekeeping:  # nothing else is queued there, so this waits for no caller's work
            self._context.call(cu.cuStreamSynchronize, on.native)
        else:  # any stream outlasts a temporary
            buffer.usage.note(WorkMarker(on) if temporary else on.mark(), True)
        if capturing and not in_graph:
            self.keep_for_graph(buffer, stream)
        return buffer

    def free(self, address: int, nbytes: int, stream: Any) -> None:
        if self.native is None:
            self._context.call(cu.cuMemFree, address)
            self._unpooled_bytes -= nbytes
        else:
            self._context.call(cu.cuMemFreeAsync, address, stream.native)

    def keep_for_graph(self, owner: Any, stream: CudaStream) -> None:
        """Keep `owner` until the graph that `stream` is captured into, and all made from it, are destroyed.

        The driver tells of that from a thread of its own, where no Python can run. So it releases a lock.
        """
        with self._context.current():
            _, _, capture, graph, *_ = cu.cuStreamGetCaptureInfo(stream.native)
            if int(capture) not in self._graphs:
                _take_lock(lock := _new_lock(), 0)
                unwaited = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
                watcher = check(cu.cuUserObjectCreate(lock, cu.CUhostFn(_RELEASE_LOCK), 1, unwaited))
                moved = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
                check(cu.cuGraphRetainUserObject(graph, watcher, 1, moved))
                self._graphs[int(capture)] = lock, []
        self._graphs[int(capture)][1].append(owner)

    def _forget_graphs(self) -> None:
        for capture in list(self._graphs):
            if entry := self._graphs.pop(capture, None):  # so that no other thread looks at its lock
                if _take_lock(entry[0], 0):
                    _free_lock(entry[0])
                else:
                    self._graphs[capture] = entry

    def _tidy(self, capturing: bool) -> None:
        """Asking about all work on the device spoils any capture, so it is done seldom, and never in one."""
        if capturing:
            return
        self._forget_graphs()
        if sum(max(nbytes, _LEAST_BLOCK) for _, nbytes in list(self.limbo)) > _LIMBO_BYTES:
            blocks = self._from_limbo()
            if self.native is None or not self._context.records_all_work:
                self._context.call(cu.cuCtxSynchronize)
            else:
                self._engine.retire(blocks, [WorkMarker(self.housekeeping, CudaEvent(self._engine, None))])

    def _from_limbo(self) -> _Idle:
        blocks = []
        with contextlib.suppress(IndexError):
            while True:
                blocks.append(self.limbo.popleft())
        return _Idle(self, blocks)

    def release_unused(self) -> None:
        self._context.call(cu.cuCtxSynchronize)
        self._forget_graphs()
        for _ in range(2):  # what the first round lets go of may itself hold memory
            self._engine.collect()
            blocks = self._from_limbo()
            self._context.call(cu.cuCtxSynchronize)
            del blocks
        self._engine.collect()
        self._context.call(cu.cuCtxSynchronize)
        if self.native is not None:
            self._context.call(cu.cuMemPoolTrimTo, self.native, 0)
