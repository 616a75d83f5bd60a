"""Users' kernels in CUDA C."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ...memory.errors import InvalidArguments
from ...memory.storage import Buffer
from ..gpu.kernels.code import THREADS
from ..gpu.user_kernels import OPAQUE, KernelRuntime, UserKernel
from . import compiler


class CudaRuntime(KernelRuntime):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._context = context = engine.context
        self.max_work_group_size = context.attribute("MAX_THREADS_PER_BLOCK")
        self.max_work_item_sizes = [context.attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"]

    @property
    def pool_bytes(self) -> int:
        """What the pool has taken from the device, in use or not."""
        return self.engine.pool.nbytes

    def _build(self, source: str, source_name: str, kernel_name: str, options: tuple[str, ...]) -> Any:
        built = compiler.compile_c(source, source_name, kernel_name, options, self.engine.capability)
        if built is None:
            return None
        image, symbol, kinds, sizes = built
        function, most = (
            self._context.load(image, symbol),
            cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        )
        return (function, sizes), kinds, self._context.call(cu.cuFuncGetAttribute, most, function)

    def _launch(self, kernel: UserKernel, args: list[Any], whole: Any, group: Any, stream: Any) -> None:
        if group is None:
            most = min(THREADS, kernel.max_work_group_size)
            group = (next(size for size in range(most, 0, -1) if whole[0] % size == 0),)
        block = (*group, 1, 1)[:3]
        grid = [extent // size for extent, size in zip((*whole, 1, 1), block, strict=False)]
        values = [struct.pack("Q", arg[1]) if isinstance(arg, tuple) else arg for arg in args]
        pointers = (ctypes.c_char_p * len(values))(*values)
        function, sizes = kernel.native
        for index, (kind, size) in enumerate(zip(kernel.kinds, sizes, strict=True)):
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
