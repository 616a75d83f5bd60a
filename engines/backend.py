"""What an engine is below dispatch: memory and streams."""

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

_ALLOCATE: Any = object()


class Backend:
    """The base of `Engine`, and all that running a call knows of one. By default its memory is the host's."""

    kind: str
    name = "host"
    runtime: Any  # for users' own kernels, on a GPU
    reports: Any  # where kernels note their errors, on a GPU
    asynchronous = False  # whether calls return before their work has ended
    machine = CPU  # the prices that its graphs are planned by
    registrations = 0  # counts changes to any engine's lists, which outdate what dispatch has cached
    lookup: ClassVar[Callable[[str, int], Backend]]  # `tw.engine`, which the factories put here

    def __init__(self, index: int) -> None:
        self.index = index
        self.stream = Stream(self)

    def implement(self, op: Operation) -> Any:
        """The Executable of the first implementation that accepts `op`."""
        raise NotImplementedError

    def generate(self, plan: Plan, label: str) -> Any:
        """The Executable that gives each stage to the first generating implementation that accepts it."""
        raise NotImplementedError

    def raise_reported(self) -> None:
        """Raise the error that a kernel of an earlier call has reported, if there is one."""

    def create_stream(self) -> Stream:
        return Stream(self)

    def create_memory(self, desc: MemoryDesc, handle: Any = _ALLOCATE) -> Memory:
        """Memory that borrows `handle`, or is newly allocated. With None, `attach` gives it storage later."""
        memory = Memory(desc, self, None)
        if handle is _ALLOCATE:
            return Memory(desc, self, self.allocate(desc.nbytes))
        if handle is not None:
            memory.attach(handle)
        return memory

    def allocate(self, nbytes: int, stream: Stream | None = None) -> Buffer:
        """Uninitialised bytes, usable on `stream` or, without one, on any."""
        array = host_bytes(nbytes)
        return Buffer(address_of(array), nbytes, array)

    def temporary(self, nbytes: int, stream: Stream) -> Buffer:
        """Bytes that are used on `stream` alone, and dropped before the call that asked for them returns."""
        return self.allocate(nbytes, stream)

    def allocator(self, adapter: Adapter, desc: MemoryDesc, device: Any) -> Allocator | None:
        """What makes a result that is an array of `adapter`; see `Library.allocator`."""
        return adapter.allocator(desc, device)

    def borrow(self, source: Any) -> Buffer:
        """The bytes of an array without gaps, of a Memory, or of anything with the buffer protocol."""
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
        forwards = MemoryDesc(desc.shape, desc.dtype, desc.layout, strides=map(abs, desc.strides))
        if desc.nbytes and not is_dense(forwards):
            raise InvalidArguments(
                "the buffer has gaps or repeats; pass the whole array, and describe the part"
            )
        if adapter is MEMORY:
            if desc.dtype.is_packed and origin(desc) % 2:
                raise InvalidArguments("the buffer starts in the middle of a byte")
            buffer = buffer_of(source).skipping(first_byte(desc))
            buffer.nbytes = desc.nbytes - first_byte(desc)
            return buffer
        buffer = Buffer(
            address - origin(desc), desc.nbytes, adapter.retain(holder), adapter.is_readonly(holder)
        )
        buffer.adapter, buffer.lease = adapter, adapter.lease(buffer.owner)
        return buffer

    def at(self, address: int, nbytes: int) -> Buffer:
        """The bytes at an address that something else keeps valid."""
        return Buffer(address, nbytes, None)

    def reaches(self, device: Any) -> bool:
        """Whether kernels here can address what lies on `device`, an engine or a (kind, index) pair."""
        return device is self or device == ("cpu", 0)

    def upload(self, buffer: Buffer, data: np.ndarray[Any, Any], stream: Stream) -> None:
        """Copy host bytes to the start of `buffer`. They may be changed as soon as this returns."""
        bytes_of(buffer, data.nbytes)[:] = data

    def download(
        self, buffer: Buffer, nbytes: int, stream: Stream | None = None, into: Any = None
    ) -> np.ndarray[Any, Any]:
        """The first bytes of `buffer` on the host, after the work on `stream` or else all pending work."""
        if into is None:
            return bytes_of(buffer, nbytes)
        into[:] = bytes_of(buffer, nbytes)
        return into

    def copy_of(self, memory: Memory, on_host: bool) -> Memory:
        """A dense copy, here or on the host."""
        raise NotImplementedError

    def hand_over(self, buffer: Buffer, stream: int | None) -> int | None:
        """Order pending work on `buffer` before what another library does on `stream`; give its handle."""
        return None

    def stream_for(self, adapters: Iterable[Adapter | None]) -> Stream:
        """On an engine that is not asynchronous, the stream for all calls on arrays of these libraries."""
        return self.stream

    def outliner(self, adapters: Sequence[Adapter]) -> Callable[..., bytes] | None:
        """A native function that tells calls on such arrays apart, if there is one. See `shortcut`."""
        return None

    def on_arrays(self, launch: Any) -> Callable[..., bool] | None:
        """A launch that takes outlined arrays in place of their addresses, and is true if it did not run."""
        return None

    def stream_of(self, adapter: Any, holder: Any = None) -> Stream:
        """The stream that an array library is working on now."""
        return self.stream

    def current_streams(self, lenders: Iterable[tuple[Any, Any]]) -> list[Stream]:
        """The stream for work on these (library, holder) pairs, and then the others that they live on."""
        return [self.stream]

    def as_stream(self, stream: Any) -> Stream:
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
        """Queue `work(stream)` after the last work on its buffers, and between what is on `others`.

        Whatever else it reads and writes is kept alive until it has ended.
        """
        work(stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend.lookup, (self.kind, self.index)

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"


def bytes_of(buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]:
    return unsigned_view(MemoryDesc((nbytes,), "u8"), buffer.address, buffer.readonly, buffer)
