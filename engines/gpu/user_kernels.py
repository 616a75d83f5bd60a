"""The runtime for a user's own kernels, as far as it is the same on every GPU engine."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...memory.desc import MemoryDesc, byte_strides, integers, is_strided, origin
from ...memory.errors import InvalidArguments
from ...memory.storage import Buffer, Memory, buffer_of
from ..codegen.compile_lock import compiling

POINTER, IMAGE, OPAQUE = "P", "M", "X"  # parameter kinds; a scalar's is its `struct` format
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class UserKernel:
    """A built kernel and its arguments. Each `build_kernel` gives one with arguments of its own."""

    def __init__(self, runtime: KernelRuntime, name: str, built: Any) -> None:
        self.runtime, self.name = runtime, name
        self.native, self.kinds, self.max_work_group_size = built
        self.args: list[Any] = [None] * len(self.kinds)

    def set_arg(self, index: int, value: Any) -> None:
        """Set a Memory, an image or a number. A number is converted to the type that the kernel declares."""
        if not isinstance(index, int) or not 0 <= index < len(self.kinds):
            raise InvalidArguments(f"{self.name} has {len(self.kinds)} arguments, so none numbered {index!r}")
        try:
            self.args[index] = self.runtime.convert(self.kinds[index], value)
        except InvalidArguments as error:
            raise InvalidArguments(f"argument {index} of {self.name}: {error}") from None

    def set_args(self, *values: Any) -> None:
        for index, value in enumerate(values):
            self.set_arg(index, value)


class KernelRuntime:
    """`engine.runtime`: builds and runs kernels from source, on the engine's memory and streams."""

    max_work_group_size: int
    max_work_item_sizes: Sequence[int]

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self._sources: dict[str, str] = {}
        self._built: dict[tuple[str, str, tuple[str, ...]], Any] = {}
        self._mapped: dict[int, tuple[Memory, Any]] = {}
        self._lock = threading.RLock()

    def load_source(self, name: str, source: str) -> None:
        """Make `source` known as `name`. Loading the same text again does nothing."""
        if not isinstance(name, str) or not isinstance(source, str):
            raise InvalidArguments("load_source takes a name and the source, both as text")
        if self._sources.setdefault(name, source) != source:
            raise InvalidArguments(f"the name {name!r} is already taken by other source")

    def build_kernel(
        self, source_name: str, kernel_name: str, options: Sequence[str] | str = ()
    ) -> UserKernel:
        """Compile a loaded source with these options, once, and give one of its kernels."""
        if source_name not in self._sources:
            raise InvalidArguments(
                f"no source is loaded as {source_name!r}; loaded are {list(self._sources)}"
            )
        if not isinstance(kernel_name, str) or not _IDENTIFIER.fullmatch(kernel_name):
            raise InvalidArguments(f"{kernel_name!r} is not the name of a kernel")
        key = source_name, kernel_name, tuple(options.split() if isinstance(options, str) else options)
        if key not in self._built:
            with compiling():
                built = self._build(self._sources[source_name], *key)
            if built is None:
                raise InvalidArguments(f"unknown kernel {kernel_name!r} in the source {source_name!r}")
            self._built[key] = built
        return UserKernel(self, kernel_name, self._built[key])

    def run(self, kernel: UserKernel, global_range: Any, local_range: Any = None, stream: Any = None) -> Any:
        """Queue `kernel` over `global_range` work items in groups of `local_range`, and give its event."""
        if not isinstance(kernel, UserKernel) or kernel.runtime is not self:
            raise InvalidArguments(f"the kernel was not built by the runtime of {self.engine!r}")
        self.engine.raise_reported()
        args = list(kernel.args)
        missing = [index for index, arg in enumerate(args) if arg is None]
        if missing:
            raise InvalidArguments(f"argument {missing[0]} of {kernel.name} is missing")
        buffers = [arg[0] for arg in args if isinstance(arg, tuple)]
        if any(
            mapped.address <= buffer.address < mapped.address + mapped.nbytes
            for buffer in buffers
            for mapped in (buffer_of(memory) for memory, _ in list(self._mapped.values()))
        ):
            raise InvalidArguments(f"an argument of {kernel.name} is still mapped; unmap it first")
        whole, group = _range(global_range, "global"), None
        if local_range is not None:
            group = self._checked_group(kernel, whole, _range(local_range, "local"))
        for buffer in buffers:
            if buffer.lease is not None:
                buffer.adapter.verify((buffer.lease,))
        lenders = [(buffer.adapter, buffer.owner) for buffer in buffers if buffer.adapter]
        stream, *others = (
            self.engine.current_streams(lenders) if stream is None else [self.engine.as_stream(stream)]
        )
        if 0 not in whole:
            launch = functools.partial(self._launch, kernel, args, whole, group)
            self.engine.submit(launch, stream, (), buffers, others)
        return stream.record()

    def _checked_group(
        self, kernel: UserKernel, whole: tuple[int, ...], group: tuple[int, ...]
    ) -> tuple[int, ...]:
        sides = self.max_work_item_sizes
        if math.prod(group) > kernel.max_work_group_size or any(map(int.__gt__, group, sides)):
            raise InvalidArguments(
                f"the work group {group} is too large: {kernel.name} allows {kernel.max_work_group_size} "
                f"items, and at most {tuple(sides)} along each side"
            )
        if len(group) != len(whole) or 0 in group or any(map(int.__mod__, whole, group)):
            raise InvalidArguments(f"the global range {whole} is not a multiple of the local range {group}")
        return group

    def synchronize(self) -> None:
        """Block until the engine's default stream is idle."""
        self.engine.stream.synchronize()

    def allocate(self, nbytes: int) -> Memory:
        """Raw bytes from the engine's pool. They return to it when the Memory is dropped."""
        return self.engine.create_memory(MemoryDesc((nbytes,), "u8"))

    def release_unused(self) -> None:
        """Give the pool's free memory back to the device."""
        self.engine.release_unused()

    def map(self, memory: Memory) -> np.ndarray[Any, Any]:
        """The tensor on the host, to read and write until `unmap`. A blocked or packed one comes as bytes."""
        buffer, desc = self._own(memory), memory.desc
        with self._lock:
            if id(memory) in self._mapped:
                raise InvalidArguments("the memory is already mapped")
            raw = self._map(buffer, desc.nbytes) if desc.nbytes else np.empty(0, np.uint8)
            self._mapped[id(memory)] = memory, raw
        if not is_strided(desc):
            return raw
        return np.ndarray(desc.shape, desc.dtype.numpy, raw, origin(desc), byte_strides(desc))

    def unmap(self, memory: Memory) -> None:
        """Hand a mapped tensor back to the device. Its array must not be used again."""
        _, raw = self._mapped.pop(id(memory), (None, None))
        if raw is None:
            raise InvalidArguments("the memory is not mapped")
        if raw.size:
            self._unmap(buffer_of(memory), raw)

    @contextlib.contextmanager
    def mapped(self, memory: Memory) -> Iterator[np.ndarray[Any, Any]]:
        array = self.map(memory)
        try:
            yield array
        finally:
            self.unmap(memory)

    def _own(self, memory: Any) -> Buffer:
        if not isinstance(memory, Memory):
            raise InvalidArguments(
                f"expected a Memory, not {type(memory).__name__}; see engine.create_memory"
            )
        if memory.engine is not self.engine:
            raise InvalidArguments(
                f"the memory belongs to another engine: {memory.engine!r}, not {self.engine!r}"
            )
        return buffer_of(memory)

    def convert(self, kind: str, value: Any) -> Any:
        """A scalar's bytes, or for a pointer the buffer and the address of element 0."""
        if kind == POINTER:
            buffer, offset = self._own(value), origin(value.desc)
            if value.desc.dtype.is_packed and offset % 2:
                raise InvalidArguments("the memory starts in the middle of a byte")
            return buffer, buffer.address + (offset // 2 if value.desc.dtype.is_packed else offset)
        if kind == OPAQUE:
            if not isinstance(value, np.generic | bytes):
                raise InvalidArguments("its type is not a plain number; pass a NumPy scalar, or bytes")
            return value if isinstance(value, bytes) else value.tobytes()
        try:
            return struct.pack(kind, value)
        except (struct.error, OverflowError, TypeError):
            raise InvalidArguments(f"{value!r:.60} does not fit the kernel's {np.dtype(kind)}") from None

    def _build(self, source: str, source_name: str, kernel_name: str, options: tuple[str, ...]) -> Any:
        """(native kernel, parameter kinds, largest work group), or None if there is no such kernel."""
        raise NotImplementedError

    def _launch(self, kernel: UserKernel, args: list[Any], whole: Any, group: Any, stream: Any) -> None:
        raise NotImplementedError

    def _map(self, buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]:
        raise NotImplementedError

    def _unmap(self, buffer: Buffer, raw: np.ndarray[Any, Any]) -> None:
        raise NotImplementedError


def _range(extents: Any, name: str) -> tuple[int, ...]:
    sizes = integers(extents if isinstance(extents, Sequence) else [extents], f"the {name} range")
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise InvalidArguments(
            f"the {name} range needs one to three sizes that are not negative, not {sizes}"
        )
    return sizes
