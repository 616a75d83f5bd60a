"""The runtime for a user's own kernels, as far as it is the same on every GPU engine."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.checks import integers
from ...memory.desc import MemoryDesc, byte_strides, is_strided, origin
from ...memory.errors import InvalidArguments
from ...memory.storage import Buffer, Memory, buffer_of
from ..codegen.compile_lock import compiling
from ..streams import Event

# The kind of a kernel's parameter is one of these, or for a number its `struct` format.
POINTER = "P"
IMAGE = "M"
OPAQUE = "X"  # any other type, such as a struct or a vector; its argument is given as bytes
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


WorkRange = tuple[int, ...]  # the number of work items along each of one to three axes


class BuiltKernel(NamedTuple):
    """A built kernel is a user's kernel as an engine has compiled it."""

    native: Any  # whatever the engine needs to launch it
    kinds: list[str]  # of its parameters
    max_work_group_size: int


class PointerArgument(NamedTuple):
    """A pointer argument is a Memory that has been set for a pointer parameter."""

    buffer: Buffer
    address: int  # of the tensor's element 0


class UserKernel:
    """A user kernel is a kernel of your own, with the arguments that have been set for its next run.

    Each call of `build_kernel` returns a new one, which has arguments of its own.
    """

    def __init__(self, runtime: KernelRuntime, name: str, built: BuiltKernel) -> None:
        self.runtime, self.name = runtime, name
        self.native, self.kinds, self.max_work_group_size = built
        self.args: list[Any] = [None] * len(self.kinds)  # as `KernelRuntime.convert` gives them

    def set_arg(self, index: int, value: Any) -> None:
        """Set argument `index` to a Memory, an image or a number.

        A number is converted to the type that the kernel declares. A parameter of any other type, such as a
        struct, takes a NumPy scalar or bytes.
        """
        if not isinstance(index, int) or not 0 <= index < len(self.kinds):
            raise InvalidArguments(f"{self.name} has {len(self.kinds)} arguments, so none numbered {index!r}")
        try:
            self.args[index] = self.runtime.convert(self.kinds[index], value)
        except InvalidArguments as error:
            raise InvalidArguments(f"argument {index} of {self.name}: {error}") from None

    def set_args(self, *values: Any) -> None:
        """Set the arguments in order, from the first on, as `set_arg` does."""
        for index, value in enumerate(values):
            self.set_arg(index, value)


class KernelRuntime:
    """A runtime builds kernels from your own source, and runs them on an engine's memory and streams.

    Each GPU engine has one, as `engine.runtime`. The source is CUDA C or OpenCL C, to suit the engine.
    """

    max_work_group_size: int  # the most work items in a work group
    max_work_item_sizes: Sequence[int]  # the most along each axis of one

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self._sources: dict[str, str] = {}
        self._built: dict[tuple[str, str, tuple[str, ...]], BuiltKernel] = {}
        # By the id of each mapped Memory: that Memory, and its bytes on the host.
        self._mapped: dict[int, tuple[Memory, np.ndarray[Any, Any]]] = {}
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
        """Return a kernel of a loaded source, which is compiled only once for each set of `options`."""
        if source_name not in self._sources:
            raise InvalidArguments(
                f"no source is loaded as {source_name!r}; loaded are {list(self._sources)}"
            )
        if not isinstance(kernel_name, str) or not _IDENTIFIER.fullmatch(kernel_name):
            raise InvalidArguments(f"{kernel_name!r} is not the name of a kernel")
        flags = tuple(options.split() if isinstance(options, str) else options)
        key = source_name, kernel_name, flags
        if key not in self._built:
            with compiling():
                built = self._build(self._sources[source_name], source_name, kernel_name, flags)
            if built is None:
                raise InvalidArguments(f"unknown kernel {kernel_name!r} in the source {source_name!r}")
            self._built[key] = built
        return UserKernel(self, kernel_name, self._built[key])

    def run(
        self, kernel: UserKernel, global_range: Any, local_range: Any = None, stream: Any = None
    ) -> Event:
        """Queue `kernel` over `global_range` work items, and return an event that comes after it.

        Each range is an integer, or a sequence of up to three. `local_range` is the size of a work group,
        which must divide `global_range`; without it, the engine chooses one.
        """
        if not isinstance(kernel, UserKernel) or kernel.runtime is not self:
            raise InvalidArguments(f"the kernel was not built by the runtime of {self.engine!r}")
        self.engine.raise_reported()
        args = list(kernel.args)
        missing = [index for index, arg in enumerate(args) if arg is None]
        if missing:
            raise InvalidArguments(f"argument {missing[0]} of {kernel.name} is missing")
        buffers = [arg.buffer for arg in args if isinstance(arg, PointerArgument)]
        for memory, _ in list(self._mapped.values()):
            mapped = buffer_of(memory)
            if any(mapped.address <= buffer.address < mapped.address + mapped.nbytes for buffer in buffers):
                raise InvalidArguments(f"an argument of {kernel.name} is still mapped; unmap it first")
        global_range = _checked_range(global_range, "global")
        if local_range is not None:
            local_range = _checked_range(local_range, "local")
            self._check_work_group(kernel, global_range, local_range)
        for buffer in buffers:
            if buffer.lease is not None:
                buffer.adapter.verify((buffer.lease,))
        if stream is None:
            lenders = [(buffer.adapter, buffer.owner) for buffer in buffers if buffer.adapter]
            stream, *other_streams = self.engine.current_streams(lenders)
        else:
            stream, other_streams = self.engine.as_stream(stream), []
        if 0 not in global_range:
            launch = functools.partial(self._launch, kernel, args, global_range, local_range)
            self.engine.submit(launch, stream, (), buffers, other_streams)  # it may write to any of them
        return stream.record()

    def _check_work_group(self, kernel: UserKernel, global_range: WorkRange, group: WorkRange) -> None:
        max_sides = self.max_work_item_sizes
        if math.prod(group) > kernel.max_work_group_size or any(map(operator.gt, group, max_sides)):
            raise InvalidArguments(
                f"the work group {group} is too large: {kernel.name} allows {kernel.max_work_group_size} "
                f"items, and at most {tuple(max_sides)} along each side"
            )
        if len(group) != len(global_range) or 0 in group or any(map(operator.mod, global_range, group)):
            raise InvalidArguments(
                f"the global range {global_range} is not a multiple of the local range {group}"
            )

    def synchronize(self) -> None:
        """Block until the engine's default stream is idle."""
        self.engine.stream.synchronize()

    def allocate(self, nbytes: int) -> Memory:
        """Return `nbytes` raw bytes from the engine's pool, which gets them back when they are dropped."""
        return self.engine.create_memory(MemoryDesc((nbytes,), "u8"))

    def release_unused(self) -> None:
        """Give the pool's free memory back to the device."""
        self.engine.release_unused()

    def map(self, memory: Memory) -> np.ndarray[Any, Any]:
        """Return the tensor as a NumPy array on the host, which may be read and written until `unmap`.

        A tensor with a blocked layout or a packed type comes as its bytes.
        """
        buffer, desc = self._checked_buffer(memory), memory.desc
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
        """Map the tensor for the length of a `with` block, and give the block its array."""
        array = self.map(memory)
        try:
            yield array
        finally:
            self.unmap(memory)

    def _checked_buffer(self, memory: object) -> Buffer:
        """Return the buffer of `memory`, which must be a Memory of this engine."""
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
        """Return `value` as the argument for a parameter of this kind: a `PointerArgument`, or bytes."""
        if kind == POINTER:
            buffer, offset = self._checked_buffer(value), origin(value.desc)
            if value.desc.dtype.is_packed:  # its offset is in half bytes
                if offset % 2:
                    raise InvalidArguments("the memory starts in the middle of a byte")
                offset //= 2
            return PointerArgument(buffer, buffer.address + offset)
        if kind == OPAQUE:
            if not isinstance(value, np.generic | bytes):
                raise InvalidArguments("its type is not a plain number; pass a NumPy scalar, or bytes")
            return value if isinstance(value, bytes) else value.tobytes()
        try:
            return struct.pack(kind, value)
        except (struct.error, OverflowError, TypeError):
            raise InvalidArguments(f"{value!r:.60} does not fit the kernel's {np.dtype(kind)}") from None

    def _build(
        self, source: str, source_name: str, kernel_name: str, options: tuple[str, ...]
    ) -> BuiltKernel | None:
        """Compile one kernel of a source, or return None if the source has no kernel of that name."""
        raise NotImplementedError

    def _launch(
        self,
        kernel: UserKernel,
        args: list[Any],
        global_range: WorkRange,
        local_range: WorkRange | None,
        stream: Any,
    ) -> None:
        """Queue a kernel whose arguments and ranges have been checked."""
        raise NotImplementedError

    def _map(self, buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]:
        """Return the first bytes of a buffer on the host, once the work on it has ended."""
        raise NotImplementedError

    def _unmap(self, buffer: Buffer, raw: np.ndarray[Any, Any]) -> None:
        """Hand back the bytes that `_map` returned, with any changes to them."""
        raise NotImplementedError


def _checked_range(extents: Any, name: str) -> WorkRange:
    sizes = integers(extents if isinstance(extents, Sequence) else [extents], f"the {name} range")
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise InvalidArguments(
            f"the {name} range needs one to three sizes that are not negative, not {sizes}"
        )
    return sizes
