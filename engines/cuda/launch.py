"""Launches a generated kernel over one box, or over a table of them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p
from typing import Any

from ...memory.symbolic import later, packed
from ..gpu.kernels.elementwise import KernelKey
from ..gpu.kernels.teams import Teams
from ..gpu.launcher import KernelLaunch, call_each
from ..gpu.schedule.geometry import Work, position_scales
from . import compiler
from .code import ENTRY, CudaCode
from .driver import grid_of
from .tables import BoxFinder, needs_table, table_for


class _Loaded:
    """A kernel on a device."""

    def __init__(self, engine: Any, kernel: KernelKey, lookup: BoxFinder) -> None:
        code = CudaCode(engine.capability, lookup)
        self.engine, self._source, self.shared = engine, code.kernel(kernel), code.dynamic_shared
        image = compiler.to_cubin(self._source, engine.capability)
        self.launch = engine.context.launcher(engine.context.load(image, ENTRY.encode(), self.shared))
        self.pack = struct.Struct(f"{len(kernel.access)}Q").pack

    def source(self) -> str:
        return compiler.to_ptx(self._source, self.engine.capability).decode().rstrip("\0")


_loaded = functools.cache(_Loaded)


def _passes(kernel: KernelKey, words: Sequence[int]) -> list[bytes]:
    """The geometry of each pass, padded to whole positions."""
    return [packed("I", [turn, *words[1:], *[0] * (len(words) % 2)]) for turn in range(kernel.passes)]


class _LoadedLaunch:
    def __init__(self, kernel: _Loaded, grid: bytes, passes: Sequence[bytes], where: Any) -> None:
        self._kernel, self._grid, self._passes, self._where = kernel, grid, passes, where

    def _bind(self, positions: bytes) -> Callable[[Any], None]:
        arguments = (byref(c_char_p(positions + geometry)) for geometry in self._passes)
        calls = [functools.partial(self._kernel.launch, self._grid, argument) for argument in arguments]
        return calls[0] if len(calls) == 1 else functools.partial(call_each, calls)

    def source(self) -> str:
        return self._kernel.source()


class _BoxLaunch(_LoadedLaunch):
    """`where` has the argument, the scale and the offset of each operand's position."""

    def run(self, words: Sequence[int], stream: Any) -> None:
        positions = self._kernel.pack(*[words[arg] * scale + offset for arg, scale, offset in self._where])
        for geometry in self._passes:
            self._kernel.launch(self._grid, byref(c_char_p(positions + geometry)), stream)

    def bind(self, words: Sequence[int]) -> Callable[[Any], None]:
        return self._bind(
            self._kernel.pack(*[words[arg] * scale + offset for arg, scale, offset in self._where])
        )


class _TableLaunch(_LoadedLaunch):
    """`where` is the table."""

    def run(self, words: Sequence[int], stream: Any) -> None:
        table = self._kernel.engine.stage(self._where.filled(words), stream)
        self._bind(struct.pack("Q", table.address))(stream)

    def bind(self, words: Sequence[int]) -> Callable[[Any], None]:
        table = self._kernel.engine.stage(self._where.filled(words), None)
        call = self._bind(struct.pack("Q", table.address))
        vars(call)["table"] = table  # it lives as long as the call, which is kept until its work has ended
        return call


def _table_launch(engine: Any, kernel: KernelKey, work: Sequence[Work]) -> _TableLaunch:
    table = table_for(kernel, work)
    loaded = _loaded(engine, table.kernel, table.lookup)
    return _TableLaunch(loaded, grid_of(table.blocks), _passes(table.kernel, table.header), table)


def launch_of(engine: Any, kernel: KernelKey, work: Sequence[Work]) -> KernelLaunch:
    if not isinstance(kernel, Teams) and needs_table(kernel, work):
        return later(_table_launch, engine, kernel, work)
    ((box, blocks, words, threads),) = work
    where = tuple(zip(box.args, position_scales(kernel.program), box.offsets, strict=True))
    loaded = _loaded(engine, kernel, BoxFinder.NOBODY)
    return later(_BoxLaunch, loaded, grid_of(blocks, threads, loaded.shared), _passes(kernel, words), where)
