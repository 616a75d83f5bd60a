"""The OpenCL engine and its memory.

An OpenCL buffer has no address, but the rest of Tilewise finds views and overlaps by their addresses. So each
buffer is given a made-up one, which is its handle times 2**64. Byte 100 of the buffer with the handle 7 has
the address `7 * 2**64 + 100`.
"""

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
from ...memory.symbolic import call_on_replay
from ...primitives.scalar.program import Program, Role
from ..gpu.device import DeviceBuffer, DeviceEngine
from ..gpu.kernels.code import VECTOR_BYTES, GpuKernel
from ..gpu.launcher import KernelLaunch
from ..gpu.schedule.geometry import BoxWork
from ..streams import Stream
from .code import ATOMIC_EXTENSIONS
from .driver import OpenClStream, translating_errors
from .launch import OpenClLaunch
from .reports import OpenClReports
from .user_kernels import OpenClRuntime

_ADDRESSES_PER_BUFFER = 1 << 64
# An address may lie a little before its buffer, so its handle is found by rounding to the nearest.
_HALF_WAY = _ADDRESSES_PER_BUFFER // 2
_KEPT_FRACTION = 8  # the pool keeps up to an eighth of the device's memory for reuse


class _ClBuffer(DeviceBuffer):
    """A `_ClBuffer` is a whole OpenCL buffer. Its `owner` is the pyopencl object."""

    engine: OpenClEngine
    base_alignment = VECTOR_BYTES  # its first byte is aligned to at least this

    def release(self) -> None:
        if self.engine.has_several_streams:  # otherwise its next user is on the same in-order queue
            super().release()


class OpenClEngine(DeviceEngine):
    """An OpenCL engine runs on one device of any platform. `tw.engine("opencl", index)` returns it."""

    kind = "opencl"

    @translating_errors()
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.device = _devices()[index]
        self.name = self.device.name.strip()
        self.context = cl.Context([self.device])
        self.stream = OpenClStream(self)
        self.reports = OpenClReports(self)
        self.has_several_streams = False
        self._max_argument_bytes = self.device.max_parameter_size
        self.pool = MemoryPool(ImmediateAllocator(self.stream.handle))
        self.runtime = OpenClRuntime(self)
        self._buffers_by_handle: weakref.WeakValueDictionary[int, _ClBuffer] = weakref.WeakValueDictionary()

    def prepare_launch(self, kernel: GpuKernel, work: list[BoxWork]) -> KernelLaunch:
        return call_on_replay(OpenClLaunch, self, kernel, work)

    def decline_program(self, program: Program) -> str | None:
        if program.uses("f64") and not self.device.double_fp_config:
            return f"{self.name} has no f64 arithmetic"
        first = program.operands[0]
        accumulates_in_64_bits = (
            first.role is Role.TABLE and first.dtype.bits == 64 and not first.dtype.is_float
        )
        if accumulates_in_64_bits and not set(ATOMIC_EXTENSIONS) <= set(self.device.extensions.split()):
            return f"{self.name} has no atomic operations on 64 bits"
        # The arguments, of 8 bytes each, are the parameters, the positions, the buffers and the report.
        arguments = 1 + len(program.operands) + sum(operand.in_memory for operand in program.operands)
        if program.has("report"):
            arguments += 1
        if 8 * arguments > self._max_argument_bytes:
            return f"{self.name} takes at most {self._max_argument_bytes} bytes of kernel arguments"
        return None

    def _find_base_alignments(self, words: Sequence[int]) -> tuple[int, ...] | None:
        """Return the base alignment of each argument, or None if they are all 16 bytes."""
        buffers = (self._buffers_by_handle.get((word + _HALF_WAY) // _ADDRESSES_PER_BUFFER) for word in words)
        alignments = tuple(VECTOR_BYTES if buffer is None else buffer.base_alignment for buffer in buffers)
        return alignments if min(alignments, default=VECTOR_BYTES) < VECTOR_BYTES else None

    def create_stream(self) -> Stream:
        if not self.has_several_streams:
            self.has_several_streams = True
            self.stream.synchronize()  # the pool may hold dropped buffers that this stream still works on
        return OpenClStream(self)

    def reaches(self, device: Any) -> bool:
        return device is self

    def _register(self, native: Any, nbytes: int) -> _ClBuffer:
        """Return the one `_ClBuffer` of a pyopencl buffer, which is created if it has none yet."""
        handle = native.int_ptr
        buffer = _ClBuffer(self, handle * _ADDRESSES_PER_BUFFER, nbytes, native)
        return self._buffers_by_handle.setdefault(handle, buffer)

    def locate(self, address: int) -> tuple[Any, int]:
        """Return the pyopencl buffer that an address lies in, and the byte offset there."""
        handle = (address + _HALF_WAY) // _ADDRESSES_PER_BUFFER
        return self._buffers_by_handle[handle].owner, address - handle * _ADDRESSES_PER_BUFFER

    def at(self, address: int, nbytes: int) -> Buffer:
        return Buffer(address, nbytes, self.locate(address)[0] if address else None)

    def allocate_from_pool(self, nbytes: int, stream: Stream | None, temporary: bool) -> Buffer:
        limit = self.device.max_mem_alloc_size
        if nbytes > limit:
            raise OutOfMemory(f"cannot allocate {nbytes} bytes on {self!r}: a buffer has at most {limit}")
        with translating_errors():
            if nbytes > limit // 2:  # the pool rounds sizes up, which near the limit would pass it
                native = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            else:
                native = self.pool.allocate(max(nbytes, 1))
        idle_bytes = self.pool.managed_bytes - self.pool.active_bytes
        if idle_bytes > self.device.global_mem_size // _KEPT_FRACTION:
            self.pool.free_held()
        buffer = self._register(native, nbytes)
        if stream is not None:
            buffer.usage.record(stream.mark(), True)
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
            self.find_base_alignments = self._find_base_alignments
            host_address = address_of(whole.get_host_array((1,), np.uint8))
            registered.base_alignment = math.gcd(host_address, VECTOR_BYTES)
        buffer = registered.without_first(source.offset)
        buffer.nbytes = source.size
        buffer.readonly = bool(source.flags & cl.mem_flags.READ_ONLY)
        return buffer

    @translating_errors()
    def upload(self, buffer: Buffer, data: np.ndarray[Any, Any], stream: Stream) -> None:
        native, offset = self.locate(buffer.address)
        cl.enqueue_copy(stream.handle, native, data, dst_offset=offset)
        self.raise_reported()

    @translating_errors()
    def download(
        self, buffer: Buffer, nbytes: int, stream: Any = None, into: Any = None
    ) -> np.ndarray[Any, Any]:
        if stream is None:
            for mark in buffer.usage.last_marks():
                mark.stream.synchronize()
            stream = self.stream
        data = host_bytes(nbytes) if into is None else into
        native, offset = self.locate(buffer.address)
        if nbytes:
            cl.enqueue_copy(stream.handle, data, native, src_offset=offset)
        self.raise_reported()
        return data


def _devices() -> list[Any]:
    """Return the devices of every platform, GPUs first."""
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
