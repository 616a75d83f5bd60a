"""The OpenCL engine and its memory."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from ...memory.cpython import address_of
from ...memory.errors import DeviceError, InvalidArguments, OutOfMemory
from ...memory.host import host_bytes
from ...memory.storage import Buffer, Memory
from ...memory.symbolic import later
from ...primitives.scalar.expression import Program
from ..gpu.device import DeviceBuffer, DeviceEngine
from ..gpu.kernels.code import VECTOR_BYTES
from ..gpu.kernels.elementwise import KernelKey
from ..gpu.launcher import KernelLaunch
from ..gpu.schedule.geometry import Work
from ..streams import Stream
from .driver import OpenClStream, translated
from .launch import OpenClLaunch
from .reports import OpenClReports
from .user_kernels import OpenClRuntime

# OpenCL buffers have no addresses, so each is given its handle times this. Overlap then shows as usual.
_SPACE = 1 << 64


class _ClBuffer(DeviceBuffer):
    engine: OpenClEngine
    grain = VECTOR_BYTES  # its first byte is aligned to at least this

    def release(self) -> None:
        if self.engine.has_streams:  # otherwise its next user is on the same in-order queue
            super().release()


class OpenClEngine(DeviceEngine):
    kind = "opencl"

    @translated()
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.device = _devices()[index]
        self.name, self.context = self.device.name.strip(), cl.Context([self.device])
        self.stream = OpenClStream(self)
        self.reports = OpenClReports(self)
        self.has_streams, self._argument_bytes = False, self.device.max_parameter_size
        self.pool = MemoryPool(ImmediateAllocator(self.stream.handle))
        self.runtime = OpenClRuntime(self)
        self._buffers: weakref.WeakValueDictionary[int, _ClBuffer] = weakref.WeakValueDictionary()

    def prepare(self, kernel: KernelKey, work: list[Work]) -> KernelLaunch:
        return later(OpenClLaunch, self, kernel, work)

    def lacks(self, program: Program) -> str | None:
        if program.uses("f64") and not self.device.double_fp_config:
            return f"{self.name} has no f64 arithmetic"
        nbytes = 8 + sum(16 if operand.in_memory else 8 for operand in program.operands)
        nbytes += 8 * program.has("report")
        if nbytes > self._argument_bytes:
            return f"{self.name} takes at most {self._argument_bytes} bytes of kernel arguments"
        return None

    def _grains(self, words: Sequence[int]) -> tuple[int, ...] | None:
        buffers = (self._buffers.get((word + _SPACE // 2) // _SPACE) for word in words)
        grains = tuple(VECTOR_BYTES if buffer is None else buffer.grain for buffer in buffers)
        return grains if min(grains, default=VECTOR_BYTES) < VECTOR_BYTES else None

    def create_stream(self) -> Stream:
        if not self.has_streams:
            self.has_streams = True
            self.stream.synchronize()
        return OpenClStream(self)

    def reaches(self, device: Any) -> bool:
        return device is self

    def _register(self, native: Any, nbytes: int) -> _ClBuffer:
        return self._buffers.setdefault(
            native.int_ptr, _ClBuffer(self, native.int_ptr * _SPACE, nbytes, native)
        )

    def locate(self, address: int) -> tuple[Any, int]:
        """The pyopencl buffer that an address lies in, and the offset there."""
        handle = (address + _SPACE // 2) // _SPACE
        return self._buffers[handle].owner, address - handle * _SPACE

    def at(self, address: int, nbytes: int) -> Buffer:
        return Buffer(address, nbytes, self.locate(address)[0] if address else None)

    def take(self, nbytes: int, stream: Any, temporary: bool) -> Buffer:
        limit = self.device.max_mem_alloc_size
        if nbytes > limit:
            raise OutOfMemory(f"cannot allocate {nbytes} bytes on {self!r}: a buffer has at most {limit}")
        with translated():  # the pool rounds sizes up, which near the limit would pass it
            large = nbytes > limit // 2
            native = (
                cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
                if large
                else self.pool.allocate(max(nbytes, 1))
            )
        if self.pool.managed_bytes - self.pool.active_bytes > self.device.global_mem_size // 8:
            self.pool.free_held()
        buffer = self._register(native, nbytes)
        if stream is not None:
            buffer.usage.note(stream.mark(), True)
        return buffer

    def release_unused(self) -> None:
        self.stream.synchronize()
        self.pool.free_held()

    def borrow(self, source: Any) -> Buffer:
        if isinstance(source, Memory):
            return super().borrow(source)
        is_buffer = isinstance(source, cl.MemoryObjectHolder) and source.type == cl.mem_object_type.BUFFER
        if not is_buffer or source.context != self.context:
            raise InvalidArguments(f"{self!r} borrows its own Memory, or a pyopencl Buffer of engine.context")
        # A sub-buffer is addressed through its parent, so that an overlap between them shows.
        parent = source.associated_memobject
        whole = source if parent is None else parent
        registered = self._register(whole, whole.size)
        if whole.flags & cl.mem_flags.USE_HOST_PTR:  # a device may work on the host's bytes, or on a copy
            self.grains = self._grains
            registered.grain = math.gcd(address_of(whole.get_host_array((1,), np.uint8)), VECTOR_BYTES)
        buffer = registered.skipping(source.offset)
        buffer.nbytes, buffer.readonly = source.size, bool(source.flags & cl.mem_flags.READ_ONLY)
        return buffer

    @translated()
    def upload(self, buffer: Buffer, data: np.ndarray[Any, Any], stream: Stream) -> None:
        native, offset = self.locate(buffer.address)
        cl.enqueue_copy(stream.handle, native, data, dst_offset=offset)
        self.raise_reported()

    @translated()
    def download(
        self, buffer: Buffer, nbytes: int, stream: Any = None, into: Any = None
    ) -> np.ndarray[Any, Any]:
        for mark in buffer.usage.last_marks() if stream is None else ():
            mark.stream.synchronize()
        data, (native, offset) = host_bytes(nbytes) if into is None else into, self.locate(buffer.address)
        if nbytes:
            cl.enqueue_copy((stream or self.stream).handle, data, native, src_offset=offset)
        self.raise_reported()
        return data


def _devices() -> list[Any]:
    """The devices of every platform, GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(
            f"the opencl engine needs an OpenCL platform, such as a GPU driver or PoCL: {error}"
        ) from None
    devices = [device for platform in platforms for device in platform.get_devices()]
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


def device_count() -> int:
    return len(_devices())


def open_device(index: int) -> OpenClEngine:
    return OpenClEngine(index)
