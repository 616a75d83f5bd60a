"""The engine of the host's processor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...memory.adapters.adapter import Adapter, Allocator
from ...memory.adapters.torch import TorchAdapter
from ...memory.arrays import MEMORY, NUMPY
from ...memory.desc import MemoryDesc, byte_strides
from ...memory.storage import Buffer
from ...memory.symbolic import call_on_replay
from ..engine import Engine
from ..executable import Chain
from ..launcher import Launcher
from ..streams import Stream
from . import compiler
from .chains import chain_on_arrays
from .implementations import IMPLEMENTATIONS, ROW_IMPLEMENTATIONS
from .launcher import CpuLauncher
from .runtime import builtins, openmp, recycling
from .runtime.threads import get_num_threads
from .schedule.batches import piece_length
from .schedule.scans import scan_piece_length


class CpuEngine(Engine):
    """The engine that runs kernels on the host's processor. Each call has finished when it returns."""

    kind = "cpu"
    name = "the host's processor"
    piece_length = staticmethod(piece_length)
    scan_piece_length = staticmethod(scan_piece_length)

    def __init__(self, index: int) -> None:
        super().__init__(index, IMPLEMENTATIONS)
        self._list_row_implementations(ROW_IMPLEMENTATIONS)
        self._tensor_stream = Stream(self)  # It runs on PyTorch's OpenMP threads, if there are any.

    def compile_stages(self, make: Callable[[], list[Launcher]]) -> list[Launcher]:
        return compiler.TOOLCHAIN.side_by_side(make, get_num_threads())

    def stream_for(self, adapters: Iterable[Adapter | None]) -> Stream:
        """Return the stream for calls on arrays of these libraries, with an OpenMP team if it needs one."""
        on_tensors = any(adapter is MEMORY or isinstance(adapter, TorchAdapter) for adapter in adapters)
        stream = self._tensor_stream if on_tensors else self.stream
        if not stream.team and (on_tensors or openmp.pinned_cpus()):
            stream.team = openmp.team()
        return stream

    def outliner(self, adapters: Sequence[Adapter]) -> Callable[..., bytes] | None:
        if set(adapters) == {NUMPY} and len(adapters) <= builtins.MAX_OUTLINED:
            return builtins.outline_function()
        return None

    def on_arrays(self, launch: Any) -> Callable[..., Any] | None:
        launcher = getattr(launch, "__self__", None)  # The native `run` takes arrays as well as addresses.
        if isinstance(launcher, Chain):
            return chain_on_arrays(launcher, self.stream)
        return launcher.native_call(self.stream) if isinstance(launcher, CpuLauncher) else None

    def allocate(self, nbytes: int, stream: Stream | None = None) -> Buffer:
        if nbytes < recycling.MIN_RECYCLED_BYTES:
            return super().allocate(nbytes)
        array, address = recycling.allocate((nbytes,), np.uint8)
        return Buffer(address, nbytes, array)

    def allocator(self, adapter: Adapter, desc: MemoryDesc, device: Any) -> Allocator | None:
        if adapter is not NUMPY or desc.nbytes < recycling.MIN_RECYCLED_BYTES:
            return super().allocator(adapter, desc, device)
        return call_on_replay(
            functools.partial, recycling.allocate, desc.shape, desc.dtype.numpy, byte_strides(desc)
        )

    def release_unused(self) -> None:
        """Give the memory that is kept for large results back to the system."""
        recycling.release_unused()


def device_count() -> int:
    return 1


def open_device(index: int) -> Engine:
    return CpuEngine(index)
