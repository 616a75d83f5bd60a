"""The back end: the half of an engine that has memory and streams. `engine.py` adds the other, dispatch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from ..memory.adapters.adapter import Adapter, Allocator
from ..memory.arrays import MEMORY, adapter_of
from ..memory.cpython import address_of
from ..memory.desc import MemoryDesc, first_byte, is_dense, origin
from ..memory.dlpack import unsigned_view
from ..memory.errors import InvalidArguments
from ..memory.host import host_bytes
from ..memory.storage import Buffer, Memory, buffer_of
from ..primitives.descriptors.operation import Operation
from ..primitives.planning.cost import CPU
from ..primitives.planning.plan import Plan
from .streams import Stream

_ALLOCATE: Any = object()  # the default of a parameter for which None means something else


class Backend:
    """A back end is the base of `Engine`, and all that the code which runs a call knows of one.

    The methods here are those of an engine that uses host memory, and whose work has ended when a call
    returns. A GPU engine overrides them.
    """

    kind: str  # such as "cpu" or "cuda"
    name = "host"  # of the device
    runtime: Any  # on a GPU, what users' own kernels are built and launched with
    reports: Any  # on a GPU, the `Reports` in which kernels store their errors
    asynchronous = False  # whether calls return before their work has ended
    machine = CPU  # the prices that its graphs are planned by
    registrations = (
        0  # counts changes to any engine's implementation lists, and is part of cached calls' keys
    )
    lookup: ClassVar[Callable[[str, int], Backend]]  # `tw.engine`; `factories.py` sets it

    def __init__(self, index: int) -> None:
        self.index = index
        self.stream = Stream(self)  # the default stream

    def implement(self, op: Operation) -> Any:
        """Return the `Executable` of the first implementation that accepts `op`."""
        raise NotImplementedError

    def generate(self, plan: Plan, label: str) -> Any:
        """Return a plan's `Executable`, with each stage compiled by the first implementation to accept it."""
        raise NotImplementedError

    def compile_ahead(self, plans: Iterable[Plan]) -> None:
        """Compile the kernels of many plans side by side, so that `generate` will find them."""
        raise NotImplementedError

    def raise_reported(self) -> None:
        """Raise the error that a kernel of an earlier call has reported, if there is one."""

    def create_stream(self) -> Stream:
        """Return a new stream on this engine."""
        return Stream(self)

    def create_memory(self, desc: MemoryDesc, handle: Any = _ALLOCATE) -> Memory:
        """Return a `Memory` on this engine, laid out as `desc` says.

        Without `handle` it is newly allocated. Given an array or a buffer, it borrows those bytes. Given
        None, it has no storage until `Memory.attach` gives it some.
        """
        memory = Memory(desc, self, None)
        if handle is _ALLOCATE:
            return Memory(desc, self, self.allocate(desc.nbytes))
        if handle is not None:
            memory.attach(handle)
        return memory

    def allocate(self, nbytes: int, stream: Stream | None = None) -> Buffer:
        """Return uninitialised bytes, which may be used on `stream`, or on any stream if that is None."""
        array = host_bytes(nbytes)
        return Buffer(address_of(array), nbytes, array)

    def temporary(self, nbytes: int, stream: Stream) -> Buffer:
        """Return bytes that are used on `stream` alone, and dropped before the call that needs them ends."""
        return self.allocate(nbytes, stream)

    def allocator(self, adapter: Adapter, desc: MemoryDesc, device: Any) -> Allocator | None:
        """Return a function that allocates a result as an array of one library. See `Adapter.allocator`."""
        return adapter.allocator(desc, device)

    def borrow(self, source: Any) -> Buffer:
        """Return the bytes of an array without gaps, a Memory, or an object with the buffer protocol."""
        if not hasattr(type(source), "__dlpack__") and not hasattr(source, "__cuda_array_interface__"):
            try:
                source = np.frombuffer(source, np.uint8)
            except (TypeError, ValueError, BufferError) as error:
                raise InvalidArguments(
                    f"the buffer is not an array or a contiguous buffer: {error}"
                ) from None
        adapter = adapter_of(source)
        kind, shape, strides, address, holder = adapter.inspect(source)
        desc, device = adapter.describe(kind, shape, strides)
        if not self.reaches(device):
            raise InvalidArguments(f"the buffer is on {device}, not on {self!r}")
        with_positive_strides = MemoryDesc(
            desc.shape, desc.dtype, desc.layout, strides=map(abs, desc.strides)
        )
        if desc.nbytes and not is_dense(with_positive_strides):
            raise InvalidArguments(
                "the buffer has gaps or repeats; pass the whole array, and describe the part"
            )
        if adapter is MEMORY:
            if desc.dtype.is_packed and origin(desc) % 2:
                raise InvalidArguments("the buffer starts in the middle of a byte")
            buffer = buffer_of(source).without_first(first_byte(desc))
            buffer.nbytes = desc.nbytes - first_byte(desc)
            return buffer
        buffer = Buffer(
            address - origin(desc), desc.nbytes, adapter.retain(holder), adapter.is_readonly(holder)
        )
        buffer.adapter = adapter
        buffer.lease = adapter.lease(buffer.owner)
        return buffer

    def at(self, address: int, nbytes: int) -> Buffer:
        """Return a buffer for the bytes at an address, which something else must keep valid."""
        return Buffer(address, nbytes, None)

    def reaches(self, device: Any) -> bool:
        """Return whether kernels here can address the memory of `device`: an engine, or (kind, index)."""
        return device is self or device == ("cpu", 0)

    def upload(self, buffer: Buffer, data: np.ndarray[Any, Any], stream: Stream) -> None:
        """Copy host bytes to the start of `buffer`. They may be changed as soon as this returns."""
        bytes_of(buffer, data.nbytes)[:] = data

    def download(
        self, buffer: Buffer, nbytes: int, stream: Stream | None = None, into: Any = None
    ) -> np.ndarray[Any, Any]:
        """Return the first `nbytes` of a buffer as bytes on the host, in the array `into` if one is given.

        This waits for the work on `stream`, or for all pending work if that is None. Without `into`, the
        result may be a view of the buffer.
        """
        if into is None:
            return bytes_of(buffer, nbytes)
        into[:] = bytes_of(buffer, nbytes)
        return into

    def copy_of(self, memory: Memory, on_host: bool) -> Memory:
        """Return a dense copy of a Memory, on this engine or on the host."""
        raise NotImplementedError

    def hand_over(self, buffer: Buffer, stream: int | None) -> int | None:
        """Order the pending work on a buffer before what another library does with it on `stream`.

        Return the handle of the stream on which the buffer is then ready, or None if it needs none.
        """
        return None

    def stream_for(self, adapters: Iterable[Adapter | None]) -> Stream:
        """Return the stream for all calls on arrays of these libraries, if the engine is not asynchronous."""
        return self.stream

    def outliner(self, adapters: Sequence[Adapter]) -> Callable[..., bytes] | None:
        """Return a native function that gives the outline of arrays of these libraries, or None.

        An outline is a key that tells calls apart. See `calls/shortcut_source.py`.
        """
        return None

    def on_arrays(self, launch: Any) -> Callable[..., bool] | None:
        """Return a form of `launch` that takes outlined arrays in place of their addresses, or None.

        It takes each word as an argument of its own, and returns true if it did not run.
        """
        return None

    def stream_of(self, adapter: Any, holder: Any = None) -> Stream:
        """Return the current stream of an array library."""
        return self.stream

    def current_streams(self, lenders: Iterable[tuple[Any, Any]]) -> list[Stream]:
        """Return the stream for work on some arrays, followed by any other streams that they are in use on.

        Each array is given as its library's adapter and its holder.
        """
        return [self.stream]

    def as_stream(self, stream: Any) -> Stream:
        """Return what a caller passed as `stream=` as a stream of this engine, or refuse it."""
        if not isinstance(stream, Stream) or stream.engine is not self:
            raise InvalidArguments(f"stream must be a stream of {self!r}, not {stream!r}")
        return stream

    def submit(
        self,
        work: Callable[[Any], None],
        stream: Stream,
        reads: Sequence[Any],
        writes: Sequence[Any],
        others: Sequence[Stream] = (),
    ) -> None:
        """Queue `work(stream)`, after the pending work on the buffers that it reads and writes.

        It also follows what has been queued on the streams `others`, and precedes what is queued there later.
        Whatever else is in `reads` and `writes`, such as a library's array, is kept alive until it has ended.
        """
        work(stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend.lookup, (self.kind, self.index)

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"


def bytes_of(buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]:
    """Return a NumPy view of the first bytes of a buffer in host memory."""
    return unsigned_view(MemoryDesc((nbytes,), "u8"), buffer.address, buffer.readonly, buffer)
