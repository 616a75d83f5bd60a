"""Launches a generated kernel over one box, or over a table of them.

A kernel has a single argument, which is 64-bit positions followed by 32-bit parameters; see `CudaCode`.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from ctypes import byref, c_char_p
from typing import Any

from ...memory.symbolic import call_on_replay, pack_integers
from ..gpu.kernels.code import GpuKernel
from ..gpu.kernels.sweeps import SweepKernel
from ..gpu.kernels.transposes import TransposeKernel
from ..gpu.kernels.vectors import VectorKernel
from ..gpu.launcher import BoundLaunch, KernelLaunch, call_each
from ..gpu.schedule.alignment import position_scales
from ..gpu.schedule.geometry import BoxWork
from .driver import CudaStream, pack_grid
from .tables import BoxFinder, BoxTable, needs_table, table_for
from .toolchain import CudaRoutine


class _DeviceKernel:
    """A device kernel is ready to launch on an engine, unless `side_by_side` has yet to compile it."""

    def __init__(self, engine: Any, kernel: GpuKernel, finder: BoxFinder) -> None:
        self.engine = engine
        self._routine = CudaRoutine(kernel, finder)
        loaded = engine.toolchain.load_or_postpone(self._routine)
        self.launch: Any = loaded and loaded.launch
        self.dynamic_shared_bytes: int = loaded.dynamic_shared_bytes if loaded else 0
        self.pack_positions = struct.Struct(f"{len(kernel.access)}Q").pack

    def ptx(self) -> str:
        return self.engine.toolchain.ptx(self._routine)


def _pack_parameters(kernel: GpuKernel, parameters: Sequence[int]) -> list[bytes]:
    """Return the parameters for each launch of a kernel, padded to a multiple of 8 bytes."""
    padding = [0] if len(parameters) % 2 else []
    return [pack_integers("I", [number, *parameters[1:], *padding]) for number in range(kernel.launch_count)]


class _CudaLaunch:
    """This class is the base of the two kinds of `KernelLaunch` on CUDA."""

    _kernel: _DeviceKernel
    _grid: bytes  # from `pack_grid`
    _parameters_by_launch: Sequence[bytes]

    def _bind_positions(self, positions: bytes) -> BoundLaunch:
        arguments = (byref(c_char_p(positions + parameters)) for parameters in self._parameters_by_launch)
        calls = [functools.partial(self._kernel.launch, self._grid, argument) for argument in arguments]
        return calls[0] if len(calls) == 1 else functools.partial(call_each, calls)

    def source(self) -> str:
        return self._kernel.ptx()


class _BoxLaunch(_CudaLaunch):
    """A box launch runs over one box, whose positions and parameters travel in the kernel's argument.

    `operands` has (arg, scale, offset) for each operand, whose position is `words[arg] * scale + offset`.
    """

    def __init__(
        self,
        kernel: _DeviceKernel,
        grid: bytes,
        parameters_by_launch: Sequence[bytes],
        operands: Sequence[tuple[int, int, int]],
    ) -> None:
        self._kernel = kernel
        self._grid = grid
        self._parameters_by_launch = parameters_by_launch
        self._operands = operands

    def run(self, words: Sequence[int], stream: CudaStream) -> None:
        positions = [words[arg] * scale + offset for arg, scale, offset in self._operands]
        packed_positions = self._kernel.pack_positions(*positions)
        for parameters in self._parameters_by_launch:
            self._kernel.launch(self._grid, byref(c_char_p(packed_positions + parameters)), stream)

    def bind(self, words: Sequence[int]) -> BoundLaunch:
        positions = [words[arg] * scale + offset for arg, scale, offset in self._operands]
        return self._bind_positions(self._kernel.pack_positions(*positions))


class _TableLaunch(_CudaLaunch):
    """A table launch runs over many boxes. The one position in its argument is the table's address."""

    def __init__(self, engine: Any, kernel: GpuKernel, work: Sequence[BoxWork]) -> None:
        self._table: BoxTable = table_for(kernel, work)
        self._kernel = _DeviceKernel(engine, self._table.kernel, self._table.finder)
        self._grid = pack_grid(self._table.blocks)
        self._parameters_by_launch = _pack_parameters(self._table.kernel, self._table.header)

    def run(self, words: Sequence[int], stream: CudaStream) -> None:
        table = self._kernel.engine.upload_table(self._table.filled(words), stream)
        self._bind_positions(struct.pack("Q", table.address))(stream)

    def bind(self, words: Sequence[int]) -> BoundLaunch:
        table = self._kernel.engine.upload_table(self._table.filled(words), None)
        call = self._bind_positions(struct.pack("Q", table.address))
        vars(call)["table"] = table  # it lives as long as the call, which is kept until its work has ended
        return call


def prepare_launch(engine: Any, kernel: GpuKernel, work: Sequence[BoxWork]) -> KernelLaunch:
    """Compile and load a kernel on a `CudaEngine`, and return its launch over these boxes."""
    if isinstance(kernel, VectorKernel | TransposeKernel | SweepKernel) and needs_table(kernel, work):
        return call_on_replay(_TableLaunch, engine, kernel, work)
    ((box, blocks, parameters, threads),) = work
    operands = tuple(zip(box.args, position_scales(kernel.program), box.offsets, strict=True))
    loaded = _DeviceKernel(engine, kernel, BoxFinder.NOBODY)
    grid = pack_grid(blocks, threads, loaded.dynamic_shared_bytes)
    return call_on_replay(_BoxLaunch, loaded, grid, _pack_parameters(kernel, parameters), operands)
