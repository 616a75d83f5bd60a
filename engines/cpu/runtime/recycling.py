"""Keeps the memory of large NumPy results that have been dropped, for the next ones.

The system takes as long to map and clear new pages as a kernel takes to fill them. So a large result is made
under a memory handler of NumPy's (NEP 49), and owns its data like any other array. The handler is native, as
arrays are also freed while an exception is raised and after the interpreter has ended.

A block's data comes after two words: what `malloc` gave, and its capacity. It starts in the middle of 4 KiB,
far from where other large arrays do. A load waits for any earlier store whose address has the same low 12
bits, which can halve the speed of a kernel that writes just ahead of where it reads.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import math
import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....memory import cpython
from ....memory.cpython import address_of
from ....memory.errors import OutOfMemory
from ....memory.system import HUGE_PAGES
from ....primitives.scalar.expression import Value, at_most
from ...codegen.llvm import Variable, typed
from .. import compiler
from ..kernels.code import CpuCode
from ..target import Target

LEAST_BYTES = 4 << 20  # below this, `malloc` does as well
KEPT_BYTES, KEPT_BLOCKS = 512 << 20, 16

_LOCK, _COUNT, _BYTES, _BLOCKS = range(4)  # the words of the shelf; its newest block is last
_RAW, _CAPACITY = -2, -1
_HEADER, _PERIOD = 16, 4096  # bytes


class _Handler(CpuCode):
    def entry(self, name: str, *parameters: str) -> contextlib.AbstractContextManager[list[Value]]:
        return self.function(name, "shelf", *parameters, returns="i64", attributes="nounwind")

    def own(self, name: str, *args: Value) -> Value:
        return self.call("i64", f"{name}.UNIQUE", *args, defined=True)

    def give(self, block: Value) -> None:
        with self.when(~block.eq(0)):
            self.line(f"ret {typed(block)}")

    @contextlib.contextmanager
    def locked(self, shelf: Value) -> Iterator[None]:
        with self.repeat() as proceed_if:
            proceed_if(self.exchange("xchg", shelf, _LOCK, 1).eq(1))
        yield
        self.exchange("xchg", shelf, _LOCK, 0)

    def removed(self, shelf: Value, place: Value) -> Value:
        block, count = self.word(shelf, place + _BLOCKS), self.word(shelf, _COUNT) - 1
        with self.loop(place, count) as n:
            self.put(shelf, n + _BLOCKS, self.word(shelf, n + _BLOCKS + 1))
        self.put(shelf, _COUNT, count)
        self.put(shelf, _BYTES, self.word(shelf, _BYTES) - self.word(block, _CAPACITY))
        return block

    def emit_take(self) -> None:
        """The newest block that would be mostly used. A new one has room for shapes that grow."""
        with self.entry("take", "nbytes") as (shelf, nbytes):
            found, kept = Variable(self, self.number(-1)), Variable(self, self.number(0))
            with self.locked(shelf):
                with self.loop(0, self.word(shelf, _COUNT)) as n:
                    spare = self.word(self.word(shelf, n + _BLOCKS), _CAPACITY) - nbytes
                    with self.when((spare >= 0) & (spare <= nbytes >> 1)):
                        found.set(n)
                with self.when(found.get() >= 0):
                    kept.set(self.removed(shelf, found.get()))
            self.give(kept.get())
            capacity = nbytes + (at_most(nbytes, KEPT_BYTES) >> 3)
            raw = self.call("i64", "malloc", capacity + (_HEADER + _PERIOD))
            with self.when(~raw.eq(0)):
                if HUGE_PAGES:
                    page = raw & -mmap.PAGESIZE
                    self.call("i32", "madvise", page, raw + capacity - page, self.number(HUGE_PAGES, "i32"))
                block = (raw + (_HEADER + _PERIOD // 2 - 1) & -_PERIOD) + _PERIOD // 2
                self.put(block, _RAW, raw)
                self.put(block, _CAPACITY, capacity)
                self.give(block)

    def emit_trim(self) -> None:
        """Free the oldest blocks until the rest have at most so many bytes, and are few enough."""
        with self.entry("trim", "nbytes") as (shelf, nbytes), self.repeat() as proceed_if:
            oldest = Variable(self, self.number(0))
            with self.locked(shelf):
                crowded = (self.word(shelf, _BYTES) > nbytes) | (self.word(shelf, _COUNT) > KEPT_BLOCKS)
                with self.when(crowded):
                    oldest.set(self.removed(shelf, self.number(0)))
            proceed_if(~oldest.get().eq(0))
            self.call("void", "free", self.word(oldest.get(), _RAW))

    def emit_drop(self) -> None:
        with self.entry("drop", "block", "nbytes") as (shelf, block, _), self.when(~block.eq(0)):
            capacity, kept = self.word(block, _CAPACITY), Variable(self, self.number(0, "i1"))
            with self.locked(shelf):
                count = self.word(shelf, _COUNT)
                with self.when((capacity <= KEPT_BYTES) & (count <= KEPT_BLOCKS)):
                    self.put(shelf, count + _BLOCKS, block)
                    self.put(shelf, _COUNT, count + 1)
                    self.put(shelf, _BYTES, self.word(shelf, _BYTES) + capacity)
                    kept.set(self.number(1, "i1"))
            with self.when(~kept.get()):
                self.call("void", "free", self.word(block, _RAW))
            self.own("trim", shelf, self.number(KEPT_BYTES))

    def emit_others(self) -> None:
        with self.entry("clear", "count", "width") as (shelf, count, width):
            block = self.own("take", shelf, count * width)
            with self.when(~block.eq(0)):
                self.give(self.call("i64", "memset", block, self.number(0, "i32"), count * width))
        with self.entry("resize", "block", "nbytes") as (shelf, block, nbytes):
            moved = self.own("take", shelf, nbytes)
            with self.when(~moved.eq(0) & ~block.eq(0)):
                self.copy_bytes(moved, block, at_most(nbytes, self.word(block, _CAPACITY)))
                self.own("drop", shelf, block, nbytes)
            self.give(moved)


class _PyDataMemHandler(ctypes.Structure):
    """NumPy's PyDataMem_Handler, and what must last as long as it does."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("allocator", ctypes.c_void_p * 5),
        ("shelf", ctypes.c_int64 * (_BLOCKS + KEPT_BLOCKS + 1)),
        ("capsule_name", ctypes.c_char * 16),
    )


class _HandlerRoutine(NamedTuple):
    """The allocator's functions. Their code depends on whether this process asks for huge pages."""

    huge_pages: int = HUGE_PAGES

    def source(self, target: Target) -> str:
        code = _Handler(target)
        code.emit_take()
        code.emit_trim()
        code.emit_drop()
        code.emit_others()
        return code.source()


class _Shelf:
    def __init__(self) -> None:
        names = "take", "clear", "resize", "drop", "trim"
        *functions, trim = (compiler.load(_HandlerRoutine(), name) for name in names)
        table = _PyDataMemHandler(b"tilewise", 1, capsule_name=b"mem_handler")
        cpython.keep_forever(table)
        start = ctypes.addressof(table)
        table.allocator[:] = start + _PyDataMemHandler.shelf.offset, *functions
        trim_shelf = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(trim)
        self.trim = functools.partial(trim_shelf, table.allocator[0])
        self.handler = cpython.new_capsule(start, start + _PyDataMemHandler.capsule_name.offset, None)
        self.set_handler = cpython.numpy_handler_setter()


_shelf = functools.cache(_Shelf)


def _under_handler(shape: Any, dtype: Any, strides: Any) -> np.ndarray[Any, Any]:
    _shelf().set_handler(_shelf().handler)
    return np.ndarray(shape, dtype, None, 0, strides)


def recycled(shape: Any, dtype: Any, strides: Any = None) -> tuple[np.ndarray[Any, Any], int]:
    """A new dense array and its address. The handler is a context variable, so a new context confines it."""
    try:
        array = contextvars.Context().run(_under_handler, shape, dtype, strides)
    except (MemoryError, ValueError):
        raise OutOfMemory(
            f"cannot allocate {math.prod(shape) * np.dtype(dtype).itemsize} bytes on the host"
        ) from None
    return array, address_of(array)


def release_unused() -> None:
    _shelf().trim(0)
