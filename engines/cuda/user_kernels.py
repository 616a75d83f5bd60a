"""The runtime for a user's own kernels in CUDA C."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ...memory.errors import InvalidArguments
from ...memory.storage import Buffer
from ..gpu.kernels.code import THREADS
from ..gpu.user_kernels import OPAQUE, BuiltKernel, KernelRuntime, PointerArgument, UserKernel, WorkRange
from . import compiler
from .driver import CudaStream


class CudaRuntime(KernelRuntime):
    """The runtime of a CUDA engine compiles CUDA C with NVRTC. A work group is a block of threads."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._context = context = engine.context
        self.max_work_group_size = context.attribute("MAX_THREADS_PER_BLOCK")
        self.max_work_item_sizes = [context.attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"]

    @property
    def pool_bytes(self) -> int:
        """The bytes that the engine's pool has taken from the device, whether they are in use or not."""
        return self.engine.pool.nbytes

    def _build(
        self, source: str, source_name: str, kernel_name: str, options: tuple[str, ...]
    ) -> BuiltKernel | None:
        compiled = compiler.compile_c(source, source_name, kernel_name, options, self.engine.capability)
        if compiled is None:
            return None
        function = self._context.load_function(compiled.image, compiled.symbol)
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        max_threads = self._context.call(cu.cuFuncGetAttribute, limit, function)
        return BuiltKernel((function, compiled.parameter_sizes), compiled.parameter_kinds, max_threads)

    def _launch(
        self,
        kernel: UserKernel,
        args: list[Any],
        global_range: WorkRange,
        local_range: WorkRange | None,
        stream: CudaStream,
    ) -> None:
        if local_range is None:  # take the largest block, up to the usual size, that divides the first axis
            largest = min(THREADS, kernel.max_work_group_size)
            local_range = (next(size for size in range(largest, 0, -1) if global_range[0] % size == 0),)
        block = (*local_range, 1, 1)[:3]
        grid = [extent // size for extent, size in zip((*global_range, 1, 1), block, strict=False)]
        values = [struct.pack("Q", arg.address) if isinstance(arg, PointerArgument) else arg for arg in args]
        pointers = (ctypes.c_char_p * len(values))(*values)
        function, parameter_sizes = kernel.native
        for index, (kind, size) in enumerate(zip(kernel.kinds, parameter_sizes, strict=True)):
            if kind == OPAQUE and size != len(values[index]):
                raise InvalidArguments(f"argument {index} of {kernel.name} takes {size} bytes")
        self._context.call(
            cu.cuLaunchKernel, function, *grid, *block, 0, stream.native, ctypes.addressof(pointers), 0
        )

    def _map(self, buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]:
        return self.engine.download(buffer, nbytes)

    def _unmap(self, buffer: Buffer, raw: np.ndarray[Any, Any]) -> None:
        if not buffer.readonly:
            self.engine.upload(buffer, raw, self.engine.stream)
