"""Loads generated kernels on a CUDA device, by way of the kernel cache."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..codegen.toolchain import Toolchain, hash_of_generators
from ..gpu import kernels
from ..gpu.kernels.code import GpuKernel
from . import compiler
from .code import KERNEL_NAME, CudaCode
from .driver import Context, CudaStream
from .tables import BoxFinder

_GENERATORS = hash_of_generators(Path(__file__).parent, Path(kernels.__file__).parent)
_SIZE_BYTES = 4  # The cache holds the size of a kernel's dynamic shared memory, and then its cubin.


class CudaRoutine(NamedTuple):
    """A CUDA routine is a kernel, with the way in which it finds its box."""

    kernel: GpuKernel
    finder: BoxFinder


class CudaSource(NamedTuple):
    nvvm_ir: str
    dynamic_shared_bytes: int  # what the kernel's launch must ask for
    register_limits: tuple[int, ...]


class LoadedKernel(NamedTuple):
    launch: Callable[[bytes, Any, CudaStream], None]  # see `Context.launcher`
    dynamic_shared_bytes: int


def _compile(capability: int, key: str, source: CudaSource) -> bytes:
    cubin = compiler.to_cubin(source.nvvm_ir, capability, source.register_limits)
    return source.dynamic_shared_bytes.to_bytes(_SIZE_BYTES) + cubin


class CudaToolchain(Toolchain[CudaSource, LoadedKernel]):
    """A CUDA toolchain compiles for one compute capability, and loads into one context."""

    def __init__(self, context: Context, capability: int) -> None:
        super().__init__(_GENERATORS)
        self._context, self._capability = context, capability

    def settings(self) -> tuple[object, ...]:
        return self._capability, *compiler.releases(self._capability)

    def write(self, routine: CudaRoutine) -> CudaSource:
        code = CudaCode(self._capability, routine.finder)
        nvvm_ir = code.kernel_source(routine.kernel)
        return CudaSource(nvvm_ir, code.dynamic_shared_bytes, code.register_limits)

    def compilers(self, count: int) -> list[Callable[[str, CudaSource], bytes]]:
        return [functools.partial(_compile, self._capability)] * count

    def link(self, key: str, machine_code: bytes) -> LoadedKernel:
        shared_bytes, cubin = int.from_bytes(machine_code[:_SIZE_BYTES]), machine_code[_SIZE_BYTES:]
        function = self._context.load_function(cubin, KERNEL_NAME.encode(), shared_bytes)
        return LoadedKernel(self._context.launcher(function), shared_bytes)

    def ptx(self, routine: CudaRoutine) -> str:
        return compiler.to_ptx(self.write(routine).nvvm_ir, self._capability).decode().rstrip("\0")
