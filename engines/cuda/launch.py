"""Launches a generated kernel over one box, or over a table of them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..gpu.code import THREADS, Divisor
from ..gpu.geometry import Work
from ..gpu.kernels import Kernel
from ..gpu.launcher import call_each
from . import compiler
from .code import ENTRY, OWNER_WORDS, CudaCode

_MAX_ARGUMENT_BYTES = 4096
_LEAST_ROUND = 256  # blocks


def needs_table(work: Sequence[Work]) -> bool:
    return len(work) > 1 or 8 * len(work[0].box.args) + 4 * len(work[0].words) > _MAX_ARGUMENT_BYTES


@functools.cache
def _function(engine: Any, kernel: Kernel, table: bool) -> Any:
    source = CudaCode(engine.capability, table).kernel(kernel)
    return engine.context.load(compiler.to_cubin(source, engine.capability), ENTRY.encode())


def _scales(kernel: Kernel) -> list[int]:
    return [2 if operand.dtype.is_packed else 1 for operand in kernel.program.operands]


class _Launch:
    blocks: int

    def __init__(self, engine: Any, kernel: Kernel, table: bool, words: Sequence[int]) -> None:
        self._engine, self._kernel, self._table = engine, kernel, table
        self._function = _function(engine, kernel, table)
        padding = [0] * (len(words) % 2)
        self._passes = [
            struct.pack(f"{len(words) + len(padding)}I", turn, *words[1:], *padding)
            for turn in range(kernel.passes)
        ]

    def _run(self, positions: bytes, stream: Any) -> None:
        for geometry in self._passes:
            pointer = ctypes.c_char_p(positions + geometry)
            self._engine.context.launch(
                self._function, self.blocks, THREADS, ctypes.addressof(pointer), stream
            )

    def _bind(self, positions: bytes) -> Any:
        calls: list[Any] = []
        for geometry in self._passes:
            pointer = ctypes.c_char_p(positions + geometry)
            launch = self._engine.context.launch
            calls.append(
                functools.partial(launch, self._function, self.blocks, THREADS, ctypes.addressof(pointer))
            )
            calls[-1].held = pointer
        return calls[0] if len(calls) == 1 else functools.partial(call_each, calls)

    def source(self) -> str:
        source = CudaCode(self._engine.capability, self._table).kernel(self._kernel)
        return compiler.to_ptx(source, self._engine.capability).decode().rstrip("\0")


class BoxLaunch(_Launch):
    """One box, whose geometry travels in the kernel's argument."""

    def __init__(self, engine: Any, kernel: Kernel, work: Work) -> None:
        super().__init__(engine, kernel, False, work.words)
        self.blocks = work.blocks
        self._operands = list(zip(work.box.args, _scales(kernel), work.box.offsets, strict=True))
        self._pack = struct.Struct(f"{len(self._operands)}Q").pack

    def _positions(self, words: Sequence[int]) -> bytes:
        return self._pack(*[words[arg] * scale + offset for arg, scale, offset in self._operands])

    def run(self, words: Sequence[int], stream: Any) -> None:
        self._run(self._positions(words), stream)

    def bind(self, words: Sequence[int]) -> Callable[[Any], None]:
        return self._bind(self._positions(words))


class Table:
    """Many boxes in one grid, which runs in 2**shift rounds that each take a share of every box.

    Boxes therefore advance together, and writes to one sector meet in the L2 cache. The table starts with
    (record offset, place in the share, the box's blocks, 0) for each block of a round. A record is the
    box's positions and then its geometry, each padded to 16 bytes.
    """

    def __init__(self, kernel: Kernel, work: Sequence[Work]) -> None:
        counts = np.array([item.blocks for item in work])
        self.shift = max(int(counts.sum()) // max(4 * len(work), _LEAST_ROUND), 1).bit_length() - 1
        shares = -(-counts >> self.shift)
        owners = np.repeat(np.arange(len(work)), shares)
        places = np.arange(len(owners)) - np.repeat(np.cumsum(shares) - shares, shares)
        order = np.argsort(places / shares[owners], kind="stable")
        self.per_round, self.blocks = len(owners), len(owners) << self.shift
        start = -(-len(kernel.access) // 2) * 4
        size = start + -(-len(work[0].words) // 4) * 4
        self._words = np.zeros(OWNER_WORDS * len(owners) + size * len(work), np.uint32)
        self._head = OWNER_WORDS * len(owners)
        entries = (4 * (self._head + size * owners), places, counts[owners])
        self._words[: self._head].reshape(-1, OWNER_WORDS)[:, :3] = np.stack(entries, 1)[order]
        self._words[self._head :].reshape(-1, size)[:, start : start + len(work[0].words)] = [
            w.words for w in work
        ]
        self._args = np.array([item.box.args for item in work])
        self._offsets = np.array([item.box.offsets for item in work], np.uint64)
        self._scales = np.array(_scales(kernel), np.uint64)

    def filled(self, words: Sequence[int]) -> np.ndarray[Any, Any]:
        table = self._words.copy()
        records = table[self._head :].view(np.uint64).reshape(len(self._args), -1)
        records[:, : len(self._scales)] = (
            np.array(words, np.uint64)[self._args] * self._scales + self._offsets
        )
        return table.view(np.uint8)


class TableLaunch(_Launch):
    def __init__(self, engine: Any, kernel: Kernel, work: Sequence[Work]) -> None:
        self._boxes = Table(kernel, work)
        super().__init__(engine, kernel, True, [0, *Divisor.words(self._boxes.per_round), self._boxes.shift])
        self.blocks = self._boxes.blocks

    def run(self, words: Sequence[int], stream: Any) -> None:
        table = self._engine.stage(self._boxes.filled(words), stream)
        self._run(struct.pack("Q", table.address), stream)

    def bind(self, words: Sequence[int]) -> Callable[[Any], None]:
        table = self._engine.stage(self._boxes.filled(words), None)
        call = self._bind(struct.pack("Q", table.address))

        def run(stream: Any) -> None:
            table.streams[stream.handle] = stream
            call(stream)

        return run
