"""`Memory`, which is a descriptor with the bytes that it describes, and `Buffer`, which is the bytes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from . import dlpack
from .desc import MemoryDesc, byte_strides, is_definite, is_strided, origin, retyped
from .dtypes import U8
from .errors import InvalidArguments

WorkMark = Any  # an `engines.streams.WorkMarker`, a point in a stream's work; this layer cannot import it


class BufferUsage:
    """A record of the work on some bytes that may still be in flight. An asynchronous engine keeps it."""

    def __init__(self) -> None:
        self.last_write: WorkMark = None  # the mark of the last write
        self.marks: dict[Any, WorkMark] = {}  # by stream handle: the last use on each stream since that write
        # The handle of the one stream that all the work is on, if further work there needs no new mark.
        self.sole_stream: Any = None
        self.lent: WorkMark = None  # a mark on the stream where another library may use the bytes at any time
        self.exported = False  # whether another library uses the bytes on streams that are not known

    def last_marks(self) -> list[WorkMark]:
        """Return the marks of the work that has to end before the bytes are freed."""
        marks = list(self.marks.values())
        if self.lent:
            marks.append(self.lent)
        return marks

    def record(self, mark: WorkMark, writes: int) -> None:
        """Record new work. It must be ordered after the last write, and if it `writes`, after every use."""
        handle = mark.stream.handle
        if writes:
            self.last_write = mark
            self.marks = {handle: mark}
        else:
            self.marks[handle] = mark
        self.sole_stream = handle if mark.event is None and len(self.marks) == 1 else None
        if self.sole_stream is not None:  # further work on that stream is not recorded, and may write
            self.last_write = mark


class Buffer:
    """A buffer is a range of an engine's addresses, and the object that keeps it valid."""

    def __init__(self, address: int, nbytes: int, owner: Any, readonly: bool = False) -> None:
        self.address, self.nbytes, self.owner, self.readonly = address, nbytes, owner, readonly
        self.adapter: Any = None  # that of the array library that it was borrowed from, if any
        self.lease: Any = None  # for `Adapter.verify` to check that the library has not moved the bytes
        self.usage = BufferUsage()
        self.parent: Buffer | None = None  # the buffer that this is the tail of, which it keeps alive

    def without_first(self, nbytes: int) -> Buffer:
        """Return a buffer of the same bytes without the first `nbytes`."""
        rest = Buffer(self.address + nbytes, self.nbytes - nbytes, self.owner, self.readonly)
        rest.adapter, rest.lease = self.adapter, self.lease
        rest.usage = self.usage
        rest.parent = self
        return rest


class MemoryOwner(Protocol):
    """The interface that a Memory needs of its engine."""

    kind: str
    index: int

    def reaches(self, device: Any) -> bool: ...
    def allocate(self, nbytes: int) -> Buffer: ...
    def borrow(self, source: Any) -> Buffer: ...
    def download(self, buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]: ...
    def hand_over(self, buffer: Buffer, stream: int | None) -> int | None: ...
    def copy_of(self, memory: Memory, on_host: bool) -> Memory: ...


class Memory:
    """A tensor on an engine: a descriptor, and the bytes that it describes. `Engine.create_memory` makes one.

    Other libraries can share its bytes through DLPack, NumPy's `asarray` or the CUDA array interface, if
    strides can express its layout.
    """

    def __init__(self, desc: MemoryDesc, engine: MemoryOwner, buffer: Buffer | None) -> None:
        if not isinstance(desc, MemoryDesc) or not is_definite(desc):
            raise InvalidArguments(f"memory needs a MemoryDesc with a definite layout, not {desc!r}")
        if buffer is not None and not isinstance(buffer, Buffer):
            raise InvalidArguments("a Memory is made with engine.create_memory(desc, buffer)")
        self._desc, self._engine, self._buffer = desc, engine, buffer
        self._handle = None if buffer is None else buffer.owner

    @property
    def desc(self) -> MemoryDesc:
        """The descriptor of the tensor."""
        return self._desc

    @property
    def engine(self) -> Any:
        """The engine that the bytes are on."""
        return self._engine

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, without any padding."""
        return self._desc.shape

    @property
    def dtype(self) -> str:
        """The short name of the element type, such as "f32"."""
        return self._desc.dtype

    @property
    def handle(self) -> Any:
        """The object that holds the bytes, or None until one is attached."""
        return self._handle

    def attach(self, handle: Any) -> None:
        """Use the bytes of `handle` as the storage. Primitives that are already bound keep the old one."""
        buffer = self._engine.borrow(handle)
        if buffer.nbytes < self._desc.nbytes:
            raise InvalidArguments(
                f"the buffer is too small: it has {buffer.nbytes} bytes, "
                f"and {self._desc} needs {self._desc.nbytes}"
            )
        self._buffer, self._handle = buffer, handle

    def view(self, shape: Iterable[int], offsets: Iterable[int]) -> Memory:
        """Return the part of this tensor that starts at index `offsets` and has `shape`, without a copy."""
        return Memory(self._desc.view(shape, offsets), self._engine, buffer_of(self))

    def as_bytes(self) -> Memory:
        """Return the stored bytes as a u8 tensor, which any library can take. Nothing is copied.

        If the last axis is a contiguous run of whole bytes, only its extent changes. Otherwise the result is
        the whole buffer as a vector.
        """
        desc = retyped(self._desc, U8) or MemoryDesc((self._desc.nbytes,), U8)
        return Memory(desc, self._engine, buffer_of(self))

    def numpy(self) -> np.ndarray[Any, Any]:
        """Return a NumPy array over the same bytes. They must be on the host, in a layout without blocks."""
        buffer = buffer_of(self)
        if not self._engine.reaches(dlpack.HOST):
            raise InvalidArguments(
                f"this memory is on {self._engine!r}; fetch it with tw.reorder(memory, out=host_array)"
            )
        if not is_strided(self._desc):
            raise InvalidArguments(
                f"no NumPy array can express {self._desc}; reorder it to a plain layout and a type of "
                "whole bytes, or take as_bytes()"
            )
        bits = dlpack.unsigned_view(self._desc, buffer.address, buffer.readonly, buffer)
        return bits.view(self._desc.dtype.numpy)

    def tobytes(self) -> bytes:
        """Return a copy of the `desc.nbytes` stored bytes, once pending work on them has ended."""
        return self._engine.download(buffer_of(self), self._desc.nbytes).tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code((self._engine.kind, self._engine.index))

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        changes_device = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if changes_device and (copy is False or tuple(dl_device) != dlpack.device_code(dlpack.HOST)):
            raise BufferError("a Memory is shared where it lies, or copied to the host; use tw.reorder")
        if (copy or changes_device) and dlpack.exported_desc(self._desc):
            duplicate = self._engine.copy_of(self, changes_device)
            return dlpack.mark_as_copy(duplicate.__dlpack__(stream=stream, max_version=max_version))
        buffer, device = buffer_of(self), (self._engine.kind, self._engine.index)
        capsule = dlpack.export_tensor(
            self._desc, device, buffer.address, buffer.readonly, buffer, max_version
        )
        self._engine.hand_over(buffer, stream)
        return capsule

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        desc = self._desc
        if self._engine.kind != "cuda" or not is_strided(desc) or not hasattr(np, desc.dtype.long_name):
            raise AttributeError("only CUDA memory that a NumPy array could describe has this interface")
        buffer = buffer_of(self)
        return {
            "version": 3,
            "shape": desc.shape,
            "typestr": desc.dtype.numpy.str,
            "strides": byte_strides(desc),
            "data": (buffer.address + origin(desc) if desc.nbytes else 0, buffer.readonly),
            "stream": self._engine.hand_over(buffer, dlpack.CURRENT_STREAM),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        if self._engine.kind != "cpu":
            raise InvalidArguments(
                f"memory on {self._engine!r} cannot be pickled; reorder it to the host first"
            )
        state = None if self._buffer is None else (self.tobytes(),)
        return Memory, (self._desc, self._engine, None), state

    def __setstate__(self, state: tuple[bytes]) -> None:
        self._buffer = self._engine.allocate(len(state[0]))
        self._handle = self._buffer.owner
        self._handle[:] = np.frombuffer(state[0], np.uint8)

    def __repr__(self) -> str:
        return f"<Memory on {self._engine!r}: {self._desc}>"


def buffer_of(memory: Memory) -> Buffer:
    """Return a memory's buffer, or raise if it has none or its lender has moved the bytes."""
    buffer = memory._buffer
    if buffer is None:
        raise InvalidArguments("the memory has no storage yet; give it some with attach()")
    if buffer.lease is not None:
        buffer.adapter.verify((buffer.lease,))
    return buffer
